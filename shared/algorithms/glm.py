"""Generalised linear models with the canonical link (Nelder and Wedderburn 1972), by Newton's method."""

from dataclasses import dataclass

import numpy as np

from fedmq.shared.algorithms.regression import Derivatives, Design, Fit, Model, maximised, standardised
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep, Vector
from fedmq.shared.data.schema import Names
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array


@dataclass(frozen=True)
class GlmStep(Design, TableStep):
    """The log-likelihood, score and information at `beta`, whose first entry is the intercept."""

    name = "glm"
    family: str
    beta: Vector

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        rows, x = self.matrix(rows, gate)
        x, [target] = np.column_stack([np.ones(len(rows)), x]), self.outcomes
        y, eta = rows.flags(target) if self.family == "binomial" else rows.numbers(target), x @ self.beta
        if self.family == "gaussian":
            log_weights, mean, likelihood = np.zeros(len(rows)), eta, -((y - eta) ** 2).sum() / 2
        elif self.family == "binomial":
            log_p, log_q = -np.logaddexp(0, -eta), -np.logaddexp(0, eta)
            log_weights, mean, likelihood = log_p + log_q, np.exp(log_p), y @ log_p + (1 - y) @ log_q
            for log_chances in (log_p, log_q):  # The score weighs each patient by these.
                gate.require_spread(rows.patients.largest(log_chances))
        elif (y < 0).any():
            raise DataError(f"{target!r} has a negative value here, so it is no count.")
        else:
            log_weights, mean = eta, np.exp(np.minimum(eta, 100))
            likelihood = y @ eta - mean.sum()
        gate.require_spread(rows.patients.largest(log_weights))
        information = (x.T * np.exp(np.minimum(log_weights, 100))) @ x
        return {"likelihood": np.array(likelihood), "score": x.T @ (y - mean), "information": information}


def glm(nodes: Nodes, target: str, features: Names, family: str) -> Fit:
    if family not in ("binomial", "gaussian", "poisson"):
        raise ConfigError(f'family must be "binomial", "gaussian" or "poisson", not {family!r}.')
    model = standardised(nodes, [target], features, reserved={"const": "the intercept"})
    design, labels = model.design, ["const", *model.terms]

    def evaluate(beta: Array) -> Derivatives:
        return Derivatives(**nodes.sum(GlmStep(**vars(design), family=family, beta=beta)))

    start = np.append(_intercept(model, target, family), np.zeros(len(model.terms)))
    beta, best = maximised(evaluate, start, labels, linear=family == "gaussian")
    dispersion = -2 * best.likelihood / (model.rows - len(beta)) if family == "gaussian" else 1
    back = np.diag(np.append(1, 1 / design.scales))
    back[0, 1:] = -design.centres / design.scales
    return model.fit(family, labels, back, beta, dispersion * np.linalg.inv(best.information))


def _intercept(model: Model, target: str, family: str) -> float:
    """That of the model without features."""
    mean = model.outcome_mean
    if family == "gaussian":
        return mean
    if mean == 0 or (mean == 1 and family == "binomial"):
        raise DataError(f"{target!r} is {mean:g} in every row, so there is nothing to model.")
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.log(np.divide(mean, 1 - mean) if family == "binomial" else mean))
