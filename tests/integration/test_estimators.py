"""scikit-learn plans against scikit-learn's own `fit`."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import SGDClassifier, SGDRegressor

import fedmq
from fedmq import Experiment, PlanError
from fedmq.optim import NativeSklearnOptimizer, SklearnModel
from fedmq.shared.optim import sklearn_losses, sklearn_sgd

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2000, 50))
SIGNAL = X[:, :3] @ [2, -2, 1]
LABELS, VALUES = (SIGNAL + RNG.logistic(size=2000) > 0).astype(int), SIGNAL + RNG.normal(size=2000)
KINDS = [
    *((SGDClassifier, loss) for loss in sklearn_losses.ALL),
    *((SGDRegressor, loss) for loss in sklearn_losses.REGRESSION),
]
PENALTIES = (None, "l2", "l1", "elasticnet")


def stepped(estimator, x, y, batches):
    model = SklearnModel(estimator)
    model.set_init_params({"n_features": x.shape[1], "n_classes": 2})
    optimizer = NativeSklearnOptimizer(model)
    for rows in batches:
        model.train(x[rows], y[rows])
        optimizer.step()
    return estimator


def objective(estimator, x, y):
    l1, l2 = sklearn_sgd.penalties(estimator)
    penalty = l1 * abs(estimator.coef_).sum() + l2 / 2 * (estimator.coef_**2).sum()
    return sklearn_sgd.losses_and_slopes(estimator, x, y)[0].mean() + penalty


@pytest.mark.parametrize(("kind", "loss"), KINDS)
def test_row_by_row_every_loss_penalty_and_rate_equals_fit(kind, loss):
    x, y = X[:40, :5] / 2, (LABELS if kind is SGDClassifier else VALUES)[:40]
    for penalty, rate in itertools.product(PENALTIES, ("constant", "invscaling", "optimal")):
        options = {"loss": loss, "penalty": penalty, "learning_rate": rate, "alpha": 0.2, "eta0": 0.05}
        theirs = kind(**options, shuffle=False, max_iter=3, tol=None).fit(x, y)
        ours = stepped(kind(**options), x, y, np.tile(np.arange(40), 3)[:, None])
        np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-8, err_msg=str(options))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "loss"), KINDS)
def test_in_batches_a_decaying_rate_comes_as_near_the_optimum_as_fit(kind, loss):
    x, y, rng = X[:640, :10], (LABELS if kind is SGDClassifier else VALUES)[:640], np.random.default_rng(1)
    batches = np.concatenate([rng.permutation(640) for _ in range(20)]).reshape(-1, 32)
    for penalty, (rate, alpha) in itertools.product(
        PENALTIES, [("optimal", 1e-4), ("optimal", 0.1), ("invscaling", 1e-4)]
    ):
        options = {"loss": loss, "penalty": penalty, "learning_rate": rate, "alpha": alpha, "eta0": 0.01}
        with warnings.catch_warnings(action="ignore"):
            theirs = objective(kind(**options, max_iter=20, tol=None, random_state=0).fit(x, y), x, y)
        assert objective(stepped(kind(**options), x, y, batches), x, y) < 1.1 * min(theirs, 3) + 0.03, options


class Lasso(fedmq.SklearnPlan):
    def model(self):
        return SGDClassifier("log_loss", penalty="l1", alpha=0.03, learning_rate="constant", eta0=0.1)

    def data(self, source):
        return source.arrays("y")


def sites(count):
    frame = pd.DataFrame(X).add_prefix("x").assign(y=LABELS)
    return {f"site{number}": frame[number::count] for number in range(count)}


@pytest.mark.parametrize(("count", "options"), [(1, {}), (5, {}), (5, {"secure": True}), (5, {"scaffold": True})])
def test_an_l1_penalty_keeps_the_features_that_fit_keeps(simulate, count, options):
    theirs = Lasso().model().set_params(eta0=0.003, max_iter=50, tol=None, random_state=0).fit(X, LABELS)
    experiment = Experiment(Lasso(), simulate(sites(count)).search(), epochs=count, **options)
    experiment.run(15)
    assert np.flatnonzero(experiment.model().coef_).tolist() == np.flatnonzero(theirs.coef_).tolist() == [0, 1, 2]
    np.testing.assert_allclose(experiment.model().coef_, theirs.coef_, atol=0.12)


class WithOptions(Lasso):
    options: dict = None

    def model(self):
        return super().model().set_params(**self.options)


def test_an_option_is_honoured_or_refused_by_name(simulate):
    cohort = simulate(sites(1)).search()
    refused = {"early_stopping": True, "learning_rate": "adaptive", "max_iter": 5, "tol": 0.1, "n_iter_no_change": 2}
    for name, value in (refused | {"validation_fraction": 0.3, "average": True, "class_weight": "balanced"}).items():
        with pytest.raises(PlanError, match=name):
            Experiment(WithOptions(options={name: value}), cohort)

    def fitted(batch_size, **options):
        experiment = Experiment(WithOptions(options=options), cohort, epochs=2, batch_size=batch_size)
        experiment.run(1)
        return experiment.model().coef_

    in_order = {"shuffle": False, "max_iter": 2, "tol": None}
    np.testing.assert_allclose(
        fitted(1, **in_order), WithOptions(options=in_order).model().fit(X, LABELS).coef_, atol=1e-9
    )
    assert (fitted(32, random_state=1) != fitted(32, random_state=2)).any()
