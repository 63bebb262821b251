"""A node as the holder of pointers sees it. A subclass says how a command gets there."""

import copy
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from fedmq.researcher.remote import hook, tracing
from fedmq.researcher.remote.data import RemoteDataLoader, RemoteDataset
from fedmq.researcher.remote.functions import RemoteFunction
from fedmq.researcher.remote.kind import Operation, TensorKind
from fedmq.researcher.remote.pointer import Pointer, checked_id, name_of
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

_MOST_QUEUED = 1000  # commands of a batch that travel together


class Claim:
    """Shared by the pointers that keep one object alive. When it goes, it only notes the id for the next command."""

    def __init__(self, id: int, dropped: deque[int]) -> None:
        self._finalizer = weakref.finalize(self, dropped.append, id)
        self._finalizer.atexit = False

    @property
    def holds(self) -> bool:
        return self._finalizer.alive

    def waive(self) -> None:
        self._finalizer.detach()


@dataclass
class _Batch:
    """Each item is kept with its result and its operands, so that no object is freed before the item has run."""

    items: list[tuple[Call | ObjectMessage, Pointer | None, object]] = field(default_factory=list)
    error: FedmqError | None = None
    ended: bool = False  # An asyncio task that began inside the block may outlive it.

    def checked(self, outcome: Any) -> Any:
        if self.error:  # A copy, or its traceback would hold this batch, and with it the operands, until a collection.
            raise copy.copy(self.error)
        return outcome


_batches: ContextVar[dict["Node", _Batch]] = ContextVar("fedmq batches")


