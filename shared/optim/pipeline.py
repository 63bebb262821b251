"""An optimizer as a pipeline of declearn's plug-ins, the same for nodes and for the server.

    update = -(lr * modules(regularizers(gradient)) + decay * weights)

declearn's own `Optimizer` fetches each rate a step ahead, so a scheduler that moves by rounds is late at the start
of every round, and on a server always. This one fetches the rate when it steps.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple, TypeAlias, TypeVar

import declearn.optimizer
from declearn.model.api import Vector
from declearn.optimizer.modules import OptiModule, ScaffoldClientModule, ScaffoldServerModule
from declearn.optimizer.regularizers import Regularizer
from declearn.optimizer.schedulers import Scheduler, WarmupRounds

from fedmq.shared.errors import OptimizerError
from fedmq.shared.optim import plugin_values, plugins
from fedmq.shared.optim.aux_variables import SCAFFOLD, scaffold_delta, scaffold_modules
from fedmq.shared.optim.model import Value
from fedmq.shared.optim.plugin_values import Native, unchanged
from fedmq.shared.optim.plugins import Plugin

Rate: TypeAlias = float | Scheduler
_V = TypeVar("_V", bound=Value)


class _Variate(NamedTuple):
    """A node's control variate in Scaffold, and its weight in the mean of all nodes' variates."""

    state: Vector | float
    weight: float


class Optimizer:
    """An optimizer made of declearn's plug-ins, for a plan's `optimizer` hook or an experiment's `server_optimizer`.

    Each step adds `-(lr * modules(regularizers(gradient)) + decay * weights)` to the weights.

    Args:
        lr: The learning rate: a number, or a declearn scheduler.
        decay: The weight decay, likewise. As in declearn, it is not multiplied by the learning rate.
        modules: declearn `OptiModule`s, such as momentum, which transform the gradient in this order.
        regularizers: declearn `Regularizer`s, such as FedProx, which add their terms to the gradient first.

    Example:
        from declearn.optimizer.modules import MomentumModule

        optimizer = Optimizer(lr=0.1, modules=[MomentumModule(0.9)])
        optimizer.start_round()
        optimizer.step({"w": np.ones(2)})  # {'w': array([-0.1, -0.1])}
    """

    def __init__(
        self, lr: Rate, decay: Rate = 0.0, modules: Sequence[OptiModule] = (), regularizers: Sequence[Regularizer] = ()
    ) -> None:
        self.lr = _rate(lr, "lr")
        self.decay = _rate(decay, "decay")
        self.modules = _plugins(modules, OptiModule, "modules")
        self.regularizers = _plugins(regularizers, Regularizer, "regularizers")
        self._variates: dict[str, _Variate] = {}  # by node; empty unless this is a Scaffold server
        self._built = [plugins.as_built(plugin) for plugin in _all_plugins(self)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({configuration(self)})"

    def start_round(self) -> None:
        """Tell the plug-ins that a round begins. Schedulers count it, and FedProx will take a new anchor."""
        for plugin in _all_plugins(self):
            plugins.start_round(plugin)

    def step(self, gradients: Mapping[str, _V], weights: Mapping[str, _V] | None = None) -> dict[str, _V]:
        """Return the updates to add to the weights, by parameter name.

        `weights` are needed only with regularizers or decay. A regularizer may keep them, so pass a copy and not the
        model's own tensors.
        """
        if needs_weights(self) and weights is None:
            raise OptimizerError("An optimizer with regularizers or decay needs the weights to step.")
        with _refusing("step"):
            vector, anchor = plugin_values.to_vector(gradients), plugin_values.to_vector(weights or {})
            for regularizer in self.regularizers:
                vector = regularizer.run(vector, anchor)
            for module in self.modules:
                vector = module.run(vector)
            updates = -_next(self.lr) * vector
            if self.decay:
                updates = updates - _next(self.decay) * anchor
            return {name: updates.coefs[name].reshape(gradient.shape) for name, gradient in gradients.items()}

    def get_aux(self) -> dict[str, Any]:
        """Scaffold's aux variables for the other side. They are empty without a Scaffold module.

        A node gives `{"scaffold": {"state": s}}`, and the server `{"scaffold": {node: {"delta": d}}}`.
        """
        if client := self._scaffold_client():
            total, steps = client._grads, client._steps  # noqa: SLF001  declearn has no public way to its sums.
            mean_gradient = total / steps if steps else client.state
            return {SCAFFOLD: {"state": plugin_values.to_aux(mean_gradient)}}
        if not self._variates:
            return {}
        variates = dict(sorted(self._variates.items()))
        total_weight = sum(variate.weight for variate in variates.values())
        mean = sum(variate.state * variate.weight for variate in variates.values()) / total_weight
        return {
            SCAFFOLD: {
                node: {"delta": plugin_values.to_aux(variate.state - mean)} for node, variate in variates.items()
            }
        }

    def set_aux(self, aux: Mapping[str, Any], native: Native = unchanged) -> None:
        """Take the aux variables that the other side sent.

        A node takes `{"scaffold": {"delta": d}}`, and the server `{"scaffold": {node: {"state": s}}}`. A node's
        entry may have a "weight" beside its state, and is None if the node has left. `native` converts each array
        to what the model computes with.
        """
        client = self._scaffold_client()
        is_server = any(isinstance(module, ScaffoldServerModule) for module in self.modules)
        accepted = {SCAFFOLD} if client or is_server else set()
        if not isinstance(aux, Mapping) or set(aux) - accepted:
            raise OptimizerError("No module of this optimizer takes those aux variables.")
        if aux and client:
            client.delta = plugin_values.from_aux(scaffold_delta(aux), native)
            client.state = plugin_values.from_aux(self.get_aux()[SCAFFOLD]["state"], native)
            client._grads, client._steps = 0.0, 0  # noqa: SLF001
        elif aux:
            self._update_variates(aux[SCAFFOLD], native)

    def _update_variates(self, entries: Mapping[str, Any], native: Native) -> None:
        with _refusing("read {node: {'state': ...}}"):
            reported = {
                node: _Variate(plugin_values.from_aux(entry["state"], native), float(entry.get("weight", 1)))
                for node, entry in entries.items()
                if entry
            }
        departed = {node for node, entry in entries.items() if entry is None}
        has_empty_entry = len(reported) + len(departed) < len(entries)
        if has_empty_entry or not all(variate.weight > 0 for variate in reported.values()):
            raise OptimizerError("Each node needs a state, and its weight must be above 0.")
        variates = {node: variate for node, variate in (self._variates | reported).items() if node not in departed}
        parameter_names = {frozenset(state.coefs) for state, _ in variates.values() if hasattr(state, "coefs")}
        if len(parameter_names) > 1:
            raise OptimizerError("The nodes' states do not name the same parameters.")
        self._variates = variates

    def save_state(self) -> dict[str, Any]:
        """The configuration and the state of every plug-in, as a tree that `fedmq.serialize` takes."""
        variates = {
            node: (plugin_values.to_aux(state), weight) for node, (state, weight) in sorted(self._variates.items())
        }
        states = [plugins.save(plugin, built) for plugin, built in zip(_all_plugins(self), self._built, strict=True)]
        return {"config": configuration(self), "states": states, "variates": variates}

    def set_state(self, state: Mapping[str, Any], native: Native = unchanged) -> None:
        """Continue from the `save_state` of an optimizer with the same plug-ins.

        Its settings stay as they were given, such as a scheduler's base rate or a module's `beta`. `native` converts
        each array to what the model computes with.
        """
        with _refusing("restore its state"):
            saved = [name for name, _ in (*state["config"]["modules"], *state["config"]["regularizers"])]
            if saved != [plugins.name_of(plugin) for plugin in (*self.modules, *self.regularizers)]:
                raise OptimizerError(f"This state was saved by an optimizer with other plug-ins: {saved}.")
            for plugin, own in zip(_all_plugins(self), state["states"], strict=True):
                plugins.restore(plugin, own, native)
            self._variates = {
                node: _Variate(plugin_values.from_aux(variate, native), weight)
                for node, (variate, weight) in state["variates"].items()
            }

    def _scaffold_client(self) -> ScaffoldClientModule | None:
        if len(scaffold_modules(self.modules)) > 1:
            raise OptimizerError("An optimizer with several Scaffold modules can step, but has no aux variables.")
        return next((one for one in scaffold_modules(self.modules) if isinstance(one, ScaffoldClientModule)), None)


def schedulers_of(optimizer: Optimizer) -> list[Scheduler]:
    return [rate for rate in (optimizer.lr, optimizer.decay) if isinstance(rate, Scheduler)]


def _all_plugins(optimizer: Optimizer) -> list[Plugin]:
    return [*schedulers_of(optimizer), *optimizer.modules, *optimizer.regularizers]


def state_by_name(optimizer: Optimizer) -> dict[str, object]:
    """That of each plug-in which has any, for people to look at. A second one of a name is numbered."""
    found: dict[str, object] = {}
    for plugin, state in zip(_all_plugins(optimizer), optimizer.save_state()["states"], strict=True):
        name = plugins.name_of(plugin)
        if shown := plugins.shown(state):
            found[f"{name} {len(found) + 1}" if name in found else name] = shown
    return found


def copied(optimizer: Optimizer) -> Optimizer:
    """One that shares nothing with it."""
    memo = {key: kept for plugin in _all_plugins(optimizer) for key, kept in plugins.uncopied(plugin).items()}
    with _refusing("be copied"):
        return copy.deepcopy(optimizer, memo)


def own_settings(optimizer: Optimizer) -> list[dict[str, object]]:
    """What its `configuration` may lack."""
    return list(filter(None, map(plugins.own_settings, _all_plugins(optimizer))))


def needs_weights(optimizer: Optimizer) -> bool:
    return bool(optimizer.regularizers or optimizer.decay)


def configuration(optimizer: Optimizer) -> dict[str, object]:
    """The arguments of an optimizer as a plain tree, under declearn's names for them."""
    return {
        "lrate": plugins.spec(optimizer.lr) if isinstance(optimizer.lr, Scheduler) else optimizer.lr,
        "w_decay": plugins.spec(optimizer.decay) if isinstance(optimizer.decay, Scheduler) else optimizer.decay,
        "modules": [plugins.spec(module) for module in optimizer.modules],
        "regularizers": [plugins.spec(regularizer) for regularizer in optimizer.regularizers],
    }


