"""Scaffold on the researcher's side (Karimireddy et al. 2020).

Nodes send the change in their own variate. The global variate is the mean of all members' variates, weighted as
the updates are, so that training converges to the optimum that the aggregator implies. It is summed anew each round
from a file for each node, never kept as a running total. That keeps it exact when a node misses a round, joins or
leaves: a member that has not trained yet counts as zero, and one that has left does not count.
"""

import copy
from pathlib import Path
from typing import Any

import numpy as np

from fedmq.researcher.training.aggregation import Aggregate, checked
from fedmq.researcher.training.aggregators import Mean, Update
from fedmq.researcher.training.run import Run
from fedmq.researcher.training.secure_rounds import Total
from fedmq.shared.errors import ConfigError, OptimizerError, RoundError
from fedmq.shared.optim.scaffold import NAME
from fedmq.shared.optim.wrappers import is_pipeline
from fedmq.shared.plans.plan import overrides, set_context
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import AuxVariable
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


def _sides(optimizer: Any) -> list[str]:
    modules = optimizer.modules if is_pipeline(optimizer) else ()
    return [module.name.removeprefix(f"{NAME}-") for module in modules if module.aux_name == NAME]


class Variates:
    def __init__(self, run: Run) -> None:
        self._run = run

    def outgoing(self, round: int) -> Path:
        """The global variate for `round`. Once written it stands, so that a restart asks the same question."""
        path = self._run.directory.file(round, "aux")
        if not path.exists():
            zeros = self._run.zero_gradients()
            members = [Update(node, count, self._of(node) or zeros) for node, count in _counts(self._run).items()]
            bundle.save(path, [AuxVariable(NAME, "state", Aggregate(Mean(), members, zeros).weights())])
        return path

    def accept(self, node: str, round: int, aux: Any) -> None:
        """Store the node's new variate. It counts only once `round` is committed."""
        match aux:
            case [AuxVariable(module, "delta", value)] if module == NAME:
                zeros = self._run.zero_gradients()
                change, old = checked(node, "Scaffold variates", value, zeros), self._of(node) or zeros
            case _:
                raise RoundError("Its reply lacks its Scaffold variate.", node=node)
        path = self._run.directory.file(round, f"variate.{node}")
        bundle.save(path, {name: np.asarray(old[name] + change[name]) for name in old})

    def files(self) -> set[Path]:
        """Each node's latest, also of those that have left: they keep their own, and may come back."""
        nodes = {path.suffix[1:] for path in self._run.directory.file(0).parent.glob("*.variate.*")}
        return {path for node in nodes if (path := self._path(node))}

    def _path(self, node: str) -> Path | None:
        record = self._run.directory.last_counted(node)
        return self._run.directory.file(record.report.round, f"variate.{node}") if record else None

    def _of(self, node: str) -> Weights | None:
        path = self._path(node)
        return bundle.load(path) if path else None


class SummedVariates:
    """Under secure aggregation only the weighted total of the variates is known, so none can be taken out of it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        counted = {node for record in run.directory.records for node in record.rows}
        if left := sorted(counted - {entry.node for entry in run.entries}):
            raise ConfigError(
                f"With secure aggregation, Scaffold cannot forget {listed(left)}. Keep it in the cohort and go on "
                "without it by Sync(quorum), or start a new run with `weights=experiment.model()`."
            )

    def outgoing(self, round: int) -> Path:
        path = self._run.directory.file(round, "aux")
        if not path.exists():
            everyone, zeros = sum(_counts(self._run).values()), self._run.zero_gradients()
            means = {
                n: (total / everyone).astype(flat(zeros[n]).dtype).view(zeros[n].dtype).reshape(zeros[n].shape)
                for n, total in self._totals().items()
            }
            bundle.save(path, [AuxVariable(NAME, "state", means)])
        return path

    def accept(self, round: int, total: Total) -> None:
        count = sum(total.rows.values()) if self._run.settings.aggregator == Mean() else len(total.rows)
        totals = {name: old + count * total.sums[f"variate/{name}"] for name, old in self._totals().items()}
        bundle.save(self._run.directory.file(round, "variates"), totals)

    def files(self) -> set[Path]:
        return {self._run.directory.file(self._run.done, "variates")}

    def _totals(self) -> Weights:
        if self._run.done:
            return bundle.load(self.files().pop())
        return {name: np.zeros(flat(zeros).size) for name, zeros in self._run.zero_gradients().items()}


def _counts(run: Run) -> dict[str, int]:
    """How much each member's variate counts. One that has not trained yet has its rows estimated."""
    counts = {}
    for entry in run.entries:
        record = run.directory.last_counted(entry.node)
        rows = record.rows[entry.node] if record else max(1, int(entry.rows * (1 - run.settings.holdout) + 0.5))
        counts[entry.node] = rows if run.settings.aggregator == Mean() else 1
    return counts
