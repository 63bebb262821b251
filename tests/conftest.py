import os
import signal
from contextlib import ExitStack, closing

import pytest
from hypothesis import HealthCheck, settings

from fedmq import simulation
from fedmq.node.sandbox.forking import ForkServer
from support import hospitals
from support.brokers import any_broker
from support.lab import Lab
from support.postgres import postgres

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests' brokers are on loopback, and a proxy that is set for this machine must not come between.
for name in ("no_proxy", "NO_PROXY"):
    os.environ[name] = ",".join(filter(None, [os.environ.get(name), "localhost,127.0.0.1,127.0.0.2"]))


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def broker_url():
    with any_broker() as url:
        yield url


@pytest.fixture(scope="session")
def postgres_server():
    with postgres() as server:
        yield server


@pytest.fixture(scope="session")
def forks():
    """One fork server for all simulations, so that torch is imported once and not in every test."""
    with closing(ForkServer()) as server:
        yield server


@pytest.fixture
def simulate(forks, tmp_path_factory):
    """Like `fedmq.simulate`, with the shared fork server or the shared broker, and closed after the test."""
    with ExitStack() as opened:

        def start(nodes, policy=None, url=None, latency=0.0, id=None):
            members = simulation.enrol(tmp_path_factory.mktemp("simulation"), nodes, policy, id)
            with ExitStack() as stack:
                if url:
                    return opened.enter_context(simulation.over_rabbitmq(stack, *members, url, latency))
                return opened.enter_context(simulation.in_memory(stack, *members, forks, latency))

        yield start


@pytest.fixture
def cohort(simulate):
    return simulate(hospitals()).search("data")


@pytest.fixture
def open_lab(forks, tmp_path):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(Lab(tmp_path, forks, **options)))
