"""The counts behind a model's terms. If a few patients alone have a term, its sums of products are those patients.

The counts take longer to work out than a step of the model does. So they are kept, and put to each step's gate.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fedmq.shared.algorithms.crosstab import MAX_CELLS, Cells
from fedmq.shared.algorithms.factors import Design, Factor
from fedmq.shared.algorithms.rows import Patients, Rows
from fedmq.shared.data.table import BOOLEAN
from fedmq.shared.errors import DataError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

_LEAVE_OUT = "Leave it out of the model"


def differences(flags: Sequence[Array], patients: Patients) -> Array:
    """For each pair of masks, the patients in whom they differ, and those in whom they agree."""
    pairs = (first != second for first, second in itertools.combinations(flags, 2))
    return np.array([[patients[differ].count(), patients[~differ].count()] for differ in pairs], np.int64)


class TermChecks:
    """Of these rows, each of which has a value in every factor. `remedy` ends each refusal."""

    def __init__(self, rows: Rows, gate: Gate, weights: Array | None = None, remedy: str = "") -> None:
        self._rows, self._gate, self._weights, self._remedy = rows, gate, weights, remedy
        self._checks: list[Callable[[Gate], None]] = []
        self._cells = 0

    def require(self, gate: Gate) -> None:
        for check in self._checks:
            check(gate)

    def add_factor(self, factor: Factor) -> None:
        if factor.levels is None:
            self._add_column(factor.name, self._values(factor), factor.is_made(self._rows))
        else:
            self._add_cells([factor])

    def add_products(self, design: Design) -> None:
        """What the design's factors make together."""
        factors = design.factors
        crossed = {tuple(at for at, _ in column if factors[at].levels is not None) for column in design.columns}
        for together in sorted(one for one in crossed if len(one) > 1):
            self._add_cells([factors[at] for at in together])
        columns = design.each_column(list(map(self._values, factors)), len(self._rows))
        for parts, column in zip(design.columns, columns, strict=True):
            own = [factors[at] for at, _ in parts]
            is_indicator = all(factor.levels is not None for factor in own)
            name = ":".join(factor.name for factor in own) or "the intercept"
            if is_indicator and self._weights is not None:
                self._add_magnitudes(name, column)
            elif not is_indicator and (len(own) > 1 or own[0].spline):
                self._add_column(name, column, is_made=True)
        self._add_differences([factor for factor in factors if self._is_limit(factor)])
        for factor in factors:
            if factor.spline:
                size = len(factor.spline.knots) + 1
                between = self._rows.patients.by_cell(np.searchsorted(factor.spline.knots, self._values(factor)), size)
                self._add_counts(between[2:-2], f"A stretch between the knots of {factor.name!r}", "Use fewer knots")

    def _values(self, factor: Factor) -> Array:
        if np.isnan(values := factor.values(self._rows)).any():
            raise DataError(f"{factor.column!r} has an infinite value here.")
        return values

    def _add_column(self, name: str, column: Array, is_made: bool) -> None:
        sides, remedy = self._rows.patients.rarer_side(column, self._gate), self._remedy or _LEAVE_OUT
        self._checks.append(partial(Gate.require_rarer_side, sides=sides, what=repr(name), remedy=remedy))
        if is_made or self._weights is not None:
            self._add_magnitudes(name, column)

    def _add_magnitudes(self, name: str, column: Array) -> None:
        classes = self._rows.patients.magnitudes(column if self._weights is None else column * self._weights)
        remedy = self._remedy or f"{_LEAVE_OUT}, or take its log"
        self._checks.append(partial(Gate.require_even, classes=classes, what=repr(name), remedy=remedy))

    def _add_cells(self, factors: Sequence[Factor]) -> None:
        shape = [len(factor.levels or ()) for factor in factors]
        self._cells += math.prod(shape)
        if self._cells > MAX_CELLS:
            raise DataError(f"A model's categories make at most {MAX_CELLS:,} cells.")
        cells = Cells(self._rows, [self._values(factor).astype(np.int64) for factor in factors], shape)
        what = f"A category of {':'.join(factor.name for factor in factors)!r}"
        self._add_counts(cells.patients, what, "Merge categories with `derive`, or leave it out", cells.unlisted)

    def _is_limit(self, factor: Factor) -> bool:
        """Whether it parts the patients at a place that the researcher chose."""
        if factor.column is None or not self._rows.is_derived(factor.column):
            return factor.is_comparison
        return factor.is_comparison or self._rows.table.columns[factor.column].type == BOOLEAN

    def _add_differences(self, limits: Sequence[Factor]) -> None:
        """One less another, or less its opposite, is a term too: `age >= 50` less `age > 50` could be one patient."""
        counts = differences([self._values(factor) == 1 for factor in limits], self._rows.patients)
        self._add_counts(counts, "The difference between two true-or-false terms", "Leave one out")

    def _add_counts(self, patients: Array, what: str, remedy: str, unlisted: int = 0) -> None:
        check = partial(
            Gate.require_cells, patients=patients, what=what, remedy=self._remedy or remedy, unlisted=unlisted
        )
        self._checks.append(check)
