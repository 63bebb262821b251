"""`cohort.fit`, against scikit-learn on the pooled rows."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import ElasticNet, Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from support.clinics import COMPLETE, POOLED

pytestmark = pytest.mark.filterwarnings("ignore")
FEATURES = ["age", "w", "visits", "frail", "months"]
TIGHT = {"tol": 1e-12, "max_iter": 100_000}
EXACT = {"solver": "newton-cg", **TIGHT}


def scaled(estimator, **options):
    return make_pipeline(StandardScaler(**options), estimator)


def same(found, expected, tolerance):
    """In every fitted attribute that is no patient's, and that does not count iterations."""
    for own, oracle in zip(*(one if hasattr(one, "steps") else [one] for one in (found, expected)), strict=True):
        assert repr(own) == repr(oracle)
        for name in vars(oracle).keys() - {"labels_", "n_iter_", "dual_gap_", "solver_"}:
            if name.endswith("_") and not name.startswith("_"):
                value = getattr(oracle, name)
                if np.asarray(value).dtype.kind == "f":
                    assert_allclose(getattr(own, name), value, rtol=tolerance, atol=tolerance, err_msg=name)
                else:
                    assert np.array_equal(getattr(own, name), value), name


@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (LogisticRegression(C=0.01, **EXACT), "died"),
        (LogisticRegression(C=np.inf, fit_intercept=False, **EXACT), "arm"),
        (LogisticRegression(class_weight="balanced", **EXACT), "cause"),
        (LogisticRegression(C=np.inf, class_weight={"I": 3, "III": 0.5}, **EXACT), "stage"),
        (LogisticRegression(C=0.05, solver="liblinear", intercept_scaling=3, **TIGHT), "died"),
        (LogisticRegression(solver="liblinear", **TIGHT), "died"),
        (scaled(LogisticRegression(C=0.01, l1_ratio=1, solver="saga", **TIGHT)), "died"),
        (scaled(LogisticRegression(C=0.02, l1_ratio=0.6, solver="saga", **TIGHT)), "cause"),
        (scaled(LogisticRegression(C=0.02, l1_ratio=1, solver="saga", fit_intercept=False, **TIGHT)), "cause"),
    ],
    ids=lambda value: "".join(repr(value).split())[:70],
)
def test_logistic_regression(cohort, secure, estimator, target):
    found = cohort.fit(estimator, target, FEATURES, secure=secure)
    expected = clone(estimator).fit(POOLED[FEATURES], POOLED[target])
    same(found, expected, 1e-5)
    final, oracle = (one[-1] if hasattr(one, "steps") else one for one in (found, expected))
    assert ((final.coef_ == 0) == (oracle.coef_ == 0)).all()
    assert_allclose(found.predict_proba(POOLED[FEATURES]), expected.predict_proba(POOLED[FEATURES]), atol=1e-5)


@pytest.mark.parametrize(
    "estimator",
    [
        LinearRegression(),
        LinearRegression(fit_intercept=False, positive=True),
        Ridge(alpha=500),
        Ridge(alpha=50, fit_intercept=False, solver="sparse_cg", tol=1e-14),
        Lasso(alpha=0.1),
        scaled(ElasticNet(alpha=0.05, l1_ratio=0.3), with_mean=False),
    ],
    ids=repr,
)
def test_least_squares(cohort, secure, estimator):
    found = cohort.fit(estimator, "change", FEATURES, secure=secure)
    same(found, clone(estimator).fit(POOLED[FEATURES], POOLED.change), 1e-8)
    assert not hasattr(estimator, "n_features_in_")


@pytest.mark.parametrize("estimator", [PCA(), PCA(2, whiten=True), scaled(PCA(0.7))], ids=repr)
def test_principal_components(cohort, secure, estimator):
    found, expected = cohort.fit(estimator, features=FEATURES, secure=secure), clone(estimator).fit(POOLED[FEATURES])
    same(found, expected, 1e-8)
    assert_allclose(found.transform(POOLED[FEATURES]), expected.transform(POOLED[FEATURES]), atol=1e-8)


@pytest.mark.parametrize("options", [{}, {"tol": 0}, {"max_iter": 2}])
def test_k_means(cohort, secure, options):
    features = ["age", "months", "change"]
    estimator = KMeans(3, init=cohort.quantiles(features, [0.2, 0.5, 0.8]).to_numpy() + 0.01, **options)
    found, expected = cohort.fit(estimator, features=features, secure=secure), clone(estimator).fit(POOLED[features])
    same(found, expected, 1e-9)
    assert found.n_iter_ == expected.n_iter_ and not hasattr(found, "labels_")
    assert (found.predict(POOLED[features]) == expected.labels_).all()


def test_collinear_and_constant_features_and_gaps(cohort, secure):
    features = ["age", "dose", "twice", "seven"]
    derived, pooled = cohort.derive(twice="2 * age", seven="7"), COMPLETE.assign(twice=2 * COMPLETE.age, seven=7)
    for estimator, target in [(LinearRegression(), "change"), (scaled(LogisticRegression(**EXACT)), "died")]:
        found = derived.fit(estimator, target, features, dropna=True, secure=secure)
        same(found, clone(estimator).fit(pooled[features], pooled[target]), 1e-6)
        assert b"fedmq." not in pickle.dumps(found)
