"""An expression's parse tree, within stated limits, and whether it is plain enough to need no study."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import duckdb

from fedmq.shared.data.expressions import engine
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import pointed

MAX_LENGTH = 1_000_000  # characters, which leaves room for an IN list of 100,000 codes
MAX_WORDS = 5_000  # names, keywords and operators
MAX_DEPTH = 100  # operations within operations
_MAX_CASE_SUBJECT = 30  # tokens between CASE and its first WHEN. The parser copies them for each WHEN.
_PREFIX = "SELECT "
_WORD = re.compile(rb"\w+|.", re.DOTALL)
_CONSTANTS = (duckdb.token_type.numeric_const, duckdb.token_type.string_const)
_TOO_DEEP = f"An expression nests at most {MAX_DEPTH} operations. Derive a part of it first."

Node = dict[str, Any]  # as DuckDB's json_serialize_sql gives it


@dataclass(frozen=True)
class Expression:
    text: str
    root: Node

    def problem(self, words: str, node: Node) -> str:
        """A message that shows where `node` stands in the text."""
        places = (one for one in walk(node) if one.get("query_location", MAX_LENGTH * 8) < MAX_LENGTH * 8)
        placed = next(places, None)
        if not placed:
            return pointed(words, self.text, 0, len(self.text))
        return _at(words, self.text, placed["query_location"] - len(_PREFIX), placed["query_location_length"])

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(node["column_names"][-1] for node in walk(self.root) if is_column(node)))

    @property
    def is_plain(self) -> bool:
        """Whether it only compares single columns with constants, tests for NULL, and joins those with AND."""
        return _is_plain(self.root)


@lru_cache(256)
def parsed(text: str) -> Expression:
    """Nothing may change the tree, which is shared."""
    if len(text) > MAX_LENGTH:
        raise ConfigError(f"An expression has at most {MAX_LENGTH:,} characters, and this one has {len(text):,}.")
    if unfit := re.search("[\0\ud800-\udfff]", text):
        raise ConfigError(pointed("An expression cannot hold this character.", text, unfit.start()))
    _require_modest(text)
    found = _serialized(text)
    if found["error"]:
        place = int(found.get("position", len(_PREFIX))) - len(_PREFIX)
        words = found["error_message"].partition("\n")[0][:200]
        raise ConfigError(_at(f"This is no SQL expression: {words}.", text, place))
    [query, *more] = [statement["node"] for statement in found["statements"]]
    [root, *others] = query.pop("select_list", [{}])
    if more or others or query != _bare_query() or "alias" in root:
        words = (
            "This is more than one expression. A name with a space goes in double quotes, and a text in single ones."
        )
        raise ConfigError(pointed(words, text, 0, len(text)))
    if _depth(root) > MAX_DEPTH:
        raise ConfigError(_TOO_DEEP)
    return Expression(text, root)


def operands(node: Node) -> list[Node]:
    """In the order in which they are written."""
    match node["class"]:
        case "FUNCTION":
            return [argument["expression"] for argument in node.get("arguments", ())]
        case "CASE":
            checks = [check[part] for check in node["case_checks"] for part in ("when_expr", "then_expr")]
            return [*checks, node["else_expr"]]
    named = [node[key] for key in ("child", "left", "right", "input", "lower", "upper") if key in node]
    return named or node.get("children", [])


def walk(root: Node) -> Iterator[Node]:
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        waiting += reversed(operands(node))


def is_column(node: Node) -> bool:
    return node["class"] == "COLUMN_REF"


def _is_constant(node: Node) -> bool:
    return node["class"] == "CONSTANT" or (node["class"] == "CAST" and node["child"]["class"] == "CONSTANT")


def _is_plain(node: Node) -> bool:
    return all(map(_is_plain, operands(node))) if node["type"] == "CONJUNCTION_AND" else _is_comparison(node)


def _is_comparison(node: Node) -> bool:
    if node["type"] == "OPERATOR_NOT":
        return _is_comparison(node["children"][0])
    if node["type"].startswith(("COMPARE_", "OPERATOR_IS_")):
        varying = [one for one in operands(node) if not _is_constant(one)]
        return len(varying) <= 1 and all(map(is_column, varying))
    return is_column(node) or _is_constant(node)


def _serialized(text: str) -> dict[str, Any]:
    query = "SELECT json_serialize_sql(?, skip_null := true, skip_empty := true)"
    [[tree]] = engine.cursor().execute(query, [_PREFIX + text]).fetchall()
    try:
        return json.loads(tree)
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None


@lru_cache(1)
def _bare_query() -> Node:
    """What a query has beside its one expression, when it has no FROM, WHERE or anything else."""
    query = _serialized("1")["statements"][0]["node"]
    return {key: value for key, value in query.items() if key != "select_list"}


def _require_modest(text: str) -> None:
    """Before the parser sees it, whose time and memory could otherwise grow faster than the text."""
    encoded, depth, words, word = text.encode(), 0, 0, b""
    subjects: list[int] = []  # where each CASE began whose first WHEN has yet to come
    for number, (start, kind) in enumerate(duckdb.tokenize(text)):
        found = None if kind in _CONSTANTS else _WORD.match(encoded, start)
        before, word = word, found[0].upper() if found else b""
        is_of_a_list = word in (b"", b",") or (before, word) == (b",", b"-")
        words += not is_of_a_list
        depth += (word in (b"(", b"[", b"{", b"CASE")) - (word in (b")", b"]", b"}", b"END") and depth > 0)
        if word == b"CASE":
            subjects.append(number)
        elif word == b"WHEN" and subjects:
            subjects.pop()
        if subjects and number - subjects[0] > _MAX_CASE_SUBJECT:
            raise ConfigError(_at("Too much stands between CASE and its WHEN. Derive that first.", text, start))
        if depth > MAX_DEPTH:
            raise ConfigError(_TOO_DEEP)
        if words > MAX_WORDS:
            raise ConfigError(f"An expression has at most {MAX_WORDS:,} names and operators. Use IN for a list.")


def _depth(root: Node) -> int:
    depth, level = 0, [root]
    while level := [operand for node in level for operand in operands(node)]:
        depth += 1
    return depth


def _at(words: str, text: str, start: int, length: int = 1) -> str:
    """DuckDB counts bytes."""
    encoded = text.encode()
    before, marked = (part.decode(errors="ignore") for part in (encoded[:start], encoded[start : start + length]))
    return pointed(words, text, len(before), len(marked))
