"""A round of a `TorchPlan` that takes its own steps, in `step` or in `train_round`."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch

from fedmq.node.training.aux import Optimizers
from fedmq.node.training.batches import Batch, RoundBatches, require_finite
from fedmq.node.training.torch_datasets import MapStyle
from fedmq.node.training.torch_leftovers import Leftovers, unfinished
from fedmq.node.training.torch_loaders import Watched
from fedmq.node.training.torch_measuring import number
from fedmq.shared.data import literals
from fedmq.shared.errors import PlanError
from fedmq.shared.optim.wrappers import NativeTorchOptimizer
from fedmq.shared.plans.plan import overrides
from fedmq.shared.plans.torch_plan import TorchPlan

SOLE = ""  # the name of a plan's only optimizer
_CLIPPING = {"clip_grad_norm_", "clip_grad_value_"}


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
    """`source` is the plan's text. `has_moved` says whether any weight has changed in this round."""

    def __init__(
        self,
        plan: TorchPlan,
        source: str,
        model: torch.nn.Module,
        optimizers: Optimizers,
        has_moved: Callable[[], bool],
    ) -> None:
        self._plan, self._source, self._model, self._has_moved = plan, source, model, has_moved
        self._optimizers, self._is_whole_round = optimizers, overrides(plan, "train_round")
        # The plan gets its torch optimizers as it made them.
        self._named: dict[str, Any] = {
            name: one.optimizer if isinstance(one, NativeTorchOptimizer) else one for name, one in optimizers.items()
        }

    def train(
        self, dataset: MapStyle, batches: RoundBatches, batch_size: int, pass_length: Callable[[], int]
    ) -> tuple[float, int]:
        """The round's mean loss, and its number of steps."""
        given, leftovers = self._named.get(SOLE, self._named), Leftovers(self._model, self._named.values(), batches)
        self._steps = leftovers.steps

        def step(group: list[Batch]) -> float:
            return number(self._plan.step(self._model, group[0].content, given), "step")

        with leftovers.watching(), _from_the_rounds_rates(self._optimizers):
            if self._is_whole_round:
                with closing(Watched(dataset)) as watched:
                    loss = self._whole_round(RoundLoader(batches, watched, batch_size, pass_length), batches, given)
            else:
                loss = batches.mean_loss(step)
            self._apply(leftovers)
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

    def _apply(self, leftovers: Leftovers) -> None:
        """Not if the plan moves its weights by hand, or steps on each gradient and has left one for another purpose."""
        if not (waiting := leftovers.waiting()) or (not self._steps and self._has_moved()):
            return
        if self._is_whole_round and not leftovers.has_accumulated and self._steps.total() > 1:
            return
        scaler = next((one for one in vars(self._plan).values() if isinstance(one, torch.amp.GradScaler)), None)
        names = literals.names(self._source)  # A round may end before the plan's first step has shown these.
        if names & _CLIPPING or (not scaler and ("GradScaler" in names or leftovers.has_altered)):
            raise unfinished()
        for optimizer in waiting:
            scaler.step(optimizer) if scaler else optimizer.step()
        if scaler:
            scaler.update()


@contextmanager
def _from_the_rounds_rates(optimizers: Optimizers) -> Iterator[None]:
    """A trainer's own scheduler starts from `initial_lr`. It must not undo the one that moves once a round."""
    scheduled = (one for one in optimizers.values() if isinstance(one, NativeTorchOptimizer) and one.scheduler)
    groups = [(group, dict(group)) for one in scheduled for group in one.optimizer.param_groups]
    for group, _ in groups:
        group["initial_lr"] = group["lr"]
    yield
    for group, before in groups:
        del group["initial_lr"]
        group.update({key: before[key] for key in ("lr", "initial_lr") if key in before})
