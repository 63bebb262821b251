"""Which rows of a table beside the scans belong to which scan."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.spelling import name_key
from fedmq.shared.data.table import Series, Table
from fedmq.shared.errors import DataError
from fedmq.shared.text import listed

_TABLES = (".tsv", ".csv", ".xlsx", ".xls", ".parquet", ".sav", ".dta", ".sas7bdat")
ReadTable = Callable[[Path, Reading, Notes], Table]


@dataclass(frozen=True)
class Join:
    """One way to join: `column` has keys of this `kind`, and `rows` has the rows of each scan.

    Small numbers can match by chance, as those of a column that counts the rows do. Other matches are sure.
    """

    column: str
    kind: str
    rows: Sequence[frozenset[int]]
    is_sure: bool

    @property
    def scans_matched(self) -> int:
        return sum(map(bool, self.rows))

    def agrees_with(self, other: "Join") -> bool:
        return all(mine & theirs for mine, theirs in zip(self.rows, other.rows, strict=True) if mine and theirs)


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
    path: Path, keys: Mapping[str, Sequence[str]], reading: Reading, notes: Notes, read_table: ReadTable
) -> tuple[Table, list[Join]]:
    """The table, and the ways to join it, the best first. They all agree.

    `keys` has, for each kind, the key of each scan. Of kinds that match equally well, the earlier is better.
    """
    table = read_table(path, reading, [])
    columns = [name for name, series in table.columns.items() if series.values.ndim == 1]
    kinds = {name: [kind for kind in keys if name_key(kind) == name_key(name)] or list(keys) for name in columns}
    found = [_join(table, name, kind, keys[kind], reading) for kind in keys for name in columns if kind in kinds[name]]
    most = max((join.scans_matched for join in found), default=0)
    if not most:
        raise DataError(f"No column of {path.name} matches the scans by their {' or '.join(keys)}.")
    sure = [join for join in found if join.is_sure and join.scans_matched]
    likely = [join for join in found if not join.is_sure and 2 * join.scans_matched >= most]
    joins = sure + [join for join in likely if all(map(join.agrees_with, sure))]
    joins.sort(key=lambda join: (max(map(len, join.rows)) > 1, not join.is_sure, -join.scans_matched))
    best = joins[0]
    if rival := next((join for join in joins if not join.agrees_with(best)), None):
        raise DataError(
            f"In {path.name}, {best.column!r} could be the {best.kind}, or {rival.column!r} the {rival.kind}. "
            "Name the right column with --id, or call it by what it is."
        )
    return read_table(path, replace(reading, text=[*reading.text, best.column]), notes), joins


def _join(table: Table, column: str, kind: str, keys: Sequence[str], reading: Reading) -> Join:
    series, rows = table.columns[column], defaultdict[str | None, set[int]](set)
    for row, key in enumerate(_matched(series, keys)):
        rows[key].add(row)
    is_named = column == table.columns.own(reading.identifier) or name_key(column) == name_key(kind)
    has_words = any(not key.isdecimal() for key in rows.keys() & series.categories if key)
    return Join(column, kind, [frozenset(rows.get(key, ())) for key in keys], is_sure=is_named or has_words)


def _matched(series: Series, keys: Collection[str]) -> list[str | None]:
    """sub-007 matches 7, unless another key or another value could be meant."""
    texts, codes = series.as_texts()
    exact = set(keys) - {""}
    crowded = Counter(map(_bare, exact)) | Counter(map(_bare, texts))
    loose = {_bare(key): key for key in exact if crowded[_bare(key)] == 1}
    found = [text if text in exact else loose.get(_bare(text)) for text in texts]
    return [None if is_missing else found[code] for code, is_missing in zip(codes, series.missing(), strict=True)]


def _bare(key: str) -> object:
    return name_key(key.removeprefix("sub-").lstrip("0"))
