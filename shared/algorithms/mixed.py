"""Models with a random intercept, for the node or for groups that lie within nodes.

The likelihood is a sum over groups. A Gaussian model is fitted by REML, from each group's sums (Bates and others 2015).
A binomial one integrates each group's intercept out, by adaptive Gauss-Hermite quadrature (Pinheiro and Bates 1995).

The sums at a few variances would tell groups of different sizes apart, and so show a small site's own. So where counts
are pooled, the nodes run the whole search among themselves, and release only its result. Only in the clear does the
researcher run it, with the same code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logsumexp, softmax

from fedmq.shared.algorithms import glm, newton, sandwich
from fedmq.shared.algorithms.design import Regression, Sample
from fedmq.shared.algorithms.fit import Fit, Origin
from fedmq.shared.algorithms.formula import Formula
from fedmq.shared.algorithms.newton import Derivatives
from fedmq.shared.algorithms.regression import are_estimated
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.sandwich import totals_by
from fedmq.shared.algorithms.step import Nodes, Sums, Vector, key_of
from fedmq.shared.errors import ConfigError, ConvergenceError, DataError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

MAX_PARAMETERS = 100
_RATIOS = np.array([0, *np.logspace(-6, 8, 15)])  # of the groups' variance to the rows', where the search begins
_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(31)
_MOST_DEVIATION = 10  # of a logistic model's intercepts. Beyond it, the quadrature is not to be trusted.
_NO_VARIANCE = "The groups' variance does not converge: the outcome hardly varies within a group."
_Total = Callable[[Array], Array]  # from a point of the search, to the sums there


@dataclass(frozen=True)
class _Mixed(Regression):
    """`start` has the coefficients of the model without groups."""

    family: Literal["gaussian", "binomial"]
    group: str | None
    trials: str | None
    start: Vector

    def groups(self, rows: Rows, gate: Gate) -> "_Groups":
        require(len(self.start) <= MAX_PARAMETERS, "A mixed model has too many parameters.")
        sample = self.sample(rows, gate)
        codes = sample.rows.clusters(self.group) if self.group else np.zeros(len(sample.rows), np.int64)
        if self.family == "gaussian":
            return _GaussianGroups(sample, codes, self.start)
        return _BinomialGroups(sample, codes, glm.trials_of(sample, self.model.outcome.name, self.trials, gate))


@dataclass(frozen=True)
class MixedSums(_Mixed):
    """The sums at one point of a search that the researcher runs."""

    name = "mixed-sums"
    point: Vector

    @property
    def by_site(self) -> bool:
        return True

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        groups = self.groups(rows, gate)
        groups.require_spread(self.point, gate)
        if not rows.any_expression:
            sizes = np.unique(groups.by_group(groups.sample.weights), return_inverse=True)[1]
            by_size = groups.sample.rows.patients.by_cell(sizes[groups.codes], sizes.max(initial=-1) + 1)
            gate.require_cells(
                by_size, "The set of groups of one size", "Use a secure sum of three nodes, or begin a study"
            )
        return {"sums": groups.at(self.point)}


@dataclass(frozen=True)
class MixedEstimates(_Mixed):
    """The result of a search that the nodes run. `labels` are for its errors."""

    name = "mixed"
    labels: Sequence[str]

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        gate.require_pooling("mixed model", "Pass secure=False")
        groups = self.groups(rows, gate)
        key = repr((self.model, self.family, self.group, self.trials, key_of(self.centres, self.scales, self.start)))
        known: dict[bytes, Array] = rows.remembered("mixed", key, dict)  # The step starts over after each trip.

        def total(point: Array) -> Array:
            if point.tobytes() not in known:
                known[point.tobytes()] = groups.at(point)
            return gate.pool_floats(known[point.tobytes()])

        found, point = _searched(total, self.family, self.start, self.labels)
        groups.require_spread(point, gate)
        return {name: gate.once(value) for name, value in found.items()}


class _Groups:
    def __init__(self, sample: Sample, codes: Array) -> None:
        self.sample, self.codes, self.count = sample, codes, int(codes.max(initial=-1)) + 1

    def at(self, point: Array) -> Array:
        raise NotImplementedError

    def require_spread(self, point: Array, gate: Gate) -> None:
        """A Gaussian model weighs the rows alike, wherever the search is."""

    def by_group(self, values: Array) -> Array:
        return totals_by(self.codes, values, self.count)


class _GaussianGroups(_Groups):
    def __init__(self, sample: Sample, codes: Array, start: Array) -> None:
        super().__init__(sample, codes)
        self._start = start

    def at(self, point: Array) -> Array:
        """For each ratio of the variances: Z'V⁻¹Z and log|V|, and their slopes. Z has the design and the residuals."""
        require(len(point) <= len(_RATIOS) and (point >= 0).all(), "A mixed model's variances are malformed.")
        sample, weights = self.sample, self.sample.weights
        z = np.column_stack([sample.x, sample.y - sample.offset - sample.x @ self._start])
        sizes = self.by_group(weights)
        means = self.by_group(z * weights[:, None]) / sizes[:, None]
        within, sums = glm.gram(z - means[self.codes], weights), list[Any]()
        for ratio in point:
            shrunk = sizes / (1 + sizes * ratio)
            scalars = [np.log1p(sizes * ratio).sum() - np.log(weights).sum(), shrunk.sum(), len(z), self.count]
            sums += [(within + glm.gram(means, shrunk)).ravel(), -glm.gram(means, shrunk**2).ravel(), scalars]
        return np.concatenate(sums)


