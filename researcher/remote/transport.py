"""How commands reach one node: in batches, and together with the ids of the objects that were dropped."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fedmq.researcher.remote import tracing
from fedmq.researcher.remote.batches import Batch, Queued
from fedmq.researcher.remote.claims import Claim
from fedmq.researcher.remote.pointer import Location
from fedmq.shared.errors import FedmqError
from fedmq.shared.serde.messages import (
    Action,
    Call,
    DatasetHandle,
    Failure,
    ObjectMessage,
    Operate,
    Remote,
)

_MAX_QUEUED = 1000  # commands of a batch in one message
_MAX_FREED = 500_000  # ids of dropped objects in one message

_batches: ContextVar[dict["Transport", Batch]] = ContextVar("fedmq batches")


class Transport(ABC):
    """Sends the commands of `researcher` to the node `name`. A subclass says how one message gets there."""

    def __init__(self, name: str, researcher: str) -> None:
        self.name = name
        self.researcher = researcher
        self._claims: weakref.WeakValueDictionary[int, Claim] = weakref.WeakValueDictionary()
        self._dropped: deque[int] = deque()  # ids of the objects that the next command frees
        self._lock = threading.RLock()

    @abstractmethod
    def _exchange(self, remote: Remote, payload: object) -> tuple[object, Failure | None]:
        """Carry one message to the node. Returns the tree that it answered with, and its failure if there was one."""

    @abstractmethod
    def peer(self, name: str) -> Location | str:
        """The node of that name if this one knows it, or else just the name."""

    @abstractmethod
    def add_peer(self, other: Location) -> None:
        """Make sure that `peer` finds another node."""

    @abstractmethod
    def close(self) -> None:
        """Free the objects that were dropped since the last command, because no other will follow."""

    @contextmanager
    def batch(self) -> Iterator[None]:
        """A context in which commands are queued. Inside another, it adds nothing."""
        if self._batch:
            yield
            return
        batch = Batch()
        token = _batches.set(_batches.get({}) | {self: batch})
        try:
            yield
            self.flush()
        finally:
            batch.ended = True
            _batches.reset(token)

    @property
    def in_batch(self) -> bool:
        """Whether this thread or task has a batch open on this node."""
        return self._batch is not None

    def enqueue(self, queued: Queued, send_now: bool = False) -> object:
        """Add a command to the open batch. With `send_now`, or outside a batch, send it and return its outcome."""
        tracing.require_not_tracing()
        open_batch = self._batch
        batch = open_batch or Batch()
        batch.queue.append(queued)
        if queued.result is not None:
            queued.result.state.pending = True
        if open_batch and not send_now:
            if len(batch.queue) >= _MAX_QUEUED:
                self._send(batch)
            return None
        outcome = self._send(batch)
        batch.raise_if_failed()
        return outcome

    def ask(self, action: Action) -> Any:
        """Send an action that cannot be part of a batch, and return the node's answer."""
        self.flush()
        tree, failure = self._transmit(action, None)
        if failure:
            raise failure.error(self.name)
        return tree

    def flush(self) -> None:
        """Send the commands that wait in the open batch, if there is one."""
        if batch := self._batch:
            self._send(batch)
            batch.raise_if_failed()

    def claim(self, id: int) -> Claim:
        """The claim that all pointers to this object share."""
        with self._lock:
            claim = self._claims.get(id)
            if not claim or not claim.active:
                claim = self._claims[id] = Claim(id, self._dropped)
            return claim

    @property
    def _batch(self) -> Batch | None:
        """The batch that this thread or task has open on this node."""
        batch = _batches.get({}).get(self)
        return batch if batch and not batch.ended else None

    def _send(self, batch: Batch) -> object:
        """Send a batch's queue, and return the last outcome. An error is not raised, but noted in the batch."""
        queue, batch.queue = batch.queue, []
        outcomes: list[object] = []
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
                queued.result.state.end_pending(outcomes[position] if position < len(outcomes) else None)
        return outcomes[-1] if outcomes else None

    def _transmit(self, action: Action, payload: object, datasets: tuple[str, ...] = ()) -> tuple[Any, Failure | None]:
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


def _datasets_named(commands: Sequence[Call | ObjectMessage]) -> tuple[str, ...]:
    first_operands = [command.args[0] for command in commands if isinstance(command, Call) and command.args]
    return tuple({operand.name for operand in first_operands if isinstance(operand, DatasetHandle)})
