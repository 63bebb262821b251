"""Noticing that a function or a module has changed something in Python, such as a counter or a random generator."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch

from fedmq.shared.objects import trees

Snapshot = dict[str, list[object]]  # the leaves of each variable, by a name that the user knows it by
_PLAIN = int | float | str | bytes


def snapshot(code: Callable[..., object]) -> Snapshot:
    """Python's and NumPy's generators, a module's attributes, and the variables that a function or `forward` names."""
    numpy_state = np.random.get_state(legacy=False)["state"]
    found: Snapshot = {
        "the state of `random`": [hash(random.getstate())],
        "the state of `numpy.random`": [np.asarray(part).tobytes() for part in numpy_state.values()],
    }
    for name, value in _variables(code):
        found.setdefault(f"`{name}`", []).extend(trees.leaves(value))
    return found


def changed(before: Snapshot, after: Snapshot) -> str | None:
    """The name of something that differs."""
    for name, leaves in after.items():
        earlier = before.get(name, [])
        if len(earlier) != len(leaves) or not all(map(_is_same, earlier, leaves)):
            return name
    return None


def _is_same(earlier: object, later: object) -> bool:
    return earlier is later or (isinstance(earlier, _PLAIN) and isinstance(later, _PLAIN) and earlier == later)


def _variables(code: object) -> Iterator[tuple[str, object]]:
    if not isinstance(code, torch.nn.Module):
        yield from _named_by(code)
        return
    for module in code.modules():
        yield from _named_by(module.forward)
        for name, value in vars(module).items():
            yield name, value
            yield from _named_by(value)


def _named_by(function: object) -> Iterator[tuple[str, object]]:
    function = function.__func__ if inspect.ismethod(function) else function
    if not inspect.isfunction(function):
        return
    code = function.__code__
    yield from ((name, function.__globals__[name]) for name in code.co_names if name in function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has yet to be assigned.
            yield name, cell.cell_contents
