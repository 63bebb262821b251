"""Measuring a `TorchPlan`'s model: its loss, the built-in metrics, and the plan's own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fedmq.node.training.trainer import Batch
from fedmq.shared.algorithms import metrics
from fedmq.shared.algorithms.plan_step import Measured
from fedmq.shared.errors import PlanError
from fedmq.shared.plans.torch_plan import TorchPlan
from fedmq.shared.serde.tensors import Array

_RESHAPING = ("Squeeze", "Unsqueeze", "View", "Reshape", "Select", "Slice", "ToCopy")


@dataclass(frozen=True)
class Measuring:
    """`batches` begins a pass over the rows."""

    plan: TorchPlan
    model: torch.nn.Module
    batches: Callable[[], Iterator[Batch]]

    @torch.no_grad()
    def measure(self, names: Sequence[str]) -> Measured:
        from_scores = metrics.among(names, *metrics.OF_SCORES)
        total, rows, predictions = 0.0, 0, []
        for batch in self.batches() if from_scores or "loss" in names else ():
            if "loss" in names:
                total += number(self.plan.loss(self.model, batch.content), "loss") * batch.rows
                rows += batch.rows
            if from_scores:
                predictions.append([_doubles(part) for part in self._predicted(batch)])
        found = None
        if predictions:
            scores, targets = map(np.concatenate, zip(*predictions, strict=True))
            chances = scores.min() >= 0 and scores.max() <= 1 and self._ends_in_sigmoid(batch)
            found = metrics.Predictions(scores, targets, "chances" if chances else "logits")
        own = self._own([name for name in names if name not in metrics.BUILT_IN])
        return Measured(found, {"loss": (total, rows), **own})

    def _predicted(self, batch: Batch) -> Sequence[torch.Tensor]:
        pair = self.plan.predict(self.model, batch.content)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise PlanError("`predict` must return a pair, (scores, targets).")
        return pair

    @torch.enable_grad()
    def _ends_in_sigmoid(self, batch: Batch) -> bool:
        """Taken for logits, such scores would all mean the positive class."""
        step = getattr(self._predicted(batch)[0], "grad_fn", None)
        while step and step.name().startswith(_RESHAPING):
            step = step.next_functions[0][0]
        return bool(step and step.name().startswith("Sigmoid"))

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


def _doubles(values: object) -> Array:
    return np.atleast_1d(torch.as_tensor(values).detach().to_dense().cpu().double().numpy())


def number(value: object, hook: str) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    if not isinstance(value, int | float | np.number):
        raise PlanError(f"`{hook}` must give a single number, not {type(value).__name__}.")
    return float(value)
