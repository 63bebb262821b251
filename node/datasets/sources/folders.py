"""The files of a dataset that is a folder."""

import fnmatch
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from fedmq.node.datasets.sources import frames
from fedmq.node.state.catalog import visible_files
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data import spelling
from fedmq.shared.data.table import Series, Table
from fedmq.shared.errors import DataError
from fedmq.shared.text import counted, listed


@dataclass(frozen=True)
class Converted(Table):
    """A table of which some files are yet to be written. `writers` has a function for each, by its path in the table.

    The columns in `hidden` are hidden as --hide would hide them.
    """

    writers: Mapping[str, Callable[[Path], None]] = field(default_factory=dict)
    hidden: Collection[str] = ()


def files_in(folder: Path, reading: Reading, notes: Notes) -> list[Path]:
    found = visible_files(folder)
    unwanted = {path for path in found if _is_unwanted(path.relative_to(folder), reading)}
    note_left_out(folder, unwanted, "--leave-out says", notes)
    kept = [path for path in found if path not in unwanted]
    linked = [path for path in folder.rglob("*") if path.is_symlink() and path.is_dir()]
    if linked := [path for path in linked if not _is_unwanted(path.relative_to(folder), reading)]:
        raise DataError(f"{linked[0]} is a link to a folder, which a plan could not read. Copy it in.")
    root = folder.resolve()
    if escaping := [path for path in kept if path.parent != folder and not path.resolve().is_relative_to(root)]:
        raise DataError(f"{escaping[0]} is a link to outside the folder, which a plan could not read. Copy it in.")
    return kept


def is_left_out(reading: Reading, *names: str) -> bool:
    """Whether --leave-out matches any of the names that something goes by."""
    return any(name == pattern or fnmatch.fnmatch(name, pattern) for pattern in reading.leave_out for name in names)


def note_left_out(folder: Path, paths: Iterable[Path], why: str, notes: Notes) -> None:
    if names := sorted(path.relative_to(folder) for path in paths):
        notes.append(f"Left out as {why}: {counted(len(names), 'file')} ({listed(names, 5)}).")


def unusable(folder: Path, path: Path, problem: str) -> DataError:
    return DataError(f"{path} {problem}. Replace it, or say --leave-out {path.relative_to(folder).as_posix()!r}.")


def verbatim(columns: Mapping[str, Sequence[str | None]]) -> spelling.Spelled[Series]:
    """Columns of paths or identifiers."""
    return frames.read(pd.DataFrame(columns, dtype=object), Reading(text=list(columns)), []).columns


def _is_unwanted(path: Path, reading: Reading) -> bool:
    """Whether --leave-out matches its name, its path, or a folder that it lies in."""
    return is_left_out(reading, path.name, *(one.as_posix() for one in (path, *path.parents[:-1])))
