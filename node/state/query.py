"""Where in a database a dataset comes from. It says where the password is kept, and never holds it."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from fedmq.shared.errors import ConfigError
from fedmq.shared.text import decoded

PASSWORD_VARIABLE = "FEDMQ_DATABASE_PASSWORD"
_HAS_PASSWORD = re.compile(r"://.*:.*@|(password|passwd|pwd|secret|token)(=|%3d)", re.IGNORECASE)
_SQLITE = re.compile(r"(sqlite(?:\+\w+)?:///)([^?]+)")


@dataclass(frozen=True)
class Query:
    """A table or a query in a database, for `simulate` to read as a node would.

    Args:
        url: As SQLAlchemy has it, without a password: "postgresql://reader@db.example/cdm" or "sqlite:///cdm.db".
        sql: One SELECT statement. Give either this or `table`.
        table: The name of a table or view, as NAME or SCHEMA.NAME.
        password_env: The environment variable that has the password. The default is FEDMQ_DATABASE_PASSWORD.
        password_file: A file that has the password instead.
        sql_file: The file that `sql` was read from, if any.

    Example:
        visits = fedmq.Query("sqlite:///lyon.db", "SELECT patient, age, sbp FROM visits WHERE age >= 18")
        federation = fedmq.simulate({"lyon": visits}, id="patient")
    """

    url: str
    sql: str | None = None
    table: str | None = None
    password_env: str | None = None
    password_file: str | None = None
    sql_file: str | None = None

    def __post_init__(self) -> None:
        if not self.url.startswith("sqlite") and _HAS_PASSWORD.search(self.url):
            raise ConfigError(
                "The database's URL is stored and shown, so it must hold no password. "
                f"Put that in the variable {PASSWORD_VARIABLE}, or in a file that --password-file names."
            )
        if not re.match(r"[\w+]+://", self.url):
            raise ConfigError("A database's URL looks like postgresql://USER@HOST/DATABASE or sqlite:///FILE.")
        if bool(self.sql and self.sql.strip()) == bool(self.table):
            raise ConfigError("Say what to read from the database, with either --table NAME or --query FILE.")
        if self.password_env and self.password_file:
            raise ConfigError("Give either --password-env or --password-file.")
        if self.password_env and not re.fullmatch(r"[A-Za-z_]\w*", self.password_env):
            raise ConfigError("--password-env takes the name of a variable, not its value.")

    def __str__(self) -> str:
        return f"{self.table or self.sql_file or 'a query'} at {self.url}"


def database_file(query: Query) -> str | None:
    """The file of a SQLite database."""
    return found[2] if (found := _SQLITE.match(query.url)) else None


def with_absolute_paths(query: Query) -> Query:
    return replace(
        query,
        url=_SQLITE.sub(lambda found: f"{found[1]}{_absolute(found[2])}", query.url),
        password_file=query.password_file and _absolute(query.password_file),
        sql_file=query.sql_file and _absolute(query.sql_file),
    )


def password_of(query: Query) -> str | None:
    """No message repeats what the flags say, which could be the password itself, given by mistake."""
    if query.password_file:
        try:
            return text_of(query.password_file).rstrip("\n")
        except ConfigError:
            raise ConfigError("The file that --password-file names cannot be read.") from None
    if query.password_env and query.password_env not in os.environ:
        raise ConfigError("The variable that --password-env names is not set.")
    return os.environ.get(query.password_env or PASSWORD_VARIABLE)


def require_unedited(query: Query) -> None:
    """An edit of the query's file is neither ignored nor taken up unasked."""
    if query.sql_file and Path(query.sql_file).is_file() and text_of(query.sql_file) != query.sql:
        raise ConfigError(
            f"The query has been edited since it was registered. Accept that with --query {query.sql_file}."
        )


def text_of(path: str | Path) -> str:
    try:
        return decoded(Path(_absolute(path)).read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from None


def _absolute(path: str | Path) -> str:
    return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111, since pathlib raises for an unknown user
