"""The outside names that a definition reads, the same on every Python.

The compiler knows the scopes, so the names are read from its code. It is not shown the annotations as such, because
Python 3.14 puts off what earlier ones evaluate at once.
"""

import ast
import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from fedmq.shared import syntax

_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Names:
    now: set[str]  # read as the statement runs
    later: set[str]  # read only when one of its functions is called

    @property
    def all(self) -> set[str]:
        return self.now | self.later


def outside_names(text: str, *, annotations: bool) -> Names:
    """Those of a statement, with or without the ones in its `annotations`."""
    tree = ast.fix_missing_locations(_Unannotated(evaluate=annotations).visit(syntax.parse(text)))
    now, later = set[str](), set[str]()
    for code, deferred in _code_objects(compile(tree, "<definition>", "exec", dont_inherit=True, optimize=0), False):
        bound = {"__name__", "__annotations__", "__classdict__"}
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname == "STORE_NAME":
                bound.add(name)
            elif (instruction.opname in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS") and name not in bound) or (
                instruction.opname == "LOAD_GLOBAL" and name != "__name__"
            ):
                (later if deferred else now).add(name)
    return Names(now, later - now)


class _Unannotated(ast.NodeTransformer):
    """Takes the annotations out. With `evaluate`, each stays as an expression where Python 3.11 evaluates it."""

    def __init__(self, evaluate: bool) -> None:
        self._evaluate = evaluate
        self._in_function = False

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return self._visit_scope(node, is_function=False)

    def visit_FunctionDef(self, node: _Function) -> ast.AST:
        parameters = [part for part in ast.iter_child_nodes(node.args) if isinstance(part, ast.arg)]
        annotations = [one for one in (*(parameter.annotation for parameter in parameters), node.returns) if one]
        for parameter in parameters:
            parameter.annotation = None
        node.returns = None
        if self._evaluate and annotations:  # A decorator is evaluated in the same scope, and at the same time.
            node.decorator_list.append(ast.Tuple(annotations, ast.Load()))
        return self._visit_scope(node, is_function=True)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        annotation, node.annotation = node.annotation, ast.Constant(None)
        return [node, ast.Expr(annotation)] if self._evaluate and not self._in_function else [node]

    def _visit_scope(self, node: ast.ClassDef | _Function, is_function: bool) -> ast.AST:
        outer, self._in_function = self._in_function, is_function
        self.generic_visit(node)
        self._in_function = outer
        return node


def _code_objects(code: CodeType, deferred: bool) -> Iterator[tuple[CodeType, bool]]:
    """`code` and all the code nested in it, each with whether it runs only when a function is called."""
    yield code, deferred
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            at_once = inner.co_name.endswith(("comp>", "expr>")) or inner.co_name.startswith("<generic parameters")
            function = bool(inner.co_flags & inspect.CO_OPTIMIZED) and not at_once
            yield from _code_objects(inner, deferred or function)
