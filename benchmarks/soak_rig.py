"""A real federation for the soak, made with the commands that people use. Each process can be started again."""

import json
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil

from fedmq.broker.server import Server, free_ports
from fedmq.shared.processes import ChildProcess

FEDMQ = [sys.executable, "-m", "fedmq"]
NODES = ["a", "b", "c"]
ROWS, DELTA = 200, 1e-5


def tables(seed=0):
    """Of values that a CSV file holds exactly."""
    rng = np.random.default_rng(seed)
    frames = {name: pd.DataFrame(rng.normal(size=(ROWS, 8)).round(3)).add_prefix("x") for name in NODES}
    return {name: frame.assign(y=(frame.x0 + frame.x1 > 0).astype(int)) for name, frame in frames.items()}


def command(*arguments):
    return subprocess.run([*FEDMQ, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def until(condition, what):
    deadline = time.monotonic() + 600
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Waited in vain for {what}.")
        time.sleep(0.01)


class Rig:
    """Each node has the dataset `data`, and `private` with a budget."""

    def __init__(self, folder, stack):
        self.folder, self.processes = folder, {}
        self._log = stack.enter_context((folder / "log").open("wb"))
        self._commands = {"broker": [*FEDMQ, "broker", "start", folder / "broker"]}
        stack.callback(lambda: [self.stop(name) for name in reversed(list(self.processes))])
        command("federation", "init", folder / "broker", "--broker", f"localhost:{free_ports(1)[0]}")
        command("federation", "add", folder / "broker", "--researcher", "ann", "--home", folder / "ann")
        for name in NODES:
            self._add_node(name)
        for name in self._commands:
            self.start(name)
        for name in NODES:
            until(lambda name=name: self._is_connected(name), f"the node {name}")

    def _add_node(self, name):
        home, access = self.folder / name, ["--allow", "train,stats", "--researcher", "ann"]
        command("federation", "add", self.folder / "broker", "--node", name, "--home", home)
        budget = ["--epsilon", 1000, "--delta", DELTA, "--categories", "y=0,1"]
        for seed, (dataset, options) in enumerate({"data": [], "private": budget}.items()):
            tables(seed)[name].to_csv(path := self.folder / f"{name}-{dataset}.csv", index=False)
            command("node", "dataset", "add", path, "--name", dataset, *access, *options, "--home", home)
        policy = home / "policy.toml"
        policy.write_text(f"approval = false\nthreads = 1\n{policy.read_text()}")
        self._commands[name] = [*FEDMQ, "node", "start", "--home", home]

    def _is_connected(self, name):
        with suppress(subprocess.CalledProcessError):
            return command("node", "status", "--home", self.folder / name)
        return False

    def start(self, name, *arguments):
        """With `arguments`, it is a Python program."""
        self.stop(name)
        if arguments:
            self._commands[name] = [sys.executable, *arguments]
        self.processes[name] = ChildProcess(list(map(str, self._commands[name])), output=self._log)

    def stop(self, name):
        if process := self.processes.pop(name, None):
            process.stop()

    def family(self, name):
        head = psutil.Process(self.processes[name].pid)
        return [head, *head.children(recursive=True)]

    def listing(self, node, *arguments):
        return json.loads(command("node", *arguments, "--json", "--home", self.folder / node))

    def queues(self):
        """How many there are, and the messages in them."""
        lines = Server(self.folder / "broker" / "broker").control("list_queues", "-p", "fedmq", "messages").split()[1:]
        return len(lines), sum(map(int, lines))
