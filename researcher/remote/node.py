"""A node as a researcher who holds pointers sees it. A subclass says how commands reach the node."""

import threading
import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedmq.researcher.remote import hook, tracing
from fedmq.researcher.remote.batches import Batch, Queued
from fedmq.researcher.remote.claims import Claim
from fedmq.researcher.remote.data import RemoteDataLoader, RemoteDataset
from fedmq.researcher.remote.functions import RemoteFunction
from fedmq.researcher.remote.kind import Operation, TensorKind
from fedmq.researcher.remote.pointer import Location, Pointer, checked_id, name_of
from fedmq.shared import checks, scopes
from fedmq.shared.errors import ConfigError, FedmqError, OperationError, require
from fedmq.shared.objects import operators, trees
from fedmq.shared.serde.messages import (
    Action,
    Call,
    DatasetHandle,
    Disclose,
    Failure,
    LoaderHandle,
    ObjectMessage,
    ObjectRequestMessage,
    Operate,
    Pull,
    Reference,
    Remote,
    Search,
)

_MAX_QUEUED = 1000  # commands of a batch in one message
_MAX_FREED = 500_000  # ids of dropped objects in one message

_batches: ContextVar[dict["Node", Batch]] = ContextVar("fedmq batches")


class Node(Location):
    """A node that stores objects for you: `federation[name]`, or a `VirtualNode`."""

    def __init__(self, name: str, researcher: str) -> None:
        self.name = name
        self._researcher = researcher
        self._claims: weakref.WeakValueDictionary[int, Claim] = weakref.WeakValueDictionary()
        self._dropped: deque[int] = deque()  # ids of the objects that the next command frees
        self._lock = threading.RLock()

    @abstractmethod
    def _exchange(self, remote: Remote, payload: Any) -> tuple[Any, Failure | None]:
        """Carry one message to the node. Returns the tree that it answered with, and its failure if there was one."""

    @abstractmethod
    def _peer(self, name: str) -> "Node | str":
        """The node of that name if this one knows it, or else just the name."""

    def _add_peer(self, other: Location) -> None:
        """Remember another node. Only a `VirtualNode` needs to, since it has no roster to look names up in."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def put(
        self,
        obj: Any,
        tags: str | Sequence[str] = (),
        description: str = "",
        *,
        id: int | None = None,
        readers: Sequence[Location | str] = (),
    ) -> Pointer:
        """Send a copy of an object to the node, and return a pointer to it.

        Args:
            obj: A tensor, an array, a dict or list of those, a function or a module. The pointer to a function or
                module can be called.
            tags: Words by which `search` finds the object.
            description: Free text, for whoever finds it.
            id: The object's id on the node. It replaces any object of yours with that id. The default is random.
            readers: The nodes and researchers who may get the object, besides you. "all" is anyone.
        """
        label = hook.label_of(obj)
        scope = scopes.current_scope()
        if id is None:
            id = trees.new_id() if label.id is None else label.id
        checked_id(id)
        if isinstance(readers, str | Location):
            readers = [readers]
        is_code = callable(obj) and not isinstance(obj, TensorKind)
        message = ObjectMessage(
            obj,
            id,
            readers=tuple(map(name_of, readers)),
            name=scope.name(_name_of_code(obj) if is_code else "tensor"),
            tags=checks.tags([label.tags, *checks.tags(tags)]),
            description=str(description or label.description),
            attrs=dict(scope.attrs),
        )
        return RemoteFunction(self, message) if is_code else self._store(message, Pointer(self, id))

    def search(self, *tags: str | Sequence[str]) -> list[Pointer]:
        """Pointers to the objects that have all the tags, and that you may get. Dropping them frees nothing."""
        messages = self._ask(Search(checks.tags(tags)))
        return [self._revive(message.object)._set_labels(message) for message in messages]

    def fetch(self, pointer: Pointer, reason: str = "") -> Pointer:
        """Have this node copy an object straight from the node that holds it. Returns a pointer to the copy.

        This node must be among the object's readers (see `Pointer.allow`). `reason` goes into the audit logs.
        """
        source = pointer._node
        source._flush()
        self._add_peer(source)
        fetched = Pointer(self, pointer.id_at_location)
        [reference] = self._ask(Pull(pointer.id_at_location, source.name, reason))
        fetched.name = pointer.name
        fetched.tags = pointer.tags
        fetched.description = pointer.description
        return fetched._set_metadata(reference)

    def dataset(self, name: str, target: str | None = None) -> RemoteDataset:
        """A handle on one of the node's datasets, which its owner must have opened to pointers.

        `target` names a column. Each item is then a tuple that ends with that column, as in `(features, label)`.
        """
        if not isinstance(name, str) or not isinstance(target, str | None):
            raise ConfigError("The name of a dataset, and that of its target column, must each be one string.")
        rows, data_type, _ = self._call(Operation("dataset.describe", (DatasetHandle(self.name, name),)))
        return RemoteDataset(self, DatasetHandle(self.name, name, rows=rows, data_type=data_type, target=target))

    @property
    def torch(self) -> Any:
        """torch's allowed functions, run on this node: `node.torch.zeros(2, 3)` gives a pointer."""
        return _Torch(self)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """A context in which commands are sent together, instead of each waiting for its answer.

        The first error is raised at the end of the block, and no command after the failed one is run. Anything that
        needs an answer, such as `get()` or a new result's `shape`, sends the commands so far.

        >>> lyon = fedmq.VirtualNode("lyon")
        >>> x = lyon.torch.zeros(1)
        >>> with lyon.batch():
        ...     for _ in range(100):
        ...         x += 1
        >>> x.get()
        tensor([100.])
        """
        if self._batch:
            yield
            return
        batch = Batch()
        token = _batches.set(_batches.get({}) | {self: batch})
        try:
            yield
            self._flush()
        finally:
            batch.ended = True
            _batches.reset(token)

    # What pointers and handles ask of their node. `Location` describes each of these.

    def _store(self, message: ObjectMessage, pointer: Pointer) -> Pointer:
        for inner in trees.instances(message.object, Pointer):
            if not isinstance(inner.location, str):
                self._add_peer(inner.location)
        content = trees.mapped(self._snapshot, message.object)
        pointer._set_labels(message)
        self._enqueue(Queued(replace(message, object=content), result=pointer, operands=message.object))
        device = scopes.current_scope().device
        if device and trees.tensors(content):
            self._manage("object.place", pointer.id_at_location, device, result=pointer)
        return pointer

    def _call(self, operation: Operation) -> Any:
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
            self._enqueue(Queued(call, result=target, operands=operation))
            return target
        if _gives_one_tensor(operation):
            pointer = Pointer(self, id)._set_labels(labels)
            self._enqueue(Queued(call, result=pointer, operands=operation))
            return pointer

        # Only the node can tell what this result looks like, so even a batch must wait for it.
        def to_pointer(leaf: Any) -> Any:
            return self._revive(leaf, collect=True)._set_labels(labels) if isinstance(leaf, Reference) else leaf

        outcome = self._enqueue(Queued(call, result=None, operands=operation), send_now=True)
        return _with_field_names(operation.operator, trees.mapped(to_pointer, outcome))

    def _manage(self, command: str, *args: object, result: Pointer | None = None) -> None:
        call = Call(command, trees.mapped(trees.to_symbol, args), {})
        self._enqueue(Queued(call, result=result, operands=None))

    def _get(self, id: int, reason: str) -> Any:
        message = self._ask(ObjectRequestMessage(id, self._researcher, str(reason)))
        require(isinstance(message, ObjectMessage), f"{self.name} sent something other than an object.")
        return hook.labelled(trees.mapped(self._revive, message.object), message)

    def _request_release(self, id: int, reason: str) -> int:
        return self._ask(Disclose(id, reason))

    def _flush(self) -> None:
        if batch := self._batch:
            self._send(batch)
            batch.raise_if_failed()

    def _claim(self, id: int) -> Claim:
        with self._lock:
            claim = self._claims.get(id)
            if not claim or not claim.active:
                claim = self._claims[id] = Claim(id, self._dropped)
            return claim

    # From operands to their form on the wire, and back.

    def _encode_operand(self, operand: Any) -> Any:
        if isinstance(operand, Pointer):
            return operand._as_operand()
        if isinstance(operand, TensorKind):
            raise OperationError(f"A {type(operand).__name__} cannot be an operand on a node.")
        if isinstance(operand, torch.Tensor | np.ndarray):
            return self._snapshot(operand)
        return trees.to_symbol(operand)

    def _snapshot(self, value: Any) -> Any:
        """Copy a local value inside a batch. It is sent later, and the caller may have changed it by then."""
        return _copy(value) if self._batch else value

    def _revive(self, record: Any, collect: bool = False) -> Any:
        return revived(record, self._peer, collect)

    # Sending.

    @property
    def _batch(self) -> Batch | None:
        """The batch that this thread or task has open on this node."""
        batch = _batches.get({}).get(self)
        return batch if batch and not batch.ended else None

    def _enqueue(self, queued: Queued, send_now: bool = False) -> Any:
        """Add a command to the open batch. With `send_now`, or outside a batch, send it and return its outcome."""
        tracing.require_not_tracing()
        open_batch = self._batch
        batch = open_batch or Batch()
        batch.queue.append(queued)
        if queued.result is not None:
            queued.result._mark_pending()
        if open_batch and not send_now:
            if len(batch.queue) >= _MAX_QUEUED:
                self._send(batch)
            return None
        outcome = self._send(batch)
        batch.raise_if_failed()
        return outcome

    def _send(self, batch: Batch) -> Any:
        """Send a batch's queue, and return the last outcome. An error is not raised, but noted in the batch."""
        queue, batch.queue = batch.queue, []
        outcomes: list[Any] = []
        if queue and not batch.error:
            commands = [queued.command for queued in queue]
            try:
                tree, failure = self._transmit(Operate(), commands, _datasets_named(commands))
                outcomes = tree or []
                batch.error = failure.error(self.name) if failure else None
            except FedmqError as error:
                batch.error = error.with_traceback(None)
        for position, queued in enumerate(queue):
            if queued.result is not None:
                queued.result._end_pending(outcomes[position] if position < len(outcomes) else None)
        return outcomes[-1] if outcomes else None

    def _ask(self, action: Action) -> Any:
        """Send an action that cannot be part of a batch, and return the node's answer."""
        self._flush()
        tree, failure = self._transmit(action, None)
        if failure:
            raise failure.error(self.name)
        return tree

    def _transmit(self, action: Action, payload: Any, datasets: tuple[str, ...] = ()) -> tuple[Any, Failure | None]:
        """Exchange one message, which also frees the objects whose last pointer was dropped."""
        with self._lock:
            count = min(len(self._dropped), _MAX_FREED)
            freed = tuple(self._dropped.popleft() for _ in range(count))
            try:
                return self._exchange(Remote(action, freed, datasets), payload)
            except FedmqError:
                # The node may not have freed them. Try again next time, unless a new pointer has claimed the id.
                self._dropped.extend(id for id in freed if id not in self._claims)
                raise


