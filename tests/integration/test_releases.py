"""What a release stored opens whole: its federation folder, its homes, and a run that it left half done."""

import json
import subprocess

import numpy as np
import pytest

import fedmq
from support import ROOT
from support.commands import cli
from support.plans import flat

ARCHIVES = sorted((ROOT / "tests/fixtures").glob("*.tar.xz"))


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


def test_the_owner_keeps_datasets_budgets_approvals_and_the_audit_log(lab, expected):
    for kind in ("dataset", "plan"):
        for then, now in zip(expected[kind], lab.listing("lyon", kind, "list"), strict=True):
            assert then.items() <= now.items()
    assert "is whole" in lab.owner("lyon", "audit", "verify")


def test_the_administrator_admits_a_member_whom_the_others_accept(lab):
    cli("federation", "add", lab.folder / "federation", "--node", "oslo", "--home", lab.folder / "oslo")
    membership = lab.homes["ann"].membership()
    membership.adopt(lab.authority.signed_roster())
    assert {card.name for card in membership.roster.members} == {"ann", "bob", "lyon", "nice", "oslo"}
