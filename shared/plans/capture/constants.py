"""A constant's current value, as an expression that makes it again."""

import collections
import logging
import math
import sys
import types
import typing
from collections.abc import Callable
from enum import Enum, Flag
from typing import Any

from fedmq.shared.errors import PlanError
from fedmq.shared.plans.capture import writing
from fedmq.shared.plans.capture.definitions import is_made_by_namedtuple

_MAX_LENGTH = 100_000  # characters; a person has to read it


def spell(value: object, label: str, refer: Callable[[object], str], can_refer: Callable[[object], bool]) -> str:
    """An expression that evaluates to `value`. `label` names the value in an error.

    `refer` gives the name, in the plan's text, of a module, class or function that the value contains. `can_refer`
    says whether it can.
    """

    def expression(item: Any) -> str:
        kind, package = type(item), type(item).__module__.partition(".")[0]
        if kind is float and not math.isfinite(item):
            return f"float({str(item)!r})"
        if item is None or item is ... or kind in (bool, int, float, complex, str, bytes, range, slice):
            return writing.literal(item)
        if kind is dict:
            return "{" + ", ".join(f"{expression(key)}: {expression(inner)}" for key, inner in item.items()) + "}"
        if kind in (list, tuple):
            inner = ", ".join(map(expression, item))
            if kind is list:
                return f"[{inner}]"
            return f"({inner},)" if len(item) == 1 else f"({inner})"
        if kind in (set, frozenset):
            return f"{kind.__name__}([{', '.join(sorted(map(expression, item)))}])"
        if isinstance(item, Flag):
            return f"{refer(kind)}({item.value!r})"
        if isinstance(item, Enum):
            return f"{refer(kind)}[{writing.literal(item.name)}]"
        if package == "torch" and kind.__name__ in ("dtype", "device"):
            spelled = str(item).removeprefix("torch.") if kind.__name__ == "dtype" else f"device({str(item)!r})"
            return f"{refer(sys.modules['torch'])}.{spelled}"
        if package == "numpy" and isinstance(item, sys.modules["numpy"].generic):
            return f"{refer(sys.modules['numpy'])}.{kind.__name__}({expression(item.item())})"
        if isinstance(item, logging.Logger):
            return f"{refer(logging)}.getLogger('plan')"
        if spelled_type := _type_expression(item, expression, refer):
            return spelled_type
        if can_refer(item):
            return refer(item)
        raise PlanError(
            f"{label} is or holds a {kind.__name__}, which cannot be written into the plan's text. Use plain numbers, "
            "text, lists and dicts (`.tolist()` gives those), build it inside a method, or send a file in `assets`."
        )

    try:
        text = expression(value)
    except RecursionError:
        raise PlanError(f"{label} contains itself, so it cannot be written into the plan's text.") from None
    if len(text) > _MAX_LENGTH:
        raise PlanError(f"{label} is too long for anyone to review ({len(text):,} characters). Send it in `assets`.")
    return text


def _type_expression(item: Any, expression: Callable[[object], str], refer: Callable[[object], str]) -> str | None:
    """The expression of a type that has no definition to copy, such as `list[int]`. None for anything else."""
    if isinstance(item, typing.TypeVar):
        return f"{refer(typing)}.TypeVar({item.__name__!r})"
    if is_made_by_namedtuple(item):
        defaults = expression(list(item._field_defaults.values()))
        return f"{refer(collections)}.namedtuple({item.__name__!r}, {item._fields!r}, defaults={defaults})"
    origin, arguments = typing.get_origin(item), typing.get_args(item)
    if not origin or not arguments:
        return None
    special = {typing.Literal: "Literal", typing.Union: "Union", types.UnionType: "Union"}
    inner = ", ".join(expression(None if argument is type(None) else argument) for argument in arguments)
    return f"{refer(typing)}.{special[origin]}[{inner}]" if origin in special else f"{expression(origin)}[{inner}]"
