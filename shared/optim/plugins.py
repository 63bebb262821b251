"""declearn's modules, regularizers and schedulers: making them from plain trees, and saving all of their state.

declearn's own `get_config` and `get_state` each forget something that a restart would show: `round_reset`, FedProx's
anchor, Scaffold's sums, the position of a seeded noise generator. And its regularizers have no `get_state` at all. So
the state here is every attribute that running changes. The others are settings, and are left to whoever builds it.
"""

import copy
import random
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np
from declearn.model.api import Vector
from declearn.optimizer import modules, regularizers, schedulers
from declearn.utils import access_types_mapping

from fedmq.shared.errors import OptimizerError
from fedmq.shared.optim.plugin_objects import Encoder, decoded
from fedmq.shared.optim.plugin_values import Native, as_arrays, plain, revived

Plugin: TypeAlias = modules.OptiModule | regularizers.Regularizer | schedulers.Scheduler
Module: TypeAlias = modules.OptiModule
Attributes = dict[str, Any]
_KINDS = (modules.OptiModule, regularizers.Regularizer, schedulers.Scheduler)
_CHANGED, _INNER = "changed attributes", "inner plug-ins"  # keys beside those of an own plug-in's `get_state`
_OPAQUE = "opaque objects"
# The attributes of the built-in plug-ins that running changes.
_STATE = {
    *("steps", "rounds", "full_warmup_rounds", "warmup_steps", "state", "velocity", "vmax", "first", "second"),
    *("ref_wgt", "uuid", "delta", "sglob", "_grads", "_steps", "s_state", "clients", "_rng"),
}
IMPORTING = "torch-optim"  # declearn's module that imports whatever its configuration names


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


def name_of(plugin: Plugin) -> str:
    """One that is not registered need not have a name."""
    name = getattr(plugin, "name", None)
    return name if isinstance(name, str) else type(plugin).__name__


def spec(plugin: Plugin) -> tuple[str, dict[str, object]]:
    """A plug-in's name and configuration, from which `from_spec` makes it again."""
    config = dict(plugin.get_config())
    if getattr(getattr(plugin, "ewma", plugin), "round_reset", False):
        config["round_reset"] = True
    return name_of(plugin), config


def from_spec(name: str, config: Mapping[str, object], kind: type[Plugin]) -> Plugin:
    known = access_types_mapping(kind.__name__) | {AdaptiveModule.name: AdaptiveModule}
    if name not in known or name == IMPORTING:
        raise OptimizerError(f"No {kind.__name__} is registered as {name!r}, so it cannot be made from its name.")
    return known[name].from_config(dict(config))


def own_settings(plugin: Plugin) -> Attributes:
    """The plain attributes of a plug-in of the researcher's, whose `get_config` may leave some out."""
    if _is_built_in(plugin):
        return {}
    return {name: value for name, value in vars(plugin).items() if isinstance(value, bool | int | float | str)}


def uncopied(plugin: Plugin) -> dict[int, object]:
    """A memo for `deepcopy`, which fails on the system's generator."""
    memo: dict[int, object] = {id(one): one for one in vars(plugin).values() if isinstance(one, random.SystemRandom)}
    for inner in _inner(plugin).values():
        memo |= uncopied(inner)
    return memo


def start_round(plugin: Plugin) -> None:
    plugin.on_round_start()
    if isinstance(plugin, modules.AdamModule) and plugin.round_reset:
        plugin.vmax = vars(plugin).pop("v_max", None)  # declearn resets a misspelt attribute instead.


def as_built(plugin: Plugin) -> Attributes:
    """What `save` compares a plug-in with, to tell its state from its settings."""
    if _is_built_in(plugin):
        return {name: as_built(inner) for name, inner in _inner(plugin).items()}
    encoder, inner = Encoder(plugin), _inner(plugin)
    built = {name: encoder.encoded(value) for name, value in vars(plugin).items() if name not in inner}
    own = {_CHANGED: copy.deepcopy(built), _OPAQUE: encoder.opaque}
    return own | {name: as_built(one) for name, one in inner.items()}


def save(plugin: Plugin, built: Attributes) -> Attributes:
    """A plug-in's state, as a tree that `serialize` takes."""
    inner = {name: save(one, built[name]) for name, one in _inner(plugin).items() if name in built}
    if _is_built_in(plugin):
        kept = {name: value for name, value in vars(plugin).items() if name in _STATE}
        return inner | plain({name: one for name, one in kept.items() if not isinstance(one, random.SystemRandom)})
    declared = plain(plugin.get_state()) if hasattr(plugin, "get_state") else {}
    return declared | {_CHANGED: _changed(plugin, built, bool(declared)), _INNER: inner}


def shown(state: Mapping[str, Any]) -> dict[str, Any]:
    """What `save` returned, as the plug-in's attributes by their names."""
    own = {name: value for name, value in state.items() if name not in (_CHANGED, _INNER)}
    inner = {name: shown(one) for name, one in state.get(_INNER, {}).items()}
    changed = {name: value for name, value in state.get(_CHANGED, {}).items() if name != _OPAQUE}
    return as_arrays(own | changed) | inner


def restore(plugin: Plugin, state: Mapping[str, Any], native: Native) -> None:
    """Give a plug-in the state that `save` returned."""
    if _is_built_in(plugin):
        inner, attributes = state, {name: state[name] for name in state.keys() & _STATE}
    else:
        inner, attributes = state.get(_INNER, {}), state.get(_CHANGED, {})
        if declared := {name: value for name, value in state.items() if name not in (_CHANGED, _INNER)}:
            plugin.set_state(revived(declared, native, plugin))
    for name, one in _inner(plugin).items():
        if name in inner:
            restore(one, inner[name], native)
    for name, tree in attributes.items():
        if not isinstance(current := vars(plugin).get(name), random.SystemRandom):
            setattr(plugin, name, revived(tree, native, plugin, current, decoded))


def _is_built_in(plugin: Plugin) -> bool:
    return type(plugin) in _BUILT_IN.values()


def _inner(plugin: Plugin) -> dict[str, Plugin]:
    return {name: value for name, value in vars(plugin).items() if isinstance(value, _KINDS)}


def _changed(plugin: Plugin, built: Attributes, has_get_state: bool) -> Attributes:
    changed, known = {}, set(map(id, built.get(_OPAQUE, ())))
    for name, value in vars(plugin).items():
        if name in built and isinstance(value, _KINDS):
            continue
        tree = (encoder := Encoder(plugin)).encoded(value)
        if new := [one for one in encoder.opaque if id(one) not in known]:
            if not has_get_state:
                raise OptimizerError(
                    f"{type(plugin).__name__}.{name} has a new {type(new[0]).__name__}, which cannot be kept from "
                    "round to round. Make it in __init__, or give the plug-in a `get_state` and a `set_state`."
                )
        elif name not in built.get(_CHANGED, ()) or not _same(tree, built[_CHANGED][name]):
            changed[name] = tree
    return changed


def _same(first: object, second: object) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return type(first) is type(second) and np.array_equal(first, second)  # type: ignore[arg-type]
