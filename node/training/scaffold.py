"""Scaffold on a node (Karimireddy et al. 2020). The global variate comes down, and the change in ours goes up."""

from dataclasses import dataclass

import numpy as np

from fedmq.node.training.aux import AuxModule, AuxReply, Optimizers
from fedmq.node.training.trainer import Trainer
from fedmq.shared.errors import require
from fedmq.shared.optim import scaffold
from fedmq.shared.optim.aux_variables import SCAFFOLD
from fedmq.shared.optim.model import native
from fedmq.shared.weights import Weights


@dataclass(frozen=True)
class Scaffold(AuxModule):
    """`received` is the global variate, and `own` this node's, which is changed in place."""

    received: Weights
    own: Weights
    trainer: Trainer

    def before(self, optimizers: Optimizers) -> Optimizers:
        [(key, optimizer)] = optimizers.items()
        require(self.received.keys() == self.trainer.trainable(), "Scaffold's variate is not of the shared parameters.")
        corrected = scaffold.with_scaffold(optimizer)
        # Local layers are not averaged, so they do not drift from anything.
        trainable = corrected.model.get_weights(trainable=True) if self.trainer.weights()[1] else {}
        local = {name: native(corrected.model, value) for name, value in trainable.items() if name not in self.received}
        delta = {name: 0 * self.trainer.to_array(value) for name, value in local.items()}
        delta |= {name: np.asarray(self.own.get(name, 0.0) - value) for name, value in self.received.items()}
        corrected.set_aux({SCAFFOLD: {"delta": delta}})
        return {key: corrected}

    def after(self, optimizers: Optimizers) -> AuxReply:
        [optimizer] = optimizers.values()
        means, change = optimizer.get_aux()[SCAFFOLD]["state"], {}
        if not means:  # In fp16, every step of a round may have overflowed.
            return AuxReply(means={name: np.zeros_like(like) for name, like in self.received.items()})
        for name, like in self.received.items():
            mean = self.trainer.to_array(means[name]).astype(like.dtype).reshape(like.shape)
            change[name] = np.asarray(mean - self.own.get(name, 0.0))
            # The old one plus the change, which is what the researcher will hold, down to the rounding.
            self.own[name] = np.asarray(self.own.get(name, 0.0) + change[name])
        return AuxReply(means=change)
