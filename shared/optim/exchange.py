"""Aux variables of any declearn module: collected, added up over the nodes, and handed to its counterpart.

Both sides speak of them as trees, by the `aux_name` of their modules, or else the `name`. Scaffold's own modules take
no part in this, since fedmq weighs their variates as it weighs the updates.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from declearn.optimizer.modules import AuxVar, OptiModule

from fedmq.shared.errors import OptimizerError, RoundError
from fedmq.shared.optim import plugin_values
from fedmq.shared.optim.aux_variables import scaffold_modules
from fedmq.shared.optim.plugin_values import Native, plain, unchanged
from fedmq.shared.optim.plugins import name_of
from fedmq.shared.text import listed
from fedmq.shared.weights import Weights

Trees = dict[str, Any]
_SUMMED = "summed array"  # in an outline, the key of what stands for one
_NOT_SUMMABLE = (
    "A secure sum adds numbers, arrays and vectors, and an aux variable has something else. Have its "
    "`prepare_for_secagg` return that among the fields for the clear."
)


@dataclasses.dataclass(frozen=True)
class Split:
    """Aux variables for a secure sum: flat `arrays` to add, an `outline` to put them back in, and `clear` fields."""

    arrays: Weights
    outline: Trees
    clear: Trees


class Exchange:
    """One side's modules. `native` converts an array to what they compute with."""

    def __init__(self, modules: Iterable[OptiModule], native: Native = unchanged) -> None:
        self._native, self._modules = native, dict[str, OptiModule]()
        for module in modules:
            if not scaffold_modules([module]) and (_overrides(module, "collect") or _overrides(module, "process")):
                name = module.aux_name or name_of(module)
                if self._modules.setdefault(name, module) is not module:
                    raise OptimizerError(f"Two modules exchange aux variables as {name!r}. Give one another aux_name.")

    def __bool__(self) -> bool:
        return bool(self._modules)

    def unheard(self, other: "Exchange") -> list[str]:
        """The names under which this side sends, and the `other` has no module to receive."""
        senders = (name for name, module in self._modules.items() if _overrides(module, "collect"))
        return [name for name in senders if not other.receives(name)]

    def receives(self, name: str) -> bool:
        return name in self._modules and _overrides(self._modules[name], "process")

    def collect(self) -> Trees:
        return {name: _storable(name, variable) for name, variable in self._collected()}

    def process(self, senders: Sequence[Trees]) -> None:
        """Give each module the sum of what the `senders` have for it."""
        for name in dict.fromkeys(name for trees in senders for name in trees):
            module = self._module(name)
            parts = (plugin_values.revived(trees[name], self._native, module) for trees in senders if name in trees)
            try:
                total = functools.reduce(operator.add, parts)
            except (TypeError, ValueError, KeyError, AttributeError) as error:
                raise OptimizerError(f"The aux variables {name!r} cannot be added up: {error}") from error
            module.process_aux_var(total)

    def collect_split(self) -> Split:
        """Like `collect`, by each variable's `prepare_for_secagg`."""
        split = Split({}, {}, {})
        for name, variable in self._collected():
            summed, clear = variable.prepare_for_secagg()
            if unsummable := _with_own_rule(variable, summed):
                raise OptimizerError(
                    f"A secure sum can only add, and {type(variable).__name__} combines {listed(unsummable)} by a rule "
                    "of its own. Have its `prepare_for_secagg` return those among the fields for the clear."
                )
            if any(isinstance(value, Mapping) for value in summed.values()):  # Its keys would show.
                raise OptimizerError(_NOT_SUMMABLE)
            split.outline[name] = type(variable).__name__, _outlined(_storable(name, summed), name, split.arrays)
            if clear:
                split.clear[name] = _storable(name, clear)
        return split

    def process_total(self, outline: Trees, totals: Mapping[str, np.ndarray], clear: Sequence[Trees]) -> None:
        """Like `process`, from the `totals` of the nodes' arrays, and each node's `clear` fields."""
        for name, (kind, fields) in outline.items():
            module = self._module(name)
            summed = plugin_values.revived(filled(fields, totals), self._native, module)
            first, *others = (plugin_values.revived(trees.get(name, {}), self._native, module) for trees in clear)
            variable = plugin_values.aux_variable(kind, summed | first, module)
            for field, value in first.items():
                rule = getattr(variable, f"aggregate_{field}", variable.default_aggregate)
                summed[field] = functools.reduce(rule, (other[field] for other in others), value)
            module.process_aux_var(plugin_values.aux_variable(kind, summed, module))

    def _collected(self) -> Iterator[tuple[str, AuxVar]]:
        for name, module in self._modules.items():
            if (variable := module.collect_aux_var()) is None:
                continue
            if not isinstance(variable, AuxVar):
                raise OptimizerError(f"{type(module).__name__}.collect_aux_var must return an AuxVar, or None.")
            yield name, variable

    def _module(self, name: str) -> OptiModule:
        if not self.receives(name):
            raise OptimizerError(f"No module here takes the aux variables {name!r}.")
        return self._modules[name]


def require_sound(trees: object, node: str | None = None) -> Trees:
    if not isinstance(trees, dict):
        raise RoundError("Its reply lacks its aux variables.", node=node)
    for name, tree in trees.items():
        floats = (leaf for leaf in plugin_values.leaves(tree) if np.asarray(leaf).dtype.kind in "fc")
        if any(np.isnan(np.asarray(leaf)).any() for leaf in floats):
            raise RoundError(f"Its aux variables {name!r} have NaN.", node=node)
    return trees


def _overrides(module: OptiModule, verb: str) -> bool:
    return getattr(type(module), f"{verb}_aux_var") is not getattr(OptiModule, f"{verb}_aux_var")


def _storable(name: str, value: object) -> Any:
    try:
        return plain(value)
    except plugin_values.Unstorable as error:
        raise OptimizerError(f"The aux variables {name!r} cannot be sent. {error}") from None


def _with_own_rule(variable: AuxVar, fields: Iterable[str]) -> list[str]:
    kind = type(variable)
    for_all = kind.aggregate is not AuxVar.aggregate or kind.default_aggregate is not AuxVar.default_aggregate
    is_undeclared = kind.prepare_for_secagg is AuxVar.prepare_for_secagg
    return [field for field in fields if is_undeclared and (for_all or hasattr(kind, f"aggregate_{field}"))]


def _outlined(tree: object, path: str, arrays: Weights) -> object:
    """The tree without its numbers, which are put into `arrays`."""
    if isinstance(tree, dict):
        return {key: _outlined(item, f"{path}/{key}", arrays) for key, item in tree.items()}
    if tree is None:
        return None
    if not isinstance(tree, int | float | np.ndarray | np.generic) or np.asarray(tree).dtype.kind not in "iuf":
        raise OptimizerError(_NOT_SUMMABLE)
    array = np.asarray(tree)
    arrays[path] = array.astype(np.float64).ravel()
    return {_SUMMED: (path, array.dtype.name, array.shape, isinstance(tree, np.ndarray))}


def filled(outline: Any, totals: Mapping[str, np.ndarray]) -> object:
    """An outline of `collect_split`, with the sums in their places."""
    if outline is None:
        return None
    if _SUMMED not in outline:
        return {key: filled(item, totals) for key, item in outline.items()}
    path, dtype, shape, is_array = outline[_SUMMED]
    total = totals[path] if np.dtype(dtype).kind == "f" else np.rint(totals[path])
    array = total.astype(dtype).reshape(shape)
    return array if is_array else array.item()
