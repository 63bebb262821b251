"""Scoring rows by a plan's own code, which could use a column that is missing, or the other rows of a file.

Its scores would then be wrong without a word. So a sample is also scored in other ways, which must all agree.
"""

import hashlib
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedmq.shared.data import literals
from fedmq.shared.data.table import TEXT
from fedmq.shared.errors import DataError, FedmqError, PlanError
from fedmq.shared.models.new_rows import NewRows, named_in
from fedmq.shared.models.new_source import NewReader, NewSource
from fedmq.shared.models.scorer import Scorer
from fedmq.shared.plans.plan import Plan, copied
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

_SAMPLE, _SAMPLE_OF_FILES, _ALONE = 256, 4, 8  # rows
_MOST_NAMED = 40  # columns, of those that are looked at one by one
_MOST_SETTINGS = 4  # of the other columns, under which one is looked at
_USE_A_PREPROCESSOR = "Fill, scale and encode with a fedmq.Preprocessor or with constants, and train again."


@dataclass(frozen=True)
class _Trial:
    """The `outputs` of some rows, and a digest of all that the plan's `data` has made of them."""

    outputs: Array
    contents: bytes


@dataclass(frozen=True)
class Probing:
    plan: Plan
    scorer: Scorer

    def outputs(self, rows: NewRows) -> tuple[Array, NewRows]:
        """The outputs, and the rows with the stand-ins that gave them."""
        failures = []
        # An outcome with gaps or with words such as "pending" is better left out.
        for tried in itertools.chain([rows], map(rows.without, _doubtful(rows))):
            try:
                return self._checked(tried)
            except PlanError:
                raise
            except Exception as error:
                failures.append(error)
        raise failures[0]

    def _checked(self, rows: NewRows) -> tuple[Array, NewRows]:
        size = min(len(rows), _SAMPLE_OF_FILES if rows.description.inputs.files else _SAMPLE)
        places = np.linspace(0, len(rows) - 1, size).astype(np.int64)
        with warnings.catch_warnings(action="ignore"):
            sample, has_taken_a_frame = self._with_stand_ins(rows.subset(places))
            if has_taken_a_frame:  # Otherwise the reader knows exactly which columns the plan takes.
                rows.require(self._needed(sample))
        outputs = self._scored(rows := replace(rows, choices=sample.choices))
        with warnings.catch_warnings(action="ignore"):
            self._require_independent(sample, outputs[places])
        if not (sound := np.isfinite(outputs).reshape(len(rows), -1).all(axis=1)).all():
            gaps = [name for name, one in rows.table.columns.items() if one.missing(sound.argmin()).any()]
            cause = f"It has no value in {listed(map(repr, gaps))}." if gaps else "Look for a label that is new to it."
            raise DataError(f"The model gives no number for row {sound.argmin() + 1:,}. {cause}")
        return outputs, rows

    def _scored(self, rows: NewRows, plan: Plan | None = None) -> Array:
        return self._trial(NewReader(_at_least_two(rows)), plan).outputs[: len(rows)]

    def _trial(self, reader: NewReader, plan: Plan | None = None) -> _Trial:
        plan, contents = plan or copied(self.plan), hashlib.blake2b()
        try:
            with np.errstate(all="ignore"):
                outputs = self.scorer.outputs(plan, NewSource(reader), contents.update)
        except AttributeError as error:
            if error.obj is not plan:
                raise
            raise PlanError(
                f"The plan's scores depend on self.{error.name}, which each node has from its own training rows, and "
                f"which is no part of the model. {_USE_A_PREPROCESSOR}"
            ) from None
        if len(outputs) != len(reader.rows):
            raise DataError(
                "The plan's `data` does not give one item for each row, so the scores cannot be matched with the "
                "rows. Leave out those that it drops, such as rows with gaps."
            )
        return _Trial(outputs, contents.digest())

    def _with_stand_ins(self, sample: NewRows) -> tuple[NewRows, bool]:
        """The first stand-ins with which the plan scores the sample, and whether it takes a frame."""
        names, failures = [column.name for column in sample.description.schema], list[Exception]()
        for choice in range(_choices(sample, names)):
            reader = NewReader(_at_least_two(tried := sample.choosing(names, choice)))
            try:
                if np.isfinite(self._trial(reader).outputs).any():
                    return tried, reader.has_given_a_frame
            except Exception as error:
                if isinstance(error, PlanError) or (isinstance(error, FedmqError) and not reader.has_given_a_frame):
                    raise
                failures.append(error)
        if not failures:
            return sample, reader.has_given_a_frame
        if not isinstance(failures[0], FedmqError) and (touched := self._touched(sample)):
            sample.require([name for name in touched if any(one in sample.faults for one in sample.absent[name])])
            absent = dict.fromkeys(source for name in touched for source in sample.absent[name])
            raise DataError(
                f"The plan cannot score these rows. It reads the column {listed(map(repr, absent))}, which is missing. "
                "Unless that is its outcome, add it. Also look for gaps and new labels in the others."
            ) from failures[0]
        raise failures[0]

    def _needed(self, sample: NewRows) -> list[str]:
        """The absent columns that the plan reads, unless one is seen to go into its data and not into its scores."""
        sample = _at_least_two(sample)
        touched = self._touched(sample)
        needed = [name for name in touched if not self._is_an_outcome(sample, name, touched)]
        expected = self._trial(NewReader(sample))

        def moves(names: Sequence[str]) -> bool:
            return not all(
                self._agree(one.outputs, expected.outputs) for one in self._with_each_stand_in(sample, names)
            )

        return needed + _those_that(moves, [name for name in sample.absent if name not in touched])

    def _is_an_outcome(self, sample: NewRows, name: str, touched: Sequence[str]) -> bool:
        """In an outcome such as "died or readmitted", one column shows only under some stand-ins of the other."""
        others = [other for other in touched if other != name]
        varied = (sample.choosing(others, choice) for choice in range(min(_choices(sample, others), _MOST_SETTINGS)))
        for setting in itertools.chain([sample], varied):
            trials = self._with_each_stand_in(setting, [name])
            if not all(self._agree(one.outputs, trials[0].outputs) for one in trials):
                return False
            if len({one.contents for one in trials}) > 1:
                return True
        return False

    def _touched(self, sample: NewRows) -> list[str]:
        """The absent columns that the plan names, and whose values it tries to use."""

        def ending(watched: Sequence[str]) -> tuple[bool, type | None]:
            reader = NewReader(_at_least_two(sample), watched=watched)
            try:
                self._trial(reader)
            except Exception as error:
                return reader.has_tripped, type(error)
            return reader.has_tripped, None

        named, unwatched = named_in(sample.description.setup.source, sample.absent), ending([])
        return _those_that(lambda names: ending(names) != unwatched, named)

    def _with_each_stand_in(self, sample: NewRows, names: Sequence[str]) -> list[_Trial]:
        trials = []
        for choice in range(_choices(sample, names)):
            with suppress(Exception):  # An outcome may take only a few values.
                trials.append(self._trial(NewReader(sample.choosing(names, choice))))
        return trials

    def _require_independent(self, sample: NewRows, expected: Array) -> None:
        """A row's score must be the same in another order, alone, and whatever a node has trained on."""
        backwards = np.arange(len(sample))[::-1]
        half, alone = backwards[: math.ceil(len(sample) / 2)], range(0, len(sample), math.ceil(len(sample) / _ALONE))
        trained: Any = copied(self.plan)
        try:
            trained.data(NewSource(NewReader(sample), training=True))
        except Exception:  # Training may need more than these rows and their stand-ins.
            trained = None
        for places, plan in ((backwards, None), (half, trained), *((np.array([row]), None) for row in alone)):
            try:
                agrees = self._agree(self._scored(sample.subset(places), plan), expected[places])
            except (ValueError, RuntimeError):  # as when it makes a column for each label that the rows have
                agrees = False
            if not agrees:
                raise PlanError(
                    "The plan gives a row another score among other rows, so it cannot score new patients. It takes a "
                    f"mean or labels from the rows, sorts them, or draws at random. {_USE_A_PREPROCESSOR}"
                )

    def _agree(self, first: Array, second: Array) -> bool:
        """The size of a batch can move the last digits."""
        tolerance = self.scorer.precision * (1 + np.abs(second[np.isfinite(second)]).max(initial=0))
        return first.shape == second.shape and np.allclose(first, second, 0, tolerance, equal_nan=True)


