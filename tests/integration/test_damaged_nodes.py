"""A node's home after damage or a restore: it gives the right answer, or says what to do."""

import os
import shutil
import sqlite3
import time
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

import fedmq
from fedmq import ConfigError, DataError, Experiment, PolicyError, RoundError
from support import bits, hospitals, until
from support.commands import offer
from support.plans import Linear, Logistic, Net

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*starts afresh")]

MEAN = hospitals()["lyon"]["a"].mean()


@pytest.fixture
def lab(open_lab):
    made = open_lab(approval=False)
    made.home = made.homes["lyon"].path
    return made


def zero(path, start, length):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(length))


def damage_copy(lab, name="data"):
    [copy] = (lab.home / "datasets").glob(f"{name}.*")
    zero(copy, 128, 256)


def mean(cohort):
    return cohort.describe(["a"]).loc["mean", "a"]


@pytest.mark.parametrize("was_in_use", [False, True])
def test_a_damaged_copy_of_a_table_is_made_again(lab, was_in_use):
    cohort = lab.cohort()
    if was_in_use:
        mean(cohort)
    damage_copy(lab)
    assert mean(cohort) == pytest.approx(MEAN)
    assert len(lab.events("lyon", "dataset copied again")) == 1


def test_a_run_goes_on_over_a_mended_copy_to_the_same_bits(lab):
    calm, disturbed = (Experiment(Net(), lab.cohort(), holdout=0.3) for _ in range(2))
    calm.run(3)
    disturbed.run(1)
    damage_copy(lab)
    disturbed.run(3)
    assert bits(disturbed.model()) == bits(calm.model())


def test_pointers_get_a_mended_copy(lab):
    offer(lab.home, lab.folder / "lyon.csv", "open", allow="pointers")
    damage_copy(lab, "open")
    assert len(lab.connect()["lyon"].dataset("open", "y")) == 60
    assert len(lab.events("lyon", "dataset copied again")) == 1


class Brightness(fedmq.TorchPlan):
    def model(self):
        import torch

        return torch.nn.Linear(1, 1)

    def data(self, source):
        return source.images()

    def loss(self, model, batch):
        return model.bias.sum() * 0 + batch[0].mean()


def test_a_damaged_copy_of_an_image_is_made_again(lab):
    for number in range(24):
        (folder := lab.folder / "images" / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((32, 32), 200, np.uint8)).save(folder / f"{number}.bmp")
    offer(lab.home, lab.folder / "images", "images", allow="train")
    experiment = Experiment(Brightness(), lab.connect().search("images"), batch_size=None)
    experiment.run(1)
    image = next(path for path in (lab.home / "datasets").glob("images.*.files/**/*") if path.is_file())
    content = image.read_bytes()
    image.unlink()  # It may be a link to the source.
    image.write_bytes(content[:-512] + bytes(512))
    experiment.run(2)
    assert experiment.history["loss"].nunique() == 1
    assert len(lab.events("lyon", "dataset copied again")) == 1


def test_a_copy_that_its_source_no_longer_gives_is_refused_until_the_owner_reads_it_again(lab):
    source = lab.folder / "lyon.csv"
    before, text = source.stat(), source.read_text()
    source.write_text(text.replace("0.", "1."))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    damage_copy(lab)
    pytest.raises(DataError, mean, lab.cohort()).match("copy of the dataset 'data' is damaged.*dataset update data")
    lab.owner("lyon", "dataset", "update", "data")
    assert mean(lab.cohort()) == pytest.approx(np.loadtxt(source, delimiter=",", skiprows=1)[:, 0].mean())


def test_a_damaged_state_is_named_and_a_fresh_fork_goes_on(lab, tmp_path):
    experiment = Experiment(Logistic(), lab.cohort(), tmp_path / "run")
    experiment.run(1)
    [state] = (lab.home / "runs").glob("*/state/1")
    zero(state, 0, 32)
    pytest.raises(RoundError, experiment.run, 2).match("state of this run is damaged.*afresh")
    fork = experiment.fork(tmp_path / "fork", afresh=True)
    fork.run(2)
    assert fork.history["round"].iloc[-1] == 2


