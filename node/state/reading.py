"""What an owner can say about how a file is to be read. Whatever is left unsaid is worked out from the file."""

import codecs
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from fedmq.shared.data import spelling
from fedmq.shared.errors import ConfigError

Notes = list[str]  # what a reader decided or left out, for the owner to check
_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
_ADDED_TO = ("hide", "open", "na", "text", "number", "upper", "shares", "leave_out")
_OF_COLUMNS = ("hide", "open", "text", "number", "upper", "shares")
_OPPOSITES = {"text": "number", "number": "text", "skip": "keep", "keep": "skip"}


@dataclass(frozen=True)
class Reading:
    """Each field is a flag of `dataset add`. Columns go by their names in the file, and lines by their numbers."""

    identifier: str | None = None
    hide: list[str] = field(default_factory=list)
    open: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    sep: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    na: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    header: int | None = None
    skip: list[int] = field(default_factory=list)
    sheet: str | None = None
    dates: str | None = None
    text: list[str] = field(default_factory=list)
    categories: dict[str, list[str]] = field(default_factory=dict)
    number: list[str] = field(default_factory=list)
    upper: list[str] = field(default_factory=list)
    shares: list[str] = field(default_factory=list)
    keep: list[int] = field(default_factory=list)
    years_from: list[str] = field(default_factory=list)
    hidden_cells: str | None = None
    pixel_range: list[float] = field(default_factory=list)
    orient: str | None = None
    leave_out: list[str] = field(default_factory=list)
    derive: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "sep", _SEPARATORS.get(self.sep or "", self.sep))
        if self.sep is not None and (len(self.sep) != 1 or self.sep in '"\r\n'):
            raise ConfigError(f"--sep takes one character, or tab or space, not {self.sep!r}.")
        if self.decimal not in (None, ".", ","):
            raise ConfigError(f"--decimal takes a point or a comma, not {self.decimal!r}.")
        if self.dates not in (None, "dmy", "mdy", "ymd"):
            raise ConfigError(f"--dates takes dmy, mdy or ymd, not {self.dates!r}.")
        if self.hidden_cells not in (None, "include", "exclude"):
            raise ConfigError(f"--hidden-cells takes include or exclude, not {self.hidden_cells!r}.")
        if wrong := [text for text in self.years_from if not re.fullmatch(r"(.+=)?[12][0-9]{3}", text)]:
            raise ConfigError(f"--years-from takes a year such as 1930, or COLUMN=1930, not {wrong[0]!r}.")
        if self.pixel_range and not (len(self.pixel_range) == 2 and 0 < _span(self.pixel_range) < math.inf):
            raise ConfigError("--range takes the lowest and the highest value, as in --range=-1000,3000.")
        if self.orient not in (None, "keep") and not _is_orientation(self.orient or ""):
            raise ConfigError(f"--orient takes three letters such as RAS or LPS, or keep, not {self.orient!r}.")
        try:
            # Python has no public way to tell a text encoding from a codec such as base64.
            if self.encoding and not codecs.lookup(self.encoding)._is_text_encoding:  # noqa: SLF001
                raise LookupError
        except (LookupError, ValueError):
            raise ConfigError(
                f"{self.encoding!r} is not an encoding. For --encoding, try utf-8, cp1252, cp1250 or utf-16."
            ) from None

    def plus(self, changes: Mapping[str, Any]) -> "Reading":
        """A flag that may be repeated adds to what was said, so that hiding one column never shows another.

        Of two flags that contradict each other, the later one holds.
        """
        earlier = vars(self) | {
            name: [one for one in vars(self)[name] if one not in changes.get(opposite, ())]
            for name, opposite in _OPPOSITES.items()
        }
        added = {name: list(dict.fromkeys([*earlier[name], *changes.get(name, ())])) for name in _ADDED_TO}
        added["years_from"] = [*self.years_from, *changes.get("years_from", ())]
        merged = {name: earlier[name] | changes.get(name, {}) for name in ("rename", "categories", "derive")}
        return Reading(**{**earlier, **changes, **added, **merged})

    def with_column_as(self, old: str, new: str | None) -> "Reading":
        """For a file whose column has a `new` name, by which researchers need not know it. None forgets the column."""

        def moved(name: str | None) -> str | None:
            return new if name == old else name  # Another spelling may be another column.

        def requalified(text: str) -> str | None:
            column, value = for_column(text)
            return text if column is None else (now := moved(column)) and f"{now}={value}"

        changes: dict[str, Any] = {"identifier": moved(self.identifier)}
        changes |= {name: list(filter(None, map(moved, vars(self)[name]))) for name in _OF_COLUMNS}
        changes |= {name: list(filter(None, map(requalified, vars(self)[name]))) for name in ("na", "years_from")}
        for name in ("rename", "categories"):
            changes[name] = {now: value for column, value in vars(self)[name].items() if (now := moved(column))}
        if new and new not in changes["rename"] and (new not in changes["hide"] or new == changes["identifier"]):
            changes["rename"][new] = old
        return replace(self, **changes)

    @property
    def hides_identifier(self) -> bool:
        return self.identifier in spelling.Spelled(dict.fromkeys(self.hide))

    @property
    def left_out(self) -> list[str]:
        """The hidden columns, but for an identifier, of which researchers get pseudonyms."""
        return [name for name in self.hide if spelling.name_key(name) != spelling.name_key(self.identifier)]

    def skips(self, column: str) -> bool:
        """Whether nothing in it matters, so that it is read as a hidden one is."""
        return False

    def name_in_file(self, offered: str) -> str:
        return next((old for old, new in self.rename.items() if spelling.plain(new) == offered), offered)

    def offered_name(self, in_file: str) -> str:
        return spelling.plain(spelling.Spelled(self.rename).get(in_file, in_file))

    @property
    def named_columns(self) -> list[str]:
        """Every column that a flag speaks of."""
        qualified = [column for text in (*self.na, *self.years_from) if (column := for_column(text)[0])]
        typed = [*self.text, *self.number, *self.upper, *self.shares]
        identifier = [self.identifier] if self.identifier else []
        return [*self.hide, *self.rename, *self.categories, *typed, *qualified, *identifier]