def from_state(state: Mapping[str, Any]) -> Optimizer:
    """A new optimizer with the configuration in `state`."""
    with _refusing("read its configuration"):
        config = state["config"]
        return Optimizer(
            lr=_rate_from_spec(config["lrate"]),
            decay=_rate_from_spec(config["w_decay"]),
            modules=[plugins.from_spec(name, own, OptiModule) for name, own in config["modules"]],
            regularizers=[plugins.from_spec(name, own, Regularizer) for name, own in config["regularizers"]],
        )


def as_optimizer(optimizer: Optimizer | declearn.optimizer.Optimizer) -> Optimizer:
    """Return an `Optimizer` as it is. Convert declearn's own to one, with the same plug-ins and their state."""
    if isinstance(optimizer, Optimizer):
        return optimizer
    rates = optimizer._lrate_scheduler, optimizer._wrate_scheduler  # noqa: SLF001  It has no public way to them.
    lr, decay = map(_before_fetching, rates)
    return Optimizer(lr, decay, optimizer.modules, optimizer.regularizers)


def _before_fetching(scheduler: Scheduler) -> Rate:
    """declearn's optimizer has fetched one rate ahead, and has made a scheduler of a plain number too."""
    if type(scheduler).__module__ == declearn.optimizer.Optimizer.__module__:
        return scheduler.base
    earlier = copy.deepcopy(scheduler)
    earlier.steps -= 1
    if isinstance(earlier, WarmupRounds) and earlier.rounds < earlier.warmup:
        earlier.warmup_steps -= 1
    return earlier


