"""Trees, an estimator and a researcher's own algorithm end with the same bits, whoever is killed."""

import signal
import sys
from contextlib import ExitStack

import pytest

from support import ROOT, algorithms, until
from support.commands import Service
from support.trial import descendants, kill, workers
from support.world import World

pytestmark = [pytest.mark.rabbitmq, pytest.mark.slow]
NODES = ("lyon", "nice", "oslo")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with ExitStack() as stack:
        yield World(tmp_path_factory.mktemp("world"), stack, nodes=NODES, approval=False, threads=1).start()


def kill_node(world, script):
    world.nodes["lyon"].stop(signal.SIGKILL)
    world.nodes["lyon"].start()


def kill_workers(world, script):
    for worker in workers(world.nodes["lyon"]):
        kill(worker.pid)


def kill_broker(world, script):
    kill(descendants(world.broker, "beam.smp")[0].pid)
    world.broker.process.wait(60)
    world.broker.start()


def kill_researcher(world, script):
    script.stop(signal.SIGKILL)
    script.start()


BLOWS = (kill_researcher, kill_node, kill_workers, kill_broker)


@pytest.mark.parametrize(
    ("name", "step"), [("trees", "tree-histograms"), ("estimator", "softmax"), ("analysis", "analysis gram")]
)
def test_every_process_is_killed_in_turn(world, simulate, tmp_path, name, step):
    def answered():
        return world.nodes["oslo"].output.count(step)

    command = [sys.executable, "-m", algorithms.__name__, world.folder / "ann", name]
    script, first = Service(tmp_path / "log", "started", *command, cwd=ROOT / "tests").start(), answered()
    for blow in BLOWS:
        enough = answered() + (20 if blow is kill_researcher else 5)
        until(lambda: answered() >= enough or script.process.poll() is not None)  # noqa: B023
        assert script.process.poll() is None, script.output
        blow(world, script)
    assert script.process.wait(240) == 0, script.output
    calm = simulate({node: world.folder / f"{node}.csv" for node in NODES}).search()
    assert script.output.split()[-1] == algorithms.bits(name, calm)
    if name == "trees":  # Each blow costs a tree at most, and one step that finds a node without the earlier ones.
        assert answered() - first <= algorithms.DEPTH * algorithms.TREES + len(BLOWS) * (algorithms.DEPTH + 1)
        assert not list((world.folder / "ann/unfinished").glob("*/*"))
