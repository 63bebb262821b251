"""A plan's fields: which there are, what fits them, and which may change without a new approval."""

import types
import typing
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, get_args, get_origin

from fedmq.shared.errors import PlanError

RESERVED = ("round", "assets", "local_parameters", "predicts")
_CHECKED = (bool, int, float, str, tuple, type(None))


def declared(plan_class: type) -> dict[str, object]:
    """The annotation of each of a plan's fields, by the field's name."""
    try:
        hints = typing.get_type_hints(plan_class)
    except NameError as error:
        raise PlanError(f"A field of {plan_class.__name__} has a type that is unknown at run time: {error}.") from None
    return {
        name: hint
        for name, hint in hints.items()
        if name not in RESERVED and not name.startswith("_") and ClassVar not in (hint, get_origin(hint))
    }


def fitted(value: Any, hint: object) -> object:
    """`value` as the type `hint`: 1 becomes 1.0, and a list a tuple. Raises TypeError if it does not fit.

    Only unions, literals, tuples and the types in `_CHECKED` are checked. Any value fits any other type.
    """
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        value = value.item()
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin in (typing.Union, types.UnionType):
        own_type_first = sorted(arguments, key=lambda option: option is not type(value))
        return _fitted_to_any(value, own_type_first)
    if origin is tuple and isinstance(value, tuple | list):
        return _fitted_tuple(value, arguments)
    if origin is float and type(value) is int:
        return float(value)
    if origin is Literal:
        fits = any(type(value) is type(choice) and value == choice for choice in arguments)
    else:
        fits = origin not in _CHECKED or type(value) is origin
    if not fits:
        raise TypeError
    return value


def _fitted_tuple(items: Sequence[object], hints: tuple[object, ...]) -> tuple[object, ...]:
    if not hints:
        hints = (object,) * len(items)
    elif hints[-1] is ...:
        hints = (hints[0],) * len(items)
    if len(hints) != len(items):
        raise TypeError
    return tuple(map(fitted, items, hints))


def _fitted_to_any(value: object, options: list[object]) -> object:
    for option in options:
        try:
            return fitted(value, option)
        except TypeError:
            continue
    raise TypeError


def may_vary(value: object, hint: object) -> bool:
    """Whether a field with this value may change without a new approval.

    Free text could name a column, a file or code, so only numbers and listed choices may.
    """
    if isinstance(value, tuple):
        return all(may_vary(item, hint) for item in value)
    return value is None or type(value) in (bool, int, float) or (type(value) is str and value in _choices(hint))


def _choices(hint: object) -> list[object]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [choice for argument in get_args(hint) for choice in _choices(argument)]
