"""fedmq's own training step for a `TorchPlan`, with accumulation, clipping and mixed precision."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from fedmq.node.training.batches import Batch
from fedmq.shared.optim.wrappers import BaseOptimizer
from fedmq.shared.plans.torch_plan import TorchPlan, checked_loss
from fedmq.shared.serde.messages import Train

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(model: torch.nn.Module, precision: str | None) -> AbstractContextManager[object]:
    return torch.autocast(_device_type(model), _DTYPES[precision]) if precision else nullcontext()


def clip(model: torch.nn.Module, norm: float | None) -> None:
    if norm:
        torch.nn.utils.clip_grad_norm_(model.parameters(), norm)


class Steps:
    """`scale` is the state of the scale that keeps small gradients from vanishing in fp16. It is changed in place.

    `skipped` has the steps whose gradients overflowed, without their content.
    """

    def __init__(
        self, plan: TorchPlan, model: torch.nn.Module, optimizer: BaseOptimizer, command: Train, scale: dict[str, Any]
    ) -> None:
        self._plan, self._model, self._optimizer, self._command, self._scale = plan, model, optimizer, command, scale
        self._scaler = torch.amp.GradScaler(_device_type(model)) if command.precision == "fp16" else None
        self.skipped: list[list[Batch]] = []
        if self._scaler and scale:
            self._scaler.load_state_dict(scale)

    def take(self, group: Sequence[Batch]) -> float:
        """One step on these batches, as if they were one. Returns their mean loss."""
        self._optimizer.zero_grad()
        if self._command.clip_norm or self._scaler:  # These see the parameters that the optimizer lacks too.
            self._model.zero_grad()
        rows, mean = sum(batch.rows for batch in group), 0.0
        for batch in group:
            with autocast(self._model, self._command.precision):
                loss = checked_loss(self._plan.loss(self._model, batch.content))
            if len(group) > 1:
                loss = loss * (batch.rows / rows)
            (self._scaler.scale(loss) if self._scaler else loss).backward()
            mean += loss.item()
        if not self._scaler or self._unscaled(self._scaler):
            clip(self._model, self._command.clip_norm)
            self._optimizer.step()
        else:
            self.skipped.append([replace(batch, content=None) for batch in group])
        return mean

    def _unscaled(self, scaler: torch.amp.GradScaler) -> bool:
        """False if the gradients have overflowed. The scale is then lowered, and the step is left out."""
        before = scaler.get_scale()
        scaler.unscale_(torch.optim.SGD(self._model.parameters()))  # It finds the gradients through a torch optimizer.
        scaler.update()
        self._scale.update(scaler.state_dict())
        return scaler.get_scale() >= before


def _device_type(model: torch.nn.Module) -> str:
    return next(model.parameters()).device.type
