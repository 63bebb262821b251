"""Turning what is done with pointers into commands for their node, and its answers back into pointers."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedmq.researcher.remote import hook
from fedmq.researcher.remote.batches import Queued
from fedmq.researcher.remote.claims import Claim
from fedmq.researcher.remote.gradient_hooks import RemoteHook, carry_over, downloaded, hooks_on
from fedmq.researcher.remote.kind import Operation, TensorKind
from fedmq.researcher.remote.own_functions import Application
from fedmq.researcher.remote.pointer import GradientHook, Location, Pointer, name_of
from fedmq.researcher.remote.reviving import revived, with_labels
from fedmq.researcher.remote.tracing import inputs_of, trace
from fedmq.researcher.remote.transport import Transport
from fedmq.shared import scopes
from fedmq.shared.errors import OperationError, require
from fedmq.shared.objects import operators, trees
from fedmq.shared.serde.messages import (
    Call,
    ObjectMessage,
    ObjectRequestMessage,
    Reference,
)

_RESHAPING_IN_PLACE = ("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "detach_")


class NodeCommands:
    """What pointers and handles ask of `node`. `pointer.Commands` describes the methods that have no docstring."""

    def __init__(self, node: Location, transport: Transport) -> None:
        self.transport = transport
        self._node = node

    def store(self, message: ObjectMessage, pointer: Pointer) -> Pointer:
        value = message.object
        content = trees.mapped(self._encode_content, value)
        with_labels(pointer, message)
        pointer.state.kinds = [kind for kind in trees.instances(value, TensorKind) if not isinstance(kind, Pointer)]
        with self.transport.batch():
            pointer.state.pending = True
            self.transport.enqueue(Queued(replace(message, object=content), pointer.state, operands=(value, pointer)))
            if isinstance(content, torch.Tensor):
                self.transport.note_gradient(pointer.id_at_location, None)
            device = scopes.current_scope().device
            if device and trees.tensors(content):
                self.manage("object.place", pointer.id_at_location, device, result=pointer)
            carry_over(value, pointer)
        return pointer

    def call(self, operation: Operation) -> Any:
        if isinstance(operation, Application):
            return self._apply(operation)
        is_about_grad = operation.operator in ("get.grad", "set.grad")
        claim = self.transport.claim_with_gradient(operation.args[0].id_at_location) if is_about_grad else None
        if claim and operation.operator == "get.grad":
            return claim.gradient
        scope = scopes.current_scope()
        returned = operators.returned(operation.operator, operation.args, operation.kwargs)
        target = returned if isinstance(returned, Pointer) else None
        encoded = operation.map(self._encode_operand)
        if target is None:
            id, name = trees.new_id(), scope.name(operation.name)
        else:
            id, name = target.id_at_location, ""
        labels = ObjectMessage(None, name=name, attrs=dict(scope.attrs))
        call = Call(
            operation.operator,
            encoded.args,
            encoded.kwargs,
            result=id,
            grad=torch.is_grad_enabled(),
            name=name,
            attrs=labels.attrs,
        )
        if operators.changes_gradients(operation.operator):
            self._change_gradients(call, operation, claim)
            return None
        if target is not None or _gives_nothing(operation):
            if target is not None and _may_change_metadata(operation):
                target.state.pending = True
            self.transport.enqueue(Queued(call, None if target is None else target.state, operands=operation))
            return target
        if _gives_one_tensor(operation):
            pointer = with_labels(Pointer(self._node, id), labels)
            pointer.state.pending = True
            self.transport.enqueue(Queued(call, pointer.state, operands=(operation, pointer)))
            return pointer

        # Only the node can tell what this result looks like, so even a batch must wait for it.
        def to_pointer(leaf: object) -> object:
            return with_labels(self.revive(leaf, collect=True), labels) if isinstance(leaf, Reference) else leaf

        outcome = self.transport.enqueue(Queued(call, result=None, operands=operation), send_now=True)
        return _with_field_names(operation.operator, trees.mapped(to_pointer, outcome))

    def manage(self, command: str, *args: object, result: Pointer | None = None) -> None:
        call = Call(command, trees.mapped(trees.to_symbol, args), {})
        self.transport.enqueue(Queued(call, None if result is None else result.state, operands=result))

    def add_hook(self, pointer: Pointer, function: GradientHook) -> RemoteHook:
        if not pointer.requires_grad:
            raise OperationError("This tensor does not require a gradient, so a hook on it would never run.")
        return RemoteHook(pointer, function)

    def get(self, pointer: Pointer, reason: str, timeout: float | None) -> object:
        request = ObjectRequestMessage(pointer.id_at_location, self.transport.researcher, str(reason))
        message = self.transport.ask(request, timeout)
        require(isinstance(message, ObjectMessage), f"{self._node.name} sent something other than an object.")
        value = trees.mapped(self.revive, message.object)
        return hook.labelled(trees.mapped(downloaded, value) if pointer.state.has_history else value, message)

    def _apply(self, operation: Application) -> Any:
        graph = trace(operation.function.apply, operation.args, operation.kwargs)
        return self.call(Operation("graph.run", (graph, inputs_of(operation.args, operation.kwargs), None)))

    def _change_gradients(self, call: Call, operation: Operation, claim: Claim | None) -> None:
        """Run `backward`, or set a gradient, which the tensor's `claim` has if it is known."""
        with self.transport.batch():
            if operation.name == "backward":
                for pointer, remote_hook in hooks_on(self._node):
                    remote_hook.send(pointer)
            if claim and operation.args[1] is None:  # as `zero_grad` does, which should not wait for each answer
                claim.note_gradient(None)
            else:
                self.transport.expect_other_gradients()
            self.transport.enqueue(Queued(call, None, operation, on_outcome=self._note_gradients))

    def _note_gradients(self, changed: Mapping[int, Reference | None]) -> None:
        for id, reference in changed.items():
            self.transport.note_gradient(id, reference and self.revive(reference, collect=True))

    # From operands to their form on the wire, and back.

    def _encode_content(self, leaf: object) -> object:
        """A part of an object that is put."""
        if isinstance(leaf, Pointer) and leaf.location is self._node:
            return self._encode_operand(leaf)
        for pointer in _pointers_under(leaf):
            if not isinstance(pointer.location, str):
                self.transport.add_peer(pointer.location)
        return leaf.as_record() if isinstance(leaf, TensorKind) else self._snapshot(leaf)

    def _encode_operand(self, operand: object) -> object:
        if isinstance(operand, Pointer):
            return Reference(operand.id_at_location, name_of(operand.location))  # shorter than its full record
        if isinstance(operand, TensorKind):
            raise OperationError(f"A {type(operand).__name__} cannot be an operand on a node.")
        if isinstance(operand, torch.Tensor | np.ndarray):
            return self._snapshot(operand)
        return trees.to_symbol(operand)

    def _snapshot(self, value: object) -> object:
        """Copy a local value inside a batch. It is sent later, and the caller may have changed it by then."""
        return _copy(value) if self.transport.in_batch else value

    def revive(self, record: object, collect: bool = False) -> Any:
        """Like `revived`, with the nodes that this one knows."""
        return revived(record, self.transport.peer, collect)


