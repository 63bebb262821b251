"""A regression's rows on a node: its design matrix, outcome and weights, once they have passed the gate.

The nodes work on standardised columns, so that large values with a small spread cost no precision.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmq.shared.algorithms.factors import Design, Factor, columns_of, plain, require_not_few, with_values
from fedmq.shared.algorithms.groups import has_weight
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Sums, TableStep, Vector, key_of
from fedmq.shared.algorithms.term_checks import TermChecks
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed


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

    def checks(self, rows: Rows, gate: Gate) -> TermChecks:
        checks = TermChecks(rows, gate, rows.numbers(self.weights) if self.weights else None)
        for factor in (self.outcome, *self.design.factors):
            checks.add_factor(factor)
        checks.add_products(self.design)
        return checks


@dataclass(frozen=True)
class Regression(TableStep):
    """What the steps of every regression begin with."""

    model: Model
    centres: Vector
    scales: Vector

    @property
    def by_site(self) -> bool:
        return any(factor.column is None for factor in self.model.needs)

    def sample(self, rows: Rows, gate: Gate) -> Sample:
        model, key = self.model, repr((self.model, gate.thresholds))
        used, undefined = rows.remembered("complete", key, lambda: with_values(rows, model.needs))
        require_not_few(undefined, rows, gate)
        if model.weights:
            complete = rows.remembered("patients of any weight", key, used.patients.count)
            gate.require_complete(complete, listed(map(repr, columns_of(model.needs))))
            used = used[has_weight(used, model.weights, gate)]
        self._require_enough(rows.remembered("patients", key, used.patients.count), gate)
        rows.remembered("checks", key, lambda: model.checks(used, gate)).require(gate)
        return rows.remembered("sample", (key, key_of(self.centres, self.scales)), lambda: self._made(used))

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
        gate.require_complete(patients, listed(map(repr, columns_of(self.model.needs))))
        gate.require(
            patients,
            lambda patients: (patients == 0) | (patients >= needed),
            f"The model has too many parameters for its patients: {parameters} need {needed} (rows_per_parameter). "
            f"{gate.or_without_node('Use fewer features')}.",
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
