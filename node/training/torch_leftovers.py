"""The gradients that a plan's own loop has accumulated, and not applied, when its round ends.

Not all of them wait for a step. A GAN's second loss leaves gradients on the first network, and a pass for a statistic
leaves some too. So each optimizer is judged by what the plan has done with it during the round.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fedmq.node.training.batches import RoundBatches
from fedmq.node.training.torch_checkpoints import version
from fedmq.shared.errors import PlanError
from fedmq.shared.optim.wrappers import BaseOptimizer


class Leftovers:
    """`steps` counts by optimizer, also those that the plan has made elsewhere. Parameters go by their `id`."""

    def __init__(self, model: torch.nn.Module, given: Iterable[Any], batches: RoundBatches) -> None:
        self._model, self._given, self._batches = model, list(given), batches
        self.steps, self._last_batch = Counter[Any](), dict[Any, int]()
        self._versions: dict[int, int] = {}  # of each gradient that has grown since its own optimizer's last step
        self._fresh: set[int] = set()  # those that have grown since any optimizer's
        self._discarded: set[int] = set()  # those that the plan has once cleared without a step
        self.has_accumulated = self.has_altered = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
            hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
            for parameter in self._model.parameters():
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._grown))
            for optimizer in self._given:
                if isinstance(optimizer, BaseOptimizer):
                    hooks.enter_context(_hooked(optimizer, self._before_step, self._after_step))
            yield

    def waiting(self) -> list[Any]:
        """The optimizers whose gradients wait for a step. One that has stepped goes before one that was never used."""
        found, left = [], set(self._versions)
        for optimizer in dict.fromkeys([*self.steps, *self._given]):
            own = {id(one): one.grad.to_dense() for one in self._parameters(optimizer) if one.grad is not None}
            own = {key: gradient for key, gradient in own.items() if key in left}
            left -= own.keys()
            is_slower = self._last_batch.get(optimizer) != self._batches.steps and self._discarded.isdisjoint(own)
            is_sound = any(one.any() for one in own.values()) and all(one.isfinite().all() for one in own.values())
            if is_sound and (is_slower or not self._fresh.isdisjoint(own)):
                found.append(optimizer)
        return found

    def _grown(self, parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        key, now = id(parameter), version(parameter.grad)
        if self._versions.get(key) == now - 1:
            self.has_accumulated = True
        elif key in self._versions:
            self._discarded.add(key)
        self._versions[key] = now
        self._fresh.add(key)

    def _before_step(self, optimizer: Any, *_: object) -> None:
        for parameter in self._parameters(optimizer):
            if id(parameter) in self._versions and parameter.grad is not None:
                self.has_altered |= self._versions[id(parameter)] != version(parameter.grad)

    def _after_step(self, optimizer: Any, *_: object) -> None:
        self.steps[optimizer] += 1
        self._last_batch[optimizer] = self._batches.steps
        self._fresh.clear()
        for parameter in self._parameters(optimizer):
            self._versions.pop(id(parameter), None)
        self._batches.progress.at(self.steps[optimizer])

    def _parameters(self, optimizer: Any) -> Iterable[torch.Tensor]:
        if isinstance(optimizer, BaseOptimizer):
            return self._model.parameters()
        return (parameter for group in optimizer.param_groups for parameter in group["params"])


def unfinished() -> PlanError:
    return PlanError(
        "The round ends with accumulated gradients, and the plan clips or scales its gradients before a step, which "
        "fedmq cannot do for it. Also step on the last of `len(loader)` batches, in `train_round`, or use the "
        "Experiment's `accumulate`, `clip_norm` and `precision`."
    )


@contextmanager
def _hooked(optimizer: BaseOptimizer, before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    step = optimizer.step

    def hooked() -> None:
        before(optimizer)
        step()
        after(optimizer)

    vars(optimizer)["step"] = hooked
    try:
        yield
    finally:
        del vars(optimizer)["step"]
