"""A formula's variables as data: a column, what is done to it, and its levels or knots. A node evaluates no text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.splines import Spline
from fedmq.shared.data.spelling import Label, Places
from fedmq.shared.errors import require
from fedmq.shared.serde.tensors import Array

MAX_OPERATIONS = 10
UNLISTED = -1  # the place of a label that is not among a factor's levels
Operator = Literal["+", "*", "/", "**", "log", "log2", "log10", "exp", "abs", "<", "<=", ">", ">=", "==", "!="]
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_OPERATIONS: dict[Operator, Callable[[Array, float], Array]] = {
    "+": np.add,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
    "log": lambda values, _: np.log(values),
    "log2": lambda values, _: np.log2(values),
    "log10": lambda values, _: np.log10(values),
    "exp": lambda values, _: np.exp(values),
    "abs": lambda values, _: np.abs(values),
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}


@dataclass(frozen=True)
class Factor:
    """`name` is as the formula has it. Each of the `operations` has a constant. Without a `column`, it is the node."""

    name: str
    column: str | None
    operations: Sequence[tuple[Operator, float]] = ()
    levels: Sequence[Label] | None = None
    spline: Spline | None = None

    def __post_init__(self) -> None:
        require(len(self.operations) <= MAX_OPERATIONS, "A variable has too many operations.")

    @property
    def is_plain(self) -> bool:
        return not self.operations and not self.spline

    def values(self, rows: Rows) -> Array:
        """A number for each row, or the place of its level. It is NaN where it is missing, as the log of 0 is."""
        if self.column is None:
            return np.full(len(rows), float(Places(self.levels or ()).get(rows.node, UNLISTED)))
        if self.levels is None or self.operations:
            return self.transformed(rows.floats(self.column))
        values, present = np.full(len(rows), np.nan), ~rows.missing(self.column)
        values[present] = rows[present].numbered(self.column, self.levels)
        return values

    def transformed(self, values: Array) -> Array:
        known = np.isfinite(values)
        with np.errstate(all="ignore"):
            for operator, constant in self.operations:
                values = _OPERATIONS[operator](values, constant).astype(np.float64)
                known &= np.isfinite(values)
        return np.where(known, values, np.nan)

    def basis(self, values: Array) -> Callable[[int], Array]:
        """From the number of one of its columns to that column."""
        if self.levels is not None:
            return lambda number: values == number
        if self.spline:
            return self.spline.basis(values).T.__getitem__
        return lambda _: values


def plain(*columns: str | None) -> list[Factor]:
    """Factors that only need these columns to have a value."""
    return [Factor(column, column) for column in columns if column is not None]


def defined(rows: Rows, factors: Sequence[Factor]) -> Array:
    """A mask of the rows in which each factor has a value."""
    kept = np.ones(len(rows), bool)
    for factor in factors:
        if factor.column is not None:
            kept &= ~np.isnan(factor.values(rows)) if factor.operations else ~rows.missing(factor.column)
    return kept


def columns_of(factors: Sequence[Factor]) -> list[str]:
    return list(dict.fromkeys(factor.column for factor in factors if factor.column is not None))
