"""What a round and an evaluation tell the researcher."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedmq.shared.text import Tabular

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

    @property
    def _validation(self) -> dict[str, float]:
        """`metrics`, renamed where a name would clash with a field: the held-out loss is `validation_loss`."""
        return {f"validation_{name}" if name in vars(self) else name: value for name, value in self.metrics.items()}


def as_frame(reports: Sequence[Report]) -> "pd.DataFrame":
    import pandas as pd

    rest = ("nodes", "missing", "seconds", "bytes_up", "bytes_down")
    rows = [{"round": r.round, "loss": r.loss, **r._validation, **{key: vars(r)[key] for key in rest}} for r in reports]
    return pd.DataFrame(rows, columns=None if rows else ["round", "loss", *rest])


@dataclass(frozen=True, repr=False)
class Evaluation(Tabular):
    """Each metric over all rows together, and for each node. `missing` says why a node is left out."""

    overall: Mapping[str, float]
    by_node: Mapping[str, Mapping[str, float]]
    rows: Mapping[str, int]
    missing: Mapping[str, str]

    def _table(self) -> list[list[str]]:
        lines = [*((node, self.rows[node], values) for node, values in self.by_node.items())]
        lines.append(("overall", sum(self.rows.values()), self.overall))
        body = [[name, f"{rows:,}", *(f"{value:.4f}" for value in values.values())] for name, rows, values in lines]
        return [["node", "rows", *self.overall], *body]
