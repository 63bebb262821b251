"""Aux variables: what an optimizer exchanges between nodes and server, besides weights. Only Scaffold has any."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from fedmq.shared.errors import OptimizerError

if TYPE_CHECKING:
    from declearn.optimizer.modules import OptiModule

SCAFFOLD = "scaffold"  # the key of Scaffold's aux variables, and the `aux_name` of declearn's two modules for it


def scaffold_modules(modules: Iterable["OptiModule"]) -> list["OptiModule"]:
    """The Scaffold modules, client or server, among an optimizer's declearn modules."""
    return [module for module in modules if module.aux_name == SCAFFOLD]


def scaffold_delta(aux: Mapping[str, object]) -> Any:
    """The correction in a Scaffold client's aux variables: a number, or arrays by parameter name."""
    given = aux[SCAFFOLD]
    if not isinstance(given, Mapping) or set(given) != {"delta"}:
        raise OptimizerError('A Scaffold client takes {"scaffold": {"delta": ...}}: its own entry, not one by node.')
    return given["delta"]
