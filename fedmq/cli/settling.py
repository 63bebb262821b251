"""Asking an owner at a terminal who the patients are, before a dataset is opened."""

import dataclasses

import typer

from fedmq.cli import common
from fedmq.node.datasets.preview import preview
from fedmq.node.datasets.pseudonyms import Pseudonyms
from fedmq.node.datasets.readers import Data
from fedmq.node.governance import registration
from fedmq.node.site import Site
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.table import CODE, IMAGES, RECORD_NUMBER, Table
from fedmq.shared.text import listed, visible

_NONE = "none"


def ask(site: Site, name: str, data: Data, reading: Reading, is_new: bool) -> dict[str, str | list[str]]:
    """The flags that the owner's answers add to `reading`. An update with no unsettled column asks nothing."""
    table, notes = registration.read(data, reading, Pseudonyms.of(site.database, name))
    if not is_new and not table.unsettled:
        return {}
    identifier, hidden, opened = table.identifier, list[str](), list[str]()
    if not identifier and table.data_type != IMAGES:
        identifier = _identifier(table)
        if identifier and typer.confirm(f"Replace the values of {identifier!r} with pseudonyms?", default=True):
            hidden.append(identifier)
    for column, kind in table.unsettled.items():
        if column != identifier:
            hides = typer.confirm(visible(f"{column!r} looks like {kind}. Hide it from researchers?"), default=True)
            (hidden if hides else opened).append(column)
    _confirm(table, notes, identifier, hidden)
    flags: dict[str, str | list[str]] = {
        "hide": list(map(reading.name_in_file, hidden)),
        "open": list(map(reading.name_in_file, opened)),
    }
    if identifier and not table.identifier:
        flags["identifier"] = reading.name_in_file(identifier)
    return flags


def _identifier(table: Table) -> str | None:
    print(visible(f"The columns: {listed(table.columns, 60)}."))
    if likely := [name for name, kind in table.unsettled.items() if kind in (RECORD_NUMBER, CODE)]:
        print(visible(f"What looks like a record number: {listed(likely)}."))
    while True:
        answer = typer.prompt(f"Which column identifies a patient? If each row is another patient, type {_NONE}")
        if answer in table.columns:
            return table.columns.own(answer)
        if answer.strip().lower() == _NONE:
            return None
        print(visible(f"There is no column {answer!r}."))


def _confirm(table: Table, notes: Notes, identifier: str | None, hidden: list[str]) -> None:
    columns = {name: series for name, series in table.columns.items() if name not in hidden}
    print("", *map(visible, notes), sep="\n")
    print(f"\nThese columns will be open to researchers, with {table.rows:,} rows:\n")
    common.show(preview(dataclasses.replace(table, columns=columns, identifier=identifier)), False, "None.")
    typer.confirm("\nOpen them?", abort=True)