class _BinomialGroups(_Groups):
    """A point has the coefficients and then σ. A group's intercept is σ times a standard normal u."""

    def __init__(self, sample: Sample, codes: Array, trials: Array) -> None:
        super().__init__(sample, codes)
        self._events, self._trials = sample.weights * sample.y, sample.weights * trials
        self._constant = sample.weights @ glm.log_choices(trials, sample.y)

    def require_spread(self, point: Array, gate: Gate) -> None:
        eta = self.sample.x @ point[:-1] + self.sample.offset
        eta = eta + point[-1] * self._modes(eta, point[-1])[0][self.codes]
        glm.log_chances(eta, self.sample, gate)

    def at(self, point: Array) -> Array:
        """The log-likelihood, the number of groups, the score, and the information by Louis's (1982) identity."""
        x, sigma = self.sample.x, point[-1]
        eta = x @ point[:-1] + self.sample.offset
        modes, widths = self._modes(eta, sigma)
        places = modes + widths * _POINTS[:, None]
        logs = np.array([self._log_density(eta, sigma, u) for u in places])
        logs += np.log(widths) + (np.log(_WEIGHTS / _WEIGHTS.sum()) + _POINTS**2 / 2)[:, None]
        means, second = np.zeros((self.count, len(point))), np.zeros((len(point), len(point)))
        variances = np.zeros((3, len(eta)))  # the rows', times 1, u and u²
        for u, chances in zip(places, softmax(logs, axis=0), strict=True):
            p = expit(eta + sigma * u[self.codes])
            residuals = self._events - self._trials * p
            scores = np.column_stack([self.by_group(x * residuals[:, None]), self.by_group(residuals) * u])
            means += chances[:, None] * scores
            second += glm.gram(scores, chances)
            variances += self._trials * p * (1 - p) * (chances * u ** np.arange(3)[:, None])[:, self.codes]
        crossed = variances[1] @ x
        expected = np.block([[glm.gram(x, variances[0]), crossed[:, None]], [crossed, variances[2].sum()]])
        scalars = [logsumexp(logs, axis=0).sum() + self._constant, self.count]
        return np.concatenate([scalars, means.sum(axis=0), (expected - second + means.T @ means).ravel()])

    def _log_density(self, eta: Array, sigma: float, u: Array) -> Array:
        eta = eta + sigma * u[self.codes]
        return self.by_group(self._events * eta - self._trials * np.logaddexp(0, eta)) - u**2 / 2

    def _modes(self, eta: Array, sigma: float) -> tuple[Array, Array]:
        """Each group's likeliest u, and the width of the peak there."""
        u = np.zeros(self.count)
        for _ in range(100):
            p = expit(eta + sigma * u[self.codes])
            curvature = 1 + sigma**2 * self.by_group(self._trials * p * (1 - p))
            step = (sigma * self.by_group(self._events - self._trials * p) - u) / curvature
            if abs(step).max(initial=0) < 1e-10:
                break
            u += step / np.maximum(1, abs(sigma * step))  # A longer step could swing from side to side.
        return u, curvature**-0.5


def _searched(total: _Total, family: str, start: Array, labels: Sequence[str]) -> tuple[dict[str, Array], Array]:
    """The estimates, and the point at which they were found."""
    return _by_reml(total, start) if family == "gaussian" else _by_quadrature(total, start, labels)


def _by_reml(total: _Total, start: Array) -> tuple[dict[str, Array], Array]:
    size = len(start)

    def profile(sums: Array) -> dict[str, Array]:
        (gram, slope), (log_det, log_det_slope, rows, groups) = sums[:-4].reshape(2, size + 1, size + 1), sums[-4:]
        _require_groups(groups, is_each_a_row=groups == rows)
        inverse = np.linalg.inv(gram[:-1, :-1])
        direction = np.append(-inverse @ gram[:-1, -1], 1)
        squares, freedom = direction @ gram @ direction, rows - size
        log_det += np.linalg.slogdet(gram[:-1, :-1])[1]
        return {
            "beta": start - direction[:-1],
            "covariance": inverse * squares / freedom,
            "residual": squares / freedom,
            "groups": groups,
            "llf": -(log_det + freedom * (1 + np.log(2 * np.pi * squares / freedom))) / 2,
            "fall": log_det_slope
            + (inverse * slope[:-1, :-1]).sum()
            + freedom * direction @ slope @ direction / squares,
        }

    on_grid = dict(zip(_RATIOS.tolist(), map(profile, total(_RATIOS).reshape(len(_RATIOS), -1)), strict=True))

    @cache
    def at(ratio: float) -> dict[str, Array]:
        return on_grid.get(ratio) or profile(total(np.array([ratio])))

    rises = [found["fall"] < 0 for found in on_grid.values()]
    brackets = [(_RATIOS[n], _RATIOS[n + 1]) for n in range(len(rises) - 1) if rises[n] and not rises[n + 1]]
    peaks = [brentq(lambda ratio: at(ratio)["fall"], low, high, xtol=1e-10 * high) for low, high in brackets]
    if not (peaks := peaks if rises[0] else [0.0, *peaks]):
        raise ConvergenceError(_NO_VARIANCE)
    best = max(peaks, key=lambda ratio: float(at(ratio)["llf"]))
    found = {name: value for name, value in at(best).items() if name != "fall"}
    return found | {"variance": best * found["residual"]}, np.array([best])


