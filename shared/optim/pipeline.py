"""An optimizer as a pipeline of declearn's plug-ins, the same for nodes and for the server.

    update = -(lr * modules(regularizers(gradient)) + decay * weights)

declearn's own `Optimizer` fetches each rate a step ahead, so a scheduler that moves by rounds is late at the start
of every round, and on a server always. This one fetches the rate when it steps.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

from declearn.optimizer.modules import OptiModule, ScaffoldClientModule, ScaffoldServerModule
from declearn.optimizer.regularizers import Regularizer
from declearn.optimizer.schedulers import Scheduler

from fedmq.shared.errors import OptimizerError
from fedmq.shared.optim import plugins
from fedmq.shared.optim.aux_variables import SCAFFOLD, scaffold_delta, scaffold_modules
from fedmq.shared.optim.model import Values
from fedmq.shared.optim.plugins import Native


def _unchanged(value: Any) -> Any:
    return value


class Optimizer:
    """`lr` and `decay` are numbers or declearn schedulers. As in declearn, `decay` is not multiplied by the rate."""

    def __init__(
        self, lr: Any, decay: Any = 0.0, modules: Sequence[Any] = (), regularizers: Sequence[Any] = ()
    ) -> None:
        self.lr, self.decay = _rate(lr, "lr"), _rate(decay, "decay")
        self.modules = _plugins(modules, OptiModule, "modules")
        self.regularizers = _plugins(regularizers, Regularizer, "regularizers")
        self._variates: dict[str, tuple[Any, float]] = {}  # a Scaffold server's: each node's, with its weight

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._config()})"

    @property
    def _needs_weights(self) -> bool:
        return bool(self.regularizers or self.decay)

    def start_round(self) -> None:
        for plugin in self._all():
            plugins.start_round(plugin)

    def step(self, gradients: Values, weights: Values | None = None) -> Values:
        """The updates to add to the weights. `weights` may be kept, so they must not be the model's live ones."""
        if self._needs_weights and weights is None:
            raise OptimizerError("An optimizer with regularizers or decay needs the weights to step.")
        with _refusing("step"):
            vector, anchor = plugins.to_vector(gradients), plugins.to_vector(weights or {})
            for regularizer in self.regularizers:
                vector = regularizer.run(vector, anchor)
            for module in self.modules:
                vector = module.run(vector)
            updates = -_next(self.lr) * vector
            if self.decay:
                updates = updates - _next(self.decay) * anchor
            return {name: updates.coefs[name].reshape(gradient.shape) for name, gradient in gradients.items()}

    def get_aux(self) -> dict[str, Any]:
        """On a node, `{"scaffold": {"state": s}}`. On the server, `{"scaffold": {node: {"delta": d}}}`."""
        if client := self._scaffold_client():
            mean = client._grads / client._steps if client._steps else client.state
            return {SCAFFOLD: {"state": plugins.to_aux(mean)}}
        if not self._variates:
            return {}
        table = sorted(self._variates.items())
        mean = sum(state * weight for _, (state, weight) in table) / sum(weight for _, (_, weight) in table)
        return {SCAFFOLD: {node: {"delta": plugins.to_aux(state - mean)} for node, (state, _) in table}}

    def set_aux(self, aux: Mapping[str, Any], native: Native = _unchanged) -> None:
        """On a node, `{"scaffold": {"delta": d}}`. On the server, `{"scaffold": {node: {"state": s}}}`.

        A node may give a `"weight"` beside its state, and one that has left is given as None.
        """
        client = self._scaffold_client()
        is_server = any(isinstance(module, ScaffoldServerModule) for module in self.modules)
        if not isinstance(aux, Mapping) or set(aux) - ({SCAFFOLD} if client or is_server else set()):
            raise OptimizerError("No module of this optimizer takes those aux variables.")
        if aux and client:
            client.delta = plugins.from_aux(scaffold_delta(aux), native)
            client.state = plugins.from_aux(self.get_aux()[SCAFFOLD]["state"], native)
            client._grads, client._steps = 0.0, 0
        elif aux:
            with _refusing("read {node: {'state': ...}}"):
                given = {
                    node: entry and (plugins.from_aux(entry["state"], native), float(entry.get("weight", 1)))
                    for node, entry in aux[SCAFFOLD].items()
                }
            if not all(entry is None or (entry and entry[1] > 0) for entry in given.values()):
                raise OptimizerError("Each node needs a state, and its weight must be above 0.")
            variates = {node: entry for node, entry in (self._variates | given).items() if entry}
            if len({frozenset(state.coefs) for state, _ in variates.values() if hasattr(state, "coefs")}) > 1:
                raise OptimizerError("The nodes' states do not name the same parameters.")
            self._variates = variates

    def _config(self) -> dict[str, Any]:
        return {
            "lrate": plugins.spec(self.lr) if isinstance(self.lr, Scheduler) else self.lr,
            "w_decay": plugins.spec(self.decay) if isinstance(self.decay, Scheduler) else self.decay,
            "modules": [plugins.spec(module) for module in self.modules],
            "regularizers": [plugins.spec(regularizer) for regularizer in self.regularizers],
        }

    def save_state(self) -> dict[str, Any]:
        variates = {node: (plugins.to_aux(state), weight) for node, (state, weight) in sorted(self._variates.items())}
        return {"config": self._config(), "states": [plugins.save(p) for p in self._all()], "variates": variates}

    def set_state(self, state: Mapping[str, Any], native: Native = _unchanged) -> None:
        with _refusing("restore its state"):
            saved = [name for name, _ in (*state["config"]["modules"], *state["config"]["regularizers"])]
            if saved != [plugin.name for plugin in (*self.modules, *self.regularizers)]:
                raise OptimizerError(f"This state is of an optimizer with other plug-ins: {saved}.")
            for plugin, own in zip(self._all(), state["states"], strict=True):
                plugins.restore(plugin, own, native)
            self._variates = {node: (plugins.from_aux(s, native), w) for node, (s, w) in state["variates"].items()}

    @staticmethod
    def _from_state(state: Mapping[str, Any]) -> "Optimizer":
        """A new optimizer with the configuration in `state`."""
        with _refusing("read its configuration"):
            config = state["config"]
            rates = [r if isinstance(r, Real) else plugins.from_spec(*r) for r in (config["lrate"], config["w_decay"])]
            parts = [[plugins.from_spec(*spec) for spec in config[key]] for key in ("modules", "regularizers")]
            return Optimizer(rates[0], rates[1], *parts)

    def _all(self) -> list[Any]:
        schedulers = [rate for rate in (self.lr, self.decay) if isinstance(rate, Scheduler)]
        return [*schedulers, *self.modules, *self.regularizers]

    def _scaffold_client(self) -> Any:
        if len(scaffold_modules(self.modules)) > 1:
            raise OptimizerError("An optimizer with several Scaffold modules can step, but has no aux variables.")
        return next((module for module in self.modules if isinstance(module, ScaffoldClientModule)), None)


