"""The code that an export carries, so that it needs no fedmq: a copy of the modules that a node predicts with."""

import ast
import importlib.metadata
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedmq.shared import syntax
from fedmq.shared.models.description import Description
from fedmq.shared.serde.tensors import narrow
from fedmq.shared.weights import Weights

LOADER = "predict.py"
_SHARED = Path(__file__).parents[1]
_TEMPLATES = _SHARED / "models" / "templates"


def write(folder: Path, description: Description, weights: Weights) -> None:
    modules = _closure(_entry_points(description))
    for module in modules:
        relative = module.relative_to(_SHARED)
        copy = folder / "runtime" / "shared" / relative
        copy.parent.mkdir(parents=True, exist_ok=True)
        dots = "." * (len(relative.parts) + 1)
        copy.write_bytes(re.sub(rb"(?m)^(\s*from )fedmq\.", rb"\1" + dots.encode(), module.read_bytes()))
    shutil.copyfile(_TEMPLATES / "package.py", folder / "runtime" / "__init__.py")
    shutil.copyfile(_TEMPLATES / LOADER, folder / LOADER)
    packages = {name for module in modules for name in _imported(syntax.parse(module.read_bytes()).body)}
    packages.update(_imported(ast.walk(syntax.parse(description.setup.source))))
    if description.inputs.orientation:
        packages.add("nibabel")
    if any(narrow(array.dtype.name) is not None for array in weights.values()):
        packages.add("ml_dtypes")
    (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in _requirements(packages)))


def _entry_points(description: Description) -> list[str]:
    """The modules that are loaded first, or only for this kind of model."""
    framework = description.setup.framework
    of_a_plan = ["models.plan_model", f"models.{framework}_scorer", f"plans.{framework}_plan"]
    modules = ["models.loading", *(of_a_plan if description.setup.source else ["models.built_in_model"])]
    if description.inputs.data_type == "images":
        modules.append("data.torch_images")
    if description.derivations:
        modules.append("models.deriving")
    return [f"fedmq.shared.{module}" for module in modules]


def _closure(names: list[str]) -> set[Path]:
    """The files of these modules, of their packages, and of all that they import from fedmq."""
    found: set[Path] = set()
    while names:
        name = names.pop()
        path = _SHARED.joinpath(*name.split(".")[2:])
        file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        if name.startswith("fedmq.shared") and file.is_file() and file not in found:
            found.add(file)
            names += [name.rpartition(".")[0], *_imported(syntax.parse(file.read_bytes()).body)]
    return found


def _imported(statements: Iterable[ast.AST]) -> Iterator[str]:
    """Of `from a import b`, that is `a`, and perhaps the module `a.b`."""
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module:
            yield statement.module
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)


def _requirements(modules: set[str]) -> list[str]:
    """At the versions that are installed here. A local part such as +cpu is in no public index."""
    providers, lines = importlib.metadata.packages_distributions(), set()
    for package, *inner in (module.split(".") for module in modules):
        if package == "fedmq" or package in sys.stdlib_module_names:
            continue
        names = providers.get(package, [])
        if len(set(names)) > 1:  # A namespace, such as google, has a part from each.
            names = [name for name in names if _provides(name, [package, *inner[:1]])] if inner else []
        elif not names:
            lines.add(package)
        lines.update(f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in names)
    return sorted(lines, key=str.lower)


def _provides(distribution: str, package: list[str]) -> bool:
    return any(list(file.parts[:2]) == package for file in importlib.metadata.files(distribution) or ())
