"""A `TorchPlan`'s scores, gathered batch by batch for the built-in metrics."""

from collections.abc import Sequence

import numpy as np
import torch

from fedmq.shared.algorithms import metrics, overlap
from fedmq.shared.algorithms.metrics import Family
from fedmq.shared.errors import PlanError
from fedmq.shared.plans.plan import Predicts
from fedmq.shared.plans.torch_meaning import Meaning
from fedmq.shared.serde.tensors import Array

_DECLARE = 'Say what they are in the plan, with `predicts = "probabilities"` or `predicts = "logits"`.'


class Scores:
    """What the metrics `names` need of each batch's scores. An image's are reduced at once to its Dice."""

    def __init__(self, names: Sequence[str]) -> None:
        self.meaning, self._names = Meaning(), names
        self._of_rows, self._of_images = metrics.among(names, *metrics.OF_SCORES), metrics.among(names, Family.OVERLAP)
        self.are_wanted = bool(self._of_rows or self._of_images)
        self._scores, self._targets, self._overlaps = list[Array](), list[Array](), list[Array]()
        self._rows: list[Array] | None = []
        self._in_unit_range = self._is_one_hot = True

    def add(self, scores: torch.Tensor, targets: torch.Tensor, indices: Array | None) -> None:
        if self.meaning.logarithms:
            scores = scores.cpu().double().exp()
        if self.meaning.exclusive and targets.shape == scores.shape and _is_one_hot(targets):
            targets = targets.float().argmax(dim=1)
        self._in_unit_range &= not bool(((scores < 0) | (scores > 1)).any())
        if self._of_rows:
            self._scores.append(_array(scores, torch.float64))
            self._targets.append(_array(targets, torch.float64))
        if self._of_images:
            maps = _array(scores), _array(targets)
            self._overlaps.append(
                overlap.of_images(*maps, threshold=0.5 if self.meaning.kind == "probabilities" else 0.0)
            )
            self._is_one_hot &= targets.shape == scores.shape and _is_one_hot(targets)
        if indices is None or self._rows is None:
            self._rows = None
        else:  # A row may have several scores.
            count = len(scores) if scores.ndim else 1
            self._rows.append(indices[np.arange(count) * len(indices) // max(count, 1)])

    def in_order(self) -> tuple[metrics.Predictions | None, Array | None]:
        """That of the dataset, in which the gate knows whose each row is, however the loader has shuffled them."""
        order = np.argsort(np.concatenate(self._rows), kind="stable") if self._rows else slice(None)
        predictions = None
        if self._scores:
            scores, targets = np.concatenate(self._scores), np.concatenate(self._targets)
            fits = len(scores) == len(targets)
            predictions = metrics.Predictions(
                scores[order], targets[order] if fits else targets, self.meaning.kind or "logits"
            )
        _require_meaning(self._names, self.meaning.kind, self._in_unit_range, predictions)
        if self._overlaps and self._is_one_hot:
            raise PlanError("Each pixel is in exactly one of the masks. Have `predict` give `targets.argmax(1)`.")
        return predictions, np.concatenate(self._overlaps)[order] if self._overlaps else None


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


def _is_one_hot(targets: torch.Tensor) -> bool:
    if targets.ndim < 2 or targets.shape[1] < 2:
        return False
    return bool(((targets == 0) | (targets == 1)).all() and (targets.sum(dim=1) == 1).all())


def _array(tensor: torch.Tensor, least: torch.dtype = torch.float32) -> Array:
    return np.atleast_1d(tensor.cpu().to(torch.promote_types(tensor.dtype, least)).numpy())
