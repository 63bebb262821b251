"""The aux variables of the declearn modules in a plan's optimizers, other than Scaffold's."""

from dataclasses import dataclass
from functools import partial

from fedmq.node.training.aux import AuxModule, AuxReply, Optimizers
from fedmq.node.training.trainer import Trainer
from fedmq.shared.errors import PlanError, PolicyError
from fedmq.shared.optim.aux_variables import NOT_WITH_LOCAL
from fedmq.shared.optim.exchange import Exchange, Trees, require_sound
from fedmq.shared.optim.model import native
from fedmq.shared.optim.wrappers import is_pipeline
from fedmq.shared.serde.messages import WorkerJob


@dataclass(frozen=True)
class OwnModules(AuxModule):
    received: Trees
    trainer: Trainer
    job: WorkerJob

    def before(self, optimizers: Optimizers) -> Optimizers:
        if self.trainer.weights()[1]:
            raise PlanError(NOT_WITH_LOCAL)
        _exchange(optimizers).process([self.received])
        return optimizers

    def after(self, optimizers: Optimizers) -> AuxReply:
        if not self.job.request.secrecy:
            return AuxReply(tree=require_sound(_exchange(optimizers).collect()))
        split = _exchange(optimizers).collect_split()
        if split.clear and self.job.require_secure:
            raise PolicyError(
                "An aux variable has fields that its `prepare_for_secagg` sends in the clear, and this node releases "
                "only secure sums (require_secure). Make them numbers that add up."
            )
        require_sound(split.arrays)
        return AuxReply(sums=split.arrays, tree={"outline": split.outline, "clear": split.clear})


def _exchange(optimizers: Optimizers) -> Exchange:
    pipelines = [one.optimizer for one in optimizers.values() if is_pipeline(one.optimizer)]
    [first, *_] = optimizers.values()
    return Exchange([module for pipeline in pipelines for module in pipeline.modules], partial(native, first.model))
