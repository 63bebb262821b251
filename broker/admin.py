"""The administrator's folder: the authority's keys, the roster, and the broker's configuration derived from them.

federation.json    the format version and the addresses that the broker had at first
keys/              the authority's keys. Whoever holds them decides who is a member.
roster.bin         the signed roster
witness            where a copy of the roster is kept, outside this folder
moved.json         after a move, the notice for members who were offline
broker/            everything that a RabbitMQ needs, and the data of one that `fedmq broker start` runs
"""

import dataclasses
import json
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedmq.broker import topology
from fedmq.broker.address import Address
from fedmq.broker.endpoint import Certificate, Endpoint
from fedmq.broker.rosters import Rosters
from fedmq.shared import files
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Card, Role, Roster, Signed
from fedmq.shared.text import listed
from fedmq.shared.trust import certificates, keys
from fedmq.shared.trust.certificates import DEFAULT_DAYS, Issuer
from fedmq.shared.trust.enrolment import Application, Grant, Notice, to_bytes, to_text
from fedmq.shared.trust.home import Home, PathLike
from fedmq.shared.trust.membership import signed_roster

_FORMAT = 1


class Authority:
    """A federation's administrator: it admits and revokes members, and signs the roster and their certificates."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = _existing(folder)
        self.broker_folder = self.folder / "broker"
        self._first_addresses, self.quorum = _settings(self.folder / "federation.json")
        self._renew_it = f"Run `fedmq federation renew {self.folder}`."
        self._key = _signing_key(self.folder)
        self._public = self._key.public_key().public_bytes_raw()
        self._rosters = Rosters(self.folder, self._key)
        self._catch_up()
        issuing = keys.load_key(self.folder / "keys" / "certificates.pem", EllipticCurvePrivateKey)
        self._issuer = Issuer(self.roster().federation, issuing)

    @classmethod
    def recover(cls, path: PathLike, copies: Sequence[Path]) -> Self:
        """Open a folder that may be an old copy, and add what these copies of members' rosters know."""
        folder = _existing(path)
        with files.locked(folder / "lock"):
            Rosters(folder, _signing_key(folder)).recover(copies)
        authority = cls(folder)
        authority.write_definitions()
        return authority

    @classmethod
    def create(cls, path: PathLike, addresses: Sequence[Address]) -> Self:
        folder = Path(path).expanduser().absolute()
        certificates.plausible_time()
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
        return self._rosters.latest()[0]

    def roster(self) -> Roster:
        return self._rosters.latest()[1]

    @property
    def addresses(self) -> tuple[Address, ...]:
        return tuple(map(Address.parse, self.roster().brokers)) or self._first_addresses

    @property
    def former_addresses(self) -> tuple[Address, ...]:
        return tuple(map(Address.parse, self.roster().former_brokers))

    def keep_witness(self) -> None:
        """From now on, keep a copy of the roster outside the folder. A simulation's federation needs none."""
        with files.locked(self.folder / "lock"):
            self._rosters.keep_witness()
        self._catch_up()

    def renew(self, days: float = DEFAULT_DAYS) -> None:
        """Give the broker, and the authority's own login, new keys and certificates."""
        self._certify_broker([*self.addresses, *self.former_addresses], days)
        own = certificates.new_key()
        login = self._issuer.for_member(topology.AUTHORITY_LOGIN, own.public_key(), days)
        keys.save_key(self.folder / "keys" / "login.pem", own)
        files.write(self.folder / "keys" / "login-certificate.pem", login)

    def _certify_broker(self, addresses: Sequence[Address], days: float) -> None:
        key = certificates.new_key()
        certificate = self._issuer.for_broker([address.host for address in addresses], key.public_key(), days)
        keys.save_key(self.broker_folder / "key.pem", key)
        files.write(self.broker_folder / "certificate.pem", certificate)

    def endpoint(self) -> Endpoint:
        """The authority's own login, which may only publish."""
        folder = self.folder / "keys"
        login = Certificate(folder / "login-certificate.pem", folder / "login.pem", self._certificate(), self._renew_it)
        return Endpoint(self.addresses, login, quorum=self.quorum, former=self.former_addresses)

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
            certificate = self._issuer.for_member(topology.login(card), tls_key, days)
            if card not in roster.members:
                self._publish(dataclasses.replace(roster, members=(*roster.members, card)))
            grant = Grant(
                signing_key=to_text(self._public),
                name=card.name,
                brokers=list(map(str, self.addresses)),
                quorum_queues=self.quorum,
                authority_certificate=self._certificate(),
                certificate=certificate,
                roster=to_text(codec.encode(self.signed_roster())),
            )
            out.write(grant.signed(self._key))
        return card

    def add(self, home_path: PathLike | None, name: str, role: Role) -> Home:
        """Make a member's home and admit it in one go. Its keys are then on the administrator's machine."""
        _refuse_namesake(name, self.roster())
        certificates.plausible_time()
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

    def move(self, addresses: Sequence[Address]) -> Path:
        """Put the broker's new addresses in the roster and in its certificate. Returns the notice's path."""
        with files.locked(self.folder / "lock"):
            if tuple(addresses) != self.addresses:
                known = dict.fromkeys((*self.addresses, *self.former_addresses))
                self._certify_broker([*addresses, *known], DEFAULT_DAYS)
                brokers = tuple(map(str, addresses))
                former = tuple(str(address) for address in known if address not in addresses)
                self._publish(dataclasses.replace(self.roster(), brokers=brokers, former_brokers=former))
            notice = Notice(signing_key=to_text(self._public), roster=to_text(codec.encode(self.signed_roster())))
            files.write(self.folder / "moved.json", notice.signed(self._key))
        return self.folder / "moved.json"

    def check_broker_certificate(self) -> None:
        """Raise if members would not accept the broker's certificate, which RabbitMQ itself only finds out later."""
        path = self.broker_folder / "certificate.pem"
        Certificate(path, self.broker_folder / "key.pem", self._certificate(), self._renew_it).context()
        if not self._issuer.has_signed(path.read_bytes()):
            raise ConfigError(f"{path} is damaged. {self._renew_it}")
        if not certificates.names(path.read_bytes(), [address.host for address in self.addresses]):
            raise ConfigError(f"{path} is from before the broker moved. {self._renew_it}")

    def write_definitions(self) -> Path:
        path = self.broker_folder / "definitions.json"
        with files.locked(self.folder / "definitions.lock"):  # An older roster must never overwrite a newer one's.
            files.write(path, json.dumps(topology.definitions(self.roster(), self.quorum), indent=1))
        return path

    def _certificate(self) -> str:
        path = self.broker_folder / "ca.pem"
        if not (path.is_file() and self._issuer.has_signed(path.read_bytes())):
            raise ConfigError(f"{path} or keys/certificates.pem is missing or damaged. Restore both from a backup.")
        return path.read_text()

    def _publish(self, changed: Roster) -> None:
        self._rosters.publish(changed)
        self.write_definitions()

    def _catch_up(self) -> None:
        with files.locked(self.folder / "lock"):
            if self._rosters.catch_up():
                self.write_definitions()


def _existing(path: PathLike) -> Path:
    folder = Path(path).expanduser().absolute()
    if not (folder / "federation.json").is_file():
        raise ConfigError(f"{folder} is not a federation's folder. Make one with `fedmq federation init`.")
    return folder


def _signing_key(folder: Path) -> Ed25519PrivateKey:
    return keys.load_key(folder / "keys" / "roster.pem", Ed25519PrivateKey)


def _settings(path: Path) -> tuple[tuple[Address, ...], bool]:
    """The addresses that the federation was made with, and whether its mailboxes are quorum queues."""
    settings = files.read_versioned(path, _FORMAT)
    try:
        addresses, quorum = tuple(map(Address.parse, settings["brokers"])), settings["quorum_queues"]
    except (KeyError, TypeError, AttributeError, ConfigError):
        addresses, quorum = (), None
    if not (addresses and isinstance(quorum, bool)):
        raise ConfigError(f"{path} is damaged: it lacks the broker's settings. Restore it from a backup.")
    return addresses, quorum


def _card_for(application: Application, roster: Roster) -> Card:
    name, role = application.name, Role[application.role.upper()]
    generation = 1 + max((card.generation for card in roster.revoked if card.name == name), default=0)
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
