"""A model's weights as named NumPy arrays, whatever its framework, and what makes a set of them sound."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed, visible

Weights = dict[str, Array]
BLOCK = 1 << 17  # elements at a time: few enough for the processor's cache


@dataclass(frozen=True)
class Parts:
    """A new model. `shared` is averaged every round. `fixed` travels once: frozen layers, and local ones as they start.

    `trainable` names the shared entries that a gradient moves, as opposed to statistics and counters.
    """

    shared: Weights
    fixed: Weights
    trainable: tuple[str, ...]


def is_exact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu"


def wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of a parameter's gradients and optimizer state: at least single precision."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def spans(size: int, block: int = BLOCK) -> Iterator[slice]:
    return (slice(start, start + block) for start in range(0, size, block))


def mismatch(given: object, expected: Mapping[str, Any], dtypes: bool = True) -> str | None:
    """How `given` differs from `expected` in names, shapes or dtypes."""
    if not isinstance(given, dict) or not all(isinstance(array, np.ndarray) for array in given.values()):
        return "they are not named arrays"
    if absent := sorted(expected.keys() - given.keys()):
        return f"they lack {listed(absent, 5)}"
    if extra := [name for name in given if name not in expected]:
        return f"they have {listed(extra, 5)} besides"
    for name, array in expected.items():
        if given[name].shape != array.shape:
            return f"{visible(name)} has the shape {given[name].shape} instead of {array.shape}"
        if dtypes and given[name].dtype != array.dtype:
            return f"{visible(name)} is {given[name].dtype} instead of {array.dtype}"
    return None


def poisoned(given: Weights, before: Weights | None = None) -> str | None:
    """The first entry with a NaN or an infinity. One that it had `before`, as an attention mask does, is sound."""
    for name, array in given.items():
        values = array.reshape(-1)
        for span in () if is_exact(array.dtype) else spans(values.size):
            finite = np.isfinite(values[span])
            if not finite.all() and (before is None or not (finite | _same(values[span], before[name], span)).all()):
                return name
    return None


def _same(block: Array, before: Array, span: slice) -> Array:
    old = before.reshape(-1)[span]
    return (block == old) | (np.isnan(block) & np.isnan(old))


def flat(array: Array) -> Array:
    """A complex number is two real ones."""
    flattened = array.reshape(-1)
    return flattened.view(flattened.real.dtype) if flattened.dtype.kind == "c" else flattened


class OneAtATime(Mapping[str, Array]):
    """Arrays that are computed as they are asked for. Only the latest takes memory."""

    def __init__(self, names: Iterable[str], compute: Callable[[str], Array]) -> None:
        self._names, self._compute = dict.fromkeys(names), compute
        self._latest: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._latest:
            self._latest.clear()
            self._latest[name] = self._compute(name)
        return self._latest[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
