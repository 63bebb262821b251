"""Three RabbitMQ servers with quorum queues, set up as docs/deployment.md says, but on one machine's loopback."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from fedmq.broker.amqp import AmqpLink
from fedmq.broker.endpoint import Endpoint
from fedmq.broker.install import find_or_install
from fedmq.broker.link import Mailbox
from fedmq.broker.server import Server, free_ports
from fedmq.shared.processes import ChildProcess
from fedmq.shared.trust.home import Home
from support import ROOT, until
from support.trial import kill
from support.world import World

pytestmark = [pytest.mark.rabbitmq, pytest.mark.slow]

HOSTS = '{host, {127,0,0,1}, ["broker1", "broker2", "broker3"]}.\n{lookup, [file, native]}.\n'  # for Erlang alone


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder, (epmd, *ports) = tmp_path_factory.mktemp("cluster"), free_ports(4)
    with ExitStack() as stack:
        made = World(folder, stack, ports, approval=False, threads=1, min_secure_nodes=2)
        made.nodes = {name: made.node(name) for name in ("lyon", "nice")}
        environment = {"ERL_EPMD_PORT": str(epmd), "ERL_EPMD_ADDRESS": "127.0.0.1"}
        stack.callback(ChildProcess([str(find_or_install().erlang / "epmd")], env=environment).stop)
        (folder / "inetrc").write_text(HOSTS)
        made.servers = [server(made, number, ports) for number in (1, 2, 3)]

        def start(number):
            overrides = environment | {"ERL_INETRC": str(folder / "inetrc"), "RABBITMQ_NODENAME": ""}
            return stack.enter_context(made.servers[number - 1].running("127.0.0.1", ports[number - 1], overrides))

        made.processes = list(ThreadPoolExecutor(3).map(start, (1, 2, 3)))
        made.servers[0].control("await_online_nodes", "3")
        made.servers[0].control("import_definitions", str(made.fed / "broker/definitions.json"))
        until(lambda: [len(queue["members"]) for queue in queues(made.servers[0])] == [3] * 6)
        for node in made.nodes.values():
            stack.enter_context(node)
        yield made


def server(world, number, ports):
    folder = shutil.copytree(world.fed / "broker", world.folder / f"broker{number}")
    settings = (ROOT / "deploy/rabbitmq/cluster.conf").read_text().replace("0.0.0.0", "127.0.0.1")
    (folder / "conf.d/cluster.conf").write_text(settings)
    name = (ROOT / "deploy/rabbitmq/rabbitmq-env.conf").read_text().replace("1", str(number))
    (folder / "rabbitmq-env.conf").write_text(name)
    own = (folder / "rabbitmq.conf").read_text().replace(f":{ports[0]}", f":{ports[number - 1]}")
    (folder / "rabbitmq.conf").write_text(re.sub(r"(?m)^(load_definitions|distribution).*", "", own))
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
    ann = Home.open(world.folder / "ann")
    copies = [world.stack.enter_context(closing(AmqpLink(Endpoint.of(ann), "ann"))) for _ in range(2)]
    for copy in copies:
        copy.require_connection()
        copy.listen(Mailbox("sole", 600, sole=True), print)
    until(lambda: not copies[0].trouble)
    assert "Another copy" in copies[1].trouble
    copies[0].keep_note(b"note")
    assert {(queue["type"], len(queue["members"])) for queue in queues(world.servers[0])} == {("quorum", 3)}
    running = run.go_on()
    run.await_training("lyon", 2)
    kill(world.processes[0].pid)
    running.result(180)
    run.check()
    until(lambda: sorted((copy.trouble or "")[:12] for copy in copies) == ["", "Another copy"])
    assert copies[1].note() == b"note"
    for node in world.nodes.values():
        assert len({line.split()[-1] for line in node.output.splitlines() if "Connected" in line}) > 1
