"""Adding, updating and removing datasets: the owner's side of the catalog."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from fedmq.node.datasets import pseudonyms, readers, snapshots
from fedmq.node.datasets.offering import as_offered, with_declared_categories
from fedmq.node.datasets.pseudonyms import Pseudonyms
from fedmq.node.site import Site
from fedmq.node.state.catalog import Dataset, Origin
from fedmq.node.state.ledger import Budget
from fedmq.node.state.policy import check_access
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data import split
from fedmq.shared.data.table import Table
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import checked_name, listed

Data: TypeAlias = Path | pd.DataFrame


class UnsettledColumns(ConfigError):
    """`columns` maps each to what it looks like, by its name in the file."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        self.columns = columns
        found = "".join(f"\n  {name!r} looks like {kind}" for name, kind in columns.items())
        super().__init__(
            f"These columns may identify patients, so nothing was changed:{found}\n"
            "Settle each with --hide COLUMN, which keeps it from researchers, or --open COLUMN, which offers it as it "
            "is. The one that says which rows are one patient's takes --id COLUMN, and may be hidden too."
        )


def read(data: Data, reading: Reading, names: Pseudonyms = pseudonyms.PUBLIC) -> tuple[Table, Notes]:
    """The table as researchers would get it, and what the reader decided on the way."""
    notes: Notes = []
    table = as_offered(readers.read(_located(data), reading, notes), reading, names, notes)
    every = np.arange(table.rows)
    if empty := [
        name
        for name, one in table.columns.items()
        if table.rows and one.missing(every[:1]).all() and one.missing(every).all()
    ]:
        notes.append(f"No row has a value in {listed(map(repr, empty))}.")
    return table, notes + ["It has no rows."] * (not table.rows)


def unsettled(table: Table, reading: Reading) -> dict[str, str]:
    """By their names in the file, which are the names that flags take."""
    return {reading.name_in_file(name): kind for name, kind in table.unsettled.items()}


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
    data: Data,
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
    with (
        _new_snapshot(site, data, name, list(tags), reading or Reading(), simulated=simulated) as dataset,
        site.change("dataset added", **_for_audit(dataset, budget), **access),
    ):
        site.catalog.put(dataset)
        site.ledger.open(dataset, budget)
        site.policy.set_access(name, access)
    return dataset


def update(site: Site, name: str, reading: Reading, budget: Budget | None = None) -> Dataset:
    """Read the file again, in this way."""
    old = site.catalog.get(name)
    with _new_snapshot(site, file_behind(old), name, old.tags, reading, old.revision) as dataset:
        for column in dict.fromkeys([*old.columns, *dataset.columns]):
            if (before := old.columns.get(column, "absent")) != (now := dataset.columns.get(column, "absent")):
                dataset.notes.append(f"The column {column!r} was {before}, and is now {now}.")
        with site.change("dataset updated", **_for_audit(dataset, budget)):
            site.catalog.put(dataset)
            if budget:
                site.ledger.change_limit(dataset, budget)
            site.ledger.open(dataset, budget)
    snapshots.delete(site.catalog.snapshot(old))
    return dataset


def remove(site: Site, name: str) -> None:
    dataset = site.catalog.get(name)
    with site.change("dataset removed", dataset=name):
        site.catalog.remove(name)
        site.approvals.forget_dataset(name)
        site.policy.set_access(name, None)
    snapshots.delete(site.catalog.snapshot(dataset))


def stored(site: Site, dataset: Dataset) -> Table:
    return snapshots.load(site.catalog.snapshot(dataset))


def file_behind(dataset: Dataset) -> Path:
    assert dataset.origin
    return Path(dataset.origin.path)


def _for_audit(dataset: Dataset, budget: Budget | None) -> dict[str, Any]:
    reading = dataset.reading
    choices = {"identifier": reading.identifier, "hidden": reading.hide, "opened": reading.open}
    made = {name: choice for name, choice in choices.items() if choice}
    return {"dataset": dataset.name, "rows": dataset.rows, **made, **(vars(budget) if budget else {})}


@contextmanager
def _new_snapshot(
    site: Site,
    data: Data,
    name: str,
    tags: list[str],
    reading: Reading,
    last_revision: int = 0,
    simulated: bool = False,
) -> Iterator[Dataset]:
    """Store the data. If the block raises, nothing of it stays."""
    data = _located(data)
    origin = Origin.of(data) if isinstance(data, Path) and (data.is_file() or data.is_dir()) else None
    names = pseudonyms.PUBLIC if simulated else Pseudonyms.of(site.database, name)
    table, notes = read(data, reading, names)
    if table.unsettled and not simulated:
        raise UnsettledColumns(unsettled(table, reading))
    snapshot = site.catalog.folder / f"{name}.{secrets.token_hex(4)}"
    try:
        if origin and table.paths:
            table = snapshots.with_files(snapshot, table, Path(origin.path), names, hiding=bool(reading.hide))
        if simulated:
            table = with_declared_categories(table, site.policy.read().min_cell)
        snapshots.save(snapshot, table)
        # Each simulation registers its data anew. A real node's hash would say too much of its content.
        revision = int(Origin.of(snapshot).sha256[:12], 16) if simulated else max(last_revision + 1, int(time.time()))
        yield Dataset(
            name=name,
            tags=tags,
            rows=table.rows,
            patients=split.count_patients(table),
            columns={column: series.type for column, series in table.columns.items()},
            identifier=table.identifier,
            snapshot=snapshot.name,
            reading=reading,
            origin=origin,
            data_type=table.data_type,
            notes=notes,
            revision=revision,
            whole=[column for column, series in table.columns.items() if series.whole],
            unsettled=table.unsettled,
            is_whole_file=table.is_whole_file,
        )
    except BaseException:
        snapshots.delete(snapshot)
        raise


def _located(data: Data) -> Data:
    """A link to a file stays one, so that it can be pointed at each new export."""
    if not isinstance(data, Path):
        return data
    with suppress(RuntimeError):  # There is no such user.
        data = data.expanduser()
    return data.resolve() if data.is_dir() else data.absolute()


def _shown(value: Any) -> str:
    if np.ndim(value):
        return f"array {list(np.shape(value))}"
    text = "" if pd.isna(value) else f"{value:.10g}" if isinstance(value, float) else str(value)
    return text.removesuffix("T00:00:00.000000")[-30:]
