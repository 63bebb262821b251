"""Commands that wait to be sent to a node in one message."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fedmq.researcher.remote.object_state import ObjectState
from fedmq.shared.errors import FedmqError
from fedmq.shared.serde.messages import Call, ObjectMessage


@dataclass(frozen=True, eq=False)
class Queued:
    """A command in a batch, and what is known of its result.

    `operands` is never read. It keeps the command's pointers alive, so that no object is freed before it has run.
    `on_outcome` is given what the node answered, if the command has succeeded.
    """

    command: Call | ObjectMessage
    result: ObjectState | None
    operands: object
    on_outcome: Callable[[Any], None] | None = None


@dataclass
class Batch:
    """The commands that have not been sent yet, and the first error among those that have.

    One that `is_held` has no `with` block to end it, should the code that holds it fail. So it also ends with an
    error of its own, and with any download.
    """

    queue: list[Queued] = field(default_factory=list)
    error: FedmqError | None = None
    ended: bool = False  # An asyncio task that began inside the `with` block may outlive it.
    is_held: bool = False
    changes_gradients: bool = False  # whether any gradient that is known here may be outdated by the queue

    def raise_if_failed(self) -> None:
        # Raising the error itself would make a cycle, from it through its traceback to this batch. The operands
        # would then stay on the node until Python's next garbage collection.
        if self.error:
            self.ended |= self.is_held
            raise copy.copy(self.error)
