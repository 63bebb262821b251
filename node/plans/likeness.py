"""How two texts differ, and how much of one the other has."""

import ast
import difflib
import re
from functools import lru_cache

from rapidfuzz.distance import Levenshtein

from fedmq.shared import syntax

_MOST_LINES = 20_000  # that are compared, since the time grows with their square
_CONTEXT = 3  # lines around a change
_WORDS_IN_A_RUN = 3


def diff(old: str, new: str) -> list[str]:
    """Lines that start with a space, - or +, under a heading for each part that has changed."""
    before, now = old.split("\n"), new.split("\n")
    if max(len(before), len(now)) > _MOST_LINES:
        return [f"@@ One of the two has more than {_MOST_LINES:,} lines, so they are not compared. @@"]
    matcher, lines = difflib.SequenceMatcher(), []
    # difflib's own search takes minutes for some texts, so it only cuts these changes into hunks.
    matcher.opcodes = list(map(tuple, Levenshtein.opcodes(before, now)))  # type: ignore[attr-defined]
    for hunk in matcher.get_grouped_opcodes(_CONTEXT) if old != new else ():
        lines.append(f"@@ from line {hunk[0][3] + 1} @@")
        for kind, old_start, old_stop, start, stop in hunk:
            lines += [f"-{line}" for line in before[old_start:old_stop] if kind != "equal"]
            lines += [f"{' ' if kind == 'equal' else '+'}{line}" for line in now[start:stop]]
    return lines


def share_kept(old: str, new: str) -> float:
    """Of the old plan's runs of words, from 0 to 1. Adding code or comments to a copy does not lower it."""
    runs = _runs(old)
    return len(runs & _runs(new)) / len(runs) if runs else 0.0


@lru_cache(256)
def _runs(source: str) -> frozenset[int]:
    """Without comments and docstrings. The names that a plan makes up all count as one word."""
    try:
        tree = syntax.parse(source)
        source = ast.unparse(_Anonymous(tree).visit(tree))
    except syntax.UNREADABLE:
        pass
    words = re.findall(r"\w+|\S", source)
    starts = range(len(words) - _WORDS_IN_A_RUN + 1)
    return frozenset(hash(tuple(words[start : start + _WORDS_IN_A_RUN])) for start in starts)


class _Anonymous(ast.NodeTransformer):
    def __init__(self, tree: ast.AST) -> None:
        nodes = list(ast.walk(tree))
        self._own = {one.id for one in nodes if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)}
        self._own |= {one.arg for one in nodes if isinstance(one, ast.arg)}
        self._own |= {one.name for one in nodes if isinstance(one, ast.ClassDef)}

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name("_") if node.id in self._own else node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg("_")

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        node.name = "_"
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)
