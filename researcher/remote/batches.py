"""Commands that wait to be sent to a node in one message."""

import copy
from dataclasses import dataclass, field

from fedmq.researcher.remote.pointer import Pointer
from fedmq.shared.errors import FedmqError
from fedmq.shared.serde.messages import Call, ObjectMessage


@dataclass(frozen=True, eq=False)
class Queued:
    """A command in a batch, and the pointer to its result.

    `operands` is never read. It keeps the pointers alive, so that no object is freed before the command has run.
    """

    command: Call | ObjectMessage
    result: Pointer | None
    operands: object


@dataclass
class Batch:
    """The commands that have not been sent yet, and the first error among those that have."""

    queue: list[Queued] = field(default_factory=list)
    error: FedmqError | None = None
    ended: bool = False  # An asyncio task that began inside the `with` block may outlive it.

    def raise_if_failed(self) -> None:
        # Raising the error itself would make a cycle, from it through its traceback to this batch. The operands
        # would then stay on the node until Python's next garbage collection.
        if self.error:
            raise copy.copy(self.error)
