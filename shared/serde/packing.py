"""Where the raw bytes of a tensor's dense parts go, and where they come from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable

from fedmq.shared.errors import ProtocolError
from fedmq.shared.serde import wire_pb2
from fedmq.shared.serde.tensors import Array

MAX_AXES = 32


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
