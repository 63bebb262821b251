"""Long trials of a real federation, with TLS and a process for each party.

    python benchmarks/soak.py kills [300]      kill -9 a random process at a random moment, and compare the bits
    python benchmarks/soak.py rounds [1000]    watch memory, open files, disk and queues over the rounds of one run
    python benchmarks/soak.py runs [200]       the same over many runs, with one node offline

Each exits with 1 if the bits differ, a private round is charged too little, or something grows.
"""

import hashlib
import itertools
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch
from opacus.accountants import RDPAccountant
from soak_rig import DELTA, NODES, ROWS, Rig, tables, until

import fedmq
from fedmq.shared.processes import scratch_folder

KINDS = ("plain", "secure", "private", "statistics")
NOISE, BATCH, STEPS = 2.0, 20, 3


class Small(fedmq.TorchPlan):
    def model(self):
        return torch.nn.Linear(8, 2)

    def data(self, source):
        return source.tensors("y")

    def loss(self, model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


class Stateful(Small):
    def model(self):  # 1.2 MB, so that it travels in chunks
        layers = [torch.nn.Linear(8, 512), torch.nn.BatchNorm1d(512), torch.nn.Tanh(), torch.nn.Linear(512, 512)]
        return torch.nn.Sequential(*layers, torch.nn.Dropout(0.1), torch.nn.Tanh(), torch.nn.Linear(512, 2))

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.5)


def stateful(cohort, directory, **options):
    server = fedmq.optim.FedAvgM(1.0, 0.5)
    return fedmq.Experiment(Stateful(), cohort, directory, steps=STEPS, server_optimizer=server, **options)


def digest(value):
    return hashlib.sha256(fedmq.serialize(value)).hexdigest()[:16]


class Work:
    """Each method takes its kind of work to the given round, and returns a digest of the result."""

    def __init__(self, federation, folder):
        self._federation, self._folder, self._private = federation, folder, None
        self._cohort = federation.search("data", nodes=NODES)
        self._plain = stateful(self._cohort, folder / "plain", scaffold=True)
        self._secure = stateful(self._cohort, folder / "secure", scaffold=True, secure=True)

    def plain(self, round):
        self._plain.run(round, progress=False)
        return digest(dict(self._plain.model().state_dict()))

    def secure(self, round):
        self._secure.run(round, progress=False)
        return digest(dict(self._secure.model().state_dict()))

    def private(self, round):
        """Its noise is secret, so it has no bits to compare."""
        if not self._private:
            cohort, dp = self._federation.search("private", nodes=NODES), fedmq.DP(noise=NOISE, delta=DELTA)
            options = {"steps": STEPS, "batch_size": BATCH, "dp": dp}
            self._private = fedmq.Experiment(Small(), cohort, self._folder / "private", **options)
        self._private.run(round, progress=False)
        return "-"

    def statistics(self, round):
        """Secure sums and plain ones take turns."""
        secure = bool(round % 2)
        fit = self._cohort.glm("y ~ x0 + x2", family="binomial", secure=secure)
        return digest([self._cohort.describe(secure=secure).to_numpy(), fit.params.to_numpy()])


def steps_done(folder):
    path = folder / "steps"
    return path.read_text().splitlines() if path.exists() else []


def note_step(folder, line):
    with (folder / "steps").open("a") as file:
        print(line, file=file)


def work_in_turn(federation, folder):
    work = Work(federation, folder / "work")
    for step in itertools.count(len(steps_done(folder))):
        round, kind = divmod(step, len(KINDS))
        note_step(folder, getattr(work, KINDS[kind])(round + 1))


def work_on_one_run(federation, folder):
    for _ in stateful(federation.search("data", nodes=NODES), folder / "work", scaffold=True).rounds(10**9):
        note_step(folder, "-")


def work_on_many_runs(federation, folder):
    """Runs with a large state are removed from the nodes, and small ones stay. Their directories are deleted."""
    cohort, quorum = federation.search("data", nodes=NODES), fedmq.Sync(quorum=2)
    note_step(folder, "searched")
    for number in itertools.count():
        directory = folder / "work" / str(number)
        if number % 2:
            fedmq.Experiment(Small(), cohort, directory, steps=STEPS, schedule=quorum).run(2, progress=False)
        else:
            (experiment := stateful(cohort, directory, schedule=quorum)).run(2, progress=False)
            experiment.remove()
        shutil.rmtree(folder / "work" / str(number - 2), ignore_errors=True)
        note_step(folder, "-")


def await_step(rig, number):
    def is_done():
        if not rig.processes["researcher"].running:
            sys.exit(f"The researcher has stopped:\n{(rig.folder / 'log').read_text()[-5000:]}")
        return len(steps_done(rig.folder)) >= number

    until(is_done, f"step {number}")


def kill(rig, kind, node):
    """A broker's victim is Erlang's process, and a worker's is one of the fork server's children."""
    name = node if kind in ("node", "worker") else kind
    family = rig.family(name)
    if kind == "worker":
        victims = [one for one in family[1:] if one.parent() != family[0] and "fedmq.node.worker" in one.cmdline()]
    else:
        victims = [one for one in family if one.name().startswith("beam")] or family[:1]
    if victims:
        os.kill(random.choice(victims).pid, signal.SIGKILL)
    if kind != "worker":
        rig.start(name)
    return bool(victims)


