"""A worker that answers statistics of one dataset."""

from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import numpy as np

from fedmq.node.statistics import counts, models
from fedmq.node.statistics.sample import Sample
from fedmq.shared.data import selection
from fedmq.shared.data.split import split
from fedmq.shared.data.table import Table
from fedmq.shared.errors import PolicyError, ProtocolError
from fedmq.shared.privacy.secure_sum import summands
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Computed, Job, Statistic

_STATISTICS: dict[str, Callable[..., dict[str, Any]]] = {
    function.__name__: function
    for function in (
        *(counts.moments, counts.histogram, counts.crosstab, counts.categories, counts.survival),
        *(models.design_moments, models.glm, models.cox),
    )
}


class StatisticsSession:
    def __init__(self, files: Mapping[str, BinaryIO]) -> None:
        self._table = Table.from_tree(bundle.read(files["dataset"]))

    def run(self, job: Job, files: Mapping[str, BinaryIO], progress: Callable[[int, int], None]) -> Computed:
        request, table = job.request, self._table
        assert isinstance(request.command, Statistic) and request.setup
        if request.command.name not in _STATISTICS:
            raise ProtocolError("This node does not know that statistic. Its owner must upgrade fedmq.")
        rows = split(table, request.setup.holdout, request.setup.group, job.min_rows).training
        rows = rows[selection.included(table, job.assignment.where, job.min_rows)[rows]]
        if len(rows) < job.min_rows:
            raise PolicyError(f"It has fewer training rows than its min_rows, {job.min_rows}.")
        limits = (1, 1, 0) if job.exempt else (job.min_rows, job.min_cell, job.rows_per_parameter)
        with np.errstate(all="ignore"):
            sums = _STATISTICS[request.command.name](Sample(table, rows, *limits), **request.command.arguments)
        bundle.write(files["result"], summands.exact(sums) if request.secrecy else sums)
        return Computed(len(rows))
