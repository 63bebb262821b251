"""Between a node's consumer and its workers."""

from __future__ import annotations

from dataclasses import dataclass

from fedmq.shared.serde.messages.commands import Assignment, Remote, Request
from fedmq.shared.serde.messages.replies import Listing, Reply


@dataclass(frozen=True)
class WorkerMessage:
    message: WorkerConfig | Job | ObjectCommand | Progress | Reply


@dataclass(frozen=True)
class WorkerConfig:
    """A worker's terms for life. `path` is the dataset's own file, if the plan may have it.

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
class Job:
    """A request and the policy's limits on it. `files` labels the descriptors that come with it.

    A statistic is `exempt` from the thresholds if it goes into a secure sum. A `budgeted` dataset discloses no labels.
    """

    request: Request
    files: tuple[str, ...]
    min_rows: int
    min_update_rows: int
    min_cell: int
    max_steps: int
    rows_per_parameter: int = 0
    exempt: bool = False
    budgeted: bool = False
    mechanism: Mechanism | None = None

    @property
    def assignment(self) -> Assignment:
        [assignment] = self.request.assignments.values()
        return assignment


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
