"""Nested operands and results: walking them, spelling their symbols for the wire, and choosing how they travel."""

import secrets
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from fedmq.shared.errors import require
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Call, Graph, ObjectMessage, Symbol

MAX_ID = 2**63
_INLINE = 200 << 10  # bytes of a tree that ride inside their command
_NAMED = torch.dtype | torch.memory_format | torch.layout


def new_id() -> int:
    """Random, with room above it for the ids of an operator's further results."""
    return secrets.randbits(62)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each leaf. Of named tuples, only torch's own keep their names."""
    if isinstance(tree, list):
        return [mapped(function, item) for item in tree]
    if isinstance(tree, tuple):
        return tuple_like(tree, [mapped(function, item) for item in tree])
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    return function(tree)


def tuple_like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return (type(model) if type(model).__module__ == "torch.return_types" else tuple)(items)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def tensors(tree: Any) -> list[torch.Tensor]:
    return [tree] if isinstance(tree, torch.Tensor) else [x for x in leaves(tree) if isinstance(x, torch.Tensor)]


def to_symbol(operand: Any) -> Any:
    if isinstance(operand, _NAMED):
        return Symbol("torch", str(operand).removeprefix("torch."))
    if isinstance(operand, torch.device):
        return Symbol("device", str(operand))
    if isinstance(operand, slice):
        return Symbol("slice", mapped(to_symbol, (operand.start, operand.stop, operand.step)))
    if isinstance(operand, np.generic):
        return operand.item()
    return Symbol("ellipsis", None) if operand is ... else list(operand) if isinstance(operand, range) else operand


def from_symbol(symbol: Symbol) -> Any:
    match symbol:
        case Symbol("torch", str(name)) if isinstance(vars(torch).get(name), _NAMED):
            return vars(torch)[name]
        case Symbol("device", str(name)):
            return torch.device(name)
        case Symbol("slice", (int() | None as start, int() | None as stop, int() | None as step)):
            return slice(start, stop, step)
    require(symbol.kind == "ellipsis", "An operand is of an unknown kind, or a slice has bounds other than integers.")
    return ...


def inline(tree: Any) -> bytes | None:
    """The tree as bytes, or None if it is large enough to go as a file."""
    if _weight(tree) > _INLINE:
        return None
    data = bundle.serialize(tree)
    return data if len(data) <= 8 * _INLINE else None


def _weight(tree: Any) -> int:
    total = 0
    for leaf in leaves(tree):
        if isinstance(leaf, ObjectMessage | Call | Graph):
            total += _weight(list(vars(leaf).values()))
        elif isinstance(leaf, torch.Tensor):
            total += leaf.numel() * leaf.element_size()
        elif isinstance(leaf, np.ndarray):
            total += leaf.nbytes
    return total
