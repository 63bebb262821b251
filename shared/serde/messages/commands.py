"""What a researcher asks of nodes."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any

from fedmq.shared.errors import require
from fedmq.shared.serde.messages.membership import Signed
from fedmq.shared.serde.messages.values import ObjectRequestMessage
from fedmq.shared.text import is_name

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=", "in", "not in")
LEAST_CLIP = 1e-12  # Below it, a gradient could exceed the clip while its squares, and so its norm, round to zero.


@dataclass(frozen=True)
class Ticket:
    """With its sender, the identity of a request. Asking with the same ticket is asking the same question."""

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
            not self.setup or self.setup.source or isinstance(self.command, Statistic | Masking), "A plan is empty."
        )
        require(self.attempt < 2**63, "A request has an invalid attempt.")


@dataclass(frozen=True)
class Assignment:
    """One node's part. It starts from its state after round `base`, and holds on to those of the rounds in `keep`."""

    dataset: str
    base: int = 0
    keep: tuple[int, ...] = ()
    where: tuple[Criterion, ...] = ()

    def __post_init__(self) -> None:
        require(is_name(self.dataset), "A request has an invalid name for a dataset.")


@dataclass(frozen=True)
class Criterion:
    """`value` is a tuple for "in" and "not in". A date is ISO text."""

    column: str
    op: str
    value: Any

    def __post_init__(self) -> None:
        values = self.value if isinstance(self.value, tuple) and self.op in ("in", "not in") else (self.value,)
        require(
            self.op in COMPARISONS and all(isinstance(v, str | int | float) for v in values),
            "A criterion is malformed.",
        )

    def __str__(self) -> str:
        return f"{self.column} {self.op} {self.value!r}"


@dataclass(frozen=True)
class Secrecy:
    """The result is released only into a sum over at least `threshold` of the `cohort`, perhaps `weighted` by rows."""

    cohort: tuple[str, ...]
    threshold: int
    weighted: bool

    def __post_init__(self) -> None:
        count = len(set(self.cohort))
        require(count / 2 < self.threshold <= count == len(self.cohort), "A secure sum's threshold is not a majority.")


@dataclass(frozen=True)
class Setup:
    """What stays the same through a run: the plan, and how the cohort's data is to be read.

    `recipe` has the fields of a fitted preprocessor. In a `private` run, the training rows are used only by DP-SGD.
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

    def __post_init__(self) -> None:
        require(
            self.framework in ("torch", "sklearn") or not self.source,
            "A plan is for an unknown framework. Upgrade fedmq.",
        )
        require(isinstance(self.fields, dict), "A plan's fields are malformed.")
        require(0 <= self.holdout < 1 and self.batch_size != 0, "A request has impossible settings.")

    @property
    def plan_hash(self) -> str:
        return plan_hash(self.source) if self.source else ""


BUILT_IN = Setup("", "", {})  # for commands that need no plan


def plan_hash(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()


@dataclass(frozen=True)
class Column:
    name: str
    type: str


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
class Inspect:
    """Load the plan's data, and report its `Labels`."""


@dataclass(frozen=True)
class Train:
    epochs: int | None = None
    steps: int | None = None
    privacy: Privacy | None = None
    compression: Compression | None = None

    def __post_init__(self) -> None:
        require(bool(self.epochs) != bool(self.steps), "Training needs either epochs or steps.")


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
class Statistic:
    name: str
    arguments: Any

    def __post_init__(self) -> None:
        require(is_name(self.name) and isinstance(self.arguments, dict), "A statistic is malformed.")


@dataclass(frozen=True)
class Masking:
    """A later step of the secure sum that began with the request whose step is `origin`.

    `statements` are what nodes signed in the step before. `terms` are the encoding to mask, or the sealed shares.
    """

    verb: str
    origin: str
    part: int
    statements: tuple[Signed, ...]
    terms: Any

    def __post_init__(self) -> None:
        require(self.verb in ("mask", "confirm", "unmask") and self.part < 2, "A step of a secure sum is unknown.")

    @property
    def own_step(self) -> str:
        return f"{self.origin}-{self.verb}-{self.part}"


@dataclass(frozen=True)
class Evaluate:
    """Measure the model of `round`, on the held-out rows or on all of them."""

    metrics: tuple[str, ...]
    held_out: bool
    round: int


@dataclass(frozen=True)
class Gradients:
    pass


@dataclass(frozen=True)
class Cancel:
    """Drop whatever these runs asked in attempts up to `until`, also what has yet to arrive."""

    runs: tuple[str, ...]
    until: int

    def __post_init__(self) -> None:
        require(len(self.runs) <= 8 and all(map(is_name, self.runs)) and self.until < 2**63, "A cancel is malformed.")


@dataclass(frozen=True)
class Remote:
    """One exchange with a researcher's objects on a node. Its ticket's round is a sequence number.

    Objects in `freed` are deleted first. `payload` is a tree, unless it is so large that it comes as a parcel.
    """

    action: Action
    freed: tuple[int, ...] = ()
    datasets: tuple[str, ...] = ()
    payload: bytes | None = None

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
class Pull:
    """Request an object from the node `source`, and keep it."""

    id: int
    source: str
    reason: str


Action = Operate | Search | ObjectRequestMessage | Disclose | Pull
Planless = Search | Ping | Cancel | Remote
Command = Planless | Submit | Inspect | Train | Evaluate | Gradients | Statistic | Masking
