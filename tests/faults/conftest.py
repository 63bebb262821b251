import os
from contextlib import ExitStack
from functools import cache

import pytest

import fedmq
from fedmq import simulation
from support import bits, hospitals, study
from support.trial import Trial

PAIRS = fedmq.Policy(min_secure_nodes=2)


@pytest.fixture(scope="session")
def undisturbed(forks, tmp_path_factory):
    """The bits of the study when nothing goes wrong, from a simulation in memory."""

    @cache
    def run(nodes, rounds, ballast, secure=False):
        members = simulation.enrol(tmp_path_factory.mktemp("calm"), {name: hospitals()[name] for name in nodes}, PAIRS)
        with simulation.in_memory(ExitStack(), *members, forks, 0) as federation:
            experiment = study.experiment(
                federation.search(), None, {"secure": secure}, **{"ballast": ballast} if ballast else {}
            )
            experiment.run(rounds, progress=False)
            return bits(experiment.model())

    return run


def pytest_generate_tests(metafunc):
    """Each trial runs both ways if FEDMQ_TEST_FAULTS=all. Otherwise only those that are marked do, to save time."""
    if "secure" in metafunc.fixturenames:
        both = os.environ.get("FEDMQ_TEST_FAULTS") == "all" or metafunc.definition.get_closest_marker("secure_too")
        metafunc.parametrize("secure", [False, True][: 1 + bool(both)], ids=lambda secure: ["plain", "secure"][secure])


@pytest.fixture
def trial(world, undisturbed, tmp_path, secure):
    return lambda directory=tmp_path / "run", **fields: Trial(world, directory, undisturbed, secure, **fields)


@pytest.fixture
def federation(world):
    with fedmq.connect(world.folder / "ann") as connected:
        yield connected
