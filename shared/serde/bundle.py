"""Trees of values and tensors, as one protobuf message or as a bundle file.

A bundle has no limit on size. It is written in one pass, and read by mapping it, so neither end copies a tensor:

    MAGIC | each tensor's raw bytes, aligned | the manifest, a protobuf Document | its length, 8 bytes | a checksum
"""

import mmap
import shutil
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fedmq.shared import files
from fedmq.shared.errors import ProtocolError
from fedmq.shared.serde import checksums, codec, numpy_tensors, wire_pb2
from fedmq.shared.serde.packing import Packer, Unpacker
from fedmq.shared.serde.tensors import Array, Blocks

_MAGIC = b"fedmq-bundle\r\n\x1a\n"
_ALIGNMENT = 64


def serialize(value: object) -> bytes:
    """Turn a value into protobuf bytes, which `fedmq.deserialize` turns back. Nothing is pickled.

    The value may be a torch tensor, a NumPy array, a plain Python value, a pointer, an object message, or nested
    dicts, lists and tuples of those. Raises `ProtocolError` for any other.

    Example:
        data = fedmq.serialize({"weights": np.ones(3), "round": 2})
        fedmq.deserialize(data)  # {'weights': array([1., 1., 1.]), 'round': 2}
    """
    return codec.encode_tree(value, partial(_store_tensor, _Inline()))


def deserialize(data: bytes) -> Any:
    """The value that `serialize` was given. Anything else raises `ProtocolError`."""
    return codec.decode_tree(data, partial(_load_tensor, _Inline(), allow_torch=True))


def write(file: BinaryIO, tree: object) -> None:
    summed = checksums.Writer(file)
    manifest = codec.encode_tree(tree, partial(_store_tensor, _Writer(summed)))
    summed.write(manifest + len(manifest).to_bytes(8, "little"))
    summed.finish()


def read(file: BinaryIO, allow_torch: bool = True) -> Any:
    """The tree in a bundle. Its tensors are private views of the file: writing to one changes only memory."""
    return _tree(_mapped(file), allow_torch)


def parse(content: bytes, allow_torch: bool = True) -> Any:
    """The tree in a bundle that is in memory. Its tensors are views of one copy of that."""
    return _tree(bytearray(checksums.verified(content)), allow_torch)


def outline(path: Path) -> Any:
    """The tree in a bundle, with None for each tensor."""
    with path.open("rb") as file:
        return codec.decode_tree(_parts(_mapped(file))[0], lambda described: None)


def _mapped(file: BinaryIO) -> mmap.mmap | bytearray:
    """All that comes before the checksum."""
    size = checksums.verified_size(file)
    return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY) if size else bytearray()


def _tree(content: mmap.mmap | bytearray, allow_torch: bool) -> Any:
    manifest, tensors = _parts(content)
    return codec.decode_tree(manifest, partial(_load_tensor, _Reader(tensors), allow_torch=allow_torch))


def _parts(content: mmap.mmap | bytearray) -> tuple[bytes, Array]:
    """The manifest, and all that comes before it."""
    if len(content) < len(_MAGIC) + 8 or content[: len(_MAGIC)] != _MAGIC:
        raise ProtocolError("This file is not a fedmq bundle.")
    length = int.from_bytes(content[-8:], "little")
    start = len(content) - 8 - length
    if start < len(_MAGIC) or length > codec.MAX_DOCUMENT:
        raise ProtocolError("This bundle is cut short or damaged.")
    return bytes(content[start:-8]), np.frombuffer(content, np.uint8, count=start)


def save(path: Path, tree: object, durable: bool = True) -> None:
    with files.replacing(path, durable) as file:
        write(file, tree)


def load(path: Path, allow_torch: bool = True) -> Any:
    with path.open("rb") as file:
        try:
            return read(file, allow_torch)
        except checksums.Damaged:
            raise checksums.Damaged(f"{path} is damaged: its checksum does not match.") from None


def add_checksums(folder: Path) -> None:
    """For a migration: give one to each bundle in `folder` that lacks it. It may be interrupted and begun again."""
    for path in filter(_lacks_checksum, sorted(folder.rglob("*"))):
        with path.open("rb") as old, files.replacing(path) as new:
            summed = checksums.Writer(new)
            shutil.copyfileobj(old, summed)
            summed.finish()


def _lacks_checksum(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC and not checksums.is_present(file)


def _store_tensor(packer: Packer, value: object, out: wire_pb2.Tensor) -> bool:
    """Describe `value` in `out` and give its bytes to `packer`. Returns False if `value` is not a tensor."""
    torch = sys.modules.get("torch")  # If nothing has imported torch, no value is a torch tensor.
    if torch and isinstance(value, torch.Tensor):
        from fedmq.shared.serde import torch_tensors

        torch_tensors.store(value, out, packer)
    elif isinstance(value, Blocks):
        numpy_tensors.store_blocks(value, out, packer)
    elif isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.ma.MaskedArray):
        numpy_tensors.store(value, out, packer)
    else:
        return False
    return True


def _load_tensor(unpacker: Unpacker, described: wire_pb2.Tensor, *, allow_torch: bool) -> object:
    """Rebuild a tensor. torch is imported only if it is a torch tensor."""
    if described.kind in (described.ARRAY, described.SCALAR):
        return numpy_tensors.load(described, unpacker)
    if described.kind not in (described.TORCH, described.PARAMETER) or not allow_torch:
        raise ProtocolError("A tensor is not of a kind that is expected here.")
    try:
        from fedmq.shared.serde import torch_tensors
    except ImportError:
        raise ProtocolError("These bytes hold a torch tensor. Install fedmq[torch].") from None
    return torch_tensors.load(described, unpacker)


class _Inline(Packer, Unpacker):
    """Keeps each tensor's bytes inside the protobuf message."""

    def put(self, blocks: Iterable[Array], out: wire_pb2.Dense) -> None:
        data = b"".join(block.data for block in blocks)
        if len(data) > codec.MAX_DOCUMENT:
            raise ProtocolError(f"A tensor of {len(data):,} bytes is over the limit of {codec.MAX_DOCUMENT:,}.")
        out.data = data

    def get(self, dense: wire_pb2.Dense, size: int) -> Array:
        return np.frombuffer(dense.data, np.uint8).copy()


class _Writer(Packer):
    def __init__(self, file: checksums.Writer) -> None:
        self._file = file
        self._position = file.write(_MAGIC)

    def put(self, blocks: Iterable[Array], out: wire_pb2.Dense) -> None:
        self._position += self._file.write(bytes(-self._position % _ALIGNMENT))
        out.offset = self._position
        for block in blocks:
            self._position += self._file.write(block.data)


class _Reader(Unpacker):
    def __init__(self, data: Array) -> None:
        self._data = data
        self._position = len(_MAGIC)

    def get(self, dense: wire_pb2.Dense, size: int) -> Array:
        # Tensors that overlapped would let a small file pose as a huge tree.
        if dense.offset < self._position or dense.offset % _ALIGNMENT:
            raise ProtocolError("A tensor in this bundle is misplaced.")
        self._position = dense.offset + size
        return self._data[dense.offset : self._position]
