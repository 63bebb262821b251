"""Weights from a logistic model of the treatment (Rosenbaum and Rubin 1983; for overlap, Li and others 2018)."""

from dataclasses import replace

from fedmq.shared.algorithms import glm
from fedmq.shared.algorithms.fit import Fit
from fedmq.shared.algorithms.formula import Formula
from fedmq.shared.algorithms.predictions import Predictor, Weighting
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import ConfigError


def propensity(
    nodes: Nodes, formula: Formula, estimand: str, stabilize: bool, positive: Label | None
) -> tuple[Fit, Predictor]:
    """The model of the treatment, and what gives each row its weight."""
    if estimand not in ("ate", "att", "overlap"):
        raise ConfigError(f'estimand must be "ate", "att" or "overlap", not {estimand!r}.')
    if stabilize and estimand != "ate":
        raise ConfigError('Only the weights for "ate" can be stabilised. Leave out `stabilize`.')
    options = glm.Options(positive=positive, either_event=estimand != "att")
    model = glm.prepared(nodes, formula, options)
    fit, treated = glm.fitted(nodes, model, options), model.outcome_mean
    weighting = Weighting(estimand, (1 - treated, treated) if stabilize else (1.0, 1.0))  # type: ignore[arg-type]
    return fit, replace(fit.predictor, weighting=weighting)