def as_optimizer(optimizer: Any) -> Optimizer:
    """Ours as it is, or declearn's own with its plug-ins and their state."""
    if isinstance(optimizer, Optimizer):
        return optimizer
    config, state, rates = optimizer.get_config(), optimizer.get_state(), []
    for key in ("lrate", "w_decay"):
        rates.append(rate := config[key] if isinstance(config[key], float) else Scheduler.from_specs(*config[key]))
        if isinstance(rate, Scheduler) and state[key]["steps"] > 1:
            rate.set_state(state[key] | {"steps": state[key]["steps"] - 1})  # It has fetched one rate ahead.
    return Optimizer(rates[0], rates[1], optimizer.modules, optimizer.regularizers)


def _rate(value: Any, name: str) -> Any:
    if isinstance(value, Scheduler):
        return value
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise OptimizerError(f"{name} must be a number of 0 or more, or a declearn scheduler, not {value!r}.")
    return float(value)


def _next(rate: Any) -> float:
    if isinstance(rate, Scheduler) and rate.rounds < 0:
        rate.on_round_start()
    return float(rate.get_next_rate()) if isinstance(rate, Scheduler) else rate


def _plugins(given: Any, kind: type, name: str) -> list[Any]:
    given = () if given is None else given
    if not isinstance(given, list | tuple) or not all(isinstance(plugin, kind) for plugin in given):
        raise OptimizerError(f"{name} must be a list of declearn {kind.__name__} objects, not {given!r}.")
    if any(plugin.name == "torch-optim" for plugin in given):
        raise OptimizerError("declearn's torch-optim module is not supported. Use the torch optimizer itself.")
    return list(given)


@contextmanager
def _refusing(action: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise OptimizerError(f"The optimizer cannot {action}: {type(error).__name__}: {error}") from error
