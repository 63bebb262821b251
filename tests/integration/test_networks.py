"""The way to a real federation's broker: through a proxy, to a new address, and after its folder is restored."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import fedmq
from fedmq import BrokerError, ConfigError
from fedmq.broker import proxy
from fedmq.broker.address import Address
from fedmq.broker.admin import Authority
from fedmq.broker.endpoint import Endpoint
from fedmq.broker.server import Server, free_ports
from fedmq.shared.trust.home import Home
from support import until
from support.commands import cli
from support.tinyproxy import PASSWORD, USER, tinyproxy
from support.world import World


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with ExitStack() as stack:
        made = World(tmp_path_factory.mktemp("networks"), stack, nodes=())
        made.lyon = made.node("lyon")
        for name in ("bob", "eve"):
            made.add("researcher", name)
        made.port = Authority(made.fed).addresses[0].port
        yield made.start()


@pytest.fixture
def gateway(world, tmp_path):
    with tinyproxy(tmp_path, [world.port]) as running:
        yield running


@contextmanager
def proxy_setting(home, url):
    before = (home / "member.json").read_text()
    (home / "member.json").write_text(json.dumps(json.loads(before) | {"proxy": url}))
    try:
        yield
    finally:
        (home / "member.json").write_text(before)


def failure(world, name="ann"):
    """The step at which doctor fails, and its words, which `connect` must give too."""
    findings = world.doctor(name)
    [failed] = [one for one in findings.values() if one["status"] == "failed" and one["check"] != "disk"]
    with pytest.raises(BrokerError) as raised:
        fedmq.connect(world.folder / name)
    assert failed["detail"] in str(raised.value)
    return failed["check"], failed["detail"]


def gets_in(world, name="ann"):
    fedmq.connect(world.folder / name).close()
    return world.doctor(name)["permissions"]["status"] == "ok"


@pytest.mark.rabbitmq
def test_a_node_and_a_researcher_work_through_a_proxy(world, gateway, monkeypatch):
    url = f"http://{USER}:{PASSWORD}@{gateway.address}"
    with proxy_setting(world.folder / "lyon", url.replace(PASSWORD, "stale-secret")):
        world.stack.callback(world.lyon.stop)
        world.lyon.start(wait=False).says("does not accept our user name and password")
        with proxy_setting(world.folder / "lyon", url):
            world.lyon.says("Connected")
            by_the_node = gateway.output.count("Established connection")
            monkeypatch.setenv("HTTPS_PROXY", url)
            with fedmq.connect(world.folder / "ann") as federation:
                assert federation.search("heart", nodes=["lyon"]).count() == 60
            assert gateway.output.count("Established connection") > by_the_node > 0
            findings = world.doctor("ann")
            world.lyon.stop()
    assert [findings[step]["status"] for step in ("proxy", "tunnel", "tls", "login")] == ["ok"] * 4
    assert not any(secret in world.lyon.output + str(findings) for secret in (PASSWORD, "stale-secret"))


@pytest.mark.rabbitmq
def test_doctor_names_the_hop_that_failed_and_its_advice_works(world, gateway, monkeypatch, tmp_path, caplog):
    home, [unused] = world.folder / "ann", free_ports(1)
    login = f"http://{USER}:{PASSWORD}@"
    with tinyproxy(tmp_path / "strict", [443]) as strict:
        for url, step, words in (
            (f"{login}127.0.0.1:{unused}", "proxy", "cannot be reached"),
            (f"http://{gateway.address}", "tunnel", "asks for a password"),
            (f"http://other:{PASSWORD}@{gateway.address}", "tunnel", "does not accept our user name and password"),
            (f"{login}127.0.0.1:{world.port}", "tunnel", "is not an HTTP proxy"),
            (login + strict.address, "tunnel", "add its host to NO_PROXY"),
        ):
            monkeypatch.setenv("HTTPS_PROXY", url)
            check, detail = failure(world)
            assert check == step and words in detail and PASSWORD not in detail + caplog.text
        with proxy_setting(home, login + strict.address):
            assert 'set `proxy` to ""' in failure(world)[1]
        with proxy_setting(home, f"socks5://{USER}:{PASSWORD}@{gateway.address}"):
            assert "Write http://HOST:PORT" in failure(world)[1]
        for url in ("", login + gateway.address):
            with proxy_setting(home, url):
                assert gets_in(world)
        monkeypatch.setenv("NO_PROXY", "example.org, localhost")
        assert gets_in(world)


@pytest.mark.parametrize("password", ["12/3", "a#b", "a@b:c", "a?b"])
def test_a_password_may_hold_any_sign_and_is_never_shown(password):
    parsed = proxy.Proxy.parse(f"http://me:{password}@proxy.example.org:3128/", "HTTPS_PROXY")
    assert (str(parsed.address), parsed.credentials) == ("proxy.example.org:3128", f"me:{password}".encode())
    assert password not in repr(parsed)
    with pytest.raises(ConfigError) as raised:
        proxy.Proxy.parse(f"https://me:{password}@proxy.example.org:3128", "HTTPS_PROXY")
    assert password not in str(raised.value) and raised.value.__context__ is None


def test_a_broker_on_this_machine_is_not_sent_to_a_proxy_on_another(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.example.org:3128")
    assert proxy.from_environment(Address("broker.example.org", 443)).address == Address("proxy.example.org", 3128)
    assert proxy.from_environment(Address("localhost", 5671)) is None
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:3128")
    simulated = Endpoint.from_url("amqp://127.0.0.1:5672")
    assert simulated.proxy(simulated.addresses[0]) is None


@pytest.mark.rabbitmq
def test_doctor_reports_a_clock_that_is_wrong(world):
    program = "import time; now = time.time; time.time = lambda: now() + 7200; from fedmq.cli import main; main()"
    command = [sys.executable, "-c", program, "doctor", "--json", "--home", world.folder / "ann"]
    findings = json.loads(subprocess.run(command, capture_output=True).stdout)
    [clock] = [one for one in findings if one["check"] == "clock"]
    assert clock["status"] == "warning" and "7,2" in clock["detail"] and "ahead of the broker's" in clock["detail"]


@pytest.mark.rabbitmq
def test_a_revocation_and_a_move_outlast_old_definitions_and_an_old_folder(world, tmp_path, monkeypatch):
    backup = shutil.copytree(world.fed, tmp_path / "backup", ignore=shutil.ignore_patterns("data"))
    cli("federation", "revoke", world.fed, "eve")
    Server(world.fed / "broker").control("import_definitions", str(backup / "broker/definitions.json"))
    assert "revoked" in failure(world, "eve")[1]

    [port], lyon = free_ports(1), world.stack.enter_context(world.lyon)
    assert "were told" in cli("federation", "move", world.fed, "--broker", f"127.0.0.1:{port}")
    notice = shutil.copy(world.fed / "moved.json", tmp_path)
    cli("join", notice, "--home", world.folder / "ann")
    fedmq.connect(world.folder / "ann").close()  # at the old address, until the broker has really moved
    until(lambda: Home.open(world.folder / "lyon").roster().brokers)
    world.broker.stop()
    with tinyproxy(tmp_path, [world.port]) as gateway, monkeypatch.context() as patched:
        patched.setenv("HTTPS_PROXY", f"{USER}:{PASSWORD}@{gateway.address}")
        assert f"cannot reach localhost:{world.port}" in failure(world, "bob")[1]

    shutil.rmtree(world.fed)
    shutil.copytree(backup, world.fed)
    with pytest.raises(ConfigError, match="from before the broker moved. Run `fedmq federation renew"):
        cli("broker", "start", world.fed)
    cli("federation", "renew", world.fed)
    with pytest.raises(BrokerError, match="Nothing listens"):
        fedmq.connect(world.folder / "ann", wait=0.2)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(fedmq.connect, world.folder / "ann", wait=120)
        world.broker.start()
        with waiting.result() as federation:
            assert federation.search("heart", nodes=["lyon"]).count() == 60
    assert f"Connected to the broker at 127.0.0.1:{port}" in lyon.output
    assert Endpoint.of(Home.open(world.folder / "lyon")).former == ()

    assert "Nothing listens" in failure(world, "bob")[1]
    for name in ("bob", "eve"):
        cli("join", notice, "--home", world.folder / name)
    assert gets_in(world, "bob")
    with pytest.raises(BrokerError, match="refused our login"):
        fedmq.connect(world.folder / "eve")


@pytest.mark.parametrize("wait", [-1, float("nan"), "5", None])
def test_wait_is_a_number_of_seconds(wait):
    with pytest.raises(ConfigError, match="wait must be"):
        fedmq.connect(wait=wait)
