"""The built-in metrics: a row for each, and the sums that each family of them is worked out from.

Every classification is seen as columns of one class against the rest: one column for two labels, and one for each
class otherwise, or for each of the labels that a row can have at once. A metric of several columns is their mean, which
is scikit-learn's macro average.
"""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np

from fedmq.shared.errors import DataError, PlanError
from fedmq.shared.plans.plan import Predicts
from fedmq.shared.serde.tensors import Array

Z = 1.959963984540054  # standard errors on each side of a 95% interval
PREDICTS = get_args(Predicts)
_OWN = "own "
TWO_LABELS = "The model gives one score for each row, so classification metrics need at most two labels."


class Family(enum.Enum):
    MEAN = "a sum and its weight: the loss, and the plan's own metrics"
    ERRORS = "for each output: rows, targets and their squares around a centre, and the error's powers 2, 1 and 4"
    CORRECT = "the rows that were classified rightly, and all rows"
    CONFUSION = "for each column: true positives, positives, rows called positive, all rows"
    RANKS = "for each bin of the score, in rising order: positives, negatives"
    CHANCES = "for each column: rows, positives, predicted positives, squared error and its square"
    CALIBRATION = "the derivatives of a logistic model of the label, on the score"
    PAIRS = "the pairs of rows in which one has its event first, and how many more of them are in order than are not"
    OVERLAP = "for each class of a segmentation: the images that have it, their Dice, and its squares"


@dataclass(frozen=True)
class Metric:
    """`value` gives a number for each column, from its family's sums. It is NaN where there is none.

    A metric that is not `symmetric` depends on which of two labels is the positive one. `interval` gives the 95%
    interval from the sums of one column.
    """

    family: Family
    value: Callable[..., Array]
    lower_is_better: bool = False
    symmetric: bool = True
    interval: Callable[..., tuple[Array, Array]] | None = None


def wilson(part: Array, whole: Array) -> tuple[Array, Array]:
    """The 95% interval of a share (Wilson 1927)."""
    margin = Z * np.sqrt(part * (whole - part) / whole + Z**2 / 4)
    return (part + Z**2 / 2 - margin) / (whole + Z**2), (part + Z**2 / 2 + margin) / (whole + Z**2)


def _of_mean(family: Family, parts: Callable[..., tuple[Array, Array, Array]]) -> Metric:
    """An average loss. `parts` gives the rows, the sum of their losses, and that of the squares."""

    def interval(*sums: Array) -> tuple[Array, Array]:
        rows, total, squares = parts(*sums)
        margin = Z * np.sqrt(np.maximum(squares - total**2 / rows, 0) / (rows - 1) / rows)
        return np.maximum(total / rows - margin, 0), total / rows + margin

    return Metric(family, lambda *sums: parts(*sums)[1] / parts(*sums)[0], lower_is_better=True, interval=interval)


def _observed_expected_interval(rows: Array, observed: Array, expected: Array, *_: Array) -> tuple[Array, Array]:
    factor = np.exp(Z * np.sqrt(1 / observed - 1 / rows))
    return observed / expected / factor, observed / expected * factor


def _r2(rows: Array, total: Array, squares: Array, squared: Array, *_: Array) -> Array:
    spread = squares - total**2 / rows
    return np.where(spread > 0, 1 - squared / spread, squared == 0)


def _of_confusion(parts: Callable[[Array, Array, Array, Array], tuple[Array, Array]], is_share: bool = True) -> Metric:
    """A ratio that is 0 where it would divide by 0. A class that nobody has, or was given, is left out."""

    def value(hits: Array, actual: Array, called: Array, rows: Array) -> Array:
        part, whole = parts(hits, actual, called, rows)
        return np.where((actual + called > 0) | (len(hits) == 1), np.where(whole > 0, part / whole, 0.0), np.nan)

    interval = (lambda *sums: wilson(*parts(*sums))) if is_share else None
    return Metric(Family.CONFUSION, value, symmetric=False, interval=interval)


def _auc(positives: Array, negatives: Array) -> Array:
    below = negatives.cumsum(axis=-1) - negatives / 2
    return (positives * below).sum(axis=-1) / (positives.sum(axis=-1) * negatives.sum(axis=-1))


def _average_precision(positives: Array, negatives: Array) -> Array:
    found, called = (np.flip(np.flip(counts, -1).cumsum(axis=-1), -1) for counts in (positives, positives + negatives))
    return (positives * found / np.maximum(called, 1e-9)).sum(axis=-1) / positives.sum(axis=-1)


