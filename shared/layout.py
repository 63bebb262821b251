"""How a model's tensors lie in the arrays that travel. The layout is sent once for a run.

Describing a tensor costs more than sending a small one. So small tensors of one dtype share a flat buffer, which is
described, checked and averaged in one call. A large tensor stays an array of its own, and is never copied.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from fedmq.shared.errors import ProtocolError, require
from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import OneAtATime, Weights

_SMALL = 1 << 14  # elements
_FULL = 1 << 20  # elements, after which another buffer begins


@dataclass(frozen=True)
class Layout:
    """`buffers` has the name and the shape of each tensor in each buffer. `order` is that of all the tensors."""

    buffers: Mapping[str, Sequence[tuple[str, tuple[int, ...]]]] = field(default_factory=dict)
    order: Sequence[str] = ()

    def __post_init__(self) -> None:
        names = [name for inside in self.buffers.values() for name, _ in inside]
        require(len(set(names)) == len(names), "A layout has a tensor twice.")

    @classmethod
    def of(cls, tensors: Weights, trainable: Collection[str]) -> Self:
        """Parameters and statistics are kept apart, since a stale update moves only the first."""
        buffers, sizes = dict[str, list[tuple[str, tuple[int, ...]]]](), dict[str, int]()
        for name, tensor in tensors.items():
            if tensor.size <= _SMALL:
                kind = f"{tensor.dtype.name} {'parameters' if name in trainable else 'buffers'}"
                buffers.setdefault(f"the small {kind} ({sizes.get(kind, 0) // _FULL + 1})", []).append(
                    (name, tensor.shape)
                )
                sizes[kind] = sizes.get(kind, 0) + tensor.size
        return cls({name: inside for name, inside in buffers.items() if len(inside) > 1}, tuple(tensors))

    @cached_property
    def _places(self) -> dict[str, tuple[str, slice, tuple[int, ...]]]:
        places = {}
        for buffer, inside in self.buffers.items():
            start = 0
            for name, shape in inside:
                places[name] = buffer, slice(start, start + math.prod(shape)), shape
                start += math.prod(shape)
        return places

    def stored(self) -> dict[str, object]:
        return {"buffers": self.buffers, "order": self.order}

    def arrays_of(self, tensors: Iterable[str]) -> list[str]:
        """The names of the arrays that hold these tensors."""
        return list(dict.fromkeys(self._places[name][0] if name in self._places else name for name in tensors))

    def sizes_in(self, buffer: str) -> list[int]:
        return [math.prod(shape) for _, shape in self.buffers[buffer]]

    def tensor_at(self, array: str, position: int) -> str:
        """For an error's message."""
        inside = (name for name, _ in self.buffers.get(array, ()) if position < self._places[name][1].stop)
        return next(inside, array)

    def packed(self, tensors: Mapping[str, Array]) -> Mapping[str, Array]:
        """Each array is made as it is asked for."""

        def array(name: str) -> Array:
            if name not in self.buffers:
                return tensors[name]
            return np.concatenate([tensors[tensor].reshape(-1) for tensor, _ in self.buffers[name]])

        return OneAtATime(self.arrays_of(tensors), array)

    def view(self, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        """The tensors that these arrays hold, in the model's order. Each is a view that is made as it is asked for."""

        def tensor(name: str) -> Array:
            if name not in self._places:
                return arrays[name]
            buffer, span, shape = self._places[name]
            if (values := arrays[buffer][span]).shape != (math.prod(shape),):
                raise ProtocolError("A buffer of weights does not fit the model's layout.")
            return values.reshape(shape)

        held = (
            name for name in self.order or arrays if (self._places[name][0] if name in self._places else name) in arrays
        )
        return OneAtATime(held, tensor)

    def unpacked(self, arrays: Mapping[str, Array]) -> Weights:
        return dict(self.view(arrays))
