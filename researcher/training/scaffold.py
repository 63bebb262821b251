"""Scaffold on the researcher's side (Karimireddy et al. 2020).

Nodes send the change in their own variate. The global variate is the mean of all members' variates, weighted as
the updates are, so that training converges to the optimum that the aggregator implies. It is summed anew each round
from a file for each node, never kept as a running total. That keeps it exact when a node misses a round, joins or
leaves: a member that has not trained yet counts as zero, and one that has left does not count.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedmq.researcher.training.aggregation import Aggregate, Part, checked
from fedmq.researcher.training.aggregators import Aggregator, FedNova, Krum, Mean, TrimmedMean
from fedmq.researcher.training.run import Run
from fedmq.researcher.training.secure_rounds import Total
from fedmq.shared.algorithms.evaluation import OVERALL
from fedmq.shared.errors import ConfigError, RoundError
from fedmq.shared.optim.aux_variables import SCAFFOLD
from fedmq.shared.serde import bundle
from fedmq.shared.serde.tensors import Array, Blocks
from fedmq.shared.text import listed
from fedmq.shared.weights import Weights, flat


class Scaffold:
    """An `AuxServer`. Under secure aggregation only the weighted total is known, so no variate can be taken out."""

    def __init__(self, run: Run) -> None:
        self._run, self._secure = run, bool(run.settings.secure)
        counted = set(self._with_state())
        if self._secure and (left := sorted(counted - {one.node for one in run.datasets})):
            raise ConfigError(
                f"With secure aggregation, Scaffold cannot forget {listed(left)}. Keep it in the cohort and go on "
                "without it by Sync(quorum), or fork the run with `cohort=`."
            )

    def outgoing(self) -> Mapping[str, Array | Blocks]:
        """The global variate."""
        zeros, counts = self._run.zero_gradients(), self._counts()
        if not self._secure:
            parts = [Part(self._of(node) or zeros, count) for node, count in counts.items()]
            return Aggregate(Mean(), parts, zeros).weights()
        means = {}
        for name, total in self._totals().items():
            mean = (total / sum(counts.values())).astype(flat(zeros[name]).dtype)
            means[name] = mean.view(zeros[name].dtype).reshape(zeros[name].shape)
        return means

    def check(self, node: str, sent: object) -> None:
        checked(node, f"{SCAFFOLD} variables", sent, self._run.zero_gradients())

    def accept(self, round: int, sent: Mapping[str, Weights]) -> None:
        for node, change in sent.items():
            old = self._of(node) or self._run.zero_gradients()
            new = {name: np.asarray(old[name] + change[name]) for name in old}
            bundle.save(self._run.directory.file(round, f"variate.{node}"), new)

    def accept_total(self, round: int, total: Total) -> None:
        for node, rows in total.rows.items() if self._run.settings.aggregator == Mean() else ():
            if (record := self._run.last_with_state(node)) and record.rows[node] != rows:
                raise RoundError(
                    "Its number of rows has changed, and Scaffold's secure total cannot weigh it anew. Go on with "
                    "`experiment.fork(new_directory, afresh=True)`.",
                    node=node,
                )
        changes = total.added(SCAFFOLD)
        totals = {name: old + changes[name] for name, old in self._totals().items()}
        bundle.save(self._run.directory.file(round, "variates"), totals)

    def replied(self) -> Mapping[str, Mapping[str, object]]:
        """Each node's variate, which is the sum of the changes that it has sent."""
        if self._secure:
            return {OVERALL: {SCAFFOLD: self.outgoing()}} if self._with_state() else {}
        return {node: {SCAFFOLD: self._of(node)} for node in self._with_state()}

    def files(self, round: int) -> set[Path]:
        """Also of the nodes that have left: they keep their own, and may come back."""
        directory = self._run.directory
        if self._secure:
            return {directory.file(round, "variates")}
        nodes = {path.suffix[1:] for path in directory.file(0).parent.glob("*.variate.*")}
        return set(filter(None, (self._path(node, round) for node in nodes)))

    def _with_state(self) -> list[str]:
        counted = {node for record in self._run.directory.records for node in record.rows}
        return sorted(filter(self._run.state_of, counted))

    def _totals(self) -> Weights:
        if any(self._run.state_of(one.node) for one in self._run.datasets):
            return bundle.load(self._run.directory.file(self._run.done, "variates"))
        return {name: np.zeros(flat(zeros).size) for name, zeros in self._run.zero_gradients().items()}

    def _path(self, node: str, until: int | None = None) -> Path | None:
        record = self._run.last_with_state(node, until)
        return self._run.directory.file(record.report.round, f"variate.{node}") if record else None

    def _of(self, node: str) -> Weights | None:
        path = self._path(node)
        return bundle.load(path) if path else None

    def _counts(self) -> dict[str, float]:
        """How much each member's variate counts: as much as its update does."""
        run, aggregator = self._run, self._run.settings.aggregator
        records = {one.node: run.directory.last_counted(one.node) for one in run.datasets}
        rows: dict[str, float] = {}
        for one in run.datasets:  # One that has not trained yet has its rows estimated.
            record = records[one.node]
            rows[one.node] = (
                record.rows[one.node] if record else max(1, int(one.rows * (1 - run.settings.holdout) + 0.5))
            )
        if aggregator in (Mean(), FedNova()):
            return rows
        # A rule that picks among the values, or among the updates, treats all nodes alike.
        kind = type(aggregator)
        picks = kind in (Krum, TrimmedMean) or (
            kind.combine is not Aggregator.combine and kind.weigh is Aggregator.weigh
        )
        weighed = {node: record.weights[node] for node, record in records.items() if record and node in record.weights}
        if picks or aggregator == Mean(weighted=False) or not sum(weighed.values()):
            return dict.fromkeys(rows, 1.0)
        per_row = sum(weighed.values()) / sum(rows[node] for node in weighed)
        return {node: weighed.get(node, per_row * rows[node]) for node in rows}
