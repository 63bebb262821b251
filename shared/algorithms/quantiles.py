"""Quantiles as NumPy has them: interpolated, or with weights the inverse of the distribution function.

Where counts are pooled they are exact, and only they are released. In the clear each node gives the finest histogram
that its min_cell allows, and the result says how far off it can be.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd

from fedmq.shared import checks
from fedmq.shared.algorithms.crosstab import index_of
from fedmq.shared.algorithms.factors import Factor, complete
from fedmq.shared.algorithms.groups import Grouping, grouping
from fedmq.shared.algorithms.order_statistics import Ranks, Sorted
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep, Vector
from fedmq.shared.data.schema import Names, names
from fedmq.shared.errors import ConfigError, PolicyError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

MAX_QUANTILES = 5_000  # in one call, over all columns and groups
MAX_BINS = 1_000  # in one node's histogram of one column
_MASS = 2**30  # of a row of the usual weight
_POINTS = 8  # that stand for one bin


@dataclass(frozen=True)
class _Samples(TableStep):
    """A sample is one column's values in one group. Only the rows count in which all that it `needs` is defined."""

    columns: Sequence[str]
    grouping: Grouping
    needs: Sequence[Factor]

    def groups(self, rows: Rows, gate: Gate) -> list[Rows]:
        for column in self.columns:
            rows.require_genuine(column)
        return self.grouping.split(complete(rows, self.needs, gate), gate)


@dataclass(frozen=True)
class _Sample:
    """`lowest` and `highest` have a value for each of the min_cell patients at that end."""

    parts: Sequence[Sorted]
    patients: int
    lowest: Array
    highest: Array


@dataclass(frozen=True)
class Quantiles(_Samples):
    """By column, group and `q`. With `overall`, all groups together come last. `usual_weight` sets the precision."""

    name = "quantiles"
    q: Vector
    overall: bool
    usual_weight: float

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        gate.require_pooling("quantile", "Leave out secure=True")
        shape = len(self.columns), len(self.grouping.groups) + self.overall, len(self.q)
        sound = ((self.q >= 0) & (self.q <= 1)).all() and self.usual_weight > 0
        require(sound and 0 < math.prod(shape) <= MAX_QUANTILES, "A step asks for impossible quantiles.")
        groups, least = self.groups(rows, gate), gate.thresholds.min_cell
        key = repr((self.columns, self.grouping, self.needs, self.overall, self.usual_weight, least))
        samples = rows.remembered("quantiles", key, lambda: list(self._samples(rows, groups, least)))
        ranks = Ranks([sample.parts for sample in samples], gate)
        masses = np.array(ranks.masses)[:, None]
        places = _places(masses, self.q, bool(self.grouping.weights))
        below, above = np.floor(places).astype(np.int64), np.ceil(places).astype(np.int64)
        low, high = np.split(ranks.values(np.hstack([below, above])), 2, axis=1)
        counts = [
            [(one.lowest <= lows[:, None]).sum(axis=1), (one.highest >= highs[:, None]).sum(axis=1)]
            for one, lows, highs in zip(samples, low, high, strict=True)
        ]
        allowed = gate.passes(counts, lambda counts: (counts >= least).all(axis=1))
        allowed = allowed & gate.passes([[one.patients] for one in samples], gate.fit_for_sums)
        allowed &= (below + 1 >= least) & (masses - above >= least)
        values = np.where(allowed, low + (high - low) * (places - below), 0.0)
        found = {"values": values, "given": allowed, "withheld": ~allowed & (masses > 0)}
        return {name: gate.once(array.reshape(shape)) for name, array in found.items()}

    def _samples(self, rows: Rows, groups: list[Rows], least: int) -> Iterator[_Sample]:
        for column in self.columns:
            present = [group.present(column) for group in groups]
            parts = [Sorted(one.numbers(column), self._masses(one)) for one in present]
            yield from (_sample([part], one, column, least) for part, one in zip(parts, present, strict=True))
            if self.overall:
                members = np.concatenate([one.indices for one in present])
                yield _sample(parts, rows[np.searchsorted(rows.indices, members)], column, least)

    def _masses(self, rows: Rows) -> Array | None:
        if not self.grouping.weights:
            return None
        return (self.grouping.weights_of(rows) / self.usual_weight * _MASS).round().clip(1, 2**60).astype(np.int64)


def _sample(parts: Sequence[Sorted], rows: Rows, column: str, least: int) -> _Sample:
    values = rows.numbers(column)
    lowest, highest = (sign * np.sort(rows.patients.largest(sign * values))[-least:] for sign in (-1, 1))
    return _Sample(parts, rows.patients.count(), lowest, highest)


def _places(masses: Array, q: Array, weighted: bool) -> Array:
    """The rank of each quantile, counted from 0. One between two rows is interpolated."""
    return np.maximum(np.ceil(masses * q) - 1 if weighted else (masses - 1) * q, 0)


