"""What NumPy arrays and torch tensors have in common on the wire: a description, plus raw bytes in dense parts.

Whatever is dense in memory keeps its order of axes and is never copied on its way out. `numpy_tensors` and
`torch_tensors` take their library's tensors apart, and `bundle` chooses between them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmq.shared.errors import ProtocolError
from fedmq.shared.serde import wire_pb2

Array = NDArray[Any]
MAX_AXES = 32


@dataclass(frozen=True)
class Blocks:
    """An array that is computed as it is written, one flat block at a time, and so never exists whole."""

    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    blocks: Iterable[Array]


def narrow(name: str) -> np.dtype[np.generic] | None:
    """The dtype of this name if it is bfloat16 or a float8, which NumPy lacks. Otherwise None."""
    if not name.startswith(("bfloat", "float8")):
        return None
    import ml_dtypes  # It takes most of a second to load.

    return np.dtype(getattr(ml_dtypes, name)) if hasattr(ml_dtypes, name) else None


def memory_order(strides: Sequence[int], shape: Sequence[int]) -> list[int]:
    """The axes from outermost to innermost in memory; empty when that is their own order."""
    steps = [abs(stride) for stride, length in zip(strides, shape, strict=True) if length > 1]
    if steps == sorted(steps, reverse=True):
        return []
    return sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))


def raw_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Packer(ABC):
    """Where the bytes of tensors are written."""

    @abstractmethod
    def put(self, blocks: Iterable[Array], out: wire_pb2.Dense) -> None:
        """Keep these bytes, and note their place in `out`."""


class Unpacker(ABC):
    """Where the bytes of tensors are read from."""

    @abstractmethod
    def get(self, dense: wire_pb2.Dense, size: int) -> Array:
        """Up to `size` writable, aligned bytes from the place that `dense` names."""

    def unpack(self, dense: wire_pb2.Dense, itemsize: int, boolean: bool) -> tuple[Array, list[int], list[int]]:
        """The checked bytes of a dense part, their shape as stored, and the axes that restore the real shape."""
        shape, order = dense.shape[:], dense.order[:]
        axes = list(range(len(shape)))
        if len(shape) > MAX_AXES or (order and sorted(order) != axes):
            raise ProtocolError(f"A tensor has more than {MAX_AXES} axes, or an impossible order of them.")
        size = math.prod(shape) * itemsize
        data = self.get(dense, size)
        if data.size != size:
            raise ProtocolError(f"A tensor of shape {tuple(shape)} needs {size:,} bytes, and has {data.size:,}.")
        if boolean and size and data.max() > 1:
            raise ProtocolError("A boolean tensor holds something other than 0 and 1.")
        if not order:
            return data, shape, axes
        return data, [shape[axis] for axis in order], [order.index(axis) for axis in axes]
