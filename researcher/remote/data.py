"""Handles on a dataset that stays on its node. What they yield are pointers to private tensors."""

from collections.abc import Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any

from fedmq.researcher.remote.kind import Operation
from fedmq.shared import checks
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde.messages import DatasetHandle, LoaderHandle

if TYPE_CHECKING:
    from fedmq.researcher.remote.node import Node


class RemoteDataset:
    """Made by `node.dataset(name)`. `data_type` is "table", "arrays" or "images"."""

    def __init__(self, location: "Node | str", handle: DatasetHandle) -> None:
        self.location, self._handle = location, handle
        self.name, self.data_type, self.target = handle.name, handle.data_type, handle.target

    def __len__(self) -> int:
        return self._handle.rows

    def __getitem__(self, index: int | slice | str) -> Any:
        """A row, several rows, or the column of that name."""
        if isinstance(index, bool) or not isinstance(index, Integral | slice | str):
            raise ConfigError(f"A dataset is indexed by an integer, a slice or a column's name, not {index!r}.")
        if not isinstance(index, slice | str) and not -len(self) <= index < len(self):
            raise IndexError(f"The dataset has {len(self)} rows, so no row {index}.")
        return self._call("read", index)

    def loader(self, batch_size: int = 1, shuffle: bool = False, drop_last: bool = False) -> "RemoteDataLoader":
        return RemoteDataLoader(self, batch_size, shuffle, drop_last)

    def __repr__(self) -> str:
        return f"<RemoteDataset {self.name} on {self._handle.location}: {self.data_type}, {len(self):,} rows>"

    def _call(self, name: str, *args: Any) -> Any:
        if isinstance(self.location, str):
            raise ConfigError(
                f"This handle only knows the name {self.location!r}. Deserialize it with `at=federation`."
            )
        return self.location._call(Operation(f"dataset.{name}", (self._handle, *args)))

    def _record(self) -> DatasetHandle:
        return self._handle


class RemoteDataLoader:
    """With `shuffle`, the node draws a new order for each pass, and keeps it to itself."""

    def __init__(
        self, dataset: RemoteDataset, batch_size: int = 1, shuffle: bool = False, drop_last: bool = False
    ) -> None:
        if not isinstance(dataset, RemoteDataset):
            raise ConfigError(f"A RemoteDataLoader needs a RemoteDataset, not {type(dataset).__name__}.")
        checks.count("batch_size", batch_size)
        self.dataset, self.batch_size = dataset, int(batch_size)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)

    def __len__(self) -> int:
        return (len(self.dataset) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def __iter__(self) -> Iterator[Any]:
        order = [self.dataset._call("shuffle")] if self.shuffle else []
        for start in range(0, len(self) * self.batch_size, self.batch_size):
            yield self.dataset._call("read", slice(start, start + self.batch_size), *order)

    def __repr__(self) -> str:
        return f"<RemoteDataLoader of {len(self):,} batches from {self.dataset!r}>"

    def _record(self) -> LoaderHandle:
        return LoaderHandle(self.dataset._record(), self.batch_size, self.shuffle, self.drop_last)
