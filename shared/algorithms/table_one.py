"""The first table of a clinical paper: who was in each group, with standardised differences and tests."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc

from fedmq.shared.algorithms import describe
from fedmq.shared.algorithms.categories import Levels, TooManyLabels, categories
from fedmq.shared.algorithms.crosstab import MAX_CELLS, Cells, index_of
from fedmq.shared.algorithms.describe import Summary
from fedmq.shared.algorithms.groups import Grouping, grouping
from fedmq.shared.algorithms.quantiles import found_quantiles
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep
from fedmq.shared.data.schema import Names, names
from fedmq.shared.data.spelling import Label, Spelled
from fedmq.shared.data.table import BOOLEAN, DATE, FLOAT, INTEGER
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

MAX_LEVELS = 100
_OVERALL, _WITHHELD = "Overall", "withheld"


@dataclass(frozen=True)
class Frequencies(TableStep):
    """Each group's rows and weight. For each column, the weight by group and level, and the gaps, unless withheld."""

    name = "frequencies"
    levels: Levels
    grouping: Grouping

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        if sum(map(len, self.levels.values())) * len(self.grouping.groups) > MAX_CELLS:
            raise DataError(f"The table would have more than {MAX_CELLS:,} cells.")
        groups = self.grouping.split(rows, gate)
        sums = {
            "rows": np.array([len(group) for group in groups], np.int64),
            "weights": np.array([self.grouping.weights_of(group).sum() for group in groups], np.float64),
            "dropped": np.array(len(rows) - sum(map(len, groups))),
        }

        def has_no_small_cell(counts: Array) -> bool:
            return bool(gate.fit_for_cells(counts[:, :-1]).all() and not counts[:, -1].any())

        for at, (column, levels) in enumerate(self.levels.items()):
            present = [group.present(column) for group in groups]
            cells = [Cells(one, [one.numbered(column, levels)], [len(levels)]) for one in present]
            allowed = gate.passes([[*one.patients, one.unlisted] for one in cells], has_no_small_cell)
            weights = [table.total(self.grouping.weights_of(one)) for table, one in zip(cells, present, strict=True)]
            sums[f"weights {at}"] = np.where(allowed, weights, 0.0)
            sums[f"missing {at}"] = (sums["rows"] - list(map(len, present))) * allowed
            sums[f"withheld {at}"] = ~allowed
        return sums


@dataclass(frozen=True)
class _Line:
    """`cells` has the overall figure first."""

    label: str
    cells: Sequence[str]
    difference: float = math.nan
    p_value: float = math.nan


@dataclass
class _Remarks:
    withheld: list[str] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)


def table_one(nodes: Nodes, columns: Names, by: str | None, weights: str | None, categorical: Names) -> pd.DataFrame:
    chosen, declared, remarks = names(columns), Spelled(dict.fromkeys(names(categorical))), _Remarks()
    if not chosen or any(name not in Spelled(dict.fromkeys(chosen)) for name in declared):
        raise ConfigError("`table_one` takes at least one column, and `categorical` names some of those.")
    nodes.schema.require(*chosen)
    if dates := [name for name in chosen if DATE in nodes.schema.types(name) and name not in declared]:
        raise DataError(f"{dates[0]!r} is a date. Derive a number from it, such as its year.")
    groups = grouping(nodes, by, weights)
    measured = [name for name in chosen if nodes.schema.types(name) <= {INTEGER, FLOAT} and name not in declared]
    summaries = describe.by_group(nodes, measured, groups) if measured else {}
    flags = [name for name, own in summaries.items() if INTEGER in nodes.schema.types(name) and _is_flag(own)]
    levels = _levels(nodes, [name for name in chosen if name not in measured or name in flags])
    counts = nodes.sum(Frequencies(levels, groups))
    if not counts["rows"].sum():
        raise DataError("No row has a group and a weight.")
    numeric = {name: own for name, own in summaries.items() if name not in flags}
    quartiles = _quartiles(nodes, list(numeric), groups, counts["weights"].sum() / counts["rows"].sum(), remarks)
    lines = list(_sizes(counts, groups))
    for name in chosen:
        at = list(levels).index(name) if name in levels else None
        if name in numeric:
            lines += _of_numbers(name, numeric[name], quartiles[name])
        elif at is not None and not counts[f"withheld {at}"]:
            lines += _of_labels(name, levels[name], counts[f"weights {at}"], counts[f"missing {at}"], bool(weights))
        else:
            lines.append(_Line(f"{name}, with a cell below min_cell", [_WITHHELD] * (len(groups.groups) + 1)))
            remarks.withheld.append(name)
    table = _framed(lines, groups)
    table.attrs |= vars(remarks)
    return table