@pytest.mark.parametrize("how", ["damaged", "gone"])
def test_a_request_whose_files_were_lost_on_the_node_is_run_again(lab, tmp_path, how):
    (calm := Experiment(Net(), lab.cohort())).run(2)
    experiment = Experiment(Net(), lab.cohort(), tmp_path / "run")
    experiment.run(1)
    until(lambda: not any(lab.home.glob("runs/*/blobs/*")))
    lab.owner("lyon", "pause")
    running = lab.background(experiment.run, 2)
    until(lambda: lab.listing("lyon", "job", "list"))
    for path in lab.home.glob("runs/*/blobs/*"):
        zero(path, 0, 16) if how == "damaged" else path.unlink()
    lab.owner("lyon", "unpause")
    pytest.raises(RoundError, running.result).match(f"A file that this job needs (is|was) {how}.*Run it again")
    experiment.run(2)
    assert bits(experiment.model()) == bits(calm.model())


def test_weights_that_a_power_cut_has_spoilt_are_fetched_again(lab, tmp_path):
    (calm := Experiment(Net(), lab.cohort())).run(1)
    calm.remove()
    until(lambda: not any(lab.home.glob("runs/*")))
    (experiment := Experiment(Net(), lab.cohort(), tmp_path / "run")).model()
    lab.owner("lyon", "pause")
    running = lab.background(experiment.run, 1)
    until(lambda: lab.listing("lyon", "job", "list"))
    lab.stop("lyon")
    first, *_ = lab.home.glob("runs/*/blobs/*")
    first.write_bytes(b"")
    lab.owner("lyon", "unpause")
    lab.start("lyon")
    running.result()
    assert bits(experiment.model()) == bits(calm.model())


def test_a_stored_reply_that_is_damaged_is_named_and_a_fork_goes_on(lab, tmp_path):
    experiment = Experiment(Linear(), lab.cohort(), tmp_path / "run")
    experiment.run(1)
    lab.meddle = lambda sender, post: [post] * (sender != "lyon" or post.to == ("lyon",))
    running = lab.background(experiment.run, 2)
    until(lambda: any(entry["round"] == 2 for entry in lab.events("lyon", "release")))
    lab.stop("lyon")
    zero(next(lab.home.glob("runs/*/replies/2.*")), 0, 16)
    lab.meddle = lambda sender, post: [post]
    lab.start("lyon")
    pytest.raises(RoundError, running.result).match(r"answer .* damaged.*experiment.fork\(directory\)")
    fork = experiment.fork(tmp_path / "fork")
    fork.run(2)
    assert fork.history["round"].iloc[-1] == 2


