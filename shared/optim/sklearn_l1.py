"""An L1 penalty that leaves exact zeros, on one node and over many.

scikit-learn keeps an account of the penalty that each coefficient is due, and of what it has received (Tsuruoka et al.
2009). Nodes average that account with their weights, and the penalty is then settled anew. This is federated dual
averaging (Yuan et al. 2021). A plain mean would be zero only where every node's own coefficient is.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import Weights

DUE, RECEIVED = "l1_due", "l1_received"  # the account's names among a model's shared weights


@dataclass
class Account:
    """`due` is the same for all coefficients. `received` is how far the penalty has moved each."""

    due: float
    received: Array

    @classmethod
    def among(cls, weights: Weights) -> Self:
        return cls(weights[DUE].item(), weights[RECEIVED].copy()) if DUE in weights else cls.new(weights["coef_"])

    @classmethod
    def new(cls, coef: Array) -> Self:
        return cls(0.0, np.zeros_like(coef))

    def arrays(self) -> Weights:
        return {DUE: np.array([self.due]), RECEIVED: self.received}

    def charged(self, coef: Array, penalty: float) -> Array:
        """The coefficients after a step's `penalty`. None crosses zero."""
        self.due += penalty
        shrunk = np.sign(coef) * np.maximum(0, np.abs(coef) - (self.due + np.sign(coef) * self.received))
        self.received = self.received + (shrunk - coef)
        return shrunk

    def settled(self, coef: Array) -> Array:
        """Averaged coefficients, with zeros where the averaged account says so."""
        unpenalised = coef - self.received
        settled = np.sign(unpenalised) * np.maximum(0, np.abs(unpenalised) - self.due)
        self.received = settled - unpenalised
        return settled
