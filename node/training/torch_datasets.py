"""Joining and comparing the datasets that a `TorchPlan` makes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import ConcatDataset, TensorDataset

from fedmq.shared.serde.tensors import Array


class MapStyle(Protocol):
    """What a plan's `data` returns. It need not be a torch `Dataset`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: Any, /) -> object: ...


def joined(parts: Sequence[Any]) -> MapStyle:
    """Tensors of one shape and type become one TensorDataset, from which batches are many times faster to take."""
    parts = [part for part in parts if len(part)]
    if not parts:
        return []
    if all(type(part) is TensorDataset for part in parts) and len(set(map(_outline, parts))) == 1:
        return TensorDataset(*map(torch.cat, zip(*(part.tensors for part in parts), strict=True)))
    return ConcatDataset(parts)


def numbers_in(item: object) -> Iterator[Array]:
    """The numeric parts of one row, each flat."""
    if isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from numbers_in(part)
    elif isinstance(item, torch.Tensor):
        yield item.detach().to_dense().cpu().double().numpy().ravel()
    elif (array := np.asarray(item)).dtype.kind in "biuf":
        yield array.astype(np.float64).ravel()


def _outline(part: TensorDataset) -> tuple[tuple[torch.Size, torch.dtype], ...]:
    return tuple((tensor.shape[1:], tensor.dtype) for tensor in part.tensors)