def _is_flag(groups: Sequence[Summary]) -> bool:
    """Whole numbers have the mean of their squares as their mean only if they are all 0 or 1."""
    whole = Summary.merged(groups)
    return whole.count > 0 and abs(whole.squares / whole.weight + whole.mean**2 - whole.mean) * whole.count < 1e-6


def _levels(nodes: Nodes, columns: Sequence[str]) -> dict[str, Sequence[Label]]:
    labelled = [name for name in columns if nodes.schema.types(name) != {BOOLEAN}]
    try:
        found = categories(nodes, labelled, most=MAX_LEVELS).levels
    except TooManyLabels:
        raise DataError(
            f"One of {', '.join(map(repr, labelled))} has more than {MAX_LEVELS} values. Derive categories from it."
        ) from None
    return {name: found.get(name, (False, True)) for name in columns}


def _quartiles(
    nodes: Nodes, columns: list[str], groups: Grouping, usual_weight: float, remarks: _Remarks
) -> dict[str, list[tuple[Array, bool]]]:
    """For each column, overall and then by group: its three quartiles, and whether they are exact."""
    if not columns:
        return {}
    found = found_quantiles(
        nodes, columns, (0.25, 0.5, 0.75), groups, overall=bool(groups.by), usual_weight=usual_weight
    )
    remarks.errors = {name: float(own.max()) for name, own in zip(columns, found.errors, strict=True) if own.any()}
    order = [-1, *range(len(groups.groups))]
    return {
        name: [(found.values[at, group], not found.errors[at, group].any()) for group in order]
        for at, name in enumerate(columns)
    }


def _sizes(counts: Sums, groups: Grouping) -> Iterator[_Line]:
    yield _Line("n", [f"{rows:,}" for rows in _with_total(counts["rows"])])
    if groups.weights:
        yield _Line("sum of weights", [f"{weight:,.1f}" for weight in _with_total(counts["weights"])])
    if dropped := int(counts["dropped"]):
        yield _Line(f"left out, without {' or '.join(groups.columns)}", [f"{dropped:,}", *[""] * len(groups.groups)])


def _of_numbers(name: str, groups: Sequence[Summary], quartiles: Sequence[tuple[Array, bool]]) -> Iterator[_Line]:
    every = [Summary.merged(groups), *groups]
    deviation = math.sqrt(every[0].variance) if every[0].variance > 0 else abs(every[0].mean)
    decimals = int(np.clip(1 - math.floor(math.log10(deviation)), 1, 12)) if deviation > 0 else 1

    def shown(value: float) -> str:
        return "–" if math.isnan(value) else f"{value:z,.{decimals}f}"

    def of_quartiles(one: Summary, values: Array, is_exact: bool) -> str:
        if np.isnan(values).any():
            return _WITHHELD if one.count else ""
        return f"{'' if is_exact else '≈'}{shown(values[1])} [{shown(values[0])}, {shown(values[2])}]"

    filled = [one for one in groups if one.count > 1]
    with np.errstate(all="ignore"):
        gaps = [
            np.divide(abs(a.mean - b.mean), np.sqrt((a.variance + b.variance) / 2)) if a.mean != b.mean else 0.0
            for a, b in itertools.combinations(filled, 2)
        ]
    means = [f"{shown(one.mean)} ({shown(math.sqrt(one.variance))})" if one.count else "" for one in every]
    yield _Line(f"{name}, mean (SD)", means, _average(gaps), _welch(filled))
    yield _Line(f"{name}, median [IQR]", [of_quartiles(one, *own) for one, own in zip(every, quartiles, strict=True)])
    yield from _gaps(name, np.array([one.missing for one in groups]))


