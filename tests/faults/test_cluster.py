"""Three RabbitMQ servers with quorum queues, configured as deploy/rabbitmq/cluster.conf has it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from fedmq.broker.install import find_or_install
from fedmq.broker.server import Server, free_ports
from fedmq.shared.processes import ChildProcess
from support import ROOT, until
from support.trial import kill
from support.world import World

pytestmark = [pytest.mark.rabbitmq, pytest.mark.slow]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder, (epmd, *ports) = tmp_path_factory.mktemp("cluster"), free_ports(4)
    with ExitStack() as stack:
        made = World(folder, stack, ports, approval=False, threads=1, min_secure_nodes=2)
        made.nodes = {name: made.node(name) for name in ("lyon", "nice")}
        environment = {"ERL_EPMD_PORT": str(epmd), "ERL_EPMD_ADDRESS": "127.0.0.1"}
        stack.callback(ChildProcess([str(find_or_install().erlang / "epmd")], env=environment).stop)
        made.servers = [server(made, number, ports) for number in (1, 2, 3)]

        def start(number):
            overrides = environment | {"RABBITMQ_NODENAME": f"broker{number}@localhost"}
            return stack.enter_context(made.servers[number - 1].running("127.0.0.1", ports[number - 1], overrides))

        made.processes = list(ThreadPoolExecutor(3).map(start, (1, 2, 3)))
        until(lambda: [len(queue["members"]) for queue in queues(made.servers[0])] == [3] * 6)
        for node in made.nodes.values():
            stack.enter_context(node)
        yield made


def server(world, number, ports):
    folder = shutil.copytree(world.fed / "broker", world.folder / f"broker{number}")
    settings = (ROOT / "deploy/rabbitmq/cluster.conf").read_text().replace("0.0.0.0", "127.0.0.1")
    for other in (1, 2, 3):
        settings = settings.replace(f"fedmq@broker{other}", f"broker{other}@localhost")
    (folder / "conf.d/cluster.conf").write_text(settings)
    own = (folder / "rabbitmq.conf").read_text().replace(f":{ports[0]}", f":{ports[number - 1]}")
    (folder / "rabbitmq.conf").write_text(own)
    (folder / ".erlang.cookie").write_text("shared-by-the-test-cluster")
    (folder / ".erlang.cookie").chmod(0o400)
    return Server(folder)


def queues(server):
    if "fedmq" not in server.control("list_vhosts"):
        return []
    return json.loads(server.control("list_queues", "-p", "fedmq", "type", "members", "--formatter", "json"))


def test_the_server_that_everyone_uses_dies_in_the_middle_of_a_round(world, trial, federation):
    run = trial(rounds=4, slow_round=2, pause=1.0)
    run.open(federation).run(1, progress=False)
    assert {(queue["type"], len(queue["members"])) for queue in queues(world.servers[0])} == {("quorum", 3)}
    running = run.go_on()
    run.await_training("lyon", 2)
    kill(world.processes[0].pid)
    running.result(180)
    run.check()
    for node in world.nodes.values():
        assert len({line.split()[-1] for line in node.output.splitlines() if "Connected" in line}) > 1
