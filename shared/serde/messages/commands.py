"""What a researcher asks of nodes."""

from __future__ import annotations

import enum
import hashlib
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from fedmq.shared.errors import require
from fedmq.shared.serde.messages.membership import Signed
from fedmq.shared.serde.messages.preparation import Preparation
from fedmq.shared.serde.messages.values import ObjectRequestMessage
from fedmq.shared.text import is_name

TRAIN_STEP = "train"  # the one ticket under which a round may be trained into a secure sum
ANALYSIS = "analysis"  # in the place of a plan's framework
PRECISIONS = ("bf16", "fp16")
MAX_CARD = 1 << 20  # characters of a model card
_LONGEST_PATH = 500
LEAST_CLIP = 1e-12  # Below it, a gradient could exceed the clip while its squares, and so its norm, round to zero.


@dataclass(frozen=True)
class Ticket:
    """With its sender, the identity of a request. A request with the same ticket is a repeat of it."""

    run: str
    round: int
    step: str

    def __post_init__(self) -> None:
        require(is_name(self.run) and is_name(self.step) and 0 <= self.round < 2**62, "A ticket is malformed.")


@dataclass(frozen=True)
class Request:
    """One command for any number of nodes. A higher `attempt` retries a failure, but never repeats a result."""

    ticket: Ticket
    attempt: int
    command: Command
    setup: Setup | None = None
    assignments: dict[str, Assignment] = field(default_factory=dict)
    secrecy: Secrecy | None = None

    def __post_init__(self) -> None:
        require(self.setup or isinstance(self.command, Planless), "A request lacks its plan.")
        require(
            not self.setup or self.setup.source or isinstance(self.command, _WithoutText),
            "A plan is empty.",
        )
        require(self.attempt < 2**63, "A request has an invalid attempt.")

    def selection(self, assignment: Assignment) -> Selection:
        """The rows that it is about. For a round that is its `where` alone: its worker counts who trains."""
        side = self.command.side if isinstance(self.command, Compute) else Side.EVERY
        if not self.setup or side == Side.EVERY or (side == Side.TRAINING and not self.setup.holdout):
            return Selection(assignment.preparation.selecting())
        preparation, group = assignment.preparation, self.setup.group
        may_derive_group = group and preparation.study
        return Selection(preparation if may_derive_group else preparation.selecting(), side, self.setup.holdout, group)


@dataclass(frozen=True)
class Assignment:
    """One node's part. It starts from its state after round `base`, and holds on to those of the rounds in `keep`.

    In a fork, that state may be one of the same researcher's `base_run`. With `revisions`, the dataset must have one.
    """

    dataset: str
    base: int = 0
    keep: tuple[int, ...] = ()
    preparation: Preparation = field(default_factory=Preparation)
    base_run: str = ""
    revisions: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        require(is_name(self.dataset), "A request has an invalid name for a dataset.")
        require(not self.base_run or is_name(self.base_run), "A request has an invalid name for a run.")


class Side(enum.IntEnum):
    """Of the holdout."""

    EVERY = 0
    TRAINING = 1
    HELD_OUT = 2


@dataclass(frozen=True)
class Selection:
    """The rows of a dataset that a request is about."""

    preparation: Preparation = field(default_factory=Preparation)
    side: Side = Side.EVERY
    holdout: float = 0.0
    group: str | None = None

    @property
    def is_everyone(self) -> bool:
        return not self.preparation.stages and self.side == Side.EVERY


@dataclass(frozen=True)
class Thresholds:
    """The keys of a policy that the gate enforces. `local` is its secure_thresholds."""

    min_rows: int
    min_update_rows: int
    min_cell: int
    rows_per_parameter: int
    local: bool


@dataclass(frozen=True)
class Secrecy:
    """An update is released only into a sum over at least `threshold` of the `cohort`, perhaps `weighted` by rows."""

    cohort: tuple[str, ...]
    threshold: int
    weighted: bool

    def __post_init__(self) -> None:
        count = len(set(self.cohort))
        require(count / 2 < self.threshold <= count == len(self.cohort), "A secure sum's threshold is not a majority.")

    @property
    def needs_all(self) -> bool:
        """No node may drop out, so there is never a mask to take off."""
        return self.threshold == len(self.cohort)


