"""What a researcher knows of a cohort's datasets without asking for any of their values."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

from fedmq.shared.data import spelling
from fedmq.shared.data.table import BOOLEAN, FLOAT, INTEGER, no_such_column
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.serde.messages import Column, Listing, Preparation
from fedmq.shared.text import listed

Names = str | Sequence[str]
NUMERIC = (INTEGER, FLOAT, BOOLEAN)
MOCK_IDENTIFIER = "fedmq identifier"  # in the `attrs` of a made-up DataFrame, so that `simulate` needs no `id`
EMPTY = "The cohort is empty. Check the tags: `federation.datasets()` lists what the owners have opened to you."


@dataclass(frozen=True)
class NodeDataset:
    """One node's dataset in a cohort.

    `columns` maps each name to its type, and `descriptions` to its variable label, where it has one. `rows` counts the
    whole dataset, before the criteria in `where`. `preparation` has those and the derived columns, which are among the
    `columns`. The other fields are those of the node's `Listing`.
    """

    node: str
    dataset: str
    rows: int
    columns: Mapping[str, str]
    identifier: str | None = None
    data_type: str = "table"
    preparation: Preparation = field(default_factory=Preparation, repr=False)
    whole: Sequence[str] = field(default=(), repr=False, compare=False)
    unsettled: Sequence[str] = field(default=(), repr=False, compare=False)
    budgeted: bool = field(default=False, repr=False, compare=False)
    min_secure_nodes: int = field(default=3, repr=False, compare=False)
    local_thresholds: bool = field(default=False, repr=False, compare=False)
    require_secure: bool = field(default=False, repr=False, compare=False)
    descriptions: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    orientation: str = field(default="", repr=False, compare=False)
    revision: int = field(default=0, repr=False, compare=False)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict, repr=False, compare=False)
    files: Sequence[str] = field(default=(), repr=False, compare=False)

    @classmethod
    def of(cls, node: str, listing: Listing) -> Self:
        rest = {key: value for key, value in vars(listing).items() if key not in ("name", "columns", "tags", "uses")}
        types = {column.name: column.type for column in listing.columns}
        descriptions = {column.name: column.description for column in listing.columns if column.description}
        shapes = {column.name: column.shape for column in listing.columns if column.shape}
        return cls(node, listing.name, columns=types, descriptions=descriptions, shapes=shapes, **rest)

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "preparation": Preparation.restored(stored["preparation"])})

    def stored(self) -> dict[str, object]:
        """In the form that JSON gives back."""
        own = {one.name: getattr(self, one.name) for one in fields(self)}
        return json.loads(json.dumps(own | {"preparation": self.preparation.stored()}))

    @property
    def where(self) -> tuple[str, ...]:
        """The criteria that its rows must meet."""
        return tuple(map(str, self.preparation.criteria))

    @property
    def described(self) -> str:
        """Its name, with its criteria and derived columns."""
        return ", ".join([self.dataset, *self.preparation.described])

    @cached_property
    def types(self) -> spelling.Spelled[str]:
        """`columns`, in which a name is found in any spelling."""
        return spelling.Spelled(self.columns)


@dataclass(frozen=True)
class Schema:
    datasets: Sequence[NodeDataset]

    def require(self, *columns: str) -> None:
        """Raises, naming the node, if one lacks a column."""
        for column in columns:
            if not isinstance(column, str):
                raise ConfigError(f"A column is given by its name, not as {column!r}.")
            for dataset in self.datasets:
                if column not in dataset.types:
                    raise DataError(no_such_column([column], dataset.columns), node=dataset.node)

    def types(self, column: str) -> set[str]:
        self.require(column)
        return {dataset.types[column] for dataset in self.datasets}

    def is_numeric(self, column: str) -> bool:
        return self.types(column) <= set(NUMERIC)

    def require_numeric(self, *columns: str) -> None:
        self.require(*columns)
        for dataset in self.datasets:
            for column in columns:
                if (kind := dataset.types[column]) not in NUMERIC:
                    words = f"{column!r} is {kind} here, and numbers are needed. Make them with `derive`."
                    raise DataError(words, node=dataset.node)

    def require_alike(self, column: str) -> None:
        """One site's 1 and another's "1" would pass for two labels."""
        if len({kind in NUMERIC for kind in self.types(column)}) > 1:
            kinds = listed(f"{dataset.types[column]} on {dataset.node}" for dataset in self.datasets)
            raise DataError(
                f"{column!r} is {kinds}, so its labels do not match. The sites must write them alike, and an owner "
                f"keeps numbers as text with `fedmq node dataset update NAME --text {column}`."
            )

    def require_one_orientation(self) -> None:
        """A model would otherwise learn from mirrored or turned scans at some sites."""
        stated = {dataset.node: dataset.orientation for dataset in self.datasets if dataset.orientation}
        if len(set(stated.values())) > 1:
            found = listed(f"{orientation} on {node}" for node, orientation in stated.items())
            raise DataError(
                f"The scans differ in orientation: {found}. Each owner turns theirs alike with "
                "`fedmq node dataset update NAME --orient RAS`."
            )

    def numeric_columns(self) -> list[str]:
        """Those that every node has as numbers, without identifiers."""

        def usable(name: str, dataset: NodeDataset) -> bool:
            personal = dataset.types.own(name) in (dataset.identifier, *dataset.unsettled)
            return dataset.types.get(name) in NUMERIC and not personal

        return [name for name in self.datasets[0].columns if all(usable(name, one) for one in self.datasets)]

    def common_columns(self) -> tuple[Column, ...]:
        """The first dataset's columns in its order, each with the type that it has on every node.

        A column that the first lacks is added if half of the nodes have it, so that the error is about the right node.
        Where one site writes 1 and another 1.0, it is a column of integers.
        """
        spelled = spelling.agreed_names(dataset.columns for dataset in self.datasets)
        sites = [{spelled[name]: kind for name, kind in dataset.columns.items()} for dataset in self.datasets]
        inexact = {
            spelled[name]
            for dataset in self.datasets
            for name in dataset.columns.keys() - set(dataset.whole)
            if dataset.columns[name] not in (INTEGER, BOOLEAN)
        }
        identifiers = {spelled.get(dataset.identifier) for dataset in self.datasets}
        shapes = {
            spelled[name]: one.shapes[name]
            for one in reversed(self.datasets)
            for name in one.shapes
            if name in one.columns
        }
        columns = []
        for name, count in Counter(name for site in sites for name in site if name not in identifiers).items():
            if name in sites[0] or 2 * count >= len(sites):
                types = {site[name] for site in sites if name in site}
                mixed = INTEGER if INTEGER in types and name not in inexact else FLOAT
                kind = types.pop() if len(types) == 1 else mixed
                columns.append(Column(name, kind, shape=tuple(shapes.get(name, ()))))
        return tuple(columns)


def names(given: Names | None) -> list[str]:
    if not isinstance(given, Iterable | None):
        raise ConfigError(f"Columns are given by a name or a list of names, not as {given!r}.")
    return [given] if isinstance(given, str) else list(dict.fromkeys(given if given is not None else ()))


def require_none_absent(absent: Sequence[str]) -> None:
    if absent:
        raise DataError(
            f"{listed(absent)} did not answer the search, and may have patients of this cohort. To go on without them, "
            "use `cohort.without(cohort.absent)`. To wait for them, search with `nodes=[...]`."
        )
