"""What the benchmarks share: a model of any size that takes no time to train, and federations to run it on."""

import sys
import time
from contextlib import ExitStack, contextmanager

import pandas as pd
import torch

import fedmq
from fedmq import simulation
from fedmq.broker import hosting
from fedmq.broker.admin import Authority
from fedmq.broker.endpoint import Address
from fedmq.broker.server import free_ports
from fedmq.node.governance import registration
from fedmq.node.site import Site
from fedmq.shared.processes import ChildProcess, scratch_folder
from fedmq.shared.serde.messages import Role

SIZES = {"S": 10_000, "M": 11_200_000, "L": 100_000_000}


class Ballast(fedmq.TorchPlan):
    size: int
    tensors: int = 60

    def model(self):
        return torch.nn.ParameterList(torch.rand(self.size // self.tensors) for _ in range(self.tensors))

    def data(self, source):
        return source.tensors(target="y")

    def step(self, model, batch, optimizer):
        with torch.no_grad():
            for parameter in model:
                parameter += 1
        return 0.0


def tables(count):
    return {f"node{number}": pd.DataFrame({"x": range(16), "y": 0}) for number in range(count)}


@contextmanager
def without_tls(url, nodes):
    """A process for each node, on the broker at `url`."""
    with scratch_folder() as folder:
        members = simulation.enrol(folder, tables(nodes), None)
        with simulation.over_rabbitmq(ExitStack(), *members, url, latency=0) as federation:
            yield federation


@contextmanager
def with_tls(nodes):
    """A real federation: its own broker, certificates, and `fedmq node start`."""
    with scratch_folder() as folder, ExitStack() as stack:
        authority = Authority.create(folder / "federation", [Address("localhost", *free_ports(1))])
        homes = [authority.add(folder / name, name, Role.NODE) for name in tables(nodes)]
        researcher = authority.add(folder / "ann", "ann", Role.RESEARCHER)
        stack.enter_context(hosting.running(authority, hosting.default_listener(authority)))
        log = stack.enter_context((folder / "log").open("wb"))
        for home, table in zip(homes, tables(nodes).values(), strict=True):
            (site := Site(home)).policy.write(fedmq.Policy(approval=False, threads=1))
            registration.add(site, table, "data", {"allow": ["train"], "researchers": ["ann"]})
            command = [sys.executable, "-m", "fedmq", "node", "start", "--home", str(home.path)]
            stack.callback(ChildProcess(command, output=log).stop)
        with fedmq.connect(researcher.path) as federation:
            while not all(node.online for node in federation.nodes(timeout=1)):
                time.sleep(0.1)
            yield federation


def seconds(cohort, plan, rounds, **options):
    """Of each round."""
    experiment = fedmq.Experiment(plan, cohort, steps=1, **options)
    return [report.seconds for report in experiment.rounds(rounds)]


def trips(cohort, count, secure):
    """The seconds of each trip of a statistic. `describe` makes two."""
    seconds = []
    for _ in range(count):
        started = time.perf_counter()
        cohort.describe(secure=secure)
        seconds.append((time.perf_counter() - started) / 2)
    return seconds
