"""A real federation: its own TLS broker, node processes, and an operator of the broker who is up to no good."""

import dataclasses
import json
import queue
import shutil
import socket
from contextlib import ExitStack, closing

import pika
import pytest
import torch

import fedmq
from fedmq import BrokerError, Experiment
from fedmq.broker import topology
from fedmq.broker.admin import Authority
from fedmq.broker.amqp import AmqpLink
from fedmq.broker.endpoint import Certificate, Endpoint
from fedmq.broker.link import MAIN, Lane, Post
from fedmq.broker.server import Server, free_ports
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Content, Frame, Letter, Request, Role, Search, Ticket
from fedmq.shared.trust import certificates, keys
from fedmq.shared.trust.home import Home
from support import until
from support.commands import Service, cli, cli_json
from support.plans import Logistic
from support.world import World

pytestmark = pytest.mark.rabbitmq


def operator(world):
    """A login that may do anything on the broker, as its operator could make."""
    authority, key = Authority(world.fed), certificates.new_key()
    everything = {"user": "operator", "vhost": "fedmq", "configure": ".*", "write": ".*", "read": ".*"}
    definitions = {"users": [{"name": "operator", "password_hash": "", "tags": []}], "permissions": [everything]}
    (world.folder / "operator.json").write_text(json.dumps(definitions))
    Server(authority.broker_folder).control("import_definitions", str(world.folder / "operator.json"))
    keys.save_key(world.folder / "operator.key", key)
    (world.folder / "operator.pem").write_text(authority._issuer.for_member("operator", key.public_key(), 1))
    login = Certificate(
        world.folder / "operator.pem", world.folder / "operator.key", authority.endpoint().login.authority
    )
    return Endpoint(authority.addresses, login)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with ExitStack() as stack:
        yield World(tmp_path_factory.mktemp("world"), stack).start()


@pytest.fixture
def tap(world):
    """Every body that passes the broker, and a way to put any body into a node's mailbox."""
    endpoint, bodies = operator(world), queue.Queue()
    with endpoint.channel("tap") as channel, closing(AmqpLink(endpoint, "operator")) as link:
        name = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(name, topology.POST, "#")
        channel.basic_consume(name, lambda *delivery: bodies.put(delivery[3]), auto_ack=True)
        yield bodies, lambda node, body: link.publish(Post((node,), MAIN, Lane.COMMAND, body))


class Marked(fedmq.TorchPlan):
    def model(self):
        model = torch.nn.Linear(3, 1)
        model.register_buffer("recognisable_name", torch.full((400_000,), 1234.5678))
        return model

    def data(self, source):
        return source.tensors("value", ["a", "b", "secret_column"])

    def loss(self, model, batch):
        return (model(batch[0])[:, 0] - batch[1]).abs().mean()


def test_a_tap_on_the_broker_finds_no_weights_plan_text_or_column_names(world, tap):
    with fedmq.connect(world.folder / "ann") as federation:  # Ann joined before these nodes did.
        cohort = federation.search("heart")
        world.approve(cohort, Marked())
        [report] = Experiment(Marked(), cohort).rounds(1)
    assert report.nodes == ("lyon", "nice")
    seen = b""
    while len(seen) < 3 * 1_600_000:
        seen += tap[0].get(timeout=60)
    for secret in (
        torch.full((2,), 1234.5678).numpy().tobytes(),
        b"recognisable",
        b"Marked",
        b"secret_column",
        b"heart",
    ):
        assert secret not in seen
    assert b"lyon" in seen  # Who talks to whom is no secret, and that shows that the tap works.


def search_from(home, to):
    content = codec.encode(Content(Request(Ticket("run", 0, "step"), 1, Search())))
    return home.membership().seal(content, [to], MAIN, "nowhere", 1)


def test_bad_messages_are_dropped_and_logged_while_the_node_serves_on(world, tap):
    ann, nice, eve = Home.open(world.folder / "ann"), Home.open(world.folder / "nice"), world.add("researcher", "eve")
    from_eve, genuine = search_from(eve, "lyon"), search_from(ann, "lyon")
    cli("federation", "revoke", world.fed, "eve")
    until(lambda: not Home.open(world.folder / "lyon").membership().member("eve"))
    letters = [
        ("forged or altered", Letter(genuine.header, genuine.ciphertext, search_from(nice, "lyon").signature)),
        ("forged or altered", dataclasses.replace(genuine, ciphertext=genuine.ciphertext[:-1] + b"?")),
        (None, genuine),
        ("replayed", genuine),
        ("addressed to someone else", search_from(ann, "nice")),
        ("eve, whose key is revoked", from_eve),
        ("nice sent something other than a researcher's request", search_from(nice, "lyon")),
    ]
    before, expected = len(world.dropped("lyon")), [reason for reason, _ in letters if reason] + ["Cannot decode"]
    for _, letter in letters:
        tap[1]("lyon", codec.encode(Frame(1, letter)))
    tap[1]("lyon", b"\xff not protobuf")
    until(lambda: len(world.dropped("lyon")) >= before + len(expected))
    for reason, logged in zip(expected, world.dropped("lyon")[before:], strict=True):
        assert reason in logged and reason in world.nodes["lyon"].output
    with fedmq.connect(ann.path) as federation:
        assert len(federation.search("heart")) == 2


