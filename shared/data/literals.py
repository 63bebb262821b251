"""What a plan's text spells out, read without running it."""

import ast
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache

from fedmq.shared import syntax

_MATCHING = ("isin", "map", "replace", "eq", "ne")  # methods of pandas that compare values with their argument
_BUILDING = ("__init__", "model")


def quoted(source: str) -> set[object]:
    """Every literal string and number in the text."""
    return {node.value for node in ast.walk(syntax.parse(source)) if isinstance(node, ast.Constant)}


@lru_cache(32)
def attributes(source: str) -> frozenset[str]:
    """Every attribute that the text names."""
    return frozenset(_attributes(syntax.parse(source), ast.expr_context))


@lru_cache(32)
def names(source: str) -> frozenset[str]:
    """Every variable and attribute that the text names."""
    return attributes(source) | {node.id for node in ast.walk(syntax.parse(source)) if isinstance(node, ast.Name)}


def quoted_in(source: str, function: str) -> set[object]:
    """Every literal in the functions and methods of that name."""
    found = (
        node for node in ast.walk(syntax.parse(source)) if isinstance(node, ast.FunctionDef) and node.name == function
    )
    return {value for node in found for value in quoted(ast.unparse(node))}


@lru_cache(32)
def compared(source: str) -> Sequence[str | int | float]:
    """The strings and numbers that the plan compares something with, directly or through a constant or a field."""
    nodes = list(ast.walk(syntax.parse(source)))
    named = dict(pair for node in nodes for pair in _bindings(node))
    operands = [part for node in nodes if isinstance(node, ast.Compare) for part in (node.left, *node.comparators)]
    calls = (node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _MATCHING)
    operands += [call.args[0] for call in calls if call.args]
    return [value for operand in operands for value in _values(named.get(ast.unparse(operand), operand))]


def assigned_attributes(source: str) -> set[str]:
    """The names of the attributes that the text assigns to, such as `seen` in `self.seen = 0`."""
    return _attributes(syntax.parse(source), ast.Store)


@lru_cache(32)
def counters(source: str) -> frozenset[str]:
    """The attributes that are computed from their own last value, are read, and never begin anew."""
    tree, carried, reset = syntax.parse(source), set[str](), set[str]()
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name not in _BUILDING)
    for node in (node for function in functions for node in ast.walk(function)):
        match node:
            case ast.AugAssign(ast.Attribute(attr=name)):
                carried.add(name)
            case ast.Assign([ast.Attribute(attr=name)], value) if _is_an_operand(name, value):
                carried.add(name)
            case ast.Assign():
                reset |= _attributes(node, ast.Store)
            case ast.Attribute(ast.Attribute(attr=name), "zero_" | "fill_" | "copy_"):
                reset.add(name)
    return frozenset((carried & _attributes(tree, ast.Load)) - reset)


def kept_for(source: str, readers: Collection[str], writers: Collection[str]) -> list[str]:
    """The attributes of `self` that one of the methods `writers` assigns to, and one of the `readers` reads."""
    found: dict[type, set[str]] = {ast.Load: set(), ast.Store: set()}
    for method in (node for node in ast.walk(syntax.parse(source)) if isinstance(node, ast.FunctionDef)):
        wanted = ast.Load if method.name in readers else ast.Store if method.name in writers else None
        for node in ast.walk(method):
            match node:
                case ast.Attribute(ast.Name("self"), name, context) if type(context) is wanted:
                    found[type(context)].add(name)
    return sorted(found[ast.Load] & found[ast.Store])


def _is_an_operand(attribute: str, tree: ast.AST) -> bool:
    return any(attribute in _attributes(node, ast.Load) for node in ast.walk(tree) if isinstance(node, ast.BinOp))


def _attributes(tree: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, use)}


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """If `node` assigns a constant or the fixed fields: each expression that reads one, with its value."""
    match node:
        case ast.Assign([ast.Name("FIXED")], ast.Dict(keys, values)):
            yield from ((f"self.{getattr(key, 'value', '')}", value) for key, value in zip(keys, values, strict=True))
        case ast.Assign([ast.Name(name)], value):
            yield from ((name, value), (f"self.{name}", value))


def _values(node: ast.AST) -> list[str | int | float]:
    parts = node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", [node])
    return [
        part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str | int | float)
    ]
