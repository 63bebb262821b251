"""The lines of a plan that deserve a closer look: those that ordinary training has no need of."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

_RUNS_TEXT = "It runs or looks up code by a name or a text, which can hide what it does."
_READS = "It reads or writes a file. A file that comes with a plan can steer it as much as its text."
_SETS_WEIGHTS = "It sets weights or buffers by hand. That is how patients' values could be copied into what leaves."
_PICKS_ROWS = "It picks rows by their place, so it could single out a patient."
_BY_CALL = {
    **dict.fromkeys(("exec", "__import__", "import_module", "getattr", "setattr", "globals", "vars"), _RUNS_TEXT),
    **dict.fromkeys(("open", "load", "loads", "read_text", "read_bytes", "read_csv", "fromfile", "save"), _READS),
    **dict.fromkeys(("copy_", "fill_", "add_", "set_", "register_buffer", "load_state_dict"), _SETS_WEIGHTS),
    **dict.fromkeys(("head", "tail", "nlargest", "nsmallest"), _PICKS_ROWS),
}
_BUILT_IN_ONLY = {"eval": _RUNS_TEXT, "compile": _RUNS_TEXT}  # A model has methods of these names.
_WEIGHTS = ("data", "grad", "weight", "bias", "coef_", "intercept_")
_BY_HOOK = {
    "train_round": "It has a training loop of its own, so it alone decides what becomes of the weights.",
    "collect_aux_var": "It sends figures of its own beside the weights.",
    "metrics": "It sends metrics of its own. Each should add up over many patients.",
}
_USUAL_PACKAGES = (
    *("fedmq", "torch", "torchvision", "sklearn", "numpy", "pandas", "scipy", "declearn", "math", "random", "typing"),
    *("dataclasses", "collections", "functools", "itertools", "enum", "abc", "copy", "__future__"),
)
_LONG_TEXT = 500  # characters
COMMON_METHODS = {*_WEIGHTS, "mean", "sum", "size", "shape", "values", "value", "round", "path", "model", "loss"}


@dataclass(frozen=True, order=True)
class Concern:
    line: int
    text: str

    def __str__(self) -> str:
        return self.text


def found_in(tree: ast.Module) -> list[Concern]:
    return sorted({Concern(getattr(one, "lineno", 1), text) for one in ast.walk(tree) for text in _of(one)})


def last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def name_called(call: ast.Call) -> str:
    return last_name(call.func)


def _of(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Import(names):
            yield from _of_packages([alias.name for alias in names])
        case ast.ImportFrom(str(module)):
            yield from _of_packages([module])
        case ast.Call(ast.Name(name)) if name in _BUILT_IN_ONLY:
            yield _BUILT_IN_ONLY[name]
        case ast.Call() if name_called(node) in _BY_CALL:
            yield _BY_CALL[name_called(node)]
        case ast.FunctionDef(name) if name in _BY_HOOK:
            yield _BY_HOOK[name]
        case ast.Attribute(_, name, ast.Store()) | ast.Subscript(ast.Attribute(_, name), _, ast.Store()) if (
            name in _WEIGHTS
        ):
            yield _SETS_WEIGHTS
        case ast.Attribute(_, "iloc" | "iat"):
            yield _PICKS_ROWS
        case ast.Attribute(ast.Name("source"), "path"):
            yield "It reads the dataset's file by itself."
        case ast.Constant(str(text) | bytes(text)) if max(map(len, text.split()), default=0) > _LONG_TEXT:
            yield "It has a long text without spaces, which could be code in disguise."


def _of_packages(modules: list[str]) -> Iterator[str]:
    for package in {module.partition(".")[0] for module in modules} - set(_USUAL_PACKAGES):
        yield f"It uses the package {package}, which ordinary training does without."
