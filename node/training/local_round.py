"""One round of local training, as a function of the round's weights and the node's state after its last round.

Nothing carries over inside the worker: the optimizer is built anew and given its saved state every round. So a round
gives the same bits whether or not the worker, or the whole node, was restarted before it.
"""

import math
import time
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedmq.node.training import dp_sgd
from fedmq.node.training.patients import Patients
from fedmq.node.training.trainer import Batch, Trainer
from fedmq.shared import seeds
from fedmq.shared.errors import DataError, PolicyError, RoundError
from fedmq.shared.optim import scaffold
from fedmq.shared.optim.wrappers import BaseOptimizer
from fedmq.shared.serde.messages import Computed, Job, Train
from fedmq.shared.weights import Weights

_PROGRESS_EVERY = 0.5  # seconds


@dataclass
class State:
    """What a node remembers of a run. `passes` and `position` say where its loader stands.

    `landmarks` are those of the split that it has trained on.
    """

    plan: str
    optimizers: dict[str, Any] = field(default_factory=dict)
    passes: int = 0
    position: int = 0
    local: Weights = field(default_factory=dict)
    variate: Weights = field(default_factory=dict)
    residual: Weights = field(default_factory=dict)
    landmarks: list[int] = field(default_factory=list)


class LocalRound:
    def __init__(self, trainer: Trainer, dataset: Sized, job: Job, seed: int, state: State) -> None:
        assert isinstance(job.request.command, Train) and job.request.setup
        self._trainer, self._dataset, self._job, self._seed, self.state = trainer, dataset, job, seed, state
        self._command = job.request.command
        if job.mechanism:  # The true number of batches would show in the progress.
            self._expected = job.mechanism.steps
        else:
            batches = math.ceil(len(dataset) / (job.request.setup.batch_size or len(dataset)))
            self._expected = self._command.steps or batches * (self._command.epochs or 0)
        self._used = np.zeros(len(dataset), bool)
        self._unattributed = self._steps = 0

    def run(self, control: Weights | None, progress: Callable[[int, int], None]) -> tuple[Computed, Weights | None]:
        """Train, and move `state` on. With Scaffold's global variate as `control`, also return our own's change."""
        optimizers = self._optimizers(control)
        mechanism = self._job.mechanism
        total, rows, reported = 0.0, 0, time.monotonic()
        with self._trainer.training(optimizers):
            for loss, size in self._private_steps(*optimizers.values()) if mechanism else self._plain_steps(optimizers):
                total, rows = total + loss * size, rows + size
                if time.monotonic() - reported > _PROGRESS_EVERY:
                    progress(self._steps, max(self._steps, self._expected))
                    reported = time.monotonic()
        if not mechanism and self._distinct_rows() < self._job.min_update_rows:
            raise PolicyError(
                f"This update would rest on fewer than {self._job.min_update_rows} distinct rows (min_update_rows). "
                "Raise `steps` or `batch_size`."
            )
        change = None if control is None else self._move_variate(control, *optimizers.values())
        for optimizer in optimizers.values():
            optimizer.end_training(0.0 if mechanism else total / rows)
        self.state.optimizers = {name: optimizer.save_state() for name, optimizer in optimizers.items()}
        if mechanism:
            return Computed(mechanism.rows, self._steps, math.nan), change
        return Computed(len(self._dataset), self._steps, total / rows if math.isfinite(total) else math.nan), change

    def _plain_steps(self, optimizers: dict[str, BaseOptimizer]) -> Iterator[tuple[float, int]]:
        for batch in self._batches():
            if not math.isfinite(loss := self._trainer.step(batch, optimizers)):
                raise RoundError("The loss became NaN or infinite. Lower the rate, or scale the features.")
            yield loss, batch.rows

    def _private_steps(self, optimizer: BaseOptimizer) -> Iterator[tuple[float, int]]:
        """No loss is kept: epsilon would not cover it. The consumer has checked the policy's limits."""
        assert self._job.mechanism and isinstance(self._dataset, Patients)
        while self._steps < self._job.mechanism.steps:
            dp_sgd.step(self._trainer, self._dataset, optimizer, self._job.mechanism)
            self._steps += 1
            yield 0.0, 0

    def _optimizers(self, control: Weights | None) -> dict[str, BaseOptimizer]:
        optimizers = self._trainer.optimizers()
        for name, optimizer in optimizers.items():
            if name in self.state.optimizers:
                optimizer.set_state(self.state.optimizers[name])
            optimizer.init_training()
        if control is None:
            return optimizers
        [(name, optimizer)] = optimizers.items()
        corrected = scaffold.with_scaffold(optimizer)
        # Local layers are not averaged, so they do not drift from anything.
        delta = {
            key: 0 * self._trainer.to_array(value) for key, value in self._uncontrolled(corrected, control).items()
        }
        delta |= {key: np.asarray(self.state.variate.get(key, 0.0) - value) for key, value in control.items()}
        corrected.set_aux({scaffold.NAME: {"delta": delta}})
        return {name: corrected}

    def _uncontrolled(self, optimizer: BaseOptimizer, control: Weights) -> dict[str, Any]:
        weights = optimizer.model.get_weights(trainable=True) if self._trainer.weights()[1] else {}
        return {key: optimizer.model._native(value) for key, value in weights.items() if key not in control}

    def _move_variate(self, control: Weights, optimizer: BaseOptimizer) -> Weights:
        means, old, change = optimizer.get_aux()[scaffold.NAME]["state"], self.state.variate, {}
        for key, like in control.items():
            mean = self._trainer.to_array(means[key]).astype(like.dtype).reshape(like.shape)
            change[key] = np.asarray(mean - old.get(key, 0.0))
        # The old one plus the change, which is what the researcher will hold, down to the rounding.
        self.state.variate = {key: np.asarray(old.get(key, 0.0) + value) for key, value in change.items()}
        return change

    def _distinct_rows(self) -> int:
        return min(int(self._used.sum()) + self._unattributed, len(self._dataset))

    def _batches(self) -> Iterator[Batch]:
        state, steps, first_pass = self.state, self._command.steps, self.state.passes
        while steps or state.passes < first_pass + (self._command.epochs or 0):
            seed = seeds.derive(self._seed, "pass", state.passes)
            for batch in self._trainer.batches(self._dataset, seed, skip=state.position):
                self._count(batch)
                state.position += 1
                yield batch
                if steps and self._steps >= steps and not self._needs_topping_up(steps):
                    return
            if not state.position:
                raise DataError("The plan's loader gave no batch.")
            state.passes, state.position = state.passes + 1, 0

    def _needs_topping_up(self, steps: int) -> bool:
        """A round that meets the short end of a pass takes one step more, rather than fail the policy by chance."""
        assert self._job.request.setup
        planned = steps * (self._job.request.setup.batch_size or len(self._dataset))
        return self._steps == steps and self._distinct_rows() < self._job.min_update_rows <= planned

    def _count(self, batch: Batch) -> None:
        self._steps += 1
        if self._steps > self._job.max_steps:
            raise PolicyError(f"This node allows at most {self._job.max_steps:,} steps in a round (max_steps).")
        if batch.indices is None:
            self._unattributed += batch.rows
        else:
            self._used[batch.indices] = True
