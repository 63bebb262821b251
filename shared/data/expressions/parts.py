"""The parts of a checked expression, each with the type that DuckDB gives it."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import duckdb

from fedmq.shared.data.expressions import engine
from fedmq.shared.data.table import Series
from fedmq.shared.errors import DataError


class Kind(enum.Enum):
    NUMBER = "a number"
    TRUTH = "true or false"
    TEXT = "text"
    DATE = "a date"
    INTERVAL = "an interval"
    NULL = "NULL"


_WHOLE = ("TINYINT", "SMALLINT", "INTEGER", "BIGINT")
_KINDS = {
    **dict.fromkeys((*_WHOLE, "DOUBLE"), Kind.NUMBER),
    **dict.fromkeys(("DATE", "TIMESTAMP", "TIMESTAMPTZ"), Kind.DATE),
    "BOOLEAN": Kind.TRUTH,
    "VARCHAR": Kind.TEXT,
    "INTERVAL": Kind.INTERVAL,
    '"NULL"': Kind.NULL,
}
_SAMPLES = {Kind.TEXT: "'1'", Kind.DATE: "'2000-01-01'", Kind.INTERVAL: "'1 day'", Kind.NULL: "NULL"}


@dataclass(frozen=True)
class Part:
    """`sql` is ours, and holds none of the researcher's text but quoted constants.

    A `constant` depends on no row, and has its `text` if it was written as one. A column has its `series`. A text
    that is a column or is chosen from some `is_label`, and any text has the columns of labels that it is made from as
    its `sources`. `level` counts the projections that must come before it.
    """

    sql: str
    type: str
    constant: bool = False
    text: str | None = None
    series: Series | None = None
    is_label: bool = False
    sources: frozenset[str] = frozenset()
    level: int = 0

    @property
    def kind(self) -> Kind:
        return _KINDS[self.type]

    @property
    def is_whole(self) -> bool:
        return self.type in _WHOLE


NULL = Part("NULL", '"NULL"', constant=True)


def combined(template: str, parts: Sequence[Part], type: str | None = None) -> Part:
    """The parts in the places of the template's {}. Without a `type`, DuckDB is asked for it."""
    sql, constant = template.format(*(part.sql for part in parts)), all(part.constant for part in parts)
    if type is None:
        # A sample stands for each part that varies. So what can fail here is a constant, and never a patient's value.
        samples = {f"p{at}": part for at, part in enumerate(parts) if not part.constant}
        named = (part.sql if part.constant else f"p{at}" for at, part in enumerate(parts))
        columns = (f"{_SAMPLES.get(part.kind, '1')}::{part.type} AS {name}" for name, part in samples.items())
        type = _type_of(template.format(*named), ", ".join(columns))
        sql = f"TRY({sql})"
    sources = sources_of(parts) if type == "VARCHAR" else frozenset()
    return Part(f"({sql})", type, constant, sources=sources, level=max((part.level for part in parts), default=0))


def sources_of(parts: Sequence[Part]) -> frozenset[str]:
    return frozenset(source for part in parts for source in part.sources)


@lru_cache(1024)
def _type_of(sql: str, samples: str) -> str:
    try:
        relation = engine.cursor().sql(f"SELECT {sql} FROM (SELECT {samples or 1})")
        found = str(relation.types[0]).replace("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ")
        try:
            relation.to_arrow_table()
        except duckdb.OutOfRangeException:
            if not samples:  # With samples, it may be they that do not fit.
                raise
    except duckdb.Error as error:
        words = str(error).partition("\n")[0].partition("Error: ")[2].removesuffix(".")
        raise DataError(f"{words.partition('. You might need')[0][:300]}.") from None
    if found not in _KINDS:
        raise DataError(f"This gives a value of the type {found}, which no column can have.")
    return found
