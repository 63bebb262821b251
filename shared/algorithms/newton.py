"""Newton's method on summed derivatives, and the three ways in which it can find no estimate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedmq.shared.errors import CollinearityError, ConvergenceError, ExtremeWeightsError, SeparationError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

_STEPS, _HALVINGS = 100, 30
_LONGEST_STEP = 3.0  # in standardised coefficients, or else as far again as they have come
_MOST_REFUSALS = 8  # of steps that would give a few patients all the weight
_INTERCEPTS = ("const", "Intercept")


@dataclass(frozen=True)
class Derivatives:
    """The log-likelihood, its gradient, and minus its Hessian."""

    likelihood: Array
    score: Array
    information: Array


Evaluate = Callable[[Array], Derivatives]


def least_squares(evaluate: Evaluate, beta: Array, labels: Sequence[str]) -> tuple[Array, Derivatives]:
    """One step would do. A second one mends its rounding."""
    require_independent((current := evaluate(beta)).information, labels)
    for _ in range(2):
        current = evaluate(beta := beta + np.linalg.solve(current.information, current.score))
    return beta, current


def uphill(beta: Array, current: Derivatives) -> tuple[Array, float]:
    """Newton's step, and the gain that it promises."""
    values, vectors = np.linalg.eigh(current.information)
    step = vectors @ (vectors.T @ current.score / np.maximum(abs(values), 1e-16 * abs(values).max(initial=0) + 1e-300))
    return step, float(current.score @ step)


def maximised(
    evaluate: Evaluate,
    beta: Array,
    labels: Sequence[str],
    *,
    is_concave: bool = True,
    is_logistic: bool = False,
    uphill: Callable[[Array, Derivatives], tuple[Array, float]] = uphill,
    most_steps: int = _STEPS,
) -> tuple[Array, Derivatives]:
    """Under separation the likelihood creeps up to a limit, while the steps stay long.

    A logistic model gives a few patients all the weight only if it is all but certain of everyone else's outcome.
    """
    current = evaluate(beta)
    if is_concave:
        require_independent(current.information, labels)
    negligible, last_gain = 1e-12 * abs(current.likelihood), np.inf
    creeping = refusals = 0
    for _ in range(most_steps):
        step, gain = uphill(beta, current)
        size = (abs(step) / np.maximum(1, abs(beta))).max(initial=0)
        is_noise = size < 1e-6 and last_gain / 2 <= gain < negligible
        if size < 1e-10 or is_noise:
            return beta, current
        creeping, last_gain = creeping + 1 if gain < negligible and size > 1e-3 else 0, gain
        if creeping == 3:
            raise _separation(step, labels)
        step *= min(1, max(_LONGEST_STEP, abs(beta).max()) / abs(step).max())
        for _ in range(_HALVINGS):
            try:
                if (tried := evaluate(beta + step)).likelihood >= current.likelihood - 1e-9 * abs(current.likelihood):
                    break
            except ExtremeWeightsError:
                if (refusals := refusals + 1) > _MOST_REFUSALS:
                    if is_logistic:
                        raise _separation(step, labels) from None
                    raise
            step /= 2
        else:
            break
        beta, current = beta + step, tried
    raise ConvergenceError(
        f"The estimate of {_moving(step, labels)} does not converge. Simplify the model, or transform a feature or an "
        "offset that has extreme values."
    )


def only(evaluate: Evaluate, free: Array, size: int) -> Evaluate:
    """The same likelihood, with the coefficients that are not among the `free` ones held at zero."""

    def evaluate_free(some: Array) -> Derivatives:
        beta = np.zeros(size)
        beta[free] = some
        found = evaluate(beta)
        return Derivatives(found.likelihood, found.score[free], found.information[np.ix_(free, free)])

    return evaluate_free


def require_independent(information: Array, labels: Sequence[str]) -> None:
    values, vectors = np.linalg.eigh(information)
    weights = abs(vectors[:, values <= 1e-12 * max(values.max(initial=0), 1e-3)]).max(axis=1, initial=0)
    if weights.any():
        involved = listed(label for label, weight in zip(labels, weights, strict=True) if weight > 1e-4)
        raise CollinearityError(f"{involved}: these are collinear, or constant within each stratum. Leave one out.")


def _moving(step: Array, labels: Sequence[str]) -> str:
    moves = {label: move for label, move in zip(labels, abs(step), strict=True) if label not in _INTERCEPTS}
    return listed([label for label, move in moves.items() if move > 0.1 * max(moves.values())] or labels)


def _separation(step: Array, labels: Sequence[str]) -> SeparationError:
    return SeparationError(
        f"The coefficient of {_moving(step, labels)} grows without bound: there is separation, as it predicts the "
        "outcome perfectly in some rows. Leave it out, merge categories, or for a Cox model give a penalizer."
    )
