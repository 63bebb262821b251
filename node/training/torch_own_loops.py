"""A round of a `TorchPlan` that takes its own steps, in `step` or in `train_round`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from fedmq.node.training.aux import Optimizers
from fedmq.node.training.batches import Progress, RoundBatches, require_finite
from fedmq.node.training.torch_datasets import MapStyle
from fedmq.node.training.torch_loaders import Watched
from fedmq.node.training.torch_measuring import number
from fedmq.shared.errors import PlanError
from fedmq.shared.optim.wrappers import BaseOptimizer, NativeTorchOptimizer
from fedmq.shared.plans.plan import overrides
from fedmq.shared.plans.torch_plan import TorchPlan

SOLE = ""  # the name of a plan's only optimizer


class RoundLoader:
    """What `train_round` is given. Going through it gives the round's batches, and a second time as many more."""

    def __init__(
        self, batches: RoundBatches, dataset: Watched, batch_size: int, pass_length: Callable[[], int]
    ) -> None:
        self.dataset, self.batch_size = dataset, batch_size
        self._batches, self._pass_length = batches, pass_length

    def __iter__(self) -> Iterator[object]:
        return (batch.content for [batch] in self._batches)

    def __len__(self) -> int:
        command = self._batches.command
        return command.steps or (command.epochs or 1) * self._pass_length()


class OwnLoop:
    """`has_moved` says whether any weight has changed in this round."""

    def __init__(
        self, plan: TorchPlan, model: torch.nn.Module, optimizers: Optimizers, has_moved: Callable[[], bool]
    ) -> None:
        self._plan, self._model, self._has_moved = plan, model, has_moved
        # The plan gets its torch optimizers as it made them.
        self._named: dict[str, Any] = {
            name: one.optimizer if isinstance(one, NativeTorchOptimizer) else one for name, one in optimizers.items()
        }
        self._steps = Counter[Any]()  # by optimizer, also of those that the plan has made elsewhere
        self._unapplied: set[int] = set()  # the parameters whose gradients have grown since any optimizer's last step

    def train(
        self, dataset: MapStyle, batches: RoundBatches, batch_size: int, pass_length: Callable[[], int]
    ) -> tuple[float, int]:
        """The round's mean loss, and its number of steps."""
        given = self._named.get(SOLE, self._named)
        with self._watching(batches.progress):
            if overrides(self._plan, "train_round"):
                with closing(Watched(dataset)) as watched:
                    loss = self._whole_round(RoundLoader(batches, watched, batch_size, pass_length), batches, given)
            else:
                loss = batches.mean_loss(
                    lambda group: number(self._plan.step(self._model, group[0].content, given), "step")
                )
            self._apply_the_rest()
        return loss, max(self._steps.values(), default=batches.steps or 1)

    def _whole_round(self, loader: RoundLoader, batches: RoundBatches, optimizer: object) -> float:
        loss = require_finite(number(self._plan.train_round(self._model, loader, optimizer), "train_round"))
        fetched = loader.dataset.fetches.all()
        if not batches.steps and (batches.command.steps or batches.command.epochs != 1):
            raise PlanError(
                "`epochs` and `steps` set how many batches `loader` gives, and `train_round` has taken none from it. "
                "Leave them out of the Experiment, and set the length of a round in the plan."
            )
        if not (batches.steps or len(fetched)):  # It works on the dataset as a whole.
            batches.note_rows(np.arange(len(loader.dataset)))
        elif (
            self._steps
        ):  # Rows may have been fetched for a statistic, so they count only as far as steps can use them.
            own_steps = max(self._steps.values()) - batches.steps
            batches.note_rows(fetched[::-1][: max(0, own_steps) * loader.batch_size])
        elif not batches.steps:
            batches.note_rows(fetched)
        return loss

    @contextmanager
    def _watching(self, progress: Progress) -> Iterator[None]:
        def stepped(optimizer: object, *_: object) -> None:
            self._steps[optimizer] += 1
            self._unapplied.clear()
            progress.at(self._steps[optimizer])

        with ExitStack() as hooks:
            hooks.enter_context(register_optimizer_step_post_hook(stepped))
            for parameter in self._model.parameters():
                if parameter.requires_grad:
                    hook = parameter.register_post_accumulate_grad_hook(lambda one: self._unapplied.add(id(one)))
                    hooks.enter_context(hook)
            for optimizer in self._named.values():
                if isinstance(optimizer, BaseOptimizer):
                    hooks.enter_context(_reporting_steps(optimizer, stepped))
            yield

    def _apply_the_rest(self) -> None:
        """Step on what is still accumulated, unless the plan moves its weights without any optimizer."""
        left = [one for one in self._model.parameters() if id(one) in self._unapplied and one.grad is not None]
        gradients = [one.grad.to_dense() for one in left if one.grad is not None]
        if not any(one.any() for one in gradients) or not all(one.isfinite().all() for one in gradients):
            return
        if not self._steps and self._has_moved():
            return
        scaler = next((one for one in vars(self._plan).values() if isinstance(one, torch.amp.GradScaler)), None)
        for optimizer in self._owners(set(map(id, left))):
            if scaler and not isinstance(optimizer, BaseOptimizer):
                scaler.step(optimizer)
            else:
                optimizer.step()
        if scaler and self._steps:
            scaler.update()

    def _owners(self, parameters: set[int]) -> Iterator[Any]:
        """An optimizer for each of these parameters. One that has stepped goes before one that the plan never used."""
        for optimizer in dict.fromkeys([*self._steps, *self._named.values()]):
            groups: list[Mapping[str, Any]] = getattr(optimizer, "param_groups", [{"params": self._model.parameters()}])
            if own := parameters & {id(parameter) for group in groups for parameter in group["params"]}:
                parameters -= own
                yield optimizer


@contextmanager
def _reporting_steps(optimizer: BaseOptimizer, stepped: Callable[[object], None]) -> Iterator[None]:
    step = optimizer.step

    def reporting() -> None:
        step()
        stepped(optimizer)

    vars(optimizer)["step"] = reporting
    try:
        yield
    finally:
        del vars(optimizer)["step"]
