"""Hooks on the gradients of remote tensors, and gradients that would have to cross to or from a node.

A hook is traced before every `backward`, and runs on the node.
"""

from collections.abc import Iterator
from typing import NoReturn

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fedmq.researcher.remote import optimizers
from fedmq.researcher.remote.kind import Operation
from fedmq.researcher.remote.pointer import GradientHook, Location, Pointer, reachable
from fedmq.researcher.remote.tracing import trace
from fedmq.shared.errors import OperationError
from fedmq.shared.objects import trees

_hooks = WeakIdKeyDictionary()  # a list for each pointer. A hook outlives its pointer on the node, as last traced.


class RemoteHook:
    """What `register_hook` returns."""

    def __init__(self, pointer: Pointer, function: GradientHook) -> None:
        self._function: GradientHook | None = function
        self._like = torch.empty(pointer.shape, dtype=pointer.dtype, device="meta")
        self._node: Location | None = None
        self._key = 0
        self.send(pointer)
        _hooks.setdefault(pointer, []).append(self)

    def remove(self) -> None:
        """Stop applying the hook."""
        self._function = None
        if self._node:
            self._node.commands.call(Operation("autograd.define", (self._key, None, [])))

    def send(self, pointer: Pointer) -> None:
        """Give the node the hook as it would run now. A tensor that has moved gets it anew."""
        if not self._function:
            return
        with torch.enable_grad():  # The `backward` may have `create_graph`.
            graph = trace(self._function, [self._like], {})
        node = reachable(pointer.location, "pointer")
        with node.batch():
            if node is not self._node:
                self._node, self._key = node, trees.new_id()
                node.commands.call(Operation("autograd.hook", (self._key, pointer)))
            node.commands.call(Operation("autograd.define", (self._key, graph, [])))


def carry_over(value: object, pointer: Pointer) -> None:
    """Give the copy of a local tensor its hooks. It cannot get its history, so no gradient may flow into that."""
    local = [tensor for tensor in trees.tensors(value) if not isinstance(tensor, Pointer)]
    if any(tensor.grad_fn for tensor in local):
        Operation("autograd.sever", (pointer,))()
        return
    for tensor in local:
        hooks = list((tensor._backward_hooks or {}).values())  # noqa: SLF001
        if tensor._post_accumulate_grad_hooks or (hooks and tensor is not value):  # noqa: SLF001
            raise OperationError("A tensor has a hook that cannot go with it. Put it alone, with `register_hook`.")
        for function in hooks:
            RemoteHook(pointer, function)
    if local and local[0] is value:
        optimizers.note_copy(local[0], pointer)


def downloaded(leaf: object) -> object:
    """A copy of a result whose history has stayed on its node. No gradient may flow into it."""
    is_result = type(leaf) is torch.Tensor and leaf.requires_grad
    return _Downloaded.apply(leaf) if is_result else leaf


class _Downloaded(torch.autograd.Function):
    @staticmethod
    def forward(context: object, value: torch.Tensor) -> torch.Tensor:
        return value.detach()

    @staticmethod
    def backward(context: object, gradient: torch.Tensor) -> NoReturn:
        raise OperationError(
            "The gradient would have to reach a result that was downloaded with `get()`. Compute the loss on pointers, "
            "or `detach()` that result."
        )


def hooks_on(node: Location) -> Iterator[tuple[Pointer, RemoteHook]]:
    for pointer, hooks in list(_hooks.items()):
        if pointer.location is node:
            yield from ((pointer, hook) for hook in hooks)
