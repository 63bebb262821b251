"""The flags of both `dataset add` and `dataset update`. Each is a field of `Reading`, `Query` or `Budget`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import typer

_MANY = list[str]


class _Flag(NamedTuple):
    kind: Any
    name: str
    takes: str
    help: str


_FLAGS = {
    # What researchers get
    "identifier": _Flag(str, "--id", "COLUMN", "The patient's identifier. Rows that share one are one patient."),
    "hide": _Flag(_MANY, "--hide", "COLUMN", "Keep a column from every researcher."),
    "open": _Flag(_MANY, "--open", "COLUMN", "Offer a DICOM tag, or a column that seems to identify patients."),
    "rename": _Flag(_MANY, "--rename", "OLD=NEW", "Offer a column by another name."),
    "derive": _Flag(_MANY, "--derive", "NAME=EXPRESSION", "Add or replace a column, by SQL that may read hidden ones."),
    "categories": _Flag(_MANY, "--categories", "COLUMN=A,B", "Declare a column's classes, as a budget needs."),
    "epsilon": _Flag(float, "--epsilon", "E", "A privacy budget, for all researchers together and for good."),
    "delta": _Flag(float, "--delta", "D", "The budget's delta, well below 1 / patients."),
    # A database
    "url": _Flag(str, "--database", "URL", "Such as postgresql://USER@HOST/NAME or sqlite:///FILE."),
    "table": _Flag(str, "--table", "NAME", "The table or view to read."),
    "sql_file": _Flag(str, "--query", "FILE", "A file with the SELECT statement to run."),
    "password_env": _Flag(str, "--password-env", "NAME", "The variable with the password."),
    "password_file": _Flag(str, "--password-file", "FILE", "The file with the password."),
    # Where the table is
    "sep": _Flag(str, "--sep", "CHAR", "What separates the cells: a character, tab or space."),
    "encoding": _Flag(str, "--encoding", "NAME", "Such as utf-8, cp1252 or cp1250."),
    "sheet": _Flag(str, "--sheet", "NAME", "The sheet of a workbook."),
    "hidden_cells": _Flag(str, "--hidden-cells", "include|exclude", "For a sheet's hidden rows and columns."),
    "columns": _Flag(_MANY, "--columns", "A,B,...", "The names of the columns, or which arrays to take."),
    "header": _Flag(int, "--header", "LINE", "The line with the names of the columns."),
    "skip": _Flag(_MANY, "--skip", "LINE,...", "Lines that are no part of the table."),
    "keep": _Flag(_MANY, "--keep", "LINE,...", "Lines that are patients, whatever they look like."),
    # What the cells mean
    "decimal": _Flag(str, "--decimal", ".|,", "The decimal mark."),
    "dates": _Flag(str, "--dates", "dmy|mdy|ymd", "Whether 01/02/24 has the day, the month or the year first."),
    "years_from": _Flag(_MANY, "--years-from", "YEAR|COLUMN=YEAR", "The earliest year that two digits can mean."),
    "na": _Flag(_MANY, "--na", "VALUE|COLUMN=VALUE", "Another way in which a missing value is written."),
    "text": _Flag(_MANY, "--text", "COLUMN", "Keep a column as the text that it is written as."),
    "number": _Flag(_MANY, "--number", "COLUMN", "Read a column as numbers, although they look like codes."),
    "upper": _Flag(_MANY, "--upper", "COLUMN", "Put a column's labels in upper case, since case means nothing."),
    "shares": _Flag(_MANY, "--shares", "COLUMN", "In a column of percentages, 0.6 without a sign is 60%."),
    # Images and scans
    "pixel_range": _Flag(str, "--range", "LOW,HIGH", "The values that become 0 and 1, in images of over 8 bits."),
    "orient": _Flag(str, "--orient", "RAS|keep", "Turn all scans to one orientation, or keep each as it is."),
    "leave_out": _Flag(_MANY, "--leave-out", "PATTERN", "Files, folders or DICOM series that are no part of it."),
}


_OF_OFFERING = ("hide", "open", "categories", "epsilon", "delta")
_OF_A_DATABASE = ("url", "table", "sql_file", "password_env", "password_file")


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command every flag here, in place of its `**flags`."""
    return _with(command, _FLAGS)


def with_reading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Only those that say how a file is read."""
    return _with(command, {name: one for name, one in _FLAGS.items() if name not in (*_OF_OFFERING, *_OF_A_DATABASE)})


def _with(command: Callable[..., None], flags: Mapping[str, _Flag]) -> Callable[..., None]:
    signature = inspect.signature(command)
    parameters = [one for one in signature.parameters.values() if one.kind != one.VAR_KEYWORD]
    for name, flag in flags.items():
        option = typer.Option(flag.name, metavar=flag.takes, help=flag.help)
        annotation = Annotated[flag.kind | None, option]  # type: ignore[name-defined]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command
