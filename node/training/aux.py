"""Aux variables on a node: what an optimizer's module is told before a round, and what it sends back to be added up."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from fedmq.node.training.trainer import Trainer
from fedmq.shared.optim.wrappers import BaseOptimizer
from fedmq.shared.weights import Weights


@dataclass(frozen=True)
class AuxModule(ABC):
    """One round of a module. `own` is what it keeps from round to round, and it changes that in place."""

    received: Weights
    own: Weights

    @abstractmethod
    def before(self, optimizer: BaseOptimizer, trainer: Trainer) -> BaseOptimizer:
        """The optimizer to train with."""

    @abstractmethod
    def after(self, optimizer: BaseOptimizer, trainer: Trainer) -> Weights:
        """What goes up with the update."""
