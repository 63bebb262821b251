"""How commands reach one node: in batches, and together with the ids of the objects that were dropped."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from fedmq.researcher.remote import recorder
from fedmq.researcher.remote.batches import Batch, Queued
from fedmq.researcher.remote.claims import Claim
from fedmq.shared.errors import FedmqError, RoundError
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

    federation = 0  # equal for the nodes of one connection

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
    def peer(self, name: str) -> Any:
        """The `Node` of that name if this one knows it, or else just the name."""

    @abstractmethod
    def add_peer(self, other: Any) -> None:
        """Make sure that `peer` finds another node."""

    @abstractmethod
    def close(self) -> None:
        """Free the objects that were dropped since the last command, because no other will follow."""

    @contextmanager
    def batch(self) -> Iterator[None]:
        """A context in which commands are queued. Inside another, it adds nothing."""
        if self._batch and not self._batch.is_held:
            yield
            return
        self.flush()
        batch = Batch()
        token = _batches.set(_batches.get({}) | {self: batch})
        try:
            yield
            self.flush()
        finally:
            self._settle(batch.queue, outcomes=())
            batch.ended = True
            _batches.reset(token)

    def hold(self) -> None:
        """Open a batch that lasts until `end_hold`, unless one is open."""
        if not self._batch:
            still_open = {transport: batch for transport, batch in _batches.get({}).items() if not batch.ended}
            _batches.set(still_open | {self: Batch(is_held=True)})

    def end_hold(self, timeout: float | None = None) -> None:
        if (batch := self._batch) and batch.is_held:
            _batches.set({transport: other for transport, other in _batches.get().items() if transport is not self})
            batch.ended = True
            self._send(batch, timeout)
            batch.raise_if_failed()

    @property
    def in_batch(self) -> bool:
        """Whether this thread or task has a batch open on this node."""
        return self._batch is not None

    def enqueue(self, queued: Queued, send_now: bool = False) -> object:
        """Add a command to the open batch. With `send_now`, or outside a batch, send it and return its outcome."""
        recorder.require_not_tracing()
        open_batch = self._batch
        batch = open_batch or Batch()
        batch.queue.append(queued)
        if open_batch and not send_now:
            if len(batch.queue) >= _MAX_QUEUED:
                self._send(batch)
            return None
        outcome = self._send(batch)
        batch.raise_if_failed()
        return outcome

    def ask(self, action: Action, timeout: float | None = None) -> Any:
        """Send an action that cannot be part of a batch, and return the node's answer."""
        self.end_hold(timeout)
        self.flush(timeout)
        tree, failure = self._transmit(Remote(action, timeout=timeout), None)
        if failure:
            raise failure.error(self.name)
        return tree

    def flush(self, timeout: float | None = None) -> None:
        """Send the commands that wait in the open batch, if there is one."""
        if batch := self._batch:
            self._send(batch, timeout)
            batch.raise_if_failed()

    def expect_other_gradients(self) -> None:
        """Say that the command which comes next may change any gradient."""
        if batch := self._batch:
            batch.changes_gradients = True

    def note_gradient(self, id: int, gradient: object) -> None:
        """Keep the pointer to an object's gradient, or None, for as long as the object is claimed."""
        if claim := self._claims.get(id):
            claim.note_gradient(gradient)

    def claim_with_gradient(self, id: int) -> Claim | None:
        """The claim on an object, if its gradient is known and the user has not moved or deleted that."""
        if self._batch and self._batch.changes_gradients:
            self.flush()
        claim = self._claims.get(id)
        if not (claim and claim.active and claim.knows_gradient):
            return None
        gradient = claim.gradient
        is_intact = gradient is None or (gradient.location.name == self.name and gradient.garbage_collect_data)
        return claim if is_intact else None

    def claim(self, id: int) -> Claim:
        """The claim that all pointers to this object share."""
        with self._lock:
            claim = self._claims.get(id)
            if not claim or not claim.active:
                claim = self._claims[id] = Claim(id, self._dropped)
            return claim

    def is_claimed(self, id: int) -> bool:
        """Whether some pointer keeps this object alive."""
        claim = self._claims.get(id)
        return claim is not None and claim.active

    @property
    def _batch(self) -> Batch | None:
        """The batch that this thread or task has open on this node."""
        batch = _batches.get({}).get(self)
        return batch if batch and not batch.ended else None

    def _send(self, batch: Batch, timeout: float | None = None) -> object:
        """Send a batch's queue, and return the last outcome. An error is not raised, but noted in the batch."""
        queue, batch.queue, batch.changes_gradients = batch.queue, [], False
        outcomes: list[object] = []
        try:
            if queue and not batch.error:
                commands = [queued.command for queued in queue]
                remote = Remote(Operate(), datasets=_datasets_named(commands), timeout=timeout)
                tree, failure = self._transmit(remote, commands)
                outcomes = tree or []
                batch.error = failure.error(self.name) if failure else None
        except FedmqError as error:
            batch.error = error.with_traceback(None)
        finally:
            self._settle(queue, outcomes)
        return outcomes[-1] if outcomes else None

    def _settle(self, queue: Sequence[Queued], outcomes: Sequence[object]) -> None:
        """The commands beyond the `outcomes` have failed, have not run, or were interrupted."""
        for position, queued in enumerate(queue):
            if queued.result is not None:
                queued.result.end_pending(outcomes[position] if position < len(outcomes) else None)
            if queued.on_outcome and position < len(outcomes):
                queued.on_outcome(outcomes[position])
        if any(queued.on_outcome for queued in queue[len(outcomes) :]):
            for claim in list(self._claims.values()):
                claim.forget_gradient()

    def _transmit(self, remote: Remote, payload: object) -> tuple[Any, Failure | None]:
        """Exchange one message, which also frees the objects whose last pointer was dropped."""
        if not self._lock.acquire(timeout=remote.timeout or -1):
            raise RoundError(f"After {remote.timeout:g} s, another thread still waits for it.", node=self.name)
        count = min(len(self._dropped), _MAX_FREED)
        freed = tuple(self._dropped.popleft() for _ in range(count))
        try:
            return self._exchange(replace(remote, freed=freed), payload)
        except FedmqError:
            # The node may not have freed them. Try again next time, unless a new pointer has claimed the id.
            self._dropped.extend(id for id in freed if id not in self._claims)
            raise
        finally:
            self._lock.release()


def _datasets_named(commands: Sequence[Call | ObjectMessage]) -> tuple[str, ...]:
    first_operands = [command.args[0] for command in commands if isinstance(command, Call) and command.args]
    return tuple({operand.name for operand in first_operands if isinstance(operand, DatasetHandle)})
