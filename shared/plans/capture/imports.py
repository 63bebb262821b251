"""What a node can import for itself, and the statement with which it does."""

import ast
import importlib.util
import site
import sys
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import TypeGuard

from fedmq.shared.plans.capture.definitions import MISSING, Namespace, parsed, sources


class Libraries:
    """Python and the installed packages, as opposed to the researcher's own code.

    The package that a plan comes from is always its own code, even when it is installed.
    """

    def __init__(self, plan_module: str) -> None:
        self._own = plan_module if plan_module.startswith("fedmq.") else plan_module.partition(".")[0]

    def has(self, module: str) -> bool:
        """Whether the module is part of Python or of an installed package."""
        return not f"{module}.".startswith(f"{self._own}.") and _in_library(module.partition(".")[0])

    def is_own(self, module: str) -> bool:
        """Whether the module is the researcher's own. One that cannot be found is not, since the nodes may have it."""
        package = module.partition(".")[0]
        return not self.has(module) and (package in sys.modules or bool(importlib.util.find_spec(package)))

    def is_own_module(self, value: object) -> TypeGuard[ModuleType]:
        return isinstance(value, ModuleType) and not self.has(value.__name__)

    def origin(self, value: object, name: str | None, namespace: Namespace) -> tuple[str, str | None] | None:
        """The (module, attribute) of a library that `value` is, preferring the way it was imported as `name`."""
        for module, attribute in _imports_as(name, namespace) if name else ():
            if self.has(module) and _attribute(module, attribute) is value:
                return module, attribute
        if isinstance(value, ModuleType):
            return (value.__name__, None) if self.has(value.__name__) else None
        home, attribute = getattr(value, "__module__", None), getattr(value, "__name__", None)
        if not isinstance(home, str) or not isinstance(attribute, str) or not self.has(home):
            return None
        parts = home.split(".")
        packages = (".".join(parts[:length]) for length in range(1, len(parts) + 1))  # The shortest is the public one.
        return next(((package, attribute) for package in packages if _attribute(package, attribute) is value), None)


def statement(module: str, attribute: str | None, name: str) -> str:
    """The statement that imports a module, or its `attribute`, as `name`."""
    plain = f"import {module}" if attribute is None else f"from {module} import {attribute}"
    own_name = module if attribute is None else attribute
    return plain if name == own_name else f"{plain} as {name}"


def submodules(name: str, module: ModuleType, tree: ast.AST, namespace: Namespace) -> set[str]:
    """The submodules of `module` that `tree` uses through `name`, and that its author imported.

    Each needs an import of its own, since importing the package alone may not load it.
    """
    written = set()
    for node in _statements(namespace):
        written |= {alias.name for alias in node.names} if isinstance(node, ast.Import) else {node.module or ""}
    used = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    reached = {module.__name__ + dotted.removeprefix(name) for dotted in used if dotted.startswith(f"{name}.")}
    return {one for one in reached & sys.modules.keys() if any(f"{other}.".startswith(f"{one}.") for other in written)}


def _in_library(package: str) -> bool:
    if package == "fedmq" or package in sys.builtin_module_names:
        return True
    try:
        spec = None if package == "__main__" else importlib.util.find_spec(package)
    except (ValueError, ImportError):
        return False
    if spec is None or spec.origin == "frozen":
        return bool(spec)
    path = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), "")).resolve()
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return "site-packages" in path.parts or any(path.is_relative_to(Path(folder).resolve()) for folder in folders)


def _attribute(module: str, attribute: str | None) -> object:
    found = sys.modules.get(module, MISSING)
    return found if attribute is None else getattr(found, attribute, MISSING)


def _statements(namespace: Namespace) -> list[ast.Import | ast.ImportFrom]:
    return [node for source in sources(namespace) for node in _import_nodes(source)]


@lru_cache(maxsize=256)
def _import_nodes(source: str) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(parsed(source)) if isinstance(node, ast.Import | ast.ImportFrom)]


def _imports_as(name: str, namespace: Namespace) -> list[tuple[str, str | None]]:
    """The (module, attribute) of each import in the namespace's source that could have bound `name`."""
    return [
        (alias.name, None) if isinstance(node, ast.Import) else (node.module or "", alias.name.replace("*", name))
        for node in _statements(namespace)
        for alias in node.names
        if (alias.asname or alias.name) in (name, "*") and not getattr(node, "level", 0)
    ]
