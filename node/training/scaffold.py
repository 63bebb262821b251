"""Scaffold on a node (Karimireddy et al. 2020). The global variate comes down, and the change in ours goes up."""

import numpy as np

from fedmq.node.training.aux import AuxModule
from fedmq.node.training.trainer import Trainer
from fedmq.shared.optim import scaffold
from fedmq.shared.optim.aux_variables import SCAFFOLD
from fedmq.shared.optim.model import native
from fedmq.shared.optim.wrappers import BaseOptimizer
from fedmq.shared.weights import Weights


class Scaffold(AuxModule):
    """`own` is this node's variate, and `received` the global one."""

    def before(self, optimizer: BaseOptimizer, trainer: Trainer) -> BaseOptimizer:
        corrected = scaffold.with_scaffold(optimizer)
        # Local layers are not averaged, so they do not drift from anything.
        trainable = corrected.model.get_weights(trainable=True) if trainer.weights()[1] else {}
        local = {name: native(corrected.model, value) for name, value in trainable.items() if name not in self.received}
        delta = {name: 0 * trainer.to_array(value) for name, value in local.items()}
        delta |= {name: np.asarray(self.own.get(name, 0.0) - value) for name, value in self.received.items()}
        corrected.set_aux({SCAFFOLD: {"delta": delta}})
        return corrected

    def after(self, optimizer: BaseOptimizer, trainer: Trainer) -> Weights:
        means, change = optimizer.get_aux()[SCAFFOLD]["state"], {}
        for name, like in self.received.items():
            mean = trainer.to_array(means[name]).astype(like.dtype).reshape(like.shape)
            change[name] = np.asarray(mean - self.own.get(name, 0.0))
            # The old one plus the change, which is what the researcher will hold, down to the rounding.
            self.own[name] = np.asarray(self.own.get(name, 0.0) + change[name])
        return change
