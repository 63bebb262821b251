"""Between a scikit-learn estimator and named arrays. The counterpart of `torch_weights`."""

from collections.abc import Mapping
from pathlib import Path

import joblib
import numpy as np
from sklearn.pipeline import Pipeline

from fedmq.shared import weights
from fedmq.shared.errors import ConfigError, DataError, OptimizerError, PlanError
from fedmq.shared.optim import sklearn_sgd
from fedmq.shared.optim.sklearn_l1 import DUE, Account
from fedmq.shared.optim.sklearn_model import SklearnModel
from fedmq.shared.optim.sklearn_sgd import Estimator
from fedmq.shared.plans.sklearn_plan import SklearnPlan
from fedmq.shared.serde.messages import Labels
from fedmq.shared.weights import Parts, Weights


def wrap(plan: SklearnPlan) -> SklearnModel:
    estimator = plan.model()
    try:
        return SklearnModel(estimator)
    except OptimizerError as error:
        raise PlanError(f"The plan's model cannot be trained. {error}") from None


def build(plan: SklearnPlan, seed: int) -> Estimator:
    return wrap(plan).model


def sized(plan: SklearnPlan, labels: Labels) -> SklearnModel:
    """The plan's model with zero weights, for the cohort's features and classes."""
    model = wrap(plan)
    if model.is_classifier and len(labels.classes) < 2:
        raise DataError("A classifier needs two classes or more, each with as many patients as min_cell. Add nodes.")
    model.set_init_params({"n_features": labels.features, "classes": labels.classes})
    return model


def starting_weights(start: object) -> Weights:
    """The arrays in an experiment's `weights` argument: a fitted estimator, its joblib file, or a dict."""
    if isinstance(start, str | Path):
        try:
            start = joblib.load(Path(start).expanduser())
        except Exception as error:
            raise ConfigError(f"Cannot read an estimator from {start}: {error!r}") from error
    if isinstance(start, Pipeline):
        raise ConfigError(
            "`weights` is a Pipeline, whose estimator fits only its own preprocessing. To go on from a run, use "
            "`experiment.fork`."
        )
    given = start if isinstance(start, Mapping) else getattr(start, "__dict__", {})
    if not {"coef_", "intercept_"} <= given.keys():
        raise ConfigError(
            "`weights` must be a fitted estimator, its joblib file, or a dict of its coef_ and intercept_."
        )
    return {name: np.array(given[name], np.float64, ndmin=1) for name in ("coef_", "intercept_")}


def initial(plan: SklearnPlan, seed: int, labels: Labels, start: Weights | None) -> Parts:
    """The weights that a run begins with: `start`, or zeros."""
    model = sized(plan, labels)
    if start is not None:
        if problem := weights.mismatch(start, model.get_weights()):
            raise ConfigError(f"`weights` do not fit the cohort's features and classes: {problem}.")
        model.set_weights(start)
    l1, _ = sklearn_sgd.penalties(model.model)
    account = Account.new(model.model.coef_).arrays() if l1 else {}
    return Parts(model.get_weights() | account, {}, tuple(model.get_weights(trainable=True)))


def assign(model: SklearnModel, arrays: Weights) -> Account:
    """Give the model a run's shared weights. Returns the account of its L1 penalty."""
    own = model.get_weights()
    if problem := weights.mismatch(arrays, own | (Account.among(own).arrays() if DUE in arrays else {})):
        raise PlanError(f"The run's weights do not fit the model that the plan builds here: {problem}.")
    account = Account.among(arrays)
    coef = account.settled(arrays["coef_"]) if account.due else arrays["coef_"]
    model.set_weights({"coef_": coef, "intercept_": arrays["intercept_"]})
    return account


def assemble(plan: SklearnPlan, seed: int, labels: Labels, arrays: Weights) -> Estimator:
    """A fitted estimator with these weights."""
    model = sized(plan, labels)
    assign(model, arrays)
    return model.model


def final(plan: SklearnPlan, labels: Labels, arrays: Weights) -> Weights:
    """A run's arrays as the model holds them, with what an L1 penalty still had to take."""
    return starting_weights(assemble(plan, 0, labels, arrays))


def local_names(plan: SklearnPlan, seed: int) -> list[str]:
    return []


def shared_state(plan: SklearnPlan, model: Estimator) -> Weights:
    return starting_weights(model)


def export(model: Estimator, path: Path) -> None:
    joblib.dump(model, path)
