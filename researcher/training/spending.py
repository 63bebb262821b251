"""The privacy that a run has cost each node, worked out from its history."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedmq.researcher.training import lineage
from fedmq.researcher.training.lineage import Restart
from fedmq.researcher.training.manifest import Manifest
from fedmq.researcher.training.options import DP, as_privacy
from fedmq.researcher.training.reports import Record
from fedmq.shared.errors import BudgetExceededError
from fedmq.shared.privacy.dp import accounting
from fedmq.shared.serde.messages import Train


def require_rounds_left(dp: DP | None, manifest: Manifest, done: int, more: int = 1) -> None:
    if dp and dp.rounds and done + len(restarts := _restarts(manifest)) + more > dp.rounds:
        again = f" {len(restarts) + more - 1} of them had to be given up." if restarts or more > 1 else ""
        raise BudgetExceededError(f"{dp} is spent after its {dp.rounds} rounds, and nothing of it is left.{again}")


def _restarts(manifest: Manifest) -> list[Restart]:
    earlier = (one for ancestor in manifest.lineage for one in ancestor.restarts if one.round <= ancestor.round)
    return [*earlier, *manifest.restarts]


def epsilons(manifest: Manifest, records: Sequence[Record]) -> dict[str, float]:
    """A node that was asked may have answered, so a missed round counts too, and one that was given up.

    So do the rounds before a fork.
    """
    own = manifest.experiment.settings
    rows = {one.node: accounting.training_rows(one.rows, own["holdout"]) for one in manifest.cohort}
    rounds = Counter[tuple[str, int, Train, int | None]]()

    def add(round: int, asked: Sequence[str]) -> None:
        ancestor = lineage.trained_by(manifest.lineage, round)
        if (settings := ancestor.settings if ancestor else own)["dp"]:
            command = Train(settings["epochs"], settings["steps"], as_privacy(DP(**settings["dp"])))
            batch_size = settings["batch_size"] and settings["batch_size"] * settings["accumulate"]
            rounds.update((node, rows[node], command, batch_size) for node in asked if node in rows)

    for record in records:
        ancestor = lineage.trained_by(manifest.lineage, record.report.round)
        rows |= record.rows if (ancestor.settings if ancestor else own)["dp"] else {}
        add(
            record.report.round, (*record.rows, *record.report.missing, *(record.open if record is records[-1] else ()))
        )
    for restart in _restarts(manifest):
        add(restart.round, restart.nodes)
    spent = {node: np.zeros(len(accounting.ORDERS)) for node in sorted(rows)}
    for (node, size, command, batch_size), count in rounds.items():
        spent[node] += count * accounting.cost(accounting.mechanism(command, batch_size, size))
    return {node: accounting.epsilon(total, own["dp"]["delta"]) for node, total in spent.items()}
