"""One pointer on each of several nodes, used as one tensor."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fedmq.researcher.remote.kind import Operation, TensorKind
from fedmq.researcher.remote.pointer import Pointer, name_of
from fedmq.shared.errors import ConfigError, OperationError
from fedmq.shared.objects import trees


class MultiPointer(TensorKind):
    """One pointer on each of several nodes. An operation on it runs on all of them.

    `child` maps each node's name to its pointer.

    >>> lyon, nice = fedmq.VirtualNode("lyon"), fedmq.VirtualNode("nice")
    >>> both = fedmq.MultiPointer([lyon.put(torch.tensor(1)), nice.put(torch.tensor(2))])
    >>> (both * 10).get()
    [tensor(10), tensor(20)]
    """

    child: dict[str, Pointer]

    def __init__(self, pointers: Iterable[Pointer]) -> None:
        given = list(pointers.values() if isinstance(pointers, Mapping) else pointers)
        if not given or not all(isinstance(pointer, Pointer) for pointer in given):
            raise ConfigError("A MultiPointer needs one pointer or more.")
        super().__init__({name_of(pointer.location): pointer for pointer in given})
        if len(self.child) != len(given):
            raise ConfigError("The pointers of a MultiPointer must all be on different nodes.")

    @property
    def shape(self) -> torch.Size:
        """The shape of the objects, which must be the same on every node."""
        return _common([pointer.shape for pointer in self.child.values()])

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the objects, which must be the same on every node."""
        return _common([pointer.dtype for pointer in self.child.values()])

    def delete(self) -> None:
        """Free the object on every node."""
        for pointer in self.child.values():
            pointer.delete()

    def get(self) -> list[Any]:
        """Download each node's value, in the order of `child`."""
        return [pointer.get() for pointer in self.child.values()]

    def __bool__(self) -> bool:
        return all(self.child.values())

    def dispatch(self, operation: Operation) -> Any:
        """Run an operation on each node in turn. Every MultiPointer among its operands must be on the same nodes."""
        if any(other.child.keys() != self.child.keys() for other in operation.operands(MultiPointer)):
            raise OperationError("These MultiPointers are not on the same nodes.")
        results = [_for_node(operation, node)() for node in self.child]
        was_in_place = results[0] is self._first
        return self if was_in_place else _joined(results)

    @property
    def _first(self) -> Pointer:
        return next(iter(self.child.values()))


def _for_node(operation: Operation, node: str) -> Operation:
    """The operation with each MultiPointer replaced by its pointer on one node."""
    return operation.map(lambda x: x.child[node] if isinstance(x, MultiPointer) else x)


def _joined(results: list[Any]) -> object:
    """One result from those of all nodes. Pointers become a MultiPointer, and a plain value must be the same."""
    first = results[0]
    if isinstance(first, tuple):
        return trees.tuple_like(first, [_joined(list(parts)) for parts in zip(*results, strict=True)])
    return MultiPointer(results) if all(isinstance(one, Pointer) for one in results) else _common(results)


def _common(answers: list[Any]) -> Any:
    if any(type(answer) is not type(answers[0]) or answer != answers[0] for answer in answers):
        raise OperationError(f"The nodes differ in this: {answers}. Ask each pointer in the MultiPointer's `child`.")
    return answers[0]