def _rate_from_spec(spec: Any) -> Rate:
    return spec if isinstance(spec, Real) else plugins.from_spec(spec[0], spec[1], Scheduler)


def _rate(value: object, name: str) -> Rate:
    if isinstance(value, Scheduler):
        return value
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise OptimizerError(f"{name} must be a number of 0 or more, or a declearn scheduler, not {value!r}.")
    return float(value)


def _next(rate: Rate) -> float:
    """The value of a rate for this step, which moves a scheduler on."""
    if isinstance(rate, Scheduler) and rate.rounds < 0:
        rate.on_round_start()
    return float(rate.get_next_rate()) if isinstance(rate, Scheduler) else rate


def _plugins(given: Sequence[Plugin] | None, kind: type, name: str) -> list[Plugin]:
    given = () if given is None else given
    if not isinstance(given, list | tuple) or not all(isinstance(plugin, kind) for plugin in given):
        raise OptimizerError(f"{name} must be a list of declearn {kind.__name__} objects, not {given!r}.")
    if any(plugins.name_of(plugin) == plugins.IMPORTING for plugin in given):
        raise OptimizerError("declearn's torch-optim module is not supported. Use the torch optimizer itself.")
    return list(given)


@contextmanager
def _refusing(action: str) -> Iterator[None]:
    """Report a failure inside declearn, or on a malformed tree, as an `OptimizerError`. Its words may quote rows."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise OptimizerError(f"The optimizer cannot {action}: {type(error).__name__}.", private=str(error)) from error
