"""Parsing Python from several threads. In CPython 3.11.5 to 3.11.7, two calls of `ast.parse` at once may fail."""

import ast
import threading

UNREADABLE = (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError)  # what parsing may raise
_turn = threading.RLock()


def parse(source: str | bytes) -> ast.Module:
    with _turn:
        return ast.parse(source)


def parse_expression(source: str) -> ast.expr:
    with _turn:
        return ast.parse(source, mode="eval").body
