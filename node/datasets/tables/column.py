"""What the owner has said of each column."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fedmq.node.datasets import limits
from fedmq.node.state.reading import Notes, Reading, for_column
from fedmq.shared.data import spelling
from fedmq.shared.errors import DataError
from fedmq.shared.text import listed


@dataclass(frozen=True)
class Column:
    """`flags` has the fields of `Reading` that name this column. `na` and `years_from` are what holds for it."""

    name: str
    flags: frozenset[str]
    na: Sequence[str]
    years_from: int | None
    notes: Notes

    @property
    def is_verbatim(self) -> bool:
        """Whether its text is kept as written, with no rule about numbers, dates or labels."""
        return bool(self.flags & {"text", "identifier"})

    @property
    def is_hidden(self) -> bool:
        """Whether no value of it is ever offered, so that nothing in it is a reason to refuse the file."""
        return "hide" in self.flags and "identifier" not in self.flags

    def note(self, what: str) -> None:
        if not self.is_hidden:
            self.notes.append(f"{self.name!r}: {what}.")


def columns_named(written: Sequence[str], reading: Reading, notes: Notes) -> list[Column]:
    limits.require_shape(0, len(written))
    limits.require_cell(max(map(len, written), default=0), "The header")
    names = list(map(spelling.plain, written))
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise DataError(
            f"Several columns are named {listed(map(repr, twice))}. Give each its own name, or use --columns."
        )
    own = spelling.Spelled(dict.fromkeys(names)).own
    flags = defaultdict[str | None, set[str]](set)
    flags[own(reading.identifier)].add("identifier")
    for flag in ("hide", "text", "number", "upper", "shares"):
        for name in getattr(reading, flag):
            flags[own(name)].add(flag)
    for name in filter(reading.skips, names):
        flags[name].add("hide")
    for name in read_by(reading.derive.values()):  # What is derived from it is offered, so it is read like any other.
        flags[own(name)].discard("hide")
    na = defaultdict[str | None, list[str]](list)
    for column, value in map(for_column, reading.na):
        na[own(column)].append(value.strip())
    years = {own(column): int(year) for column, year in map(for_column, reading.years_from)}
    return [
        Column(name, frozenset(flags[name]), [*na[None], *na[name]], years.get(name, years.get(None)), notes)
        for name in names
    ]


def read_by(expressions: Collection[str]) -> list[str]:
    if not expressions:
        return []
    from fedmq.shared.data.expressions import syntax  # It loads DuckDB, which few datasets need.

    return [name for expression in expressions for name in syntax.parsed(expression.strip()).columns]