@dataclass(frozen=True)
class FinestHistograms(_Samples):
    """For each sample, at most so many `bins`: the lowest and the highest value that each could hold, and its weight.

    A bin of one value has that value at both ends. Any other begins at a round number, and the outer ones are open.
    """

    name = "finest-histograms"
    bins: int

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        require(not gate.secure and 0 < self.bins <= MAX_BINS, "A node's own histogram cannot be asked for like this.")
        groups, found = self.groups(rows, gate), {}
        for at, column in enumerate(self.columns):
            for number, group in enumerate(groups):
                present = group.present(column)
                if gate.fit_for_sums(patients := np.array(present.patients.count())) and gate.fit_for_cells(patients):
                    found[f"{at} {number}"] = self._histogram(present, column, gate)
        return found

    def _histogram(self, rows: Rows, column: str, gate: Gate) -> Array:
        rows = rows[np.argsort(rows.numbers(column), kind="stable")]
        values, weights, bins = rows.numbers(column), self.grouping.weights_of(rows), []
        for run in rows.patients.runs(values, gate.thresholds.min_cell, self.bins):
            low, high = values[run.start], values[run.stop - 1]
            if low < high:
                low = _roundest(values[run.start - 1], low) if run.start else -np.inf
                high = _roundest(high, values[run.stop]) if run.stop < len(values) else np.inf
            bins.append([low, high, weights[run].sum()])
        return np.array(bins, np.float64).reshape(-1, 3)


def _roundest(after: float, most: float) -> float:
    """The number with the fewest digits in a gap between two values. It is what an edge of a histogram would show."""
    middle = after / 2 + most / 2
    candidates = (0.0, *(float(f"{near:.{digits}e}") for digits in range(17) for near in (middle, most)))
    return next(candidate for candidate in candidates if after < candidate <= most)


@dataclass(frozen=True)
class Found:
    """By column, group and q. The pooled quantile lies within `errors` of `values`, which are NaN if `withheld`."""

    values: Array
    errors: Array
    withheld: Array


def found_quantiles(
    nodes: Nodes,
    columns: Sequence[str],
    q: Sequence[float],
    groups: Grouping,
    *,
    needs: Sequence[Factor] = (),
    overall: bool = False,
    usual_weight: float = 1.0,
) -> Found:
    shape = len(columns), len(groups.groups) + overall, len(q)
    if not 0 < math.prod(shape) <= MAX_QUANTILES:
        raise ConfigError(f"One call gives 1 to {MAX_QUANTILES:,} quantiles, over all of its columns and groups.")
    nodes, shares = nodes.pooled_or_clear(), np.array(q, np.float64)
    if nodes.is_secure or len(nodes.schema.datasets) == 1:
        sums = nodes.sum(Quantiles(list(columns), groups, list(needs), shares, overall, usual_weight))
        return Found(np.where(sums["given"], sums["values"], np.nan), np.zeros(shape), sums["withheld"] > 0)
    parts = nodes.parts(FinestHistograms(list(columns), groups, list(needs), MAX_BINS)).values()
    found = Found(np.full(shape, np.nan), np.zeros(shape), np.ones(shape, bool))
    for at, number in np.ndindex(shape[:2]):
        members = [number] if number < len(groups.groups) else range(len(groups.groups))
        histograms = [part[key] for part in parts for member in members if (key := f"{at} {member}") in part]
        if len(histograms) == len(parts) * len(members):
            values, errors = from_bins(np.concatenate(histograms), shares, bool(groups.weights))
            known = np.isfinite(errors)
            found.values[at, number, known], found.errors[at, number, known] = values[known], errors[known]
            found.withheld[at, number] = ~known
    return found


def from_bins(bins: Array, q: Array, weighted: bool) -> tuple[Array, Array]:
    """The quantiles if each bin is filled evenly, and how far they would move if its values all lay at one end."""
    if not len(bins):
        return np.full(len(q), np.nan), np.zeros(len(q))
    low, high, masses = bins.T
    inner_low, inner_high = np.where(np.isinf(low), high, low), np.where(np.isinf(high), low, high)
    with np.errstate(invalid="ignore"):
        points = inner_low[:, None] + (inner_high - inner_low)[:, None] * (np.arange(_POINTS) + 0.5) / _POINTS
        least, most = (_of_points(ends, masses, q, weighted) for ends in (low, high))
        values = _of_points(points.ravel(), np.repeat(masses / _POINTS, _POINTS), q, weighted)
        return values, np.maximum(values - least, most - values)


def _of_points(points: Array, masses: Array, q: Array, weighted: bool) -> Array:
    order = np.argsort(points, kind="stable")
    points, through = points[order], masses[order].cumsum()

    def reaching(mass: Array) -> Array:
        return points[np.searchsorted(through, mass).clip(max=len(points) - 1)]

    if weighted:
        return reaching(q * through[-1])
    places = (through[-1] - 1) * q
    low, high = reaching(np.floor(places) + 0.5), reaching(np.ceil(places) + 0.5)
    return low + (high - low) * (places % 1)


def quantiles(nodes: Nodes, columns: Names, q: float | Sequence[float], by: str | None) -> pd.DataFrame:
    chosen, shares = names(columns), [q] if isinstance(q, Real | str) else list(q)  # type: ignore[arg-type]
    for share in shares:
        checks.number("q", share, lambda share: 0 <= share <= 1, "a share from 0 to 1, or several")
    nodes.schema.require_numeric(*chosen)
    found = found_quantiles(nodes, chosen, shares, groups := grouping(nodes, by))  # type: ignore[arg-type]
    if withheld := [column for column, mask in zip(chosen, found.withheld, strict=True) if mask.any()]:
        raise PolicyError(
            f"A quantile of {listed(map(repr, withheld))} would lie within min_cell patients of an end, or fewer "
            "patients than min_rows have a value. Ask for a `q` nearer to 0.5, or use broader groups."
        )
    errors = {column: float(error.max()) for column, error in zip(chosen, found.errors, strict=True) if error.any()}
    remark = f"from bins: {listed(f'{column} ± {error:.2g}' for column, error in errors.items())}" if errors else None
    table = groups.frame(found.values.transpose(1, 2, 0), pd.Index(shares, np.float64), index_of(chosen, remark))
    table.attrs["errors"] = errors
    return table
