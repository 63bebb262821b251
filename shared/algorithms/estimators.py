"""scikit-learn's estimators, fitted as on the pooled rows.

Least squares and PCA depend on the rows only through their means and covariance. So scikit-learn itself fits them, on
a few made-up rows that have the same ones, and thereby honours its own parameters. Logistic regression is minimised by
Newton's method, with a proximal step for an L1 penalty (Lee et al. 2014), and k-means by Lloyd's (1982) algorithm.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, clone
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import ElasticNet, Lasso, LinearRegression, LogisticRegression, Ridge, lasso_path
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from fedmq.shared import checks
from fedmq.shared.algorithms import newton
from fedmq.shared.algorithms.affine import CLUSTERS_NEED_A_STUDY
from fedmq.shared.algorithms.categories import few_labels
from fedmq.shared.algorithms.design import DesignMoments, Model, Regression, Sample
from fedmq.shared.algorithms.factors import Design, Factor, plain
from fedmq.shared.algorithms.glm import GlmStep, gram
from fedmq.shared.algorithms.newton import Derivatives
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, Vector
from fedmq.shared.data.spelling import Label, Places
from fedmq.shared.errors import ConfigError, ConvergenceError, DataError, ExtremeWeightsError, PolicyError, require
from fedmq.shared.privacy.gate import Gate, weight_classes
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

MAX_COEFFICIENTS = 1_000  # of a logistic regression, over all of its classes
MAX_CLASSES, MAX_CLUSTERS = 30, 200
_QUANTILES = "cohort.quantiles(features, [0.2, 0.5, 0.8]).to_numpy()"
_ITERATIVE = ("sag", "saga", "lsqr", "sparse_cg")  # Ridge's solvers that only approach the one answer

# The nodes' half.


@dataclass(frozen=True)
class SoftmaxStep(Regression):
    """The log-likelihood and score of a multinomial model, and its information in a part for each pair of classes.

    If a few patients have all of a pair's weight, its border is sharp and could be moved past one of them. A study
    allows that among several classes. That part is then left out, and is too small to be missed.
    """

    name = "softmax"
    beta: Vector
    class_weights: Vector

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        sample, classes = self.sample(rows, gate), len(self.model.outcome.levels or ())
        is_sound = 2 <= classes == len(self.class_weights) <= MAX_CLASSES and (self.class_weights > 0).all()
        require(is_sound and len(self.beta) <= 2 * MAX_COEFFICIENTS and not self.model.weights, "A step is malformed.")
        x, y = sample.x, sample.y.astype(np.int64)
        log_chances, weights = log_softmax(x @ self.beta.reshape(classes, -1).T, axis=1), self.class_weights[y]
        self._require_spread(sample, log_chances, gate)
        pairs, upper = list(itertools.combinations(range(classes), 2)), np.triu_indices(x.shape[1])
        information, is_strict = np.zeros((len(pairs), len(upper[0]))), classes == 2 or not rows.any_expression
        for at, (first, second) in enumerate(pairs):
            log_weights = log_chances[:, first] + log_chances[:, second] + np.log(weights)
            if is_strict:
                gate.require_spread(sample.heaviest(log_weights))
            if is_strict or gate.passes(weight_classes(sample.heaviest(log_weights)), gate.fit_for_weights):
                information[at] = gram(x, np.exp(log_weights))[upper]
        residuals = (y[:, None] == np.arange(classes)) - np.exp(log_chances)
        return {
            "likelihood": weights @ log_chances[np.arange(len(y)), y],
            "score": (residuals.T * weights) @ x,
            "information": information,
        }

    def _require_spread(self, sample: Sample, log_chances: Array, gate: Gate) -> None:
        """Other weights would tell the sums of the classes apart, so each class must then pass alone."""
        are_equal = len(set(self.class_weights.tolist())) == 1
        groups = [slice(None)] if are_equal else [sample.y == one for one in range(len(self.class_weights))]
        for group, own in itertools.product(groups, log_chances.T):
            gate.require_spread(sample.rows.patients[group].largest(own[group]))


@dataclass(frozen=True)
class ClassSizes(Regression):
    name = "class-sizes"

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        require(self.model.outcome.levels, "A step is malformed.")
        y = self.sample(rows, gate).y.astype(np.int64)
        return {"rows": np.bincount(y, minlength=len(self.model.outcome.levels or ()))}


@dataclass(frozen=True)
class LloydStep(Regression):
    """For each of the `means`: the rows that are nearest to it, and their sum. And all rows' squared distances."""

    name = "lloyd"
    means: Vector

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        if not rows.any_expression:
            raise PolicyError(CLUSTERS_NEED_A_STUDY)
        sample = self.sample(rows, gate)
        x, means = sample.x, self.means.reshape(-1, sample.x.shape[1])
        require(len(means) <= MAX_CLUSTERS, "A step has too many clusters.")
        nearest = ((means**2).sum(axis=1) - 2 * x @ means.T).argmin(axis=1)
        patients = sample.rows.patients.by_cell(nearest, len(means))
        gate.require_cells(patients, "A cluster", "Use fewer clusters, or an `init` in the midst of the patients")
        return {
            "rows": np.bincount(nearest, minlength=len(means)),
            "sums": np.column_stack([np.bincount(nearest, column, len(means)) for column in x.T]),
            "inertia": np.array(((x - means[nearest]) ** 2).sum()),
        }