def _of_labels(
    name: str, levels: Sequence[Label], weights: Array, missing: Array, is_weighted: bool
) -> Iterator[_Line]:
    """A share is of the rows that have a value."""
    filled = weights[weights.any(axis=1)][:, weights.any(axis=0)]
    shares = filled / filled.sum(axis=1, keepdims=True)
    gaps = [_distance(a, b) for a, b in itertools.combinations(shares, 2)]
    tests = {"difference": _average(gaps), "p_value": _pearson(filled)}
    for at, level in enumerate(levels):
        parts = zip(_with_total(weights[:, at]), _with_total(weights.sum(axis=1)), strict=True)
        cells = [f"{part:,.{int(is_weighted)}f} ({100 * part / whole:.1f})" if whole else "" for part, whole in parts]
        yield _Line(f"{name} = {level}, n (%)", cells, **({} if at else tests))
    yield from _gaps(name, missing)


def _average(differences: Sequence[float]) -> float:
    """Of all pairs of groups."""
    return sum(differences) / len(differences) if differences else math.nan


def _gaps(name: str, missing: Array) -> Iterator[_Line]:
    if missing.any():
        yield _Line(f"{name}, missing", [f"{count:,}" for count in _with_total(missing)])


def _with_total(by_group: Array) -> list[float]:
    return [by_group.sum().item(), *by_group.tolist()]


def _distance(a: Array, b: Array) -> float:
    """The standardised difference of two groups' shares (Yang and Dalton 2012)."""
    if not (a * b).any():
        return math.inf
    covariance = (np.diag(a) - np.outer(a, a) + np.diag(b) - np.outer(b, b))[1:, 1:] / 2
    return float(np.sqrt((a - b)[1:] @ np.linalg.pinv(covariance) @ (a - b)[1:])) if len(a) > 1 else 0.0


def _pearson(counts: Array) -> float:
    if min(counts.shape) < 2:
        return math.nan
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    return float(chdtrc((len(counts) - 1) * (counts.shape[1] - 1), ((counts - expected) ** 2 / expected).sum()))


def _welch(groups: Sequence[Summary]) -> float:
    """Welch's (1951) test of equal means, which for two groups is his t-test."""
    if len(groups) < 2 or not all(one.variance > 0 for one in groups):
        return math.nan
    sizes, means, variances = np.array([(one.count, one.mean, one.variance) for one in groups]).T
    count, weights = len(groups), sizes / variances
    between = weights @ (means - np.average(means, weights=weights)) ** 2 / (count - 1)
    uneven = ((1 - weights / weights.sum()) ** 2 / (sizes - 1)).sum() / (count**2 - 1)
    return float(fdtrc(count - 1, 1 / (3 * uneven), between / (1 + 2 * (count - 2) * uneven)))


def _framed(lines: Sequence[_Line], groups: Grouping) -> pd.DataFrame:
    """With weights there is no p, since these tests would take the weights for patients."""
    index = index_of(line.label for line in lines)
    if not groups.by:
        return pd.DataFrame({_OVERALL: [line.cells[0] for line in lines]}, index)
    headings = list(map(str, groups.groups))
    if {_OVERALL, "SMD", "p"} & set(headings):
        headings = [f"{groups.by} = {heading}" for heading in headings]
    table = pd.DataFrame([line.cells for line in lines], index, index_of([_OVERALL, *headings], groups.by))
    table["SMD"] = ["" if math.isnan(line.difference) else f"{line.difference:.3f}" for line in lines]
    if not groups.weights:
        table["p"] = [_shown_p(line.p_value) for line in lines]
    return table


def _shown_p(p_value: float) -> str:
    return "" if math.isnan(p_value) else "<0.001" if p_value < 0.001 else f"{p_value:.3f}"
