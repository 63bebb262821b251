"""The privacy that a run has cost each node, worked out from its history."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedmq.researcher.training import lineage
from fedmq.researcher.training.manifest import Manifest
from fedmq.researcher.training.options import DP, as_privacy
from fedmq.researcher.training.reports import Record
from fedmq.shared.privacy.dp import accounting
from fedmq.shared.serde.messages import Train


def epsilons(manifest: Manifest, records: Sequence[Record]) -> dict[str, float]:
    """A node that was asked may have answered, so a missed round counts too. So do the rounds before a fork."""
    own = manifest.experiment.settings
    rows = {one.node: accounting.training_rows(one.rows, own["holdout"]) for one in manifest.cohort}
    rounds = Counter[tuple[str, int, Train, int | None]]()
    for record in records:
        ancestor = lineage.trained_by(manifest.lineage, record.report.round)
        if not (settings := ancestor.settings if ancestor else own)["dp"]:
            continue
        command = Train(settings["epochs"], settings["steps"], as_privacy(DP(**settings["dp"])))
        batch_size = settings["batch_size"] and settings["batch_size"] * settings["accumulate"]
        rows |= record.rows
        asked = (*record.rows, *record.report.missing, *(record.open if record is records[-1] else ()))
        rounds.update((node, rows[node], command, batch_size) for node in asked if node in rows)
    spent = {node: np.zeros(len(accounting.ORDERS)) for node in sorted(rows)}
    for (node, size, command, batch_size), count in rounds.items():
        spent[node] += count * accounting.cost(accounting.mechanism(command, batch_size, size))
    return {node: accounting.epsilon(total, own["dp"]["delta"]) for node, total in spent.items()}