# The researcher's half.


@dataclass(frozen=True)
class _Data:
    """The complete `rows`, with the `means` and `deviations` of the features, and then of an outcome that is a number.

    An estimator is given the features less their `offsets`, over their `divisors`.
    """

    nodes: Nodes
    features: Sequence[str]
    outcome: Factor | None
    rows: int
    dropped: int
    means: Array
    deviations: Array
    offsets: Array
    divisors: Array

    @classmethod
    def of(cls, nodes: Nodes, features: Sequence[str], outcome: Factor | None) -> Self:
        model = _model(features, outcome, intercept=False)
        means = np.zeros(len(model.design.columns))
        for _ in range(2):  # Around their means, large values lose no precision.
            sums = nodes.sum(DesignMoments(model, means, np.ones(len(means))))
            rows, dropped = sums["sizes"].tolist()
            if not rows:
                raise DataError("No row has a value in every column of the model.")
            means = means + (shift := sums["sum"] / rows)
        deviations = np.sqrt(np.maximum(sums["squares"] / rows - shift**2, 0))
        deviations[deviations <= 1e-14 * abs(means)] = 0
        unscaled = {"offsets": np.zeros(len(features)), "divisors": np.ones(len(features))}
        return cls(nodes, features, outcome, rows=rows, dropped=dropped, means=means, deviations=deviations, **unscaled)

    def model(self, intercept: bool = False) -> Model:
        return _model(self.features, self.outcome, intercept)

    def stand_ins(self, ddof: int = 0) -> tuple[pd.DataFrame, Array]:
        """Made-up features and outcomes, which have the means and the covariance of the real ones."""
        varies = self.deviations > 0
        scales = np.where(varies, self.deviations, 1)
        step = GlmStep(self.model(), self.means, scales, "gaussian", trials=None, beta=np.zeros(len(scales)))
        correlations = self.nodes.sum(step)["information"] * np.outer(varies, varies) / (self.rows - ddof)
        values, vectors = np.linalg.eigh(correlations)
        values[values < 1e-13 * values.max()] = 0
        half = (vectors * np.sqrt(values * (len(scales) - ddof / 2))).T * scales
        made = self.means + np.vstack([half, -half])
        features = (made[:, : len(self.features)] - self.offsets) / self.divisors
        return pd.DataFrame(features, columns=self.features), made[:, -1]


def _model(features: Sequence[str], outcome: Factor | None, intercept: bool) -> Model:
    """Its columns are the features, an outcome that is a number, and the intercept."""
    factors = [*plain(*features), *([outcome] if outcome and not outcome.levels else [])]
    columns = [*([(at, 0)] for at in range(len(factors))), *([[]] if intercept else [])]
    return Model(Design(factors, columns), outcome or factors[0])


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
        outcome = replace(outcome, levels=_classes(nodes, outcome.name, features))
    elif outcome:
        nodes.schema.require_numeric(outcome.name)
    data = _Data.of(nodes, features, outcome)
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


def _classes(nodes: Nodes, target: str, features: Sequence[str]) -> list[Label]:
    if not (found := few_labels(nodes, target, [target, *features], MAX_CLASSES)):
        raise DataError(f"{target!r} has more than {MAX_CLASSES} values, so it is no set of classes.")
    if found.keeping_back:
        raise PolicyError(f"A class of {target!r} has fewer patients than min_cell. Merge it with `derive`.")
    if len(classes := found.levels[target]) < 2:
        raise DataError(f"{target!r} has one value in all rows, so there is nothing to model.")
    return classes


def _scaled(scaler: Any, data: _Data) -> _Data:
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


