"""A model that scores raw rows, whether a plan has trained it or fedmq itself has fitted it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import pandas as pd

from fedmq.shared.data.table import Table
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.models import frames
from fedmq.shared.models.description import Description
from fedmq.shared.models.scorer import Columns
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed


class Model(ABC):
    """`model` is the torch module, the estimator, or a built-in model's trees or coefficients."""

    model: Any

    def __init__(self, description: Description) -> None:
        if description.is_by_site and description.site not in description.inputs.sites:
            raise ConfigError(
                f"A column of this model is derived by site, for {listed(description.inputs.sites)}. Say whose rows "
                f"yours are like, in an export, as in `load(site={next(iter(description.inputs.sites), '')!r})`."
            )
        self._description = description

    def predict(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The prediction and the probabilities of each row, under the index of `rows`.

        The outcome may be left out. For images or scans, a column has the path of each file.
        """
        return pd.DataFrame(self.scores(self._table(rows)), rows.index)

    @abstractmethod
    def outputs(self, rows: pd.DataFrame) -> Array:
        """What the model itself gives for each row, such as its logits, or the map of a segmentation."""

    @abstractmethod
    def scores(self, table: Table) -> Columns: ...

    def _table(self, rows: pd.DataFrame) -> Table:
        if not isinstance(rows, pd.DataFrame):
            raise ConfigError(f"The rows must be a DataFrame, with its columns' names, not a {type(rows).__name__}.")
        wanted = wanted_columns(self._description)
        if not (table := frames.as_table(rows, self._description, wanted)).columns:
            raise DataError(f"The rows have none of the model's columns: {listed(wanted)}.")
        if orientation := self._description.inputs.orientation:
            _require_orientation(table, self._description.inputs.files, orientation)
        return table


def wanted_columns(description: Description) -> list[str]:
    """All that a model could read of new patients."""
    names = list(description.inputs.features or (column.name for column in description.schema))
    if description.derivations:
        from fedmq.shared.models import deriving  # It loads DuckDB.

        names += deriving.sources(description, names)
    return list(dict.fromkeys(names))


def _require_orientation(table: Table, columns: Sequence[str], wanted: str) -> None:
    """A node turns its scans as it reads them. An export is given their paths."""
    import nibabel

    for path in (path for name in columns if name in table.columns for path in table.columns[name].categories):
        if (own := "".join(map(str, nibabel.aff2axcodes(nibabel.load(path).affine)))) != wanted:
            raise DataError(f"{path} is in the orientation {own}, and the model takes {wanted}. Turn it first.")
