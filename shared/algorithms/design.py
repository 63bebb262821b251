"""A regression's rows on a node: its design matrix, outcome and weights, and the counts that the gate checks first.

The nodes work on standardised columns, so that large values with a small spread cost no precision.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from fedmq.shared.algorithms.crosstab import Cells
from fedmq.shared.algorithms.factors import Factor, columns_of, defined, plain
from fedmq.shared.algorithms.groups import has_weight
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Sums, TableStep, Vector
from fedmq.shared.errors import DataError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

MAX_PARAMETERS = 500
_Check = Callable[[Gate], None]
_LEAVE_OUT = "Leave it out of the model"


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


@dataclass(frozen=True)
class Sample:
    """The rows that a model is fitted on."""

    rows: Rows
    x: Array
    y: Array
    weights: Array
    offset: Array

    def heaviest(self, log_factors: Array) -> Array:
        """For each patient, the log of the most that a row weighs once it has been multiplied by its factor."""
        return self.rows.patients.largest(log_factors + self._log_weights)

    @cached_property
    def _log_weights(self) -> Array:
        return np.log(self.weights)


@dataclass(frozen=True)
class Model:
    """A row counts if it has a weight, and a value in the design, the `outcome` and the `others`."""

    design: Design
    outcome: Factor
    weights: str | None = None
    others: Sequence[str] = ()

    @property
    def needs(self) -> list[Factor]:
        return [self.outcome, *self.design.factors, *plain(self.weights, *self.others)]

    def checks(self, rows: Rows, gate: Gate) -> list[_Check]:
        """With their counts, which take longer to work out than a step of the model does."""
        design, checks = self.design, list[_Check]()
        values = [_finite(factor, rows) for factor in design.factors]
        weights = rows.numbers(self.weights) if self.weights else None

        def of_column(name: str, column: Array, is_made: bool) -> None:
            """If one patient alone differs from the rest, or outweighs them, the sums of products are that patient."""
            sides = rows.patients.rarer_side(column, gate)
            checks.append(partial(Gate.require_rarer_side, sides=sides, what=repr(name), remedy=_LEAVE_OUT))
            if is_made or weights is not None:
                classes = rows.patients.magnitudes(column if weights is None else column * weights)
                remedy = f"{_LEAVE_OUT}, or take its log"
                checks.append(partial(Gate.require_even, classes=classes, what=repr(name), remedy=remedy))

        def of_cells(factors: Sequence[Factor], places: Sequence[Array]) -> None:
            cells = Cells(rows, [one.astype(np.int64) for one in places], [len(one.levels or ()) for one in factors])
            what = f"A category of {':'.join(factor.name for factor in factors)!r}"
            checks.append(partial(_require_cells, cells.patients, cells.unlisted, what))

        def is_made(factor: Factor) -> bool:
            return not factor.is_plain or factor.column is None or rows.is_derived(factor.column)

        for factor, own in zip([self.outcome, *design.factors], [_finite(self.outcome, rows), *values], strict=True):
            if factor.levels is None:
                of_column(factor.name, own, is_made(factor))
            else:
                of_cells([factor], [own])
        crossed = {tuple(at for at, _ in column if design.factors[at].levels is not None) for column in design.columns}
        for together in sorted(one for one in crossed if len(one) > 1):
            of_cells([design.factors[at] for at in together], [values[at] for at in together])
        for parts, column in zip(design.columns, design.each_column(values, len(rows)), strict=True):
            factors = [design.factors[at] for at, _ in parts]
            is_indicator = all(factor.levels is not None for factor in factors)
            is_compound = not is_indicator and (len(factors) > 1 or factors[0].spline)
            if is_compound or (is_indicator and weights is not None):
                of_column(":".join(factor.name for factor in factors) or "the intercept", column, is_made=True)
        return checks


def _finite(factor: Factor, rows: Rows) -> Array:
    if np.isnan(values := factor.values(rows)).any():
        raise DataError(f"{factor.column!r} has an infinite value here.")
    return values


def _require_cells(patients: Array, unlisted: int, what: str, gate: Gate) -> None:
    gate.require_cells(patients, what, "Merge categories with `derive`, or leave it out", unlisted=unlisted)


@dataclass(frozen=True)
class Regression(TableStep):
    """What the steps of every regression begin with."""

    model: Model
    centres: Vector
    scales: Vector

    @property
    def by_site(self) -> bool:
        return self.model.design.by_site

    def sample(self, rows: Rows, gate: Gate) -> Sample:
        model, key = self.model, repr((self.model, gate.thresholds))
        used = rows.remembered("complete", key, lambda: rows[defined(rows, model.needs)])
        if model.weights:
            used = used[has_weight(used, model.weights, gate)]
        self._require_enough(rows.remembered("patients", key, used.patients.count), gate)
        for check in rows.remembered("checks", key, lambda: model.checks(used, gate)):
            check(gate)
        return rows.remembered("sample", (key, self.centres.tobytes(), self.scales.tobytes()), lambda: self._made(used))

    def _made(self, rows: Rows) -> Sample:
        model, design = self.model, self.model.design
        values = [factor.values(rows) for factor in design.factors]
        x = np.empty((len(rows), len(design.columns)), order="F")
        for at, column in enumerate(design.each_column(values, len(rows))):
            x[:, at] = (column - self.centres[at]) / self.scales[at]
        weights = rows.numbers(model.weights) if model.weights else np.ones(len(rows))
        return Sample(rows, x, model.outcome.values(rows), weights, design.offset(values, len(rows)))

    def _require_enough(self, patients: int, gate: Gate) -> None:
        columns = self.model.design.columns
        parameters = len(columns) + all(columns)  # A model without an intercept has a baseline in its place.
        needed = parameters * gate.thresholds.rows_per_parameter
        gate.require(
            patients,
            gate.fit_for_sums,
            f"Fewer patients than its min_rows, {gate.thresholds.min_rows}, have a value in "
            f"{listed(map(repr, columns_of(self.model.needs)))}. Leave out a column or this node.",
        )
        gate.require(
            patients,
            lambda patients: (patients == 0) | (patients >= needed),
            f"The model has too many parameters for its patients: {parameters} need {needed} (rows_per_parameter). "
            "Use fewer features, or leave this node out.",
        )


class DesignMoments(Regression):
    name = "design_moments"

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        sample = self.sample(rows, gate)
        return {
            "sizes": np.array([len(sample.rows), len(rows) - len(sample.rows)]),
            "sum": sample.x.sum(axis=0),
            "squares": np.einsum("ij,ij->j", sample.x, sample.x),
            "weighted": np.array([sample.weights.sum(), sample.weights @ sample.y, sample.weights @ sample.offset]),
        }
