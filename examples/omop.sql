-- Each person's first era of celecoxib or diclofenac, if it starts at least 180 days into their observation period and
-- before any gastrointestinal bleed. They are followed to their first bleed or to the end of that period.
-- This is for SQLite. PostgreSQL subtracts dates as they are, without julianday().
WITH eras AS (
    SELECT person_id, drug_concept_id, drug_era_start_date AS start_date,
           row_number() OVER (PARTITION BY person_id ORDER BY drug_era_start_date) AS position
    FROM drug_era
    WHERE drug_concept_id IN (1118084, 1124300)
), bleeds AS (
    SELECT person_id, min(condition_era_start_date) AS bleed_date
    FROM condition_era
    WHERE condition_concept_id = 192671
    GROUP BY person_id
), followed AS (
    SELECT eras.person_id, drug_concept_id, start_date, observation_period_end_date AS end_date,
           CASE WHEN bleed_date <= observation_period_end_date THEN bleed_date END AS bleed_date
    FROM eras
    JOIN observation_period ON observation_period.person_id = eras.person_id
    LEFT JOIN bleeds ON bleeds.person_id = eras.person_id
    WHERE position = 1
      AND julianday(start_date) - julianday(observation_period_start_date) >= 180
      AND start_date <= observation_period_end_date
      AND (bleed_date IS NULL OR bleed_date >= start_date)
)
SELECT person_id,
       CASE drug_concept_id WHEN 1118084 THEN 'celecoxib' ELSE 'diclofenac' END AS drug,
       CASE WHEN bleed_date IS NULL THEN 0 ELSE 1 END AS bleed,
       CAST(julianday(coalesce(bleed_date, end_date)) - julianday(start_date) + 1 AS INTEGER) AS days
FROM followed
