"""What a plan's `data` hook is given: one side of the split, read alike on every node."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedmq.shared.data.reader import Names, Reader, as_list
from fedmq.shared.data.table import IMAGES
from fedmq.shared.errors import DataError
from fedmq.shared.serde.tensors import Array

if TYPE_CHECKING:
    import pandas as pd
    import torch


class Source:
    """What a plan's `data` hook is given: one node's rows, for training or for evaluation.

    `training` says which, and `len(source)` is the number of rows. Columns and labels have the cohort's order and
    spelling, and the experiment's preprocessing has been applied.

    Example:
        def data(self, source):
            return source.tensors(target="disease", features=["age", "cholesterol"])
    """

    def __init__(self, reader: Reader, rows: Array, training: bool, path: str | None) -> None:
        self.training = training
        self._reader = reader
        self._rows = rows
        self._path = path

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
        return self._reader.frame(self._rows)

    def arrays(self, target: Names, features: Names | None = None) -> tuple[Array, Array]:
        """The rows as `(X, y)` in NumPy. X is float64, and a text target stays text.

        Args:
            target: The column to predict. With a list of columns, y has a column for each.
            features: The columns of X. The default is all but the targets and the identifier.

        Raises `DataError` for missing values, and for a feature that is text or a date.
        """
        targets = as_list(target)
        columns = [self._reader.target(self._rows, name, numbered=False) for name in targets]
        return self._reader.features(self._rows, targets, features, np.float64), _joined(columns, target)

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

        targets = as_list(target)
        y = _joined([self._reader.target(self._rows, name, numbered=True) for name in targets], target)
        x = torch.from_numpy(self._reader.features(self._rows, targets, features, np.float32))
        dtype = dtype or (torch.int64 if y.dtype == np.int64 else torch.float32)
        return torch.utils.data.TensorDataset(x, torch.from_numpy(y).to(dtype))

    def images(
        self, transform: "Callable[[torch.Tensor], object] | None" = None, channels: int | None = None
    ) -> "torch.utils.data.Dataset[tuple[object, int]]":
        """A folder of images as a `Dataset` of `(image, label)`. A label is the number of the image's class.

        Args:
            transform: A function of each image, which it gets as a float32 tensor from 0 to 1, channels first.
            channels: 1 for grey, or 3 for colour. The default is 3 if any of this node's images is in colour.

        Each image is read from its file when it is used.
        """
        from fedmq.shared.data.images import LABEL
        from fedmq.shared.data.torch_images import Images

        if self._reader.table.data_type != IMAGES or channels not in (None, 1, 3):
            raise DataError("source.images() needs a dataset that is a folder of images, and 1 or 3 channels.")
        labels = self._reader.target(self._rows, LABEL, numbered=True)
        return Images(self._reader.table, self._rows, labels, transform=transform, channels=channels)


def _joined(columns: list[Array], target: Names) -> Array:
    return columns[0] if isinstance(target, str) else np.column_stack(columns)
