"""The objects inside a researcher's own plug-in, such as other plug-ins or a dataclass, as part of its stored state."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import declearn.optimizer

from fedmq.shared.errors import OptimizerError
from fedmq.shared.optim.plugin_values import OTHER, plain


class Encoder:
    """`opaque` gets what is not looked into, such as a function or the model. It stays as the plug-in was built."""

    def __init__(self, plugin: object) -> None:
        self._module, self._inside = type(plugin).__module__, {id(plugin)}
        self.opaque: list[object] = []

    def encoded(self, value: object) -> Any:
        return plain(value, self._other)

    def _other(self, value: object) -> object:
        kind = type(value)
        if id(value) in self._inside or not hasattr(value, "__dict__") or not _holds_state(kind, self._module):
            self.opaque.append(value)
            return {OTHER: None}
        self._inside.add(id(value))
        attributes = self.encoded(vars(value))
        self._inside.remove(id(value))
        return {OTHER: (kind.__module__, kind.__qualname__, attributes)}


def decoded(stored: Any, current: Any, revived: Callable[[Any, Any], Any], plugin: object) -> object:
    """The `current` object with the stored attributes, or a new one if the plug-in made it as it ran."""
    if stored is None:
        return current
    module, name, attributes = stored
    if type(current).__qualname__ != name:
        kind: Any = functools.reduce(
            lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
        )
        if not isinstance(kind, type) or not _holds_state(kind, type(plugin).__module__):
            raise OptimizerError(
                f"A plug-in's state has a {name}, which is not defined here. Define it at the top level."
            )
        current = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    vars(current).update(revived(attributes, vars(current)))
    return current


def _holds_state(kind: type, own_module: str) -> bool:
    """The model and the plan have lives of their own."""
    is_given = any(base.__name__ in ("Module", "Plan") for base in kind.__mro__)
    is_declearns = kind.__module__.startswith(f"{declearn.optimizer.__name__}.")
    is_own = kind.__module__ == own_module or dataclasses.is_dataclass(kind)
    return is_declearns or kind is SimpleNamespace or (is_own and not is_given)
