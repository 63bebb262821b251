"""Code and values as text, the same on every Python.

`ast.unparse` and `repr` differ between Pythons in two ways: the quotes in an f-string, and which characters are
escaped. Both are written here as Python 3.11 writes them, which every later one reads.
"""

import ast
import copy
import re
from collections.abc import Sequence
from typing import Any

from fedmq.shared import syntax

_QUOTES = ("'", '"', '"""', "'''")  # in the order of preference

# The characters that Unicode has gained since version 14, which is Python 3.11's.
_ADDED = """
    897-897 CF3-CF3 ECE-ECE 1B4E-1B4F 1B7F-1B7F 1C89-1C8A 2427-2429 2FFC-2FFF 31E4-31EF A7CB-A7CD A7DA-A7DC
    105C0-105F3 10D40-10D8F 10EC2-10EFF 1123F-11241 11380-113E2 116D0-116E3 11B00-11BF9 11F00-11F5A 1342F-143FA
    16100-16139 16D40-16D79 18CFF-18CFF 1B132-1B132 1B155-1B155 1CC00-1CEB3 1D2C0-1D2D3 1DF25-1DF2A 1E030-1E08F
    1E4D0-1E5FF 1F6DC-1F6DC 1F774-1F77F 1F7D9-1F7D9 1F8B2-1F8C1 1FA75-1FA77 1FA87-1FA8F 1FAAD-1FAAF 1FABB-1FABF
    1FAC6-1FACF 1FADA-1FADF 1FAE8-1FAE9 1FAF7-1FAF8 1FBCB-1FBEF 2B739-2B739 2EBF0-2EE5D 31350-323AF
"""
_NEW_CHARACTER = re.compile("[" + re.sub(r"(\w+)\s*", lambda code: chr(int(code[1], 16)), _ADDED.strip()) + "]")


def literal(value: object) -> str:
    """The `repr` of a plain value."""
    return _without_new_characters(repr(value))


def unparse(node: ast.AST) -> str:
    return _without_new_characters(ast.unparse(_Strings(in_field=False).visit(copy.deepcopy(node))))


class _Strings(ast.NodeTransformer):
    """Puts a name in the place of each f-string. That name is its finished text, which `ast.unparse` leaves alone.

    `in_field` says that the tree lies between the braces of an f-string. Plain strings are then written here too.
    """

    def __init__(self, in_field: bool) -> None:
        self._in_field = in_field

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        parts = _parts(node)
        text = "f" + (_quoted([("".join(text for text, _ in parts), False)]) if self._in_field else _quoted(parts))
        return ast.Name(text) if _reads_as(text, node) else node  # One that Python 3.11 lacks is left to this Python.

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if self._in_field and isinstance(node.value, str):
            return ast.Name((node.kind or "") + _quoted([(node.value, False)]))
        return node

    def visit_Interpolation(self, node: Any) -> ast.AST:
        node.str = unparse(node.value)  # A t-string's field keeps its first text, whatever has been renamed in it.
        return node


def _parts(node: ast.JoinedStr) -> list[tuple[str, bool]]:
    """The text of each piece of an f-string, and whether tabs and line ends may be escaped in it."""
    parts = []
    for piece in node.values:
        if isinstance(piece, ast.FormattedValue):
            parts.append((_field(piece), False))
        elif isinstance(piece, ast.Constant):
            parts.append((str(piece.value).replace("{", "{{").replace("}", "}}"), True))
    return parts


def _field(node: ast.FormattedValue) -> str:
    # What needs brackets in a field also needs them before an `if`: a lambda, a condition, an assignment.
    value = _Strings(in_field=True).visit(copy.deepcopy(node.value))
    text = ast.unparse(ast.IfExp(ast.Name("_"), value, ast.Name("_"))).removesuffix(" if _ else _")
    if text.startswith("{"):
        text = f" {text}"
    if node.conversion != -1:
        text += f"!{chr(node.conversion)}"
    if isinstance(node.format_spec, ast.JoinedStr):
        text += ":" + "".join(part for part, _ in _parts(node.format_spec))
    return f"{{{text}}}"


def _quoted(parts: Sequence[tuple[str, bool]]) -> str:
    """The parts as one string, between the first kind of quotes that none of them holds."""
    quotes, body = list(_QUOTES), ""
    for raw, on_one_line in parts:
        text = "".join(_escaped(character, on_one_line) for character in raw)
        free = [quote for quote in quotes if quote not in text and (len(quote) == 3 or "\n" not in text)]
        if not free:  # Quotes must be escaped after all.
            text = repr(raw)[1:-1]
            free = [quote for quote in quotes if quote[0] == repr(raw)[0]][:1]
        elif text:
            free.sort(key=lambda quote: text.endswith(quote[0]))
            if text.endswith(free[0][0]):
                text = f"{text[:-1]}\\{text[-1]}"
        if not free:
            return "'''" + "".join(repr(f'"{raw}')[2:-1] for raw, _ in parts) + "'''"
        quotes, body = free, body + text
    return quotes[0] + body + quotes[0]


def _escaped(character: str, on_one_line: bool) -> str:
    kept = character.isprintable() or (character in "\t\n" and not on_one_line)
    return character if kept and character != "\\" else _escape(character)


def _escape(character: str) -> str:
    return character.encode("unicode_escape").decode()


def _without_new_characters(text: str) -> str:
    return _NEW_CHARACTER.sub(lambda found: _escape(found[0]), text)


def _reads_as(text: str, node: ast.JoinedStr) -> bool:
    try:
        return ast.unparse(syntax.parse(text)) == ast.unparse(node)
    except SyntaxError:
        return False
