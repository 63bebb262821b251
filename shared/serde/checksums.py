"""The checksum that ends every bundle, so that a damaged file is an error and never a wrong number.

It is a CRC-32 of all that comes before it, and then a mark. It guards against disks, and not against people.
"""

import os
from pathlib import Path
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32  # That of zlib gives the same, and takes several times as long.

from fedmq.shared.errors import ProtocolError

_MARK = b"crc\n"
_TRAILER = 4 + len(_MARK)
_BLOCK = 1 << 18  # bytes, which stay in the processor's cache


class Damaged(ProtocolError):
    """A file is not as it was written."""


class Writer:
    """Writes to `file`, and at the `finish` adds the checksum."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._checksum = file, 0

    def write(self, data: bytes | memoryview) -> int:
        self._checksum = crc32(data, self._checksum)
        return self._file.write(data)

    def finish(self) -> None:
        self._file.write(_trailer(self._checksum))
        self._file.flush()


def verified_size(file: BinaryIO) -> int:
    """The bytes before the checksum. They are read block by block, so that they take no memory."""
    size = max(0, os.fstat(file.fileno()).st_size - _TRAILER)
    checksum = 0
    for start in range(0, size, _BLOCK):
        checksum = crc32(os.pread(file.fileno(), min(_BLOCK, size - start), start), checksum)
    _require_match(checksum, os.pread(file.fileno(), _TRAILER, size))
    return size


def verified(content: bytes) -> memoryview:
    """What comes before the checksum."""
    before = memoryview(content)[:-_TRAILER]
    _require_match(crc32(before), content[-_TRAILER:])
    return before


def _trailer(checksum: int) -> bytes:
    return checksum.to_bytes(4, "little") + _MARK


def _require_match(checksum: int, trailer: bytes) -> None:
    if trailer != _trailer(checksum):
        raise Damaged("This file is damaged, or is not a fedmq bundle: its checksum does not match.")


def is_whole(path: Path) -> bool:
    """Not if it is missing, or the disk cannot read it."""
    try:
        with path.open("rb") as file:
            verified_size(file)
    except (Damaged, OSError):
        return False
    return True


def is_present(file: BinaryIO) -> bool:
    """A bundle without a checksum ends in the zero bytes of a length."""
    size = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), len(_MARK), max(0, size - len(_MARK))) == _MARK
