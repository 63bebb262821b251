"""What is stopped stays stopped, and what hangs stops nothing else."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import psutil
import pytest
import torch

from fedmq import DP, Experiment, PolicyError
from fedmq.node.sandbox.forking import ForkServer
from support import hospitals, until
from support.commands import offer
from support.lab import Lab
from support.plans import Logistic

pytestmark = pytest.mark.slow


@pytest.fixture
def lab(open_lab):
    return open_lab(approval=False)


def process_of(lab):
    """The one whose plan has written down its id."""
    path = until(lambda: next(lab.homes["lyon"].path.glob("scratch/*/scratch/pid"), None))
    return psutil.Process(int(until(path.read_text)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Restless(Logistic):
    def data(self, source):
        with open("pid", "w") as file:
            file.write(str(os.getpid()))
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        can_set_timers = ctypes.CDLL(None).timer_create(0, None, ctypes.byref(ctypes.c_void_p())) == 0
        assert not can_set_timers
        return source.arrays("y", ["a"])


def test_a_plan_is_frozen_between_its_jobs_and_ended_by_a_pause(lab):
    experiment = Experiment(Restless(), lab.cohort())
    for round in (1, 2):
        experiment.run(round)
        until(lambda: process_of(lab).status() == psutil.STATUS_STOPPED)
    worker = process_of(lab)
    lab.owner("lyon", "pause")
    until(lambda: has_ended(worker))


class Parent(Logistic):
    def data(self, source):
        if not os.fork():
            with open("pid", "w") as file:
                file.write(str(os.getpid()))
        time.sleep(600)


def test_a_plans_children_do_not_outlive_a_fork_server_that_is_killed(tmp_path):
    with closing(ForkServer()) as forks, closing(Lab(tmp_path, forks, approval=False)) as lab:
        experiment = Experiment(Parent(), lab.cohort())
        lab.background(experiment.run, 1)
        child = process_of(lab)
        os.kill(os.getsid(child.pid), signal.SIGKILL)
        until(lambda: has_ended(child))
        experiment.cancel()


def test_an_owner_cancels_a_run_until_they_lift_that(lab, tmp_path):
    experiment = Experiment(Logistic(), lab.cohort())
    experiment.run(1)
    [run] = lab.listing("lyon", "run", "list")
    assert (run["round"], run["local_layers"]) == (1, False) and run["state_mib"] > 0
    lab.owner("lyon", "run", "cancel", run["id"][:6])
    pytest.raises(PolicyError, experiment.run, 2).match("cancelled this run.*--lift")
    pytest.raises(PolicyError, experiment.fork(tmp_path / "fork").run, 2).match(f"cancel {run['id']} --lift")
    lab.owner("lyon", "run", "cancel", run["id"], "--lift")
    experiment.run(2)


def test_a_researcher_cannot_remove_a_run_that_its_owner_has_cancelled(lab):
    (experiment := Experiment(Logistic(), lab.cohort())).run(1)
    [run] = lab.listing("lyon", "run", "list")
    lab.owner("lyon", "run", "cancel", run["id"])
    experiment.remove()
    until(lambda: any(entry["command"] == "remove" for entry in lab.events("lyon", "refusal")))
    assert [one["status"] for one in lab.listing("lyon", "run", "list")] == ["cancelled"]


def test_a_pause_ends_a_command_on_objects(lab):
    offer(lab.homes["lyon"].path, lab.folder / "lyon.csv", "open", allow="pointers")
    column, senders = lab.connect()["lyon"].put(torch.ones(8000, 1, dtype=torch.int16)), []
    matrix = column @ column.t()
    assert matrix[0, 0].get() == 1
    lab.meddle = lambda sender, post: senders.append(sender) or [post]
    running = lab.background(lambda: (matrix @ matrix @ matrix @ matrix).sum().get())
    until(lambda: senders.count("lyon") > 3)  # It keeps saying that it is working.
    lab.owner("lyon", "pause")
    pytest.raises(PolicyError, running.result).match("paused it")


def test_requests_whose_researcher_has_gone_spend_nothing_and_block_nobody(lab):
    lab.owner("lyon", "dataset", "update", "data", "--epsilon", 4, "--delta", 1e-5, "--categories", "y=0,1")
    lab.set_rules("lyon", max_queued=2)
    dp = DP(epsilon=1, delta=1e-5, rounds=1)
    runs = [Experiment(Logistic(), lab.cohort(), dp=dp) for _ in range(2)]
    for experiment in runs:
        experiment.model()
    lab.owner("lyon", "pause")
    running = [lab.background(experiment.run, 1) for experiment in runs]
    until(lambda: len(lab.listing("lyon", "job", "list")) == 2)
    lab.meddle = lambda sender, post: [post] * (sender != "ann")
    lab.owner("lyon", "unpause")
    until(lambda: len(lab.events("lyon", "lapsed")) == 2)
    assert lab.listing("lyon", "job", "list") == []
    assert lab.listing("lyon", "dataset", "show", "data")["budget"]["spent"] == 0
    lab.meddle = lambda sender, post: [post]
    for future in running:
        future.result()
    assert [len(experiment.history) for experiment in runs] == [1, 1]


HOLD = """
import fcntl, os, signal, sys
signal.signal(signal.SIGIO, signal.SIG_IGN)
fcntl.fcntl(os.open(sys.argv[1], os.O_RDWR), fcntl.F_SETLEASE, fcntl.F_WRLCK)
print(flush=True)
sys.stdin.read()
"""


def test_a_path_that_hangs_stops_its_dataset_alone(lab):
    """Opening a file hangs while another process has a lease on it, as it does on a dead mount."""
    hospitals()["nice"].to_csv(path := lab.folder / "mounted.csv", index=False)
    offer(lab.homes["lyon"].path, path, "mounted")
    lab.set_rules("lyon", concurrent_jobs=1)
    mounted = lab.connect().search("mounted")
    path.touch()
    with subprocess.Popen([sys.executable, "-c", HOLD, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        waiting = lab.background(mounted.describe)
        until(lambda: "mounted does not answer" in lab.owner("lyon", "status"))
        assert lab.cohort().describe().loc["count", "a"] == 60 and not waiting.done()
    assert waiting.result().loc["count", "a"] == 100
