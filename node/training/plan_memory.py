"""What a plan keeps in its variables. It lasts from round to round with the node's state, and in no other way.

A worker may serve many jobs or one, and a round may be trained twice. So each job begins by putting the variables back
as `model` and `data` left them, and then as the last accepted round did.
"""

import io
import pickle
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fedmq.node.training import randomness
from fedmq.node.training.plan_pickles import Pickles
from fedmq.node.training.trainer import Trainer
from fedmq.shared import generators
from fedmq.shared.errors import PlanError
from fedmq.shared.optim.model import is_a
from fedmq.shared.plans.loading import TRAILER
from fedmq.shared.plans.plan import Plan

_Key = tuple[str, str]  # the name of a variable's owner, and its own
_SELF, _GLOBAL, _DATASET = "self", "", "the dataset"
_NOT_VARIABLES = {(_SELF, "round"), (_SELF, "assets"), *((_GLOBAL, name) for name in TRAILER)}
_IMMUTABLE = (type(None), bool, int, float, str, bytes, type, ModuleType, BuiltinFunctionType)
_ASSIGNED, _CHANGED, _DELETED = "assigned", "changed in place", "deleted"


@dataclass
class _Variable:
    """As it was at first. It has no `content` if it cannot change, or cannot be pickled."""

    value: object
    content: bytes | None


