"""One run of the study in a `World`, to be disturbed, and the promises that must hold when it ends."""

import json
import os
import re
import signal
import sys
from collections import Counter
from concurrent.futures import Future
from threading import Thread

import psutil

from support import ROOT, bits, study, until
from support.commands import Service


def in_background(function, *arguments, **options):
    """Unlike a pool's, the thread does not hold up the tests' end if a broken run never returns."""
    future = Future()

    def call():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=call, daemon=True).start()
    return future


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def descendants(service, word):
    family = psutil.Process(service.process.pid).children(recursive=True)
    return [one for one in family if one.status() != psutil.STATUS_ZOMBIE and word in " ".join(one.cmdline())]


def workers(node):
    return [one for one in descendants(node, "forking") if one.ppid() != node.process.pid]


class Trial:
    def __init__(self, world, directory, undisturbed, secure, rounds=3, **fields):
        self.world, self.directory, self.rounds = world, directory, rounds
        self._undisturbed, self._options, self._fields = undisturbed, {"secure": secure}, fields
        self._offsets = {name: len(node.output) for name, node in world.nodes.items()}

    def open(self, federation):
        cohort = federation.search("heart", nodes=list(self.world.nodes))
        self.experiment = study.experiment(cohort, self.directory, self._options, **self._fields)
        return self.experiment

    def go_on(self):
        return in_background(self.experiment.run, self.rounds, progress=False)

    def script(self):
        """The researcher as a process of its own."""
        fields = json.dumps(self._fields | {"options": self._options})
        command = [sys.executable, "-m", study.__name__, self.world.folder / "ann", self.directory, self.rounds, fields]
        return Service(self.directory.with_suffix(".log"), "started", *command, cwd=ROOT / "tests")

    def trainings(self, node):
        """How often each round was begun there."""
        output = self.world.nodes[node].output[self._offsets[node] :]
        return Counter(map(int, re.findall(r"training round (\d+)\.", output)))

    @property
    def id(self):
        return json.loads((self.directory / "run.json").read_text())["id"]

    def releases(self, node):
        events = self.world.events(node, "release")
        return Counter(event["round"] for event in events if (event["run"], event["command"]) == (self.id, "train"))

    def await_training(self, node, round):
        until(lambda: self.trainings(node)[round])

    def check(self, result=None, redone=0):
        """`redone` is how many unfinished rounds a node may have begun again."""
        expected = self._undisturbed(tuple(self.world.nodes), self.rounds, self._fields.get("ballast"), **self._options)
        assert (result or bits(self.experiment.model())) == expected
        for node in self.world.nodes:
            assert self.releases(node) == Counter(range(1, self.rounds + 1))
            assert self.rounds <= self.trainings(node).total() <= self.rounds + redone
            assert "is whole" in self.world.owner(node, "audit", "verify")
