"""How far a stock broker goes.

python benchmarks/scale.py model     a round of one tensor above 2 GiB, on two nodes
python benchmarks/scale.py nodes     S rounds on 10 to 100 nodes, 25 to a process
python benchmarks/scale.py table     registering and training on a quarter of a million rows, and on a million
"""

import os
import resource
import signal
import statistics
import sys
import time
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import pyarrow as pa
import rig
import torch
from pyarrow import csv
from sklearn.linear_model import SGDClassifier

import fedmq
from fedmq import simulation
from fedmq.broker.amqp import AmqpLink
from fedmq.broker.endpoint import Endpoint, declare_routes
from fedmq.broker.server import private_broker
from fedmq.node import consumer
from fedmq.node.sandbox.forking import ForkServer
from fedmq.node.site import Site
from fedmq.shared.processes import ChildProcess, scratch_folder


def model():
    size = 2**29 + 2**24
    with private_broker() as url, rig.without_tls(url, 2) as federation:
        experiment = fedmq.Experiment(rig.Ballast(size=size, tensors=1), federation.search("data"), steps=1)
        before = experiment.model()[0].detach()[::100_003].clone()
        [report] = experiment.rounds(1)
        torch.testing.assert_close(experiment.model()[0].detach()[::100_003], before + 1)
    print(f"One tensor of {4 * size / 2**30:.2f} GiB: {report.seconds:.0f} s for a round, and the right result")


class Counting:
    """A link that counts the messages which the researcher sends and gets."""

    def __init__(self, link):
        self._link, self.messages = link, 0

    def publish(self, post):
        self.messages += 1
        self._link.publish(post)

    def try_publish(self, post):
        self.messages += (is_sent := self._link.try_publish(post))
        return is_sent

    def listen(self, mailbox, receive):
        self._link.listen(mailbox, lambda body: setattr(self, "messages", self.messages + 1) or receive(body))

    def __getattr__(self, name):
        return getattr(self._link, name)


def nodes():
    with private_broker() as url, scratch_folder() as folder, ExitStack() as stack:
        researcher, homes = simulation.enrol(folder, rig.tables(100), None)
        declare_routes(endpoint := Endpoint.from_url(url), [home.name for home in (researcher, *homes)])
        for start in range(4):
            command = [sys.executable, __file__, "serve", *(str(home.path) for home in homes[start::4])]
            stack.callback(ChildProcess(command, env=os.environ | {"BENCHMARK_BROKER": url}).stop)
        federation = stack.enter_context(
            fedmq.Federation(researcher, link := Counting(AmqpLink(endpoint, researcher.name)))
        )
        cohort = federation.search("data", nodes=[home.name for home in homes])
        for count in (10, 25, 50, 100):
            rounds = fedmq.Experiment(rig.Ballast(size=rig.SIZES["S"]), cohort[:count], steps=1).rounds(12)
            next(rounds), next(rounds)
            before = link.messages
            seconds = statistics.median(report.seconds for report in rounds)
            print(f"{count} nodes: {seconds:.3f} s and {(link.messages - before) / 10:.0f} messages a round")


def serve(*homes):
    endpoint = Endpoint.from_url(os.environ["BENCHMARK_BROKER"])
    with closing(ForkServer()) as forks, ExitStack() as stack:
        for site in map(Site.open, homes):
            stack.enter_context(consumer.serving(site, partial(AmqpLink, endpoint, site.home.name), forks, True))
        signal.pause()


class Wide(fedmq.SklearnPlan):
    def model(self):
        return SGDClassifier(loss="log_loss")

    def data(self, source):
        return source.arrays("y")


def table():
    rng = np.random.default_rng(0)
    for rows in (250_000, 1_000_000):
        with scratch_folder() as folder:
            columns = {f"x{number}": rng.normal(size=rows).round(4) for number in range(99)}
            csv.write_csv(pa.table(columns | {"y": rng.integers(2, size=rows)}), path := folder / "table.csv")
            del columns
            started = time.monotonic()
            with fedmq.simulate({"node": path}) as federation:
                reading, peak = time.monotonic() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
                [*_, last] = fedmq.Experiment(Wide(), federation.search("data"), batch_size=256).rounds(2)
            print(
                f"{rows:,} rows, {path.stat().st_size / 1e6:.0f} MB: {reading:.0f} s and {peak:.1f} GiB to register,",
                end=" ",
            )
            print(f"{last.seconds:.1f} s for an epoch")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (model, nodes, table, serve)}
    parts[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] and sys.argv[1] in parts else sys.exit(__doc__)
