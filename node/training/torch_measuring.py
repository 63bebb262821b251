"""Measuring a `TorchPlan`'s model: its loss, the built-in metrics, and the plan's own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fedmq.node.training.batches import Batch
from fedmq.node.training.torch_scores import Scores
from fedmq.shared.algorithms import metrics
from fedmq.shared.algorithms.metrics import Family
from fedmq.shared.algorithms.plan_step import Measured
from fedmq.shared.errors import PlanError
from fedmq.shared.plans import torch_meaning
from fedmq.shared.plans.torch_plan import TorchPlan


@dataclass(frozen=True)
class Measuring:
    """`batches` begins a pass over the rows."""

    plan: TorchPlan
    model: torch.nn.Module
    batches: Callable[[], Iterator[Batch]]

    @torch.no_grad()
    def measure(self, names: Sequence[str]) -> Measured:
        scores = Scores(names)
        total, rows = 0.0, 0
        for batch in self.batches() if scores.are_wanted or "loss" in names else ():
            if "loss" in names:
                total += number(self.plan.loss(self.model, batch.content), "loss") * batch.rows
            if scores.are_wanted:
                predicted = self._predicted(batch)
                if not rows and metrics.among(names, Family.OVERLAP, *metrics.OF_CLASSES):
                    scores.meaning = torch_meaning.meaning(self.plan, self.model, batch.content)
                scores.add(*predicted, batch.indices)
            rows += batch.rows
        predictions, overlaps = scores.in_order()
        own = self._own([name for name in names if name not in metrics.BUILT_IN])
        return Measured(predictions, {"loss": (total, rows), **own}, overlaps)

    def _predicted(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        pair = self.plan.predict(self.model, batch.content)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise PlanError("`predict` must return a pair, (scores, targets).")
        scores, targets = (torch.as_tensor(part).as_subclass(torch.Tensor).detach().to_dense() for part in pair)
        return scores, targets

    def _own(self, names: Sequence[str]) -> dict[str, tuple[float, float]]:
        made = self.plan.metrics(self.model, _Contents(self.batches)) if names else {}
        means = {}
        for asked in names:
            if (name := metrics.in_plan(asked)) not in made:
                raise PlanError(f"{name!r} is neither a built-in metric nor one that the plan's `metrics` returns.")
            if not isinstance(made[name], tuple | list) or len(made[name]) != 2:
                raise PlanError(f"The plan's metric {name!r} must be a pair, (sum, weight).")
            means[asked] = number(made[name][0], "metrics"), number(made[name][1], "metrics")
        return means


@dataclass(frozen=True)
class _Contents:
    """Unlike a generator, it can be gone through twice."""

    batches: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[object]:
        return (batch.content for batch in self.batches())


def number(value: object, hook: str) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    if not isinstance(value, int | float | np.number):
        raise PlanError(f"`{hook}` must give a single number, not {type(value).__name__}.")
    return float(value)
