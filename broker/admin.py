"""The administrator's folder: the authority's keys, the roster, and the broker's configuration derived from them.

federation.json    the format version and the broker's addresses
keys/              the authority's keys. Whoever holds them decides who is a member.
roster.bin         the signed roster
broker/            everything that a RabbitMQ needs, and the data of one that `fedmq broker start` runs
"""

import dataclasses
import json
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedmq.broker import topology
from fedmq.broker.endpoint import Address, Certificate, Endpoint
from fedmq.shared import files
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Card, Role, Roster, Signed
from fedmq.shared.text import listed
from fedmq.shared.trust import certificates, keys
from fedmq.shared.trust.certificates import DEFAULT_DAYS, Issuer
from fedmq.shared.trust.enrolment import Application, Grant, to_bytes, to_text
from fedmq.shared.trust.home import Home, PathLike
from fedmq.shared.trust.membership import signed_roster, verified_roster

_FORMAT = 1


class Authority:
    """A federation's administrator: it admits and revokes members, and signs the roster and their certificates."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).expanduser().absolute()
        if not (self.folder / "federation.json").is_file():
            raise ConfigError(f"{self.folder} is not a federation's folder. Make one with `fedmq federation init`.")
        settings = files.read_versioned(self.folder / "federation.json", _FORMAT)
        self.addresses = tuple(map(Address.parse, settings["brokers"]))
        self.quorum: bool = settings["quorum_queues"]
        self.broker_folder = self.folder / "broker"
        self._key = keys.load_key(self.folder / "keys" / "roster.pem", Ed25519PrivateKey)
        self._public = self._key.public_key().public_bytes_raw()
        issuing = keys.load_key(self.folder / "keys" / "certificates.pem", EllipticCurvePrivateKey)
        self._issuer = Issuer(self.roster().federation, issuing)

    @classmethod
    def create(cls, path: PathLike, addresses: Sequence[Address]) -> Self:
        folder = Path(path).expanduser().absolute()
        files.claim_folder(folder, "a new federation")
        for name in ("keys", "broker"):
            (folder / name).mkdir(0o700)
        signing = Ed25519PrivateKey.generate()
        issuing = certificates.new_key()
        identity = secrets.token_hex(8)
        keys.save_key(folder / "keys" / "roster.pem", signing)
        keys.save_key(folder / "keys" / "certificates.pem", issuing)
        files.write(folder / "broker" / "ca.pem", Issuer(identity, issuing).own())
        files.write(folder / "roster.bin", codec.encode(signed_roster(Roster(identity, 1), signing)))
        settings = {"brokers": list(map(str, addresses)), "quorum_queues": len(addresses) > 1}
        files.write_versioned(folder / "federation.json", _FORMAT, settings)
        authority = cls(folder)
        authority.renew()
        authority.write_definitions()
        return authority

    @property
    def fingerprint(self) -> str:
        return keys.fingerprint(self._public)

    def signed_roster(self) -> Signed:
        return codec.decode(Signed, (self.folder / "roster.bin").read_bytes())

    def roster(self) -> Roster:
        return verified_roster(self.signed_roster(), self._public)

    def renew(self, days: float = DEFAULT_DAYS) -> None:
        """Give the broker, and the authority's own login, new keys and certificates."""
        broker, own = certificates.new_key(), certificates.new_key()
        hosts = [address.host for address in self.addresses]
        keys.save_key(self.broker_folder / "key.pem", broker)
        files.write(self.broker_folder / "certificate.pem", self._issuer.for_broker(hosts, broker.public_key(), days))
        keys.save_key(self.folder / "keys" / "login.pem", own)
        login = self._issuer.for_member(topology.AUTHORITY_LOGIN, own.public_key(), days)
        files.write(self.folder / "keys" / "login-certificate.pem", login)

    def endpoint(self) -> Endpoint:
        """The authority's own login, which may only publish."""
        folder = self.folder / "keys"
        login = Certificate(folder / "login-certificate.pem", folder / "login.pem", self._certificate())
        return Endpoint(self.addresses, login, quorum=self.quorum)

    def admit(self, application: Application, grant_path: Path, days: float = DEFAULT_DAYS) -> Card:
        """Add a member and write its grant. A member who applies again with the same keys gets a new certificate."""
        try:
            tls_key = certificates.public_key(to_bytes(application.tls_key))
        except ValueError:
            raise ConfigError(f"The request of {application.name} holds an invalid key. Ask for it again.") from None
        if grant_path.is_dir():
            raise ConfigError(f"{grant_path} is a folder. Give the path of the grant's file.")
        with files.locked(self.folder / "lock"), files.replacing(grant_path) as out:
            roster = self.roster()
            card = _card_for(application, roster)
            if card not in roster.members:
                self._publish(dataclasses.replace(roster, members=(*roster.members, card)))
            grant = Grant(
                signing_key=to_text(self._public),
                name=card.name,
                brokers=list(map(str, self.addresses)),
                quorum_queues=self.quorum,
                authority_certificate=self._certificate(),
                certificate=self._issuer.for_member(topology.login(card), tls_key, days),
                roster=to_text(codec.encode(self.signed_roster())),
            )
            out.write(grant.signed(self._key))
        return card

    def add(self, home_path: PathLike | None, name: str, role: Role) -> Home:
        """Make a member's home and admit it in one go. Its keys are then on the administrator's machine."""
        _refuse_namesake(name, self.roster())
        home = Home.create(home_path, name, role)
        self.admit(Application.read(home.request_path), home.path / "granted.json")
        home.join(home.path / "granted.json")
        (home.path / "granted.json").unlink()
        return home

    def revoke(self, name: str) -> Card:
        with files.locked(self.folder / "lock"):
            roster = self.roster()
            card = next((card for card in roster.members if card.name == name), None)
            if card is None:
                raise ConfigError(f"{name!r} is not a member. Members: {listed(c.name for c in roster.members)}.")
            members = tuple(other for other in roster.members if other != card)
            self._publish(dataclasses.replace(roster, members=members, revoked=(*roster.revoked, card)))
        return card

    def write_definitions(self) -> Path:
        path = self.broker_folder / "definitions.json"
        with files.locked(self.folder / "definitions.lock"):  # An older roster must never overwrite a newer one's.
            files.write(path, json.dumps(topology.definitions(self.roster(), self.quorum), indent=1))
        return path

    def _certificate(self) -> str:
        return (self.broker_folder / "ca.pem").read_text()

    def _publish(self, changed: Roster) -> None:
        """Sign and store a changed roster, and write the broker's definitions for it."""
        # Versions follow the clock, so that a folder restored from a backup does not repeat one that members have had.
        roster = dataclasses.replace(changed, version=max(changed.version + 1, int(time.time())))
        files.write(self.folder / "roster.bin", codec.encode(signed_roster(roster, self._key)))
        self.write_definitions()


def _card_for(application: Application, roster: Roster) -> Card:
    name, role = application.name, Role[application.role.upper()]
    generation = 1 + sum(card.name == name for card in roster.revoked)
    card = Card(
        name=name,
        role=role,
        generation=generation,
        signing_key=to_bytes(application.signing_key),
        sealing_key=to_bytes(application.sealing_key),
    )
    if card in roster.members:
        return card
    _refuse_namesake(name, roster)
    if any(other.signing_key == card.signing_key for other in (*roster.members, *roster.revoked)):
        raise ConfigError(f"The keys of {name} are revoked or in use. It needs a new home, made with `fedmq init`.")
    return card


def _refuse_namesake(name: str, roster: Roster) -> None:
    # Names that differ in case alone would be confused by people, and by some file systems.
    for card in roster.members:
        if card.name.lower() == name.lower():
            raise ConfigError(
                f"{card.name} is already a member, with other keys. Revoke it first, or use another name."
            )
