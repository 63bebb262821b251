"""`fedmq.hook()`, which adds methods such as `send` to torch's own tensors for a while."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeGuard

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fedmq.researcher.remote.functions import RemoteFunction
from fedmq.researcher.remote.multi_pointer import MultiPointer
from fedmq.researcher.remote.pointer import Location, Pointer, checked_id, checked_node
from fedmq.shared import checks
from fedmq.shared.errors import OperationError
from fedmq.shared.objects import trees
from fedmq.shared.serde.messages import ObjectMessage

_NO_LABEL = ObjectMessage(None)
# Labels are kept beside the tensors and not in them, so that a tagged tensor is still saved and copied as a plain one.
_labels = WeakIdKeyDictionary()
_sent: weakref.WeakValueDictionary[int, RemoteFunction] = weakref.WeakValueDictionary()  # by the `id` of its module
_open_hooks: set["Hook"] = set()
_lock = threading.Lock()


def label_of(obj: object) -> ObjectMessage:
    """The id, tags and description that a tensor was given under the hook, in a message without an object."""
    if not _is_local_tensor(obj):
        return _NO_LABEL
    if _open_hooks and obj not in _labels:
        _labels[obj] = ObjectMessage(None, trees.new_id())
    return _labels.get(obj, _NO_LABEL)


def _is_local_tensor(obj: object) -> TypeGuard[torch.Tensor]:
    return isinstance(obj, torch.Tensor) and not isinstance(obj, Pointer)


def labelled(obj: object, message: ObjectMessage) -> object:
    """Return `obj`. While a hook is open, a tensor first takes the message's id, tags and description."""
    if _open_hooks and _is_local_tensor(obj):
        _relabel(obj, id=message.id, tags=message.tags, description=message.description)
    return obj


def _relabel(tensor: torch.Tensor, **changes: Any) -> torch.Tensor:
    _labels[tensor] = replace(label_of(tensor), **changes)
    return tensor


def _id(tensor: torch.Tensor) -> int | None:
    """The id that this tensor has on any node that it is sent to. It is drawn on first use."""
    return label_of(tensor).id


def _set_id(tensor: torch.Tensor, id: int) -> None:
    _relabel(tensor, id=checked_id(id))


def _send(tensor: torch.Tensor, node: Location, *others: Location) -> Pointer | MultiPointer:
    """Put a copy on a node and return a `Pointer`, or on several and return a `MultiPointer`."""
    if isinstance(tensor, Pointer):
        raise OperationError("This is a pointer already. To send its object to another node, use `move`.")
    pointers = [checked_node(one).put(tensor, id=_id(tensor)) for one in (node, *others)]
    return MultiPointer(pointers) if others else pointers[0]


def _tag(tensor: torch.Tensor, *tags: str | Sequence[str]) -> torch.Tensor:
    """Add tags, which are sent with the tensor. Returns the tensor."""
    return _relabel(tensor, tags=checks.tags([label_of(tensor).tags, *tags]))


def _describe(tensor: torch.Tensor, description: str) -> torch.Tensor:
    """Set the description, which is sent with the tensor. Returns the tensor."""
    return _relabel(tensor, description=str(description))


def _send_module(module: torch.nn.Module, node: Location) -> RemoteFunction:
    """Put a copy on a node and return a pointer to it, whose `get` brings the weights back into this module."""
    remote = checked_node(node).put(module)
    assert isinstance(remote, RemoteFunction)
    _sent[id(module)] = remote.comes_back_as(module)
    return remote


def _get_module(module: torch.nn.Module, reason: str = "", timeout: float | None = None) -> torch.nn.Module:
    """The same as `get` on the pointer that `send` has returned."""
    if (remote := _sent.get(id(module))) is None:
        raise OperationError("This module has no copy on a node. Keep and train what `module.send(node)` returns.")
    return remote.get(reason, timeout)


_TENSOR_ATTRIBUTES = {
    "send": _send,
    "tag": _tag,
    "describe": _describe,
    "id": property(_id, _set_id),
    "tags": property(lambda tensor: label_of(tensor).tags),
    "description": property(lambda tensor: label_of(tensor).description),
}
_ADDED: dict[type, Mapping[str, object]] = {
    torch.Tensor: _TENSOR_ATTRIBUTES,
    torch.nn.Module: {"send": _send_module, "get": _get_module},
}


class Hook:
    """What `fedmq.hook()` returns. Tensors have the added methods for as long as any hook is open."""

    def __init__(self) -> None:
        with _lock:
            _open_hooks.add(self)
            for kind, attributes in _ADDED.items():
                for name, attribute in attributes.items():
                    setattr(kind, name, attribute)

    def close(self) -> None:
        """Close this hook. Closing the last one removes the added methods from torch's classes."""
        with _lock:
            if _open_hooks == {self}:
                for kind, attributes in _ADDED.items():
                    for name in attributes:
                        delattr(kind, name)
            _open_hooks.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def hook() -> Hook:
    """Give every tensor the methods `send`, `tag` and `describe`, and the attributes `id`, `tags` and `description`.

    Use the result in a `with` block, or call its `close()`. The hook affects the whole process. A tensor keeps its
    `id`, so sending it to the same node again replaces the object there. A module gets `send` too, and comes back
    with `get`.

    >>> lyon = fedmq.VirtualNode("lyon")
    >>> with fedmq.hook():
    ...     pointer = torch.tensor([1, 2]).tag("#demo").send(lyon)
    >>> pointer.tags
    ('#demo',)
    """
    return Hook()
