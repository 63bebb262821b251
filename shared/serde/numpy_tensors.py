"""NumPy arrays and scalars, each stored as one dense part. The counterpart of `torch_tensors`."""

import numpy as np

from fedmq.shared.errors import ProtocolError
from fedmq.shared.serde import wire_pb2
from fedmq.shared.serde.packing import Packer, Unpacker
from fedmq.shared.serde.tensors import Array, Blocks, memory_order, narrow, raw_bytes

_NUMPY = [np.dtype(code).newbyteorder(order) for code in "?bBhHiIqQefdgFDG" for order in ("<", ">")]
_DTYPES = {dtype.str: dtype for dtype in _NUMPY}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def store(value: Array | np.generic, out: wire_pb2.Tensor, packer: Packer) -> None:
    out.kind = out.ARRAY if isinstance(value, np.ndarray) else out.SCALAR
    array = np.asarray(value)
    order = [] if array.flags.c_contiguous else memory_order(array.strides, array.shape)
    dense = out.parts.add(dtype=_name(array.dtype), shape=array.shape, order=order)
    packer.put([raw_bytes(array.transpose(order) if order else array)], dense)


def store_blocks(value: Blocks, out: wire_pb2.Tensor, packer: Packer) -> None:
    dense = out.parts.add(dtype=_name(value.dtype), shape=value.shape)
    packer.put(map(raw_bytes, value.blocks), dense)


def load(described: wire_pb2.Tensor, unpacker: Unpacker) -> Array | np.generic:
    [dense] = described.parts
    dtype = _DTYPES.get(dense.dtype, narrow(dense.dtype))
    if dtype is None:
        raise ProtocolError(f"An array has the unknown dtype {dense.dtype[:40]!r}.")
    data, stored_shape, axes = unpacker.unpack(dense, dtype.itemsize, boolean=dtype.kind == "b")
    array = np.ndarray(stored_shape, dtype, data).transpose(axes)
    return array if described.kind == described.ARRAY else array.reshape(())[()]


def _name(dtype: np.dtype[np.generic]) -> str:
    if dtype in _NAMES:
        return _NAMES[dtype]
    if narrow(dtype.name) is None or not dtype.isnative:
        raise ProtocolError(f"An array of dtype {dtype} cannot be sent: only numbers and booleans can.")
    return dtype.name
