"""What an optimizer needs of a model."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from fedmq.shared.errors import OptimizerError
from fedmq.shared.text import listed

Values = dict[str, Any]  # by parameter name: tensors for torch, arrays for scikit-learn


class Model(ABC):
    """Weights, gradients and updates are all dicts by parameter name. What is returned is a copy."""

    model: Any

    @abstractmethod
    def get_weights(self, trainable: bool = False) -> Values: ...

    @abstractmethod
    def set_weights(self, weights: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def get_gradients(self) -> Values:
        """Of the trainable parameters."""

    @abstractmethod
    def set_gradients(self, gradients: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def apply_updates(self, updates: Mapping[str, Any]) -> None:
        """Add `updates` to the weights."""

    @abstractmethod
    def _native(self, value: Any) -> Any:
        """An array or a tensor as this model computes with it."""


def check_fit(given: Mapping[str, Any], own: Mapping[str, Any], what: str) -> None:
    if not isinstance(given, Mapping):
        raise OptimizerError(f"{what} must be a dict by parameter name, not {type(given).__name__}.")
    if unknown := [name for name in given if name not in own]:
        raise OptimizerError(f"{what} name {listed(unknown)}, but the model has {listed(own)}.")
    for name, value in given.items():
        if (shape := tuple(getattr(value, "shape", ()))) != tuple(own[name].shape):
            raise OptimizerError(f"{what} give {name} the shape {shape}, but it has {tuple(own[name].shape)}.")


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: if the module was never loaded, nothing is an instance of its class."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
