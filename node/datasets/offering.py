"""From a table as it was read to the table that researchers get: with the owner's names, and without what they hid."""

import dataclasses
from collections.abc import Sequence

from fedmq.node.datasets import identifying
from fedmq.node.datasets.pseudonyms import Pseudonyms
from fedmq.node.datasets.sources.folders import Converted
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data import spelling
from fedmq.shared.data.table import DATE, FLOAT, IMAGES, TEXT, Table
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.text import counted, listed

_MOST_CLASSES = 100


def as_offered(table: Table, reading: Reading, pseudonyms: Pseudonyms, notes: Notes) -> Table:
    """Apply the owner's derived and hidden columns, identifier, new names and categories to a table as it was read."""
    for name, expression in reading.derive.items():
        table = with_derived(table, name, expression, notes)
    table.require(reading.named_columns)
    own = table.columns.own  # from any spelling of a column's name to the table's
    columns = dict(table.columns)
    identifier = own(reading.identifier) or table.identifier
    hidden = set(map(own, [*reading.hide, *(table.hidden if isinstance(table, Converted) else ())]))
    if table.data_type == IMAGES and (reading.hide or reading.rename):
        raise ConfigError("A folder of images has no columns to hide or rename.")
    if identifier and columns[identifier].values.ndim > 1:
        raise DataError(f"{identifier!r} has several values for each row, so it cannot be the identifier.")
    if identifier in hidden:  # Rows of one patient must still stay together.
        columns[identifier] = pseudonyms.column(columns[identifier])
    patients = None
    if not identifier and (record_number := identifying.repeating_record_number(table, reading)):
        patients = pseudonyms.column(columns[record_number]).values
        notes.append(
            f"Rows that share a value of {record_number!r} count as one patient, unless --id names another column."
        )
    declared = {own(name): _declared(name, table, values) for name, values in reading.categories.items()}
    # The offered name of each column that is kept.
    new = {name: name for name in columns if name not in hidden or name == identifier}
    new |= {own(old): spelling.plain(name) for old, name in reading.rename.items() if own(old) in new}
    if not new:
        raise ConfigError("--hide leaves no column.")
    if len(set(new.values())) < len(new):
        twice = {name for name in new.values() if list(new.values()).count(name) > 1}
        raise DataError(f"After renaming, several columns would be named {listed(map(repr, sorted(twice)))}.")
    offered = dataclasses.replace(
        table,
        columns={name: columns[old] for old, name in new.items()},
        paths=tuple(new[name] for name in table.paths if name in new),
        identifier=identifier and new[identifier],
        declared={new[name]: values for name, values in declared.items() if name in new and name not in hidden},
        is_whole_file=table.is_whole_file and not hidden,
        patients=patients,
    )
    return dataclasses.replace(offered, unsettled=identifying.unsettled(offered, reading))


def with_declared_categories(table: Table, min_cell: int) -> Table:
    """Declare the values of each column that has only a few, as an owner would. A simulation has no owner to do it."""
    declared = {}
    for name, series in table.columns.items():
        personal = name in (table.identifier, *table.paths, *table.unsettled)
        if personal or series.values.ndim > 1 or series.type == DATE or (series.type == FLOAT and not series.whole):
            continue
        values, counts = series.counted()
        common = values[counts >= min_cell] if series.type == TEXT else values  # as a run without `dp` discovers them
        if 0 < len(common) <= _MOST_CLASSES:
            declared[name] = tuple(common.tolist())
    return dataclasses.replace(table, declared=declared)


def with_derived(table: Table, name: str, expression: str, notes: Notes) -> Table:
    from fedmq.shared.data.expressions import evaluation  # It loads DuckDB, which few datasets need.

    name, expression = spelling.plain(name), expression.strip()
    if not name or table.columns.own(name) in table.paths:
        raise ConfigError("--derive takes NAME=EXPRESSION, and cannot replace a column of files.")
    try:
        series = evaluation.evaluated(expression, dataclasses.replace(table, identifier=None, paths=()))
    except (ConfigError, DataError) as error:
        raise type(error)(f"--derive {name}: {error}") from None
    gaps = f" It has no value in {counted(missing, 'row')}." if (missing := int(series.missing().sum())) else ""
    notes.append(f"{name!r} is derived, as {expression}.{gaps}")
    columns = table.columns | {table.columns.own(name): series}
    return dataclasses.replace(table, columns=columns, is_whole_file=False)


def _parsed(text: str, column_type: str) -> str | float | int:
    if column_type == TEXT:
        return text
    if column_type == FLOAT:
        return float(text)
    return int({"false": "0", "true": "1"}.get(text.lower(), text))


def _declared(name: str, table: Table, values: Sequence[str]) -> tuple[str | float | int, ...]:
    """The categories that the owner gave for a column, in its type. Raises unless they cover all its values."""
    series = table.columns[name]
    try:
        typed = [_parsed(value, series.type) for value in values]
    except ValueError:
        raise ConfigError(f"The categories of {name!r} must be {series.type}, as the column is.") from None
    known = spelling.Places(typed)
    if others := [value for value in series.counted()[0].tolist() if value not in known]:
        raise DataError(f"{name!r} also holds {listed(map(repr, others), 5)}. Add that to --categories.")
    return tuple(sorted(set(typed)))
