"""A table as a cohort's criteria and derived columns leave it. Researchers check a stage on a table without rows."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from fedmq.shared.algorithms import predictions
from fedmq.shared.algorithms.rows import Patients, Rows
from fedmq.shared.data import spelling, split
from fedmq.shared.data.expressions import evaluation, syntax
from fedmq.shared.data.table import BOOLEAN, Series, Table
from fedmq.shared.errors import ConfigError, PolicyError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.messages import Change, Derive, Fold, Predict, Study, Where
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import pointed

MAX_NAME = 200  # characters


@dataclass(frozen=True)
class Prepared:
    """`table` still has all of the `original`'s rows, of which the criteria have `kept` some.

    `models` has each that made a column, with what had been prepared by then.
    """

    node: str
    original: Table
    table: Table
    kept: Array
    derived: frozenset[str] = frozenset()
    models: tuple[tuple[predictions.Predictor, "Prepared"], ...] = ()

    @classmethod
    def of(cls, node: str, table: Table, study: Study | None) -> Self:
        return cls(node, table, table.only(study.columns) if study else table, np.ones(table.rows, bool))

    def after(self, change: Change, any_expression: bool) -> Self:
        match change:
            case Where(expression):
                _require_allowed(expression, any_expression)
                return replace(self, kept=self.kept & evaluation.meets(expression, self.table))
            case Fold(folds, number, held_out):
                return replace(self, kept=self.kept & ((split.folds(self.original, folds) == number) == held_out))
            case Derive(name):
                if (own := change.expression_at(self.node)) is None:
                    self.table.require([name])
                    return self._with(name, self.table.columns[name])
                _require_allowed(own, any_expression)
                return self._with(name, evaluation.evaluated(own, self.table))
            case Predict(name, model, by_site):
                predictor = predictions.restored(model)
                require(by_site or not predictor.by_site, "A prediction by site does not say that it is one.")
                every = np.arange(self.table.rows)
                column = predictor.column(Rows(self.table, every, Patients(every, False), self.node))
                return replace(self._with(name, column), models=(*self.models, (predictor, self)))

    def require_broad(self, rows: Rows, gate: Gate) -> None:
        """Outside a study, nothing that was derived may set a few of these rows apart, whatever the step does with it.

        A step that only withheld such columns would answer a question about one patient for each of them.
        """
        if rows.any_expression:
            return
        for name in sorted(self.derived):
            if (series := self.table.columns[name]).type == BOOLEAN:
                present = rows.present(name)
                sides = present.patients.rarer_side(series.values[present.indices], gate)
                gate.require_rarer_side(sides, repr(name), "Derive a broader column")
        for at, (predictor, then) in enumerate(self.models):
            own = rows.remembered(f"model {at}", "", partial(replace, rows, table=then.table, derived=then.derived))
            predictor.require_broad(own, gate)

    def _with(self, name: str, series: Series) -> Self:
        if not 0 < len(name) <= MAX_NAME or name != spelling.plain(name):
            raise ConfigError(f"A column's name has 1 to {MAX_NAME} characters, and no spaces at its ends or in a row.")
        if name in self.table.columns:
            self.table.require_impersonal(name, "`derive` cannot replace it")
        own = self.table.columns.own(name)
        declared = {column: labels for column, labels in self.table.declared.items() if column != own}
        table = replace(self.table, columns=self.table.columns | {own: series}, declared=declared)
        return replace(self, table=table, derived=self.derived | {own})


def reads(change: Change) -> list[str]:
    """The columns that it needs."""
    match change:
        case Where(expression):
            return syntax.parsed(expression).columns
        case Derive(name, expression, by_node):
            expressions = by_node.values() if by_node else [expression]
            kept = [name] if by_node else []
            return [*kept, *(column for one in expressions for column in syntax.parsed(one).columns)]
        case Predict():
            return predictions.restored(change.model).columns
    return []


def _require_allowed(expression: str, any_expression: bool) -> None:
    if not any_expression and not syntax.parsed(expression).is_plain:
        words = (
            "This expression could single out a patient, so it needs a study that the owner has approved. Begin one "
            "with `cohort.study(directory, title=...)`. Without, compare one column with constants, joined by AND."
        )
        raise PolicyError(pointed(words, expression, 0, len(expression)))
