"""Files in chunks: sealing them on one side, and putting them together on the other.

A parcel has a fresh key, and a chunk's nonce is its index. The file is held open and never changes, so a chunk that
is sent again is the same ciphertext. Recipients of one multicast share the key and could forge chunks for each
other, so a shared parcel also lists the hash of each chunk in its signed letter.
"""

import hashlib
import os
import secrets
import weakref
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedmq.shared.errors import ProtocolError
from fedmq.shared.files import Draft
from fedmq.shared.serde.messages import Chunk, Parcel

CHUNK = 1 << 20
MAX_PARCEL = 400_000 * CHUNK  # so that the hashes of its chunks fit in a letter
_DIGEST = 32


def count_chunks(size: int) -> int:
    return max(1, -(-size // CHUNK))


def _nonce(index: int) -> bytes:
    return index.to_bytes(12, "little")


class Outgoing:
    """A file that is being sent, with `shared` if to several members. It serves chunks while this object lives."""

    def __init__(self, label: str, path: Path, shared: bool) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        size = os.fstat(self._descriptor).st_size
        if size > MAX_PARCEL:
            raise ProtocolError(f"A payload of {size:,} bytes is over the limit of {MAX_PARCEL:,}.")
        self.chunks = count_chunks(size)
        digests = b""
        if shared:
            digests = b"".join(hashlib.sha256(self.read(index)).digest() for index in range(self.chunks))
        self.parcel = Parcel(label, id=secrets.token_bytes(16), size=size, key=secrets.token_bytes(32), digests=digests)
        self._cipher = AESGCM(self.parcel.key)
        self.queued: dict[str, int] = {}  # for each recipient, when chunks for it were last queued
        self.ttl: float | None = None  # of the latest letter that it went with

    def assume_sent(self, *recipients: str) -> None:
        """Treat the file as sent to these recipients: from now on they get only the chunks that they ask for."""
        self.queued = dict.fromkeys(recipients, 0) | self.queued

    def read(self, index: int) -> bytes:
        return os.pread(self._descriptor, CHUNK, index * CHUNK)

    def seal(self, index: int) -> Chunk:
        return Chunk(self.parcel.id, index, self._cipher.encrypt(_nonce(index), self.read(index), self.parcel.id))


class Incoming:
    """A file that is being received. It appears at `path` once it is whole.

    It is not synced to the disk, since it can be sent again.
    """

    def __init__(self, parcel: Parcel, path: Path) -> None:
        chunks = count_chunks(parcel.size)
        if parcel.size > MAX_PARCEL or len(parcel.digests) not in (0, chunks * _DIGEST):
            raise ProtocolError("A parcel is too large, or lists the wrong number of chunks.")
        self.parcel, self.path = parcel, path
        self.missing = set(range(chunks))
        self._draft = Draft(path)
        try:
            if parcel.inline is None:  # Whoever measures the folder then counts what is still to come.
                self._draft.file.truncate(parcel.size)
        except OSError:
            self.discard()
            raise

    def accept(self, chunk: Chunk) -> None:
        if chunk.index in self.missing:
            try:
                plain = AESGCM(self.parcel.key).decrypt(_nonce(chunk.index), chunk.ciphertext, self.parcel.id)
            except InvalidTag:
                raise ProtocolError("A chunk was forged or altered.") from None
            self.write(chunk.index, plain)

    def write(self, index: int, plain: bytes) -> None:
        digest = self.parcel.digests[index * _DIGEST : (index + 1) * _DIGEST]
        wrong_size = len(plain) != min(CHUNK, self.parcel.size - index * CHUNK)
        if wrong_size or (digest and digest != hashlib.sha256(plain).digest()):
            raise ProtocolError("A chunk is not the one that its letter describes.")
        self._draft.file.seek(index * CHUNK)
        self._draft.file.write(plain)
        if self.missing == {index}:
            self._draft.commit(durable=False)
        self.missing.discard(index)

    def discard(self) -> None:
        self._draft.discard()
