"""What NumPy arrays and torch tensors have in common on the wire: a description, plus raw bytes in dense parts.

Whatever is dense in memory keeps its order of axes and is never copied on its way out. `numpy_tensors` and
`torch_tensors` take their library's tensors apart, and `bundle` chooses between them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Blocks:
    """An array that is computed as it is written, one flat block at a time, and so never exists whole."""

    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    blocks: Iterable[Array]


def whole(array: Array | Blocks) -> Array:
    if not isinstance(array, Blocks):
        return array
    return np.concatenate([np.empty(0, array.dtype), *(block.view(array.dtype) for block in array.blocks)]).reshape(
        array.shape
    )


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
