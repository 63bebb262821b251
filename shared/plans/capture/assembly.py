"""A plan class and everything that it uses, as the text of one stand-alone module.

Capture follows live objects, not files. Each outside name in a definition is looked up where that definition was
made. What an installed package provides becomes an import, a constant becomes its value, and the researcher's own
classes and functions are copied and followed in turn. A definition keeps its text, comments included, unless it
reaches through a local module (`helpers.scale`) or uses a name that is taken, and so must be rewritten.

The text holds no path and no time, and its order depends on names alone, so the same code gives the same hash,
on every Python.
"""

import __future__

import ast
import builtins
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from types import ModuleType
from typing import Any

from fedmq.shared import syntax
from fedmq.shared.data import literals
from fedmq.shared.errors import PlanError
from fedmq.shared.plans import loading
from fedmq.shared.plans.capture import constants, drift, imports, writing
from fedmq.shared.plans.capture.definitions import MISSING, Definition, Namespace, locate, underlying
from fedmq.shared.plans.capture.imports import Libraries
from fedmq.shared.plans.capture.names import outside_names
from fedmq.shared.plans.plan import Plan, values_of, variable_values


def capture(plan: Plan, steps: dict[str, str] | None = None) -> str:
    """The plan's text, with the `steps` of an analysis. It is run here, to check that it gives the same plan alone."""
    module = _Module(Libraries(type(plan).__module__))
    variable = variable_values(plan)
    name = module.bind(type(plan), type(plan).__name__, {})
    fixed = {key: value for key, value in values_of(plan).items() if key not in variable}
    spelled = ", ".join(f"{key!r}: {module.spell(value, f'The field {key}', set())}" for key, value in fixed.items())
    trailer = f"PLAN = {name}\nFIXED = {{{spelled}}}\nVARIABLE = {tuple(variable)!r}\n"
    source = module.text(f"{trailer}{loading.STEPS} = {steps!r}\n" if steps else trailer)
    try:
        loading.load(source, variable)
    except Exception as error:
        raise PlanError(
            f"{type(plan).__name__} does not work apart from its surroundings: {type(error).__name__}: {error}. "
            "Move whatever it relies on into its methods."
        ) from error
    if changed := next(module.drift(plan, source), None):
        raise PlanError(
            f"{changed} is not what the text of its definition gives, which is all that nodes get. It was set "
            "afterwards, or comes from a name that has changed since. Make it an annotated field of the plan."
        )
    return source


class _Kind(Enum):
    IMPORT = auto()
    CONSTANT = auto()
    DEFINITION = auto()


@dataclass
class _Item:
    """One statement of the module. `needs` are the names that it reads as it runs, and so belong above it."""

    value: object
    text: str = ""
    kind: _Kind = _Kind.DEFINITION
    needs: set[str] = field(default_factory=set)
    firm_needs: set[str] = field(default_factory=set)  # those that are not for annotations alone