class Memory:
    """The plan's variables as they are now: on `self`, in its classes, global, and what is assigned to its `dataset`.

    The model, the `source` and the `dataset` are the same in every worker, so a variable is stored without them. `seed`
    is for the generators that a library's classes share. Without one, as in a private run, no generator is touched.
    """

    def __init__(
        self, plan: Plan, trainer: Trainer, seed: int | None, source: object = None, dataset: object = None
    ) -> None:
        module = sys.modules[type(plan).__module__]
        classes = {
            name: kind
            for name, kind in vars(module).items()
            if isinstance(kind, type) and kind.__module__ == module.__name__
        }
        self._owners: dict[str, object] = {**classes, _SELF: plan, _GLOBAL: module}
        if hasattr(dataset, "__dict__"):
            self._owners[_DATASET] = dataset
        self._reset_model, parts = trainer.checkpoint()
        current, self._generators = dict(self._variables()), []
        if seed is not None:
            held, shared = randomness.reachable([*current.values(), *parts, dataset])
            randomness.reseed(shared, seed)
            self._generators = [*held, *shared]
        self._states = list(map(generators.state_of, self._generators))
        self._pickles = Pickles([plan, *parts, source, dataset, *self._generators])
        self._optimizers: dict[str, object] = {}
        self._first = {key: _Variable(value, None) for key, value in current.items()}
        for (owner, _), first in self._first.items():
            if owner != _DATASET:  # Its attributes hold the data, which is too much to compare.
                first.content = self._content(first.value, hold=True)

    def reset(self) -> None:
        """Undo all that has happened since."""
        self._reset_model()
        self._pickles.arrays.reset()
        self._optimizers = {}
        for generator, state in zip(self._generators, self._states, strict=True):
            generators.restore(generator, state)
        for key, how in list(self._differences()):
            if not (first := self._first.get(key)):
                delattr(self._owners[key[0]], key[1])
            elif first.content and (how == _CHANGED or self._content(first.value) != first.content):
                first.value = self._change(key, self._pickles.loads(first.content))
                first.content = self._content(first.value)
            else:
                setattr(self._owners[key[0]], key[1], first.value)

    def recall(self, kept: Mapping[str, Any]) -> None:
        """Redo what `kept` has stored."""
        if len(states := kept.get("generators", ())) == len(self._generators):  # An updated dataset may have others.
            for generator, state in zip(self._generators, states, strict=True):
                generators.restore(generator, state)
        if "variables" not in kept:
            return
        variables, arrays, self._optimizers = self._pickles.loads(kept["variables"])
        self._pickles.arrays.recall(arrays)
        for key, (how, value) in variables.items():
            if how == _DELETED:
                with suppress(AttributeError):
                    delattr(self._owners[key[0]], key[1])
            elif how == _CHANGED and key in self._first:
                self._change(key, value)
            else:
                setattr(self._owners[key[0]], key[1], value)

    def connect(self, optimizers: Mapping[str, object]) -> None:
        """What holds the last round's optimizer, as a scheduler on `self` does, now holds this round's."""
        for name, last in self._optimizers.items():
            if type(last) is type(optimizers.get(name)):
                last.__dict__ = vars(optimizers[name])
        self._optimizers = dict(optimizers)

    def kept(self) -> dict[str, object]:
        """All that has happened since, as a tree."""
        current = dict(self._variables())
        variables = {key: (how, current.get(key)) for key, how in self._differences()}
        kept: dict[str, object] = {"generators": list(map(generators.state_of, self._generators))}
        for key, first in self._first.items():
            if isinstance(first.value, Iterator) and not (first.content or isinstance(first.value, io.IOBase)):
                raise _unkeepable(key)
        if not (arrays := self._pickles.arrays.changed()) and not variables:
            return kept
        names = {id(vars(optimizer)): name for name, optimizer in self._optimizers.items()}
        held: dict[str, object] = {}  # the round's optimizers among the variables, which are pickled before it

        def note_optimizer(inner: object) -> None:
            if is_a(inner, "torch.optim", "Optimizer") and id(vars(inner)) in names:
                held.setdefault(names[id(vars(inner))], inner)

        try:
            content = self._pickles.dumps((variables, arrays, held), note_optimizer)
            return kept | {"variables": np.frombuffer(content, np.uint8)}
        except (pickle.PickleError, TypeError, ValueError, RuntimeError, AttributeError):
            raise _unkeepable(next(key for key, pair in variables.items() if self._content(pair) is None)) from None

    def _variables(self) -> Iterator[tuple[_Key, object]]:
        for owner_name, owner in self._owners.items():
            for name, value in vars(owner).items():
                is_member = isinstance(owner, type) and (hasattr(value, "__get__") or name == "_abc_impl")
                is_internal = name.startswith("_" if self._is_of_a_library(owner) else "__")
                if not (is_internal or is_member or (owner_name, name) in _NOT_VARIABLES):
                    yield (owner_name, name), value

    def _is_of_a_library(self, owner: object) -> bool:
        """A library's dataset may have threads at work on its private attributes."""
        return owner is self._owners.get(_DATASET) and type(owner).__name__ not in self._owners

    def _differences(self) -> Iterator[tuple[_Key, str]]:
        current = dict(self._variables())
        yield from ((key, _DELETED) for key in self._first if key[1] not in vars(self._owners[key[0]]))
        for key, value in current.items():
            was_unset = key not in self._first or self._first[key].value is None
            if key[0] == _DATASET and was_unset and self._content((value,)) is None:
                continue  # Such as a file that it has opened on first use, and will open again after a restart.
            if key not in self._first or self._first[key].value is not value:
                yield key, _ASSIGNED
            elif self._first[key].content and self._content(value) != self._first[key].content:
                yield key, _CHANGED

    def _change(self, key: _Key, content: Any) -> object:
        """Give a variable's first object this content, since a dataset or the model may hold that object too."""
        value: Any = self._first[key].value
        if isinstance(value, list | deque):
            value.clear()
            value.extend(content)
        elif isinstance(value, dict | set):
            value.clear()
            value.update(content)
        elif hasattr(value, "__dict__") and not isinstance(value, FunctionType):
            vars(value).clear()
            vars(value).update(vars(content))
        else:
            value = content
        setattr(self._owners[key[0]], key[1], value)
        return value

    def _content(self, value: object, hold: bool = False) -> bytes | None:
        is_plain_function = isinstance(value, FunctionType) and not value.__closure__
        if isinstance(value, _IMMUTABLE) or is_plain_function or self._pickles.is_fixture(value):
            return None
        try:
            return self._pickles.dumps(value, hold=hold)
        except Exception:
            return None


def _unkeepable(key: _Key) -> PlanError:
    name = ".".join(filter(None, key))
    return PlanError(f"{name} must last until the next round, and cannot be pickled. Make it a local variable.")
