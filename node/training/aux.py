"""Aux variables on a node: what an optimizer's modules are told before a round, and what they send back to be added."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from fedmq.shared.optim.wrappers import BaseOptimizer
from fedmq.shared.weights import Weights

Optimizers = dict[str, BaseOptimizer]


@dataclass(frozen=True)
class AuxReply:
    """A secure round hides `means`, which are weighted as the updates are, and `sums`, which are not.

    The researcher gets `tree` from each node in any round.
    """

    means: Weights = field(default_factory=dict)
    sums: Weights = field(default_factory=dict)
    tree: Any = None


class AuxModule(ABC):
    """One round of a module. It is made from what the researcher has sent."""

    @abstractmethod
    def before(self, optimizers: Optimizers) -> Optimizers:
        """The optimizers to train with. They have their state, and their round has not begun."""

    @abstractmethod
    def after(self, optimizers: Optimizers) -> AuxReply: ...
