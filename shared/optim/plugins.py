"""declearn's modules, regularizers and schedulers: making them from plain trees, and saving all of their state.

declearn's own `get_config` and `get_state` each forget something that a restart would show: `round_reset`, FedProx's
anchor, Scaffold's sums, the position of a seeded noise generator. For the built-in plug-ins, the state here is
therefore every attribute. Nothing goes through declearn's decoder, which can unpickle, or its registry, which holds
a module that imports by name.
"""

import random
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np
from declearn.model.api import Vector
from declearn.model.sklearn import NumpyVector
from declearn.optimizer import modules, regularizers, schedulers

from fedmq.shared.errors import OptimizerError
from fedmq.shared.optim.model import Value, Values, is_a

Native = Callable[[Value], Value]  # converts an array or a tensor to what the model computes with
Plugin: TypeAlias = modules.OptiModule | regularizers.Regularizer | schedulers.Scheduler
_KINDS = (modules.OptiModule, regularizers.Regularizer, schedulers.Scheduler)
_VECTOR = "declearn vector"


class AdaptiveModule(modules.OptiModule, register=False):  # type: ignore[misc, call-arg]
    """The server update of Reddi et al. 2021, Algorithm 2: with momentum, and without bias correction."""

    name = "fedmq-adaptive"

    def __init__(self, rule: Literal["adam", "yogi", "adagrad"], beta_1: float, beta_2: float, tau: float) -> None:
        are_numbers = all(isinstance(value, Real) for value in (beta_1, beta_2, tau))
        if not (are_numbers and 0 <= beta_1 < 1 and 0 <= beta_2 < 1 and tau > 0):
            raise OptimizerError("Each beta must be at least 0 and below 1, and tau above 0.")
        self.rule, self.beta_1, self.beta_2, self.tau = rule, float(beta_1), float(beta_2), float(tau)
        self.first: Vector | float = 0.0
        self.second: Vector | float = self.tau**2

    def get_config(self) -> dict[str, str | float]:
        return {"rule": self.rule, "beta_1": self.beta_1, "beta_2": self.beta_2, "tau": self.tau}

    def run(self, gradients: Vector) -> Vector:
        squares = gradients**2
        self.first = self.beta_1 * self.first + (1 - self.beta_1) * gradients
        if self.rule == "adagrad":
            self.second = self.second + squares
        elif self.rule == "yogi":
            self.second = self.second - (1 - self.beta_2) * squares * (self.second - squares).sign()
        else:
            self.second = self.beta_2 * self.second + (1 - self.beta_2) * squares
        return self.first / (self.second**0.5 + self.tau)


_BUILT_IN: dict[str, type[Plugin]] = {
    vars(plugin)["name"]: plugin
    for plugin in (AdaptiveModule, *vars(modules).values(), *vars(regularizers).values(), *vars(schedulers).values())
    if isinstance(plugin, type) and issubclass(plugin, _KINDS) and isinstance(vars(plugin).get("name"), str)
}


def to_vector(values: Values) -> Vector:
    """Arrays or tensors as a declearn vector. Scalars get an axis, since some of its operations fail without one."""
    shaped = {name: value.reshape(value.shape or 1) for name, value in values.items()}
    if any(is_a(value, "torch", "Tensor") for value in shaped.values()):
        from declearn.model.torch import TorchVector

        return TorchVector(shaped)
    return NumpyVector(shaped)


def from_aux(value: object, native: Native) -> Vector | float:
    """An aux variable as declearn computes with it. It is given as a number, a dict of arrays or a declearn vector."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return float(value)
    values = value.coefs if isinstance(value, Vector) else value
    if not isinstance(values, Mapping) or not values or not all(hasattr(item, "shape") for item in values.values()):
        raise OptimizerError(f"An aux variable must be a number or a dict of arrays, not {type(value).__name__}.")
    return to_vector({name: native(item) for name, item in values.items()})


def to_aux(value: Vector | float) -> Values | float:
    return dict(value.coefs) if isinstance(value, Vector) else value


def spec(plugin: Plugin) -> tuple[str, dict[str, object]]:
    """A plug-in's name and configuration, from which `from_spec` makes it again."""
    config = dict(plugin.get_config())
    if getattr(getattr(plugin, "ewma", plugin), "round_reset", False):
        config["round_reset"] = True
    return plugin.name, config


def from_spec(name: str, config: Mapping[str, object]) -> Plugin:
    if name not in _BUILT_IN:
        raise OptimizerError(
            f"{name!r} is not one of declearn's built-in plug-ins, so it cannot be made from its name."
        )
    return _BUILT_IN[name].from_config(dict(config))


def start_round(plugin: Plugin) -> None:
    plugin.on_round_start()
    if isinstance(plugin, modules.AdamModule) and plugin.round_reset:
        plugin.vmax = vars(plugin).pop("v_max", None)  # declearn resets a misspelt attribute instead.


def save(plugin: Plugin) -> object:
    """A plug-in's state, as a tree that `serialize` takes."""
    if type(plugin) in _BUILT_IN.values():
        # A scheduler's base rate is left to whoever builds it, like a torch optimizer's rate.
        state = {name: value for name, value in vars(plugin).items() if name != "base"}
    else:
        state = plugin.get_state() if hasattr(plugin, "get_state") else {}
    return _plain(state)


def restore(plugin: Plugin, state: Mapping[str, Any], native: Native) -> None:
    """Give a plug-in the state that `save` returned."""
    if type(plugin) not in _BUILT_IN.values():
        if state:
            plugin.set_state(_revived(state, native))
        return
    for name, current in vars(plugin).items():
        if isinstance(current, _KINDS):
            restore(current, state[name], native)
        elif isinstance(current, np.random.Generator):
            current.bit_generator.state = state[name]
        elif name in state and not isinstance(current, random.SystemRandom):
            setattr(plugin, name, _revived(state[name], native))


def _plain(value: object) -> object:
    if isinstance(value, Vector):
        return {_VECTOR: dict(value.coefs)}
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, _KINDS):
        return save(value)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return None if isinstance(value, random.SystemRandom) else value


def _revived(value: object, native: Native) -> object:
    if not isinstance(value, Mapping):
        return value
    if _VECTOR in value:
        return from_aux(value[_VECTOR], native)
    return {name: _revived(item, native) for name, item in value.items()}
