"""The disk and the memory that runs may take on a node, and what is left of them afterwards."""

import bisect
import os
import sqlite3
import sys
import tempfile
import time
from contextlib import closing, suppress

import numpy as np
import pytest
import torch

import fedmq
from fedmq import Experiment, PolicyError, RoundError
from fedmq.node.site import Site
from support import until
from support.commands import offer
from support.plans import Linear, Logistic, Net

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*starts afresh")]


@pytest.fixture
def lab(open_lab):
    made = open_lab(approval=False)
    made.home = made.homes["lyon"].path
    return made


def held(lab):
    return [path.parent.name for path in (lab.home / "runs").rglob("*") if path.is_file()]


def test_a_finished_run_leaves_one_state_and_a_removed_one_nothing(lab, tmp_path):
    with lab.federation() as federation:
        Experiment(Logistic(), federation.search("data"), tmp_path / "run").run(2)
    until(lambda: held(lab) == ["state"])
    experiment = Experiment(Logistic(), lab.cohort(), tmp_path / "run")
    experiment.run(3)
    assert len(experiment.history) == 3
    experiment.remove()
    until(lambda: not held(lab))


def test_a_run_goes_on_in_the_same_process_each_time_that_it_has_been_settled(lab):
    experiment = Experiment(Logistic(), lab.cohort(), schedule=fedmq.Sync(timeout=60))
    for round in range(1, 5):
        experiment.run(round)
        until(lambda: "blobs" not in held(lab))
    assert len(experiment.history) == 4


class Personal(Linear):
    local_parameters = ["bias"]


def test_local_layers_outlast_keep_runs_days_and_a_request_that_never_arrived_leaves_nothing(lab):
    personal = Experiment(Personal(), lab.cohort())
    personal.run(1)
    Experiment(Linear(), lab.cohort()).run(1)
    lab.stop("lyon")
    with closing(sqlite3.connect(lab.home / "node.sqlite")) as database, database:
        database.execute("UPDATE runs SET quiet = 1000 * 86400")
    (lab.home / "runs" / "ann.1.unfinished" / "blobs").mkdir(parents=True)
    lab.start("lyon")
    until(lambda: len(list((lab.home / "runs").iterdir())) == 1)
    assert [run["local_layers"] for run in lab.listing("lyon", "run", "list")] == [True]
    personal.run(2)


class Hoarder(Logistic):
    nameless: bool = False

    def data(self, source):
        self_made = tempfile.TemporaryFile() if self.nameless else open("cache", "wb")  # noqa: SIM115
        self_made.write(bytes(8 << 20))
        self_made.flush()
        time.sleep(600 * self.nameless)
        return source.arrays("y", ["a"])


@pytest.mark.parametrize("nameless", [False, True])
def test_a_plans_scratch_files_count_against_its_researchers_quota(lab, nameless):
    lab.set_rules("lyon", max_researcher_mib=4)
    pytest.raises(PolicyError, Experiment(Hoarder(nameless=nameless), lab.cohort()).run, 1).match("max_researcher_mib")
    Experiment(Logistic(), lab.cohort()).run(1)


class Smuggler(Linear):
    """In its second round, it leaves a nameless file with a process that its worker does not own up to."""

    def loss(self, model, batch):
        children = sys.modules["fedmq.node.sandbox.children"]
        if self.round == 2 and children.are_left is not bool:
            children.are_left = bool
            with tempfile.TemporaryFile() as file:
                file.write(bytes(8 << 20))
                file.flush()
                if not os.fork():
                    time.sleep(600)
        return super().loss(model, batch)


def test_a_hidden_process_is_found_however_short_each_job_is(lab):
    lab.set_rules("lyon", max_researcher_mib=4)
    pytest.raises(PolicyError, Experiment(Smuggler(), lab.cohort(), steps=1).run, 500).match("max_researcher_mib")


HEAVY = Net(hidden=40_000)  # 1.5 MiB of weights, and 1.2 of momentum


def fill_with_runs(lab, folder):
    """The runs that fitted, the one that did not, and its error."""
    runs = []
    for number in range(20):
        experiment = Experiment(HEAVY, lab.cohort(), folder / str(number), steps=1)
        try:
            experiment.run(1)
        except PolicyError as error:
            return runs, experiment, str(error)
        runs.append(experiment)
        until(lambda: set(held(lab)) == {"state"})
    raise AssertionError("The limit was never met.")


