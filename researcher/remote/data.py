"""Handles on a dataset that stays on its node. They yield pointers to private tensors."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

from fedmq.researcher.remote.kind import Operation
from fedmq.researcher.remote.pointer import Location, reachable
from fedmq.shared import checks
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde.codec import Recordable
from fedmq.shared.serde.messages import DatasetHandle, LoaderHandle


class RemoteDataset(Recordable):
    """A dataset that stays on its node, made by `node.dataset(name)`. Indexing it gives pointers to private tensors.

    The index is a row's number, a slice of rows, or a column's name. A table's row is its numeric columns, as float32.
    `len` is the number of rows, and `data_type` is "table", "arrays" or "images".

    >>> ward = pd.DataFrame({"age": [61.0, 47.0, 75.0], "sick": [1, 0, 1]})
    >>> dataset = fedmq.VirtualNode("lyon", datasets={"ward": ward}).dataset("ward")
    >>> len(dataset), dataset[:2].shape, dataset["age"].shape
    (3, torch.Size([2, 2]), torch.Size([3]))
    """

    def __init__(self, location: Location | str, handle: DatasetHandle) -> None:
        self.location = location
        self.name = handle.name
        self.data_type = handle.data_type
        self.target = handle.target
        self._handle = handle

    def __len__(self) -> int:
        return self._handle.rows

    def __getitem__(self, index: int | slice | str) -> Any:
        """A row, several rows, or the column of that name."""
        if isinstance(index, bool) or not isinstance(index, Integral | slice | str):
            raise ConfigError(f"A dataset is indexed by an integer, a slice or a column's name, not {index!r}.")
        if not isinstance(index, slice | str) and not -len(self) <= index < len(self):
            raise IndexError(f"The dataset has {len(self)} rows, so there is no row {index}.")
        return _call(self, "dataset.read", index)

    def loader(self, batch_size: int = 1, shuffle: bool = False, drop_last: bool = False) -> "RemoteDataLoader":
        """A `RemoteDataLoader`, to go through the rows in batches. The arguments are those of torch's `DataLoader`."""
        return RemoteDataLoader(self, batch_size, shuffle=shuffle, drop_last=drop_last)

    def __repr__(self) -> str:
        return f"<RemoteDataset {self.name} on {self._handle.location}: {self.data_type}, {len(self):,} rows>"

    def as_record(self) -> DatasetHandle:
        """The record that `serialize` writes for this handle."""
        return self._handle


class RemoteDataLoader(Recordable):
    """Goes through a `RemoteDataset` in batches, each a pointer or a tuple of pointers. `len` counts the batches.

    With `shuffle`, the node draws a new order of the rows for each pass, and does not reveal it. With `drop_last`, a
    last batch of fewer than `batch_size` rows is left out.

    >>> ward = pd.DataFrame({"age": [61.0, 47.0, 75.0], "sick": [1, 0, 1]})
    >>> dataset = fedmq.VirtualNode("lyon", datasets={"ward": ward}).dataset("ward", target="sick")
    >>> for features, labels in fedmq.RemoteDataLoader(dataset, batch_size=2, shuffle=True):
    ...     print(features.shape, labels.shape)
    torch.Size([2, 1]) torch.Size([2])
    torch.Size([1, 1]) torch.Size([1])
    """

    def __init__(
        self, dataset: RemoteDataset, batch_size: int = 1, shuffle: bool = False, drop_last: bool = False
    ) -> None:
        if not isinstance(dataset, RemoteDataset):
            raise ConfigError(f"A RemoteDataLoader needs a RemoteDataset, not {type(dataset).__name__}.")
        checks.count("batch_size", batch_size)
        self.dataset = dataset
        self.batch_size = int(batch_size)
        self.shuffle = bool(shuffle)
        self.drop_last = bool(drop_last)

    def __len__(self) -> int:
        full_batches, rest = divmod(len(self.dataset), self.batch_size)
        return full_batches + 1 if rest and not self.drop_last else full_batches

    def __iter__(self) -> Iterator[Any]:
        # The node keeps a shuffled order, and gives us only a key that names it.
        order_key = [_call(self.dataset, "dataset.shuffle")] if self.shuffle else []
        for start in range(0, len(self) * self.batch_size, self.batch_size):
            yield _call(self.dataset, "dataset.read", slice(start, start + self.batch_size), *order_key)

    def __repr__(self) -> str:
        return f"<RemoteDataLoader of {len(self):,} batches from {self.dataset!r}>"

    def as_record(self) -> LoaderHandle:
        """The record that `serialize` writes for this loader."""
        return LoaderHandle(self.dataset.as_record(), self.batch_size, shuffle=self.shuffle, drop_last=self.drop_last)


def _call(dataset: RemoteDataset, operator: str, *args: object) -> Any:
    node = reachable(dataset.location, "handle")
    return node.commands.call(Operation(operator, (dataset.as_record(), *args)))
