"""Which columns an owner is asked about: those that identify patients, and few others."""

import numpy as np
import pandas as pd
import pytest

from fedmq.node.governance import registration
from fedmq.node.state.reading import Reading

ROWS = 120
RNG = np.random.default_rng(0)
VISITS = np.arange(ROWS) // 4
SYLLABLES = ["Ba", "Ke", "Lo", "Mi", "Nu", "Ré"]
WORDS = [first + second.lower() for first in SYLLABLES for second in SYLLABLES]


def asked_about(name, values, reading=None):
    reading = reading or Reading()
    table, _ = registration.read(pd.DataFrame({name: values, "y": np.arange(ROWS) % 2}), reading)
    return registration.unsettled(table, reading).get(name)


def days(first, years):
    return pd.Timestamp(first) + pd.to_timedelta(RNG.integers(365 * years, size=ROWS), unit="D")


@pytest.mark.parametrize(
    "name",
    [
        *("id", "ID", "MRN", "patient", "PatientID", "patient_no", "Patient #", "pat_nr", "PTID", "USUBJID", "ssn"),
        *("NHS number", "medical_record_number", "Fallnummer", "numéro de dossier", "subject_id", "id_patient"),
        *("patient_nbr", "study_id", "hosp_no", "hadm_id", "patientunitstayid", "eid", "SEQN"),
        *("fname", "last", "Geb.-Datum", "DAY_OF_BIRTH"),
        *("name", "LastName", "surname", "Prénom", "Nachname", "patient name"),
        *("DOB", "birthdate", "date_of_birth", "Geburtsdatum", "date de naissance"),
        *("e-mail", "phone_home", "Address1", "postcode", "ZIP"),
    ],
)
def test_by_its_name(name):
    assert asked_about(name, VISITS)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([f"user{number}@example.org" for number in VISITS], "a way to reach someone"),
        ([f"+33 4 72 11 {number:02} 55" for number in VISITS], "a way to reach someone"),
        ([f"{WORDS[number]} {WORDS[-number]}" for number in VISITS], "a name"),
        ([f"{WORDS[number].upper()}, {WORDS[-number]}" for number in VISITS], "a name"),
        ([f"P{number:04}" for number in VISITS], "a code for each patient"),
        ([f"123-45-{6000 + number}" for number in VISITS], "a code for each patient"),
        (4_100_003 + 17 * VISITS, "a code for each patient"),
        (days("1930-01-01", 70).strftime("%d/%m/%Y"), "a date of birth"),
        (days("1930-01-01", 70), "a date of birth"),
        (days("1930-01-01", 70).strftime("%Y%m%d").astype(int), "a date of birth"),
        ([f"seen in room {number}, no fever" for number in range(ROWS)], "text of each patient's own"),
    ],
)
def test_by_its_values(values, kind):
    assert asked_about("v7", values) == kind


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("age", RNG.integers(18, 95, ROWS)),
        ("birth_weight", RNG.integers(900, 4800, ROWS)),
        ("platelets", RNG.integers(150, 450, ROWS) * 1000),
        ("sampled", 1_700_000_000 + RNG.integers(10**7, size=ROWS)),
        ("platelets", RNG.integers(150_000, 450_000, ROWS)),
        ("uric_acid", RNG.integers(200, 420, ROWS)),
        ("bp", [f"{100 + number}/80" for number in range(ROWS)]),
        ("arrival", [f"{number % 24:02}:{number // 2:02}" for number in range(ROWS)]),
        ("date_dx", days("1975-01-01", 45)),
        ("seen", days("2015-01-01", 8).strftime("%Y-%m-%d")),
        ("pt", RNG.normal(12, 1, ROWS)),
        ("pid", RNG.integers(2, size=ROWS)),
        ("site_id", RNG.integers(8, size=ROWS)),
        ("hospital_id", RNG.integers(12, size=ROWS)),
        ("insurance_code", RNG.integers(5, size=ROWS)),
        ("drug_name", RNG.choice(["aspirin", "heparin", "warfarin"], ROWS)),
        ("diagnosis", [f"{'CEIJKN'[number % 6]}{10 + number}" for number in VISITS]),
        ("icd_code", [f"C{300 + number}" for number in VISITS]),
        ("admitted", days("2015-01-01", 8)),
        ("admitted", days("2015-01-01", 8).strftime("%Y%m%d").astype(int)),
    ],
)
def test_ordinary_clinical_columns_raise_no_question(name, values):
    assert not asked_about(name, values)


def test_each_flag_settles_it_and_renaming_does_not():
    for settled in (Reading(identifier="MRN"), Reading(hide=["mrn"]), Reading(open=["Mrn"], rename={"mrn": "x"})):
        assert not asked_about("mrn", VISITS, settled)
    assert asked_about("mrn", VISITS, Reading(rename={"mrn": "x"}))