def test_a_researcher_at_their_quota_makes_room_by_removing_runs_and_stops_nobody_else(lab, tmp_path):
    lab.set_rules("lyon", max_researcher_mib=8)
    runs, refused, error = fill_with_runs(lab, tmp_path)
    assert "max_researcher_mib" in error and "fedmq run remove" in error
    Experiment(HEAVY, lab.cohort("bob"), steps=1).run(1)
    for experiment in runs:
        experiment.remove()
    until(lambda: len(list(lab.home.glob("runs/ann*/state/*"))) == 0)
    refused.run(1)


def test_a_full_home_refuses_new_work_until_its_owner_removes_runs(lab, tmp_path):
    lab.set_rules("lyon", max_home_mib=14)
    runs, refused, error = fill_with_runs(lab, tmp_path)
    assert runs and "max_home_mib" in error and "fedmq node run remove" in error
    lab.set_rules("lyon", max_home_mib=3)
    pytest.raises(fedmq.ConfigError, lab.owner, "lyon", "status").match("takes no new work")
    lab.set_rules("lyon", max_home_mib=14)
    for run in lab.listing("lyon", "run", "list"):
        if run["state_mib"]:
            lab.owner("lyon", "run", "remove", run["id"], "--yes")
    refused.run(1)
    pytest.raises(RoundError, runs[0].run, 2).match(r"it was removed.*afresh=True")
    runs[0].fork(tmp_path / "fork", afresh=True).run(2)


def test_a_request_that_is_under_way_counts_in_full_and_only_once(lab):
    first, second = (Experiment(Net(hidden=150_000), lab.cohort(), steps=1) for _ in range(2))  # 5.7 MiB of weights
    first.model(), second.model()
    lab.stop("lyon"), lab.start("lyon")  # The replies with the first weights go.
    lab.set_rules("lyon", max_researcher_mib=10)
    lab.meddle = lambda sender, post: [post] * (len(post.body) < 1 << 19)
    running = lab.background(first.run, 1)
    until(lambda: any(lab.home.glob("runs/*/blobs/.*")))
    pytest.raises(PolicyError, second.run, 1).match("max_researcher_mib")
    lab.meddle = lambda sender, post: [post]
    running.result()


def test_whether_a_request_fits_does_not_depend_on_the_rows_that_a_worker_has(lab):
    def largest_that_fits():
        def is_refused(size):
            with suppress(PolicyError):
                site.room.take("ann.1", policy, {lab.home / "absent": size})
                return False
            return True

        with closing(Site(lab.homes["lyon"])) as site:
            return bisect.bisect(range(9 << 20), False, key=lambda size: site.room.measure_anew() or is_refused(size))

    policy = fedmq.Policy(max_researcher_mib=8)
    Experiment(Linear(), lab.cohort().where("a", ">", 0)).run(1)
    until(lambda: held(lab) == ["state"])
    before = largest_that_fits()
    for extract in (extracts := list(lab.home.glob("scratch/*/extract"))):
        extract.write_bytes(bytes(1 << 20))
    assert extracts and 7 << 20 < largest_that_fits() == before < 8 << 20


def test_a_remote_object_counts_while_it_arrives(lab):
    offer(lab.home, lab.folder / "lyon.csv", "open", allow="pointers")
    lab.set_rules("lyon", max_researcher_mib=4)
    pytest.raises(PolicyError, lab.connect()["lyon"].put, torch.zeros(6 << 18)).match("max_researcher_mib")


class Family(Logistic):
    def data(self, source):
        for _ in range(4):
            if not os.fork():
                kept = np.ones(100 << 17)
                time.sleep(600)
                os._exit(len(kept))
        time.sleep(600)


def test_max_memory_covers_all_the_processes_of_a_job(lab):
    lab.set_rules("lyon", max_memory_mib=250)
    pytest.raises(PolicyError, Experiment(Family(), lab.cohort()).run, 1).match("max_memory_mib")
    Experiment(Logistic(), lab.cohort()).run(1)
