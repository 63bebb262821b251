"""Between a form's fields and what they say: where the data is, and how it is read."""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedmq.node.console import folders, forms
from fedmq.node.datasets.sources import databases
from fedmq.node.state import options
from fedmq.node.state.catalog import Dataset
from fedmq.node.state.query import Query, database_file
from fedmq.node.state.reading import Reading, from_flags
from fedmq.shared.errors import FedmqError
from fedmq.shared.text import visible

OF_READING = options.OF_READING | options.OF_OFFERING
OF_A_DATABASE = ("url", "table", "sql", "password_env", "password_file")
CHOICES = {
    "decimal": {".": "a point", ",": "a comma"},
    "dates": {"dmy": "dmy: day, month, year", "mdy": "mdy: month, day, year", "ymd": "ymd: year, month, day"},
    "hidden_cells": {"include": "include", "exclude": "exclude"},
}
_OWN_VARIABLES = "FEDMQ_"
_BLANKS = {"\t": "tab", " ": "space"}
_HARMLESS = {f"sslmode={mode}" for mode in ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")}


def typed(names: Collection[str]) -> dict[str, str]:
    """The options of reading stay as they are written, since a name or an expression may have a line break."""
    read: dict[str, Callable[[str], str]] = {"path": forms.path, **dict.fromkeys(OF_READING, forms.written)}
    return {name: read.get(name, forms.text)(name) for name in names}


def flags(texts: dict[str, str]) -> dict[str, Any]:
    """The fields of a `Reading` that were filled in. Where a flag may be repeated, a field has one on each line."""
    given: dict[str, Any] = {name: text for name, text in texts.items() if name in OF_READING}
    for name, text in given.items():
        if OF_READING[name].is_repeated:
            given[name] = [line for line in map(str.strip, text.split("\n")) if line]
    return _respelled(from_flags(given))


def texts_of(reading: Reading) -> dict[str, str]:
    """What `flags` makes this reading from."""
    texts = {}
    for name, value in vars(reading).items():
        if name == "categories":
            value = {column: ",".join(labels) for column, labels in value.items()}
        if name == "sep":
            value = _BLANKS.get(value, value)
        if isinstance(value, dict):
            value = [f"{key.replace('=', '<U+003D>')}={one}" for key, one in value.items()]
        parts = value if isinstance(value, list) else [] if value is None else [value]
        texts[name] = ("," if name == "pixel_range" else "\n").join(visible(str(part)) for part in parts)
    return texts


def _respelled(value: Any) -> Any:
    if isinstance(value, dict):
        return {_respelled(key): _respelled(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(_respelled, value))
    return forms.respelled(value) if isinstance(value, str) else value


def texts_of_source(dataset: Dataset) -> dict[str, str]:
    if dataset.query:
        return {name: vars(dataset.query)[name] or "" for name in OF_A_DATABASE}
    return {"path": dataset.source or ""}


def as_a_database(texts: dict[str, str]) -> dict[str, str] | None:
    """The fields for a SQLite database, if that is what the chosen file is."""
    with suppress(FedmqError, OSError):  # Reading it says why.
        if (path := folders.chosen(texts.get("path", ""))).is_file() and databases.is_sqlite(path):
            return dict.fromkeys(OF_A_DATABASE, "") | {"url": f"sqlite:///{path}"}
    return None


def tables(texts: dict[str, str]) -> list[str]:
    """Those to choose from, if the database is a file."""
    with suppress(FedmqError, OSError):
        if file := database_file(Query(texts.get("url", ""), table="any")):
            return databases.tables_in(folders.chosen(file))
    return []


def source(texts: dict[str, str], old: Dataset | None) -> Path | Query:
    """What a dataset is already read from may be read again, wherever it is."""
    stored = texts_of_source(old) if old else {}
    if "path" in texts:
        with forms.about("path"):
            return Path(texts["path"]) if texts["path"] and texts == stored else folders.chosen(texts["path"])
    if old and old.query and texts == {name: text.strip(" \n") for name, text in stored.items()}:
        return old.query
    with forms.about("url"):
        query = Query(**{name: text or None for name, text in texts.items()} | {"url": texts["url"]})  # type: ignore[arg-type]
    is_same_login = all(texts[name] == stored.get(name) for name in ("url", "password_env", "password_file"))
    if not is_same_login:
        _require_within_reach(query)
    return query


def _require_within_reach(query: Query) -> None:
    """Or an account could have any file or secret of the machine sent to a server, as a password."""
    if file := database_file(query):
        with forms.about("url"):
            folders.chosen(file)
    elif "?" in query.url and not set(query.url.partition("?")[2].split("&")) <= _HARMLESS:
        raise forms.Mend(
            "url", "After its ?, the address may only set sslmode. Ask whoever runs this machine for more."
        )
    if query.password_file:
        with forms.about("password_file"):
            folders.chosen(query.password_file)
    if query.password_env and not query.password_env.startswith(_OWN_VARIABLES):
        raise forms.Mend("password_env", f"The console only reads variables whose names start with {_OWN_VARIABLES}.")
