"""Between a node's consumer and its workers."""

from __future__ import annotations

from dataclasses import dataclass

from fedmq.shared.serde.messages.commands import Assignment, Remote, Request, Selection, Thresholds
from fedmq.shared.serde.messages.preparation import Apply, Preparation
from fedmq.shared.serde.messages.replies import Listing, Result


@dataclass(frozen=True)
class WorkerMessage:
    message: WorkerConfig | WorkerJob | Count | Extract | MakeColumn | Score | ObjectCommand | Progress | Finished


@dataclass(frozen=True)
class WorkerConfig:
    """The settings that a worker is started with. They never change.

    `path` is the dataset's own file, if the plan may have it.

    `folders` hold images or scans, which are read as they are needed. A worker that keeps objects has a `researcher`.
    """

    node: str
    scratch: str
    path: str | None
    device: str
    threads: int
    confine: bool
    max_memory: int
    max_file: int
    folders: tuple[Folder, ...] = ()
    researcher: str = ""

    def folder_of(self, dataset: str) -> str | None:
        return next((folder.path for folder in self.folders if folder.dataset == dataset), None)


@dataclass(frozen=True)
class Folder:
    """Where the files lie that a dataset's table names."""

    dataset: str
    path: str


@dataclass(frozen=True)
class WorkerJob:
    """A request and the policy's limits on it. `files` labels the descriptors that come with it.

    A `budgeted` dataset discloses no labels. Jobs with equal `inputs` have the same weights and state, and those with
    equal `sent_once` the same layout and fixed weights.

    A step in a secure sum has `pooling`. Without `any_expression`, only those that need no study are
    evaluated. Under `require_secure`, no step may put one site's own sums into a total. It `may_boost` if the
    dataset allows that use.
    """

    request: Request
    files: tuple[str, ...]
    thresholds: Thresholds
    max_steps: int
    selection: SelectionCounts
    inputs: bytes = b""
    pooling: Pooling | None = None
    budgeted: bool = False
    mechanism: Mechanism | None = None
    any_expression: bool = False
    require_secure: bool = False
    may_boost: bool = False
    sent_once: str = ""

    @property
    def assignment(self) -> Assignment:
        [assignment] = self.request.assignments.values()
        return assignment


@dataclass(frozen=True)
class Count:
    """Has a table's worker count the patients in a selection, and compare it with those in the file "earlier"."""

    selection: Selection
    thresholds: Thresholds
    any_expression: bool
    files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Extract:
    """Has a table's worker write the prepared table, which is all that a plan's worker is given.

    With `columns`, it has only those. With `thresholds`, its derived columns must meet them.
    """

    preparation: Preparation
    any_expression: bool
    files: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    thresholds: Thresholds | None = None


@dataclass(frozen=True)
class MakeColumn:
    """Has an analysis's worker write the values of a `@column` step, if its rows are of at `least` so many patients."""

    change: Apply
    least: int
    files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Lacking:
    """A table's worker needs columns that only an analysis can make: the last stage of each of these `origins`."""

    origins: tuple[Preparation, ...]


@dataclass(frozen=True)
class Score:
    """Has a worker apply the exported model at its `path` to the rows in the file "dataset"."""

    files: tuple[str, ...]


@dataclass(frozen=True)
class Slot:
    """Some earlier selections, and the least difference from them. It is `too_near` if one is of a few patients."""

    number: int
    digest: bytes
    nearest: int
    too_near: bool


@dataclass(frozen=True)
class SelectionCounts:
    """The patients whom `where` has `included` and `excluded`, and of the first those on each side of the holdout.

    `slots` compare it with those that have passed here before.
    """

    filtered: bool
    included: int
    excluded: int
    selected: int
    other_side: int
    slots: tuple[Slot, ...] = ()


@dataclass(frozen=True)
class Pooling:
    """The nodes' key for hashing labels, and whether this node `leads` them. The totals so far come as a file."""

    secret: bytes
    leads: bool


@dataclass(frozen=True)
class Mechanism:
    """A round of DP-SGD: `steps` batches, each of which takes each patient with the chance `rate`.

    `rows` is the expected number of training rows.
    """

    noise: float
    rate: float
    steps: int
    clip: float
    rows: int


@dataclass(frozen=True)
class ObjectCommand:
    """A command for a worker that keeps objects. All of `requesters` must be allowed what it takes away.

    `datasets` are those that it names, and `released` the tokens that the owner has approved.
    """

    remote: Remote
    requesters: tuple[str, ...]
    files: tuple[str, ...] = ()
    datasets: tuple[Listing, ...] = ()
    released: tuple[str, ...] = ()
    quota: int = 0
    lease: int = 0


@dataclass(frozen=True)
class Progress:
    done: int
    total: int


@dataclass(frozen=True)
class Finished:
    """After a round, the consumer is also told the `patients` who trained, and those behind the update.

    A worker whose job has `left_processes` is ended, and they with it.
    """

    result: Result | SelectionCounts | Lacking
    patients: int = 0
    update_patients: int = 0
    left_processes: bool = False
