"""Boosted trees or a fitted estimator, as an export and a node score with them. No researcher's code runs."""

from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from fedmq.shared.algorithms import built_in
from fedmq.shared.algorithms.learned import Learned
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.data.table import Table
from fedmq.shared.errors import DataError, ProtocolError
from fedmq.shared.models import scorer
from fedmq.shared.models.description import Description
from fedmq.shared.models.model import Model
from fedmq.shared.models.new_rows import NewRows
from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import Weights

_JSON = "model.json"


def as_weights(model: Learned) -> Weights:
    """So that it is stored and delivered as any model is."""
    return {_JSON: np.frombuffer(model.as_json().encode(), np.uint8)}


class BuiltInModel(Model):
    model: Learned

    def __init__(self, description: Description, weights: Path) -> None:
        super().__init__(description)
        model = built_in.restored(load_file(weights).get(_JSON, np.zeros(0)).tobytes().decode(errors="replace"))
        if not isinstance(model, Learned):
            raise ProtocolError("A model is malformed.")
        self.model = model

    def outputs(self, rows: pd.DataFrame) -> Array:
        return self.model.margins(self._rows(self._table(rows)))

    def scores(self, table: Table) -> scorer.Columns:
        model = self.model
        values = model.response(model.linear(self._rows(table)))
        match model.family:
            case "binomial":
                return scorer.of_classes(np.column_stack([1 - values, values]), model.classes)
            case "multinomial":
                return scorer.of_classes(values, model.classes)
            case "components":
                return scorer.named("component", values)
            case "clusters":
                return {"cluster": values.astype(np.int64)}
        return {"prediction": values}

    def _rows(self, table: Table) -> Rows:
        if not table.rows:
            raise DataError("There are no rows to score.")
        new = NewRows.of(table, self._description)
        new.require([name for name in new.absent if name in self._description.inputs.features])
        self.model.require_known(rows := Rows.of(new.table))
        return rows