@dataclass(frozen=True)
class Setup:
    """What stays the same through a run: the plan, and how the cohort's data is to be read.

    `recipe` has the fields of a fitted preprocessor. In a `private` run, the training rows are used only by DP-SGD.
    `model_bytes` tells an owner the size of the weights that a round sends, if that is known yet.
    """

    source: str
    framework: str
    fields: Any
    seed: int = 0
    batch_size: int | None = None
    holdout: float = 0.0
    group: str | None = None
    columns: tuple[Column, ...] = ()
    labels: Labels | None = None
    assets: tuple[Asset, ...] = ()
    recipe: Any = None
    private: bool = False
    model_bytes: int = 0

    def __post_init__(self) -> None:
        require(
            self.framework in ("torch", "sklearn", ANALYSIS) or not self.source,
            "A plan is for an unknown framework. Upgrade fedmq.",
        )
        require(isinstance(self.fields, dict), "A plan's fields are malformed.")
        require(0 <= self.holdout < 1 and self.batch_size != 0, "A request has impossible settings.")

    @classmethod
    def of_analysis(cls, source: str) -> Setup:
        """All else comes with each call of a step."""
        return cls(source, ANALYSIS, {})

    @property
    def plan_hash(self) -> str:
        return plan_hash(self.source) if self.source else ""


BUILT_IN = Setup("", "", {})  # for commands that need no plan


