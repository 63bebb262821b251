"""A column of a DataFrame that has no values, by which to learn whether a plan reads it."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import numpy as np
from pandas.api.extensions import ExtensionArray, ExtensionDtype

from fedmq.shared.serde.tensors import Array


class _Unread(ExtensionDtype):  # type: ignore[misc]
    name, type = "unread", object

    @classmethod
    def construct_array_type(cls) -> Any:
        return Tripwire


class Tripwire(ExtensionArray):  # type: ignore[misc]
    """It can be copied, filtered, sorted by another column and dropped. Any use of a value calls `trip`, or fails."""

    dtype, nbytes = _Unread(), 0

    def __init__(self, rows: int, trip: Callable[[], NoReturn]) -> None:
        self._rows, self._trip = rows, trip

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, rows: Any) -> Self:
        if isinstance(rows, int | np.integer):
            self._trip()
        return self.take(np.arange(self._rows)[rows])

    def __eq__(self, other: object) -> NoReturn:
        self._trip()

    def isna(self) -> Array:
        return np.zeros(self._rows, bool)

    def take(self, indices: Sequence[int] | Array, **_: object) -> Self:
        return type(self)(len(indices), self._trip)

    def copy(self) -> Self:
        return self[:]
