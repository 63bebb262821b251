"""Two long trials of a run with Scaffold, momentum and a server optimizer, on real processes and a real broker.

    python benchmarks/soak.py kills [100]      kill -9 a random process at a random moment, and compare the bits
    python benchmarks/soak.py rounds [1000]    watch memory, open files, disk and queue depth on every side

Each exits with 1 if the bits differ or something grows.
"""

import hashlib
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch

import fedmq
from fedmq import simulation
from fedmq.broker.amqp import AmqpLink
from fedmq.broker.endpoint import Endpoint, declare_routes
from fedmq.broker.server import PrivateBroker
from fedmq.node import simulated
from fedmq.shared.processes import ChildProcess, scratch_folder
from fedmq.shared.trust.home import Home

NODES = ["a", "b", "c"]


class Stateful(fedmq.TorchPlan):
    def model(self):  # 1.2 MB, so that it travels in chunks
        layers = [torch.nn.Linear(8, 512), torch.nn.BatchNorm1d(512), torch.nn.Tanh(), torch.nn.Linear(512, 512)]
        return torch.nn.Sequential(*layers, torch.nn.Dropout(0.1), torch.nn.Tanh(), torch.nn.Linear(512, 2))

    def data(self, source):
        return source.tensors("y")

    def loss(self, model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.5)


def tables():
    rng = np.random.default_rng(0)
    frames = {name: pd.DataFrame(rng.normal(size=(200, 8))).add_prefix("x") for name in NODES}
    return {name: frame.assign(y=(frame.x0 + frame.x1 > 0).astype(int)) for name, frame in frames.items()}


def study(federation, directory):
    cohort, server = federation.search("data", nodes=NODES), fedmq.optim.FedAvgM(1.0, 0.5)
    return fedmq.Experiment(Stateful(), cohort, directory, steps=3, scaffold=True, server_optimizer=server)


def digest(experiment):
    return hashlib.sha256(fedmq.serialize(dict(experiment.model().state_dict()))).hexdigest()[:16]


def connect(home):
    return fedmq.Federation(home, AmqpLink(Endpoint.from_url(os.environ["SOAK_BROKER"]), home.name))


class Rig:
    """A broker, the nodes and a researcher who never stops, each of which can be started again."""

    def __init__(self, folder, stack):
        self.folder, self.processes, self._stacks = folder, {}, {}
        (folder / "broker").mkdir()
        self.broker = PrivateBroker(folder / "broker")
        os.environ["SOAK_BROKER"] = self.broker.url
        self.researcher, homes = simulation.enrol(folder, tables(), None)
        self.homes = {home.name: home for home in homes}
        stack.callback(lambda: [self.stop(name) for name in reversed(list(self._stacks))])
        self.start("broker")
        declare_routes(Endpoint.from_url(self.broker.url), [self.researcher.name, *NODES])
        for name in (*NODES, "researcher"):
            self.start(name)

    def start(self, name):
        self.stop(name)
        stack = self._stacks[name] = ExitStack()
        if name == "broker":
            self.processes[name] = stack.enter_context(self.broker.running("127.0.0.1", self.broker.port))
            return
        command = [sys.executable, __file__, "research", str(self.researcher.path), str(self.folder / "run")]
        self.processes[name] = (
            simulated.start(self.homes[name], self.broker.url) if name in NODES else ChildProcess(command)
        )
        stack.callback(self.processes[name].stop)

    def stop(self, name):
        self._stacks.pop(name, ExitStack()).close()

    @property
    def done(self):
        history = self.folder / "run" / "history.jsonl"
        return history.read_bytes().count(b"\n") if history.exists() else 0

    def await_round(self, number):
        deadline = time.monotonic() + 600
        while self.done < number:
            if time.monotonic() > deadline or not self.processes["researcher"].running:
                sys.exit(f"The run has stopped after round {self.done}.")
            time.sleep(0.01)

    def family(self, name):
        head = psutil.Process(self.processes[name].pid)
        return [head, *head.children(recursive=True)]


def kills(rig, count):
    rng, victims, recoveries = random.Random(0), Counter(), {}
    for _ in range(count):
        rig.await_round(rig.done + 1)
        time.sleep(rng.uniform(0, 0.4))
        kind, node = rng.choice(["node", "node", "worker", "researcher", "broker"]), rng.choice(NODES)
        name, started = node if kind in ("node", "worker") else kind, time.monotonic()
        os.kill(rig.family(name)[-1].pid if kind == "worker" else rig.processes[name].pid, signal.SIGKILL)
        if kind != "worker":
            rig.start(name)
        rig.await_round(rig.done + 2)
        victims[kind] += 1
        recoveries.setdefault(kind, []).append(time.monotonic() - started)
    rig.stop("researcher")
    with connect(rig.researcher) as federation:
        disturbed = digest(fedmq.Experiment.resume(rig.folder / "run", federation))
    with fedmq.simulate(tables()) as federation:
        (calm := study(federation, None)).run(rig.done, progress=False)
    for kind, seconds in sorted(recoveries.items()):
        usual, worst = np.median(seconds), max(seconds)
        print(f"{kind}: {victims[kind]} kills; two more rounds after {usual:.1f} s, at worst {worst:.1f}")
    print(f"After {rig.done} rounds: {disturbed}, and undisturbed {digest(calm)}")
    return disturbed == digest(calm)


def disk(folder):
    """Without the history and the node's database, whose audit log is meant to grow."""
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            total += path.stat().st_size * (path.is_file() and not path.name.startswith(("history", "node.sqlite")))
    return total


def sample(rig):
    folders = {"researcher": rig.folder / "run", "node": rig.homes["a"].path, "broker": rig.folder / "broker" / "data"}
    figures = {}
    for side, folder in folders.items():
        family = rig.family("a" if side == "node" else side)
        figures[side, "MiB of memory"] = sum(one.memory_info().rss - one.memory_info().shared for one in family) / 2**20
        figures[side, "open files"] = sum(one.num_fds() for one in family)
        figures[side, "MiB of disk"] = disk(folder) / 2**20
    return figures


def rounds(rig, count):
    """Medians over rounds 10% to 20% of the way, and over the last tenth."""
    columns = {}
    for first in (count // 10, count - count // 10):
        samples = []
        for number in range(first, first + count // 10):
            rig.await_round(number)
            samples.append(sample(rig))
        depths = [
            sum(map(int, rig.broker.control("list_queues", "-p", "fedmq", "messages").split()[1:])) for _ in "abc"
        ]
        columns[f"from round {first}"] = pd.DataFrame(samples).median().to_dict()
        columns[f"from round {first}"]["broker", "queued messages"] = np.median(depths)
    table = pd.DataFrame(columns)
    print(table.round(1))
    return (table.iloc[:, 1] <= table.iloc[:, 0] * 1.15 + 15).all()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["research", home, directory]:
            with connect(Home.open(home)) as opened:
                study(opened, Path(directory)).run(10**9, progress=False)
        case ["kills" | "rounds" as mode, *count]:
            with scratch_folder() as scratch, ExitStack() as cleanup:
                trial, default = {"kills": (kills, 100), "rounds": (rounds, 1000)}[mode]
                sys.exit(not trial(Rig(scratch, cleanup), int(count[0]) if count else default))
        case _:
            sys.exit(__doc__)
