"""Arrays and tensors that can be given their first values back. Each keeps its memory, which others may share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedmq.shared.optim.model import is_a


def is_array(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufcmM"
    return is_a(value, "torch", "Tensor") and str(value.layout) == "torch.strided" and not value.is_meta


class HeldArrays:
    """Each has a copy of its first values. Comparing with that is many times faster than pickling."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Any, Any]] = []

    def add(self, array: Any) -> None:
        if not isinstance(array, np.ndarray) or array.flags.writeable:
            self._pairs.append((array, array.copy() if isinstance(array, np.ndarray) else array.detach().clone()))

    def changed(self) -> dict[int, object]:
        """Copies of those that differ from their first values, by their numbers."""
        differing = ((number, now) for number, (now, first) in enumerate(self._pairs) if not _same(now, first))
        return {
            number: now.copy() if isinstance(now, np.ndarray) else now.detach().clone() for number, now in differing
        }

    def reset(self) -> None:
        for now, first in self._pairs:
            if not _same(now, first):
                _assign(now, first)

    def recall(self, changed: Mapping[int, object]) -> None:
        for number, values in changed.items():
            _assign(self._pairs[number][0], values)


def _fits(array: Any, values: Any) -> bool:
    return is_array(array) and (array.shape, array.dtype) == (values.shape, values.dtype)


def _same(now: Any, first: Any) -> bool:
    if not _fits(now, first):
        return False
    if not isinstance(now, np.ndarray) and now.equal(first):
        return True
    return bool((now == first).all() or ((now == first) | ((now != now) & (first != first))).all())


def _assign(array: Any, values: Any) -> None:
    if isinstance(array, np.ndarray):
        array[...] = values
    elif _fits(array, values) and 0 not in array.stride():  # torch copies nothing into an expanded tensor.
        array.data.copy_(values)
    else:
        array.data = values.clone()
