"""One researcher's objects on one node, each with its rule, its share of the quota and its lease."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fedmq.shared.errors import NO_OBJECT, ObjectNotFoundError, PolicyError
from fedmq.shared.objects import trees
from fedmq.shared.serde.messages import EVERYONE

_OVERHEAD = 512  # bytes that an entry takes beside its tensors, so that empty ones count too


@dataclass(slots=True)
class Entry:
    """`steps` has a bit for each private operation that led here. An `array` was put from NumPy, and returns so."""

    value: Any
    name: str
    attrs: Mapping[str, str]
    tags: Sequence[str] = ()
    description: str = ""
    readers: Sequence[str] = ()
    array: bool = False
    steps: int = 0
    size: int = 0
    used: float = 0.0
    serial: int = field(default_factory=itertools.count().__next__)  # Unlike an id, it is never used again.


class ObjectStore:
    def __init__(self, owner: str) -> None:
        self.owner, self.size = owner, 0
        self.quota = self.lease = float("inf")
        self._entries: dict[int, Entry] = {}  # least recently used first

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, id: int) -> Entry:
        if (entry := self._entries.pop(id, None)) is None:
            raise ObjectNotFoundError(NO_OBJECT.format(id))
        self._entries[id], entry.used = entry, time.monotonic()
        return entry

    def put(self, id: int, entry: Entry) -> None:
        entry.size, entry.used = _OVERHEAD + _size(entry.value), time.monotonic()
        replaced = self._entries[id].size if id in self._entries else 0
        if self.size - replaced + entry.size > self.quota:
            raise PolicyError(f"Your objects would take more than max_objects_mib, {self.quota / 2**20:,.0f}.")
        self._entries.pop(id, None)
        self._entries[id] = entry
        self.size += entry.size - replaced

    def remove(self, id: int) -> None:
        if entry := self._entries.pop(id, None):
            self.size -= entry.size

    def expire(self) -> None:
        oldest = time.monotonic() - self.lease
        while self._entries and self._entries[first := next(iter(self._entries))].used < oldest:
            self.remove(first)

    def allows(self, entry: Entry, requesters: Sequence[str]) -> bool:
        return EVERYONE in entry.readers or set(requesters) <= {self.owner, *entry.readers}

    def tagged(self, tags: Sequence[str], requesters: Sequence[str]) -> Iterator[tuple[int, Entry]]:
        wanted = set(tags)
        return ((id, e) for id, e in self._entries.items() if wanted.issubset(e.tags) and self.allows(e, requesters))


def _size(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, list | tuple | dict):
        return sum(16 + _size(leaf) for leaf in trees.leaves(value))
    return len(value) if isinstance(value, str | bytes) else 0
