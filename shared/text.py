"""Text that somebody else wrote, made safe to show."""

import difflib
import html
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import TypeVar

from fedmq.shared.errors import ConfigError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_FORMULA = re.compile(r"\s*(=|[-+@].*[(|!])", re.DOTALL)  # A sign alone, as in the blood group -, runs nothing.
_CONTEXT = 50  # characters on each side of a marked place
_Label = TypeVar("_Label")
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]

# Letters and marks that draw nothing, though Unicode does not class them as format characters.
_BLANKS = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def is_hidden(character: str) -> bool:
    """Whether a character is invisible, moves the cursor, or changes the direction of the text."""
    if character == " ":
        return False
    return unicodedata.category(character)[0] in "CZ" or bool(_BLANKS.match(character))


def visible(text: str, keep: str = "") -> str:
    """`text` with every hidden character, except those in `keep`, spelled out as <U+XXXX>."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(f"<U+{ord(c):04X}>" if c not in keep and is_hidden(c) else c for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def in_bytes(size: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:,.1f} {unit}"
    return counted(round(size), "byte")


def listed(items: Iterable[object], most: int = 12) -> str:
    """Items for a message, separated by commas and cut short when there are many."""
    shown = [visible(str(item)) for item in items]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more if shown else "none"


def plain(value: object, shown: Callable[[str], str] = str) -> str:
    """Without Python's brackets, quotes and exponents. Each text in it goes through `shown`."""
    if isinstance(value, Mapping):
        return "; ".join(f"{key}: {plain(one, shown)}" for key, one in value.items()) or "none"
    if isinstance(value, list | tuple | set):
        return ", ".join(plain(one, shown) for one in value) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{Decimal(str(value)).normalize():f}"
    return "not set" if value is None else shown(str(value))


def shortened(text: str, most: int = 300) -> str:
    """On one line."""
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[:most]}..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """A question that names the likeliest meaning of a misspelt word, after a space. Or else nothing."""
    folded = {one.casefold(): one for one in known}
    close = difflib.get_close_matches(word[:200].casefold(), folded, n=1)
    return f" Did you mean {folded[close[0]]!r}?" if close else ""


def pointed(problem: str, source: str, place: int, length: int = 1) -> str:
    """The problem, and below it the part of `source` around a place, which is marked."""
    start, stop = max(0, place - _CONTEXT), place + min(length, _CONTEXT)
    parts = (source[start:place], source[place:stop], source[stop : stop + _CONTEXT])
    before, marked, after = (visible(re.sub(r"\s", " ", part)) for part in parts)
    before = f"...{before}" if start else before
    after = f"{after}..." if stop + _CONTEXT < len(source) else after
    return f"{problem}\n    {before}{marked}{after}\n    {' ' * len(before)}{'^' * max(1, len(marked))}"


def inert(label: _Label) -> _Label | str:
    """A label for a DataFrame, which may be printed or saved: no terminal obeys it, and no spreadsheet runs it."""
    if not isinstance(label, str):
        return label
    return f"'{visible(label)}" if _FORMULA.match(label) else visible(label)


def text_table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """The first `left` columns are aligned to the left, and the others to the right."""
    cells = [[visible(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        [cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row)] for row in cells
    )
    return "\n".join("  ".join(line).rstrip() for line in lines)


def html_table(rows: Sequence[Sequence[str]]) -> str:
    """For a notebook. The first row is the header."""
    lines = (
        "".join(f"<{tag} style='text-align:left'>{html.escape(visible(cell))}</{tag}>" for cell in row)
        for tag, row in zip(["th", *["td"] * len(rows)], rows, strict=False)
    )
    return f"<table class='tex2jax_ignore mathjax_ignore'>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


class Tabular:
    """Prints as a table, in a terminal and in a notebook."""

    _left = 1

    def _table(self) -> list[list[str]]:
        raise NotImplementedError

    def _remarks(self) -> list[str]:
        return []

    def as_text(self) -> tuple[list[list[str]], list[str]]:
        """The cells that it prints, with the header first, and the lines below them."""
        return self._table(), self._remarks()

    def __repr__(self) -> str:
        return "\n".join([text_table(self._table(), self._left), *map(visible, self._remarks())])

    def _repr_html_(self) -> str:
        remarks = (
            f"<p class='tex2jax_ignore mathjax_ignore'>{html.escape(visible(line))}</p>" for line in self._remarks()
        )
        return "".join([html_table(self._table()), *remarks])


def encoding_of(raw: bytes) -> str | None:
    """The encoding of a text, or None. Among more candidates than these, detection is wrong too often."""
    import charset_normalizer

    match = charset_normalizer.from_bytes(raw, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    return match.encoding if match is not None else None


def decoded(raw: bytes) -> str:
    """A small text file as editors save it, with plain line ends. Raises ValueError if it is no text."""
    if not (encoding := encoding_of(raw)):
        raise ValueError("It is not text in UTF-8")
    return re.sub(r"\r+\n?", "\n", raw.decode(encoding).removeprefix("\ufeff"))


def is_name(name: object) -> bool:
    """Whether `name` is safe in a path, a routing key and a pattern."""
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def checked_name(name: str, what: str) -> str:
    if not is_name(name):
        raise ConfigError(
            f"{name!r} cannot name a {what}: use 1 to 63 ASCII letters, digits, '-' and '_', "
            "starting with a letter or a digit."
        )
    return name