def _least_squares(estimator: Any, data: _Data) -> None:
    x, y = data.stand_ins()
    if isinstance(estimator, ElasticNet):  # Its penalty is set against a mean over the rows, and not their sum.
        estimator.fit(x, y)
        return
    exact = {"solver": "svd"} if getattr(estimator, "solver", None) in _ITERATIVE else {}
    own = {name: getattr(estimator, name) for name in exact}
    estimator.set_params(**exact).fit(x, y, sample_weight=np.full(len(y), data.rows / len(y))).set_params(**own)


def _components(estimator: Any, data: _Data) -> None:
    if data.rows <= len(data.features):
        raise DataError(f"PCA needs more rows than features here, and there are {data.rows:,}.")
    solver = estimator.svd_solver  # The others only approach what this one gives.
    estimator.set_params(svd_solver="full").fit(data.stand_ins(ddof=1)[0])
    estimator.set_params(svd_solver=solver)
    estimator.n_samples_ = data.rows
    estimator.singular_values_ = np.sqrt(estimator.explained_variance_ * (data.rows - 1))


def _clusters(estimator: Any, data: _Data) -> None:
    middle = (data.means - data.offsets) / data.divisors
    means = np.array(estimator.init, np.float64) - middle
    tolerance = estimator.tol * np.mean((data.deviations / data.divisors) ** 2)

    def assigned(means: Array) -> Sums:
        return data.nodes.sum(LloydStep(data.model(), data.means, data.divisors, means.ravel()))

    sums, iterations = assigned(means), 0
    while iterations < estimator.max_iter:
        if not sums["rows"].all():
            raise DataError(
                "A cluster has no patients. Choose another `init`, in the midst of them, or fewer clusters."
            )
        before, means, iterations = means, sums["sums"] / sums["rows"][:, None], iterations + 1
        sums = assigned(means)
        if ((means - before) ** 2).sum() <= tolerance:
            break
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(means + middle)  # for the attributes that do not depend on the rows
    estimator.cluster_centers_ = means + middle
    estimator.inertia_, estimator.n_iter_ = float(sums["inertia"]), iterations
    del estimator.labels_  # They are the patients'.


