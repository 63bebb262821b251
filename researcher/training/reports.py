"""What a round and an evaluation tell the researcher."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Report:
    """One committed round.

    `loss` is the training loss, weighted by rows, and `metrics` are those of `validate`. `nodes` were counted and
    `missing` were asked in vain. `bytes_up` is what the researcher sent, and `bytes_down` what it received.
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
