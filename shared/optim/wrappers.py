"""A model and its optimizer, of whichever kind, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeGuard

from fedmq.shared.errors import OptimizerError
from fedmq.shared.optim import torch_schedulers
from fedmq.shared.optim.model import Model, Values, is_a, native
from fedmq.shared.optim.sklearn_l1 import Account

if TYPE_CHECKING:
    import declearn.optimizer
    import torch
    from torch.optim.lr_scheduler import LRScheduler

    from fedmq.shared.optim.pipeline import Optimizer
    from fedmq.shared.optim.sklearn_model import SklearnModel
    from fedmq.shared.optim.torch_model import TorchModel

# An estimator's hyperparameters while an `Optimizer` takes the place of its own learning rate and penalty.
_SWITCHED_OFF = {"learning_rate": "constant", "eta0": 1.0, "penalty": None, "alpha": 0.0}


# These classes are named by strings, since importing them would load torch, scikit-learn or declearn. A wrong name
# matches nothing, and only the tests of `build_optimizer` would show it.
def _is_torch(model: object) -> TypeGuard["TorchModel"]:
    return is_a(model, "fedmq.shared.optim.torch_model", "TorchModel")


def _is_sklearn(model: object) -> TypeGuard["SklearnModel"]:
    return is_a(model, "fedmq.shared.optim.sklearn_model", "SklearnModel")


def is_pipeline(optimizer: object) -> TypeGuard["Optimizer | declearn.optimizer.Optimizer"]:
    """Whether this is a `fedmq.optim.Optimizer`, or declearn's own."""
    is_ours = is_a(optimizer, "fedmq.shared.optim.pipeline", "Optimizer")
    return is_ours or is_a(optimizer, "declearn.optimizer", "Optimizer")


def _require(fits: bool, wrapper: object, wanted: str, given: object) -> None:
    if not fits:
        raise OptimizerError(f"{type(wrapper).__name__} needs {wanted}, not {type(given).__name__}.")


class BaseOptimizer(ABC):
    """A `model` together with its `optimizer`. A round is `init_training`, some steps, and `end_training`."""

    model: Model
    optimizer: "Optimizer | torch.optim.Optimizer | None"

    def init_training(self) -> None:  # noqa: B027
        """Call at the start of each round, once the model has the round's weights."""

    def end_training(self, loss: float) -> None:  # noqa: B027
        """Call at the end of each round, with the round's mean loss. A torch scheduler steps here."""

    def zero_grad(self) -> None:
        """Clear a torch model's gradients. Raises `OptimizerError` for a scikit-learn model."""
        if not _is_torch(self.model):
            raise OptimizerError(
                "zero_grad is for torch models. A scikit-learn model's `train` replaces its gradients."
            )
        self.model.zero_grad()

    @abstractmethod
    def step(self) -> None:
        """Move the weights by the model's current gradients."""

    @contextmanager
    def _processing(self, model: "SklearnModel") -> Iterator[None]:
        yield

    def optimizer_processing(self) -> AbstractContextManager[None]:
        """The context in which to call a scikit-learn model's `train`, and then `step`.

        With an `Optimizer`, the estimator's own learning rate and penalty are switched off inside it. Raises
        `OptimizerError` for a torch model.
        """
        if not _is_sklearn(self.model):
            raise OptimizerError("optimizer_processing is for scikit-learn models only.")
        return self._processing(self.model)

    def get_aux(self) -> dict[str, Any]:
        """The aux variables to send to the other side. Only an `Optimizer` with a Scaffold module has any."""
        return {}

    def set_aux(self, aux: Mapping[str, Any]) -> None:
        """Take the aux variables that the other side sent. Raises `OptimizerError` for any that nothing here takes."""
        if aux:
            raise OptimizerError(f"{type(self).__name__} takes no aux variables.")

    @abstractmethod
    def save_state(self) -> dict[str, Any]:
        """The optimizer's state, without the model's weights, as a tree that `fedmq.serialize` takes."""

    @abstractmethod
    def set_state(self, state: Mapping[str, Any]) -> None:
        """Continue from the `save_state` of an optimizer that was built like this one."""


