"""A trained model that scores raw rows, by the plan's own `data` and `predict`.

A plan is free code, which could use a column that is missing or the other rows of a file. Its scores would then be
wrong without a word. So a sample is scored first, in several ways that must all agree.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fedmq.shared.data import literals
from fedmq.shared.data.spelling import name_key
from fedmq.shared.data.table import Table
from fedmq.shared.errors import ConfigError, DataError, FedmqError, PlanError
from fedmq.shared.models import folder, frames
from fedmq.shared.models.description import Description
from fedmq.shared.models.new_rows import NewReader, NewRows, NewSource, schema
from fedmq.shared.models.scorer import Columns, Scorer
from fedmq.shared.plans import loading
from fedmq.shared.plans.plan import Plan, copied, set_context
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed
from fedmq.shared.weights import Weights

_SAMPLE, _SAMPLE_OF_FILES = 256, 4  # rows
_TRAINING_HOOKS = ("loss", "optimizer", "step", "train_round")
_USE_A_PREPROCESSOR = "Scale and encode with a fedmq.Preprocessor or with constants, and train again."


class Model:
    """`model` is the torch module or the estimator, which takes what the plan's `data` makes of the rows."""

    def __init__(self, description: Description, weights: Weights, assets: Mapping[str, Path]) -> None:
        setup, self._description = description.setup, description
        if kept := literals.kept_for(setup.source, ("data", "predict"), _TRAINING_HOOKS):
            raise PlanError(
                f"The plan's scores depend on self.{kept[0]}, which each node sets as it trains, and which is no part "
                "of the model. Keep it in a buffer of the model, and train again."
            )
        self._plan = loading.load(_with_own_imports(setup.source), setup.fields)
        set_context(self._plan, assets=assets)
        self._scorer = _scorer(self._plan, description, weights)
        self.model = self._scorer.model
        set_context(self._plan, round=description.round)

    @classmethod
    def load(cls, path: Path, site: str | None = None) -> Self:
        description = folder.description_in(path, site)
        names = (asset.path.split("/")[:2] for asset in description.setup.assets)
        assets = {parts[0]: path.joinpath(folder.ASSETS, *parts) for parts in names}
        return cls(description, _weights(path / folder.WEIGHTS, description), assets)

    def predict(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The prediction and the probabilities of each row, under the index of `rows`.

        The outcome may be left out. For images or scans, a column has the path of each file.
        """
        return pd.DataFrame(self.scores(self._table(rows)), rows.index)

    def outputs(self, rows: pd.DataFrame) -> Array:
        """What the model itself gives for each row, such as its logits, or the map of a segmentation."""
        return self._checked_outputs(self._table(rows))[0]

    def scores(self, table: Table) -> Columns:
        outputs, rows = self._checked_outputs(table)
        if sum(length > 1 for length in outputs.shape[1:]) > 1:
            raise ConfigError(
                f"The model gives an array of the shape {outputs.shape[1:]} for each row, which a table of scores "
                "cannot hold. Take those from the exported model's `outputs`."
            )
        return self._scorer.columns(copied(self._plan), outputs.reshape(len(rows), -1), rows.subset(np.arange(1)))

    def _table(self, rows: pd.DataFrame) -> Table:
        if not isinstance(rows, pd.DataFrame):
            raise ConfigError(f"The rows must be a DataFrame, with its columns' names, not a {type(rows).__name__}.")
        wanted = wanted_columns(self._description)
        if not (table := frames.as_table(rows, self._description, wanted)).columns:
            raise DataError(f"The rows have none of the model's columns: {listed(wanted)}.")
        return table

    def _checked_outputs(self, table: Table) -> tuple[Array, NewRows]:
        if not table.rows:
            raise DataError("There are no rows to score.")
        rows = NewRows.of(table, self._description)
        size = min(len(rows), _SAMPLE_OF_FILES if self._description.inputs.files else _SAMPLE)
        places = np.linspace(0, len(rows) - 1, size).astype(np.int64)
        sample, reader = self._with_stand_ins(rows.subset(places))
        rows = replace(rows, choices=sample.choices)
        if reader.has_given_a_frame:  # Otherwise the reader knows exactly which columns the plan takes.
            rows.require([*self._needed_among_absent(sample), *rows.table.columns])
        outputs = self._outputs(rows)
        if not (sound := np.isfinite(outputs).reshape(len(rows), -1).all(axis=1)).all():
            gaps = [name for name, one in rows.table.columns.items() if one.missing(sound.argmin()).any()]
            cause = f"It has no value in {listed(map(repr, gaps))}." if gaps else "Look for a label that is new to it."
            raise DataError(f"The model gives no number for row {sound.argmin() + 1:,}. {cause}")
        self._require_independent(sample, outputs[places])
        return outputs, rows

    def _outputs(self, rows: NewRows, plan: Plan | None = None, reader: NewReader | None = None) -> Array:
        plan = plan or copied(self._plan)
        try:
            with np.errstate(all="ignore"):
                outputs = self._scorer.outputs(plan, NewSource(reader or NewReader(rows), len(rows)))
        except AttributeError as error:
            if error.obj is not plan:
                raise
            raise PlanError(
                f"The plan's scores depend on self.{error.name}, which each node has from its own training rows, and "
                f"which is no part of the model. {_USE_A_PREPROCESSOR}"
            ) from None
        if len(outputs) != len(rows):
            raise DataError(
                "The plan's `data` does not give one item for each row, so the scores cannot be matched with the "
                "rows. If it drops rows with gaps, leave out the outcome's column, and the rows with other gaps."
            )
        return outputs

    def _with_stand_ins(self, sample: NewRows) -> tuple[NewRows, NewReader]:
        """The first stand-ins with which the plan scores the sample, and the reader that it has used."""
        names, failures, unsound = [column.name for column in schema(self._description)], [], []
        for choice in range(self._choices(sample, names)):
            reader = NewReader(tried := sample.choosing(names, choice))
            try:
                if np.isfinite(self._outputs(tried, reader=reader)).any():
                    return tried, reader
                unsound.append((tried, reader))
            except Exception as error:
                if isinstance(error, FedmqError) and not reader.has_given_a_frame:
                    raise
                failures.append(error)
        if not sample.absent or not reader.has_given_a_frame or isinstance(next(iter(failures), None), FedmqError):
            if failures:
                raise failures[0]
            return unsound[0]
        absent = dict.fromkeys(source for sources in sample.absent.values() for source in sources)
        raise DataError(
            f"The plan cannot score these rows, which lack the column {listed(map(repr, absent))}. Add what it needs "
            "of those, and look for gaps and new labels in the others."
        ) from next(iter(failures), None)

    def _needed_among_absent(self, sample: NewRows) -> list[str]:
        """Those whose stand-in moves a score. The columns that the plan does not name are tried together."""
        source, expected = self._description.setup.source, self._outputs(sample)
        words = set(map(name_key, [*literals.quoted(source), *literals.attributes(source)]))
        named = [name for name in sample.absent if name_key(name) in words]
        needed = [name for name in named if name in self._description.inputs.files]
        groups = [[name] for name in named if name not in needed] + [[one for one in sample.absent if one not in named]]
        while groups:
            if not (group := groups.pop(0)) or not self._moves(sample, group, expected):
                continue
            if len(group) == 1 or len(needed) > 12:  # A message names no more.
                needed += group
            else:
                groups[:0] = [group[: len(group) // 2], group[len(group) // 2 :]]
        return needed

    def _moves(self, sample: NewRows, names: list[str], expected: Array) -> bool:
        for choice in range(self._choices(sample, names)):
            try:
                outputs = self._outputs(sample.choosing(names, choice))
            except Exception:  # An outcome may take only a few values.
                continue
            if not self._agree(outputs, expected):
                return True
        return False

    def _choices(self, sample: NewRows, names: list[str]) -> int:
        wanted = set(names)
        return max(len(sample.stand_ins(column)) for column in schema(self._description) if column.name in wanted)

    def _require_independent(self, sample: NewRows, expected: Array) -> None:
        """A row's score must be the same in another order, in other company, and whatever a node has trained on."""
        backwards = np.arange(len(sample))[::-1]
        some = backwards[: math.ceil(len(sample) / 2)]
        trained: Any = copied(self._plan)
        try:
            trained.data(NewSource(NewReader(sample), len(sample), training=True))
        except Exception:  # Training may need more than these rows and their stand-ins.
            trained = None
        for places, plan in ((backwards, None), (some, None), (some, trained)):
            if not self._agree(self._outputs(sample.subset(places), plan), expected[places]):
                raise PlanError(
                    "The plan gives a row another score among other rows, so it cannot score new patients. Its `data` "
                    f"takes a mean or the like, sorts the rows, or draws at random. {_USE_A_PREPROCESSOR}"
                )

    def _agree(self, first: Array, second: Array) -> bool:
        """The size of a batch can move the last digits."""
        tolerance = self._scorer.precision * (1 + np.abs(second[np.isfinite(second)]).max(initial=0))
        return first.shape == second.shape and np.allclose(first, second, 0, tolerance, equal_nan=True)


def wanted_columns(description: Description) -> list[str]:
    """All that a model could read of new patients."""
    names = [column.name for column in schema(description)]
    if description.derivations:
        from fedmq.shared.models import deriving  # It loads DuckDB.

        names += deriving.sources(description)
    return list(dict.fromkeys(names))


def _scorer(plan: Any, description: Description, weights: Weights) -> Scorer:
    if description.setup.framework == "torch":
        from fedmq.shared.models.torch_scorer import TorchScorer

        return TorchScorer(plan, description, weights)
    from fedmq.shared.models.sklearn_scorer import SklearnScorer

    return SklearnScorer(plan, description, weights)


def _weights(path: Path, description: Description) -> Weights:
    if description.setup.framework == "torch":
        from fedmq.shared.models import torch_scorer

        return torch_scorer.read(path)
    from fedmq.shared.models import sklearn_scorer

    return sklearn_scorer.read(path)


def _with_own_imports(source: str) -> str:
    """In an export this package has another name, and the plan's imports of fedmq must lead to it."""
    if (package := __name__.partition(".")[0]) == "fedmq":
        return source
    source = re.sub(r"(?m)^(\s*import) fedmq(\.optim)?$", r"\1 fedmq as fedmq", source)
    return re.sub(r"(?m)^(\s*(?:import|from)) fedmq\b", rf"\1 {package}", source)
