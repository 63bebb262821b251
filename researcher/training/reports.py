"""What a round tells the researcher, and what the run's history keeps of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Report:
    """One committed round.

    `loss` is the training loss, weighted by rows, and `metrics` are those of `validate`. `nodes` were counted and
    `missing` were asked in vain. `bytes_up` is what the researcher sent, and `bytes_down` what it received.
    `update_norms` has the length of each node's change to the parameters, unless a secure sum hides that. `reasons`
    says why each missing node was not counted, and why any other was left out of the metrics.
    """

    round: int
    loss: float
    metrics: Mapping[str, float]
    nodes: tuple[str, ...]
    missing: tuple[str, ...]
    seconds: float
    bytes_up: int
    bytes_down: int
    node_losses: Mapping[str, float]
    update_norms: Mapping[str, float]
    reasons: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Record:
    """A line of the history.

    For each node that was counted, `rows` has its training rows, and `asked` the round in which it was asked, which
    names its state. `open` has that round for nodes that are still at work on a `Buffered` run. `revisions`
    says which state of its dataset each node had. `validated` has the nodes behind the report's metrics, or is None if
    some were absent. `weights` says how much the aggregator counted each node. `intervals` are the metrics'.
    """

    report: Report
    rows: Mapping[str, int]
    asked: Mapping[str, int]
    open: Mapping[str, int]
    revisions: Mapping[str, int]
    validated: Sequence[str] | None
    weights: Mapping[str, float]
    intervals: Mapping[str, Sequence[float]]


def validation_metrics(report: Report) -> dict[str, float]:
    """Its `metrics`, renamed where a name would clash with a field: the held-out loss is `validation_loss`."""
    renamed = {}
    for name, value in report.metrics.items():
        free = name
        while free in vars(report) or (free != name and free in report.metrics):
            free = f"validation_{free}"
        renamed[free] = value
    return renamed


def as_frame(reports: Sequence[Report]) -> "pd.DataFrame":
    import pandas as pd

    rest = ("nodes", "missing", "seconds", "bytes_up", "bytes_down")
    rows = [
        {"round": r.round, "loss": r.loss, **validation_metrics(r), **{key: vars(r)[key] for key in rest}}
        for r in reports
    ]
    return pd.DataFrame(rows, columns=None if rows else ["round", "loss", *rest])
