"""Adding, updating and removing datasets: the owner's side of the catalog."""

import dataclasses
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedmq.node.datasets import readers
from fedmq.node.datasets.catalog import Dataset, Origin
from fedmq.node.datasets.reading import Notes, Reading
from fedmq.node.ledger import Budget
from fedmq.node.policy import check_access
from fedmq.node.site import Site
from fedmq.shared import spelling
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.serde import bundle
from fedmq.shared.table import FLOAT, IMAGES, INTEGER, TEXT, Series, Table
from fedmq.shared.text import checked_name, listed


def read(data: Path | pd.DataFrame, reading: Reading) -> tuple[Table, Notes]:
    """The table as researchers would get it, and what the reader decided on the way."""
    notes: Notes = []
    table = _as_offered(readers.read(_located(data) if isinstance(data, Path) else data, reading, notes), reading)
    every = np.arange(table.rows)
    if empty := [
        name
        for name, one in table.columns.items()
        if table.rows and one.missing(every[:1]).all() and one.missing(every).all()
    ]:
        notes.append(f"No row has a value in {listed(map(repr, empty))}.")
    return table, notes + ["It has no rows."] * (not table.rows)


def preview(table: Table) -> list[dict[str, Any]]:
    """For the owner's eyes: each column with its first values."""
    first, every = np.arange(min(3, table.rows)), np.arange(table.rows)
    return [
        {
            "column": name,
            "type": series.type + " (identifier)" * (name == table.identifier),
            "missing": int(series.missing(every).sum()) if series.values.ndim == 1 else 0,
            "first values": [_shown(value) for value in series.plain(first)],
        }
        for name, series in table.columns.items()
    ]


def add(
    site: Site,
    data: Path | pd.DataFrame,
    name: str,
    access: Mapping[str, Sequence[str]],
    tags: Sequence[str] = (),
    reading: Reading | None = None,
    budget: Budget | None = None,
    simulated: bool = False,
) -> Dataset:
    check_access(checked_name(name, "dataset"), access)
    site.policy.read()
    if site.catalog.find(name):
        raise ConfigError(f"The dataset {name!r} exists. Update it, remove it first, or choose another name.")
    dataset = _snapshot(site, data, name, list(tags), reading or Reading())
    if simulated:  # Each simulation registers its data anew. A real node's hash would say too much of its content.
        content = Origin.of(site.catalog.folder / dataset.snapshot).sha256
        dataset = dataclasses.replace(dataset, revision=int(content[:12], 16))
    with site.change("dataset added", **_for_audit(dataset, budget), **access):
        site.catalog.put(dataset)
        site.ledger.open(dataset, budget)
        site.policy.set_access(name, access)
    return dataset


def update(site: Site, name: str, changes: Mapping[str, Any] | None = None, budget: Budget | None = None) -> Dataset:
    """Read the file again, as it was read the first time but for `changes`."""
    old = site.catalog.get(name)
    assert old.origin
    reading = old.reading.plus(changes or {})
    dataset = _snapshot(site, Path(old.origin.path), name, old.tags, reading, old.revision)
    for column in dict.fromkeys([*old.columns, *dataset.columns]):
        if (before := old.columns.get(column, "absent")) != (now := dataset.columns.get(column, "absent")):
            dataset.notes.append(f"The column {column!r} was {before}, and is now {now}.")
    with site.change("dataset updated", **_for_audit(dataset, budget)):
        site.catalog.put(dataset)
        site.ledger.open(dataset, budget)
    (site.catalog.folder / old.snapshot).unlink(missing_ok=True)
    return dataset


def remove(site: Site, name: str) -> None:
    dataset = site.catalog.get(name)
    with site.change("dataset removed", dataset=name):
        site.catalog.remove(name)
        site.approvals.forget_dataset(name)
        site.policy.set_access(name, None)
    (site.catalog.folder / dataset.snapshot).unlink(missing_ok=True)


def stored(site: Site, dataset: Dataset) -> Table:
    return Table.from_tree(bundle.load(site.catalog.folder / dataset.snapshot))