class _Logistic:
    """Its coefficients are by output and standardised column, with the intercept last. Two classes have one output."""

    def __init__(self, estimator: Any, data: _Data) -> None:
        assert data.outcome and data.outcome.levels
        self._estimator, self._data, self._classes = estimator, data, data.outcome.levels
        self._outputs, size = 1 if len(self._classes) == 2 else len(self._classes), len(data.features)
        is_liblinear, has_intercept = estimator.solver == "liblinear", bool(estimator.fit_intercept)
        width = size + has_intercept
        if is_liblinear and self._outputs > 1:
            raise ConfigError("solver='liblinear' cannot be honoured for more than two classes. Use 'lbfgs' or 'saga'.")
        if self._outputs * width > MAX_COEFFICIENTS:
            raise DataError(f"A logistic regression has at most {MAX_COEFFICIENTS:,} coefficients, over all classes.")
        means, deviations = data.means, data.deviations
        # liblinear penalises its intercept, which therefore cannot take up the means.
        self._centres = means if has_intercept and not is_liblinear else data.offsets
        spreads = np.hypot(deviations, means - self._centres)
        self._scales = np.where(spreads > 1e-14 * abs(means), spreads, 1)
        of_intercept = 1 / _parameter(estimator, "intercept_scaling", 1.0) if is_liblinear else 0
        factors = np.tile(np.append(data.divisors / self._scales, of_intercept)[:width], self._outputs)
        strength, share = _penalty(estimator)
        self._l1, self._l2 = strength * share * factors, strength * (1 - share) * factors**2
        centres, scales = np.append(self._centres, 0)[:width], np.append(self._scales, 1)[:width]
        self._arguments = data.model(has_intercept), centres, scales
        self._weights, self._evaluations = self._class_weights(), 0
        # Adding one vector to every class changes no chance. Where no penalty settles it, the classes add up to zero.
        is_free = (self._l1 + self._l2 == 0)[:width] & (self._outputs > 1)
        self._curvature = np.diag(self._l2) + np.kron(np.ones((self._outputs, self._outputs)), np.diag(is_free))

    def fit(self) -> None:
        estimator, data = self._estimator, self._data
        labels = [*data.features, *(["Intercept"] if estimator.fit_intercept else [])] * self._outputs
        beta, _ = newton.maximised(
            self._penalised,
            np.zeros(len(labels)),
            labels,
            is_concave=not (self._l1 + self._l2).any(),
            is_logistic=not (self._l1 + self._l2).any(),
            uphill=self._proximal if self._l1.any() else newton.uphill,
            most_steps=estimator.max_iter,
        )
        beta = beta.reshape(self._outputs, -1)
        slopes = beta[:, : len(data.features)] / self._scales
        constants = beta[:, -1] if estimator.fit_intercept else 0
        estimator.coef_ = slopes * data.divisors
        estimator.intercept_ = constants + slopes @ (data.offsets - self._centres)
        estimator.classes_ = np.array(self._classes, object if isinstance(self._classes[0], str) else None)
        estimator.n_iter_ = np.array([self._evaluations - 1], np.int32)

    def _class_weights(self) -> Array:
        given: str | Mapping[Label, float] | None = self._estimator.class_weight
        weights, places = np.ones(len(self._classes)), Places(self._classes)
        if given == "balanced":
            return self._data.rows / (len(weights) * self._data.nodes.sum(ClassSizes(*self._arguments))["rows"])
        if not isinstance(given, Mapping | None) or not all(
            label in places and isinstance(weight, int | float | np.number) and 0 < weight < math.inf
            for label, weight in (given or {}).items()
        ):
            raise ConfigError(
                f"class_weight must be 'balanced', or map to weights above 0 from {listed(map(repr, self._classes))}."
            )
        for label, weight in (given or {}).items():
            weights[places[label]] = weight
        return weights

    def _penalised(self, beta: Array) -> Derivatives:
        classes, width = len(self._classes), len(beta) // self._outputs
        self._evaluations += 1
        every = np.append(np.zeros(classes * width - len(beta)), beta)
        sums = self._data.nodes.sum(SoftmaxStep(*self._arguments, every, self._weights))
        information, part = np.zeros((classes, width, classes, width)), np.zeros((width, width))
        for (first, second), upper in zip(itertools.combinations(range(classes), 2), sums["information"], strict=True):
            part[np.triu_indices(width)] = part.T[np.triu_indices(width)] = upper
            information[first, :, second] = information[second, :, first] = -part
            information[first, :, first] += part
            information[second, :, second] += part
        own = slice(-len(beta), None)
        return Derivatives(
            sums["likelihood"] - beta @ self._curvature @ beta / 2 - self._l1 @ abs(beta),
            sums["score"].ravel()[own] - self._curvature @ beta,
            information.reshape(classes * width, -1)[own, own] + self._curvature,
        )

    def _proximal(self, beta: Array, current: Derivatives) -> tuple[Array, float]:
        """The step to the best point of the quadratic model with the L1 penalty, which is a lasso, and its gain."""
        order, free = np.argsort(self._l1 > 0, kind="stable"), int((self._l1 == 0).sum())
        information = current.information[np.ix_(order, order)]
        root = np.linalg.cholesky(information + 1e-10 * information.diagonal().max() * np.eye(len(beta))).T
        aim, l1 = root @ beta[order] + solve_triangular(root, current.score[order], trans="T"), self._l1[order[free:]]
        with warnings.catch_warnings(action="ignore"):  # A later step goes on where this one stops.
            path = lasso_path(
                root[free:, free:] / l1,
                aim[free:],
                alphas=[1 / len(l1)],
                coef_init=beta[order[free:]] * l1,
                tol=1e-15,
                max_iter=int(min(1e5, 1e9 / len(l1) ** 2)),
            )
        best = np.empty(len(beta))
        best[order[free:]] = penalised = path[1][:, 0] / l1
        best[order[:free]] = np.linalg.solve(root[:free, :free], aim[:free] - root[:free, free:] @ penalised)
        return best - beta, float(current.score @ (best - beta) - self._l1 @ (abs(best) - abs(beta)))


def _penalty(estimator: Any) -> tuple[float, float]:
    """Its strength, and its share of L1. Newer versions of scikit-learn say them by `alpha` and `l1_ratio`."""
    penalty = _parameter(estimator, "penalty", "elasticnet")
    share = {"l1": 1.0, "l2": 0.0}.get(penalty, estimator.l1_ratio or 0.0)
    inverse = _parameter(estimator, "C", None)
    strength = estimator.alpha if inverse is None else 1 / inverse
    return 0.0 if penalty is None else strength, share


def _parameter(estimator: Any, name: str, otherwise: object) -> Any:
    """A parameter that is on its way out has the default "deprecated", and is later gone."""
    value = getattr(estimator, name, "deprecated")
    return otherwise if value == "deprecated" else value


_FITTERS: Mapping[type, Callable[[Any, _Data], None]] = {
    LogisticRegression: lambda estimator, data: _Logistic(estimator, data).fit(),
    **dict.fromkeys((LinearRegression, Ridge, Lasso, ElasticNet), _least_squares),
    PCA: _components,
    KMeans: _clusters,
}