class _Torch:
    """What `node.torch` is: the allowed functions of the torch module, run on one node."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __dir__(self) -> list[str]:
        return [name.removeprefix("torch.") for name in operators.public() if name.startswith("torch.")]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = operators.public().get(f"torch.{name}")
        if not function:
            raise AttributeError(f"torch.{name} is not among the operators that nodes allow.")

        def run(*args: Any, **kwargs: Any) -> Any:
            keywords: dict[str, Any] = scopes.with_defaults(function, args, kwargs)
            if keywords.get("device"):
                keywords["device"] = torch.device(keywords["device"])
            return self._node._call(Operation(f"torch.{name}", args, keywords))

        return run


def revived(record: Any, locate: Callable[[str], Location | str], collect: bool = False) -> Any:
    """The pointer or handle that a decoded record stands for. Anything else is returned as it is.

    `locate` gives the node of a name. Only with `collect` does dropping a revived pointer free its object.
    """
    if isinstance(record, Reference):
        return Pointer._from_record(record, locate(record.location), collect)
    if isinstance(record, DatasetHandle):
        return RemoteDataset(locate(record.location), record)
    if isinstance(record, LoaderHandle):
        dataset = revived(record.dataset, locate)
        return RemoteDataLoader(dataset, record.batch_size, shuffle=record.shuffle, drop_last=record.drop_last)
    return record


def _name_of_code(code: Callable[..., Any]) -> str:
    """A function's name or a module's class, as in "lambda" or "linear"."""
    return getattr(code, "__name__", type(code).__name__).strip("<>").lower()


def _datasets_named(commands: Sequence[Call | ObjectMessage]) -> tuple[str, ...]:
    first_operands = [command.args[0] for command in commands if isinstance(command, Call) and command.args]
    return tuple({operand.name for operand in first_operands if isinstance(operand, DatasetHandle)})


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
        return all(operand._is_tensor_or_pending for operand in operation.args if isinstance(operand, Pointer))
    return namespace in ("torch", "Tensor", "functional", "linalg", "random") and name not in operators.SEVERAL


def _with_field_names(operator: str, result: Any) -> Any:
    """Turn a tuple back into torch's named one, with fields such as `values` and `indices`. Names are not sent."""
    namespace, _, name = operator.partition(".")
    named_tuple = getattr(torch.return_types, f"linalg_{name}" if namespace == "linalg" else name, None)
    if named_tuple and isinstance(result, tuple) and len(result) == named_tuple.n_fields:
        return named_tuple(result)
    return result


def _copy(value: Any) -> Any:
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter(value.detach().clone(), value.requires_grad)
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value.copy() if isinstance(value, np.ndarray) else value
