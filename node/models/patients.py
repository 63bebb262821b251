"""Reading the patients that an owner wants scored. Their values mean what those of the node's dataset meant."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedmq.node.datasets import offering, readers
from fedmq.node.datasets.sources import folders, images
from fedmq.node.datasets.tables.column import read_by
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data import images as image_files
from fedmq.shared.data.reader import compared_texts
from fedmq.shared.data.spelling import Label, Spelled, name_key
from fedmq.shared.data.table import IMAGES, SCANS, TEXT, Table
from fedmq.shared.errors import DataError
from fedmq.shared.models.description import Description
from fedmq.shared.models.model import wanted_columns
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

# Of a dataset's flags, those that say what its values mean. The others are about its one file.
_MEANINGS = (
    *("identifier", "rename", "derive", "na", "decimal", "dates", "years_from", "text", "number", "upper", "shares"),
    *("pixel_range", "orient"),
)


_MOST_LABELS = 50  # of a column whose labels are all known from the node's dataset


@dataclass(frozen=True)
class _Narrowed(Reading):
    """Only the `needed` columns can be a reason to refuse the file."""

    needed: frozenset[Hashable] = frozenset()

    def skips(self, column: str) -> bool:
        return name_key(column) not in self.needed


@dataclass(frozen=True)
class Patients:
    """`table` has only what the model can read. `names` has the column that tells the rows apart, if there is one."""

    table: Table
    names: Mapping[str, Array]
    notes: Notes


def read(
    path: Path, description: Description, trained_with: Reading, trained_on: Table | None, flags: Mapping[str, Any]
) -> Patients:
    """`trained_on` is the node's own dataset, if it still has the one that trained the model."""
    reading, notes = Reading(**{name: vars(trained_with)[name] for name in _MEANINGS}).plus(flags), list[str]()
    inputs = description.inputs
    if inputs.data_type == IMAGES:
        table = _images(path, reading, notes)
        paths = table.columns[image_files.COLUMN].plain()
        within = path if path.is_dir() else path.parent
        paths[:] = [Path(one).relative_to(within).as_posix() for one in paths]
        return Patients(table, {image_files.COLUMN: paths}, notes)
    wanted = wanted_columns(description)
    table = _table(path, reading, description, wanted, notes)
    if bool(table.paths) != (inputs.data_type == SCANS):
        kind = "a folder of scans" if inputs.data_type == SCANS else "a table"
        raise DataError(f"This model takes {kind}, and {path} holds {table.data_type}.")
    if identifier := flags.get("identifier"):
        table.require([identifier])
    given = (identifier, reading.identifier, table.identifier, inputs.identifier)
    known = [table.columns.own(name) for name in given if name and name in table.columns]
    names = {name: table.columns[name].plain() for name in known[:1]}
    declared = _known_labels(trained_on, description) if trained_on else {}
    return Patients(replace(_as_offered(table, reading, wanted, notes), declared=declared), names, notes)


def _images(path: Path, reading: Reading, notes: Notes) -> Table:
    """They need no folder for each class."""
    if not path.exists():
        raise DataError(f"{path} is not a file or a folder.")
    folder, found = (path, folders.files_in(path, reading, notes)) if path.is_dir() else (path.parent, [path])
    if not (pictures := list(filter(images.is_image, found))):
        raise DataError(f"This model takes an image or a folder of images, and {path} has none.")
    folders.note_left_out(folder, set(found) - set(pictures), "no images", notes)
    return images.unlabelled(folder, pictures, reading, notes)


def _table(path: Path, reading: Reading, description: Description, wanted: list[str], notes: Notes) -> Table:
    inputs = description.inputs
    identifiers = list(filter(None, [reading.identifier or inputs.identifier]))
    reading = replace(
        reading, text=[*reading.text, *identifiers], identifier=None, orient=inputs.orientation or reading.orient
    )
    if inputs.data_type != SCANS:  # There, any column of their table may say whose each scan is.
        needed = frozenset(map(name_key, [*map(reading.name_in_file, wanted), *identifiers]))
        reading = _Narrowed(**vars(reading), needed=needed)
    table = readers.read(path, reading, notes)
    made = Spelled(dict.fromkeys([*reading.derive, *(change.name for change in description.derivations)]))
    texts = [reading.name_in_file(one.name) for one in description.setup.columns if one.type == TEXT]
    found = [table.columns.own(name) for name in texts if name not in made and name in table.columns]
    # A few rows need not show that a column is text. Read as written, it keeps the gaps that the rules have found.
    if mistaken := [name for name in found if table.columns[name].type != TEXT]:
        written = readers.read(path, replace(reading, text=[*reading.text, *mistaken]), []).columns
        for name in mistaken:
            values = np.where(table.columns[name].missing(), -1, written[name].values)
            table = replace(table, columns=table.columns | {name: replace(written[name], values=values)})
    return table


def _known_labels(dataset: Table, description: Description) -> dict[str, tuple[Label, ...]]:
    """A plan that compares a column with "M" would take "Male" for a woman. So a label must be one that it has met."""
    derived = Spelled({change.name: change for change in description.derivations})
    compared = compared_texts(description.setup.source)
    known = {}
    for name, series in dataset.columns.items():
        is_personal = name in (dataset.identifier, *dataset.paths, *derived)
        if series.type == TEXT and not is_personal and len(series.categories) <= min(_MOST_LABELS, dataset.rows / 5):
            known[name] = tuple(dict.fromkeys([*series.categories, *description.categories.get(name, ()), *compared]))
    return known


def _as_offered(table: Table, reading: Reading, wanted: list[str], notes: Notes) -> Table:
    """With the owner's derived columns and names. One that lacks a column, as an outcome may, is left out."""
    for name, expression in reading.derive.items():
        if all(source in table.columns for source in read_by([expression])):
            table = offering.with_derived(table, name, expression, notes)
        else:
            stale = table.columns.own(name)
            table = replace(table, columns={own: one for own, one in table.columns.items() if own != stale})
    needed = Spelled(dict.fromkeys(wanted))
    renamed = {old: new for old in table.columns if (new := reading.offered_name(old)) != old}
    kept = {old: old for old in table.columns if old not in renamed and old not in renamed.values()} | renamed
    columns = {new: table.columns[old] for old, new in kept.items() if new in needed}
    if not columns:
        raise DataError(f"It has none of the model's columns: {listed(wanted)}. It has: {listed(table.columns)}.")
    paths = tuple(kept[name] for name in table.paths if kept.get(name) in columns)
    return replace(table, columns=columns, paths=paths, identifier=None, unsettled={})
