"""Adding, updating and removing datasets: the owner's side of the catalog."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedmq.node.datasets import differences, pseudonyms, readers, scan_files, snapshots
from fedmq.node.datasets.offering import as_offered, with_declared_categories
from fedmq.node.datasets.pseudonyms import Pseudonyms
from fedmq.node.datasets.readers import Data
from fedmq.node.governance.access import grant, lapse_closed_releases, require_usable, set_budget
from fedmq.node.site import Site
from fedmq.node.state.catalog import Dataset, Origin, digest_of
from fedmq.node.state.ledger import Budget
from fedmq.node.state.operator import operator
from fedmq.node.state.policy import check_access
from fedmq.node.state.query import Query, require_unedited, with_absolute_paths
from fedmq.node.state.reading import Notes, Reading
from fedmq.node.state.stale import OutOfDate, fingerprint
from fedmq.shared import files
from fedmq.shared.data import split
from fedmq.shared.data.table import Series, Table
from fedmq.shared.errors import ConfigError, DataError, ProtocolError
from fedmq.shared.text import checked_name, listed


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
    table = as_offered(readers.read(located(data), reading, notes), reading, names, notes)
    if not table.rows:
        notes.append("It has no rows.")
    elif empty := [name for name, series in table.columns.items() if _is_empty(series)]:
        notes.append(f"No row has a value in {listed(map(repr, empty))}.")
    return table, notes


def unsettled(table: Table, reading: Reading) -> dict[str, str]:
    """By their names in the file, which are the names that flags take."""
    return {reading.name_in_file(name): kind for name, kind in table.unsettled.items()}


def add(
    site: Site,
    data: Data,
    name: str,
    access: Mapping[str, Sequence[str]],
    tags: Sequence[str] = (),
    reading: Reading | None = None,
    budget: Budget | None = None,
    simulated: bool = False,
    shown: str | None = None,
) -> Dataset:
    """`shown` is the `outline` of the table that the owner has looked at, if they have."""
    check_access(checked_name(name, "dataset"), access)
    site.policy.read()
    with _changing_datasets(site):
        require_free(site, name)
        dataset = _new_snapshot(site, data, name, list(tags), reading or Reading(), simulated=simulated, shown=shown)
        with site.change("dataset added", **_for_audit(dataset, budget), **access):
            site.catalog.put(dataset)
            site.ledger.open(dataset, budget)
            grant(site, dataset, access)
    site.releases.erase_ended()
    return dataset


def require_free(site: Site, name: str) -> None:
    if site.catalog.find(name):
        raise ConfigError(f"The dataset {name!r} exists. Update it, remove it first, or choose another name.")


def update(
    site: Site, old: Dataset, data: Data, reading: Reading, budget: Budget | None = None, shown: str | None = None
) -> Dataset:
    """Read it again, in this way. `old` is as the owner saw it, and `shown` as for `add`."""
    name = old.name
    with _changing_datasets(site):
        if (now := site.catalog.get(name)).version != old.version:
            raise OutOfDate(f"The dataset {name}")
        dataset = _new_snapshot(site, data, name, now.tags, reading, now, shown=shown)
        with suppress(OSError, ProtocolError):  # An update is also how a lost or damaged snapshot is replaced.
            dataset.notes.extend(differences.in_outline(stored(site, now), stored(site, dataset)))
        with site.change("dataset updated", **_for_audit(dataset, budget)):
            was_budgeted = site.ledger.covers(now)
            site.catalog.put(dataset)
            set_budget(site, dataset, budget)
            if site.ledger.covers(dataset) and not was_budgeted:
                require_usable(site, dataset, site.policy.read().datasets.get(name, {}).get("allow", ()))
            site.releases.lapse(lambda one: name in one.datasets, operator(), f"The dataset {name} was read again.")
            if site.ledger.covers(dataset):
                lapse_closed_releases(site, site.policy.read())
    site.releases.erase_ended()
    return dataset


def remove(site: Site, name: str) -> None:
    """Whatever was asked and decided about it stays on record."""
    with _changing_datasets(site):
        site.catalog.get(name)
        with site.change("dataset removed", dataset=name):
            by, reason = operator(), f"The dataset {name} was removed."
            site.catalog.remove(name)
            site.approvals.lapse(name, by, reason)
            site.studies.lapse(name, by, reason)
            site.releases.lapse(lambda one: name in one.datasets, by, reason)
            site.openings.note(name, {}, by)
            site.policy.set_access(name, None)
            site.assets.trim(site.approvals.all())
    site.releases.erase_ended()


def outline(table: Table) -> str:
    """Of what an owner decides by: how many rows it has, and which columns."""
    return fingerprint(table.rows, table.identifier, [(name, series.type) for name, series in table.columns.items()])


def copy_again(site: Site, damaged: Dataset) -> bool:
    """Replace its snapshot, if its source still gives the very same one. Returns whether it has been replaced."""
    with _changing_datasets(site):
        if site.catalog.find(damaged.name) != damaged:
            return True
        if not (damaged.origin or damaged.query):
            return False
        new = _new_snapshot(site, source_of(damaged, {}), damaged.name, damaged.tags, damaged.reading, damaged)
        if new.digest != damaged.digest:
            return False
        with site.database.transaction():
            site.catalog.put(replace(damaged, snapshot=new.snapshot))
            site.audit.record("dataset copied again", dataset=damaged.name)
        site.database.raise_version()
        site.ring()
        return True


def stored(site: Site, dataset: Dataset) -> Table:
    return snapshots.load(site.catalog.snapshot(dataset))


def source_of(dataset: Dataset, changes: Mapping[str, Any]) -> Data:
    """What it is read from. `changes` has new values for fields of its `Query`."""
    if dataset.query:
        query = replace(dataset.query, **changes)
        require_unedited(query)
        return query
    if changes:
        raise ConfigError(f"{dataset.name!r} is read from a file. To read it from a database, remove it and add it.")
    assert dataset.origin
    return Path(dataset.origin.path)


def _for_audit(dataset: Dataset, budget: Budget | None) -> dict[str, Any]:
    reading = dataset.reading
    choices = {
        "identifier": reading.identifier,
        "hidden": reading.hide,
        "opened": reading.open,
        "derived": reading.derive,
    }
    made = {name: choice for name, choice in choices.items() if choice}
    made |= {"source": dataset.source} if dataset.source else {}
    return {"dataset": dataset.name, "rows": dataset.rows, **made, **(vars(budget) if budget else {})}


@contextmanager
def _changing_datasets(site: Site) -> Iterator[None]:
    """One change at a time. However it ends, only the snapshots that the catalog names stay."""
    with files.locked(site.home.path):
        try:
            yield
        finally:
            snapshots.delete_others(site.catalog.folder, site.catalog.snapshot_names())


def _new_snapshot(
    site: Site,
    data: Data,
    name: str,
    tags: list[str],
    reading: Reading,
    old: Dataset | None = None,
    simulated: bool = False,
    shown: str | None = None,
) -> Dataset:
    data = located(data)
    names = pseudonyms.PUBLIC if simulated else Pseudonyms.of(site.database, name)
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(Origin.of, data) if isinstance(data, Path) and (data.is_file() or data.is_dir()) else None
        table, notes = read(data, reading, names)
    origin = hashing.result() if hashing else None
    if shown is not None and shown != outline(table):
        raise OutOfDate("The data")
    if table.unsettled and not simulated:
        raise UnsettledColumns(unsettled(table, reading))
    snapshot = site.catalog.folder / f"{name}.{secrets.token_hex(4)}"
    if origin and table.paths:
        table = scan_files.with_files(snapshot, table, Path(origin.path), names, hiding=bool(reading.hide))
    if origin and origin.change():
        raise DataError(f"{origin.path} changed while it was being read. Try again once it is complete.")
    if simulated:
        table = with_declared_categories(table, site.policy.read().min_cell)
    snapshots.save(snapshot, table)
    digest = digest_of(snapshot)
    return Dataset(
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
        revision=_revision(site, digest, old, simulated),
        whole=[column for column, series in table.columns.items() if series.whole],
        unsettled=table.unsettled,
        is_whole_file=table.is_whole_file,
        query=data if isinstance(data, Query) else None,
        descriptions={column: series.description for column, series in table.columns.items() if series.description},
        orientation=table.orientation,
        shapes={column: list(shape) for column, shape in table.shapes.items()},
        paths=list(table.paths),
        digest=digest,
    )


def _revision(site: Site, digest: str, old: Dataset | None, simulated: bool) -> int:
    """It stays while the data does, so that a new budget stops no run. A hash would say too much of the content."""
    if simulated:  # Each simulation registers its data anew.
        return int(digest[:12], 16)
    if old and old.digest == digest:
        return old.revision
    return site.catalog.new_revision(after=old.revision if old else 0)


def located(data: Data) -> Data:
    """A link to a file stays one, so that it can be pointed at each new export."""
    if not isinstance(data, Path):
        return with_absolute_paths(data) if isinstance(data, Query) else data
    with suppress(RuntimeError):  # There is no such user.
        data = data.expanduser()
    return data.resolve() if data.is_dir() else data.absolute()


def _is_empty(series: Series) -> bool:
    return bool(series.missing(slice(1)).all() and series.missing().all())  # The first test is only for speed.