@pytest.mark.parametrize(
    "attempt",
    [
        lambda channel: channel.basic_consume("in.lyon.main.command", print),
        lambda channel: channel.queue_purge("in.lyon.main.bulk"),
        lambda channel: channel.queue_delete("in.lyon.main.bulk"),
        lambda channel: channel.queue_bind("in.nice.main.command", "to.lyon", "#"),
        lambda channel: channel.queue_bind("in.nice.main.command", "post", "#"),
        lambda channel: channel.queue_declare("in.ann.run-1.command", durable=True),
        lambda channel: channel.exchange_unbind("to.lyon", "post", "lyon.#"),
        lambda channel: channel.queue_declare(topology.lock("lyon", MAIN), durable=True),
    ],
)
def test_a_node_cannot_touch_anothers_mailbox(world, attempt):
    with (
        pytest.raises(BrokerError, match="ACCESS_REFUSED"),
        Endpoint.of(Home.open(world.folder / "nice")).channel("x") as channel,
    ):
        attempt(channel)


def test_no_other_member_can_change_a_note(world):
    name = topology.note("ann")
    ann, nice = (Endpoint.of(Home.open(world.folder / member)) for member in ("ann", "nice"))

    def publish(channel, exchange):
        channel.basic_publish(exchange, name, b"forged", pika.BasicProperties(headers={"BCC": ["ann.note", name]}))
        channel.basic_qos()  # for the refusal to arrive

    with closing(AmqpLink(ann, "ann")) as link:
        link.keep_note(b"kept")
        with nice.channel("x") as channel:
            publish(channel, topology.POST)
        for attempt in (
            lambda channel: publish(channel, name),
            lambda channel: publish(channel, ""),
            lambda channel: channel.basic_get(name),
            lambda channel: channel.queue_purge(name),
            lambda channel: channel.queue_delete(name),
            lambda channel: channel.queue_bind(name, "to.nice", "#"),
            lambda channel: channel.exchange_bind(name, "to.nice", "#"),
            lambda channel: channel.basic_consume(topology.note_lock("ann"), print, exclusive=True),
        ):
            with pytest.raises(BrokerError), nice.channel("x") as channel:
                attempt(channel)
        assert link.note() == b"kept"


def test_there_is_no_way_in_without_a_members_certificate(world):
    endpoint = Endpoint.of(Home.open(world.folder / "nice"))
    [address] = endpoint.addresses
    with_password = pika.ConnectionParameters(
        address.host, address.port, "fedmq", ssl_options=pika.SSLOptions(endpoint.login.context(), address.host)
    )
    with pytest.raises(pika.exceptions.AMQPError):
        pika.Connection(with_password)
    stranger = Authority.create(world.folder / "strangers", [address]).add(world.folder / "fake", "nice", Role.NODE)
    login = dataclasses.replace(Endpoint.of(stranger).login, authority=endpoint.login.authority)
    with pytest.raises(BrokerError):
        Endpoint((address,), login).connect(address, "stranger")


class Pries(Logistic):
    where: str = ""

    def data(self, source):
        open(self.where).close() if self.where else socket.socket()


def test_a_node_process_confines_its_plans_and_never_loads_torch(world):
    with fedmq.connect(world.folder / "ann") as federation:
        cohort = federation.search("heart").only("lyon")
        for where in ("", world.folder / "lyon/keys/signing.pem", world.folder / "nice.csv"):
            world.approve(cohort, plan := Pries(where=str(where)))
            with pytest.raises(fedmq.PlanError, match="PermissionError"):
                Experiment(plan, cohort).run(1)
    assert "torch" not in open(f"/proc/{world.nodes['lyon'].process.pid}/maps").read()  # noqa: SIM115


def test_a_model_waits_through_a_brokers_restart_for_a_node_that_is_away(world, tmp_path):
    home = world.folder / "ann"
    assert [line.split()[:3] for line in cli("datasets", "--home", home).splitlines()[1:]] == [
        ["lyon", "heart", "60"],
        ["nice", "heart", "100"],
    ]
    (tmp_path / "large.bin").write_bytes(bytes(3 << 20))
    with fedmq.connect(home) as federation:
        cohort, assets = federation.search("heart"), {"large": tmp_path / "large.bin"}
        for node in cohort.submit(Logistic(), assets=assets):
            world.owner(node, "plan", "approve", world.listing(node, "plan", "list")[-1]["hash"], "--yes")
        (experiment := Experiment(Logistic(), cohort, tmp_path / "run", assets=assets)).run(1)
        world.nodes["nice"].stop()
        assert experiment.deliver("heart", timeout=2) == {"lyon": "delivered", "nice": "offline"}
    assert [node["online"] for node in cli_json("nodes", "--timeout", 2, "--home", home)] == [True, False]
    world.broker.stop()
    world.broker.start()
    world.nodes["nice"].start()
    until(lambda: world.listing("nice", "model", "list"))
    assert "Wrote 100 rows" in world.owner(
        "nice", "model", "predict", "heart", world.folder / "nice.csv", "--out", tmp_path / "s.csv"
    )
    with fedmq.connect(home) as federation:
        until(lambda: all(node.online for node in federation.nodes(timeout=2)))


