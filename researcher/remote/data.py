"""Handles on a dataset that stays on its node. They yield pointers to private tensors."""

from collections.abc import Iterator, Mapping, Sequence
from contextvars import Context
from numbers import Integral
from types import UnionType
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import DataLoader

from fedmq.researcher.remote import layouts
from fedmq.researcher.remote.kind import Operation
from fedmq.researcher.remote.pointer import Location, reachable
from fedmq.shared import checks
from fedmq.shared.data.spelling import Label, name_key
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde.codec import Recordable
from fedmq.shared.serde.messages import DatasetHandle, LoaderHandle


class RemoteDataset(Recordable):
    """A dataset that stays on its node, made by `node.dataset(name)`. Indexing it gives pointers to private tensors.

    The index is a row's number, a list or a slice of those, or a column's name. A table's row is its `columns`, as
    float32. `len` is the number of rows, and `data_type` is "table", "arrays" or "images". A label's number is its
    place in `classes`, if those were given.

    >>> ward = pd.DataFrame({"age": [61.0, 47.0, 75.0], "sick": [1, 0, 1]})
    >>> dataset = fedmq.VirtualNode("lyon", datasets={"ward": ward}).dataset("ward")
    >>> len(dataset), dataset[:2].shape, dataset["age"].shape
    (3, torch.Size([2, 2]), torch.Size([3]))
    """

    def __init__(self, location: Location | str, handle: DatasetHandle, own: layouts.OwnLayout | None = None) -> None:
        self.location = location
        self.name = handle.name
        self.data_type = handle.data_type
        self.target = handle.target
        self.columns = list(handle.features)
        self.classes = list(handle.classes) or None
        self._handle, self._own = handle, own

    def __len__(self) -> int:
        return self._handle.rows

    def __getitem__(self, index: int | list[int] | slice | str) -> Any:
        """A row, several rows, or the column of that name."""
        if not isinstance(index, slice | str):
            for row in index if isinstance(index, list) else [index]:
                self._require_row(row)
        node = reachable(self.location, "handle")
        if self._own and not isinstance(index, str):
            layouts.require_no_rival(node, self._own)
        return node.commands.call(Operation("dataset.read", (self._handle, index)))

    def __getitems__(self, rows: object) -> NoReturn:
        raise ConfigError("torch's DataLoader would stack the rows here, and they are on a node. Use `dataset.loader`.")

    def _require_row(self, row: object) -> None:
        if isinstance(row, bool) or not isinstance(row, Integral):
            raise ConfigError(f"A dataset is indexed by integers, a slice or a column's name, not {row!r}.")
        if int(row) not in range(-len(self), len(self)):
            raise IndexError(f"The dataset has {len(self)} rows, so there is no row {row}.")

    def loader(
        self, batch_size: int = 1, shuffle: bool = False, drop_last: bool = False, seed: int | None = None
    ) -> "RemoteDataLoader":
        """A `RemoteDataLoader`, to go through the rows in batches."""
        return RemoteDataLoader(self, batch_size, shuffle=shuffle, drop_last=drop_last, seed=seed)

    def __repr__(self) -> str:
        return f"<RemoteDataset {self.name} on {self._handle.location}: {self.data_type}, {len(self):,} rows>"

    def as_record(self) -> DatasetHandle:
        """The record that `serialize` writes for this handle."""
        return self._handle


