"""One round of local training, as a function of the round's weights and the node's state after its last round.

Nothing carries over inside the worker: the optimizer is built anew and given its saved state every round. So a round
gives the same bits whether or not the worker, or the whole node, was restarted before it.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field

import numpy as np

from fedmq.node.training import dp_sgd
from fedmq.node.training.aux import AuxModule
from fedmq.node.training.patients import PrivateRows
from fedmq.node.training.scaffold import Scaffold
from fedmq.node.training.trainer import Batch, Trainer
from fedmq.shared import seeds
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.errors import DataError, PolicyError, ProtocolError, RoundError
from fedmq.shared.optim.aux_variables import SCAFFOLD
from fedmq.shared.optim.wrappers import BaseOptimizer
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.messages import Computed, Finished, Train, WorkerJob
from fedmq.shared.weights import Weights

_PROGRESS_EVERY = 0.5  # seconds


@dataclass
class State:
    """What a node remembers of a run. `passes` and `position` say where its loader stands.

    `landmarks` are those of the split that it has trained on.
    """

    plan: str
    optimizers: dict[str, dict[str, object]] = field(default_factory=dict)
    passes: int = 0
    position: int = 0
    local: Weights = field(default_factory=dict)
    variate: Weights = field(default_factory=dict)
    residual: Weights = field(default_factory=dict)
    landmarks: list[int] = field(default_factory=list)


class LocalRound:
    """`patients` says whose each row of the dataset is. A private round has none: it counts nobody."""

    def __init__(
        self, trainer: Trainer, dataset: Sized, patients: Patients | None, job: WorkerJob, *, seed: int, state: State
    ) -> None:
        assert isinstance(job.request.command, Train) and job.request.setup
        self._trainer, self._dataset, self._patients, self._job = trainer, dataset, patients, job
        self._seed, self._state = seed, state
        self._command = job.request.command
        if job.mechanism:  # The true number of batches would show in the progress.
            self._expected = job.mechanism.steps
        else:
            batches = math.ceil(len(dataset) / (job.request.setup.batch_size or len(dataset)))
            self._expected = self._command.steps or batches * (self._command.epochs or 0)
        self._used = np.zeros(len(dataset), bool)
        self._unattributed = self._steps = 0

    def run(
        self, aux: Mapping[str, Weights], progress: Callable[[int, int], None]
    ) -> tuple[Finished, dict[str, Weights]]:
        """Train, and move the state on. Aux variables come down and go back up by the name of their module."""
        modules = {name: self._aux_module(name, received) for name, received in aux.items()}
        optimizers = self._optimizers(modules.values())
        mechanism = self._job.mechanism
        total, rows, reported = 0.0, 0, time.monotonic()
        with self._trainer.training(optimizers):
            for loss, size in self._private_steps(*optimizers.values()) if mechanism else self._plain_steps(optimizers):
                total, rows = total + loss * size, rows + size
                if time.monotonic() - reported > _PROGRESS_EVERY:
                    progress(self._steps, max(self._steps, self._expected))
                    reported = time.monotonic()
        if self._patients:
            Gate(self._job.thresholds).require_update(self._update_patients())
        [first, *_] = optimizers.values()
        sent = {name: module.after(first, self._trainer) for name, module in modules.items()}
        for optimizer in optimizers.values():
            optimizer.end_training(0.0 if mechanism else total / rows)
        self._state.optimizers = {name: optimizer.save_state() for name, optimizer in optimizers.items()}
        if mechanism:
            return Finished(Computed(mechanism.rows, self._steps, math.nan)), sent
        assert self._patients
        computed = Computed(len(self._dataset), self._steps, total / rows if math.isfinite(total) else math.nan)
        return Finished(computed, self._patients.count(), self._update_patients()), sent

    def _plain_steps(self, optimizers: dict[str, BaseOptimizer]) -> Iterator[tuple[float, int]]:
        for batch in self._batches():
            if not math.isfinite(loss := self._trainer.step(batch, optimizers)):
                raise RoundError("The loss became NaN or infinite. Lower the rate, or scale the features.")
            yield loss, batch.rows

    def _private_steps(self, optimizer: BaseOptimizer) -> Iterator[tuple[float, int]]:
        """No loss is kept: epsilon would not cover it. The consumer has checked the policy's limits."""
        assert self._job.mechanism and isinstance(self._dataset, PrivateRows)
        while self._steps < self._job.mechanism.steps:
            dp_sgd.step(self._trainer, self._dataset, optimizer, self._job.mechanism)
            self._steps += 1
            yield 0.0, 0

    def _aux_module(self, name: str, received: Weights) -> AuxModule:
        if name != SCAFFOLD:
            raise ProtocolError("The request has aux variables that this node does not know. Upgrade fedmq.")
        return Scaffold(received, own=self._state.variate)

    def _optimizers(self, modules: Iterable[AuxModule]) -> dict[str, BaseOptimizer]:
        optimizers = self._trainer.optimizers()
        for name, optimizer in optimizers.items():
            if name in self._state.optimizers:
                optimizer.set_state(self._state.optimizers[name])
            optimizer.init_training()
        for module in modules:
            [(name, optimizer)] = optimizers.items()
            optimizers = {name: module.before(optimizer, self._trainer)}
        return optimizers

    def _update_patients(self) -> int:
        """Rows that a plan's own loader does not show are taken to be as many patients' as the rows are on average."""
        assert self._patients
        everyone = self._patients.count()
        unseen = self._unattributed * everyone // len(self._dataset)
        return min(self._patients[self._used].count() + unseen, everyone)

    def _batches(self) -> Iterator[Batch]:
        state, steps, first_pass = self._state, self._command.steps, self._state.passes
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
        return self._steps == steps and self._update_patients() < self._job.thresholds.min_update_rows <= planned

    def _count(self, batch: Batch) -> None:
        self._steps += 1
        if self._steps > self._job.max_steps:
            raise PolicyError(f"This node allows at most {self._job.max_steps:,} steps in a round (max_steps).")
        if batch.indices is None:
            self._unattributed += batch.rows
        else:
            self._used[batch.indices] = True
