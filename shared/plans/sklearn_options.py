"""The options of scikit-learn's SGD that a federated run cannot honour. Each is refused by its name."""

import copy

import numpy as np

from fedmq.shared.errors import PlanError
from fedmq.shared.plans import sklearn_weights
from fedmq.shared.plans.plan import set_context
from fedmq.shared.plans.sklearn_plan import SklearnPlan

_TO_STOP = 'To stop early, give the Experiment a `holdout` and keep_best="loss", or break out of `rounds`.'


def require_honoured(plan: SklearnPlan, epochs: int | None) -> None:
    set_context(plan := copy.copy(plan), round=1)
    estimator = sklearn_weights.wrap(plan).model
    given, default = estimator.get_params(), type(estimator)().get_params()
    changed = {name for name in given if given[name] != default[name]}
    remedies = {
        "early_stopping": _TO_STOP,
        "validation_fraction": _TO_STOP,
        "n_iter_no_change": _TO_STOP,
        "tol": estimator.tol is not None and _TO_STOP,
        "max_iter": estimator.max_iter != epochs and "The Experiment's `epochs` are the passes in each round.",
        "learning_rate": estimator.learning_rate == "adaptive" and 'Use "invscaling", or set eta0 from `self.round`.',
        "random_state": isinstance(estimator.random_state, np.random.RandomState) and "Give it as a number.",
    }
    for name, remedy in remedies.items():
        if remedy and name in changed:
            raise PlanError(f"The estimator's {name}={given[name]!r} would have no effect. Leave it out. {remedy}")
