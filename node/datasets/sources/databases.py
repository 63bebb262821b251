"""A table or the owner's query, through SQLAlchemy, on a connection that the database itself keeps read-only."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc

from fedmq.node.datasets import limits
from fedmq.node.datasets.tables import inference, typed
from fedmq.node.datasets.tables.cells import Cells, encoded
from fedmq.node.datasets.tables.column import Column, columns_named
from fedmq.node.state.query import Query, database_file, password_of
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.table import Series, Table
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.extras import require_extra
from fedmq.shared.text import listed

_READ_ONLY = {
    "postgresql": "SET TRANSACTION READ ONLY",
    "sqlite": "PRAGMA query_only = ON",
    "mysql": "START TRANSACTION READ ONLY",
    "mariadb": "START TRANSACTION READ ONLY",
    "oracle": "SET TRANSACTION READ ONLY",
}
# Without these, a server that has vanished is waited for during hours.
_POSTGRESQL = {"connect_timeout": "15", "keepalives_idle": "30", "keepalives_interval": "10", "keepalives_count": "3"}
_COMMENT_OR_TEXT = re.compile(
    r"""--[^\n]*|/\*.*?\*/|\b[eE]'(?:[^'\\]|\\.)*'|'[^']*'|"[^"]*"|\[[^\]']*\]|\$(\w*)\$.*?\$\1\$""", re.DOTALL
)
_SQLITE_MAGIC = b"SQLite format 3\0"
_BATCH_CELLS = 200_000
_ISO_DATE = r"^(\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?)?$"


def read(query: Query, reading: Reading, notes: Notes) -> Table:
    with _connection(query) as connection:
        streaming = {"stream_results": True, "no_parameters": True}
        result = connection.exec_driver_sql(_statement(query, connection), execution_options=streaming)
        columns = [_Values(column) for column in columns_named(list(result.keys()), reading, notes)]
        rows = 0
        for batch in result.partitions(max(1, _BATCH_CELLS // max(1, len(columns)))):
            rows += len(batch)
            limits.require_shape(rows, len(columns))
            for column, values in zip(columns, zip(*batch, strict=True), strict=True):
                column.add(values)
    notes.append(f"It was read from the database on {datetime.now():%Y-%m-%d at %H:%M}.")
    return Table({one.column.name: one.series(reading, has_types=not database_file(query)) for one in columns})


def is_sqlite(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC


def tables_in(path: Path) -> list[str]:
    """The tables and views of a SQLite file."""
    with _connection(Query(f"sqlite:///{path}", table="sqlite_master")) as connection:
        listing = (
            "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' ORDER BY 1"
        )
        return list(connection.exec_driver_sql(listing).scalars())


@contextmanager
def _connection(query: Query) -> Iterator[Any]:
    sqlalchemy, password = require_extra("sqlalchemy", "databases", "A database"), password_of(query)
    try:
        engine = sqlalchemy.create_engine(_url(sqlalchemy, query, password), poolclass=sqlalchemy.NullPool)
    except ImportError as error:
        raise ConfigError(f"This database needs its driver, {error.name}. Install it.") from None
    except (sqlalchemy.exc.ArgumentError, ValueError) as error:
        raise ConfigError(f"{query.url} is no URL that SQLAlchemy knows: {error}") from None
    try:
        with engine.connect() as connection:  # It ends with a rollback.
            connection.exec_driver_sql(_READ_ONLY[engine.name])
            yield connection
    except UnicodeEncodeError:  # Its message would quote a part of the password.
        raise ConfigError("The password is not text in UTF-8.") from None
    except (sqlalchemy.exc.SQLAlchemyError, ImportError, engine.dialect.loaded_dbapi.Error) as error:
        said = " ".join(str(getattr(error, "orig", None) or error).split())
        said = said.replace(password, "***") if password else said
        raise DataError(f"Cannot read {query}: {said[:500]}") from None


def _url(sqlalchemy: Any, query: Query, password: str | None) -> Any:
    url = sqlalchemy.make_url(query.url)
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() not in _READ_ONLY:
        raise ConfigError(
            f"fedmq cannot make a connection to {url.get_backend_name()} read-only, as it can to {listed(_READ_ONLY)}. "
            "Export the table as Parquet or CSV."
        )
    if url.get_backend_name() == "sqlite":
        if not Path(path := database_file(query) or "").is_file():
            raise DataError(f"{query.url} names no file. An absolute path has four slashes, as in sqlite:////srv/a.db.")
        return url.set(database=f"file:{quote(path)}", query={"mode": "ro", "uri": "true"})
    if url.get_backend_name() == "postgresql":
        url = url.set(query=_POSTGRESQL | dict(url.query))
    return url.set(password=password)


def _statement(query: Query, connection: Any) -> str:
    if query.table:
        quoted = connection.dialect.identifier_preparer.quote
        # SQLAlchemy doubles each % for drivers that would look for parameters, which these are told not to do.
        return f"SELECT * FROM {'.'.join(map(quoted, query.table.split('.')))}".replace("%%", "%")
    assert query.sql
    code = _COMMENT_OR_TEXT.sub(lambda found: " " * len(found[0]), query.sql)
    first, _, rest = code.partition(";")
    if not re.match(r"[\s(]*(select|with)\b", first, re.IGNORECASE) or rest.replace(";", "").strip():
        raise ConfigError("The query must be one SELECT statement, which may start with WITH.")
    return query.sql[: len(first)]


class _Values:
    """One column, batch by batch. A driver gives Python objects, whose type may change from one batch to the next."""

    def __init__(self, column: Column) -> None:
        self.column = column
        self._chunks: list[pa.Array] = []
        self._has_numbers = False

    def add(self, values: Sequence[Any]) -> None:
        self._has_numbers = self._has_numbers or not {int, float}.isdisjoint(map(type, values))
        array = typed.from_objects(self.column, values)
        self._chunks.append(encoded(self.column, array) if pa.types.is_string(array.type) else array)

    def series(self, reading: Reading, has_types: bool) -> Series:
        """SQLite has no types: a date is text, and a column of numbers may also hold words."""
        whole = self._whole()
        if has_types or not pa.types.is_dictionary(whole.type):
            return typed.read(self.column, whole)
        are_dates = all(
            pc.all(pc.match_substring_regex(one.dictionary, _ISO_DATE), min_count=0).as_py() for one in whole.chunks
        )
        if self._has_numbers or are_dates:
            return inference.typed(Cells.of(self.column, whole.chunks), inference.Conventions(reading))
        return typed.read(self.column, whole)

    def _whole(self) -> pa.ChunkedArray:
        kinds = {chunk.type for chunk in self._chunks} - {pa.null()} or {pa.null()}
        if len(kinds) > 1:
            values, self._chunks = [value for chunk in self._chunks for value in typed.objects(chunk)], []
            self.add(values)
            return pa.chunked_array(self._chunks)
        [kind] = kinds
        return pa.chunked_array([one if one.type == kind else pa.nulls(len(one), kind) for one in self._chunks], kind)
