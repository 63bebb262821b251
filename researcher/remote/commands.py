"""Turning what is done with pointers into commands for their node, and its answers back into pointers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedmq.researcher.remote import hook
from fedmq.researcher.remote.batches import Queued
from fedmq.researcher.remote.claims import Claim
from fedmq.researcher.remote.data import RemoteDataLoader, RemoteDataset
from fedmq.researcher.remote.kind import Operation, TensorKind
from fedmq.researcher.remote.pointer import Location, Pointer, from_record, name_of, with_labels
from fedmq.researcher.remote.transport import Transport
from fedmq.shared import scopes
from fedmq.shared.errors import OperationError, require
from fedmq.shared.objects import operators, trees
from fedmq.shared.serde.messages import (
    Call,
    DatasetHandle,
    Disclose,
    LoaderHandle,
    ObjectMessage,
    ObjectRequestMessage,
    Reference,
)


class NodeCommands:
    """What pointers and handles ask of `node`. `pointer.Commands` describes the methods that have no docstring."""

    def __init__(self, node: Location, transport: Transport) -> None:
        self.transport = transport
        self.researcher = transport.researcher
        self._node = node

    def store(self, message: ObjectMessage, pointer: Pointer) -> Pointer:
        for inner in trees.instances(message.object, Pointer):
            if not isinstance(inner.location, str):
                self.transport.add_peer(inner.location)
        content = trees.mapped(self._snapshot, message.object)
        with_labels(pointer, message)
        self.transport.enqueue(Queued(replace(message, object=content), result=pointer, operands=message.object))
        device = scopes.current_scope().device
        if device and trees.tensors(content):
            self.manage("object.place", pointer.id_at_location, device, result=pointer)
        return pointer

    def call(self, operation: Operation) -> Any:
        scope = scopes.current_scope()
        target = _written_pointer(operation)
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
        if target is not None or _gives_nothing(operation):
            self.transport.enqueue(Queued(call, result=target, operands=operation))
            return target
        if _gives_one_tensor(operation):
            pointer = with_labels(Pointer(self._node, id), labels)
            self.transport.enqueue(Queued(call, result=pointer, operands=operation))
            return pointer

        # Only the node can tell what this result looks like, so even a batch must wait for it.
        def to_pointer(leaf: object) -> object:
            return with_labels(self.revive(leaf, collect=True), labels) if isinstance(leaf, Reference) else leaf

        outcome = self.transport.enqueue(Queued(call, result=None, operands=operation), send_now=True)
        return _with_field_names(operation.operator, trees.mapped(to_pointer, outcome))

    def manage(self, command: str, *args: object, result: Pointer | None = None) -> None:
        call = Call(command, trees.mapped(trees.to_symbol, args), {})
        self.transport.enqueue(Queued(call, result=result, operands=None))

    def get(self, id: int, reason: str) -> object:
        message = self.transport.ask(ObjectRequestMessage(id, self.researcher, str(reason)))
        require(isinstance(message, ObjectMessage), f"{self._node.name} sent something other than an object.")
        return hook.labelled(trees.mapped(self.revive, message.object), message)

    def request_release(self, id: int, reason: str) -> int:
        return self.transport.ask(Disclose(id, reason))

    def flush(self) -> None:
        self.transport.flush()

    def claim(self, id: int) -> Claim:
        return self.transport.claim(id)

    # From operands to their form on the wire, and back.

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


def revived(record: object, locate: Callable[[str], Location | str], collect: bool = False) -> object:
    """The pointer or handle that a decoded record stands for. Anything else is returned as it is.

    `locate` gives the node of a name. Only with `collect` does dropping a revived pointer free its object.
    """
    if isinstance(record, Reference):
        return from_record(record, locate(record.location), collect)
    if isinstance(record, DatasetHandle):
        return RemoteDataset(locate(record.location), record)
    if isinstance(record, LoaderHandle):
        dataset = RemoteDataset(locate(record.dataset.location), record.dataset)
        return RemoteDataLoader(dataset, record.batch_size, shuffle=record.shuffle, drop_last=record.drop_last)
    return record


def _written_pointer(operation: Operation) -> Pointer | None:
    """The pointer that an operation changes and returns: its first operand if it works in place, or its `out`."""
    if operators.writes_first(operation.operator):
        return operation.args[0]
    out = operation.kwargs.get("out")
    return out if isinstance(out, Pointer) else None


def _gives_nothing(operation: Operation) -> bool:
    return operation.operator in ("Tensor.backward", "operator.setitem") or operation.operator.startswith("set.")


def _gives_one_tensor(operation: Operation) -> bool:
    """Whether the result is sure to be one tensor, so that a batch need not wait for it."""
    namespace, _, name = operation.operator.partition(".")
    if namespace == "operator":  # Python's operators also work on lists and numbers.
        return all(operand.state.is_tensor_or_pending for operand in operation.args if isinstance(operand, Pointer))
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