OWN = Metric(Family.MEAN, np.divide)  # any that a plan defines
BUILT_IN = {
    "loss": Metric(Family.MEAN, np.divide, lower_is_better=True),
    "accuracy": Metric(Family.CORRECT, np.divide, interval=wilson),
    "precision": _of_confusion(lambda hits, actual, called, rows: (hits, called)),
    "recall": _of_confusion(lambda hits, actual, called, rows: (hits, actual)),
    "specificity": _of_confusion(lambda hits, actual, called, rows: (rows - actual - called + hits, rows - actual)),
    "f1": _of_confusion(lambda hits, actual, called, rows: (2 * hits, actual + called), is_share=False),
    "auc": Metric(Family.RANKS, _auc),
    "average_precision": Metric(Family.RANKS, _average_precision, symmetric=False),
    "mse": _of_mean(Family.ERRORS, lambda rows, total, squares, squared, absolute, fourth: (rows, squared, fourth)),
    "mae": _of_mean(Family.ERRORS, lambda rows, total, squares, squared, absolute, fourth: (rows, absolute, squared)),
    "r2": Metric(Family.ERRORS, _r2),
    "brier": _of_mean(Family.CHANCES, lambda rows, observed, expected, squared, fourth: (rows, squared, fourth)),
    "observed_expected": Metric(
        Family.CHANCES,
        lambda rows, observed, expected, *_: observed / expected,
        symmetric=False,
        interval=_observed_expected_interval,
    ),
    "calibration_slope": Metric(Family.CALIBRATION, np.asarray),
    "calibration_intercept": Metric(Family.CALIBRATION, np.asarray, symmetric=False),
    "c_index": Metric(Family.PAIRS, lambda pairs, net: (1 + net / pairs) / 2),
    "dice": Metric(Family.OVERLAP, np.asarray),
}
OF_CHANCES = (Family.CHANCES, Family.CALIBRATION)
OF_CLASSES = (Family.CORRECT, Family.CONFUSION, Family.RANKS, *OF_CHANCES)
OF_SCORES = (Family.ERRORS, Family.PAIRS, *OF_CLASSES)
UNRANKED = ("observed_expected", "calibration_slope", "calibration_intercept")  # Neither more nor less is better.


def as_own(name: str) -> str:
    """The name by which the nodes know a plan's own metric, which goes before a built-in one of the same name."""
    return f"{_OWN}{name}"


def in_plan(name: str) -> str:
    return name.removeprefix(_OWN)


def metric(name: str) -> Metric:
    return BUILT_IN.get(name, OWN)


def among(names: Iterable[str], *families: Family) -> list[str]:
    return [name for name in names if metric(name).family in families]


def value(name: str, sums: Iterable[Array]) -> float:
    with np.errstate(all="ignore"):
        return mean(metric(name).value(*sums))


def interval(name: str, sums: Array) -> tuple[float, float] | None:
    """None for a metric that has none, and for a mean over several columns."""
    if not (of_sums := metric(name).interval) or np.size(sums[0]) > 1:
        return None
    with np.errstate(all="ignore"):
        lower, upper = of_sums(*np.ravel(sums))
    return float(lower), float(upper)


def mean(by_column: Array) -> float:
    """Over the columns for which there is a value."""
    defined = np.ravel(by_column)[~np.isnan(np.ravel(by_column))]
    return float(defined.mean()) if len(defined) else float("nan")


@dataclass
class Figures:
    """Some metrics' `values`, with the 95% `intervals` of those that have one, and the `errors` that bins may cause."""

    values: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)

    def add(self, name: str, value: float, interval: tuple[float, float] | None) -> None:
        self.values[name] = value
        if interval and np.isfinite(interval).all():
            self.intervals[name] = interval

    def add_share(self, name: str, value: float, variance: float, error: float) -> None:
        margin = Z * np.sqrt(variance)
        self.add(name, value, (float(np.maximum(value - margin, 0)), float(np.minimum(value + margin, 1))))
        if error > 0:
            self.errors[name] = float(error)

    def __or__(self, other: "Figures") -> "Figures":
        return Figures(self.values | other.values, self.intervals | other.intervals, self.errors | other.errors)


@dataclass(frozen=True)
class Classes:
    """For each row and column: whether the row is of that class, whether the model says so, and its logit."""

    truth: Array
    called: Array
    logits: Array

    def correct(self) -> Array:
        return np.array([(self.truth == self.called).all(axis=1).sum(), len(self.truth)])

    def confusion(self) -> Array:
        flags = (self.truth & self.called, self.truth, self.called, np.ones_like(self.truth))
        return np.array([flag.sum(axis=0) for flag in flags])

    def chances(self) -> Array:
        predicted = np.exp(-np.logaddexp(0, -self.logits))
        squared = (predicted - self.truth) ** 2
        return np.array(
            [part.sum(axis=0) for part in (np.ones_like(squared), self.truth, predicted, squared, squared**2)]
        )


