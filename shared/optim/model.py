"""What an optimizer needs of a model."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import singledispatch
from typing import TYPE_CHECKING, TypeAlias

from fedmq.shared.errors import OptimizerError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

if TYPE_CHECKING:
    import torch

Value: TypeAlias = "Array | torch.Tensor"  # a tensor for torch, an array for scikit-learn
Values = Mapping[str, Value]  # by parameter name


class Model(ABC):
    """The base of `TorchModel` and `SklearnModel`.

    Weights, gradients and updates are all dicts by parameter name. What a method returns is a copy.
    """

    model: object

    @abstractmethod
    def get_weights(self, trainable: bool = False) -> Values:
        """A copy of the weights, by name. With `trainable`, only those that training moves."""

    @abstractmethod
    def set_weights(self, weights: Values) -> None:
        """Replace the weights that `weights` names. Raises `OptimizerError` for an unknown name or a wrong shape."""

    @abstractmethod
    def get_gradients(self) -> Values:
        """A copy of the gradients of the trainable parameters, by name."""

    @abstractmethod
    def set_gradients(self, gradients: Values) -> None:
        """Replace the gradients that an optimizer's next `step` will use."""

    @abstractmethod
    def apply_updates(self, updates: Values) -> None:
        """Add `updates` to the weights that it names."""


@singledispatch
def native(model: Model, value: Value) -> Value:
    """`value` in the type and on the device that `model` computes with. Each kind of model registers its own way."""
    raise NotImplementedError


def check_fit(given: Values, own: Values, what: str) -> None:
    """Raise unless each of `given` has the name and shape of one of the model's `own`. `what` starts the message."""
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
