"""NumPy arrays and torch tensors as a description plus raw bytes.

Whatever is dense in memory keeps its order of axes and is never copied on its way out. torch is imported only when
a torch tensor is met, and `torch_tensors` takes it apart into dense parts.
"""

import math
import sys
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

_NUMPY = [np.dtype(code).newbyteorder(order) for code in "?bBhHiIqQefdgFDG" for order in ("<", ">")]
_DTYPES = {dtype.str: dtype for dtype in _NUMPY}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Blocks:
    """An array that is computed as it is written, one flat block at a time, and so never exists whole."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    blocks: Iterable[Array]


def narrow(name: str) -> np.dtype[Any] | None:
    """bfloat16 or a float8, which NumPy lacks. Their library takes most of a second to load, so it waits until then."""
    if not name.startswith(("bfloat", "float8")):
        return None
    import ml_dtypes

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
    """Describes tensors. A subclass says where their bytes go."""

    @abstractmethod
    def put(self, blocks: Iterable[Array], out: wire_pb2.Dense) -> None:
        """Keep these bytes, and note their place in `out`."""

    def store(self, value: object, out: wire_pb2.Tensor) -> bool:
        """Describe `value` in `out` and keep its bytes, or return False if it is no tensor."""
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            from fedmq.shared.serde import torch_tensors

            torch_tensors.store(value, out, self)
        elif isinstance(value, Blocks):
            self.put(map(raw_bytes, value.blocks), out.parts.add(dtype=_name(value.dtype), shape=value.shape))
        elif isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.ma.MaskedArray):
            out.kind = out.ARRAY if isinstance(value, np.ndarray) else out.SCALAR
            array = np.asarray(value)
            order = [] if array.flags.c_contiguous else memory_order(array.strides, array.shape)
            dense = out.parts.add(dtype=_name(array.dtype), shape=array.shape, order=order)
            self.put([raw_bytes(array.transpose(order) if order else array)], dense)
        else:
            return False
        return True


class Unpacker(ABC):
    """Rebuilds tensors. A subclass says where their bytes lie."""

    def __init__(self, allow_torch: bool = True) -> None:
        self._allow_torch = allow_torch

    @abstractmethod
    def get(self, dense: wire_pb2.Dense, size: int) -> Array:
        """Up to `size` writable, aligned bytes from the place that `dense` names."""

    def load(self, tensor: wire_pb2.Tensor) -> object:
        if tensor.kind in (tensor.TORCH, tensor.PARAMETER) and self._allow_torch:
            try:
                from fedmq.shared.serde import torch_tensors
            except ImportError:
                raise ProtocolError("These bytes hold a torch tensor. Install fedmq[torch].") from None
            return torch_tensors.load(tensor, self)
        if tensor.kind not in (tensor.ARRAY, tensor.SCALAR):
            raise ProtocolError("A tensor is not of a kind that is expected here.")
        [dense] = tensor.parts
        if (dtype := _DTYPES.get(dense.dtype, narrow(dense.dtype))) is None:
            raise ProtocolError(f"An array has the unknown dtype {dense.dtype[:40]!r}.")
        data, stored_shape, axes = self.unpack(dense, dtype.itemsize, boolean=dtype.kind == "b")
        array = np.ndarray(stored_shape, dtype, data).transpose(axes)
        return array if tensor.kind == tensor.ARRAY else array.reshape(())[()]

    def unpack(self, dense: wire_pb2.Dense, itemsize: int, boolean: bool) -> tuple[Array, list[int], list[int]]:
        """The checked bytes of a dense part, their shape as stored, and the axes that restore the real one."""
        shape, order = dense.shape[:], dense.order[:]
        plain = list(range(len(shape)))
        if len(shape) > MAX_AXES or (order and sorted(order) != plain):
            raise ProtocolError(f"A tensor has more than {MAX_AXES} axes, or an impossible order of them.")
        size = math.prod(shape) * itemsize
        data = self.get(dense, size)
        if data.size != size:
            raise ProtocolError(f"A tensor of shape {tuple(shape)} needs {size:,} bytes, and has {data.size:,}.")
        if boolean and size and data.max() > 1:
            raise ProtocolError("A boolean tensor holds something other than 0 and 1.")
        return (data, [shape[axis] for axis in order], list(map(order.index, plain))) if order else (data, shape, plain)


def _name(dtype: np.dtype[Any]) -> str:
    if dtype in _NAMES:
        return _NAMES[dtype]
    if narrow(dtype.name) is None or not dtype.isnative:
        raise ProtocolError(f"An array of dtype {dtype} cannot be sent: only numbers and booleans can.")
    return dtype.name
