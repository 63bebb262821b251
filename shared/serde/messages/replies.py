"""What nodes answer."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from fedmq.shared.errors import FedmqError, named
from fedmq.shared.serde.messages.commands import Column, Ticket
from fedmq.shared.serde.messages.membership import Signed
from fedmq.shared.text import visible

DELIVERED, REFUSED = "delivered", "refused"  # the status of a model, unless its plan is pending


@dataclass(frozen=True)
class Reply:
    ticket: Ticket
    attempt: int
    result: Result

    @property
    def has_file(self) -> bool:
        return isinstance(self.result, Computed) or (isinstance(self.result, Returned) and self.result.payload is None)


@dataclass(frozen=True)
class Failure:
    """`kind` names an error class. `private` may quote the data, so only a simulated node passes it on."""

    kind: str
    message: str
    private: str = ""

    @classmethod
    def of(cls, error: FedmqError) -> Failure:
        return cls(type(error).__name__, str(error), error.private)

    def error(self, node: str | None) -> FedmqError:
        return named(self.kind)(visible(f"{self.message}\n\n{self.private}".strip()[:30_000], keep="\n"), node=node)


@dataclass(frozen=True)
class Found:
    datasets: tuple[Listing, ...] = ()


@dataclass(frozen=True)
class Listing:
    """`whole` names the float columns that hold only whole numbers, and `unsettled` those that may be personal.

    The three fields after `budgeted` tell whether a secure sum is allowed, would pool the counts, and is required.
    `orientation` is that of all its scans, such as RAS. `revision` changes whenever an update changes the data.
    `files` are the columns that name an image or a scan. `uses` are those that it allows whoever asked.
    """

    name: str
    rows: int
    columns: tuple[Column, ...]
    identifier: str | None = None
    data_type: str = "table"
    whole: tuple[str, ...] = ()
    unsettled: tuple[str, ...] = ()
    budgeted: bool = False
    min_secure_nodes: int = 3
    local_thresholds: bool = False
    require_secure: bool = False
    orientation: str = ""
    revision: int = 0
    files: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()


@dataclass(frozen=True)
class Pong:
    versions: dict[str, str]
    running: int
    queued: int
    paused: bool


@dataclass(frozen=True)
class Submitted:
    """Where a plan, a study or a model stands. `detail` says what the owner has yet to do, or why it is refused."""

    status: str
    missing_imports: tuple[str, ...] = ()
    detail: str = ""


@dataclass(frozen=True)
class Computed:
    """Work done on `rows` rows. The weights, gradients or sums are in the parcel that goes with it.

    `loss` is NaN where it is withheld. `revision` is that of the dataset.
    """

    rows: int
    steps: int = 0
    loss: float = 0.0
    revision: int = 0


@dataclass(frozen=True)
class SessionOpened:
    key: Signed


@dataclass(frozen=True)
class Returned:
    """The outcome of a `Remote`: a tree, in `payload` or else in a parcel, and the failure that cut it short.

    `disclosure` goes from a worker to its consumer, and no further. So do the tokens of the disclosures that are now
    `outdated`. A value that `is_kept` for a release stays on the node's disk until its researcher has `Received` it.
    """

    payload: bytes | None = None
    failure: Failure | None = None
    disclosure: Disclosure | None = None
    outdated: tuple[str, ...] = ()
    is_kept: bool = False


@dataclass(frozen=True)
class Disclosure:
    """What an owner sees of a private object. `token` names the object as it is now, which draws on `datasets`."""

    token: str
    value: str
    operations: tuple[str, ...]
    poisoned: bool
    datasets: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()


Result = Failure | Found | Pong | Submitted | SessionOpened | Computed | Returned


class Phase(enum.IntEnum):
    QUEUED = 0
    WORKING = 1
    APPROVAL = 2
    PAUSED = 3
    BLOCKED = 4
    ASK_AGAIN = 5  # The request has waited, and goes on only if its sender repeats it.


@dataclass(frozen=True)
class Status:
    """Why there is no reply yet."""

    ticket: Ticket
    phase: Phase
    detail: str = ""
