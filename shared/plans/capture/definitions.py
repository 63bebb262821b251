"""Finding the text of a live class or function, in a file or in a notebook's cells."""

import ast
import functools
import inspect
import linecache
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from fedmq.shared import syntax
from fedmq.shared.errors import PlanError
from fedmq.shared.plans.capture import writing

Namespace = Mapping[str, Any]  # a module's or a notebook's globals
MISSING = object()
_ANNOTATE = "__annotate_func__"  # From Python 3.14 on, the compiler gives a class this function for its annotations.


@dataclass(frozen=True)
class Definition:
    """A `class`, `def` or `lambda`, as a top-level statement."""

    target: type | FunctionType  # the class or function under any decorators
    text: str
    namespace: Namespace

    def lookup(self, name: str) -> object:
        """What `name` meant where this was defined, or MISSING."""
        for function in _functions(self.target):
            if name in function.__code__.co_freevars and function.__closure__:
                with suppress(ValueError):  # The cell is empty.
                    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
        outer, nested, _ = self.target.__qualname__.rpartition(".<locals>.")
        if nested:
            # A name in a decorator, a base or a default leaves no closure, but its function may still be running.
            frame = inspect.currentframe()
            while frame:
                encloses = f"{outer}.<locals>.".startswith(f"{frame.f_code.co_qualname}.<locals>.")
                if encloses and frame.f_globals is self.namespace and name in frame.f_locals:
                    return frame.f_locals[name]
                frame = frame.f_back
            for base in getattr(self.target, "__bases__", ()):
                if base.__name__ == name:
                    return base
        return self.namespace.get(name, MISSING)


def underlying(value: object, name: str | None) -> type | FunctionType | None:
    """The class or function that was written as `name`, under whatever decorators made of it. None if neither."""
    if isinstance(value, type):
        return None if is_made_by_namedtuple(value) else value
    target = inspect.unwrap(value) if callable(value) else None
    if not isinstance(target, FunctionType):
        return None
    # A decorator that does not use functools.wraps leaves the function only in its wrapper's closure.
    waiting, seen = [target], set()
    while waiting and target.__name__ != name:
        function = waiting.pop()
        seen.add(function)
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                inner = cell.cell_contents
                if isinstance(inner, FunctionType) and inner not in seen:
                    if inner.__name__ == name:
                        return inner
                    waiting.append(inner)
    return target


def is_made_by_namedtuple(value: object) -> bool:
    """Whether `collections.namedtuple` made this class. It then has no text, unlike a subclass or a `NamedTuple`."""
    own = vars(value) if isinstance(value, type) else {}
    if not (isinstance(value, type) and "_fields" in own and "_field_defaults" in own):
        return False
    return not (own.get("__annotations__") or own.get(_ANNOTATE) or any(_functions(value)))


def locate(value: object, target: type | FunctionType) -> Definition:
    """The definition of `target`, which is the class or function that `underlying` found in `value`."""
    namespace = _namespace(target)
    source, node = _class_statement(target, namespace) if isinstance(target, type) else _function_statement(target)
    decorated = getattr(node, "decorator_list", None)
    if value is not target and not (decorated and namespace.get(target.__name__, value) is value):
        raise PlanError(f"{target.__name__} is wrapped after its definition. Write the wrapper as a @decorator.")
    if isinstance(node, ast.Lambda):
        return Definition(target, f"function = {writing.unparse(node)}", namespace)
    lines = source.split("\n")[_first_line(node) - 1 : node.end_lineno]
    text = textwrap.dedent("\n".join(lines))
    with suppress(SyntaxError):
        if ast.dump(syntax.parse(text).body[0]) == ast.dump(node):
            return Definition(target, text, namespace)
    return Definition(target, writing.unparse(node), namespace)  # Dedenting would have changed a string.


def sources(namespace: Namespace) -> list[str]:
    """The text that made a namespace: a notebook's cells, latest first, or a module's file."""
    cells = namespace.get("_ih")
    if isinstance(cells, list):
        return cells[::-1]
    return ["".join(linecache.getlines(namespace.get("__file__") or "", dict(namespace)))]


@functools.lru_cache(maxsize=256)
def parsed(source: str) -> ast.Module:
    try:
        return syntax.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def _namespace(target: type | FunctionType) -> Namespace:
    for function in _functions(target):
        if function.__module__ == target.__module__:
            return function.__globals__
    return vars(sys.modules[target.__module__]) if target.__module__ in sys.modules else {}


def _functions(target: type | FunctionType) -> Iterator[FunctionType]:
    """`target` if it is a function, or the functions written in its body if it is a class."""
    if not isinstance(target, type):
        yield target
        return
    for name, member in vars(target).items():
        if name == _ANNOTATE:
            continue
        if isinstance(member, type):
            if member.__qualname__.startswith(f"{target.__qualname__}."):
                yield from _functions(member)
            continue
        inner = getattr(member, "__func__", None) or getattr(member, "fget", None) or getattr(member, "func", member)
        function = underlying(inner, name)
        if isinstance(function, FunctionType) and function.__code__.co_qualname.startswith(f"{target.__qualname__}."):
            yield function


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _source_of(function: FunctionType) -> str:
    linecache.checkcache(function.__code__.co_filename)
    return "".join(linecache.getlines(function.__code__.co_filename, function.__globals__))


def _function_statement(function: FunctionType) -> tuple[str, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda]:
    source, code = _source_of(function), function.__code__
    found = [
        node
        for node in ast.walk(parsed(source))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        and (getattr(node, "name", "<lambda>"), _first_line(node)) == (code.co_name, code.co_firstlineno)
    ]
    if len(found) > 1:
        raise PlanError(f"Line {code.co_firstlineno} of {code.co_filename} has several lambdas. Use `def` for them.")
    if not found:
        raise _no_source(function)
    return source, found[0]


def _class_statement(cls: type, namespace: Namespace) -> tuple[str, ast.ClassDef]:
    method = next(_functions(cls), None)
    for source in [_source_of(method)] if method else sources(namespace):
        found = [node for name, node in _classes(parsed(source), "") if name == cls.__qualname__]
        if method:
            found = [node for node in found if node.lineno <= method.__code__.co_firstlineno <= (node.end_lineno or 0)]
        if found:
            return source, found[-1]
    raise _no_source(cls)


def _classes(parent: ast.AST, prefix: str) -> Iterator[tuple[str, ast.ClassDef]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.ClassDef):
            yield prefix + node.name, node
            yield from _classes(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _classes(node, f"{prefix}{node.name}.<locals>.")
        elif not isinstance(node, ast.expr):
            yield from _classes(node, prefix)


def _no_source(target: type | FunctionType) -> PlanError:
    return PlanError(
        f"The source of {target.__qualname__} cannot be found. Write it with `class` or `def` in a file or a notebook "
        "cell, not at the bare prompt or through exec. If its file was edited since, restart Python."
    )
