"""A formula as data: each variable's column, operations and levels or knots, and the products of those."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.splines import Spline
from fedmq.shared.data.spelling import Label, Places
from fedmq.shared.errors import DataError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

MAX_OPERATIONS = 10
MAX_PARAMETERS = 500
UNLISTED = -1  # the place of a label that is not among a factor's levels
Operator = Literal["+", "*", "/", "**", "log", "log2", "log10", "exp", "<", "<=", ">", ">=", "==", "!="]
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_OPERATIONS: dict[Operator, Callable[[Array, float], Array]] = {
    "+": np.add,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
    "log": lambda values, _: np.log(values),
    "log2": lambda values, _: np.log2(values),
    "log10": lambda values, _: np.log10(values),
    "exp": lambda values, _: np.exp(values),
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
        # Each row's value must be the place of a level, or the counts of the levels would not be those of its columns.
        is_placed = not self.spline and (not self.operations or (self.is_comparison and len(self.levels or ()) == 2))
        require(self.levels is None or is_placed, "A variable has levels that are not its values.")

    @property
    def is_comparison(self) -> bool:
        return bool(self.operations) and self.operations[-1][0] in _COMPARISONS

    def is_made(self, rows: Rows) -> bool:
        """Whether its values are the researcher's doing, and not those that the owner opened."""
        return not self.is_plain or self.column is None or rows.is_derived(self.column)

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


@dataclass(frozen=True)
class Design:
    """Each of the `columns` is a product of factors' own columns, given as (factor, number). The intercept has none.

    The factors that are `offsets` enter with the coefficient 1.
    """

    factors: Sequence[Factor]
    columns: Sequence[Sequence[tuple[int, int]]]
    offsets: Sequence[int] = ()

    def __post_init__(self) -> None:
        used = [*self.offsets, *(factor for column in self.columns for factor, _ in column)]
        require(all(0 <= factor < len(self.factors) for factor in used), "A design is malformed.")
        if len(self.columns) > MAX_PARAMETERS or len(self.factors) > MAX_PARAMETERS:
            raise DataError(f"A model has at most {MAX_PARAMETERS} parameters.")

    @property
    def by_site(self) -> bool:
        return any(factor.column is None for factor in self.factors)

    def each_column(self, values: Sequence[Array], size: int) -> Iterator[Array]:
        """`values` are those of its factors, in `size` rows."""
        bases = [factor.basis(own) for factor, own in zip(self.factors, values, strict=True)]
        for column in self.columns:
            product = np.ones(size)
            for factor, number in column:
                product *= bases[factor](number)
            yield product

    def offset(self, values: Sequence[Array], size: int) -> Array:
        return sum((values[factor] for factor in self.offsets), np.zeros(size))


def plain(*columns: str | None) -> list[Factor]:
    """Factors that only need these columns to have a value."""
    return [Factor(column, column) for column in columns if column is not None]


def with_values(rows: Rows, factors: Sequence[Factor]) -> tuple[Rows, int]:
    """The rows in which each factor has a value, and the patients who are left out although no column is missing."""
    present = rows.present(*columns_of(factors))
    kept = np.ones(len(present), bool)
    for factor in factors:
        if factor.operations:
            kept &= ~np.isnan(factor.values(present))
    return present[kept], present.patients[~kept].count()


def require_not_few(undefined: int, rows: Rows, gate: Gate) -> None:
    """A term that is undefined for one patient selects all the others, which only a study allows."""
    gate.require_cells(
        0 if rows.any_expression else undefined,
        "The set of rows in which a term or a prediction is undefined, as the log of 0 is,",
        "Write a term that all have, such as log(x + 1), or begin a study",
    )


def complete(rows: Rows, factors: Sequence[Factor], gate: Gate) -> Rows:
    kept, undefined = with_values(rows, factors)
    require_not_few(undefined, rows, gate)
    return kept


def columns_of(factors: Sequence[Factor]) -> list[str]:
    return list(dict.fromkeys(factor.column for factor in factors if factor.column is not None))
