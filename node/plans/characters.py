"""The characters by which a text can look like another."""

import unicodedata
from dataclasses import dataclass
from functools import lru_cache

from fedmq.shared.text import is_hidden

HIDDEN, LOOKALIKE = "hidden", "lookalike"


@dataclass(frozen=True)
class Mark:
    line: int
    kind: str
    character: str

    def __str__(self) -> str:
        danger = "is invisible, or changes what is seen" if self.kind == HIDDEN else "could pass for another character"
        return f"{name_of(self.character)} {danger}."


def name_of(character: str) -> str:
    return f"U+{ord(character):04X} ({unicodedata.name(character, 'a control character').lower()})"


@lru_cache(4096)
def kind_of(character: str) -> str | None:
    """A Latin letter with an accent shows what it is."""
    if character != "\n" and is_hidden(character):
        return HIDDEN
    parts = unicodedata.normalize("NFD", character)
    is_accented = len(parts) > 1 and parts[0].isascii() and parts[0].isalpha()
    return None if character.isascii() or is_accented else LOOKALIKE


def marks(text: str) -> list[Mark]:
    """Each such character once for each line that has it."""
    return [
        Mark(number, kind, character)
        for number, line in enumerate(text.split("\n"), 1)
        if not (line.isascii() and line.isprintable())
        for character in dict.fromkeys(line)
        if (kind := kind_of(character))
    ]