class RemoteDataLoader(Recordable):
    """Goes through a `RemoteDataset` in batches, each a pointer or a tuple of pointers. `len` counts the batches.

    The batches are those of torch's `DataLoader` with the same arguments, and with a generator of that `seed`. So with
    `shuffle` each pass has a new order, and without a `seed` the orders follow `torch.manual_seed`.

    >>> ward = pd.DataFrame({"age": [61.0, 47.0, 75.0], "sick": [1, 0, 1]})
    >>> dataset = fedmq.VirtualNode("lyon", datasets={"ward": ward}).dataset("ward", target="sick")
    >>> for features, labels in fedmq.RemoteDataLoader(dataset, batch_size=2, shuffle=True):
    ...     print(features.shape, labels.shape)
    torch.Size([2, 1]) torch.Size([2])
    torch.Size([1, 1]) torch.Size([1])
    """

    def __init__(
        self,
        dataset: RemoteDataset,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> None:
        if not isinstance(dataset, RemoteDataset):
            raise ConfigError(f"A RemoteDataLoader needs a RemoteDataset, not {type(dataset).__name__}.")
        checks.count("batch_size", batch_size)
        checks.count("seed", seed, least=0, optional=True)
        self.dataset = dataset
        self.batch_size = int(batch_size)
        self.shuffle = bool(shuffle)
        self.drop_last = bool(drop_last)
        self.seed = None if seed is None else int(seed)
        self._rows: DataLoader[int] = DataLoader(
            range(len(dataset)),  # type: ignore[arg-type]
            self.batch_size,
            shuffle=self.shuffle,
            drop_last=self.drop_last,
            collate_fn=list,
            generator=None if self.seed is None else torch.Generator().manual_seed(self.seed),
        )

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        unscoped = Context()  # The order is drawn on this machine, whichever device the caller's scope names.
        batches = unscoped.run(iter, self._rows)
        while rows := unscoped.run(next, batches, None):
            yield self.dataset[rows if self.shuffle else slice(rows[0], rows[-1] + 1)]

    def __repr__(self) -> str:
        return f"<RemoteDataLoader of {len(self):,} batches from {self.dataset!r}>"

    def as_record(self) -> LoaderHandle:
        """The record that `serialize` writes for this loader."""
        return LoaderHandle(
            self.dataset.as_record(), self.batch_size, shuffle=self.shuffle, drop_last=self.drop_last, seed=self.seed
        )


class CohortLoader:
    """Goes through the batches of one node after another's, made by `cohort.loader`. `len` counts them all.

    A batch's `location` is its node. `loaders` has a `RemoteDataLoader` for each node's name, and all of those have
    the same `columns` and `classes`.
    """

    def __init__(self, loaders: Mapping[str, RemoteDataLoader]) -> None:
        self.loaders = dict(loaders)
        first = next(iter(loaders.values())).dataset
        self.columns, self.classes = first.columns, first.classes

    def __len__(self) -> int:
        return sum(map(len, self.loaders.values()))

    def __iter__(self) -> Iterator[Any]:
        for loader in self.loaders.values():
            yield from loader

    def __repr__(self) -> str:
        return f"<CohortLoader of {len(self):,} batches from {', '.join(self.loaders)}>"


def wanted(
    node: str, name: str, target: str | None, features: Sequence[str] | None, classes: Sequence[Label] | None
) -> DatasetHandle:
    """A handle with a user's arguments, checked."""
    if not isinstance(name, str) or not isinstance(target, str | None):
        raise ConfigError("The name of a dataset, and that of its target column, must each be one string.")
    if isinstance(features, set | frozenset) or isinstance(classes, set | frozenset | str):
        raise ConfigError("`features` and `classes` give an order, so each must be a list.")
    columns = _listed(features)
    if features is not None and not _are_distinct([name_key(one) for one in columns], str):
        raise ConfigError("`features` must name one column or more, and each only once.")
    labels = _listed(classes)
    if classes is not None and not (target and _are_distinct(labels, Label)):
        raise ConfigError("`classes` lists the labels of the `target`, which are text or numbers, and each only once.")
    return DatasetHandle(node, name, target=target, features=columns, classes=labels)


def _listed(given: object) -> tuple[Any, ...]:
    """The plain values of a list, an array or an index."""
    values = () if given is None else np.array(given, object).flat
    return tuple(value.item() if isinstance(value, np.generic) else value for value in values)


def _are_distinct(values: Sequence[object], kind: type | UnionType) -> bool:
    return all(isinstance(value, kind) for value in values) and 0 < len(set(values)) == len(values)