def _for_audit(dataset: Dataset, budget: Budget | None) -> dict[str, Any]:
    hidden = {"hidden": dataset.reading.hide} if dataset.reading.hide else {}
    return {"dataset": dataset.name, "rows": dataset.rows, **hidden, **(vars(budget) if budget else {})}


def _snapshot(
    site: Site, data: Path | pd.DataFrame, name: str, tags: list[str], reading: Reading, last_revision: int = 0
) -> Dataset:
    data = _located(data) if isinstance(data, Path) else data
    origin = Origin.of(data) if isinstance(data, Path) and (data.is_file() or data.is_dir()) else None
    table, notes = read(data, reading)
    snapshot = f"{name}.{secrets.token_hex(4)}"
    site.catalog.folder.mkdir(exist_ok=True)
    bundle.save(site.catalog.folder / snapshot, table.tree())
    types = {column: series.type for column, series in table.columns.items()}
    whole = [column for column, series in table.columns.items() if series.whole]
    revision = max(last_revision + 1, int(time.time()))
    return Dataset(
        name,
        tags,
        table.rows,
        types,
        table.identifier,
        snapshot,
        reading,
        origin,
        table.data_type,
        notes,
        revision,
        whole,
    )


def _located(path: Path) -> Path:
    """A link to a file stays one, so that it can be pointed at each new export."""
    with suppress(RuntimeError):  # There is no such user.
        path = path.expanduser()
    return path.resolve() if path.is_dir() else path.absolute()


def _as_offered(table: Table, reading: Reading) -> Table:
    named = [*reading.hide, *reading.rename, *reading.text, *reading.categories, *filter(None, [reading.identifier])]
    table.require(named)
    own, columns = table.columns.own, dict(table.columns)
    identifier, hidden = own(reading.identifier) or table.identifier, set(map(own, reading.hide))
    if table.data_type == IMAGES and (reading.hide or reading.rename):
        raise ConfigError("A folder of images has no columns to hide or rename.")
    if identifier in hidden:
        # Rows of one patient must still stay together, so the column remains, as numbers that say nothing else.
        codes = pd.factorize(columns[identifier].plain(np.arange(table.rows)))[0]
        columns[identifier] = Series(INTEGER, np.where(codes < 0, np.nan, codes) if (codes < 0).any() else codes)
    declared = {own(name): _declared(name, table, values) for name, values in reading.categories.items()}
    new = {name: name for name in columns if name not in hidden or name == identifier}
    new |= {own(old): spelling.plain(name) for old, name in reading.rename.items() if own(old) in new}
    if not new:
        raise ConfigError("--hide leaves no column.")
    if len(set(new.values())) < len(new):
        twice = {name for name in new.values() if list(new.values()).count(name) > 1}
        raise DataError(f"After renaming, several columns would be named {listed(map(repr, sorted(twice)))}.")
    return dataclasses.replace(
        table,
        columns={name: columns[old] for old, name in new.items()},
        paths=tuple(new[name] for name in table.paths if name in new),
        identifier=identifier and new[identifier],
        declared={new[name]: values for name, values in declared.items() if name in new},
    )


def _declared(name: str, table: Table, values: Sequence[str]) -> tuple[Any, ...]:
    series = table.columns[name]
    try:
        typed = [
            value
            if series.type == TEXT
            else float(value)
            if series.type == FLOAT
            else int({"false": "0", "true": "1"}.get(value.lower(), value))
            for value in values
        ]
    except ValueError:
        raise ConfigError(f"The categories of {name!r} must be {series.type}, as the column is.") from None
    every = np.arange(table.rows)
    found = set(series.plain(every[~series.missing(every)]).tolist())
    if others := [value for value in found if value not in spelling.Spelled(dict.fromkeys(typed))]:
        raise DataError(f"{name!r} also holds {listed(map(repr, others), 5)}. Add that to --categories.")
    return tuple(sorted(set(typed)))


def _shown(value: Any) -> str:
    if np.ndim(value):
        return f"array {list(np.shape(value))}"
    text = "" if pd.isna(value) else f"{value:.10g}" if isinstance(value, float) else str(value)
    return text.removesuffix("T00:00:00.000000")[-30:]
