"""What a node meets in its second year: damaged files, a lost database, finished runs, and plans that do not stop."""

import shutil
import sqlite3
import threading
import time
from contextlib import closing

import psutil
import pytest
from sklearn.linear_model import SGDClassifier

import fedmq
from support import until


class Linear(fedmq.SklearnPlan):
    def model(self):
        return SGDClassifier(loss="log_loss", learning_rate="constant", eta0=0.05)

    def data(self, source):
        return source.arrays("y")


class Restless(Linear):
    def data(self, source):
        import os

        with open("pid", "w") as file:
            file.write(str(os.getpid()))
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        return source.arrays("y")


@pytest.fixture
def lab(open_lab):
    lab = open_lab(approval=False)
    (lab.folder / "small.csv").write_text("x,y\n" + "".join(f"{n / 100},{n % 2}\n" for n in range(100)))
    options = ["--name", "small", "--allow", "train,stats", "--researcher", "all"]
    lab.owner("lyon", "dataset", "add", lab.folder / "small.csv", *options)
    return lab


def zero(path, start, length):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(length))


def test_a_damaged_copy_of_a_table_is_made_again(lab):
    [copy] = (lab.homes["lyon"].path / "datasets").glob("small.*")
    zero(copy, 256, 256)
    assert lab.connect().search("small").describe(["x"]).loc["mean", "x"] == pytest.approx(0.495)
    assert len(lab.events("lyon", "dataset copied again")) == 1


def test_a_damaged_state_is_named_and_a_fresh_fork_goes_on(lab, tmp_path):
    experiment = fedmq.Experiment(Linear(), lab.connect().search("small"), tmp_path / "run")
    experiment.run(1, progress=False)
    [state] = (lab.homes["lyon"].path / "runs").glob("*/state/1")
    zero(state, 0, 32)
    pytest.raises(fedmq.RoundError, experiment.run, 2, progress=False).match("state of this run is damaged.*afresh")
    with pytest.warns(UserWarning, match="starts afresh"):
        fork = experiment.fork(tmp_path / "fork", afresh=True)
    fork.run(2, progress=False)
    assert fork.history["round"].iloc[-1] == 2


@pytest.mark.parametrize("how", ["missing", "empty", "damaged"])
def test_a_node_does_not_start_without_its_database(lab, how):
    lab.stop("lyon")
    path = lab.homes["lyon"].path / "node.sqlite"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        [[page]] = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'audit'")
    if how == "damaged":
        zero(path, (page - 1) * 4096, 4096)
    else:
        path.unlink()
        if how == "empty":
            path.touch()
    pytest.raises(fedmq.ConfigError, lab.start, "lyon").match(f"is {how}.*Restore the home")
    pytest.raises(fedmq.ConfigError, lab.owner, "lyon", "audit", "verify").match(f"is {how}")


def test_a_finished_run_leaves_one_state_and_a_removed_one_nothing(lab, tmp_path):
    def held():
        return [path.parent.name for path in (lab.homes["lyon"].path / "runs").rglob("*") if path.is_file()]

    with lab.federation() as federation:
        fedmq.Experiment(Linear(), federation.search("small"), tmp_path / "run").run(2, progress=False)
    until(lambda: held() == ["state"])
    experiment = fedmq.Experiment(Linear(), lab.connect().search("small"), tmp_path / "run")
    experiment.run(3, progress=False)
    assert len(experiment.history) == 3
    experiment.remove()
    until(lambda: not held())


def test_a_plan_is_frozen_between_its_jobs(lab):
    experiment = fedmq.Experiment(Restless(), lab.connect().search("small"))
    for round in (1, 2):
        experiment.run(round, progress=False)
        [pid] = (lab.homes["lyon"].path / "scratch").glob("*/scratch/pid")
        worker = psutil.Process(int(pid.read_text()))
        until(lambda worker=worker: worker.status() == psutil.STATUS_STOPPED)


class Hoarder(Linear):
    def data(self, source):
        with open("cache", "wb") as file:
            file.write(bytes(8 << 20))
        return source.arrays("y")


def test_a_plans_scratch_files_count_against_its_researchers_quota(lab):
    lab.set_rules("lyon", max_researcher_mib=4)
    cohort = lab.connect().search("small")
    pytest.raises(fedmq.PolicyError, fedmq.Experiment(Hoarder(), cohort).run, 1).match("max_researcher_mib")
    fedmq.Experiment(Linear(), cohort).run(1, progress=False)


def test_an_owner_cancels_a_run_until_they_lift_that_and_removes_it_for_good(lab):
    experiment = fedmq.Experiment(Linear(), lab.connect().search("small"))
    experiment.run(1, progress=False)
    [run] = lab.listing("lyon", "run", "list")
    assert (run["round"], run["local_layers"]) == (1, False) and run["state_mib"] > 0
    lab.owner("lyon", "run", "cancel", run["id"][:6])
    pytest.raises(fedmq.PolicyError, experiment.run, 2).match("cancelled this run.*--lift")
    lab.owner("lyon", "run", "cancel", run["id"], "--lift")
    experiment.run(2, progress=False)
    lab.owner("lyon", "run", "remove", run["id"], "--yes")
    assert lab.listing("lyon", "run", "list") == []
    pytest.raises(fedmq.RoundError, experiment.run, 3).match("it was removed")


def test_a_restored_home_holds_its_budget_until_its_owner_states_what_was_spent(lab, tmp_path):
    def spend():
        dp = fedmq.DP(epsilon=1, delta=1e-5, rounds=1)
        fedmq.Experiment(Linear(), lab.connect().search("small"), dp=dp).run(1, progress=False)

    def spent():
        return lab.listing("lyon", "dataset", "show", "small")["budget"]["spent"]

    home = lab.homes["lyon"].path
    lab.owner("lyon", "dataset", "update", "small", "--epsilon", 4, "--delta", 1e-5, "--categories", "y=0,1")
    lab.stop("lyon")
    shutil.copytree(home, tmp_path / "backup")
    lab.start("lyon")
    spend()
    before = spent()
    lab.stop("lyon")
    shutil.rmtree(home)
    shutil.copytree(tmp_path / "backup", home)
    lab.start("lyon")
    pytest.raises(fedmq.PolicyError, spend).match("is held.*dataset spent small")
    assert spent() == before
    pytest.raises(fedmq.ConfigError, lab.owner, "lyon", "dataset", "spent", "small", 0.5).match("At least")
    lab.owner("lyon", "dataset", "spent", "small", 2)
    assert spent() == pytest.approx(2)
    spend()
    assert 2 < spent() < 3


def test_a_run_goes_on_in_the_same_process_each_time_that_it_has_been_settled(lab):
    federation = lab.connect()
    experiment = fedmq.Experiment(Linear(), federation.search("small"), schedule=fedmq.Sync(timeout=60))
    for round in range(1, 5):
        experiment.run(round, progress=False)
        until(lambda: not any((lab.homes["lyon"].path / "runs").glob("*/blobs/*")))
    assert len(experiment.history) == 4
