"""What differs between the sites' exports in a way that their patients would not explain.

Sites treat different patients, so a shift of a mean, or a label that one lacks, is no finding. A finding has the shape
of a mistake: a whole distribution that is another's times a factor, or one label in the place of another.
"""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedmq.shared.algorithms import quantiles
from fedmq.shared.algorithms.categories import name_labels, read_labels
from fedmq.shared.algorithms.groups import ONE_GROUP
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep
from fedmq.shared.data import spelling
from fedmq.shared.data.schema import NUMERIC, Names, NodeDataset, names
from fedmq.shared.data.spelling import Label, label_key
from fedmq.shared.data.table import DATE, TEXT, no_such_column
from fedmq.shared.errors import DataError, PolicyError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import inert, listed

_NINES = [sign * (10**digits - 1) for digits in range(1, 7) for sign in (1, -1)]
_CODES = np.array([*_NINES, 0, -1, -2, -7, -8, -88, 77, 88, 97, 98, 777, 888, 997, 998, 8888, 9998, 99.9, 999.9])
_DAYS = ("0001-01-01", "1753-01-01", "1800-01-01", "1899-12-30", "1900-01-01", "1960-01-01", "1970-01-01")
_DAYS_AS_CODES = np.array([*_DAYS, "2099-12-31", "2999-12-31", "9999-01-01", "9999-12-31"], "datetime64[D]")
_MOST_LABELS, _MOST_VALUES, _BINS = 50, 6, 40  # labels that are compared; numbers that count as labels; in a histogram
_Q = np.array([0.1, 0.25, 0.5, 0.75, 0.9])
_NUMERAL = r"\d+|\b[ivx]+[abc]?\b|\b[a-z]\b|[-+]$"
_Finding = tuple[str, str]  # a node, and what was found there


@dataclass(frozen=True)
class Profile(TableStep):
    """For each column: its gaps, its labels or a coarse histogram, and which of the usual codes stand apart in it."""

    name = "profile"
    columns: Sequence[str]

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        require(not gate.secure, "A profile is of one node.")
        least, sums, labelled = gate.thresholds.min_cell, {"rows": np.array(len(rows))}, {}
        for at, column in enumerate(self.columns):
            rows.table.require([column])
            series = rows.table.columns[column]
            if series.values.ndim > 1 or rows.table.columns.own(column) in rows.table.paths:
                continue
            rows.table.require_impersonal(column, "there are no statistics of it")
            present = rows.present(column)
            sums[f"missing {at}"] = np.array(len(rows) - len(present))
            if present.patients.count() < max(gate.thresholds.min_rows, least):
                continue
            if series.type == DATE:
                sums[f"days {at}"] = _days_standing_apart(present, column, least)
                continue
            if series.type != TEXT:
                present = present[np.isfinite(present.floats(column))]
                sums[f"codes {at}"] = codes = _standing_apart(present, column, least)
                present = present[~np.isin(present.floats(column), _CODES[codes].astype(series.values.dtype))]
            numbers, labels = present.labels(column) if _has_few_values(present, column) else (np.zeros(0), [])
            if labels:
                patients = present.patients.by_cell(numbers, len(labels))
                labelled[str(at)] = dict(zip(labels, patients.tolist(), strict=True))
                sums[f"all named {at}"] = np.array(patients.min() >= least)
            elif series.type != TEXT and (rows.any_expression or not rows.is_derived(column)):
                found = quantiles.FinestHistograms([column], ONE_GROUP, (), _BINS).sums(present, gate)
                sums |= {f"bins {at}": bins for bins in found.values()}
        return {**sums, **name_labels(labelled, {}, gate, least)}


def _has_few_values(rows: Rows, column: str) -> bool:
    series = rows.table.columns[column]
    return len(np.unique(series.values[rows.indices])) <= (_MOST_LABELS if series.type == TEXT else _MOST_VALUES)