def _pointers_under(tree: object) -> Iterator[Pointer]:
    """Also at the bottom of a stack of kinds."""
    for kind in trees.instances(tree, TensorKind):
        yield from [kind] if isinstance(kind, Pointer) else _pointers_under(kind.child)


def _gives_nothing(operation: Operation) -> bool:
    return operation.operator == "operator.setitem" or operation.operator.startswith(("set.", "autograd."))


def _may_change_metadata(operation: Operation) -> bool:
    """Whether an operation in place may give its tensor another shape, or a history."""
    return torch.is_grad_enabled() or "out" in operation.kwargs or operation.name in _RESHAPING_IN_PLACE


def _gives_one_tensor(operation: Operation) -> bool:
    """Whether the result is sure to be one tensor, so that a batch need not wait for it."""
    namespace, _, name = operation.operator.partition(".")
    if namespace == "operator":  # Python's operators also work on lists and numbers.
        return all(operand.state.is_tensor_or_pending for operand in operation.args if isinstance(operand, Pointer))
    if namespace == "get":
        return name in ("data", "T", "mT", "real", "imag")
    return namespace in ("torch", "Tensor", "functional", "linalg", "random") and name not in operators.SEVERAL


def _with_field_names(operator: str, result: object) -> object:
    """Turn a tuple back into torch's named one, with fields such as `values` and `indices`. Names are not sent."""
    namespace, _, name = operator.partition(".")
    named_tuple = getattr(torch.return_types, f"linalg_{name}" if namespace == "linalg" else name, None)
    if named_tuple and isinstance(result, tuple) and len(result) == named_tuple.n_fields:
        return named_tuple(result)
    return result


def _copy(value: object) -> object:
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter(value.detach().clone(), value.requires_grad)
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value.copy() if isinstance(value, np.ndarray) else value