class Node(ABC):
    def __init__(self, name: str, researcher: str) -> None:
        self.name, self._researcher = name, researcher
        self._claims: weakref.WeakValueDictionary[int, Claim] = weakref.WeakValueDictionary()
        self._dropped: deque[int] = deque()
        self._lock = threading.RLock()

    @abstractmethod
    def _exchange(self, remote: Remote, payload: Any) -> tuple[Any, Failure | None]:
        """Carry one command to the node, and its outcome back."""

    @abstractmethod
    def _peer(self, name: str) -> "Node | str":
        """The node of that name, if this one knows it."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def put(
        self,
        obj: Any,
        tags: str | Sequence[str] = (),
        description: str = "",
        *,
        id: int | None = None,
        readers: "Sequence[Node | str]" = (),
    ) -> Pointer:
        """Send a copy of a tensor, an array, a dict or list of those, a function or a module.

        Besides you, only `readers` may get it.
        """
        label, current = hook.label_of(obj), scopes.current_scope()
        id = checked_id(next(one for one in (id, label.id, trees.new_id()) if one is not None))
        names = tuple(map(name_of, [readers] if isinstance(readers, str | Node) else readers))
        is_code = callable(obj) and not isinstance(obj, TensorKind)
        name = current.name(getattr(obj, "__name__", type(obj).__name__).strip("<>").lower() if is_code else "tensor")
        tags, description = checks.tags([label.tags, *checks.tags(tags)]), str(description or label.description)
        message = ObjectMessage(obj, id, tags, description, names, name, dict(current.attrs))
        return RemoteFunction(self, message) if is_code else self._keep(message, Pointer(self, id))

    def _keep(self, message: ObjectMessage, pointer: Pointer) -> Pointer:
        for other in trees.leaves(message.object):
            if isinstance(other, Pointer) and not isinstance(other.location, str):
                self._meet(other.location)
        batched = self._batch is not None  # It travels later, and must be what it is now.
        content = trees.mapped(lambda x: _copy(x) if batched else x, message.object)
        self._enqueue(ObjectMessage(**vars(message) | {"object": content}), pointer._label(message), message.object)
        if (device := scopes.current_scope().device) and trees.tensors(content):
            self._command("object.place", pointer.id_at_location, device, result=pointer)
        return pointer

    def search(self, *tags: str | Sequence[str]) -> list[Pointer]:
        """Pointers to the objects that bear all the tags, and that you may get. Dropping them frees nothing."""
        return [self._revive(found.object)._label(found) for found in self._ask(Search(checks.tags(tags)))]

    def fetch(self, pointer: Pointer, reason: str = "") -> Pointer:
        """Have this node request a copy of an object from the node that holds it, which must `allow` that."""
        pointer._node._flush()
        self._meet(pointer._node)
        twin = Pointer(self, pointer.id_at_location)
        [reference] = self._ask(Pull(pointer.id_at_location, pointer._node.name, reason))
        twin.name, twin.tags, twin.description = pointer.name, pointer.tags, pointer.description
        return twin._describe(reference)

    def dataset(self, name: str, target: str | None = None) -> RemoteDataset:
        """A registered dataset that allows pointers. With a `target`, each item ends with that column."""
        if not isinstance(name, str) or not isinstance(target, str | None):
            raise ConfigError("A dataset and its target are each given by one name.")
        rows, data_type, _ = self._call(Operation("dataset.describe", (DatasetHandle(self.name, name),)))
        return RemoteDataset(self, DatasetHandle(self.name, name, rows, data_type, target))

    @property
    def torch(self) -> Any:
        """torch's functions, run on this node."""
        return _Torch(self)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Commands travel together, and the first error is raised at the end. Nothing after that error is done."""
        if self._batch:
            yield
            return
        token = _batches.set(_batches.get({}) | {self: (batch := _Batch())})
        try:
            yield
            self._flush()
        finally:
            batch.ended = True
            _batches.reset(token)

    @property
    def _batch(self) -> _Batch | None:
        batch = _batches.get({}).get(self)
        return batch if batch and not batch.ended else None

    def _flush(self) -> Any:
        """Send what this thread's batch holds so far. Returns the outcome of the last item."""
        if not (batch := self._batch):
            return None
        return batch.checked(self._send(batch))

    def _get(self, id: int, reason: str) -> Any:
        message = self._ask(ObjectRequestMessage(id, self._researcher, str(reason)))
        require(isinstance(message, ObjectMessage), f"{self.name} sent something other than an object.")
        return hook.labelled(trees.mapped(self._revive, message.object), message)

    def _request(self, id: int, reason: str) -> int:
        return self._ask(Disclose(id, reason))

    def _command(self, name: str, *args: Any, result: Pointer | None = None) -> None:
        self._enqueue(Call(name, trees.mapped(trees.to_symbol, args), {}), result, None)

    def _call(self, operation: Operation) -> Any:
        name, current, out = operation.operator, scopes.current_scope(), operation.kwargs.get("out")
        target = operation.args[0] if operators.writes_first(name) else out if isinstance(out, Pointer) else None
        spelled = operation.map(partial(_spelled, self._batch is not None))
        label = ObjectMessage(
            None, name="" if target is not None else current.name(operation.name), attrs=dict(current.attrs)
        )
        id = trees.new_id() if target is None else target.id_at_location
        call = Call(name, spelled.args, spelled.kwargs, id, torch.is_grad_enabled(), label.name, label.attrs)
        if target is not None or _gives_nothing(name):
            self._enqueue(call, target, operation)
            return target
        if _gives_one(operation):
            pointer = Pointer(self, id)._label(label)
            self._enqueue(call, pointer, operation)
            return pointer
        outcome = self._enqueue(call, None, operation, now=True)
        made = trees.mapped(lambda x: self._revive(x, True)._label(label) if isinstance(x, Reference) else x, outcome)
        return _with_names(name, made)

    def _claim(self, id: int) -> Claim:
        with self._lock:
            if not (claim := self._claims.get(id)) or not claim.holds:
                claim = self._claims[id] = Claim(id, self._dropped)
            return claim

    def _revive(self, record: Any, collect: bool = False) -> Any:
        """The pointer or handle that a record stands for. Anything else is returned as it is."""
        return revived(record, self._peer, collect)

    def _meet(self, other: "Node") -> None:  # noqa: B027
        """Nodes in this process have no roster, so they know only those that they have been shown."""

    def _enqueue(self, item: Call | ObjectMessage, result: Pointer | None, operands: object, now: bool = False) -> Any:
        tracing.require_not_tracing()
        shared = self._batch
        batch = shared or _Batch()
        batch.items.append((item, result, operands))
        if result is not None:
            result._awaited = True
        if shared and not now:
            return self._send(batch) if len(batch.items) >= _MOST_QUEUED else None
        return batch.checked(self._send(batch))

    def _send(self, batch: _Batch) -> Any:
        items, batch.items, outcomes = batch.items, [], list[Any]()
        try:
            if items and not batch.error:
                handles = (a for item, _, _ in items if isinstance(item, Call) for a in item.args[:1])
                datasets = tuple({handle.name for handle in handles if isinstance(handle, DatasetHandle)})
                outcomes, failure = self._transmit(Operate(), [item for item, _, _ in items], datasets)
                batch.error = failure.error(self.name) if failure else None
        except FedmqError as error:
            batch.error = error.with_traceback(None)
        for position, (_, pointer, _) in enumerate(items):
            if pointer is not None:
                outcome = outcomes[position] if position < len(outcomes or ()) else None
                pointer._describe(outcome) if isinstance(outcome, Reference) else setattr(pointer, "_awaited", False)
        return outcomes[-1] if outcomes else None

    def _ask(self, action: Action) -> Any:
        self._flush()
        tree, failure = self._transmit(action, None)
        if failure:
            raise failure.error(self.name)
        return tree

    def _transmit(self, action: Action, payload: Any, datasets: tuple[str, ...] = ()) -> tuple[Any, Failure | None]:
        with self._lock:
            freed = tuple(self._dropped.popleft() for _ in range(min(len(self._dropped), 500_000)))
            try:
                return self._exchange(Remote(action, freed, datasets), payload)
            except FedmqError:
                self._dropped.extend(id for id in freed if id not in self._claims)
                raise


