"""Keeps a plan and its layers from carrying anything from one patient to the next in their attributes."""

import copy
import random
import secrets
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import MappingProxyType

import numpy as np

_IMMUTABLE = (type(None), bool, int, float, str, bytes, MappingProxyType)


@contextmanager
def isolated(
    owners: Sequence[object], shared: Iterable[object] = (), untouched: frozenset[str] = frozenset()
) -> Iterator[None]:
    """Give each owner copies of its attributes for the length of the block, and then its own again.

    The first owner is the plan. The `shared` objects and the attributes named in `untouched` are not copied. A copy of
    a random generator is seeded in secret, since its draws would otherwise follow a patient's position.
    """
    saved = [dict(vars(owner)) for owner in owners]
    copies = {id(one): one for one in (*owners, *shared)}
    originals = set(copies)
    try:
        for owner in owners:
            for name, value in _attributes(owner, plan_module=type(owners[0]).__module__).items():
                if name not in untouched and not isinstance(value, _IMMUTABLE):
                    with suppress(Exception):  # What cannot be copied, such as a lock, holds no rows.
                        vars(owner)[name] = copy.deepcopy(value, copies)
        for key in copies.keys() - originals:
            _seed_secretly(copies[key])
        yield
    finally:
        for owner, attributes in zip(owners, saved, strict=True):
            vars(owner).clear()
            vars(owner).update(attributes)


def _attributes(owner: object, plan_module: str) -> dict[str, object]:
    """An object's own attributes, and the values in the bodies of those of its classes that the plan defines."""
    classes = [kind for kind in reversed(type(owner).__mro__) if kind.__module__ == plan_module]
    members = {name: value for kind in classes for name, value in vars(kind).items()}
    values = {name: value for name, value in members.items() if name[:2] != "__" and not hasattr(value, "__get__")}
    return values | vars(owner)


def _seed_secretly(value: object) -> None:
    if isinstance(value, np.random.Generator):  # In NumPy 1, its bit generator is not among the copies.
        value = value.bit_generator
    if isinstance(value, np.random.BitGenerator):
        value.state = type(value)().state
    elif isinstance(value, np.random.RandomState | random.Random):
        value.seed()
    elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator):
        value.manual_seed(secrets.randbits(63))
