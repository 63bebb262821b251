"""Measuring a `TorchPlan`'s model: its loss, the built-in metrics, and the plan's own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fedmq.node.training import torch_scores
from fedmq.node.training.batches import Batch
from fedmq.shared.algorithms import metrics, overlap
from fedmq.shared.algorithms.metrics import Family, Predicts
from fedmq.shared.algorithms.plan_step import Measured
from fedmq.shared.errors import PlanError
from fedmq.shared.plans.torch_plan import TorchPlan
from fedmq.shared.serde.tensors import Array

_DECLARE = 'Say what they are in the plan, with `predicts = "probabilities"` or `predicts = "logits"`.'


@dataclass(frozen=True)
class Measuring:
    """`batches` begins a pass over the rows."""

    plan: TorchPlan
    model: torch.nn.Module
    batches: Callable[[], Iterator[Batch]]

    @torch.no_grad()
    def measure(self, names: Sequence[str]) -> Measured:
        of_rows, of_images = metrics.among(names, *metrics.OF_SCORES), metrics.among(names, Family.OVERLAP)
        total, rows, predictions, overlaps = 0.0, 0, [], []
        kind, in_unit_range = self.plan.predicts, True
        for batch in self.batches() if of_rows or of_images or "loss" in names else ():
            if "loss" in names:
                total += number(self.plan.loss(self.model, batch.content), "loss") * batch.rows
            if of_rows or of_images:
                scores, targets = self._predicted(batch)
                if not (rows or kind) and metrics.among(names, Family.OVERLAP, *metrics.OF_CLASSES):
                    kind = torch_scores.meaning(self.plan, self.model, batch.content, scores)
                in_unit_range &= not bool(((scores < 0) | (scores > 1)).any())
                if of_rows:
                    predictions.append((_array(scores, torch.float64), _array(targets, torch.float64)))
                if of_images:
                    threshold = 0.5 if kind == "probabilities" else 0.0
                    overlaps.append(overlap.of_images(_array(scores), _array(targets), threshold))
            rows += batch.rows
        found = None
        if predictions:
            all_scores, all_targets = map(np.concatenate, zip(*predictions, strict=True))
            found = metrics.Predictions(all_scores, all_targets, "logits" if kind is None else kind)
        _require_meaning(names, kind, in_unit_range, found)
        own = self._own([name for name in names if name not in metrics.BUILT_IN])
        return Measured(found, {"loss": (total, rows), **own}, np.concatenate(overlaps) if overlaps else None)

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


def _require_meaning(
    names: Sequence[str], kind: Predicts | None, in_unit_range: bool, found: metrics.Predictions | None
) -> None:
    """Only the order of a row's single score is the same whatever it means, and of several the largest."""
    needing = metrics.among(names, Family.OVERLAP, *metrics.OF_CLASSES)
    if found and found.outputs == 1:
        needing = [name for name in needing if not metrics.among([name], Family.RANKS)]
    if needing and kind is None and in_unit_range:
        raise PlanError(f"The scores all lie from 0 to 1, and the loss does not show what they mean. {_DECLARE}")
    if found and found.outputs > 1 and not found.is_multilabel:
        needing = metrics.among(needing, *metrics.OF_CHANCES)
    if needing and kind == "values":
        raise PlanError(f"{needing[0]} is of classes, and the scores are a regression's values. {_DECLARE}")
    if kind == "probabilities" and not in_unit_range:
        raise PlanError("The scores are taken for probabilities, and some lie below 0 or above 1. Correct `predicts`.")


def _array(tensor: torch.Tensor, least: torch.dtype = torch.float32) -> Array:
    return np.atleast_1d(tensor.cpu().to(torch.promote_types(tensor.dtype, least)).numpy())


def number(value: object, hook: str) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    if not isinstance(value, int | float | np.number):
        raise PlanError(f"`{hook}` must give a single number, not {type(value).__name__}.")
    return float(value)
