"""A node's part of one Newton step for a regression: its log-likelihood, score and information."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedmq.node.statistics.sample import OR_SECURE, Sample
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.serde.tensors import Array

Levels = Mapping[str, Sequence[Any]]
MAX_PARAMETERS = 500
_MAX_LOG_RATIO = np.log(1000)  # between the weight of the heaviest row and that of the min_cell-th


def design_moments(
    sample: Sample, outcomes: Sequence[str], features: Sequence[str], levels: Levels, centres: Sequence[float]
) -> dict[str, Any]:
    rows = sample.complete([*outcomes, *features])
    x = np.column_stack([_design(sample, rows, features, levels), sample.numbers(outcomes[-1], rows)]) - centres
    counts = np.array([len(rows), len(sample.rows) - len(rows)], np.float64)
    return {"counts": counts, "sum": x.sum(axis=0), "squares": (x * x).sum(axis=0)}


def glm(sample: Sample, outcomes: Sequence[str], family: str, beta: Sequence[float], **design: Any) -> dict[str, Any]:
    rows, x = _standardised(sample, outcomes, **design)
    x = np.column_stack([np.ones(len(rows)), x])
    y, eta = (sample.flags if family == "binomial" else sample.numbers)(outcomes[0], rows), x @ beta
    _require_common(sample, outcomes[0], y)
    if family == "gaussian":
        log_weights, mean, likelihood = np.zeros(len(rows)), eta, -((y - eta) ** 2).sum() / 2
    elif family == "binomial":
        log_p, log_q = -np.logaddexp(0, -eta), -np.logaddexp(0, eta)
        log_weights, mean, likelihood = log_p + log_q, np.exp(log_p), y @ log_p + (1 - y) @ log_q
    elif (y < 0).any():
        raise DataError(f"{outcomes[0]!r} has a negative value here, so it is no count.")
    else:
        log_weights, mean = eta, np.exp(np.minimum(eta, 100))
        likelihood = y @ eta - mean.sum()
    _require_spread(sample, log_weights)
    information = (x.T * np.exp(np.minimum(log_weights, 100))) @ x
    return {"likelihood": np.array([likelihood]), "score": x.T @ (y - mean), "information": information}


def cox(sample: Sample, outcomes: Sequence[str], beta: Sequence[float], **design: Any) -> dict[str, Any]:
    """The partial likelihood of this node as one stratum, with Efron's (1977) handling of ties."""
    rows, x = _standardised(sample, outcomes, **design)
    times, died = sample.numbers(outcomes[0], rows), sample.flags(outcomes[1], rows) == 1
    sample.require_cells([died.sum()], "Its number of events", "Leave this node out")
    eta = x @ beta
    _require_spread(sample, eta)
    eta = np.maximum(eta - eta.max(initial=-np.inf), -600)
    distinct, when = np.unique(times, return_inverse=True)
    weighted = np.column_stack([np.ones(len(rows)), x]) * np.exp(eta)[:, None]
    at_time, dying = np.zeros((2, len(distinct), weighted.shape[1]))
    np.add.at(at_time, when, weighted)
    np.add.at(dying, when[died], weighted[died])
    # One term for each event: those at risk, less a growing share of those who have it at the same time.
    terms = np.sort(when[died])
    share = (np.arange(len(terms)) - np.searchsorted(terms, terms)) / np.bincount(terms)[terms]
    sums = at_time[::-1].cumsum(axis=0)[::-1][terms] - share[:, None] * dying[terms]
    means, inverse = sums[:, 1:] / sums[:, :1], 1 / sums[:, 0]
    exposure = np.bincount(terms, inverse, len(distinct)).cumsum()[when]
    exposure = exposure - died * np.bincount(terms, share * inverse, len(distinct))[when]
    return {
        "likelihood": np.array([eta[died].sum() - np.log(sums[:, 0]).sum()]),
        "score": x[died].sum(axis=0) - means.sum(axis=0),
        "information": (x.T * (weighted[:, 0] * exposure)) @ x - means.T @ means,
    }


def _standardised(
    sample: Sample, outcomes: Sequence[str], features: Sequence[str], levels: Levels, centres: Any, scales: Any
) -> tuple[Array, Array]:
    rows = sample.complete([*outcomes, *features])
    return rows, (_design(sample, rows, features, levels) - centres) / scales


def _design(sample: Sample, rows: Array, features: Sequence[str], levels: Levels) -> Array:
    """A text feature has a column for each level but the first."""
    parameters = 1 + sum(len(levels[name]) - 1 if name in levels else 1 for name in features)
    if parameters > MAX_PARAMETERS:
        raise DataError(f"A model has at most {MAX_PARAMETERS} parameters.")
    if 0 < len(rows) < parameters * sample.rows_per_parameter:
        raise PolicyError(
            f"The model has too many parameters for its rows: {parameters} need "
            f"{parameters * sample.rows_per_parameter} (rows_per_parameter). Use fewer features, "
            f"leave this node out, {OR_SECURE}."
        )
    columns = [np.zeros((len(rows), 0))]
    for name in features:
        if name in levels:
            counts = np.bincount(sample.labels(name, rows)[0])
            sample.require_cells(counts, f"A category of {name!r}", "Leave out that feature or this node")
            columns.append(sample.numbered(name, rows, levels[name])[:, None] == np.arange(1, len(levels[name])))
        else:
            columns.append(_require_common(sample, name, sample.numbers(name, rows)))
    return np.column_stack(columns)


def _require_common(sample: Sample, name: str, values: Array) -> Array:
    """If one row alone differs from the rest in a column, the sums of products with that column are that row."""
    if len(values):
        unusual = len(values) - np.unique(values, return_counts=True)[1].max()
        sample.require_cells([unusual], f"The rarer side of {name!r}", "Leave out that column or this node")
    return values


def _require_spread(sample: Sample, log_weights: Array) -> None:
    heaviest = np.sort(log_weights)[-sample.min_cell :]
    if len(heaviest) and not heaviest[-1] - heaviest[0] <= _MAX_LOG_RATIO:
        raise PolicyError(
            f"These coefficients are so extreme that they single out fewer rows than its min_cell, {sample.min_cell}. "
            f"A feature may separate the outcome, or have an outlier. Leave it out or transform it, {OR_SECURE}."
        )