def _those_that(matter: Callable[[Sequence[str]], bool], names: Sequence[str]) -> list[str]:
    """By halving, since few of many columns do."""
    groups, found = [names] if names else [], list[str]()
    while groups and len(found) < _MOST_NAMED:
        if not matter(group := groups.pop()):
            continue
        if middle := len(group) // 2:
            groups += [group[middle:], group[:middle]]
        else:
            found += group
    return found


def _at_least_two(rows: NewRows) -> NewRows:
    """A plan's `squeeze` would take the axis of one row away."""
    return rows.subset([0, 0]) if len(rows) == 1 else rows


def _choices(sample: NewRows, names: Sequence[str]) -> int:
    wanted = set(names)
    return max((len(sample.stand_ins(one)) for one in sample.description.schema if one.name in wanted), default=0)


def _doubtful(rows: NewRows) -> list[list[str]]:
    """What a plan that takes a frame can stumble on: a named column of text or with gaps, or all the empty ones."""
    description = rows.description
    if "frame" not in literals.attributes(description.setup.source):
        return []
    named = {name: rows.table.columns[name] for name in named_in(description.setup.source, rows.table.columns)}
    doubtful = [name for name, one in named.items() if one.type == TEXT or one.missing().any()]
    alone = [[name] for name in doubtful if name not in description.inputs.files][:_MOST_NAMED]
    empty = [name for name, one in rows.table.columns.items() if not len(one.present)]
    return [*alone, empty] if empty else alone
