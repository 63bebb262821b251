"""Between a form's fields and what they say: where the data is, and how it is read."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from fedmq.node.console import folders, forms
from fedmq.node.state import options
from fedmq.node.state.catalog import Dataset
from fedmq.node.state.query import Query, database_file
from fedmq.node.state.reading import Reading, from_flags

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
    return {name: forms.text(name) for name in names}


def flags(texts: dict[str, str]) -> dict[str, Any]:
    """The fields of a `Reading` that were filled in. Where a flag may be repeated, a field has one on each line."""
    given: dict[str, Any] = {name: text for name, text in texts.items() if name in OF_READING}
    for name, text in given.items():
        if OF_READING[name].is_repeated:
            given[name] = [line for line in map(str.strip, text.split("\n")) if line]
    return from_flags(given)


def texts_of(reading: Reading) -> dict[str, str]:
    """What `flags` makes this reading from."""
    texts = {}
    for name, value in vars(reading).items():
        if name == "categories":
            value = {column: ",".join(labels) for column, labels in value.items()}
        if isinstance(value, dict):
            value = [f"{key}={' '.join(one.splitlines())}" for key, one in value.items()]
        if isinstance(value, list):
            value = ("," if name == "pixel_range" else "\n").join(map(str, value))
        texts[name] = "" if value is None else _BLANKS.get(value, str(value)) if name == "sep" else str(value)
    return texts


def texts_of_source(dataset: Dataset) -> dict[str, str]:
    if dataset.query:
        return {name: vars(dataset.query)[name] or "" for name in OF_A_DATABASE}
    return {"path": dataset.source or ""}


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