class DeclearnOptimizer(BaseOptimizer):
    """Steps a `TorchModel` or a `SklearnModel` with a `fedmq.optim.Optimizer`, or with declearn's own.

    Example:
        model = TorchModel(torch.nn.Linear(3, 1))
        optimizer = DeclearnOptimizer(model, Optimizer(lr=0.1))
        optimizer.init_training()
        optimizer.zero_grad()
        model.model(torch.ones(3)).sum().backward()
        optimizer.step()
    """

    optimizer: "Optimizer"

    def __init__(self, model: Model, optimizer: "Optimizer | declearn.optimizer.Optimizer") -> None:
        from fedmq.shared.optim.pipeline import as_optimizer

        _require(isinstance(model, Model), self, "a TorchModel or a SklearnModel", model)
        _require(is_pipeline(optimizer), self, "a fedmq.optim.Optimizer or declearn's own", optimizer)
        self.model, self.optimizer = model, as_optimizer(optimizer)

    @classmethod
    def load_state(cls, model: Model, state: Mapping[str, Any]) -> Self:
        """Make an optimizer for `model` from a `save_state`. All its plug-ins must be registered with declearn."""
        from fedmq.shared.optim.pipeline import from_state

        loaded = cls(model, from_state(state))
        loaded.set_state(state)
        return loaded

    def init_training(self) -> None:
        self.optimizer.start_round()

    def step(self) -> None:
        from fedmq.shared.optim.pipeline import needs_weights

        gradients = self._native(self.model.get_gradients())
        weights = self._native(self.model.get_weights(trainable=True)) if needs_weights(self.optimizer) else None
        self.model.apply_updates(self.optimizer.step(gradients, weights))

    @contextmanager
    def _processing(self, model: "SklearnModel") -> Iterator[None]:
        before = {name: value for name, value in model.get_params().items() if name in _SWITCHED_OFF}
        model.set_params(**_SWITCHED_OFF)
        try:
            yield
        finally:
            model.set_params(**before)

    def get_aux(self) -> dict[str, Any]:
        return self.optimizer.get_aux()

    def set_aux(self, aux: Mapping[str, Any]) -> None:
        self.optimizer.set_aux(aux, partial(native, self.model))

    def save_state(self) -> dict[str, Any]:
        return self.optimizer.save_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.optimizer.set_state(state, partial(native, self.model))

    def _native(self, values: Values) -> Values:
        return {name: native(self.model, value) for name, value in values.items()}


