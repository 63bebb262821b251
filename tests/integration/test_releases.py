"""What a release stored opens whole: its federation folder, its homes, runs left half done, a study and a model."""

import json
import subprocess

import numpy as np
import pandas as pd
import pytest

import fedmq
from support import ROOT, hospitals
from support.commands import cli
from support.exports import loaded
from support.plans import flat
from support.stored_study import TERMS, analysis

ARCHIVES = sorted((ROOT / "tests/fixtures").glob("*.tar.xz"))
# The first release had no studies and delivered no models. test_migrations.py has its secure run.
since_0_2 = pytest.mark.parametrize("lab", ARCHIVES[1:], indirect=True, ids=lambda path: path.name)


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def lab(request, open_lab, tmp_path):
    subprocess.run(["tar", "--no-same-owner", "-xf", request.param, "-C", tmp_path], check=True)
    return open_lab(nodes=("lyon", "nice"))


@pytest.fixture
def expected(lab):
    return json.loads((lab.folder / "expected.json").read_text())


def test_a_run_goes_on_from_the_state_that_every_party_stored(lab, expected):
    experiment = fedmq.Experiment.resume(lab.folder / "run", lab.connect())
    assert len(experiment.history) == 2
    experiment.run(4)
    np.testing.assert_allclose(flat(experiment.model()), expected["weights"], rtol=1e-9)


@since_0_2
def test_a_secure_round_that_was_begun_is_finished(lab, expected):
    (experiment := fedmq.Experiment.resume(lab.folder / "secure-run", lab.connect())).run(4)
    np.testing.assert_allclose(flat(experiment.model()), expected["secure weights"], rtol=1e-9)


@since_0_2
def test_a_study_replays_from_its_record_and_goes_on_under_its_approval(lab, expected):
    released = len(lab.events("lyon", "release"))
    study = lab.cohort().study(lab.folder / "study", **TERMS)
    for name, values in analysis(study).items():
        np.testing.assert_allclose(values, expected["results"][name], rtol=1e-9)
    assert len(lab.events("lyon", "release")) == released
    rows = pd.concat([hospitals()["lyon"], hospitals()["nice"]])
    assert study.where("a * b > 0").count() == (rows.a * rows.b > 0).sum()


@since_0_2
def test_a_delivered_model_and_its_export_score_as_they_did(lab, expected):
    new, out = lab.folder / "new.csv", lab.folder / "again.csv"
    lab.owner("lyon", "model", "predict", "risk", new, "--out", out)
    for scores in (pd.read_csv(out), loaded(lab.folder / "export").predict(pd.read_csv(new))):
        np.testing.assert_allclose(scores["score"], expected["scores"], rtol=1e-6)


def test_the_owner_keeps_datasets_budgets_approvals_and_the_audit_log(lab, expected):
    for kind in expected.keys() & {"dataset", "plan", "study", "model"}:
        for then, now in zip(expected[kind], lab.listing("lyon", kind, "list"), strict=True):
            assert then == {key: now[key] for key in then}
    assert "is whole" in lab.owner("lyon", "audit", "verify")


def test_the_administrator_admits_a_member_whom_the_others_accept(lab):
    cli("federation", "add", lab.folder / "federation", "--node", "oslo", "--home", lab.folder / "oslo")
    membership = lab.homes["ann"].membership()
    membership.adopt(lab.authority.signed_roster())
    assert {card.name for card in membership.roster.members} == {"ann", "bob", "lyon", "nice", "oslo"}
