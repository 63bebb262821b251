"""The files that cross between a member and the administrator, by e-mail if need be. None is secret.

Each is signed by its author, which proves that it was not altered. The two people confirm who the author is by
comparing fingerprints.
"""

import base64
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedmq.shared import files
from fedmq.shared.errors import ConfigError, ProtocolError
from fedmq.shared.text import decoded, is_name
from fedmq.shared.trust import keys

_FORMAT = 1
_MAX_SIZE = 4 << 20


def to_text(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def to_bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


@dataclass(frozen=True)
class _SignedFile:
    """A JSON file that holds its author's public key, and is signed with the private one."""

    KIND: ClassVar[str]

    signing_key: str  # the author's

    def signed(self, key: Ed25519PrivateKey) -> bytes:
        """The bytes of the file, signed with `key`."""
        signature = to_text(keys.sign(key, self.KIND, self._body()))
        fields = {"format": _FORMAT, "kind": self.KIND, **asdict(self), "signature": signature}
        return json.dumps(fields, indent=2).encode() + b"\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the file and check its signature. Raises `ConfigError` if it is not an intact one of this kind."""
        try:
            fields = _parse(path)
            files.check_version(fields.pop("format"), _FORMAT, str(path))
            if (kind := fields.pop("kind")) != cls.KIND:
                raise ConfigError(f"{path} is a {kind!r}, and a {cls.KIND!r} is needed here.")
            signature = to_bytes(fields.pop("signature"))
            content = cls(**fields)
            keys.verify(to_bytes(content.signing_key), cls.KIND, content._body(), signature)
        except ConfigError:
            raise
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, ProtocolError):
            raise ConfigError(f"{path} is not a fedmq {cls.KIND}, or it was changed. Ask for it again.") from None
        return content

    def _body(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True).encode()


def _parse(path: Path) -> Any:
    with path.open("rb") as file:
        raw = file.read(_MAX_SIZE)
    return json.loads(decoded(raw))


@dataclass(frozen=True)
class Application(_SignedFile):
    """A member's public keys, with which it asks to be admitted or to have its certificate renewed."""

    KIND = "request"

    name: str
    role: str
    sealing_key: str
    tls_key: str

    def __post_init__(self) -> None:
        if not is_name(self.name) or self.role not in ("node", "researcher") or len(to_bytes(self.sealing_key)) != 32:
            raise ValueError("malformed request")

    @property
    def fingerprint(self) -> str:
        return keys.fingerprint(to_bytes(self.signing_key), to_bytes(self.sealing_key))


@dataclass(frozen=True)
class Grant(_SignedFile):
    """Everything that a member needs to reach its federation."""

    KIND = "grant"

    name: str
    brokers: list[str]
    quorum_queues: bool
    authority_certificate: str
    certificate: str
    roster: str

    @property
    def fingerprint(self) -> str:
        return keys.fingerprint(to_bytes(self.signing_key))


@dataclass(frozen=True)
class Notice(_SignedFile):
    """A roster, for any member who was offline when the broker moved and so cannot be sent it."""

    KIND = "notice"

    roster: str


def is_notice(path: Path) -> bool:
    try:
        return bool(_parse(path)["kind"] == Notice.KIND)
    except (OSError, ValueError, KeyError, TypeError, RecursionError, ConfigError):
        return False
