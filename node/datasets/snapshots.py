"""A dataset as workers get it: a table in one file, and beside it a folder with the images or scans that it names.

    NAME.TOKEN          the table, in which a path is relative to the folder
    NAME.TOKEN.files/   a hard link to each file, or a copy where the file system allows no link, or its conversion

Workers never see the owner's own folder, so they get none of its other files, and no name that was not opened.
"""

import dataclasses
import json
import os
import shutil
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fedmq.node.datasets import foreign
from fedmq.node.datasets.pseudonyms import Pseudonyms
from fedmq.node.datasets.sources import nifti
from fedmq.node.datasets.sources.folders import Converted
from fedmq.node.state.catalog import files_of
from fedmq.shared.data import selection
from fedmq.shared.data.table import IMAGES, Table
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Criterion


def load(snapshot: Path) -> Table:
    return Table.from_tree(bundle.load(snapshot))


def save(snapshot: Path, table: Table) -> None:
    snapshot.parent.mkdir(exist_ok=True)
    bundle.save(snapshot, table.tree())


def delete(snapshot: Path) -> None:
    snapshot.unlink(missing_ok=True)
    shutil.rmtree(files_of(snapshot), ignore_errors=True)


def delete_others(folder: Path, kept: Collection[str]) -> None:
    """Delete the snapshots that were replaced, or that an attempt left behind."""
    for name in {path.name.removesuffix(".files") for path in folder.glob("*")} - set(kept):
        delete(folder / name)


def with_files(snapshot: Path, table: Table, origin: Path, pseudonyms: Pseudonyms, hiding: bool) -> Table:
    """Bring in the files of the folder `origin` that `table` names, and return it with their new names."""
    columns = dict(table.columns)
    writers = table.writers if isinstance(table, Converted) else {}
    for column in table.paths:
        names = []
        for path in columns[column].categories:
            within = Path(path).relative_to(origin)
            names.append(_offered_name(within, table.data_type, pseudonyms, hiding))
            target = files_of(snapshot) / names[-1]
            target.parent.mkdir(parents=True, exist_ok=True)
            with foreign.explained(Path(path)):
                writers.get(path, partial(_link, Path(path)))(target)
        columns[column] = dataclasses.replace(columns[column], labels=json.dumps(names))
    return dataclasses.replace(table, columns=columns)


def extract(snapshot: Path, where: Sequence[Criterion], into: Path) -> None:
    """Write a snapshot of only the rows that meet the criteria, with only their labels and their files."""
    whole = load(snapshot)
    table = whole.subset(np.flatnonzero(selection.included(whole, where)))
    save(into, table)
    for column in table.paths:
        for name in table.columns[column].categories:
            _link(files_of(snapshot) / name, files_of(into) / name)


def _offered_name(path: Path, data_type: str, pseudonyms: Pseudonyms, hiding: bool) -> str:
    """An image keeps the folder of its class. A scan keeps its whole name, unless a hidden column could be in it.

    A scan that is made from several files has no name of its own.
    """
    pseudonym = f"{pseudonyms.number(path.as_posix()):014x}"
    if data_type == IMAGES:
        return f"{path.parts[0]}/{pseudonym}{path.suffix}"
    if hiding or not nifti.is_scan(path):
        return pseudonym + (".nii.gz" if path.suffix.lower() == ".gz" else ".nii")
    return path.as_posix()


def _link(source: Path, target: Path) -> None:
    """A symbolic link would spell out the name that it leads to."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)
