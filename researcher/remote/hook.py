"""`fedmq.hook()`: methods on torch's own tensors, for as long as someone asks for them."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fedmq.researcher.remote.pointer import MultiPointer, checked_id, checked_node
from fedmq.shared import checks
from fedmq.shared.objects import trees
from fedmq.shared.serde.messages import ObjectMessage

if TYPE_CHECKING:
    from fedmq.researcher.remote.node import Node

_BLANK = ObjectMessage(None)
# Beside the tensors and not in them, so that a tagged tensor is still saved and copied as a plain one.
_labels = WeakIdKeyDictionary()
_hooks: set["Hook"] = set()
_lock = threading.Lock()


def label_of(obj: object) -> ObjectMessage:
    return _labels.get(obj, _BLANK) if _labels and isinstance(obj, torch.Tensor) else _BLANK


def labelled(obj: Any, message: ObjectMessage) -> Any:
    if _hooks and isinstance(obj, torch.Tensor):
        _relabel(obj, id=message.id, tags=message.tags, description=message.description)
    return obj


def _relabel(tensor: torch.Tensor, **changes: Any) -> torch.Tensor:
    _labels[tensor] = replace(label_of(tensor), **changes)
    return tensor


def _id(tensor: torch.Tensor) -> int | None:
    return label_of(tensor if label_of(tensor).id is not None else _relabel(tensor, id=trees.new_id())).id


def _set_id(tensor: torch.Tensor, id: int) -> None:
    _relabel(tensor, id=checked_id(id))


def _send(tensor: torch.Tensor, node: "Node", *others: "Node") -> Any:
    pointers = [checked_node(one).put(tensor, id=_id(tensor)) for one in (node, *others)]
    return MultiPointer(pointers) if others else pointers[0]


def _tag(tensor: torch.Tensor, *tags: str | Sequence[str]) -> torch.Tensor:
    return _relabel(tensor, tags=checks.tags([label_of(tensor).tags, *tags]))


_ADDED = {
    "send": _send,
    "tag": _tag,
    "describe": lambda tensor, description: _relabel(tensor, description=str(description)),
    "id": property(_id, _set_id),
    "tags": property(lambda tensor: label_of(tensor).tags),
    "description": property(lambda tensor: label_of(tensor).description),
}


class Hook:
    def __init__(self) -> None:
        with _lock:
            _hooks.add(self)
            for name, added in _ADDED.items():
                setattr(torch.Tensor, name, added)

    def close(self) -> None:
        with _lock:
            for name in _ADDED if _hooks == {self} else ():
                delattr(torch.Tensor, name)
            _hooks.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def hook() -> Hook:
    """Give every tensor `send`, `tag`, `describe` and `id`, until the last hook's block ends or it is closed."""
    return Hook()