def test_doctor_on_a_healthy_node(world):
    findings = world.doctor("lyon")
    assert {"address", "tls", "login", "permissions", "clock", "versions", "disk", "sandbox"} <= findings.keys()
    assert {finding["status"] for check, finding in findings.items() if check != "disk"} == {"ok"}
    assert "of the broker's" in findings["clock"]["detail"]


def test_an_expiring_certificate_is_renewed_without_losing_the_home(world):
    home = world.add("researcher", "bea")

    def renew(days):
        cli("renew", "--home", home.path)
        cli("federation", "admit", world.fed, home.request_path, "--out", world.folder / "grant", "--days", days)
        cli("join", world.folder / "grant", "--home", home.path)

    renew(10)
    assert (world.doctor("bea")["certificate"]["status"], world.doctor("bea")["login"]["status"]) == ("warning", "ok")
    renew(0.00001)
    until(lambda: world.doctor("bea")["certificate"]["status"] == "failed")
    with pytest.raises(BrokerError, match="fedmq renew"):
        fedmq.connect(home.path)
    renew(400)
    with fedmq.connect(home.path) as federation:
        assert len(federation.search("heart")) == 2
    assert Home.open(home.path).membership().card.generation == 1


def test_revocation_cuts_a_connection_and_holds_across_a_restart(world):
    world.add("researcher", "carl")
    with world.node("oslo") as oslo:
        cli("federation", "revoke", world.fed, "oslo")
        oslo.says("refused our login")
    assert world.broker.stop() == 0
    assert "Nothing listens" in world.doctor("ann")["address"]["detail"]
    cli("federation", "revoke", world.fed, "carl")  # while the broker is down
    world.add("researcher", "carl", home="new carl")
    world.broker.start()
    for name in ("oslo", "carl"):
        assert "revoked" in world.doctor(name)["login"]["detail"]
    with fedmq.connect(world.folder / "new carl") as federation:
        assert [entry.node for entry in federation.search("heart", nodes=["lyon", "nice"])] == ["lyon", "nice"]
    with fedmq.connect(world.folder / "ann") as federation:
        assert federation.search("heart").absent == ()


def test_doctor_says_when_something_else_answers_at_the_address(world, broker_url, tmp_path):
    tls, plain = Authority(world.fed).addresses[0], Endpoint.from_url(broker_url).addresses[0]
    for name, address, advice in (("a", tls, "not acceptable"), ("b", plain, "Is that the broker's TLS port")):
        cli("federation", "init", tmp_path / name, "--broker", address)
        cli("federation", "add", tmp_path / name, "--researcher", "ann", "--home", tmp_path / f"{name}.home")
        assert advice in world.doctor(tmp_path / f"{name}.home")["tls"]["detail"]


def test_a_rabbitmq_that_the_administrator_runs_as_the_docs_say(tmp_path):
    [port], own = free_ports(1), Server(tmp_path / "rabbitmq")
    cli("federation", "init", tmp_path / "fed", "--broker", f"127.0.0.1:{port}")
    shutil.copytree(tmp_path / "fed" / "broker", own.folder)
    lines = (
        (own.folder / "rabbitmq.conf")
        .read_text()
        .replace(str(tmp_path / "fed" / "broker"), str(own.folder))
        .splitlines()
    )
    (own.folder / "rabbitmq.conf").write_text("".join(f"{line}\n" for line in lines if "load_definitions" not in line))
    with own.running("127.0.0.1", port):

        def apply():
            own.control("import_definitions", str(tmp_path / "fed" / "broker" / "definitions.json"))
            cli("federation", "announce", tmp_path / "fed")

        for role, name in (("researcher", "ann"), ("node", "lyon")):
            cli("federation", "add", tmp_path / "fed", f"--{role}", name, "--home", tmp_path / name)
        apply()
        with Service.fedmq(tmp_path / "log", "Connected", "node", "start", "--home", tmp_path / "lyon") as lyon:
            with fedmq.connect(tmp_path / "ann") as federation:
                assert [(node.name, node.online) for node in federation.nodes()] == [("lyon", True)]
            cli("federation", "revoke", tmp_path / "fed", "lyon")
            apply()
            own.control("close_all_user_connections", "lyon.1", "revoked")
            lyon.says("refused our login")
