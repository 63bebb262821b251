"""Scaffold (Karimireddy et al. 2020) on a node, around an optimizer of any kind.

Node i corrects each gradient by delta = c_i - c, the difference between its own control variate and the global one.
Its next variate is the mean of its uncorrected gradients, which for plain SGD is the paper's Option II.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from fedmq.shared.optim import aux_variables
from fedmq.shared.optim.model import Value, native
from fedmq.shared.optim.wrappers import BaseOptimizer, DeclearnOptimizer

NAME = aux_variables.SCAFFOLD


def with_scaffold(optimizer: BaseOptimizer) -> BaseOptimizer:
    """An optimizer that corrects its gradients: `optimizer` itself, if it already has declearn's Scaffold module."""
    if isinstance(optimizer, DeclearnOptimizer) and aux_variables.scaffold_modules(optimizer.optimizer.modules):
        return optimizer
    return _Corrected(optimizer)


class _Corrected(BaseOptimizer):
    """Wraps an optimizer for one round, and corrects its gradients as declearn's Scaffold client module would."""

    def __init__(self, inner: BaseOptimizer) -> None:
        self._inner, self.model, self.optimizer = inner, inner.model, inner.optimizer
        self._delta: dict[str, Value] = {}
        self._sums: dict[str, Value] = {}
        self._steps = 0

    def init_training(self) -> None:
        self._inner.init_training()

    def end_training(self, loss: float) -> None:
        self._inner.end_training(loss)

    def optimizer_processing(self) -> AbstractContextManager[None]:
        return self._inner.optimizer_processing()

    def step(self) -> None:
        gradients = {name: native(self.model, value) for name, value in self.model.get_gradients().items()}
        self._sums = {name: self._sums.get(name, 0.0) + gradient for name, gradient in gradients.items()}
        self._steps += 1
        self.model.set_gradients({name: gradients[name] - delta for name, delta in self._delta.items()})
        self._inner.step()

    def get_aux(self) -> dict[str, Any]:
        return {NAME: {"state": {name: total / self._steps for name, total in self._sums.items()}}}

    def set_aux(self, aux: Mapping[str, Any]) -> None:
        delta = aux_variables.scaffold_delta(aux)
        self._delta = {name: native(self.model, value) for name, value in delta.items()}

    def save_state(self) -> dict[str, Any]:
        return self._inner.save_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._inner.set_state(state)
