"""A dataset as workers get it: a table in one file, and beside it a folder with the images or scans that it names.

    NAME.TOKEN          the table, in which a path is relative to the folder
    NAME.TOKEN.files/   each image's pixels, and a hard link to each scan, or else its copy or its conversion

Workers never see the owner's own folder, so they get none of its other files, and no name that was not opened.
The running node imports this module, so it imports no reader.
"""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from fedmq.node.state.catalog import files_of
from fedmq.shared.data.table import Table
from fedmq.shared.serde import bundle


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


def link_files(snapshot: Path, extract: Path) -> None:
    """Give an extract of a snapshot the files that its rows name, and no others."""
    table = load(extract)
    for column in table.paths:
        for name in table.columns[column].categories:
            link(files_of(snapshot) / name, files_of(extract) / name)


def link(source: Path, target: Path) -> None:
    """A symbolic link would spell out the name that it leads to."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)
