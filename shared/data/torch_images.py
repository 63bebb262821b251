"""A folder of images as a torch Dataset."""

from collections.abc import Callable

import torch

from fedmq.shared.data import images
from fedmq.shared.data.table import Table
from fedmq.shared.serde.tensors import Array


class Images(torch.utils.data.Dataset[tuple[object, int]]):
    def __init__(
        self,
        table: Table,
        rows: Array,
        labels: Array,
        transform: Callable[[torch.Tensor], object] | None,
        channels: int | None,
    ) -> None:
        self._table, self._rows, self._transform, self._channels = table, rows, transform, channels
        self.targets: list[int] = labels.tolist()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[object, int]:
        image = torch.from_numpy(images.load(self._table, self._rows[index], self._channels))
        return self._transform(image) if self._transform else image, self.targets[index]
