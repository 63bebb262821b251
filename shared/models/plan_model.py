"""A trained model that scores raw rows, by the plan's own `data` and `predict`."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fedmq.shared.data import literals
from fedmq.shared.data.table import Table
from fedmq.shared.errors import ConfigError, DataError, PlanError
from fedmq.shared.models import folder
from fedmq.shared.models.description import Description
from fedmq.shared.models.model import Model
from fedmq.shared.models.new_rows import NewRows
from fedmq.shared.models.probing import Probing
from fedmq.shared.models.scorer import Columns, Scorer
from fedmq.shared.plans import loading
from fedmq.shared.plans.plan import copied, set_context
from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import Weights

_TRAINING_HOOKS = ("loss", "optimizer", "step", "train_round")


class PlanModel(Model):
    """Its `model` takes what the plan's `data` makes of the rows."""

    def __init__(self, description: Description, weights: Weights, assets: Mapping[str, Path]) -> None:
        super().__init__(description)
        setup = description.setup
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
    def load(cls, path: Path, description: Description) -> Self:
        names = (asset.path.split("/")[:2] for asset in description.setup.assets)
        assets = {parts[0]: path.joinpath(folder.ASSETS, *parts) for parts in names}
        return cls(description, _weights(path / folder.WEIGHTS, description), assets)

    def outputs(self, rows: pd.DataFrame) -> Array:
        with self._scored(self._table(rows)) as (outputs, _):
            return outputs

    def scores(self, table: Table) -> Columns:
        with self._scored(table) as (outputs, rows):
            if sum(length > 1 for length in outputs.shape[1:]) > 1:
                raise ConfigError(
                    f"The model gives an array of the shape {outputs.shape[1:]} for each row, which a table of scores "
                    "cannot hold. Take those from the exported model's `outputs`."
                )
            with np.errstate(all="ignore"):  # A stand-in may be outside of a logarithm's domain.
                return self._scorer.columns(copied(self._plan), outputs.reshape(len(rows), -1), rows.subset([0]))

    @contextmanager
    def _scored(self, table: Table) -> Iterator[tuple[Array, NewRows]]:
        if not table.rows:
            raise DataError("There are no rows to score.")
        with ExitStack() as stack:
            has_files = bool(self._description.inputs.files)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory())) if has_files else None
            yield Probing(self._plan, self._scorer).outputs(NewRows.of(table, self._description, scratch))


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