@dataclass(frozen=True)
class Predictions:
    """A row has one score, or one for each class. "margins" each set one class against the rest, on no fixed scale."""

    scores: Array
    targets: Array
    kind: Predicts | Literal["margins"] = "logits"

    def __post_init__(self) -> None:
        if len(self.scores) != len(self.targets):
            raise PlanError(f"`predict` gave {len(self.scores)} scores for {len(self.targets)} targets.")
        if np.isnan(self.scores).any():
            raise PlanError("The model's scores include NaN.")

    @property
    def outputs(self) -> int:
        return int(np.prod(self.scores.shape[1:]))

    @property
    def matrix(self) -> Array:
        return self.scores.reshape(len(self.scores), self.outputs).astype(np.float64)

    def errors(self, centres: Array, absolute: bool) -> Array:
        """The `absolute` errors can show more than the others, so they are zero unless they are wanted."""
        if self.targets.size != self.scores.size:
            wanted = int(np.prod(self.targets.shape[1:]))
            raise PlanError(f"Regression metrics need one score for each target, not {self.outputs} for {wanted}.")
        true = self.targets.reshape(self.matrix.shape).astype(np.float64)
        centred, error = true - centres, self.matrix - true
        parts = (
            np.ones_like(true),
            centred,
            centred**2,
            error**2,
            abs(error) if absolute else np.zeros_like(error),
            error**4,
        )
        return np.array([part.sum(axis=0) for part in parts])

    @property
    def is_multilabel(self) -> bool:
        """Whether a row has a label of its own for each of its scores."""
        return self.scores.ndim == 2 and self.outputs > 1 and self.targets.shape == self.scores.shape

    def survival(self) -> tuple[Array, Array, Array]:
        """Each row's time, whether it ends in an event, and its risk."""
        if self.outputs != 1 or self.targets.shape[1:] != (2,) or not np.isin(self.targets[:, 1], (0, 1)).all():
            raise PlanError("c_index needs one risk score for each row, and as its targets the time and then 0 or 1.")
        return self.targets[:, 0].astype(np.float64), self.targets[:, 1] == 1, self.matrix[:, 0]

    def labels(self) -> Array:
        """One for each row, checked against the scores."""
        if self.scores.ndim > 2 or self.targets.size != len(self.targets):
            raise PlanError(
                f"Classification metrics need one label for each row, but scores have the shape "
                f"{self.scores.shape[1:]} and targets {self.targets.shape[1:]} for each. Reshape them in `predict`, or "
                "measure them in `metrics`."
            )
        labels = self.targets.reshape(-1).astype(np.float64)
        if self.outputs == 1 and len(np.unique(labels)) > 2:
            raise DataError(TWO_LABELS)
        if self.outputs > 1 and not np.isin(labels, np.arange(self.outputs)).all():
            raise DataError(f"The model has {self.outputs} classes, so labels must be 0 to {self.outputs - 1}.")
        return labels

    def classes(self, between: float, smaller_is_positive: bool) -> Classes:
        """Of two labels, a high score stands for the larger, which is the one above `between`."""
        logits = self.matrix
        if self.kind == "probabilities":
            inside = logits.clip(1e-300, 1 - 1e-16)
            is_pair = self.outputs == 2 and not self.is_multilabel
            logits = np.log(inside) if is_pair else np.log(inside) - np.log1p(-inside)
        if self.is_multilabel:
            if not np.isin(self.targets, (0, 1)).all():
                raise DataError("The model has a score for each of several labels, so each label must be 0 or 1.")
            return Classes(self.targets == 1, logits > 0, logits)
        labels = self.labels()[:, None]
        if self.outputs > 2:
            numbers = np.arange(self.outputs)
            against_rest = _against_rest(logits) if self.kind == "logits" else logits
            return Classes(labels == numbers, logits.argmax(axis=1)[:, None] == numbers, against_rest)
        if self.outputs == 2:
            logits = logits[:, 1:] - logits[:, :1]
        if smaller_is_positive:
            return Classes(labels <= between, logits <= 0, -logits)
        return Classes(labels > between, logits > 0, logits)


def _against_rest(logits: Array) -> Array:
    """The logit of each class's softmax probability: its own, less the log-sum of those before it and after it."""
    none = np.full((len(logits), 1), -np.inf)
    before = np.logaddexp.accumulate(np.hstack([none, logits[:, :-1]]), axis=1)
    after = np.logaddexp.accumulate(np.hstack([none, logits[:, :0:-1]]), axis=1)[:, ::-1]
    return logits - np.logaddexp(before, after)
