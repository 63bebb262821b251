"""What the datasets that are folders share: their files, and a table that lies beside them."""

import fnmatch
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from fedmq.node.datasets.sources import frames
from fedmq.node.datasets.tables.column import counted
from fedmq.node.state.catalog import visible_files
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data import spelling
from fedmq.shared.data.table import Series, Table
from fedmq.shared.errors import DataError
from fedmq.shared.text import listed

_TABLES = (".tsv", ".csv", ".xlsx", ".xls", ".parquet", ".sav", ".dta", ".sas7bdat")
ReadTable = Callable[[Path, Reading, Notes], Table]


@dataclass(frozen=True)
class Converted(Table):
    """A table of which some files are yet to be written. `writers` has a function for each, by its path in the table.

    The columns in `hidden` are hidden as --hide would hide them.
    """

    writers: Mapping[str, Callable[[Path], None]] = field(default_factory=dict)
    hidden: Collection[str] = ()


def files_in(folder: Path, reading: Reading, notes: Notes) -> list[Path]:
    found = visible_files(folder)
    unwanted = {path for path in found if is_left_out(reading, *_with_its_folders(path.relative_to(folder)))}
    note_left_out(folder, unwanted, "--leave-out says", notes)
    kept = [path for path in found if path not in unwanted]
    linked = [path for path in folder.rglob("*") if path.is_symlink() and path.is_dir()]
    if linked := [path for path in linked if not is_left_out(reading, *_with_its_folders(path.relative_to(folder)))]:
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


def table_in(folder: Path, files: Sequence[Path], usual_name: str) -> Path | None:
    """The table at the top of the folder, if there is one."""
    tables = [path for path in files if path.parent == folder and path.suffix.lower() in _TABLES]
    named = [path for path in tables if path.stem.lower() == usual_name] or tables
    if len(named) > 1:
        raise DataError(
            f"Any of {listed(path.name for path in named)} could describe the scans. "
            f"Name the right one `{usual_name}`, as in {usual_name}.csv."
        )
    return named[0] if named else None


def joined(
    path: Path, keys: Mapping[str, Collection[str]], reading: Reading, notes: Notes, read_table: ReadTable
) -> tuple[Table, str, str, list[str | None]]:
    """A table, the column of it that matches one kind of key best, that kind, and the key of each row.

    `keys` has, for each kind, the key of each scan. Of kinds that match equally well, the first is taken.
    """
    table = read_table(path, reading, [])
    columns = [name for name, series in table.columns.items() if series.values.ndim == 1]
    matches = {(name, kind): _matched(table.columns[name], keys[kind]) for kind in keys for name in columns}

    def fit(name: str, kind: str) -> tuple[int, bool, bool]:
        """How many scans it matches, whether the owner named it, and whether it has their keys letter for letter."""
        found, is_named = set(matches[name, kind]), name == table.columns.own(reading.identifier)
        return sum(key in found for key in keys[kind]), is_named, found - {None} <= {*table.columns[name].categories}

    column, kind = max(matches, key=lambda pair: fit(*pair))
    rivals = [name for name in columns if fit(name, kind) == fit(column, kind)]
    if any(matches[name, kind] != matches[column, kind] for name in rivals):
        raise DataError(
            f"In {path.name}, any of {listed(map(repr, rivals))} could name the scans. Say which with --id."
        )
    table = read_table(path, replace(reading, text=[*reading.text, column]), notes)
    return table, column, kind, _matched(table.columns[column], keys[kind])


def _matched(series: Series, keys: Collection[str]) -> list[str | None]:
    """sub-007 matches 7, unless another key or another value could be meant."""
    texts, codes = series.as_texts()
    exact = set(keys) - {""}
    crowded = Counter(map(_bare, exact)) | Counter(map(_bare, texts))
    loose = {_bare(key): key for key in exact if crowded[_bare(key)] == 1}
    found = [text if text in exact else loose.get(_bare(text)) for text in texts]
    return [None if is_missing else found[code] for code, is_missing in zip(codes, series.missing(), strict=True)]


def _bare(key: str) -> object:
    return spelling.name_key(key.removeprefix("sub-").lstrip("0"))


def _with_its_folders(path: Path) -> list[str]:
    return [path.name, *(one.as_posix() for one in (path, *path.parents[:-1]))]
