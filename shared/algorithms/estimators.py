"""scikit-learn's estimators, fitted as on the pooled rows.

Least squares and PCA depend on the rows only through their means and covariance. So scikit-learn itself fits them, on
a few made-up rows that have the same ones, and thereby honours its own parameters. Logistic regression and k-means
need steps of their own, and each has its file.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import ElasticNet, Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from fedmq.shared import checks
from fedmq.shared.algorithms import kmeans, logistic
from fedmq.shared.algorithms.estimator_data import Data
from fedmq.shared.algorithms.factors import Factor
from fedmq.shared.algorithms.kmeans import MAX_CLUSTERS
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.errors import ConfigError, ConvergenceError, DataError, ExtremeWeightsError
from fedmq.shared.text import listed

_QUANTILES = "cohort.quantiles(features, [0.2, 0.5, 0.8]).to_numpy()"
_ITERATIVE = ("sag", "saga", "lsqr", "sparse_cg")  # Ridge's solvers that only approach the one answer


@dataclass(frozen=True)
class Fitted:
    estimator: Any
    rows: int
    dropped: int


def fit(nodes: Nodes, given: Any, target: str | None, features: Sequence[str], dropna: bool) -> Fitted:
    scaler, estimator = parts_of(whole := clone(given) if isinstance(given, BaseEstimator) else given)
    fitter, is_supervised = _FITTERS[type(estimator)], type(estimator) not in (PCA, KMeans)
    if is_supervised == (target is None):
        advice = "needs a `target`" if is_supervised else "takes no `target`. Name its columns with `features=`"
        raise ConfigError(f"{type(estimator).__name__} {advice}.")
    _require_honoured(estimator, len(features), is_scaled=bool(scaler))
    outcome = None if target is None else Factor(target, target)
    if outcome and type(estimator) is LogisticRegression:
        outcome = replace(outcome, levels=logistic.classes_of(nodes, outcome.name, features))
    elif outcome:
        nodes.schema.require_numeric(outcome.name)
    data = Data.of(nodes, features, outcome)
    if data.dropped and not dropna:
        raise DataError(
            f"{data.dropped:,} rows lack a value in the target or a feature, which scikit-learn does not take. To fit "
            f"on the other {data.rows:,}, pass dropna=True."
        )
    data = _scaled(scaler, data) if scaler else data
    try:
        fitter(estimator, data)
    except ConvergenceError as error:
        error.advise(f"Or raise max_iter, which is {estimator.max_iter}.")
        raise
    except ExtremeWeightsError as error:
        error.advise("A smaller C also helps. More than two classes that lie far apart need a study.")
        raise
    estimator.n_features_in_, estimator.feature_names_in_ = len(features), np.array(features, object)
    if scaler and not _gives_frames(scaler, features):
        del estimator.feature_names_in_
    return Fitted(whole, data.rows, data.dropped)


def parts_of(estimator: Any) -> tuple[Any, Any]:
    """Its scaler if it has one, and the estimator proper."""
    *before, last = [step for _, step in estimator.steps] if type(estimator) is Pipeline else [estimator]
    if type(last) not in _FITTERS or list(map(type, before)) not in ([], [StandardScaler]):
        raise ConfigError(
            f"`fit` takes {listed(kind.__name__ for kind in _FITTERS)}, alone or in a Pipeline after a StandardScaler, "
            f"and not {estimator!r:.200}. For trees use `cohort.boost`, and for another algorithm a fedmq.Analysis."
        )
    return before[0] if before else None, last


def _require_honoured(estimator: Any, features: int, is_scaled: bool) -> None:
    def refuse(name: str, reason: str) -> NoReturn:
        raise ConfigError(f"{type(estimator).__name__}'s {name}={parameters[name]!r:.60} cannot be honoured: {reason}.")

    parameters = estimator.get_params()
    if parameters.get("warm_start"):
        refuse("warm_start", "each fit begins anew. Leave it out")
    if not isinstance(parameters.get("precompute", False), bool):
        refuse("precompute", "the products come from the nodes. Leave it out")
    if parameters.get("multi_class") == "ovr":
        refuse("multi_class", "the model is multinomial. Derive a column for each class, and fit those")
    if parameters.get("n_components") == "mle":
        refuse("n_components", "give their number, or a share of the variance")
    if type(estimator) is KMeans and (isinstance(estimator.init, str) or callable(estimator.init)):
        refuse(
            "init",
            "it would make single patients the first centres. Give your own, with a row for each cluster, such as init="
            + ("np.outer([-1, 0, 1], np.ones(len(features))), in standard deviations" if is_scaled else _QUANTILES),
        )
    # scikit-learn checks the other parameters, on rows that are made up.
    trial = clone(estimator).set_params(**({"class_weight": None} if "class_weight" in parameters else {}))
    checks.number("n_clusters", parameters.get("n_clusters", 1), lambda k: k <= MAX_CLUSTERS, f"at most {MAX_CLUSTERS}")
    size = 2 * features + MAX_CLUSTERS
    try:
        with warnings.catch_warnings(action="ignore"):
            trial.fit(np.random.default_rng(0).normal(size=(size, features)), np.arange(size) % 2)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"scikit-learn refuses this {type(estimator).__name__}: {error}") from None


def _scaled(scaler: Any, data: Data) -> Data:
    """Fit the scaler, and return the data as it passes them on."""
    means, deviations = data.means[: len(data.features)], data.deviations[: len(data.features)]
    scaler.fit(pd.DataFrame([means, means], columns=data.features))
    scaler.n_samples_seen_ = data.rows
    if scaler.with_std:
        scaler.var_, scaler.scale_ = deviations**2, np.where(deviations > 0, deviations, 1)
        data = replace(data, divisors=scaler.scale_)
    return replace(data, offsets=means) if scaler.with_mean else data


def _gives_frames(scaler: Any, features: Sequence[str]) -> bool:
    return hasattr(scaler.transform(pd.DataFrame(np.zeros((1, len(features))), columns=features)), "columns")


def _least_squares(estimator: Any, data: Data) -> None:
    x, y = data.stand_ins()
    if isinstance(estimator, ElasticNet):  # Its penalty is set against a mean over the rows, and not their sum.
        estimator.fit(x, y)
        return
    exact = {"solver": "svd"} if getattr(estimator, "solver", None) in _ITERATIVE else {}
    own = {name: getattr(estimator, name) for name in exact}
    estimator.set_params(**exact).fit(x, y, sample_weight=np.full(len(y), data.rows / len(y))).set_params(**own)


def _components(estimator: Any, data: Data) -> None:
    if data.rows <= len(data.features):
        raise DataError(f"PCA needs more rows than features here, and there are {data.rows:,}.")
    solver = estimator.svd_solver  # The others only approach what this one gives.
    estimator.set_params(svd_solver="full").fit(data.stand_ins(ddof=1)[0])
    estimator.set_params(svd_solver=solver)
    estimator.n_samples_ = data.rows
    estimator.singular_values_ = np.sqrt(estimator.explained_variance_ * (data.rows - 1))


_FITTERS: Mapping[type, Callable[[Any, Data], None]] = {
    LogisticRegression: logistic.fit,
    **dict.fromkeys((LinearRegression, Ridge, Lasso, ElasticNet), _least_squares),
    PCA: _components,
    KMeans: kmeans.fit,
}
