"""One round of local training, as a function of the round's weights and the node's state after its last round.

Nothing carries over inside the worker: the optimizer is built anew and given its saved state every round. So a round
gives the same bits whether or not the worker, or the whole node, was restarted before it.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedmq.node.training import dp_sgd
from fedmq.node.training.aux import AuxModule, AuxReply, Optimizers
from fedmq.node.training.batches import Progress, RoundBatches
from fedmq.node.training.patients import PrivateRows
from fedmq.node.training.scaffold import Scaffold
from fedmq.node.training.state import State
from fedmq.node.training.trainer import Trainer
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.errors import ProtocolError
from fedmq.shared.optim.aux_variables import MODULES, SCAFFOLD
from fedmq.shared.optim.catching_up import sit_out, take_over
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.messages import Computed, Finished, Mechanism, Train, WorkerJob


@dataclass(frozen=True)
class LocalRound:
    """`patients` says whose each row of the dataset is. A private round has none: it counts nobody."""

    trainer: Trainer
    dataset: Sized
    patients: Patients | None
    job: WorkerJob
    seed: int
    state: State
    send_progress: Callable[[int, int], None]

    def run(self, aux: Mapping[str, Any], optimizers: Optimizers) -> tuple[Finished, dict[str, AuxReply]]:
        """Train with new `optimizers`, and move the state on. Aux variables come and go by their module."""
        modules = {name: self._aux_module(name, received) for name, received in aux.items()}
        optimizers, mechanism = self._begun(optimizers, modules.values()), self.job.mechanism
        with self.trainer.training(optimizers):
            finished = self._privately(optimizers, mechanism) if mechanism else self._plainly(optimizers)
        assert isinstance(finished.result, Computed)
        sent = {name: module.after(optimizers) for name, module in modules.items()}
        for optimizer in optimizers.values():
            optimizer.end_training(0.0 if mechanism else finished.result.loss)
        self.state.optimizers = {name: optimizer.save_state() for name, optimizer in optimizers.items()}
        return finished, sent

    def _plainly(self, optimizers: Optimizers) -> Finished:
        assert self.patients
        batches = RoundBatches(
            partial(self.trainer.batches, self.dataset),
            self.patients,
            self.job,
            seed=self.seed,
            state=self.state,
            send_progress=self.send_progress,
        )
        loss, steps = self.trainer.train(self.dataset, batches, optimizers)
        Gate(self.job.thresholds).require_update(behind_update := batches.update_patients())
        computed = Computed(len(self.dataset), steps, loss if math.isfinite(loss) else math.nan)
        return Finished(computed, self.patients.count(), behind_update)

    def _privately(self, optimizers: Optimizers, mechanism: Mechanism) -> Finished:
        """No loss is kept: epsilon would not cover it."""
        command, [optimizer] = self.job.request.command, optimizers.values()
        assert isinstance(self.dataset, PrivateRows) and isinstance(command, Train)
        progress = Progress(self.send_progress, mechanism.steps, self.job.max_steps)
        for step in range(1, mechanism.steps + 1):
            dp_sgd.step(self.trainer, self.dataset, optimizer, mechanism, command)
            progress.at(step)
        return Finished(Computed(mechanism.rows, mechanism.steps, math.nan))

    def _aux_module(self, name: str, received: Any) -> AuxModule:
        if name == SCAFFOLD:
            return Scaffold(received, self.state.variate, self.trainer)
        if name == MODULES:
            from fedmq.node.training.own_modules import OwnModules  # It needs declearn.

            return OwnModules(received, self.trainer, self.job)
        raise ProtocolError("The request has aux variables that this node does not know. Upgrade fedmq.")

    def _begun(self, optimizers: Optimizers, modules: Iterable[AuxModule]) -> Optimizers:
        assert self.job.request.setup
        rounds = self.job.request.ticket.round - 1
        sat_out = rounds - self.job.assignment.base
        for name, optimizer in optimizers.items():
            if self.state.is_of_other_fields(self.job.request.setup):
                take_over(optimizer, self.state.optimizers.get(name, {}), rounds, sat_out)
                continue
            if name in self.state.optimizers:
                optimizer.set_state(self.state.optimizers[name])
            sit_out(optimizer, sat_out)
        for module in modules:
            optimizers = module.before(optimizers)
        for optimizer in optimizers.values():
            optimizer.init_training()
        return optimizers