def _by_quadrature(total: _Total, start: Array, labels: Sequence[str]) -> tuple[dict[str, Array], Array]:
    size, groups = len(start) + 1, []

    def evaluate(point: Array) -> Derivatives:
        sums = total(point)
        _require_groups(sums[1], is_each_a_row=False)
        groups.append(sums[1])
        return Derivatives(sums[0], sums[2 : 2 + size], sums[2 + size :].reshape(size, size))

    point, best = newton.maximised(evaluate, np.append(start, 0.5), [*labels, "the groups' variance"], is_concave=False)
    if np.linalg.eigvalsh(best.information)[0] <= 0 or abs(point[-1]) > _MOST_DEVIATION:
        raise ConvergenceError(_NO_VARIANCE)
    return {
        "beta": point[:-1],
        "covariance": np.linalg.inv(best.information)[:-1, :-1],
        "variance": np.round(point[-1] ** 2, 15),
        "groups": groups[0],
        "llf": best.likelihood,
    }, point


def _require_groups(count: float, is_each_a_row: bool) -> None:
    if count < 2:
        raise DataError("A random intercept needs two groups or more. Give `group`, or use `glm`.")
    if is_each_a_row:
        raise DataError("Each group has a single row, so its variance cannot be told from the rows'. Use `glm`.")


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class MixedFit(Fit):
    """A `Fit` with a random intercept for each of so many `groups`. It predicts for a group whose intercept is zero.

    `group_variance` is that of the intercepts, and `residual_variance` that of a Gaussian model's rows, whose `llf` is
    the restricted log-likelihood.
    """

    groups: int
    group_variance: float
    residual_variance: float | None

    def _remarks(self) -> list[str]:
        residual = "" if self.residual_variance is None else f", and the rows' is {self.residual_variance:.5g}"
        variance = f"The variance of the intercepts of {self.groups:,} groups is {self.group_variance:.5g}{residual}."
        return [*super()._remarks(), variance]


def mixed(nodes: Nodes, formula: Formula, options: glm.Options) -> MixedFit:
    """The options' `cluster` is the group."""
    if options.family == "poisson":
        raise ConfigError('A mixed model has the family "gaussian" or "binomial".')
    if are_estimated(nodes, options.weights):
        raise ConfigError("A mixed model has no robust errors, which such weights need. Use `glm` with `cluster`.")
    if not options.cluster and any(variable.role == "node" for variable in formula.variables.values()):
        raise ConfigError("The node has a random intercept already. Leave node() out of the formula.")
    model = glm.prepared(nodes, formula, options)
    if len(model.scales) > MAX_PARAMETERS:
        raise DataError(f"A mixed model has at most {MAX_PARAMETERS} parameters.")
    if options.cluster and (shared := sandwich.shared_labels(nodes, options.cluster)):
        raise DataError(
            f"Several nodes have rows with {options.cluster} = {listed(shared, 3)}, and a group must lie within one. "
            "If each node means a group of its own, give them different labels, with `derive` by node."
        )
    start, _ = glm.estimated(nodes, model, options, np.arange(len(model.scales)))
    arguments = model.arguments
    arguments.update(family=options.family, group=options.cluster, trials=options.trials)
    if (nodes.pools_counts and not model.coded.model.design.by_site) or len(nodes.schema.datasets) == 1:
        found = nodes.sum(MixedEstimates(**arguments, start=start, labels=model.coded.labels))
    else:

        def total(point: Array) -> Array:
            return nodes.sum(MixedSums(**arguments, start=start, point=point))["sums"]

        found, _ = _searched(total, options.family, start, model.coded.labels)
    is_gaussian = options.family == "gaussian"
    llf = float(found["llf"]) - (
        np.log(model.scales).sum() if is_gaussian else 0
    )  # REML depends on the columns' scale.
    return MixedFit(
        **model.estimates(options.family, found["beta"], found["covariance"]),
        llf=llf,
        deviance=-2 * llf,
        aic=2 * (len(start) + 1 + is_gaussian) - 2 * llf,
        origin=Origin(nodes, None),
        groups=int(found["groups"]),
        group_variance=float(found["variance"]),
        residual_variance=float(found["residual"]) if is_gaussian else None,
    )
