"""A folder of images as a torch Dataset."""

from collections.abc import Callable
from typing import Any

import torch

from fedmq.shared.data import images
from fedmq.shared.data.table import Table
from fedmq.shared.serde.tensors import Array


class Images(torch.utils.data.Dataset[tuple[Any, int]]):
    def __init__(
        self, table: Table, rows: Array, labels: Array, transform: Callable[[Any], Any] | None, channels: int | None
    ) -> None:
        self._table, self._rows, self._transform, self._channels = table, rows, transform, channels
        self.targets: list[int] = labels.tolist()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image = torch.from_numpy(images.load(self._table, self._rows[index], self._channels))
        if self._transform:
            image = self._transform(image)
        return image, self.targets[index]
