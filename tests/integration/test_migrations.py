"""A node and runs that 0.1.0 stored from real files: what opens as it was, and what waits or is tightened."""

import json
import sqlite3
import subprocess
from contextlib import closing

import numpy as np
import pytest

import fedmq
from fedmq import ConfigError, DataError, Experiment, RoundError, Sync
from fedmq.node.site import Site
from fedmq.shared import files
from fedmq.shared.serde import bundle
from support import ROOT
from support.plans import Linear, flat
from support.visitor import visiting


class FromFile(Linear):
    def data(self, source):
        source.path.read_text()
        return super().data(source)


def unpack(name, pictures, tmp_path):
    """Unpack an archive, and move the absolute paths that it stores to where it now lies."""
    archive = ROOT / "tests/fixtures" / name / "0.1.0.tar.xz"
    subprocess.run(["tar", "--no-same-owner", "-xf", archive, "-C", tmp_path], check=True)
    expected = json.loads((tmp_path / "expected.json").read_text())
    old, new = expected["folder"], str(tmp_path)
    for path in tmp_path.glob("*/node.sqlite"):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE datasets SET description = replace(description, ?, ?)", (old, new))
    [snapshot] = tmp_path.glob(f"lyon/datasets/{pictures}.*")
    bundle.add_checksums(snapshot.parent)
    tree = bundle.load(snapshot)
    kind, values, labels = tree["columns"]["image"]
    tree["columns"]["image"] = kind, values, labels.replace(old, new)
    bundle.save(snapshot, tree)
    snapshot.write_bytes(snapshot.read_bytes()[:-8])  # without a checksum, as 0.1.0 wrote it
    return expected


@pytest.fixture
def expected(tmp_path):
    return unpack("exports", "pictures", tmp_path)


@pytest.fixture
def lab(expected, open_lab):
    return open_lab(nodes=("lyon", "nice", "oslo"))


@pytest.mark.parametrize("name", ["plain", "pictures"])
def test_a_plain_run_goes_on_to_the_same_weights(lab, expected, name):
    (experiment := Experiment.resume(lab.folder / f"{name}-run", lab.connect())).run(4)
    for key, tensor in experiment.model().state_dict().items():
        np.testing.assert_allclose(tensor, expected[name][key], rtol=1e-9)
    assert not list(lab.homes["lyon"].path.glob("datasets/**/Name*"))


def test_a_stored_run_can_be_forked_and_delivered(lab, expected):
    (fork := Experiment.resume(lab.folder / "plain-run", lab.connect()).fork(lab.folder / "fork")).run(4)
    for key, tensor in fork.model().state_dict().items():
        np.testing.assert_allclose(tensor, expected["plain"][key], rtol=1e-9)
    assert set(fork.deliver("model").values()) == {"delivered"}


def test_a_secure_run_that_stopped_inside_a_round_takes_that_round_again(lab, expected):
    assert list(lab.folder.glob("secure-run/rounds/2.secure-*"))
    (experiment := Experiment.resume(lab.folder / "secure-run", lab.connect())).run(3)
    np.testing.assert_allclose(flat(experiment.model()), expected["secure"], rtol=1e-9)


def test_a_private_run_goes_on_without_its_loss(lab):
    (experiment := Experiment.resume(lab.folder / "private-run", lab.connect())).run(3)
    assert experiment.history["loss"].isna().tolist() == [False, False, True]


def test_a_run_with_the_earlier_split_opens_whole_and_says_how_to_go_on(lab, expected):
    experiment = Experiment.resume(lab.folder / "holdout-run", federation := lab.connect())
    assert len(experiment.history) == 2
    assert flat(experiment.model()).tolist() == expected["holdout"]
    for refused in (lambda: experiment.run(3), experiment.evaluate, experiment.gradients):
        with pytest.raises(ConfigError, match=r"held out other rows.*weights=experiment.model\(\)"):
            refused()
    assert experiment.evaluate("mse", on=federation.search("data")).rows["lyon"] == 60
    onward = Experiment(Linear(), federation.search("hidden"), holdout=0.3, weights=experiment.model())
    onward.run(1)
    assert onward.history["loss"][0] < experiment.history["loss"][0]