@pytest.mark.parametrize("how", ["missing", "empty", "damaged"])
def test_a_node_does_not_start_without_its_database_until_its_home_is_restored(lab, how, tmp_path):
    lab.stop("lyon")
    with closing(sqlite3.connect(path := lab.home / "node.sqlite")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        [[page]] = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'audit'")
    shutil.copytree(lab.home, tmp_path / "backup")
    if how == "damaged":
        zero(path, (page - 1) * 4096, 4096)
    else:
        path.unlink()
        if how == "empty":
            path.touch()
    pytest.raises(ConfigError, lab.start, "lyon").match(f"is {how}.*Restore the home")
    pytest.raises(ConfigError, lab.owner, "lyon", "audit", "verify").match(f"is {how}")
    restore(lab, tmp_path / "backup")
    assert mean(lab.cohort()) == pytest.approx(MEAN)


def restore(lab, backup):
    lab.stop("lyon")
    shutil.rmtree(lab.home)
    shutil.copytree(backup, lab.home)
    lab.start("lyon")


class Slow(Logistic):
    def model(self):
        time.sleep(2)
        return super().model()


def spend(lab):
    Experiment(Logistic(), lab.cohort(), dp=fedmq.DP(epsilon=1, delta=1e-5, rounds=1)).run(1)


def spent(lab):
    return lab.listing("lyon", "dataset", "show", "data")["budget"]["spent"]


def give_budget(lab):
    lab.owner("lyon", "dataset", "update", "data", "--epsilon", 4, "--delta", 1e-5, "--categories", "y=0,1")


def back_up(lab, backup):
    lab.stop("lyon")
    shutil.copytree(lab.home, backup)
    lab.start("lyon")


@pytest.mark.parametrize("machine", ["the same", "another"])
def test_a_restored_home_holds_its_budget_until_its_owner_states_what_was_spent(lab, tmp_path, monkeypatch, machine):
    give_budget(lab)
    back_up(lab, tmp_path / "backup")
    spend(lab)
    before = spent(lab)
    if machine == "another":
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))
    restore(lab, tmp_path / "backup")
    until(lambda: "is held" in lab.owner("lyon", "status"))
    pytest.raises(PolicyError, spend, lab).match("is held.*dataset spent data")
    assert spent(lab) == before
    pytest.raises(ConfigError, lab.owner, "lyon", "dataset", "spent", "data", 0.5).match("At least")
    lab.owner("lyon", "dataset", "spent", "data", 2)
    assert spent(lab) == pytest.approx(2)
    spend(lab)
    assert 2 < spent(lab) < 3


def test_a_round_that_a_restored_home_has_released_already_pays_again(lab, tmp_path):
    give_budget(lab)
    dp = fedmq.DP(epsilon=1, delta=1e-5, rounds=1)
    with lab.federation() as federation:
        experiment = Experiment(Slow(), federation.search("data"), tmp_path / "run", dp=dp)
        running = lab.background(experiment.run, 1)
        until(lambda: spent(lab))
        lab.stop("lyon")
        assert not any(entry["round"] for entry in lab.events("lyon", "release"))
        shutil.copytree(lab.home, tmp_path / "backup")
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        lab.start("lyon")
        running.result()
    assert spent(lab) == pytest.approx(1, abs=0.01)
    restore(lab, tmp_path / "backup")
    fedmq.Experiment.resume(tmp_path / "copy", lab.connect()).run(1)
    assert spent(lab) > 1.2


def test_a_home_whose_witnesses_are_both_gone_holds_its_budgets(lab, tmp_path, monkeypatch):
    give_budget(lab)
    until(lambda: lab.links["lyon"].note())
    back_up(lab, tmp_path / "backup")
    spend(lab)
    lab.stop("lyon")
    lab.link("lyon").keep_note(b"")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))
    shutil.rmtree(lab.home)
    shutil.copytree(tmp_path / "backup", lab.home)
    lab.start("lyon")
    pytest.raises(PolicyError, spend, lab).match("is held")


def test_a_note_that_the_broker_has_lost_is_written_again(lab):
    give_budget(lab)
    spend(lab)
    lab.stop("lyon")
    lab.link("lyon").keep_note(b"")
    lab.start("lyon")
    until(lambda: lab.links["lyon"].note())
    assert "held" not in lab.owner("lyon", "status")


def test_a_home_from_before_its_budget_releases_nothing_exact(lab, tmp_path):
    back_up(lab, tmp_path / "backup")
    give_budget(lab)
    spend(lab)
    restore(lab, tmp_path / "backup")
    pytest.raises(PolicyError, mean, lab.cohort()).match("budget")


def test_a_restored_home_that_has_missed_nothing_goes_on(lab, tmp_path):
    give_budget(lab)
    spend(lab)
    back_up(lab, tmp_path / "backup")
    restore(lab, tmp_path / "backup")
    spend(lab)
    assert 1 < spent(lab) < 2 and "held" not in lab.owner("lyon", "status")
