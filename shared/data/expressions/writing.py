"""The expression that `where(column, op, value)` stands for. Whatever the name or the value holds stays data."""

import math
from collections.abc import Iterable
from typing import Any

from fedmq.shared.errors import ConfigError
from fedmq.shared.text import listed

ORDERS = ("<", "<=", ">", ">=")
_OPERATORS = {"==": "=", "=": "=", "!=": "!=", **{op: op for op in ORDERS}, "in": "IN", "not in": "NOT IN"}


def criterion(column: str, op: str | None, value: Any) -> str:
    if not isinstance(column, str) or not isinstance(op, str) or op not in _OPERATORS:
        raise ConfigError(f"`where` takes an expression, or a column, one of {listed(_OPERATORS)}, and a value.")
    name = '"' + column.replace('"', '""') + '"'
    if op not in ("in", "not in"):
        return f"{name} {_OPERATORS[op]} {_constant(value)}"
    values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if constants := sorted(set(map(_constant, values))):
        return f"{name} {_OPERATORS[op]} ({', '.join(constants)})"
    return "false" if op == "in" else f"{name} IS NOT NULL"


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _constant(value: Any) -> str:
    if value is None or str(value == value) != "True":  # NaN and NaT are unequal to themselves, and NA is neither.
        raise ConfigError('`where` takes no missing value, since none meets a criterion. Write "column IS NULL".')
    if hasattr(value, "isoformat"):
        value = value.isoformat()
    elif kind := getattr(getattr(value, "dtype", None), "kind", None):
        # As text, a float32 keeps the digits that it was written with.
        value = str(value) if kind == "M" else float(str(value)) if kind == "f" else value.item()
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and math.isinf(value):
        return f"'{value}'::DOUBLE"
    if isinstance(value, int | float):
        return repr(value)
    raise ConfigError(f"`where` takes a number, a text or a date as its value, not a {type(value).__name__}.")
