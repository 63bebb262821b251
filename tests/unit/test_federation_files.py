"""A federation's folder and a member's home, when they are restored, damaged, or used under a wrong clock."""

import json
import shutil
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from cryptography import x509

from fedmq import ConfigError
from fedmq.broker.admin import Authority
from fedmq.broker.endpoint import Endpoint
from fedmq.broker.server import free_ports
from fedmq.shared.serde.messages import Role
from fedmq.shared.trust.home import Home
from support.commands import cli, cli_json


@pytest.fixture(autouse=True)
def federation(tmp_path, monkeypatch):
    """The folder `fed` and its copy `backup`, with the researchers ann and bob."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    cli("federation", "init", "fed", "--broker", f"localhost:{free_ports(1)[0]}")
    for name in ("ann", "bob"):
        add(name)
    shutil.copytree("fed", "backup")


def add(name, home=None):
    cli("federation", "add", "fed", "--researcher", name, "--home", home or name)


def restore():
    shutil.rmtree("fed")
    shutil.copytree("backup", "fed")


def members():
    return [row["name"] for row in cli_json("federation", "list", "fed") if row["status"] == "member"]


def tell(name):
    return Home.open(name).membership().adopt(Authority("fed").signed_roster())


def at_time(seconds, *arguments):
    program = f"import time; time.time = lambda: {seconds}; from fedmq.cli import main; main()"
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("older_than_its_witness", [False, True])
def test_a_restored_folder_catches_up_by_itself(tmp_path, older_than_its_witness):
    cli("federation", "revoke", "fed", "bob")
    add("carl")
    version = Authority("fed").roster().version
    restore()
    if older_than_its_witness:
        (tmp_path / "fed/witness").unlink()
    assert members() == ["ann", "carl"]
    users = json.loads((tmp_path / "fed/broker/definitions.json").read_text())["users"]
    assert [user["name"] for user in users if user.get("limits")] == ["bob.1"]
    add("bob", home="new bob")
    assert Authority("fed").roster().version > version and Home.open("new bob").membership().card.generation == 2


def test_on_another_machine_a_folder_is_refused_until_it_is_recovered():
    assert at_time(4e9, "federation", "revoke", "fed", "bob").returncode == 0
    tell("ann")
    add("carl")
    restore()
    shutil.rmtree("state")
    with pytest.raises(ConfigError, match="may be an old copy.*fedmq federation recover"):
        cli("broker", "start", "fed")
    assert "The members are: ann." in cli("federation", "recover", "fed", "ann/roster.bin")
    assert tell("ann") and not tell("carl")  # A roster that lacks carl must not lock him out of his own home.
    cli("federation", "admit", "fed", "carl/request.json", "--out", "grant")
    assert tell("carl") and Home.open("carl").membership().names(Role.RESEARCHER) == ["ann", "carl"]


def test_two_sets_of_keys_never_share_a_login():
    add("carl")
    cli("federation", "revoke", "fed", "carl")
    tell("ann")
    restore()
    shutil.rmtree("state")
    cli("federation", "recover", "fed")
    add("carl", home="other carl")
    cli("federation", "recover", "fed", "ann/roster.bin")
    assert members() == ["ann", "bob"]


def test_a_member_takes_a_revocation_from_a_roster_whose_version_was_used_already(tmp_path):
    assert at_time(4e9, "federation", "add", "fed", "--researcher", "carl", "--home", "carl").returncode == 0
    restore()
    shutil.rmtree("state")
    (tmp_path / "fed/witness").unlink()  # as when the whole machine is restored
    cli("federation", "revoke", "fed", "bob")
    assert tell("carl") and not tell("carl")
    assert Home.open("carl").membership().names(Role.RESEARCHER) == ["ann", "carl"]
    (tmp_path / "carl/roster.revoked").write_bytes(bytes(64))
    with pytest.raises(ConfigError, match="roster.revoked, a list of revoked keys, is damaged"):
        Home.open("carl").membership()


def test_an_account_with_nowhere_to_keep_a_witness_can_still_revoke(tmp_path, monkeypatch, capsys):
    (tmp_path / "fed/witness").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "fed/lock"))
    cli("federation", "revoke", "fed", "bob")
    assert "Set XDG_STATE_HOME" in capsys.readouterr().err
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "lasting"))
    assert members() == ["ann"] and not capsys.readouterr().err
    restore()
    (tmp_path / "fed/witness").unlink()
    assert members() == ["ann"]


def test_no_certificate_is_spoiled_by_the_administrators_clock(tmp_path):
    certificate = tmp_path / "fed/broker/certificate.pem"
    before = certificate.read_bytes()
    assert "clock says 1970-01-01. Set it" in at_time(0, "federation", "renew", "fed").stderr
    assert certificate.read_bytes() == before
    assert at_time(4e9, "federation", "renew", "fed").returncode == 0
    renewed = x509.load_pem_x509_certificate(certificate.read_bytes())
    assert renewed.not_valid_before_utc < datetime.now(UTC) < renewed.not_valid_after_utc


def test_a_brokers_certificate_serves_its_old_and_new_names_and_a_notice_only_its_federation(tmp_path):
    [port] = free_ports(1)
    for host in ("127.0.0.1", "127.0.0.2"):
        assert "no member was told" in cli("federation", "move", "fed", "--broker", f"{host}:{port}")
    cli("federation", "renew", "fed")
    pem = (tmp_path / "fed/broker/certificate.pem").read_bytes()
    names = x509.load_pem_x509_certificate(pem).extensions.get_extension_for_class(x509.SubjectAlternativeName)
    assert {str(name.value) for name in names.value} == {"localhost", "127.0.0.1", "127.0.0.2"}
    assert f"127.0.0.2:{port}" in cli("join", "fed/moved.json", "--home", "ann")
    cli("federation", "init", "other", "--broker", "localhost:5671")
    cli("federation", "add", "other", "--researcher", "ann", "--home", "stranger")
    with pytest.raises(ConfigError, match="another federation"):
        cli("join", "fed/moved.json", "--home", "stranger")


def renew_ann():
    cli("renew", "--home", "ann")
    cli("federation", "admit", "fed", "ann/request.json", "--out", "grant")
    cli("join", "grant", "--home", "ann")


def use_everything():
    authority, home = Authority("fed"), Home.open("ann")
    authority.check_broker_certificate()
    authority.endpoint().login.context()
    Endpoint.of(home).login.context()
    return home.membership().card.name


@pytest.mark.parametrize(
    ("name", "advice", "remedy"),
    [
        ("ann/roster.bin", "roster.bin in the federation's folder", lambda: shutil.copy("fed/roster.bin", "ann")),
        ("ann/grant.json", "fedmq renew", renew_ann),
        ("ann/certificate.pem", "fedmq join", lambda: cli("join", "ann/grant.json", "--home", "ann")),
        ("fed/broker/certificate.pem", "federation renew", lambda: cli("federation", "renew", "fed")),
        ("fed/keys/login.pem", "federation renew", lambda: cli("federation", "renew", "fed")),
        ("ann/member.json", "from a backup", None),
        ("ann/keys/signing.pem", "from a backup", None),
        ("fed/federation.json", "from a backup", None),
        ("fed/broker/ca.pem", "from a backup", None),
        ("fed/keys/roster.pem", "from a backup", None),
    ],
)
def test_a_damaged_file_is_named_with_a_remedy_that_works(tmp_path, name, advice, remedy):
    path = tmp_path / name
    intact = path.read_bytes()
    for damaged in (b"", intact[:60] + bytes(20) + intact[80:], b'{"format": 1}'):
        path.write_bytes(damaged)
        with pytest.raises(ConfigError, match=f"{path.name}.*{advice}"):
            use_everything()
        remedy() if remedy else path.write_bytes(intact)
        assert use_everything() == "ann"


def test_a_damaged_roster_is_made_again_from_its_witness_or_from_a_member(tmp_path):
    [witness] = (tmp_path / "state/fedmq/federations").iterdir()
    (tmp_path / "fed/roster.bin").write_bytes(bytes(100))
    assert members() == ["ann", "bob"]
    for path in (tmp_path / "fed/roster.bin", witness):
        path.write_bytes(bytes(100))
    with pytest.raises(ConfigError, match="is damaged.*fedmq federation recover"):
        members()
    cli("federation", "recover", "fed", "bob/roster.bin")
    assert members() == ["ann", "bob"]