class _Module:
    """The module that is being written: one statement for each name that the plan needs."""

    def __init__(self, libraries: Libraries) -> None:
        self._libraries = libraries
        self._items: dict[str, _Item] = {}
        self._finished: list[str] = []
        self._submodules: set[str] = set()
        self._builtins_used: set[str] = set()
        self._lazy_annotations = False

    def bind(self, value: object, name: str | None, namespace: Namespace, avoid: frozenset[str] = frozenset()) -> str:
        """Put `value` into the module, as `name` if that is free. Returns the name that it got."""
        wanted = name or getattr(value, "__name__", "value").strip("<>").replace("lambda", "function")
        for bound in itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2))):
            if bound in self._items and self._items[bound].value is value and bound not in avoid:
                return bound
            if bound not in {*self._items, *avoid, *self._builtins_used, *loading.TRAILER}:
                break
        twin = next((other for other, item in self._items.items() if item.value is value), None)
        item = self._items[bound] = _Item(value)
        if origin := self._libraries.origin(value, name, namespace):
            item.kind = _Kind.IMPORT
            item.text = imports.statement(*origin, bound)
        elif (target := underlying(value, name)) and not self._libraries.has(target.__module__):
            if twin:  # One class under two names must stay one class.
                item.text, item.needs, item.firm_needs = f"{bound} = {twin}", {twin}, {twin}
            else:
                self._define(item, bound, locate(value, target))
        else:
            item.kind = _Kind.CONSTANT
            item.text = f"{bound} = {self.spell(value, wanted, item.needs)}"
            item.firm_needs = item.needs
        self._finished.append(bound)
        return bound

    def spell(self, value: object, label: str, needs: set[str]) -> str:
        """An expression for a constant. What it refers to is put into the module, and those names added to `needs`."""

        def refer(named: object) -> str:
            needs.add(bound := self.bind(named, None, {}))
            return bound

        def can_refer(named: object) -> bool:
            target = underlying(named, None)
            return bool(
                self._libraries.origin(named, None, {}) or (target and not self._libraries.has(target.__module__))
            )

        return constants.spell(value, label, refer, can_refer)

    def text(self, trailer: str) -> str:
        """The whole module: imports, plain constants, then the rest with each after what it needs, and `trailer`."""
        ordered = self._ordered()
        place = {name: number for number, name in enumerate(ordered)}
        looks_ahead = any(place[needed] >= place[name] for name, item in ordered.items() for needed in item.needs)
        import_lines = {item.text for item in ordered.values() if item.kind is _Kind.IMPORT}
        import_lines |= {f"import {dotted}" for dotted in self._submodules}
        plain = sorted(item.text for item in ordered.values() if item.kind is _Kind.CONSTANT and not item.needs)
        sections = [
            "from __future__ import annotations" if self._lazy_annotations or looks_ahead else "",
            "\n".join(sorted(import_lines, key=lambda line: (line.startswith("from"), line))),
            "\n".join(plain),
        ]
        head = "\n\n".join(filter(None, sections))
        body = [item.text for item in ordered.values() if item.kind is not _Kind.IMPORT and item.text not in plain]
        return "\n\n\n".join(filter(None, [head, *body, trailer]))

    def drift(self, plan: Plan, source: str) -> Iterator[str]:
        """The names of the live objects that differ from what `source` makes. `source` must have been loaded."""
        loaded = sys.modules[loading.module_name(source)]
        state = literals.assigned_attributes(source)
        yield from drift.of_instance(plan, state)
        for name, item in self._items.items():
            if item.kind is _Kind.DEFINITION:
                yield from drift.of_definition(item.value, getattr(loaded, name), state)

    def _ordered(self) -> dict[str, _Item]:
        """Each item after those that it needs. Where two need each other, it is an annotation that looks ahead."""
        ordered: dict[str, _Item] = {}

        def place(name: str, waiting: frozenset[str]) -> None:
            if name not in ordered and waiting.isdisjoint(self._foundations(name)):
                for needed in sorted(self._items[name].needs):
                    place(needed, waiting | {name})
                ordered[name] = self._items[name]

        for name in self._finished:
            place(name, frozenset())
        return ordered

    def _foundations(self, name: str) -> set[str]:
        """`name`, and all the names without which its statement cannot run."""
        found, new = set[str](), {name}
        while new:
            found |= new
            new = {needed for one in new for needed in self._items[one].firm_needs} - found
        return found

    def _define(self, item: _Item, bound: str, definition: Definition) -> None:
        """Give `item` the text of a class or function, named `bound`, and put all that it uses into the module."""
        tree, label = syntax.parse(definition.text), definition.target.__qualname__
        _refuse_own_imports(tree, label, self._libraries)
        lazy = definition.namespace.get("annotations") is __future__.annotations
        self._lazy_annotations |= lazy
        used = outside_names(definition.text, annotations=True)
        required = outside_names(definition.text, annotations=False)
        rewriter = _Rewriter(tree)
        for name in sorted(used.all):
            value = definition.lookup(name)
            if value is MISSING and name not in required.all and not hasattr(builtins, name):
                self._lazy_annotations = True
                continue
            for dotted, new in self._resolve(name, value, definition, rewriter).items():
                rewriter.rename(dotted, new, label)
                if name in used.now and new in self._items:
                    item.needs.add(new)
                    if name in required.now:
                        item.firm_needs.add(new)
        rewriter.name_statement(bound)
        item.text = rewriter.text() or definition.text

    def _resolve(self, name: str, value: object, definition: Definition, rewriter: "_Rewriter") -> dict[str, str]:
        """The module's name for each expression that starts with `name`."""
        label = definition.target.__qualname__
        if name == "__file__":
            raise PlanError(f"{label} uses __file__, but a node has none of your files. Send them as `assets`.")
        if value is MISSING and not hasattr(builtins, name):
            raise PlanError(f"{label} uses {name}, which is not defined. Define or import it at the top level.")
        if value is MISSING and name not in self._items:
            self._builtins_used.add(name)
            return {}
        if value is MISSING:  # Another module's namesake hides the built-in.
            return {name: self.bind(getattr(builtins, name), name, {})}
        if not self._libraries.is_own_module(value):
            if isinstance(value, ModuleType):
                self._submodules |= imports.submodules(name, value, rewriter.tree, definition.namespace)
            return {name: self.bind(value, name, definition.namespace, rewriter.identifiers - {name})}
        members = _members_used(name, value, rewriter.tree, label, self._libraries)
        resolved = {}
        for dotted, (home, attribute) in sorted(members.items()):
            resolved[dotted] = self.bind(getattr(home, attribute), attribute, vars(home), rewriter.identifiers)
        return resolved


