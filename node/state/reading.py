"""What an owner can say about how a file is to be read. Whatever is left unsaid is worked out from the file."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from fedmq.shared.data import spelling
from fedmq.shared.errors import ConfigError

Notes = list[str]  # what a reader decided or left out, for the owner to check
_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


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

    def __post_init__(self) -> None:
        object.__setattr__(self, "sep", _SEPARATORS.get(self.sep or "", self.sep))
        if self.sep is not None and (len(self.sep) != 1 or self.sep in '"\r\n'):
            raise ConfigError(f"--sep takes one character, or tab or space, not {self.sep!r}.")
        if self.decimal not in (None, ".", ","):
            raise ConfigError(f"--decimal takes a point or a comma, not {self.decimal!r}.")
        if self.dates not in (None, "dmy", "mdy"):
            raise ConfigError(f"--dates takes dmy or mdy, not {self.dates!r}.")
        try:
            # Python has no public way to tell a text encoding from a codec such as base64.
            if self.encoding and not codecs.lookup(self.encoding)._is_text_encoding:  # noqa: SLF001
                raise LookupError
        except LookupError:
            raise ConfigError(f"{self.encoding!r} is not an encoding. Try utf-8, cp1252, cp1250 or utf-16.") from None

    def plus(self, changes: Mapping[str, Any]) -> "Reading":
        """A flag that may be repeated adds to what was said, so that hiding one column never shows another."""
        repeatable = ("hide", "open", "na", "text")
        added = {name: list(dict.fromkeys([*vars(self)[name], *changes.get(name, ())])) for name in repeatable}
        merged = {name: vars(self)[name] | changes.get(name, {}) for name in ("rename", "categories")}
        return replace(self, **{**changes, **added, **merged})

    def name_in_file(self, offered: str) -> str:
        return next((old for old, new in self.rename.items() if spelling.plain(new) == offered), offered)

    @property
    def missing_spellings(self) -> list[str]:
        """--na -99 also means -99.0, as a column of floats has it. Three zeros could be thousands."""
        words = [re.sub(r"(?<=\d)[.,]00?$", "", word.strip()) for word in self.na]
        endings = ["", *(mark + "0" * count for mark in ".," for count in (1, 2, *range(4, 17)))]
        return [word + end for word in words for end in (endings if re.fullmatch(r"-?\d+", word) else [""])]


def from_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Reading` that were given, from their text on a command line or in a form."""
    given = {one.name: flags[one.name] for one in fields(Reading) if flags.get(one.name)}
    for name, shape in (("rename", "OLD=NEW"), ("categories", "COLUMN=A,B")):
        pairs = [text.partition("=") for text in given.get(name, ())]
        if not all(key and value.strip() for key, _, value in pairs):
            raise ConfigError(f"--{name} takes {shape}.")
        given |= (
            {name: {key: value if name == "rename" else _parts([value]) for key, _, value in pairs}} if pairs else {}
        )
    given |= {name: _parts(given[name]) for name in ("columns", "skip") if name in given}
    try:
        given |= {"skip": list(map(int, given["skip"]))} if "skip" in given else {}
        return given | ({"header": int(given["header"])} if "header" in given else {})
    except ValueError:
        raise ConfigError("--header and --skip take the numbers of lines.") from None


def _parts(texts: list[str]) -> list[str]:
    return [part.strip() for text in texts for part in text.split(",")]
