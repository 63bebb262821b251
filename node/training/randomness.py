"""Bringing every random generator under a run's seed, and not only the global ones.

Libraries such as MONAI give each transform a generator of its own, which the operating system seeds. In a worker, the
run's seed takes the place of the operating system's. Those that a plan holds on to are found, so that their states can
be kept with the node's.
"""

import gc
import logging
import random
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fedmq.shared import generators, seeds
from fedmq.shared.optim.registry import PLAN_MODULES

_ATOMS = frozenset({str, int, float, bool, bytes, type(None), np.ndarray})
_DEAD_ENDS = (ModuleType, BuiltinFunctionType, CodeType, FrameType, logging.Logger, np.generic)


class _Entropy:
    """It goes by where a generator is made, so that one which a library makes as it loads moves no other."""

    def __init__(self) -> None:
        self.seed, self.made = 0, Counter[str]()

    def draw(self, frame: FrameType | None) -> int:
        while frame and frame.f_globals is vars(random):
            frame = frame.f_back
        place = f"{frame.f_globals.get('__name__')}:{frame.f_lineno}" if frame else ""
        self.made[place] += 1
        return seeds.derive(self.seed, place, self.made[place])


_entropy = _Entropy()


def replace_entropy() -> None:
    """For the rest of this process, a generator that is made without a seed gets one from the last `seed`."""
    seed_python = random.Random.seed

    def seeded(generator: random.Random, a: Any = None, version: int = 2) -> None:
        seed_python(generator, _entropy.draw(sys._getframe(1)) if a is None else a, version)  # noqa: SLF001

    random.Random.seed = seeded  # type: ignore[method-assign, assignment]
    vars(np.random.bit_generator)["randbits"] = lambda bits: _entropy.draw(sys._getframe(1))  # noqa: SLF001


def seed(value: int) -> None:
    _entropy.seed, _entropy.made = value, Counter()


@contextmanager
def seeded(value: int) -> Iterator[None]:
    """Like `seed`, for the length of the block."""
    before = _entropy.seed, _entropy.made
    seed(value)
    try:
        yield
    finally:
        _entropy.seed, _entropy.made = before


def reseed(found: Sequence[object], value: int) -> None:
    for number, generator in enumerate(found):
        generators.reseed(generator, seeds.derive(value, number))


def reachable(roots: Iterable[object]) -> tuple[list[object], list[object]]:
    """The generators that the objects in `roots` hold, and those that their libraries' classes share among instances.

    Both are in an order that follows from how the objects were built.
    """
    held, shared, seen = [], dict[int, object](), dict[int, object]()
    stack = list(roots)[::-1]
    while stack:
        if id(value := stack.pop()) in seen or isinstance(value, _DEAD_ENDS):
            continue
        seen[id(value)] = value
        if generators.kind_of(value):
            held.append(value)
        elif isinstance(value, type):
            classes = (kind for kind in value.__mro__ if not kind.__module__.startswith(PLAN_MODULES))
            shared |= {id(one): one for kind in classes for one in vars(kind).values() if generators.kind_of(one)}
        elif isinstance(value, FunctionType):
            stack += [value.__defaults__, value.__closure__]
        else:
            stack += [inner for inner in reversed(gc.get_referents(value)) if type(inner) not in _ATOMS]
    return held, list(shared.values())
