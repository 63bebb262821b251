"""What a plan's `data` hook is given: one side of the split, read alike on every node."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedmq.shared.data import literals, spelling
from fedmq.shared.data.recipe import Recipe
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.table import DATE, IMAGES, INTEGER, TEXT, Series, Table
from fedmq.shared.errors import DataError
from fedmq.shared.serde.messages import Setup
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

if TYPE_CHECKING:
    import pandas as pd
    import torch

Names = str | Sequence[str]


class Source:
    """What a plan's `data` hook is given: one node's rows, for training or for evaluation.

    `training` says which, and `len(source)` is the number of rows. Columns and labels have the cohort's order and
    spelling, and the experiment's preprocessing has been applied.

    Example:
        def data(self, source):
            return source.tensors(target="disease", features=["age", "cholesterol"])
    """

    def __init__(self, table: Table, rows: Array, training: bool, setup: Setup, path: str | None) -> None:
        self.training = training
        self._raw = table  # before preprocessing
        self._rows = rows
        self._setup = setup
        self._path = path
        recipe = Recipe(**setup.recipe or {})
        self._table = recipe.table(table) if setup.recipe else table
        self._types = Spelled({column.name: column.type for column in recipe.columns(setup.columns)})
        self._targets: dict[str, str] = {}  # the type of each target that the plan has asked for

    def __len__(self) -> int:
        """The number of rows."""
        return len(self._rows)

    @property
    def path(self) -> Path:
        """The registered file, or a folder with the dataset's images or scans, for a plan's own reader. Read-only.

        Raises `DataError` with `holdout`, `where` or `dp`, and for a file that holds more than its owner has opened.
        """
        if self._path is None:
            raise DataError(
                "source.path is not available with `holdout`, `where` or `dp`, for a DataFrame, or where the file has "
                "more than the owner opened, such as hidden columns, skipped lines or a workbook's other parts. "
                "Use source.frame(), source.arrays() or source.tensors()."
            )
        return Path(self._path)

    def frame(self) -> "pd.DataFrame":
        """The rows as a DataFrame. For scans, it has a row for each participant and a path for each modality.

        A label that the plan compares with, by `==`, `isin` or `map`, is spelled as the plan spells it. So
        `frame.outcome == "yes"` also holds where a site wrote YES.
        """
        import pandas as pd

        columns = self._table.columns
        # From this node's spelling of each name to the cohort's. Columns that only this node has come last.
        agreed = {columns.own(name): name for name in self._types if name in columns}
        names = agreed | {name: name for name in columns if name not in agreed}
        written = literals.compared(self._setup.source)
        values = {name: _respelled(columns[own], written).plain(self._rows) for own, name in names.items()}
        return pd.DataFrame({name: list(array) if array.ndim > 1 else array for name, array in values.items()})

    def arrays(self, target: Names, features: Names | None = None) -> tuple[Array, Array]:
        """The rows as `(X, y)` in NumPy. X is float64, and a text target stays text.

        Args:
            target: The column to predict. With a list of columns, y has a column for each.
            features: The columns of X. The default is all but the targets and the identifier.

        Raises `DataError` for missing values, and for a feature that is text or a date.
        """
        targets = _names(target)
        columns = [self._target(name, numbered=False) for name in targets]
        return self._features(targets, features, np.float64), _joined(columns, target)

    def tensors(
        self, target: Names, features: Names | None = None, dtype: "torch.dtype | None" = None
    ) -> "torch.utils.data.TensorDataset":
        """The rows as a `TensorDataset` of `(X, y)`. X is float32, and a text target becomes the numbers of its labels.

        Args:
            target: The column to predict. With a list of columns, y has a column for each.
            features: The columns of X. The default is all but the targets and the identifier.
            dtype: The dtype of y. The default is int64 if the target is integer or text on every node, else float32.

        Raises `DataError` for missing values, and for a feature that is text or a date.
        """
        import torch

        targets = _names(target)
        y = _joined([self._target(name, numbered=True) for name in targets], target)
        x = torch.from_numpy(self._features(targets, features, np.float32))
        dtype = dtype or (torch.int64 if y.dtype == np.int64 else torch.float32)
        return torch.utils.data.TensorDataset(x, torch.from_numpy(y).to(dtype))

    def images(
        self, transform: "Callable[[torch.Tensor], Any] | None" = None, channels: int | None = None
    ) -> "torch.utils.data.Dataset[tuple[Any, int]]":
        """A folder of images as a `Dataset` of `(image, label)`. A label is the number of the image's class.

        Args:
            transform: A function of each image, which it gets as a float32 tensor from 0 to 1, channels first.
            channels: 1 for grey, or 3 for colour. The default is 3 if any of this node's images is in colour.

        Each image is read from its file when it is used.
        """
        from fedmq.shared.data.images import LABEL
        from fedmq.shared.data.torch_images import Images

        if self._table.data_type != IMAGES or channels not in (None, 1, 3):
            raise DataError("source.images() needs a dataset that is a folder of images, and 1 or 3 channels.")
        labels = self._target(LABEL, numbered=True)
        return Images(self._table, self._rows, labels, transform=transform, channels=channels)

    def _require(self, names: list[str]) -> None:
        """Raise unless the table has these columns.

        The error quotes a name only if the cohort has it or the plan's text spells it. A name that the plan computed
        could be a patient's value, given by mistake.
        """

        def may_quote(name: object) -> bool:
            return isinstance(name, str) and (name in self._types or name in literals.quoted(self._setup.source))

        absent = [name for name in names if name not in self._table.columns]
        if not all(map(may_quote, absent)):
            raise DataError("The plan asks for a column that the dataset does not have.", private=listed(absent))
        self._table.require(absent)

    def _features(self, targets: list[str], features: Names | None, dtype: type[np.floating[Any]]) -> Array:
        excluded = {self._types.own(name) for name in (*targets, self._table.identifier)}
        others = [name for name in self._types if name not in excluded]
        names = others if features is None else _names(features)
        if not names:
            raise DataError("There are no columns left to be features.")
        self._require(names)
        columns = [self._table.columns[name] for name in names]
        shapes = [series.values.shape[1:] for series in columns]
        widths = [int(np.prod(shape)) for shape in shapes]
        x = np.empty((len(self), sum(widths)), dtype)
        for name, series, start, width in zip(names, columns, np.cumsum([0, *widths]), widths, strict=False):
            if series.type in (TEXT, DATE):
                raise DataError(f"The feature {name!r} is {series.type}. {_REMEDY}")
            values = series.values[self._rows]
            if not np.isfinite(values).all():
                raise DataError(f"The feature {name!r} has missing or infinite values. {_REMEDY}")
            x[:, start : start + width] = values.reshape(len(self), width)
        if len(names) == 1 and shapes[0]:  # A single column of arrays keeps their shape.
            return x.reshape(len(self), *shapes[0])
        return x

    def _target(self, name: str, numbered: bool) -> Array:
        self._require([name])
        series = self._table.columns[name]
        kind = self._types.get(name, series.type)
        if series.type == DATE or (series.type == TEXT) != (kind == TEXT):
            raise DataError(f"The target {name!r} is {series.type} here. It must be numbers on every node, or text.")
        self._targets[self._types.own(name)] = series.type
        if self._raw.columns.get(name, series).missing(self._rows).any():  # An outcome is never imputed.
            raise DataError(f"The target {name!r} has missing values. Leave those rows out with `cohort.where`.")
        if series.type == TEXT:
            return self._labelled(name, numbered)
        values = series.values[self._rows]
        if kind == INTEGER and (series.type == INTEGER or series.whole):
            return values.astype(np.int64)
        return values if values.dtype == bool else values.astype(np.float64)

    def _labelled(self, name: str, numbered: bool) -> Array:
        """Each row's label in the cohort's spelling, or its number."""
        series, labels = self._table.columns[name], self._setup.labels
        # Until the nodes have told each other their labels, each has its own.
        agreed = Spelled(labels.categories).get(name, ()) if labels else series.categories
        numbers = Spelled({label: number for number, label in enumerate(agreed)})
        number_by_category = np.array([numbers.get(label, -1) for label in series.categories], np.int64)
        y = number_by_category[series.values[self._rows]]
        unknown = y < 0
        if not numbered:
            spelled = np.array([*agreed, None], object)[y]
            return np.where(unknown, series.plain(self._rows), spelled)
        if unknown.any():
            raise DataError(UNKNOWN_LABEL.format(f"The target {name!r}"))
        return y


UNKNOWN_LABEL = (
    "{} has a label that this run does not know. Either no node that started the run has it, or each has it in "
    "fewer rows than its min_cell, and so kept its name back."
)
_REMEDY = "Leave it out with `features=[...]`, or give the experiment a fedmq.Preprocessor."


def _respelled(series: Series, written: list[str]) -> Series:
    """A text column with its labels spelled as in `written`, wherever one of those is the same label."""
    if series.type != TEXT or not written:
        return series
    labels = spelling.like(series.categories, written)
    return series if labels == series.categories else Series(TEXT, series.values, json.dumps(labels))


def _names(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _joined(columns: list[Array], target: Names) -> Array:
    return columns[0] if isinstance(target, str) else np.column_stack(columns)
