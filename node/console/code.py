"""A researcher's text as the pieces of its lines, with their colours, and with each doubtful character marked."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from pygments.lexers import PythonLexer
from pygments.token import STANDARD_TYPES

from fedmq.node.plans import characters

_LONGEST_COLOURED = 100_000  # characters. Colouring takes about a second for each 200,000.


@dataclass(frozen=True)
class Piece:
    """`style` is a class of the style sheet. `doubt` names the characters, if they are doubtful."""

    text: str
    style: str = ""
    doubt: str = ""


def lines(text: str, is_python: bool) -> list[list[Piece]]:
    found: list[list[Piece]] = [[]]
    for style, token in _tokens(text) if is_python and len(text) <= _LONGEST_COLOURED else [("", text)]:
        for index, part in enumerate(token.split("\n")):
            if index:
                found.append([])
            found[-1] += marked(part, style)
    return found[:-1] if text.endswith("\n") else found


def marked(text: str, style: str = "") -> list[Piece]:
    if text.isascii() and text.isprintable():
        return [Piece(text, style)]
    runs = ((kind, "".join(run)) for kind, run in itertools.groupby(text, characters.kind_of))
    return [Piece(run, style, characters.name_of(run[0]) if kind else "") for kind, run in runs]


def _tokens(source: str) -> Iterator[tuple[str, str]]:
    """Unprocessed, since pygments would otherwise change line ends and drop a byte order mark."""
    for _, kind, token in PythonLexer().get_tokens_unprocessed(source):
        yield STANDARD_TYPES.get(kind, ""), token