def _standing_apart(rows: Rows, column: str, least: int) -> Array:
    """Which of the codes min_cell patients have, far from all the other values."""
    values = rows.floats(column)
    own = _CODES.astype(np.float32) if rows.table.columns[column].values.dtype == np.float32 else _CODES
    has = np.array([rows.patients[values == code].count() >= least for code in own])
    apart = np.zeros(len(own), bool)
    for at in np.flatnonzero(has):
        code = own[at]
        others = values[(values != code) & ~np.isin(values, own[abs(own) >= max(abs(code), 77) * 0.75])]
        if len(others) < 2 * least or (distinct := len(np.unique(others))) < 2:
            continue
        lowest, low, high, highest = np.quantile(others, [0.01, 0.25, 0.75, 0.99])
        if code > 0:
            apart[at] = code > highest + (highest - lowest)
        elif code == 0:
            apart[at] = distinct > _MOST_VALUES and lowest > high - low
        else:
            is_signless = lowest >= 0 and (distinct > _MOST_VALUES or code < -2)
            apart[at] = is_signless or code < lowest - 3 * (highest - lowest)
    return apart


def _days_standing_apart(rows: Rows, column: str, least: int) -> Array:
    """Which of the days that programs write for none min_cell patients have, a year beyond nearly all the others."""
    times, codes = rows.table.columns[column].values[rows.indices], _DAYS_AS_CODES.astype(np.int64)
    days = np.round(times / 86_400e6)  # which makes up for a zone
    if len(others := days[~np.isin(days, codes)]) < 2 * least:
        return np.zeros(len(codes), bool)
    lowest, highest = np.quantile(others, [0.01, 0.99])
    has = np.array([rows.patients[days == code].count() >= least for code in codes])
    return has & ((codes < lowest - 365) | (codes > highest + 365))


@dataclass(frozen=True)
class _Seen:
    """One column at one node. `quantiles` are those of `_Q`. If it `has_no_others`, no label is too rare to name."""

    rows: int
    missing: int
    codes: list[str]
    labels: Sequence[Label]
    has_no_others: bool
    quantiles: Array | None


def compare_sites(nodes: Nodes, columns: Names | None) -> pd.DataFrame:
    """The nodes that give no figures of their own are in the frame's `attrs["not compared"]`."""
    datasets = nodes.schema.datasets
    every = list(dict.fromkeys(spelling.agreed_names(one.columns for one in datasets).values()))
    chosen = [name for name in every if not _is_personal(name, datasets)] if columns is None else names(columns)
    if absent := [name for name in chosen if not any(name in one.types for one in datasets)]:
        raise DataError(no_such_column(absent, every))
    if personal := [name for name in chosen if _is_personal(name, datasets)]:
        raise PolicyError(f"{personal[0]!r} identifies patients, so there are no statistics of it.")
    seen, refusing = {name: dict[str, _Seen]() for name in chosen}, []
    for dataset, alone in zip(datasets, nodes.each().values(), strict=True):
        own = [name for name in chosen if name in dataset.types]
        try:
            [sums] = alone.parts(Profile(own)).values()
        except PolicyError:
            refusing.append(dataset.node)
            continue
        for name, one in _read(sums, own):
            seen[name][dataset.node] = one
    findings = [
        (inert(name), node, inert(words)) for name in chosen for node, words in _findings(name, datasets, seen[name])
    ]
    table = pd.DataFrame(findings, columns=["column", "node", "finding"])
    table.attrs["not compared"] = refusing
    return table


def _is_personal(name: str, datasets: Sequence[NodeDataset]) -> bool:
    return any(one.types.own(name) in (one.identifier, *one.unsettled) for one in datasets)


