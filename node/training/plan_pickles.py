"""Pickling a plan's variables without the objects that every worker has anyway, such as the model and the dataset.

The pickles are written and read by the workers of one plan alone, and never leave the node.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import cloudpickle
import numpy as np

from fedmq.node.training.held_arrays import HeldArrays, is_array
from fedmq.shared.optim.model import is_a


class Pickles:
    """Each of the `fixtures` is pickled as its number. A tensor that shares a fixture's memory gets a negative one."""

    def __init__(self, fixtures: Sequence[object]) -> None:
        self._fixtures: list[Any] = [one for one in fixtures if one is not None]
        self._numbers = {id(one): number for number, one in enumerate(self._fixtures)}
        self.arrays = HeldArrays()

    def is_fixture(self, value: object) -> bool:
        return id(value) in self._numbers

    def dumps(self, value: object, visit: Callable[[object], None] = lambda inner: None, hold: bool = False) -> bytes:
        """`visit` is shown each object in `value`, before it is pickled. With `hold`, its arrays become fixtures."""
        aliases = cache(self._aliases)

        def number(inner: object) -> int | None:
            if is_a(inner, "torch.utils.hooks", "RemovableHandle"):
                raise pickle.PicklingError("A layer's hooks last for one job.")
            visit(inner)
            if is_array(inner) and not self.is_fixture(inner):
                if (memory := _memory(inner)) and memory in aliases():
                    return aliases()[memory]
                if hold:
                    self._hold(inner)
            return self._numbers.get(id(inner))

        pickler = cloudpickle.Pickler(file := io.BytesIO())
        pickler.persistent_id = number
        pickler.dump(value)
        return file.getvalue()

    def loads(self, content: Any) -> Any:
        fixtures = self._fixtures

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> object:
                return fixtures[number] if number >= 0 else fixtures[-1 - number].detach()

        return Unpickler(io.BytesIO(content)).load()

    def _hold(self, array: object) -> None:
        self._numbers[id(array)] = len(self._fixtures)
        self._fixtures.append(array)
        self.arrays.add(array)

    def _aliases(self) -> dict[object, int]:
        """As of now: a tensor's memory can be replaced, and its old address given to another tensor."""
        return {_memory(one): -1 - number for number, one in enumerate(self._fixtures) if is_array(one)}


def _memory(array: Any) -> object:
    """The same for a weight and for its entry in a state dict. Only a tensor that has values has one."""
    if isinstance(array, np.ndarray) or not array.data_ptr():
        return None
    return array.data_ptr(), array.shape, array.stride(), array.dtype
