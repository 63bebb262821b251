"""Asking every node of a cohort for the same sums, and adding them up."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmq.researcher.cohort import Entry
from fedmq.shared.data import spelling
from fedmq.shared.data.table import BOOLEAN, FLOAT, INTEGER
from fedmq.shared.errors import ConfigError, DataError, ProtocolError
from fedmq.shared.serde.messages import Statistic
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

Sums = Mapping[str, Any]  # arrays, and Counters whose keys are tuples of labels
NUMERIC = (INTEGER, FLOAT, BOOLEAN)


@dataclass(frozen=True)
class Pool:
    """`ask` gives each node's sums, or under secure aggregation only their total."""

    entries: Sequence[Entry]
    ask: Callable[[Statistic], Mapping[str, Sums]]

    def sum(self, statistic: str, **arguments: Any) -> Sums:
        parts = self.ask(Statistic(statistic, arguments))
        try:
            first, *_ = sums = [parts[node] for node in sorted(parts)]
            return {name: _added([one[name] for one in sums], "" not in parts) for name in first}
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ProtocolError(f"The sums from {listed(parts)} do not fit together: {error!r}.") from error

    def types(self, column: str) -> set[str]:
        """Raises, naming the node, if one lacks the column."""
        if not isinstance(column, str):
            raise ConfigError(f"A column is given by its name, not as {column!r}.")
        for entry in self.entries:
            if column not in spelling.Spelled(entry.columns):
                message = f"The dataset has no column {column!r}. Its columns: {listed(entry.columns, 30)}."
                raise DataError(message, node=entry.node)
        return {spelling.Spelled(entry.columns)[column] for entry in self.entries}

    def is_numeric(self, column: str) -> bool:
        return self.types(column) <= set(NUMERIC)

    def numeric_columns(self) -> list[str]:
        """Those that every node has as numbers, without identifiers."""
        sites = [(spelling.Spelled(entry.columns), {entry.identifier, *entry._unsettled}) for entry in self.entries]
        return [
            name
            for name in self.entries[0].columns
            if all(columns.get(name) in NUMERIC and columns.own(name) not in personal for columns, personal in sites)
        ]

    def moments(self, columns: Sequence[str]) -> tuple[Array, Array, Array, Array]:
        """Counts, missing values, means, and sums of squares around those."""
        for column in columns:
            self.types(column)
        means = np.zeros(len(columns))
        with np.errstate(all="ignore"):
            for _ in range(2):
                sums = self.sum("moments", columns=list(columns), centres=np.nan_to_num(means).tolist())
                means = np.nan_to_num(means) + (shift := sums["sum"] / sums["count"])
        return sums["count"], sums["missing"], means, np.maximum(sums["squares"] - sums["count"] * shift**2, 0)

    def categories(self, columns: Sequence[str], complete: Sequence[str] = ()) -> dict[str, list[Any]]:
        cells = self.sum("categories", columns=list(columns), complete=list(complete))["cells"] if columns else ()
        return {name: self.labels(name, (label for column, label in cells if column == name)) for name in columns}

    def labels(self, column: str, found: Iterable[Any]) -> list[Any]:
        """Distinct and in order. One site's 1 and another's "1" would pass for two, so such a mix is refused."""
        distinct = set(found)
        if len({isinstance(label, str) for label in distinct}) > 1:
            kinds = listed(f"{spelling.Spelled(entry.columns)[column]} on {entry.node}" for entry in self.entries)
            raise DataError(
                f"{column!r} is {kinds}, so its labels do not match. The sites must write them alike, and an owner "
                f"keeps numbers as text with `fedmq node dataset update NAME --text {column}`."
            )
        return sorted(distinct)


def names(given: str | Sequence[str] | None) -> list[str]:
    if not isinstance(given, Iterable | None):
        raise ConfigError(f"Columns are given by a name or a list of names, not as {given!r}.")
    return [given] if isinstance(given, str) else list(dict.fromkeys(given if given is not None else ()))


def _added(parts: list[Any], by_node: bool) -> Any:
    if not isinstance(parts[0], Counter):
        if not np.isfinite(stacked := np.stack(parts)).all():
            raise DataError("The sums are too large for floating-point numbers. Rescale the columns.")
        return np.apply_along_axis(math.fsum, 0, stacked) if stacked.size else parts[0]
    width = max((len(key) for part in parts for key in part), default=0)
    # A secure total does not say which spellings one node has side by side, so each key counts as a site.
    sites = parts if by_node else [[key] for key in sorted(parts[0], key=lambda key: (-parts[0][key], repr(key)))]
    spelled = [spelling.agreed([key[at] for key in site] for site in sites) for at in range(width)]
    total = Counter[tuple[Any, ...]]()
    for part in parts:
        for key, count in part.items():
            total[tuple(spelled[at][label] for at, label in enumerate(key))] += count
    return total
