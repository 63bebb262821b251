"""Keys, rosters, letters and the papers that cross between members."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmq import ConfigError, ProtocolError
from fedmq.broker.admin import Authority
from fedmq.broker.endpoint import Address
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Header, Letter, Role
from fedmq.shared.trust import keys
from fedmq.shared.trust.enrolment import Application
from fedmq.shared.trust.home import Home
from support.commands import cli, cli_json
from support.post import federation


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    _, homes = federation(tmp_path_factory.mktemp("federation"), ("ann", "bob"))
    return {name: home.membership() for name, home in homes.items()}


def test_only_the_addressed_mailbox_opens_a_letter(members):
    letter = members["ann"].seal(b"secret", ["lyon"], "main", "run-1", 5)
    header, sender, content = members["lyon"].open(letter, "main")
    assert (sender.name, sender.role, header.reply_to, content) == ("ann", Role.RESEARCHER, "run-1", b"secret")
    for name, mailbox in (("nice", "main"), ("lyon", "other")):
        with pytest.raises(ProtocolError, match="addressed to someone else"):
            members[name].open(letter, mailbox)


@given(st.sampled_from(["header", "ciphertext", "signature"]), st.integers(0, 10_000), st.integers(1, 255))
def test_no_changed_bit_goes_unnoticed(members, part, position, flip):
    letter = members["ann"].seal(b"secret", ["lyon", "nice"], "main", "main", 5)
    changed = bytearray(getattr(letter, part))
    changed[position % len(changed)] ^= flip
    with pytest.raises(ProtocolError):
        members["lyon"].open(dataclasses.replace(letter, **{part: bytes(changed)}), "main")


def test_a_member_cannot_sign_anothers_letter_as_its_own(members):
    letter = members["ann"].seal(b"secret", ["lyon"], "main", "main", 5)
    header = codec.encode(dataclasses.replace(codec.decode(Header, letter.header), sender="bob"))
    signed = len(header).to_bytes(4, "little") + header + letter.ciphertext
    stolen = Letter(header, letter.ciphertext, keys.sign(members["bob"]._keys.signing, "letter", signed))
    with pytest.raises(ProtocolError, match="not sealed for our key"):
        members["lyon"].open(stolen, "main")


def test_rosters_only_move_forward_and_only_under_the_authoritys_key(tmp_path):
    authority, homes = federation(tmp_path / "ours")
    strangers, foreign = federation(tmp_path / "theirs", nodes=("lyon", "nice", "oslo", "rome"))
    lyon, old = homes["lyon"].membership(), authority.signed_roster()
    letter = homes["ann"].membership().seal(b"", ["lyon"], "main", "main", 1)
    with pytest.raises(ProtocolError, match="signature on a roster"):
        lyon.adopt(strangers.signed_roster())
    with pytest.raises(ProtocolError, match="another federation"):
        lyon.open(foreign["ann"].membership().seal(b"", ["lyon"], "main", "main", 1), "main")
    authority.revoke("ann")
    authority.add(tmp_path / "ann again", "ann", Role.RESEARCHER)
    assert lyon.adopt(authority.signed_roster()) and not lyon.adopt(old)
    with pytest.raises(ProtocolError, match="revoked"):
        homes["lyon"].membership().open(letter, "main")
    with pytest.raises(ConfigError, match="other keys"):
        authority.admit(Application.read(homes["ann"].request_path), tmp_path / "grant")


def test_a_restored_authority_brings_no_revoked_key_back(tmp_path):
    authority, homes = federation(tmp_path, ("ann", "bob"))
    backup, lyon = (authority.folder / "roster.bin").read_bytes(), homes["lyon"].membership()
    authority.revoke("bob")
    assert lyon.adopt(authority.signed_roster())
    (authority.folder / "roster.bin").write_bytes(backup)
    authority.revoke("ann")
    assert lyon.adopt(authority.signed_roster())
    assert homes["lyon"].membership().names(Role.RESEARCHER) == []


def test_keys_are_private_and_a_grant_holds_none(tmp_path):
    authority, homes = federation(tmp_path)
    secret = [path for path in tmp_path.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]
    assert {path.stat().st_mode & 0o777 for path in secret} == {0o600}
    assert {path.parent.name for path in secret} == {"keys", "broker"}
    assert {folder.stat().st_mode & 0o777 for folder in (authority.folder, homes["ann"].path)} == {0o700}


@pytest.fixture
def applicant(tmp_path):
    cli("federation", "init", tmp_path / "fed", "--broker", "broker.example.org:5671")
    printed = cli("init", "--node", "lyon", "--home", tmp_path / "lyon")
    return printed.split()[-1], lambda request: cli(
        "federation", "admit", tmp_path / "fed", request, "--out", tmp_path / "grant"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_papers_survive_e_mail_and_both_ends_print_the_same_fingerprints(applicant, tmp_path, encoding):
    def mailed(path):
        (tmp_path / "mailed").write_bytes(("\r\n" + path.read_text().replace("\n", " \r\n")).encode(encoding))
        return tmp_path / "mailed"

    fingerprint, admit = applicant
    admitted = admit(mailed(tmp_path / "lyon" / "request.json"))
    joined = cli("join", mailed(tmp_path / "grant"), "--home", tmp_path / "lyon")
    assert (
        fingerprint in admitted
        and Authority(tmp_path / "fed").fingerprint in admitted
        and Authority(tmp_path / "fed").fingerprint in joined
    )
    assert [(m["name"], m["fingerprint"]) for m in cli_json("federation", "list", tmp_path / "fed")] == [
        ("lyon", fingerprint)
    ]


def test_wrong_papers_are_refused_by_name(applicant, tmp_path):
    _, admit = applicant
    request = tmp_path / "lyon" / "request.json"
    for change, problem in (
        ({"role": "researcher"}, "was changed"),
        ({"format": 2}, "Upgrade"),
        ({"kind": "grant"}, "is a 'grant'"),
    ):
        (tmp_path / "changed").write_text(json.dumps(json.loads(request.read_text()) | change))
        with pytest.raises(ConfigError, match=problem):
            admit(tmp_path / "changed")
    admit(request)
    namesake = Home.create(tmp_path / "namesake", "lyon", Role.NODE)
    with pytest.raises(ConfigError, match="already a member"):
        admit(namesake.request_path)
    with pytest.raises(ConfigError, match="other keys than those in"):
        namesake.join(tmp_path / "grant")
    with pytest.raises(ConfigError, match="not empty"):
        cli("init", "--node", "lyon", "--home", tmp_path / "lyon")


@pytest.mark.parametrize("name", ["a.b", "a*", "#", "", "-x", "é", "a b", "../x", "a\n", "x" * 49])
def test_names_that_would_be_patterns_or_paths_are_refused(tmp_path, name):
    with pytest.raises(ConfigError):
        Home.create(tmp_path / "home", name, Role.NODE)
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize("text", ["host", "host:0", "host:99999", "amqps://host:1", "a b:1", ":1", "h\n#:1"])
def test_bad_addresses_are_refused(text):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        Address.parse(text)
