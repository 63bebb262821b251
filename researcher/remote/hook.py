"""`fedmq.hook()`, which adds methods such as `send` to torch's own tensors for a while."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fedmq.researcher.remote.multi_pointer import MultiPointer
from fedmq.researcher.remote.pointer import Location, Pointer, checked_id, checked_node
from fedmq.shared import checks
from fedmq.shared.objects import trees
from fedmq.shared.serde.messages import ObjectMessage

_NO_LABEL = ObjectMessage(None)
# Labels are kept beside the tensors and not in them, so that a tagged tensor is still saved and copied as a plain one.
_labels = WeakIdKeyDictionary()
_open_hooks: set["Hook"] = set()
_lock = threading.Lock()


def label_of(obj: object) -> ObjectMessage:
    """The id, tags and description that a tensor was given under the hook, in a message without an object."""
    if _labels and isinstance(obj, torch.Tensor):
        return _labels.get(obj, _NO_LABEL)
    return _NO_LABEL


def labelled(obj: object, message: ObjectMessage) -> object:
    """Return `obj`. While a hook is open, a tensor first takes the message's id, tags and description."""
    if _open_hooks and isinstance(obj, torch.Tensor):
        _relabel(obj, id=message.id, tags=message.tags, description=message.description)
    return obj


def _relabel(tensor: torch.Tensor, **changes: Any) -> torch.Tensor:
    _labels[tensor] = replace(label_of(tensor), **changes)
    return tensor


def _id(tensor: torch.Tensor) -> int | None:
    """The id that this tensor has on any node that it is sent to. It is drawn on first use."""
    if label_of(tensor).id is None:
        _relabel(tensor, id=trees.new_id())
    return label_of(tensor).id


def _set_id(tensor: torch.Tensor, id: int) -> None:
    _relabel(tensor, id=checked_id(id))


def _send(tensor: torch.Tensor, node: Location, *others: Location) -> Pointer | MultiPointer:
    """Put a copy on a node and return a `Pointer`, or on several and return a `MultiPointer`."""
    pointers = [checked_node(one).put(tensor, id=_id(tensor)) for one in (node, *others)]
    return MultiPointer(pointers) if others else pointers[0]


def _tag(tensor: torch.Tensor, *tags: str | Sequence[str]) -> torch.Tensor:
    """Add tags, which are sent with the tensor. Returns the tensor."""
    return _relabel(tensor, tags=checks.tags([label_of(tensor).tags, *tags]))


def _describe(tensor: torch.Tensor, description: str) -> torch.Tensor:
    """Set the description, which is sent with the tensor. Returns the tensor."""
    return _relabel(tensor, description=str(description))


_TENSOR_ATTRIBUTES = {
    "send": _send,
    "tag": _tag,
    "describe": _describe,
    "id": property(_id, _set_id),
    "tags": property(lambda tensor: label_of(tensor).tags),
    "description": property(lambda tensor: label_of(tensor).description),
}


class Hook:
    """What `fedmq.hook()` returns. Tensors have the added methods for as long as any hook is open."""

    def __init__(self) -> None:
        with _lock:
            _open_hooks.add(self)
            for name, attribute in _TENSOR_ATTRIBUTES.items():
                setattr(torch.Tensor, name, attribute)

    def close(self) -> None:
        """Close this hook. Closing the last one removes the added methods from torch's tensors."""
        with _lock:
            if _open_hooks == {self}:
                for name in _TENSOR_ATTRIBUTES:
                    delattr(torch.Tensor, name)
            _open_hooks.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def hook() -> Hook:
    """Give every tensor the methods `send`, `tag` and `describe`, and the attributes `id`, `tags` and `description`.

    Use the result in a `with` block, or call its `close()`. The hook affects the whole process. A tensor keeps its
    `id`, so sending it to the same node again replaces the object there.

    >>> lyon = fedmq.VirtualNode("lyon")
    >>> with fedmq.hook():
    ...     pointer = torch.tensor([1, 2]).tag("#demo").send(lyon)
    >>> pointer.tags
    ('#demo',)
    """
    return Hook()