@lru_cache(32)
def plan_hash(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()


@dataclass(frozen=True)
class Column:
    """`shape` is that of each row's array or image. Of images that differ in size, it has only the channels."""

    name: str
    type: str
    description: str = ""
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Labels:
    """What the nodes must agree on before they train.

    `categories` maps each text target to its values. `classes` and `features` shape a scikit-learn model.
    """

    categories: Any = field(default_factory=dict)
    classes: Any = ()
    features: int = 0

    def __post_init__(self) -> None:
        require(isinstance(self.categories, dict), "Labels are malformed.")
        for values in (self.classes, *self.categories.values()):
            plain = isinstance(values, tuple) and all(isinstance(value, str | int | float) for value in values)
            require(plain, "Labels are malformed.")


@dataclass(frozen=True)
class Asset:
    """A data file of the experiment. `path` starts with the asset's name."""

    path: str
    size: int
    sha256: str

    def __post_init__(self) -> None:
        safe = "\0" not in self.path and not {"", ".", ".."} & set(self.path.split("/"))
        require(safe, "An asset has an invalid path.")
        require(len(self.path) <= _LONGEST_PATH, f"An asset's path has more than {_LONGEST_PATH} characters.")
        require(re.fullmatch("[0-9a-f]{64}", self.sha256), "An asset has an invalid hash.")


@dataclass(frozen=True)
class Search:
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ping:
    pass


@dataclass(frozen=True)
class Submit:
    """Put a plan before the owner, without running it."""


@dataclass(frozen=True)
class Propose:
    """Put a study before the owner, without asking anything under it."""


@dataclass(frozen=True)
class Deliver:
    """Keep the model after `round` of `run` under this name, for the owner to use. Its weights are in a parcel.

    Only the nodes that trained it have an assignment. Each adds the `local` layers from its own state.
    """

    name: str
    run: str
    round: int
    inputs: Inputs
    local: tuple[str, ...]
    card: str

    def __post_init__(self) -> None:
        require(is_name(self.name) and is_name(self.run) and len(self.card) <= MAX_CARD, "A delivery is malformed.")


@dataclass(frozen=True)
class Inputs:
    """The kind of dataset that a model takes, and how the cohort of these `sites` was prepared.

    `features` are the columns that it needs, if they are known. Those in `files` name images, or scans that all have
    this `orientation`.
    """

    data_type: str
    identifier: str | None
    features: tuple[str, ...]
    files: tuple[str, ...]
    orientation: str
    preparation: Preparation
    sites: tuple[str, ...]


@dataclass(frozen=True)
class Train:
    """A step is taken on `accumulate` batches together, and `steps` counts those."""

    epochs: int | None = None
    steps: int | None = None
    privacy: Privacy | None = None
    compression: Compression | None = None
    accumulate: int | None = None
    clip_norm: float | None = None
    precision: str | None = None

    def __post_init__(self) -> None:
        require(bool(self.epochs) != bool(self.steps), "Training needs either epochs or steps.")
        sound = self.accumulate != 0 and (self.clip_norm is None or self.clip_norm > 0)
        require(sound and self.precision in (None, *PRECISIONS), "A request has impossible settings.")


@dataclass(frozen=True)
class Privacy:
    """DP-SGD, with this `noise` or, if that is 0, with the least that keeps `rounds` rounds within `epsilon`."""

    noise: float
    epsilon: float
    delta: float
    clip: float
    rounds: int

    def __post_init__(self) -> None:
        calibrated = not self.noise and 0 < self.epsilon < 1e6 and self.rounds > 0
        sound = 0 < self.delta < 1 and LEAST_CLIP <= self.clip < 1e30
        require(sound and (calibrated or 0.1 <= self.noise <= 1e6), "A request has impossible privacy settings.")


@dataclass(frozen=True)
class Compression:
    kind: str
    fraction: float = 1.0

    def __post_init__(self) -> None:
        require(self.kind in ("bf16", "int8", "top") and 0 < self.fraction <= 1, "A compression is unknown.")


@dataclass(frozen=True)
class OpenSession:
    """Make a key for secure steps among the nodes that the request names. The ticket's step names the session."""


@dataclass(frozen=True)
class Compute:
    """Run a step on one `side` of the rows. Its arguments are in a parcel. A plan has the model of `round`."""

    step: str
    side: Side = Side.EVERY
    round: int = 0
    secure: SecureCall | None = None

    def __post_init__(self) -> None:
        require(is_name(self.step), "A step has an invalid name.")


@dataclass(frozen=True)
class SecureCall:
    """A step's place in a session. The nodes' signed `keys` come along until one call has been answered."""

    session: str
    number: int
    keys: tuple[Signed, ...] = ()


@dataclass(frozen=True)
class Masking:
    """A later stage of a secure round. `statements` are what the nodes signed in the stage before.

    The values are masked with an `encoding`, and a node unmasks with the `shares` that each other node sealed for it.
    """

    verb: str
    part: int
    statements: tuple[Signed, ...]
    encoding: Encoding | None = None
    shares: dict[str, SealedShares] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(self.verb in ("mask", "confirm", "unmask") and self.part < 2, "A stage of a secure round is unknown.")

    @property
    def own_step(self) -> str:
        return f"{TRAIN_STEP}-{self.verb}-{self.part}"


@dataclass(frozen=True)
class Encoding:
    """Each tensor of an update is scaled by its power of two, into words of so many `bits`."""

    bits: int
    exponents: tuple[int, ...]


@dataclass(frozen=True)
class SealedShares:
    by_recipient: dict[str, bytes]


@dataclass(frozen=True)
class Gradients:
    """Of the model after `round`, over the training rows."""

    round: int


@dataclass(frozen=True)
class Cancel:
    """Drop whatever this run asked in attempts up to `until`, also what has yet to arrive."""

    run: str
    until: int

    def __post_init__(self) -> None:
        require(is_name(self.run) and self.until < 2**63, "A cancel is malformed.")


@dataclass(frozen=True)
class Settle:
    """The researcher has stored this run up to `round`, and asks nothing more for now.

    A node keeps only the states that its assignment names. It does nothing if the run has gone further.
    """

    run: str
    round: int

    def __post_init__(self) -> None:
        require(is_name(self.run) and self.round < 2**62, "A request to settle a run is malformed.")


@dataclass(frozen=True)
class Remove:
    """Delete all of this run for good, with its local layers."""

    run: str

    def __post_init__(self) -> None:
        require(is_name(self.run), "A request to remove a run is malformed.")


@dataclass(frozen=True)
class Remote:
    """One exchange with a researcher's objects on a node. Its ticket's round is a sequence number.

    Objects in `freed` are deleted first. `payload` is a tree, unless it is so large that it comes as a parcel.
    A sender with a `timeout` also waits that long for the owner's decision on a release.
    """

    action: Action
    freed: tuple[int, ...] = ()
    datasets: tuple[str, ...] = ()
    payload: bytes | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        require(len(self.datasets) <= 8 and all(map(is_name, self.datasets)), "A command names invalid datasets.")


@dataclass(frozen=True)
class Operate:
    """The payload lists objects to keep and calls to make, in order."""


@dataclass(frozen=True)
class Disclose:
    """Ask the owner to release a private object."""

    id: int
    reason: str


@dataclass(frozen=True)
class Received:
    """The released value of an object has arrived, so the node need not keep it."""

    id: int


@dataclass(frozen=True)
class Pull:
    """Request an object from the node `source`, and keep it."""

    id: int
    source: str
    reason: str


Action = Operate | Search | ObjectRequestMessage | Disclose | Received | Pull
Planless = Search | Ping | Cancel | Settle | Remove | Remote
_WithoutText = Compute | OpenSession | Masking | Propose | Deliver
Command = Planless | Submit | Propose | Deliver | Train | Masking | Gradients | OpenSession | Compute