class NativeTorchOptimizer(BaseOptimizer):
    """Steps a `TorchModel` with a torch optimizer. Its `scheduler`, if it has one, steps once a round.

    Example:
        model = TorchModel(torch.nn.Linear(3, 1))
        optimizer = NativeTorchOptimizer(model, torch.optim.Adam(model.model.parameters(), lr=0.01))
        optimizer.zero_grad()
        model.model(torch.ones(3)).sum().backward()
        optimizer.step()
    """

    optimizer: "torch.optim.Optimizer"

    def __init__(
        self, model: Model, optimizer: "torch.optim.Optimizer", scheduler: "LRScheduler | None" = None
    ) -> None:
        _require(_is_torch(model), self, "a TorchModel", model)
        _require(is_a(optimizer, "torch.optim", "Optimizer"), self, "a torch optimizer", optimizer)
        _require(getattr(scheduler, "optimizer", None) is optimizer or not scheduler, self, "its scheduler", scheduler)
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        # Each group's hyperparameters as they were given, before a scheduler or a saved state changes them.
        self._built = [
            {key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups
        ]

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def step(self) -> None:
        self.optimizer.step()

    def end_training(self, loss: float) -> None:
        from torch.optim.lr_scheduler import ReduceLROnPlateau

        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(loss)
        elif self.scheduler:
            self.scheduler.step()

    def get_learning_rate(self) -> list[float]:
        """The current learning rate of each parameter group."""
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def save_state(self) -> dict[str, Any]:
        scheduler = self.scheduler and torch_schedulers.state_of(self.scheduler)
        return {"optimizer": self.optimizer.state_dict(), "scheduler": scheduler, "built": self._built}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Continue from the `save_state` of an optimizer of the same kind, with the same groups of parameters.

        If this optimizer was built with another value of a hyperparameter than the saved one was, the new value
        holds. So a plan may compute one from `self.round`.
        """
        try:
            self.optimizer.load_state_dict(state["optimizer"])
            if self.scheduler:
                torch_schedulers.restore(self.scheduler, state["scheduler"])
            built_before = state.get("built", self._built)
            for group, now, before in zip(self.optimizer.param_groups, self._built, built_before, strict=True):
                changed = {key: value for key, value in now.items() if repr(value) != repr(before[key])}
                if self.scheduler and changed.keys() & {"lr", "initial_lr"}:
                    raise OptimizerError(
                        "The learning rate is set both by a scheduler and by a new `lr` in this round. Use one of them."
                    )
                group.update(changed)
                if "lr" in changed:  # A scheduler in the plan's own loop starts from the new rate.
                    group.pop("initial_lr", None)
                if not self.scheduler and "initial_lr" in now:  # The hook has made one anew, and not returned it.
                    group.update(lr=now["lr"], initial_lr=now["initial_lr"])
        except (KeyError, ValueError, TypeError, AttributeError):
            raise OptimizerError(
                "The saved state does not fit this optimizer. Its kind, its scheduler and the parameters in its groups "
                "must stay the same from round to round. To hold a group still, give it a learning rate of 0."
            ) from None


class NativeSklearnOptimizer(BaseOptimizer):
    """Steps a `SklearnModel` at the estimator's own learning rate and penalty. `optimizer` must be None.

    With batches of one row, it steps as `fit` does. `account` is that of an L1 penalty, if one is under way.

    Example:
        model = SklearnModel(SGDRegressor(learning_rate="constant", eta0=0.1))
        model.set_init_params({"n_features": 1})
        optimizer = NativeSklearnOptimizer(model)
        model.train([[1.0], [2.0]], [2.0, 4.0])
        optimizer.step()
    """

    model: "SklearnModel"

    def __init__(self, model: "SklearnModel", optimizer: None = None, *, account: Account | None = None) -> None:
        _require(_is_sklearn(model), self, "a SklearnModel", model)
        _require(optimizer is None, self, "None for its optimizer", optimizer)
        self.model, self.optimizer, self._account = model, None, account

    def step(self) -> None:
        from fedmq.shared.optim import sklearn_sgd

        estimator = self.model.model
        gradients = self.model.get_gradients()
        rate = sklearn_sgd.rate(estimator, self.model.batch)
        self.model.apply_updates({name: -rate * gradient for name, gradient in gradients.items()})
        l1, _ = sklearn_sgd.penalties(estimator)
        if l1:  # It stops at zero, so it is no part of the gradient.
            self._account = self._account or Account.new(estimator.coef_)
            self.model.set_weights({"coef_": self._account.charged(estimator.coef_, rate * l1)})
        estimator.t_ += self.model.batch.rows

    def save_state(self) -> dict[str, Any]:
        return {"samples": getattr(self.model.model, "t_", 1.0)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        _require(isinstance(state, Mapping) and "samples" in state, self, "the result of its own save_state", state)
        self.model.model.t_ = state["samples"]


def build_optimizer(model: Model, optimizer: Any = None) -> BaseOptimizer:
    """Wrap a model and an optimizer in the class that suits them.

    - A `fedmq.optim.Optimizer`, or declearn's own, gives a `DeclearnOptimizer`.
    - A torch optimizer, or a pair of one and its scheduler, gives a `NativeTorchOptimizer`.
    - None, with a `SklearnModel`, gives a `NativeSklearnOptimizer`.

    Example:
        model = TorchModel(torch.nn.Linear(3, 1))
        optimizer = build_optimizer(model, torch.optim.SGD(model.model.parameters(), lr=0.1))
    """
    if not isinstance(model, Model):
        raise OptimizerError(f"A TorchModel or a SklearnModel is needed, not {type(model).__name__}.")
    if is_pipeline(optimizer):
        return DeclearnOptimizer(model, optimizer)
    if _is_sklearn(model):
        return NativeSklearnOptimizer(model, optimizer)
    scheduler = None
    if isinstance(optimizer, tuple | list) and len(optimizer) == 2:
        optimizer, scheduler = optimizer
    return NativeTorchOptimizer(model, optimizer, scheduler)