def _read(sums: Sums, columns: Sequence[str]) -> Iterator[tuple[str, _Seen]]:
    labels = read_labels([sums]).levels
    for at, name in enumerate(columns):
        if f"missing {at}" in sums:
            bins = sums.get(f"bins {at}", np.zeros((0, 3)))
            found = quantiles.from_bins(bins, _Q, weighted=False)[0]
            codes = [f"{code:g}" for code in _CODES[np.flatnonzero(sums.get(f"codes {at}", ()))]]
            days = [str(day) for day in _DAYS_AS_CODES[np.flatnonzero(sums.get(f"days {at}", ()))]]
            seen = _Seen(
                rows=int(sums["rows"]),
                missing=int(sums[f"missing {at}"]),
                codes=codes + days,
                labels=labels.get(str(at), ()),
                has_no_others=bool(sums.get(f"all named {at}")),
                quantiles=found if np.isfinite(found).all() else None,
            )
            yield name, seen


def _findings(name: str, datasets: Sequence[NodeDataset], seen: Mapping[str, _Seen]) -> Iterator[_Finding]:
    having = [one for one in datasets if name in one.types]
    if 2 * len(having) >= len(datasets):
        yield from ((one.node, "It lacks this column.") for one in datasets if name not in one.types)
    filled = [one for one in having if one.node not in seen or seen[one.node].missing < seen[one.node].rows]
    kinds = {one.node: "numbers" if one.types[name] in NUMERIC else one.types[name] for one in filled}
    sizes = Counter[str]()
    for one in filled:
        sizes[kinds[one.node]] += 2**40 + one.rows  # The most sites decide, and then the most rows.
    usual = max(sizes, key=sizes.__getitem__, default="")
    for node, kind in kinds.items():
        if kind != usual:
            yield node, f"It has another type: {kind} here, and {usual} elsewhere."
    alike = {node: one for node, one in seen.items() if kinds.get(node) == usual}
    yield from sorted([*_codes(alike), *_units(alike), *_labels(alike), *_missing(seen)])


def _odd_ones(seen: Mapping[str, _Seen], differ: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, str]]:
    """Each node that differs from more nodes than it agrees with, and the largest of those. Rows settle a tie."""

    def support(nodes: Sequence[str]) -> tuple[int, int, list[str]]:
        return len(nodes), sum(seen[node].rows for node in nodes), sorted(nodes)

    for node, others in differ.items():
        if others and support(others) > support([one for one in differ if one not in others]):
            yield node, max(others, key=lambda other: seen[other].rows)


def _codes(seen: Mapping[str, _Seen]) -> Iterator[_Finding]:
    """A zero that stands apart at every site is likelier to be a true one."""
    for node, one in seen.items():
        for code in one.codes:
            if code != "0" or not all(code in other.codes for other in seen.values()):
                yield node, f"{code} lies far from its other values, and may be a code for a missing one."


def _units(seen: Mapping[str, _Seen]) -> Iterator[_Finding]:
    found = {node: one.quantiles for node, one in seen.items() if one.quantiles is not None}
    differ = {node: [other for other in found if _is_rescaled(found[node], found[other])] for node in found}
    for node, other in _odd_ones(seen, differ):
        own, usual = found[node][2], found[other][2]
        factor = f"{own / usual:.3g} times" if own > usual else f"1/{usual / own:.3g} of"
        yield node, f"It may be in other units: its median of about {own:.3g} is {factor} that at {other}, {usual:.3g}."
    for node, one in seen.items():
        if len(one.labels) == 1 and 2 * len(found) >= len(seen):
            yield node, f"It is {one.labels[0]} in nearly every row, and varies elsewhere."


def _is_rescaled(a: Array, b: Array) -> bool:
    """Whether the two hardly overlap, and one has the shape of the other times a factor."""
    small, large = (a, b) if a[2] < b[2] else (b, a)
    if small[2] <= 0:
        return False
    factor, spreads = large[2] / small[2], (large[4] - large[0], small[4] - small[0])
    if abs(large[2] - (1.8 * small[2] + 32)) < 4 and 34 < small[2] < 42:  # a body's temperature in °F and in °C
        return True
    # Units may also have another zero, as HbA1c's do. Older or sicker patients vary less for their size, not more.
    is_same_shape = spreads[1] > 0 and 1 / 1.5 < spreads[0] / spreads[1] / factor < 2
    is_apart = small[4] < large[0] or (factor > 6 and small[3] < large[1])
    return bool(is_apart and (factor > 20 or (factor > 1.9 and is_same_shape)))


