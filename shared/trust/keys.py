"""A member's private keys, and signatures that are good for one purpose only."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedmq.shared import files
from fedmq.shared.errors import ConfigError, ProtocolError

_Key = TypeVar("_Key", Ed25519PrivateKey, X25519PrivateKey, ec.EllipticCurvePrivateKey)


@dataclass(frozen=True)
class Keys:
    signing: Ed25519PrivateKey
    sealing: X25519PrivateKey

    @classmethod
    def generate(cls) -> Self:
        return cls(Ed25519PrivateKey.generate(), X25519PrivateKey.generate())

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(
            load_key(folder / "signing.pem", Ed25519PrivateKey), load_key(folder / "sealing.pem", X25519PrivateKey)
        )

    def save(self, folder: Path) -> None:
        save_key(folder / "signing.pem", self.signing)
        save_key(folder / "sealing.pem", self.sealing)

    @property
    def public(self) -> tuple[bytes, bytes]:
        """The public signing key and the public sealing key, as raw bytes."""
        return self.signing.public_key().public_bytes_raw(), self.sealing.public_key().public_bytes_raw()


def save_key(path: Path, key: _Key) -> None:
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    files.write(path, key.private_bytes(pem, pkcs8, serialization.NoEncryption()))


def load_key(path: Path, kind: type[_Key]) -> _Key:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except OSError as error:
        raise ConfigError(f"Cannot read the key {path}: {error}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ConfigError(f"The key {path} is damaged. Restore it from a backup.") from None
    if not isinstance(key, kind):
        raise ConfigError(f"{path} holds the wrong kind of key. Restore it from a backup.")
    return key


def sign(key: Ed25519PrivateKey, purpose: str, body: bytes) -> bytes:
    return key.sign(_statement(purpose, body))


def verify(public: bytes, purpose: str, body: bytes, signature: bytes) -> None:
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, _statement(purpose, body))
    except (InvalidSignature, ValueError):
        raise ProtocolError(f"The signature on a {purpose} is wrong: it was forged or altered.") from None


def _statement(purpose: str, body: bytes) -> bytes:
    """What is signed. It names the purpose, so that a signature for one purpose is no good for another."""
    return f"fedmq {purpose}\0".encode() + hashlib.sha256(body).digest()


def fingerprint(*public: bytes) -> str:
    """128 bits of a hash of public keys, in groups that two people can read to each other."""
    return hashlib.sha256(b"".join(public)).digest()[:16].hex("-", 2)