def kills(rig, count):
    rig.start("researcher", __file__, "work_in_turn", rig.folder)
    await_step(rig, len(KINDS))
    random.seed(0)
    during, recoveries = Counter(), defaultdict(list)
    while during.total() < count:
        await_step(rig, len(steps_done(rig.folder)) + random.randint(1, len(KINDS)))
        time.sleep(random.uniform(0, 0.3))
        kind, step = random.choice(["node", "node", "worker", "researcher", "broker"]), len(steps_done(rig.folder))
        with suppress(psutil.NoSuchProcess, ProcessLookupError):  # A worker ended meanwhile.
            if (started := time.monotonic()) and kill(rig, kind, random.choice(NODES)):
                await_step(rig, step + 2)
                during[KINDS[step % len(KINDS)]] += 1
                recoveries[kind].append(time.monotonic() - started)
    rig.stop("researcher")
    for kind, seconds in sorted(recoveries.items()):
        usual, worst = np.median(seconds), max(seconds)
        print(f"{kind}: {len(seconds)} kills; two more steps after {usual:.1f} s, at worst {worst:.1f}")
    print("Kills by the work under way:", dict(during))
    return all([has_undisturbed_bits(rig), *(is_charged_enough(rig, node) for node in NODES)])


def has_undisturbed_bits(rig):
    steps, differing = steps_done(rig.folder), 0
    with fedmq.simulate({name: {"data": table} for name, table in tables().items()}) as federation:
        work = Work(federation, rig.folder / "calm")
        for step, disturbed in enumerate(steps):
            round, kind = divmod(step, len(KINDS))
            differing += KINDS[kind] != "private" and getattr(work, KINDS[kind])(round + 1) != disturbed
    print(f"{len(steps) // len(KINDS)} rounds of each kind; {differing} results differ from undisturbed ones")
    return not differing


def is_charged_enough(rig, node):
    """Against Opacus's account of every private round that the audit log shows to have left."""
    entries = rig.listing(node, "audit", "show", "--event", "release", "--last", 10**9)
    released = sum(entry["dataset"] == "private" and entry["round"] > 0 for entry in entries)
    accountant = RDPAccountant()
    accountant.history = [(NOISE, BATCH / ROWS, STEPS * released)]
    owed, charged = accountant.get_epsilon(DELTA), rig.listing(node, "dataset", "show", "private")["budget"]["spent"]
    print(f"{node}: {released} private rounds left, which cost epsilon {owed:.4f}; it was charged {charged:.4f}")
    return charged >= owed * (1 - 1e-6)


def disk(folder):
    """Without histories, logs and the node's database, whose audit log is meant to grow."""
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            total += path.stat().st_size * (path.is_file() and not path.name.startswith(("history", "node.sqlite")))
    return total


def sample(rig):
    folders = {"researcher": ["work", "ann"], "a": ["a"], "b": ["b"], "broker": ["broker/broker/data"]}
    figures = {}
    for side, names in folders.items():
        with suppress(psutil.Error):  # A worker ended meanwhile.
            family = rig.family(side)
            figures[side, "MiB of memory"] = sum(one.memory_full_info().pss for one in family) / 2**20
            figures[side, "open files"] = sum(one.num_fds() for one in family)
        figures[side, "MiB of disk"] = sum(disk(rig.folder / name) for name in names) / 2**20
    return figures


def is_flat(rig, count, firsts):
    """Medians over a tenth of the steps from each of the `firsts`. The last two are compared."""
    columns = {}
    for first in firsts:
        samples = []
        for number in range(first, first + count // 10):
            await_step(rig, number)
            samples.append(sample(rig))
        columns[f"from {first}"] = column = pd.DataFrame(samples).median().to_dict()
        column["broker", "queues"], column["broker", "queued messages"] = rig.queues()
    table = pd.DataFrame(columns)
    print(table.round(1))
    return (table.iloc[:, -1] <= table.iloc[:, -2] * 1.15 + 15).all()


def rounds(rig, count):
    rig.start("researcher", __file__, "work_on_one_run", rig.folder)
    return is_flat(rig, count, [count // 10, count - count // 10])


def runs(rig, count):
    rig.start("researcher", __file__, "work_on_many_runs", rig.folder)
    await_step(rig, 1)
    rig.stop("c")
    return is_flat(rig, count, [count // 10, count // 2, count - count // 10])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["work_in_turn" | "work_on_one_run" | "work_on_many_runs" as name, folder]:
            with fedmq.connect(Path(folder) / "ann", wait=600) as opened:
                globals()[name](opened, Path(folder))
        case ["kills" | "rounds" | "runs" as mode, *count]:
            trial, default = {"kills": (kills, 300), "rounds": (rounds, 1000), "runs": (runs, 200)}[mode]
            with scratch_folder() as scratch, ExitStack() as cleanup:
                os.environ["XDG_STATE_HOME"] = str(scratch / "state")
                sys.exit(not trial(Rig(scratch, cleanup), int(count[0]) if count else default))
        case _:
            sys.exit(__doc__)
