"""A member's home: its keys, which never leave, and what the federation granted it.

    member.json       the settings: format version, name and role, and `proxy` if its owner adds one
    keys/             signing.pem, sealing.pem, tls.pem
    request.json      for the administrator
    grant.json        from the administrator, with certificate.pem and roster.bin taken out of it
    reached           the addresses of a broker that has moved, once it has answered there

A node keeps its policy, database, datasets and runs here too.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

from fedmq.shared import files
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import EVERYONE, Role, Roster, Signed
from fedmq.shared.text import checked_name, is_name
from fedmq.shared.trust import certificates, keys
from fedmq.shared.trust.enrolment import Application, Grant, Notice, to_bytes, to_text
from fedmq.shared.trust.keys import Keys
from fedmq.shared.trust.membership import NEW_COPY, Membership, stored_roster, verified_roster

_FORMAT = 1
_MAX_NAME = 48  # A certificate's common name holds 64 characters, and the login adds the key generation.

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Home:
    path: Path
    name: str
    role: Role

    @classmethod
    def create(cls, path: PathLike | None, name: str, role: Role) -> Self:
        """Make a home with new keys, and its request for admission."""
        home = cls(locate(path), checked_name(name, role.name.lower()), role)
        if name.lower() == EVERYONE:
            raise ConfigError(f"A member cannot be named {name!r}, which in a policy means everyone.")
        if len(name) > _MAX_NAME:
            raise ConfigError(f"A member's name has at most {_MAX_NAME} characters.")
        files.claim_folder(home.path, "a new home")
        (home.path / "keys").mkdir(0o700)
        Keys.generate().save(home.path / "keys")
        keys.save_key(home.tls_key_path, certificates.new_key())
        home.apply()
        files.write_versioned(home.settings_path, _FORMAT, {"name": name, "role": role.name.lower()})
        return home

    @classmethod
    def open(cls, path: PathLike | None, role: Role | None = None) -> Self:
        """Open an existing home. With a `role`, refuse the home of a member who has another."""
        folder = locate(path)
        if not (folder / "member.json").is_file():
            raise ConfigError(f"{folder} is not a fedmq home. Make one with `fedmq init`.")
        member = _settings(folder / "member.json")
        home = cls(folder, member["name"], Role[member["role"].upper()])
        if role is not None and role != home.role:
            raise ConfigError(
                f"{folder} is the home of the {member['role']} {home.name}, who cannot do this. "
                f"It needs the home of a {role.name.lower()}."
            )
        return home

    @cached_property
    def keys(self) -> Keys:
        return Keys.load(self.path / "keys")

    @property
    def settings_path(self) -> Path:
        return self.path / "member.json"

    @property
    def grant_path(self) -> Path:
        return self.path / "grant.json"

    @property
    def roster_path(self) -> Path:
        return self.path / "roster.bin"

    @property
    def tls_key_path(self) -> Path:
        return self.path / "keys" / "tls.pem"

    @property
    def certificate_path(self) -> Path:
        return self.path / "certificate.pem"

    @property
    def request_path(self) -> Path:
        return self.path / "request.json"

    def proxy(self) -> str | None:
        """The URL of the proxy in the settings. It is empty for no proxy, and None if the environment decides."""
        return _settings(self.settings_path).get("proxy")

    def apply(self) -> Application:
        """Write the request for admission. The same request renews a certificate."""
        signing, sealing = map(to_text, self.keys.public)
        tls_key = keys.load_key(self.tls_key_path, EllipticCurvePrivateKey)
        tls = to_text(certificates.public_bytes(tls_key))
        application = Application(
            signing_key=signing, name=self.name, role=self.role.name.lower(), sealing_key=sealing, tls_key=tls
        )
        files.write(self.request_path, application.signed(self.keys.signing))
        return application

    @property
    def joined(self) -> bool:
        return self.grant_path.is_file()

    def grant(self) -> Grant:
        if not self.joined:
            raise ConfigError(
                f"{self.name} has not joined a federation. Send {self.request_path} to its administrator, "
                "then run `fedmq join` on the grant that comes back."
            )
        try:
            return Grant.read(self.grant_path)
        except ConfigError as error:
            raise ConfigError(f"{error} `fedmq renew` asks for a new grant.") from None

    def roster(self) -> Roster:
        return stored_roster(self.roster_path, to_bytes(self.grant().signing_key), NEW_COPY)[1]

    def join(self, grant_path: Path) -> None:
        """Take up the administrator's grant, if it is for this member's name, role and keys. It may be a renewal."""
        grant = Grant.read(grant_path)
        if self.joined:
            self._require_federation(grant.signing_key)
        signed = codec.decode(Signed, to_bytes(grant.roster))
        cards = verified_roster(signed, to_bytes(grant.signing_key)).members
        own = [card for card in cards if (card.signing_key, card.sealing_key) == self.keys.public]
        if [(card.name, card.role) for card in own] != [(self.name, self.role)] or grant.name != self.name:
            raise ConfigError(f"This grant is for {grant.name!r} and other keys than those in {self.path}.")
        if not self.roster_path.exists():
            files.write(self.roster_path, codec.encode(signed))
        files.write(self.certificate_path, grant.certificate)
        files.write(self.grant_path, grant_path.read_bytes())
        self.membership().adopt(signed)

    def follow(self, notice_path: Path) -> None:
        """Take up the administrator's notice that the broker has moved."""
        notice, membership = Notice.read(notice_path), self.membership()
        self._require_federation(notice.signing_key)
        membership.adopt(codec.decode(Signed, to_bytes(notice.roster)))

    def _require_federation(self, signing_key: str) -> None:
        try:
            own = self.grant().signing_key
        except ConfigError:  # The roster can vouch for the grant that replaces a damaged one.
            stored_roster(self.roster_path, to_bytes(signing_key), NEW_COPY)
            return
        if own != signing_key:
            raise ConfigError(f"{self.path} belongs to another federation. Each federation needs a home of its own.")

    def mark_reached(self, brokers: Sequence[str]) -> None:
        files.write(self.path / "reached", ",".join(brokers))

    def has_reached(self, brokers: Sequence[str]) -> bool:
        path = self.path / "reached"
        return path.exists() and path.read_bytes() == ",".join(brokers).encode()

    def membership(self) -> Membership:
        membership = Membership(self.name, self.keys, to_bytes(self.grant().signing_key), self.roster_path)
        if (membership.card.name, membership.card.role) != (self.name, self.role):
            raise ConfigError(
                f"{self.settings_path} has another name or role than the roster. Restore it from a backup."
            )
        return membership


def _settings(path: Path) -> dict[str, str]:
    settings = files.read_versioned(path, _FORMAT)
    name = settings.get("name")
    if not (isinstance(name, str) and is_name(name)) or settings.get("role") not in ("node", "researcher"):
        raise ConfigError(f"{path} is damaged: it lacks the member's name or role. Restore it from a backup.")
    if not isinstance(settings.get("proxy", ""), str):
        raise ConfigError(f'`proxy` in {path} must be text, such as "http://HOST:PORT".')
    return settings


def locate(path: PathLike | None) -> Path:
    """The folder of a home: `path`, or else $FEDMQ_HOME."""
    path = path or os.environ.get("FEDMQ_HOME")
    if not path:
        raise ConfigError("No home was given. Name one (--home), or set FEDMQ_HOME.")
    return Path(path).expanduser().absolute()