class _Rewriter(ast.NodeTransformer):
    """Renames a definition, and the outside names in it, to the names that they have in the plan's module."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self._renames: dict[str, str] = {}
        self._changed = False
        nodes = list(ast.walk(tree))
        self._locals = {node.arg for node in nodes if isinstance(node, ast.arg)}
        self._locals |= {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
        self.identifiers = frozenset(self._locals | {node.id for node in nodes if isinstance(node, ast.Name)})

    def rename(self, dotted: str, new: str, label: str) -> None:
        root = dotted.partition(".")[0]
        if dotted != new and root in self._locals:
            raise PlanError(f"{label} uses {root} both for something outside it and as a variable. Rename one of them.")
        if dotted != new:
            self._renames[dotted] = new

    def name_statement(self, name: str) -> None:
        """Have the definition itself bind `name`. The change is made in `text`, after the other names are rewritten."""
        statement: Any = self.tree.body[0]
        holder, attribute = (statement.targets[0], "id") if isinstance(statement, ast.Assign) else (statement, "name")
        self._changed = getattr(holder, attribute) != name
        self._name = (holder, attribute, name)

    def text(self) -> str | None:
        """The rewritten definition, or None if nothing was renamed and the original text can be kept."""
        if not (self._renames or self._changed):
            return None
        self.visit(self.tree)
        setattr(*self._name)
        return writing.unparse(self.tree)

    def visit_Name(self, node: ast.Name | ast.Attribute) -> ast.AST:
        new = self._renames.get(ast.unparse(node))
        return ast.Name(new, node.ctx) if new else self.generic_visit(node)

    visit_Attribute = visit_Name


def _members_used(
    name: str, module: ModuleType, tree: ast.AST, label: str, libraries: Libraries
) -> dict[str, tuple[ModuleType, str]]:
    """For `helpers.layers.Block`: the local module at the end of the chain, and what is taken from it."""
    parents = {child: parent for parent in ast.walk(tree) for child in ast.iter_child_nodes(parent)}
    members = {}
    for start in [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name]:
        node: ast.AST = start
        value: object = module
        while libraries.is_own_module(value):
            parent = parents[node]
            if not isinstance(parent, ast.Attribute) or not hasattr(value, parent.attr):
                raise PlanError(
                    f"{label} uses your module {value.__name__} itself, or a name that it lacks: "
                    f"`{ast.unparse(parent)}`. Use only its members, as in `{name}.member`."
                )
            home, value, node = value, getattr(value, parent.attr), parent
        assert isinstance(node, ast.Attribute)
        members[ast.unparse(node)] = home, node.attr
    return members


def _refuse_own_imports(tree: ast.AST, label: str, libraries: Libraries) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
            if getattr(node, "level", 0) or any(map(libraries.is_own, modules)):
                raise PlanError(
                    f"{label} has `{ast.unparse(node)}` inside it, and nodes do not have your modules. "
                    "Move that import to the top of the file, so that what it brings can be captured."
                )
