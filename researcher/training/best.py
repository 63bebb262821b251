"""What `keep_best` means: the name of a metric, with + before it if more is better, and - if less is."""

import math
from collections.abc import Sequence

from fedmq.researcher.training.lineage import Lineage, may_be_best
from fedmq.researcher.training.reports import Record
from fedmq.shared.algorithms import metrics
from fedmq.shared.errors import ConfigError


def direction(keep_best: str) -> tuple[str, int]:
    """The metric, and 1 if more of it is better, else -1. A built-in metric needs no sign."""
    if keep_best[0] in "+-":
        return keep_best[1:], 1 if keep_best[0] == "+" else -1
    if keep_best in metrics.UNRANKED:
        raise ConfigError(f"Neither more nor less {keep_best} is better, so it cannot pick the best round. Use brier.")
    if keep_best not in metrics.BUILT_IN:
        raise ConfigError(
            f"{keep_best!r} is no built-in metric. If it is the plan's own, write keep_best='+{keep_best}' if more of "
            f"it is better, or '-{keep_best}' if less is."
        )
    return keep_best, -1 if metrics.metric(keep_best).lower_is_better else 1


def spelled(keep_best: str) -> str:
    """Without a + that says nothing, so that a run is the same one either way."""
    name, _ = direction(keep_best)
    is_ranked = name in metrics.BUILT_IN and name not in metrics.UNRANKED
    return name if is_ranked and keep_best[0] == "+" and not metrics.metric(name).lower_is_better else keep_best


def round_of(records: Sequence[Record], keep_best: str, lineage: Lineage) -> int | None:
    """The earliest of the best rounds. One whose metric is undefined is never the best.

    Scores on different nodes do not compare. So a round that had all nodes beats any that lacked one, and the search
    begins anew when the cohort changes.
    """
    (name, sign), best = direction(keep_best), None
    for record in records:
        score = sign * record.report.metrics.get(name, math.nan)
        if math.isnan(score) or not may_be_best(lineage, record.report.round):
            continue
        if best and record.validated == best.validated:
            best = record if score > sign * best.report.metrics[name] else best
        elif not best or record.validated is not None:
            best = record
    return best.report.round if best else None
