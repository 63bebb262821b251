"""A fitted model as data, and what it gives for a row: on a node for `derive` and `evaluate`, and at home."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import expit

from fedmq.shared.algorithms.factors import UNLISTED, Design, Factor, columns_of, require_not_few, with_values
from fedmq.shared.algorithms.learned import json_of
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.term_checks import TermChecks
from fedmq.shared.data import spelling
from fedmq.shared.data.table import FLOAT, TEXT, Series, Table
from fedmq.shared.errors import ConfigError, DataError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.messages import Predict
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

Family = Literal["binomial", "gaussian", "poisson", "cox"]
NODE_COLUMN = "node"  # the column of a DataFrame that stands for node()


@dataclass(frozen=True)
class Weighting:
    """Weights that balance a treatment. Each arm's are multiplied by its `shares`, the untreated first."""

    estimand: Literal["ate", "att", "overlap"]
    shares: tuple[float, float] = (1.0, 1.0)

    def weights(self, linear: Array, treated: Array) -> Array:
        own_arm = expit(np.where(treated == 1, linear, -linear))
        target = {"ate": 1.0, "att": expit(linear), "overlap": expit(linear) * expit(-linear)}[self.estimand]
        return np.where(treated == 1, self.shares[1], np.where(treated == 0, self.shares[0], np.nan)) * target / own_arm


@dataclass(frozen=True)
class Predictor:
    """The `coefficients` apply to the design's columns less their `centres`. A Cox model has its `time`.

    With a `weighting`, the outcome is a treatment, and a row gets a weight in place of a prediction.
    """

    family: Family
    design: Design
    centres: Sequence[float]
    coefficients: Sequence[float]
    outcome: Factor
    time: str | None = None
    weighting: Weighting | None = None

    def __post_init__(self) -> None:
        require(len(self.centres) == len(self.coefficients) == len(self.design.columns), "A model is malformed.")

    @property
    def by_site(self) -> bool:
        return self.design.by_site or self.outcome.column is None

    @property
    def columns(self) -> list[str]:
        return columns_of([*self.design.factors, *([self.outcome] if self.weighting else [])])

    def as_change(self, name: str) -> Predict:
        return Predict(name, self.as_json(), self.by_site)

    def as_json(self) -> str:
        return json_of(self)

    def linear(self, rows: Rows) -> Array:
        """NaN where a value is missing, or a label is not one of the model's."""
        return self._linear([factor.values(rows) for factor in self.design.factors], len(rows))

    def response(self, linear: Array) -> Array:
        """A probability, a mean, or a hazard relative to that of the average patient."""
        return expit(linear) if self.family == "binomial" else linear if self.family == "gaussian" else np.exp(linear)

    def column(self, rows: Rows) -> Series:
        with np.errstate(all="ignore"):
            linear = self.linear(rows)
            values = (
                self.weighting.weights(linear, self.outcome.values(rows)) if self.weighting else self.response(linear)
            )
        return Series(FLOAT, np.where(np.isfinite(values), values, np.nan))

    def unknown_labels(self, rows: Rows) -> dict[str, bool]:
        """For each column of labels, whether a row gets no answer only because the model has not met its label."""
        complete, _ = with_values(rows, self.design.factors)
        labelled = (factor for factor in self.design.factors if factor.levels is not None and factor.is_plain)
        return {one.column: bool((one.values(complete) == UNLISTED).any()) for one in labelled if one.column}

    def require_broad(self, rows: Rows, gate: Gate) -> None:
        """Outside a study, no term may single out a patient. A small coefficient would hide it in the predictions."""
        if rows.any_expression:
            return
        checks, undefined = rows.remembered(f"terms of {self!r}", gate.thresholds, lambda: self._checks(rows, gate))
        require_not_few(undefined, rows, gate)
        checks.require(gate)

    def _checks(self, rows: Rows, gate: Gate) -> tuple[TermChecks, int]:
        present = rows.present(*self.columns)
        known = ~self.column(present).missing()
        checks = TermChecks(present[known], gate, remedy="Use the model on more rows, or begin a study")
        for factor in (*self.design.factors, *([self.outcome] if self.weighting else [])):
            if factor.is_made(rows):
                checks.add_factor(factor)
        checks.add_products(self.design)
        return checks, present.patients[~known].count()

    def of_frame(self, frame: pd.DataFrame) -> pd.Series:
        rows = rows_of(frame, list(dict.fromkeys(factor.column or NODE_COLUMN for factor in self.design.factors)))
        values = []
        for factor in self.design.factors:
            values.append(replace(factor, column=factor.column or NODE_COLUMN).values(rows))
            if factor.levels is not None and (values[-1] == UNLISTED).any():
                unknown = rows[values[-1] == UNLISTED].labels(factor.column or NODE_COLUMN)[1]
                raise DataError(
                    f"The model knows no level {listed(map(repr, unknown))} of {factor.name}. "
                    f"Its levels: {listed(map(repr, factor.levels))}."
                )
        return pd.Series(self.response(self._linear(values, len(frame))), frame.index)

    def _linear(self, values: Sequence[Array], size: int) -> Array:
        linear = self.design.offset(values, size)
        columns = self.design.each_column([np.nan_to_num(own) for own in values], size)
        for column, centre, coefficient in zip(columns, self.centres, self.coefficients, strict=True):
            linear += (column - centre) * coefficient
        for factor, own in zip(self.design.factors, values, strict=True):
            linear[np.isnan(own) if factor.levels is None else ~(own >= 0)] = np.nan
        return linear


def columns_by_name(frame: pd.DataFrame) -> spelling.Spelled[pd.Series]:
    if not isinstance(frame, pd.DataFrame):
        raise ConfigError(f"`predict` takes a DataFrame, with its columns' names, not a {type(frame).__name__}.")
    return spelling.Spelled({spelling.plain(str(name)): frame[name] for name in frame})


def rows_of(frame: pd.DataFrame, columns: Sequence[str]) -> Rows:
    """A user's own rows, in the `columns` that a model needs."""
    given = columns_by_name(frame)
    if absent := [name for name in columns if name not in given]:
        raise DataError(f"The table has no column {listed(map(repr, absent))}, which the model needs.")
    return Rows.of(Table({name: _as_series(given[name]) for name in columns}))


def _as_series(column: pd.Series) -> Series:
    codes, labels = pd.factorize(column)
    if all(isinstance(label, int | float | np.number | np.bool_) for label in labels):
        return Series(FLOAT, np.append(np.array(labels, np.float64), np.nan)[codes])
    return Series(TEXT, codes, json.dumps(list(map(str, labels))))
