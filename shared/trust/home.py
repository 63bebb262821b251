"""A member's home: its keys, which never leave, and what the federation granted it.

    member.json       the format version, name and role
    keys/             signing.pem, sealing.pem, tls.pem
    request.json      for the administrator
    grant.json        from the administrator, with certificate.pem and roster.bin taken out of it

A node keeps its policy, database, datasets and runs here too.
"""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

from fedmq.shared import files
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import EVERYONE, Role, Signed
from fedmq.shared.text import checked_name
from fedmq.shared.trust import certificates, keys
from fedmq.shared.trust.enrolment import Application, Grant, to_bytes, to_text
from fedmq.shared.trust.keys import Keys
from fedmq.shared.trust.membership import Membership, verified_roster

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
        files.write_versioned(home.path / "member.json", _FORMAT, {"name": name, "role": role.name.lower()})
        return home

    @classmethod
    def open(cls, path: PathLike | None, role: Role | None = None) -> Self:
        """Open an existing home. With a `role`, refuse the home of a member who has another."""
        folder = locate(path)
        if not (folder / "member.json").is_file():
            raise ConfigError(f"{folder} is not a fedmq home. Make one with `fedmq init`.")
        member = files.read_versioned(folder / "member.json", _FORMAT)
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
    def tls_key_path(self) -> Path:
        return self.path / "keys" / "tls.pem"

    @property
    def certificate_path(self) -> Path:
        return self.path / "certificate.pem"

    @property
    def request_path(self) -> Path:
        return self.path / "request.json"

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
        return (self.path / "grant.json").is_file()

    def grant(self) -> Grant:
        if not self.joined:
            raise ConfigError(
                f"{self.name} has not joined a federation. Send {self.request_path} to its administrator, "
                "then run `fedmq join` on the grant that comes back."
            )
        return Grant.read(self.path / "grant.json")

    def join(self, grant_path: Path) -> None:
        """Take up the administrator's grant, if it is for this member's name, role and keys. It may be a renewal."""
        grant = Grant.read(grant_path)
        if self.joined and self.grant().signing_key != grant.signing_key:
            raise ConfigError(f"{self.path} belongs to another federation. Each federation needs a home of its own.")
        signed = codec.decode(Signed, to_bytes(grant.roster))
        cards = verified_roster(signed, to_bytes(grant.signing_key)).members
        own = [card for card in cards if (card.signing_key, card.sealing_key) == self.keys.public]
        if [(card.name, card.role) for card in own] != [(self.name, self.role)] or grant.name != self.name:
            raise ConfigError(f"This grant is for {grant.name!r} and other keys than those in {self.path}.")
        if not (self.path / "roster.bin").exists():
            files.write(self.path / "roster.bin", codec.encode(signed))
        files.write(self.certificate_path, grant.certificate)
        files.write(self.path / "grant.json", grant_path.read_bytes())
        self.membership().adopt(signed)

    def membership(self) -> Membership:
        return Membership(self.name, self.keys, to_bytes(self.grant().signing_key), self.path / "roster.bin")


def locate(path: PathLike | None) -> Path:
    """The folder of a home: `path`, or else $FEDMQ_HOME."""
    path = path or os.environ.get("FEDMQ_HOME")
    if not path:
        raise ConfigError("No home was given. Name one (--home), or set FEDMQ_HOME.")
    return Path(path).expanduser().absolute()
