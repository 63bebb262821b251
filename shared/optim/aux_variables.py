"""Aux variables: what an optimizer exchanges between nodes and server, besides weights."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from fedmq.shared.errors import OptimizerError

if TYPE_CHECKING:
    from declearn.optimizer.modules import OptiModule

SCAFFOLD = "scaffold"  # the key of Scaffold's aux variables, and the `aux_name` of declearn's two modules for it
MODULES = "modules"  # the key of those of all other modules
NOT_WITH_LOCAL = (
    "A module's aux variables could carry local_parameters off the node. Share all layers, or drop that module."
)


def may_use_declearn(source: str) -> bool:
    """Whether a plan's text could make an optimizer of declearn's modules."""
    return "declearn" in source or "Optimizer" in source


def scaffold_modules(modules: Iterable["OptiModule"]) -> list["OptiModule"]:
    """declearn's Scaffold modules, client or server. A subclass that exchanges something else is not one."""
    return [module for module in modules if module.aux_name == SCAFFOLD and _exchanges_as_built_in(module)]


def _exchanges_as_built_in(module: "OptiModule") -> bool:
    methods = (module.collect_aux_var, module.process_aux_var)
    return all(method.__module__.startswith("declearn.") for method in methods)


def scaffold_delta(aux: Mapping[str, object]) -> Any:
    """The correction in a Scaffold client's aux variables: a number, or arrays by parameter name."""
    given = aux[SCAFFOLD]
    if not isinstance(given, Mapping) or set(given) != {"delta"}:
        raise OptimizerError('A Scaffold client takes {"scaffold": {"delta": ...}}: its own entry, not one by node.')
    return given["delta"]