def test_a_dataset_with_names_waits_until_its_owner_has_answered(lab):
    cohort = (federation := lab.connect()).search("named")
    experiment = Experiment(Linear(), cohort, schedule=Sync(timeout=2))
    with pytest.raises(RoundError, match="blocked. Its owner must say which columns identify patients"):
        experiment.run(1)
    with pytest.raises(fedmq.PolicyError, match="must say which columns"):
        federation["lyon"].dataset("named")
    assert "named waits for you: 'mrn', 'last_name'" in lab.owner("lyon", "dataset", "list")
    counts = lab.background(cohort.histogram, "y")
    lab.owner("lyon", "dataset", "update", "named", "--id", "mrn", "--hide", "last_name")
    assert counts.result(120).sum() == 120
    assert lab.listing("lyon", "dataset", "show", "named")["patients"] == 40


def test_a_dataset_that_now_reads_differently_waits_and_shows_its_owner_how(open_lab, tmp_path):
    unpack("misread", "photos", tmp_path)
    lab = open_lab()
    changes = {dataset["name"]: " ".join(dataset["changes"]) for dataset in lab.listing("lyon", "dataset", "list")}
    assert "--years-from" in changes.pop("years")
    assert changes == {
        "data": "",
        "messy": "",
        "photos": "1 of its images are now turned upright.",
        "resections": "It had 20 rows, and now has 21.",
        "sodium": "'analyte' differs in 20 rows. Row 1 was missing, and is now 'Na'.",
        "zones": "'seen' differs in 20 rows. Row 1 was 2024-06-01 12:00:00, and is now 2024-06-01 16:00:00 UTC.",
    }
    assert "Row 1 was missing" in lab.owner("lyon", "dataset", "show", "sodium")
    cohort = (federation := lab.connect()).search("sodium")
    with pytest.raises(fedmq.PolicyError, match="must accept how fedmq now reads it"):
        federation["lyon"].dataset("sodium")
    counts = lab.background(cohort.histogram, "analyte")
    lab.owner("lyon", "dataset", "update", "sodium")
    assert counts.result(120).to_dict() == {"Cl": 20, "K": 20, "Na": 20}
    with visiting(lab.homes["lyon"]) as maria:
        page = maria.get("/datasets/named/years")
        assert "reads it differently" in page.text and "fits two centuries" in page.text
        page = maria.get("/datasets/named/years/read")
        assert page.focus == "years_from"
        page = page.send("draft", years_from="2000", step="preview").send("draft", step="continue")
        assert page.send("result", step="apply").status == 200
    assert not lab.listing("lyon", "dataset", "show", "years")["changes"]


def test_a_file_with_a_skipped_line_is_no_longer_a_plans_to_read(lab):
    with pytest.raises(DataError, match="source.path is not available"):
        Experiment(FromFile(), lab.connect().search("titled")).run(1)


def test_a_job_whose_plan_was_running_is_charged(lab):
    assert lab.listing("lyon", "dataset", "show", "guarded")["budget"]["spent"] == pytest.approx(2, rel=1e-3)
    assert not lab.listing("lyon", "job", "list")


def test_a_folder_that_was_away_during_the_upgrade_needs_an_update(expected, open_lab, tmp_path):
    (folder := tmp_path / "exports/pictures").rename(away := tmp_path / "away")
    lab = open_lab(nodes=("lyon", "nice", "oslo"))
    away.rename(folder)
    experiment = Experiment.resume(tmp_path / "pictures-run", lab.connect(), accept_new_data=True)
    with pytest.raises(DataError, match="dataset update pictures"):
        experiment.run(3)
    lab.owner("lyon", "dataset", "update", "pictures")
    experiment.run(3)
    assert len(experiment.history) == 3


def test_a_home_is_not_migrated_under_a_node_that_still_runs(expected, tmp_path):
    with files.locked(tmp_path / "lyon/node.lock"), pytest.raises(ConfigError, match="Stop it"):
        Site.open(tmp_path / "lyon")
    with closing(Site.open(tmp_path / "lyon")) as site:
        assert len(site.catalog.all()) == len(list(tmp_path.glob("lyon/datasets/*.????????"))) == 6


def test_a_migration_that_fails_leaves_no_copy_behind_and_can_be_repeated(expected, tmp_path):
    stored = set(tmp_path.glob("lyon/datasets/*"))
    [last] = tmp_path.glob("lyon/datasets/guarded.*")
    last.rename(aside := tmp_path / "aside")
    pytest.raises(OSError, Site.open, tmp_path / "lyon")
    aside.rename(last)
    assert set(tmp_path.glob("lyon/datasets/*")) == stored
    with closing(Site.open(tmp_path / "lyon")) as site:
        assert len(site.catalog.all()) == 6