def _labels(seen: Mapping[str, _Seen]) -> Iterator[_Finding]:
    """Where most sites share no label with any other, the column names their own wards or doctors."""
    found = {node: one.labels for node, one in seen.items() if one.labels}
    keys = {node: set(map(label_key, labels)) for node, labels in found.items()}
    sites = Counter(key for own in keys.values() for key in own)
    if all(len(own) == 1 for own in keys.values()) or (len(found) > 2 and max(sites.values()) == 1):
        return
    pairs = {node: {other: _replaced(seen[node], seen[other], sites) for other in found} for node in found}
    for node, other in _odd_ones(seen, {node: [one for one in own if own[one]] for node, own in pairs.items()}):
        own, theirs = pairs[node][other] or ((), ())
        is_same = set(map(label_key, own)) == set(map(label_key, theirs))
        effect = " They count as the same label." if is_same else ""
        yield (
            node,
            f"It has the labels {listed(map(repr, own))}, where {other} has {listed(map(repr, theirs))}.{effect}",
        )
    for node, labels in found.items():
        for label in (label for label in labels if sites[label_key(label)] == 1):
            if twin := next((one for one in labels if sites[label_key(one)] > 1 and _is_misspelt(label, one)), None):
                yield node, f"It has the label {label!r}, which may be another spelling of {twin!r}."


def _replaced(here: _Seen, there: _Seen, sites: Counter[object]) -> tuple[list[Label], ...] | None:
    """The labels that only one of the two has, if they look as if they stood for each other."""
    own, theirs = here.labels, there.labels
    extra, lacking = [one for one in own if one not in theirs], [one for one in theirs if one not in own]
    alike = [(a, b) for a in extra for b in lacking if label_key(a) == label_key(b) or _is_misspelt(a, b)]
    # Where nobody at all has the other's word, even one is suspect. A site may well lack a stage or a grade.
    are_words = here.has_no_others and there.has_no_others and all(map(_is_word, [*extra, *lacking]))
    is_recoded = len(extra) == len(lacking) and (5 if are_words else 2) * len(extra) >= len(own) > 1
    if is_recoded and any(
        all(sites[label_key(one)] == 1 for one in side) or len(extra) == len(own) for side in (extra, lacking)
    ):
        return extra, lacking
    return tuple(list(dict.fromkeys(side)) for side in zip(*alike, strict=True)) or None


def _is_word(label: Label) -> bool:
    return isinstance(label, str) and not re.search(_NUMERAL, label.casefold())


def _is_misspelt(first: Label, second: Label) -> bool:
    """Labels that differ in a number, such as stage II and stage III, are different."""
    if not isinstance(first, str) or not isinstance(second, str):
        return False
    a, b = first.casefold(), second.casefold()
    numbers = [re.findall(f"{_NUMERAL}|^(?:non|un|in|fe|hyper|hypo)", text) for text in (a, b)]
    if min(len(a), len(b)) <= 2:
        return a.isalpha() and b.isalpha() and max(len(a), len(b)) > 3 and (a.startswith(b) or b.startswith(a))
    return numbers[0] == numbers[1] and difflib.SequenceMatcher(None, a, b).ratio() >= 0.8


def _missing(seen: Mapping[str, _Seen]) -> Iterator[_Finding]:
    shares = {node: one.missing / one.rows for node, one in seen.items()}
    for node, share in shares.items():
        usual = np.median([other for name, other in shares.items() if name != node] or [share])
        if share - usual > max(0.25, 4 * np.sqrt(usual * (1 - usual) / seen[node].rows)):
            yield node, f"It is missing in {share:.0%} of its rows, and in {usual:.0%} elsewhere."
