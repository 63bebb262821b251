"""A table as a cohort's criteria and derived columns leave it. Researchers check a stage on a table without rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from fedmq.shared.algorithms import built_in
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.term_checks import differences
from fedmq.shared.data import spelling, split
from fedmq.shared.data.expressions import evaluation, syntax
from fedmq.shared.data.spelling import name_key
from fedmq.shared.data.table import BOOLEAN, FLOAT, Series, Table
from fedmq.shared.errors import ConfigError, PolicyError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.messages import Apply, Change, Derivation, Derive, Fold, Predict, Preparation, Study, Where
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import pointed

MAX_NAME = 200  # characters


@dataclass(frozen=True)
class Prepared:
    """`table` still has all of the `original`'s rows, of which the criteria have `kept` some.

    `models` has each that made a column, with what had been prepared by then. An analysis has made the `applied`
    columns or what they come from, and has read the true-or-false columns in `flags_read`. Each mask in
    `undefined` has the rows for which it gave no value, although no gap in its columns accounts for that.
    """

    node: str
    original: Table
    table: Table
    kept: Array
    derived: frozenset[str] = frozenset()
    models: tuple[tuple[built_in.BuiltIn, "Prepared"], ...] = ()
    applied: frozenset[str] = frozenset()
    flags_read: tuple[tuple[str, Series], ...] = ()
    undefined: tuple[Array, ...] = ()

    @classmethod
    def of(cls, node: str, table: Table, study: Study | None) -> Self:
        return cls(node, table, table.only(study.columns) if study else table, np.ones(table.rows, bool))

    def after(self, change: Change, any_expression: bool, made: Array | None = None) -> Self:
        """For the step of an analysis, `made` has its value in each row that is kept."""
        found = self._after(change, any_expression, made)
        if not isinstance(change, Apply) and not any(map(self._is_applied, reads(change) if self.applied else ())):
            return found
        if isinstance(change, Where) and not any_expression:  # No later selection could be compared with this one.
            raise PolicyError(
                "A criterion on a column that an analysis has made needs a study that the owner has approved. Begin "
                "one with `cohort.study(directory, title=...)`."
            )
        names = [found.table.columns.own(change.name)] if isinstance(change, Derivation) else []
        return replace(found, applied=self.applied.union(names))

    def _after(self, change: Change, any_expression: bool, made: Array | None) -> Self:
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
                predictor = built_in.restored(model)
                require(by_site or not predictor.by_site, "A prediction by site does not say that it is one.")
                column = predictor.column(Rows.of(self.table, self.node))
                return replace(self._with(name, column), models=(*self.models, (predictor, self)))
            case Apply(name, columns=columns):
                values = np.full(self.table.rows, np.nan)
                values[self.kept] = np.nan if made is None else made
                undefined = (*self.undefined, self._unexplained(np.isnan(values), columns))
                return replace(self._with(name, Series(FLOAT, values)), flags_read=self._flags(), undefined=undefined)

    def require_broad(self, rows: Rows, gate: Gate) -> None:
        """Outside a study, nothing that was derived may set a few of these rows apart, whatever the step does with it.

        A step that only withheld such columns would answer a question about one patient for each of them.
        """
        if rows.any_expression:
            return
        for name, series in self._flags():
            present = ~series.missing(rows.indices)
            sides = rows.patients[present].rarer_side(series.values[rows.indices[present]], gate)
            gate.require_rarer_side(sides, repr(name), "Derive a broader column")
        for mask in self.undefined:
            what = "The set of rows for which the step of an analysis gives NaN"
            gate.require_cells(rows.patients[mask[rows.indices]].count(), what, "Give all a value, or begin a study")
        for at, (predictor, then) in enumerate(self.models):
            own = rows.remembered(f"model {at}", "", partial(replace, rows, table=then.table, derived=then.derived))
            predictor.require_broad(own, gate)

    def require_even(self, rows: Rows, gate: Gate) -> None:
        """For an analysis, whose steps do not declare what they do with a derived column, as built-in ones do."""
        self.require_broad(rows, gate)
        if rows.any_expression:
            return
        counts = differences([series.values[rows.indices] == 1 for _, series in self._flags()], rows.patients)
        gate.require_cells(counts, "The difference between two true-or-false columns", "Leave one out")
        for name in sorted(self.derived):
            if self.table.columns[name].type == FLOAT:
                present, remedy = rows.present(name), "Derive a broader column"
                values = present.floats(name)
                gate.require_rarer_side(present.patients.rarer_side(values, gate), repr(name), remedy)
                gate.require_even(present.patients.magnitudes(values), repr(name), remedy)

    def _flags(self) -> tuple[tuple[str, Series], ...]:
        """The true-or-false columns that were derived, also those that an analysis read before they were replaced."""
        own = [(name, self.table.columns[name]) for name in sorted(self.derived)]
        flags = [*self.flags_read, *((name, series) for name, series in own if series.type == BOOLEAN)]
        return tuple({id(series): (name, series) for name, series in flags}.values())

    def _unexplained(self, is_missing: Array, columns: Sequence[str]) -> Array:
        """A column explains its own gaps, if all of those are among the missing values."""
        unexplained = is_missing & self.kept
        for name in columns if unexplained.any() else ():
            if name in self.table.columns and (series := self.table.columns[name]).values.ndim == 1:
                gaps = series.missing()
                unexplained &= ~gaps if is_missing[gaps].all() else True
        return unexplained

    def _is_applied(self, name: str) -> bool:
        return self.table.columns.own(name) in self.applied

    def _with(self, name: str, series: Series) -> Self:
        if not 0 < len(name) <= MAX_NAME or name != spelling.plain(name):
            raise ConfigError(f"A column's name has 1 to {MAX_NAME} characters, and no spaces at its ends or in a row.")
        if name in self.table.columns:
            self.table.require_impersonal(name, "`derive` cannot replace it")
        own = self.table.columns.own(name)
        declared = {column: labels for column, labels in self.table.declared.items() if column != own}
        table = replace(self.table, columns=self.table.columns | {own: series}, declared=declared)
        return replace(self, table=table, derived=self.derived | {own})


def at_node(node: str, changes: Sequence[Derivation]) -> list[Derivation]:
    """The changes as one node makes them, each with its own expression. One that has none for it is left out."""
    own = list[Derivation]()
    for change in changes:
        if not isinstance(change, Derive):
            own.append(change)
        elif expression := change.expression_at(node):
            own.append(Derive(change.name, expression))
    return own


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
            return built_in.restored(change.model).columns
        case Apply():
            return list(change.columns)
    return []


def needed(preparation: Preparation, columns: Sequence[str]) -> Preparation:
    """Without the derived columns that neither a criterion nor these `columns` depend on."""
    wanted, kept = {name_key(name) for name in columns if isinstance(name, str)}, []
    for change in reversed(preparation.changes):
        if isinstance(change, Derivation):
            if name_key(change.name) not in wanted:
                continue
            wanted.remove(name_key(change.name))
        wanted.update(map(name_key, reads(change)))
        kept.append(change)
    return preparation.with_changes(reversed(kept))


def _require_allowed(expression: str, any_expression: bool) -> None:
    if not any_expression and not syntax.parsed(expression).is_plain:
        words = (
            "This expression could single out a patient, so it needs a study that the owner has approved. Begin one "
            "with `cohort.study(directory, title=...)`. Without, compare one column with constants, joined by AND."
        )
        raise PolicyError(pointed(words, expression, 0, len(expression)))
