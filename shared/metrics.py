"""The built-in metrics, from sums that nodes make and the researcher pools.

A tally maps a name to a table of numbers, and pooling tallies is stacking their tables:

    confusion   whether binary, true label, predicted class, count
    ranks       class, true label or whether it is that class, bin of the score, count
    errors      for each output: count, mean of the targets, their squared deviations, squared and absolute error
    mean NAME   sum, weight: the loss, and the plan's own metrics

A bin is the top 16 bits of the score as a float32, so a node releases neither exact scores nor their order.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from fedmq.shared.errors import DataError, PlanError
from fedmq.shared.serde.tensors import Array

Tally = Mapping[str, Array]
Scores = Literal["logits", "chances", "margins"]

OF_REGRESSION = ("mse", "mae", "r2")
_TABLES = {
    **dict.fromkeys(("accuracy", "precision", "recall", "specificity", "f1"), "confusion"),
    **dict.fromkeys(("auc", "average_precision"), "ranks"),
    **dict.fromkeys(OF_REGRESSION, "errors"),
}
FROM_SCORES = tuple(_TABLES)
BUILT_IN = ("loss", *FROM_SCORES)
LOWER_IS_BETTER = ("loss", "mse", "mae")
_BINARY = -1  # in place of a class, where one score stands for two labels


def of_mean(name: str, total: float, weight: float) -> Tally:
    return {f"mean {name}": np.array([[total, weight]], np.float64)}


def of_scores(names: Iterable[str], scores: Array, targets: Array, kind: Scores = "logits") -> Tally:
    """One score for each row is a binary logit or a regression value, and several are class logits.

    "chances" have passed a sigmoid, and "margins" each set one class against the rest.
    """
    tables, tally = {_TABLES[name] for name in names}, {}
    if len(scores) != len(targets):
        raise PlanError(f"`predict` gave {len(scores)} scores for {len(targets)} targets.")
    if np.isnan(scores).any():
        raise PlanError("The model's scores include NaN.")
    if "errors" in tables:
        tally["errors"] = _errors(scores.reshape(len(scores), -1), targets.reshape(len(targets), -1))
    if tables - {"errors"}:
        logits, labels = _as_classes(_logits(scores) if kind == "chances" else scores, targets)
        binary = logits.shape[1] == 1
        predicted = logits[:, 0] > 0 if binary else logits.argmax(axis=1)
        if "confusion" in tables:
            tally["confusion"] = _counted(np.full(len(labels), _BINARY if binary else 0), labels, predicted)
        if "ranks" in tables:
            tally["ranks"] = (
                _counted(np.full(len(labels), _BINARY), labels, _bins(logits[:, 0]))
                if binary
                else _ranks(logits, labels, kind == "margins")
            )
    return tally


def pooled(tallies: Sequence[Tally]) -> Tally:
    return {name: np.concatenate([tally[name] for tally in tallies]) for name in tallies[0]}


def as_sums(tally: Tally) -> dict[str, Any]:
    """The tally in a form that is pooled by adding, for a secure sum."""
    sums: dict[str, Any] = {}
    for name, table in tally.items():
        if name == "errors":
            count, mean, deviations, *errors = np.frompyfunc(Fraction, 1, 1)(table[0])
            sums[name] = np.stack([count, count * mean, deviations + count * mean**2, *errors])
        else:
            sums[name] = table if name.startswith("mean") else Counter({tuple(r[:-1]): r[-1] for r in table.tolist()})
    return sums


def from_sums(sums: Mapping[str, Any]) -> Tally:
    tally = {}
    for name, total in sums.items():
        if name == "errors":
            count, values, squares, *errors = total
            total = [[count, values / count, squares - values**2 / count, *errors]]
        elif isinstance(total, Counter):
            total = sorted((*key, count) for key, count in total.items())
        tally[name] = np.array(total, np.float64)
    return tally


def compute(name: str, tally: Tally, everyone: Tally) -> float:
    """A metric of `tally`, NaN where it is undefined. `everyone` decides which of two labels is the positive."""
    with np.errstate(all="ignore"):
        table = _TABLES.get(name)
        if table is None:
            total, weight = tally[f"mean {name}"].sum(axis=0)
            return float(total / weight)
        if table == "errors":
            return _regression(name, tally[table])
        rows = tally[table].copy()
        if rows[0, 0] == _BINARY:
            rows[:, 1] = rows[:, 1] == _positive(everyone[table][:, 1])
        return _ranking(name, rows) if table == "ranks" else _classification(name, rows)


def _as_classes(scores: Array, targets: Array) -> tuple[Array, Array]:
    if scores.ndim > 2 or targets.size != len(targets):
        raise PlanError(
            f"Classification metrics need one label for each row, but scores have the shape {scores.shape[1:]} and "
            f"targets {targets.shape[1:]} for each. Reshape them in `predict`, or measure them in `metrics`."
        )
    logits, labels = scores.reshape(len(scores), -1).astype(np.float64), targets.reshape(-1).astype(np.float64)
    if logits.shape[1] == 1:
        _positive(labels)
        return logits, labels
    if not np.isin(labels, np.arange(logits.shape[1])).all():
        raise DataError(f"The model has {logits.shape[1]} classes, so labels must be 0 to {logits.shape[1] - 1}.")
    return logits[:, 1:] - logits[:, :1] if logits.shape[1] == 2 else logits, labels


def _logits(chances: Array) -> Array:
    inside = chances.astype(np.float64).clip(1e-300, 1 - 1e-16)
    return np.log(inside) - np.log1p(-inside)


def _positive(labels: Array) -> float:
    distinct = np.unique(labels)
    if len(distinct) > 2:
        raise DataError("The model gives one score for each row, so classification metrics need at most two labels.")
    return distinct[-1] if len(distinct) == 2 or distinct[0] > 0 else np.nan


def _counted(*columns: Array) -> Array:
    rows, counts = np.unique(np.column_stack(columns).astype(np.float64), axis=0, return_counts=True)
    return np.column_stack([rows, counts])


def _bins(scores: Array) -> Array:
    """Numbered in the order of their scores."""
    top = (scores.astype(np.float32) + np.float32(0)).view(np.uint32) >> 16  # Adding 0 turns -0 into 0.
    return np.where(top & 0x8000, 0xFFFF - top, top + 0x8000)


def _ranks(logits: Array, labels: Array, margins: bool) -> Array:
    """Each class against the rest, by its margin or by the logit of its softmax probability."""
    tables = []
    for k in range(logits.shape[1]):
        others = 0 if margins else np.logaddexp.reduce(np.delete(logits, k, axis=1), axis=1)
        tables.append(_counted(np.full(len(labels), k), labels == k, _bins(logits[:, k] - others)))
    return np.concatenate(tables)


def _errors(predicted: Array, true: Array) -> Array:
    if predicted.shape != true.shape:
        raise PlanError(
            f"Regression metrics need one score for each target, not {predicted.shape[1]} for {true.shape[1]}."
        )
    true = true.astype(np.float64)
    mean, error = true.mean(axis=0), predicted - true
    sums = [np.full_like(mean, len(true)), mean, ((true - mean) ** 2).sum(0), (error**2).sum(0), np.abs(error).sum(0)]
    return np.stack(sums)[None]


def _regression(name: str, table: Array) -> float:
    counts, means, deviations, squared, absolute = table.transpose(1, 0, 2)
    count = counts.sum(axis=0)
    if name != "r2":
        return float(((squared if name == "mse" else absolute).sum(axis=0) / count).mean())
    # Deviations from each node's own mean, then of those means: exact for large values with a small spread.
    spread = (deviations + counts * (means - (counts * means).sum(axis=0) / count) ** 2).sum(axis=0)
    error = squared.sum(axis=0)
    return float(np.where(spread > 0, 1 - error / spread, error == 0).mean())


def _classification(name: str, rows: Array) -> float:
    kind, true, predicted, count = rows.T
    if name == "accuracy":
        return float(count[true == predicted].sum() / count.sum())
    values = []
    for k in [1] if kind[0] == _BINARY else np.union1d(true, predicted):
        hit, actual, called = (
            count[mask].sum() for mask in ((true == k) & (predicted == k), true == k, predicted == k)
        )
        part, whole = {
            "precision": (hit, called),
            "recall": (hit, actual),
            "specificity": (count.sum() - actual - called + hit, count.sum() - actual),
            "f1": (2 * hit, actual + called),
        }[name]
        values.append(part / whole if whole else 0.0)
    return float(np.mean(values))


def _ranking(name: str, rows: Array) -> float:
    values = []
    for k in np.unique(rows[:, 0]):
        _, flag, bins, count = rows[rows[:, 0] == k].T
        order = np.unique(-bins, return_inverse=True)[1]  # best scores first
        positives, negatives = np.bincount(order, count * flag), np.bincount(order, count * (1 - flag))
        found, mistaken = positives.cumsum(), negatives.cumsum()
        if name == "auc" and found[-1] and mistaken[-1]:
            values.append((negatives * (found - positives / 2)).sum() / (found[-1] * mistaken[-1]))
        elif name != "auc" and found[-1]:
            values.append((positives * found / (found + mistaken)).sum() / found[-1])
    return float(np.mean(values)) if values else float("nan")
