"""Which of a node's rows are held out, and which are one patient's.

Each row has a key, a hash of its patient or group, or else of its own values. It is held out if its key lies in the
lowest `holdout` of all possible keys. So a row's side depends on no other row, on no position and on no seed, and the
share is met on average. The keys are part of a stored run's format: other keys need a migration.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmq.shared import seeds
from fedmq.shared.data import spelling
from fedmq.shared.data.table import CODE, DATE, OWN_TEXT, RECORD_NUMBER, TEXT, Series, Table
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.seeds import scrambled
from fedmq.shared.serde.tensors import Array

BY_CHANCE = 0.05  # the share of rows in which a long number may repeat, and still be no patient's
_KEYS = 2**63
_LANDMARKS = 64


@dataclass(frozen=True)
class Split:
    """The indices of each side's rows, in the table's order. Without a holdout there are no `keys`."""

    training: Array
    held_out: Array
    keys: Array

    @cached_property
    def landmarks(self) -> list[int]:
        """A few keys, by which to tell later whether a new export still has the same ones."""
        return np.unique(self.keys)[-_LANDMARKS:].tolist()

    def has_most(self, landmarks: list[int]) -> bool:
        if landmarks == self.landmarks:  # as in every round but the first after an update
            return True
        return 2 * np.isin(np.array(landmarks, np.uint64), self.keys).sum() >= len(landmarks)


def split(table: Table, holdout: float, group: str | None) -> Split:
    """Rows that share a value of `group`, or else of the identifier, stay on one side."""
    rows = np.arange(table.rows)
    if not holdout:
        return Split(rows, rows[:0], np.zeros(0, np.uint64))
    keys = _keys(table, group)
    require_known_patients(table, keys, group)
    held = keys < np.uint64(int(share(holdout) * _KEYS))
    return Split(rows[~held], rows[held], keys)


def share(holdout: float) -> float:
    """In whole percents. Otherwise a refusal could be moved onto one key, and tell whether a given patient is here."""
    return min(max(round(100 * holdout), 1), 99) / 100 if holdout else 0.0


def folds(table: Table, count: int) -> Array:
    """Each row's fold, which is the same for a patient's rows, and has nothing to do with its side of a holdout."""
    keys = _keys(table, None)
    require_known_patients(table, keys)
    return scrambled(keys) % np.uint64(count)


def content_keys(table: Table) -> Array | None:
    """The key that each row has by its values, or None if every row has an identifier and so needs none."""
    if table.who and not table.who.missing().any():
        return None
    return _keys_of_values(table, np.arange(table.rows))


def patients(table: Table) -> Array:
    """For each row, its patient's number, counted from 0. A row without an identifier is a patient of its own."""
    rows = np.arange(table.rows)
    if not (series := table.who):
        return rows
    codes = np.unique(series.values, return_inverse=True)[1]
    return np.unique(np.where(series.missing(rows), table.rows + rows, codes), return_inverse=True)[1]


def count_patients(table: Table) -> int:
    return int(patients(table).max(initial=-1)) + 1


def require_known_patients(table: Table, units: Array, group: str | None = None) -> None:
    """Refuse to treat rows apart that seem to be one patient's. Only a simulation runs with unsettled columns."""
    named = table.identifier or table.columns.own(group) in table.unsettled
    for name, kind in table.unsettled.items():
        # Other values also repeat by chance, so they count only where nothing better is known.
        if kind != RECORD_NUMBER and (named or kind == OWN_TEXT):
            continue
        if _parted(table.columns[name], units) > (BY_CHANCE * table.rows if kind == CODE else 0):
            raise DataError(
                f"{name!r} looks like {kind} and repeats, so a patient may have several rows. Say which column "
                f"identifies a patient, as in fedmq.simulate(..., id={name!r}). If this one does not, drop it."
            )


def require_sound_groups(table: Table, group: str, keys: Array, min_rows: int) -> None:
    """No refusal depends on the share that is held out, since that would tell which values the groups have."""
    sizes = np.unique(keys, return_counts=True)[1]
    if len(sizes) < 2:
        raise DataError(f"The dataset has fewer than two values of {group!r}, so none can be held out.")
    if len(sizes) < min_rows and sizes.min() < min_rows:
        raise PolicyError(
            f"{group!r} has so few values that splitting by it could single rows out (min_rows). Use a `group` with "
            "more values, or leave it out."
        )
    if table.who and _parted(table.who, keys):
        raise DataError(
            f"Some patients have rows with several values of {group!r}, and could fall on both sides. "
            "Leave `group` out, and the rows are split by patient."
        )


def _parted(series: Series, units: Array) -> int:
    """How many rows have the value of an earlier row that lies in another unit."""
    present = series.present
    order = np.argsort(series.values[present], kind="stable")
    values, units = series.values[present][order], units[present][order]
    return int(((values[1:] == values[:-1]) & (units[1:] != units[:-1])).sum())


def _keys(table: Table, group: str | None) -> Array:
    """From the first of these that a row has: its group, its identifier, its own values."""
    rows, keys, keyless = np.arange(table.rows), np.zeros(table.rows, np.uint64), np.ones(table.rows, bool)
    table.require([group] if group else [])
    if group and table.columns[group].values.ndim > 1:
        raise DataError(f"{group!r} has several values for each row, so it cannot be a group.")
    for series in filter(None, (table.columns.get(group), table.who)):
        texts, codes = series.as_texts()
        hashes = np.array([seeds.derive("group", text) for text in texts], np.uint64)
        known = keyless & ~series.missing(rows)
        keys[known] = hashes[codes[known]]
        keyless &= ~known
    if keyless.any():
        kept = table.content_keys
        keys[keyless] = _keys_of_values(table, rows[keyless]) if kept is None else kept[keyless]
    return keys


def _keys_of_values(table: Table, rows: Array) -> Array:
    """The order of the columns and the spelling of names and labels make no difference."""
    contents = np.zeros(len(rows), np.uint64)
    for name, series in table.columns.items():
        cells = scrambled(_cells(series, rows) ^ np.uint64(seeds.derive("column", str(spelling.name_key(name)))))
        contents += cells if series.values.ndim > 1 else np.where(series.missing(rows), np.uint64(0), cells)
    # Equal rows are numbered, or a table of few distinct rows could not be split. Which has which number is immaterial.
    order = np.argsort(contents, kind="stable")
    copies = np.empty(len(rows), np.uint64)
    copies[order] = np.arange(len(rows)) - np.searchsorted(contents[order], contents[order])
    return scrambled(contents + scrambled(copies)) >> np.uint64(1)


def _cells(series: Series, rows: Array) -> Array:
    """64 bits for each cell. A number has the same ones whether it is stored as an integer or as a float."""
    if series.values.ndim > 1:
        digests = (hashlib.sha256(_bits(series.values[row]).tobytes()).digest()[:8] for row in rows)
        return np.frombuffer(b"".join(digests), "<u8")
    values = series.values[rows]
    if series.type == TEXT:
        labels = [seeds.derive("label", str(spelling.label_key(label))) for label in series.categories]
        return np.array([*labels, 0], np.uint64)[values]
    return values.view(np.uint64) if series.type == DATE else _bits(values)


def _bits(numbers: Array) -> Array:
    return (numbers.astype("<f8") + 0.0).view("<u8")  # Adding zero turns -0.0 into 0.0.
