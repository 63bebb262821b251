"""What a fitted `Preprocessor` does to a column. Nodes and researchers apply it with the same code."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fedmq.shared.data.spelling import Label, Places, Spelled, name_key
from fedmq.shared.data.table import DATE, FLOAT, TEXT, Series, Table
from fedmq.shared.errors import DataError, require
from fedmq.shared.serde.messages import Column
from fedmq.shared.serde.tensors import Array

_LARGEST = 1e30


@dataclass(frozen=True)
class Recipe:
    """By column: what takes a missing value's place, then either its mean and deviation or its categories."""

    fill: dict[str, Label] = field(default_factory=dict)
    scale: dict[str, Sequence[float]] = field(default_factory=dict)
    categories: dict[str, Sequence[Label]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        numbers = [value for value in self.fill.values() if not isinstance(value, str)]
        sound = np.isfinite([*numbers, *(number for pair in self.scale.values() for number in pair)]).all()
        require(sound and all(deviation > 0 for _, deviation in self.scale.values()), "A preprocessor is malformed.")

    def stored(self) -> dict[str, object]:
        return {"fill": self.fill, "scale": self.scale, "categories": self.categories}

    @cached_property
    def _spelled(self) -> tuple[Spelled[Label], Spelled[Sequence[float]], Spelled[Sequence[Label]]]:
        return Spelled(self.fill), Spelled(self.scale), Spelled(self.categories)

    @cached_property
    def _origins(self) -> Spelled[str]:
        return Spelled({dummy: name for name in self.categories for dummy in self._dummies(name)})

    def origin(self, name: str) -> str:
        """The column that an indicator is made of. Any other is its own."""
        return self._origins.get(name, name)

    def require_no_clash(self, columns: Iterable[str]) -> None:
        """No indicator may take the name of another of these columns, or of another indicator."""
        encoded = self._spelled[2]
        origins = []
        for name in columns:
            if name in encoded:
                origins += [(dummy, f"a category of {name!r}") for dummy in self._dummies(encoded.own(name))]
            else:
                origins.append((name, "a column"))
        require_distinct(origins)

    def columns(self, columns: Sequence[Column]) -> tuple[Column, ...]:
        """A cohort's columns, as they are afterwards."""
        _, scaled, encoded = self._spelled
        return tuple(
            Column(name, FLOAT if old.name in encoded or old.name in scaled else old.type)
            for old in columns
            for name in (self._dummies(encoded.own(old.name)) if old.name in encoded else [old.name])
        )

    def apply(self, name: str, values: Array) -> Iterator[tuple[str, Array]]:
        """Text is an array of objects, with None where it is missing. What needs nothing is yielded as it is."""
        fill, scale, categories = self._spelled
        if name in categories:
            numbers = Places(categories[name])
            given = [None if label != label else label for label in values.tolist()]
            known = {isinstance(label, str) for label in categories[name]}
            if known and {isinstance(label, str) for label in set(given) - {None}} - known:
                kind = "text" if True in known else "numbers"
                raise DataError(f"The column {name!r} must hold {kind} to be one-hot encoded, as it did in the fit.")
            labels = [fill.get(name) if label is None else label for label in given]
            found = {label: numbers.get(label, -1) for label in set(labels)}
            codes = np.array([found[label] for label in labels], np.int64)
            for number, dummy in enumerate(self._dummies(categories.own(name))):
                yield dummy, (codes == number).astype(np.float32)
            return
        if values.dtype.kind in "OM" and (name in scale or name in fill):
            raise DataError(f"The column {name!r} must hold numbers, to be standardised or imputed.")
        if name in fill and np.isnan(values).any():
            values = np.where(np.isnan(values), fill[name], values)
        if name in scale:  # An overflow would be an error that tells a researcher where the largest value lies.
            with np.errstate(over="ignore"):
                values = ((values.astype(np.float64) - scale[name][0]) / scale[name][1]).clip(-_LARGEST, _LARGEST)
        yield name, values

    def table(self, table: Table) -> Table:
        table.require([*self.scale, *self.categories])
        self.require_no_clash(table.columns)
        touched, columns = Spelled(dict.fromkeys([*self.fill, *self.scale, *self.categories])), {}
        for name, series in table.columns.items():
            if name not in touched:
                columns[name] = series
                continue
            plain = series.plain(np.arange(table.rows)) if series.type in (TEXT, DATE) else series.values
            columns |= {
                new: series if values is plain else Series(FLOAT, values) for new, values in self.apply(name, plain)
            }
        return replace(table, columns=columns)

    def _dummies(self, name: str) -> list[str]:
        return [dummy_name(name, label) for label in self.categories[name]]


def dummy_name(column: str, label: Label) -> str:
    return f"{column}_{int(label) if isinstance(label, float) and label.is_integer() else label}"


def require_distinct(origins: Iterable[tuple[str, str]]) -> None:
    """`origins` has each name with what it stands for. Names of one origin may differ in their case alone."""
    seen: dict[object, str] = {}
    for name, origin in origins:
        if (other := seen.setdefault(name_key(name), origin)) != origin:
            raise DataError(
                f"{name!r} would name both {other} and {origin}. Leave one out, or have the owners rename a column, "
                "with `fedmq node dataset update NAME --rename OLD=NEW`."
            )
