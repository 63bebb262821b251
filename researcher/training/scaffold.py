"""Scaffold on the researcher's side (Karimireddy et al. 2020).

Nodes send the change in their own variate. The global variate is the mean of all members' variates, weighted as
the updates are, so that training converges to the optimum that the aggregator implies. It is summed anew each round
from a file for each node, never kept as a running total. That keeps it exact when a node misses a round, joins or
leaves: a member that has not trained yet counts as zero, and one that has left does not count.
"""

import copy
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedmq.researcher.training.aggregation import Aggregate, Part
from fedmq.researcher.training.aggregators import Aggregator, Krum, Mean, TrimmedMean
from fedmq.researcher.training.run import Run
from fedmq.shared.errors import ConfigError, OptimizerError
from fedmq.shared.optim.aux_variables import SCAFFOLD, scaffold_modules
from fedmq.shared.optim.wrappers import is_pipeline
from fedmq.shared.plans.plan import overrides, set_context
from fedmq.shared.serde import bundle
from fedmq.shared.serde.tensors import Array, Blocks
from fedmq.shared.text import listed
from fedmq.shared.weights import Weights, flat


def uses_scaffold(run: Run) -> bool:
    """Whether the run uses Scaffold. Raises if its modules are not one on each side."""
    plan, server, made = copy.copy(run.plan), run.settings.server_optimizer, None
    if overrides(plan, "optimizer"):
        model = run.framework.build(plan, run.settings.seed)
        set_context(plan, round=1)
        made = plan.optimizer(model)  # type: ignore[attr-defined]
    on_nodes = [side for one in (made.values() if isinstance(made, dict) else [made]) for side in _sides(one)]
    on_server = _sides(server)
    for found, own, where in ((on_nodes, "client", "The plan's optimizer"), (on_server, "server", "server_optimizer")):
        if found not in ([], [own]):
            raise OptimizerError(f"{where} may have one Scaffold {own} module, but it has: {', '.join(found)}.")
    if not run.settings.scaffold and bool(on_nodes) != bool(on_server):
        raise OptimizerError("Scaffold needs its module on both sides. Add the other, or pass scaffold=True.")
    used, own_step = bool(run.settings.scaffold or on_nodes), plan.framework == "torch" and overrides(plan, "step")
    if used and own_step:
        raise OptimizerError("Scaffold corrects each gradient, so it cannot be used with a plan's own `step`.")
    if isinstance(made, dict) and not own_step:
        raise OptimizerError("`optimizer` may return a dict of several only in a plan with its own `step`.")
    return used


def _sides(optimizer: object) -> list[str]:
    modules = scaffold_modules(optimizer.modules) if is_pipeline(optimizer) else ()
    return [module.name.removeprefix(f"{SCAFFOLD}-") for module in modules]


class Scaffold:
    """An `AuxServer`. Under secure aggregation only the weighted total is known, so no variate can be taken out."""

    def __init__(self, run: Run) -> None:
        self._run, self._secure = run, bool(run.settings.secure)
        counted = {node for record in run.directory.records for node in record.rows}
        if self._secure and (left := sorted(counted - {one.node for one in run.datasets})):
            raise ConfigError(
                f"With secure aggregation, Scaffold cannot forget {listed(left)}. Keep it in the cohort and go on "
                "without it by Sync(quorum), or start a new run with `weights=experiment.model()`."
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

    def accept(self, node: str, round: int, sent: Weights) -> None:
        old = self._of(node) or self._run.zero_gradients()
        new = {name: np.asarray(old[name] + sent[name]) for name in old}
        bundle.save(self._run.directory.file(round, f"variate.{node}"), new)

    def accept_mean(self, round: int, rows: Mapping[str, int], mean: Mapping[str, Array]) -> None:
        count = sum(rows.values()) if self._run.settings.aggregator == Mean() else len(rows)
        totals = {name: old + count * mean[name] for name, old in self._totals().items()}
        bundle.save(self._run.directory.file(round, "variates"), totals)

    def files(self) -> set[Path]:
        """Each node's latest, also of those that have left: they keep their own, and may come back."""
        nodes = {path.suffix[1:] for path in self._run.directory.file(0).parent.glob("*.variate.*")}
        return {self._totals_path, *filter(None, map(self._path, nodes))}

    @property
    def _totals_path(self) -> Path:
        return self._run.directory.file(self._run.done, "variates")

    def _totals(self) -> Weights:
        if self._run.done:
            return bundle.load(self._totals_path)
        return {name: np.zeros(flat(zeros).size) for name, zeros in self._run.zero_gradients().items()}

    def _path(self, node: str) -> Path | None:
        record = self._run.directory.last_counted(node)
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
        if aggregator == Mean():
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
