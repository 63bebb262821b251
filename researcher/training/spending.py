"""The privacy that a run has cost each node, worked out from its history."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedmq.researcher.training.options import DP, as_privacy
from fedmq.researcher.training.run_directory import Record
from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.privacy.dp import accounting
from fedmq.shared.serde.messages import Train


def epsilons(
    settings: Mapping[str, Any], datasets: Sequence[NodeDataset], records: Sequence[Record]
) -> dict[str, float]:
    """From the settings as they are stored. A node that was asked may have answered, so a missed round counts too."""
    dp = DP(**settings["dp"])
    command = Train(settings["epochs"], settings["steps"], as_privacy(dp))
    rows = {one.node: accounting.training_rows(one.rows, settings["holdout"]) for one in datasets}
    batch_size = settings["batch_size"] and settings["batch_size"] * settings["accumulate"]
    rounds = Counter[tuple[str, int]]()
    for record in records:
        rows |= record.rows
        unanswered = (*record.report.missing, *(record.open if record is records[-1] else ()))
        rounds.update((node, rows[node]) for node in (*record.rows, *unanswered) if node in rows)
    spent = {node: np.zeros(len(accounting.ORDERS)) for node in sorted(rows)}
    for (node, size), count in rounds.items():
        spent[node] += count * accounting.cost(accounting.mechanism(command, batch_size, size))
    return {node: accounting.epsilon(total, dp.delta) for node, total in spent.items()}