def for_column(text: str) -> tuple[str | None, str]:
    """The two parts of COLUMN=VALUE. A VALUE alone holds for every column, and so does one such as <=5."""
    column, _, value = text.partition("=")
    return (column, value) if value and re.search(r"\w", column) else (None, text)


def from_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Reading` that were given, from their text on a command line or in a form."""
    given = {one.name: flags[one.name] for one in fields(Reading) if flags.get(one.name)}
    return {name: _PARSERS[name](value) if name in _PARSERS else value for name, value in given.items()}


def _span(ends: list[float]) -> float:
    return ends[1] - ends[0]


def _is_orientation(letters: str) -> bool:
    return len(letters) == 3 and all(set(letters) & set(axis) for axis in ("RL", "AP", "SI"))


def _parts(texts: list[str]) -> list[str]:
    return [part.strip() for text in texts for part in text.split(",")]


def pairs(texts: list[str], usage: str) -> dict[str, str]:
    parts = [text.partition("=") for text in texts]
    if not all(key and value.strip() for key, _, value in parts):
        raise ConfigError(usage)
    return {key: value for key, _, value in parts}


def _categories(texts: list[str]) -> dict[str, list[str]]:
    return {column: _parts([labels]) for column, labels in pairs(texts, "--categories takes COLUMN=A,B.").items()}


def _line(text: str | int) -> int:
    try:
        return int(text)
    except ValueError:
        raise ConfigError("--header, --skip and --keep take the numbers of lines.") from None


def _lines(texts: list[str]) -> list[int]:
    return list(map(_line, _parts(texts)))


def _range(text: str) -> list[float]:
    try:
        return list(map(float, _parts([text])))
    except ValueError:
        raise ConfigError("--range takes two numbers, as in --range=-1000,3000.") from None


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "rename": lambda texts: pairs(texts, "--rename takes OLD=NEW."),
    "derive": lambda texts: pairs(texts, "--derive takes NAME=EXPRESSION."),
    "categories": _categories,
    "columns": _parts,
    "header": _line,
    "skip": _lines,
    "keep": _lines,
    "pixel_range": _range,
}
