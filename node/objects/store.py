"""One researcher's objects on one node, with who may read each, a quota on their size, and a lease on their age."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fedmq.shared.errors import NO_OBJECT, ObjectNotFoundError, PolicyError
from fedmq.shared.objects import trees
from fedmq.shared.serde.messages import EVERYONE, ObjectMessage, PackedKind

# Bytes that are counted besides the data, so that empty objects also use up the quota.
_OBJECT_OVERHEAD = 512
_LEAF_OVERHEAD = 16


@dataclass(slots=True)
class StoredObject:
    """A value in the store, with its labels and its bookkeeping."""

    value: Any
    name: str
    attrs: Mapping[str, str]
    tags: Sequence[str] = ()
    description: str = ""
    readers: Sequence[str] = ()
    is_array: bool = False  # It was put as a NumPy array. It is kept as a tensor, and handed back as an array.
    reports_gradient: bool = False  # It was put as a tensor. Its owner is told of each new gradient.
    steps: int = 0  # a bit for each operation on private data that led to it (see `StepLog`)
    size: int = 0  # in bytes
    last_used: float = 0.0
    serial: int = field(default_factory=itertools.count().__next__)  # Unlike an id, it is never used again.

    def as_message(self, id: int, content: object) -> ObjectMessage:
        """A message that carries `content` with this object's labels."""
        return ObjectMessage(
            content,
            id,
            tags=tuple(self.tags),
            description=self.description,
            readers=tuple(self.readers),
            name=self.name,
            attrs=dict(self.attrs),
        )


class ObjectStore:
    """Objects by id. `owner` is the researcher, `quota` is in bytes, and `lease` in seconds since an object's use."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.size = 0
        self.quota = float("inf")
        self.lease = float("inf")
        self._objects: dict[int, StoredObject] = {}  # least recently used first

    def __len__(self) -> int:
        return len(self._objects)

    def peek(self, id: int) -> StoredObject | None:
        """The object of that id, if there is one. This does not count as a use."""
        return self._objects.get(id)

    def get(self, id: int) -> StoredObject:
        """The object of that id. Getting it renews its lease."""
        stored = self._objects.pop(id, None)
        if stored is None:
            raise ObjectNotFoundError(NO_OBJECT.format(id))
        stored.last_used = time.monotonic()
        self._objects[id] = stored
        return stored

    def put(self, id: int, stored: StoredObject) -> None:
        """Add an object or replace one, if the quota allows."""
        stored.size = _OBJECT_OVERHEAD + _size(stored.value)
        stored.last_used = time.monotonic()
        replaced_size = self._objects[id].size if id in self._objects else 0
        new_size = self.size - replaced_size + stored.size
        if new_size > self.quota:
            raise PolicyError(
                f"Your objects would take more than this node's max_objects_mib, {self.quota / 2**20:,.0f} MiB."
            )
        self._objects.pop(id, None)
        self._objects[id] = stored
        self.size = new_size

    def remove(self, id: int) -> None:
        """Remove an object, if it is there."""
        if stored := self._objects.pop(id, None):
            self.size -= stored.size

    def expire(self) -> None:
        """Remove the objects that have gone unused for longer than the lease."""
        cutoff = time.monotonic() - self.lease
        while self._objects:
            id, oldest = next(iter(self._objects.items()))
            if oldest.last_used >= cutoff:
                break
            self.remove(id)

    def allows(self, stored: StoredObject, requesters: Sequence[str]) -> bool:
        """Whether every one of the requesters may get the object."""
        return EVERYONE in stored.readers or set(requesters) <= {self.owner, *stored.readers}

    def reporting(self) -> list[tuple[int, StoredObject]]:
        """The objects that report their gradients, each with its id."""
        return [(id, stored) for id, stored in self._objects.items() if stored.reports_gradient]

    def tagged(self, tags: Sequence[str], requesters: Sequence[str]) -> Iterator[tuple[int, StoredObject]]:
        """The objects that have all the tags and that the requesters may get, each with its id."""
        wanted = set(tags)
        for id, stored in self._objects.items():
            if wanted.issubset(stored.tags) and self.allows(stored, requesters):
                yield id, stored


def _size(value: object) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, list | tuple | dict):
        return sum(_LEAF_OVERHEAD + _size(leaf) for leaf in trees.leaves(value))
    if isinstance(value, PackedKind):
        return len(value.name) + len(value.state)
    return len(value) if isinstance(value, str | bytes) else 0
