"""What a `TorchPlan`'s scores mean, found by watching which of torch's functions make them or take them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedmq.shared.algorithms.metrics import Predicts
from fedmq.shared.plans.torch_plan import TorchPlan

_SQUASHING = {"sigmoid", "sigmoid_", "special_expit", "softmax", "special_softmax"}
_OF_LOGITS = {"log_softmax", "special_log_softmax", "log_sigmoid", *_SQUASHING}
_LOSSES: dict[Callable[..., object], Predicts] = {
    functional.cross_entropy: "logits",
    functional.nll_loss: "logits",
    functional.binary_cross_entropy_with_logits: "logits",
    functional.multilabel_soft_margin_loss: "logits",
    functional.soft_margin_loss: "logits",
    functional.binary_cross_entropy: "probabilities",
    functional.mse_loss: "values",
    functional.l1_loss: "values",
    functional.huber_loss: "values",
    functional.smooth_l1_loss: "values",
}


def meaning(plan: TorchPlan, model: torch.nn.Module, batch: object, scores: torch.Tensor) -> Predicts | None:
    """Of the `scores` that `predict` has given for this batch. None if nothing shows it."""
    with _Watcher(scores) as watcher:
        plan.predict(model, batch)
        if "probabilities" not in watcher.found:
            with suppress(Exception):  # A plan with its own step need not have a loss.
                plan.loss(model, batch)
    order: tuple[Predicts, ...] = ("probabilities", "logits", "values")
    return next((kind for kind in order if kind in watcher.found), None)


class _Watcher(TorchFunctionMode):
    def __init__(self, scores: torch.Tensor) -> None:
        super().__init__()
        self._scores, self.found = _flat(scores), set[Predicts]()

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        name, given = getattr(function, "__name__", ""), args[0] if args else (kwargs or {}).get("input")
        if (kind := _LOSSES.get(function, "logits" if name in _OF_LOGITS else None)) and self._are_scores(given):
            self.found.add(kind)
        result = function(*args, **kwargs or {})
        if name in _SQUASHING and isinstance(result, torch.Tensor):
            second_of_two = result[:, 1] if result.ndim > 1 and result.shape[1] == 2 else None
            if self._are_scores(result) or self._are_scores(second_of_two):
                self.found.add("probabilities")
        return result

    def _are_scores(self, tensor: object) -> bool:
        if not isinstance(tensor, torch.Tensor) or tensor.numel() != self._scores.numel():
            return False
        return torch.allclose(_flat(tensor), self._scores, rtol=1e-4, atol=1e-5)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor).detach().to_dense().cpu().double().flatten()
