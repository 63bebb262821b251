"""A cohort from OMOP databases: do new users of celecoxib bleed less often than those of diclofenac?

python examples/omop.py FOLDER

FOLDER has tables of OHDSI's synthetic GiBleed database (Eunomia, Apache-2.0), as PERSON.csv.gz and so on. Its persons
are dealt unevenly to three hospitals, each with a SQLite database. A real owner registers the query in omop.sql:

    fedmq node dataset add --database postgresql://reader@db/cdm --query omop.sql --id person_id --hide person_id ...
"""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pandas as pd

import fedmq

HOSPITALS = {"north": [0], "south": [1, 2, 3], "west": [4, 5, 6, 7, 8, 9]}  # the last digits of their persons' numbers
SQL = Path(__file__).with_suffix(".sql").read_text()


def deal(exports, folder):
    for name in ("observation_period", "drug_era", "condition_era"):
        table = pd.read_csv(exports / f"{name.upper()}.csv.gz").rename(columns=str.lower)
        for hospital, digits in HOSPITALS.items():
            with closing(sqlite3.connect(folder / f"{hospital}.db")) as database:
                table[(table.person_id % 10).isin(digits)].to_sql(name, database, index=False)


with tempfile.TemporaryDirectory() as scratch:
    deal(Path(sys.argv[1]), Path(scratch))
    nodes = {hospital: fedmq.Query(f"sqlite:///{scratch}/{hospital}.db", SQL) for hospital in HOSPITALS}
    with fedmq.simulate(nodes, id="person_id") as federation:
        cohort = federation.search("data").study(Path(scratch, "study"), title="Bleeds on celecoxib", exact_times=True)
        print(cohort.crosstab("drug", "bleed"))
        for ties in ("breslow", "efron"):
            fit = cohort.cox("days", "bleed", formula="C(drug, 'diclofenac')", ties=ties, strata=None)
            print(f"The hazard ratio, with {ties.title()}'s ties: {fit.summary()['hazard ratio'].item():.5f}")