class _Torch:
    def __init__(self, node: Node) -> None:
        self._node = node

    def __dir__(self) -> list[str]:
        return [name.removeprefix("torch.") for name in operators.public() if name.startswith("torch.")]

    def __getattr__(self, name: str) -> Any:
        if not (function := operators.public().get(f"torch.{name}")):
            raise AttributeError(f"torch.{name} is not among the operators that nodes allow.")

        def run(*args: Any, **kwargs: Any) -> Any:
            given = scopes.with_defaults(function, args, kwargs)
            given |= {"device": torch.device(given["device"])} if given.get("device") else {}
            return self._node._call(Operation(f"torch.{name}", args, given))

        return run


def revived(record: Any, locate: Any, collect: bool = False) -> Any:
    """`locate` gives the node of a name. A decoded pointer frees nothing, since the original may still be in use."""
    if isinstance(record, Reference):
        pointer = Pointer(
            locate(record.location),
            record.id_at_location,
            id=record.id or None,
            owner=record.owner,
            garbage_collect_data=collect,
        )
        pointer._collects = collect or record.garbage_collect_data
        return pointer._describe(record)
    if isinstance(record, DatasetHandle):
        return RemoteDataset(locate(record.location), record)
    if isinstance(record, LoaderHandle):
        return RemoteDataLoader(revived(record.dataset, locate), record.batch_size, record.shuffle, record.drop_last)
    return record


def _gives_nothing(name: str) -> bool:
    return name in ("Tensor.backward", "operator.setitem") or name.startswith("set.")


def _gives_one(operation: Operation) -> bool:
    """Whether the result is sure to be one tensor, so that a batch need not wait for it."""
    home, _, name = operation.operator.partition(".")
    if home == "operator":
        return all(one._awaited or one._shape is not None for one in operation.args if isinstance(one, Pointer))
    return home in ("torch", "Tensor", "functional", "linalg", "random") and name not in operators.SEVERAL


def _with_names(operator: str, result: Any) -> Any:
    """Such as `values` and `indices`, which do not travel."""
    home, _, name = operator.partition(".")
    kind = getattr(torch.return_types, f"linalg_{name}" if home == "linalg" else name, None)
    return kind(result) if kind and isinstance(result, tuple) and len(result) == kind.n_fields else result


def _spelled(batched: bool, operand: Any) -> Any:
    if isinstance(operand, Pointer):
        return operand._operand()
    if isinstance(operand, TensorKind):
        raise OperationError(f"A {type(operand).__name__} cannot be an operand on a node.")
    return _copy(operand) if batched and isinstance(operand, torch.Tensor | np.ndarray) else trees.to_symbol(operand)


def _copy(value: Any) -> Any:
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter(value.detach().clone(), value.requires_grad)
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value.copy() if isinstance(value, np.ndarray) else value
