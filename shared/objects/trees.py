"""Trees are operands or results nested in lists, tuples and dicts. This walks them, and prepares them for the wire."""

import secrets
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from fedmq.shared.errors import require
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Call, Graph, ObjectMessage, Symbol

_Leaf = TypeVar("_Leaf")

MAX_ID = 2**63
_MAX_INLINE_TENSORS = 200 << 10  # bytes of tensors in a tree that is sent inside its command
_MAX_INLINE_TOTAL = 8 * _MAX_INLINE_TENSORS  # bytes of such a tree once it is serialized
_TORCH_CONSTANT = torch.dtype | torch.memory_format | torch.layout


def new_id() -> int:
    """A random id for an object. It leaves room above it, for an operator with several results to count upwards."""
    return secrets.randbits(62)


def mapped(function: Callable[[object], object], tree: object) -> Any:
    """`tree` with `function` applied to each leaf. Of named tuples, only torch's own keep their names."""
    if isinstance(tree, list):
        return [mapped(function, item) for item in tree]
    if isinstance(tree, tuple):
        return tuple_like(tree, [mapped(function, item) for item in tree])
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    return function(tree)


def tuple_like(model: tuple[object, ...], items: list[object]) -> tuple[object, ...]:
    """`items` as a tuple: of the type of `model` if that is one of torch's named tuples, or else a plain one."""
    if type(model).__module__ == "torch.return_types":
        return type(model)(items)
    return tuple(items)


def leaves(tree: object) -> Iterator[object]:
    """Everything in `tree` that is not a list, a tuple or a dict."""
    if isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def instances(tree: object, kind: type[_Leaf]) -> list[_Leaf]:
    """The leaves that are instances of `kind`."""
    return [leaf for leaf in leaves(tree) if isinstance(leaf, kind)]


def tensors(tree: object) -> list[torch.Tensor]:
    """The leaves that are tensors."""
    return [tree] if isinstance(tree, torch.Tensor) else instances(tree, torch.Tensor)


def to_symbol(operand: object) -> object:
    """An operand in a form that can be serialized: a `Symbol` for a dtype, a device, a slice and their like."""
    if isinstance(operand, _TORCH_CONSTANT):
        return Symbol("torch", str(operand).removeprefix("torch."))
    if isinstance(operand, torch.device):
        return Symbol("device", str(operand))
    if isinstance(operand, slice):
        return Symbol("slice", mapped(to_symbol, (operand.start, operand.stop, operand.step)))
    if isinstance(operand, np.generic):
        return operand.item()
    if operand is ...:
        return Symbol("ellipsis", None)
    return list(operand) if isinstance(operand, range) else operand


def from_symbol(symbol: Symbol) -> Any:
    """The operand that `to_symbol` made a `Symbol` of."""
    match symbol:
        case Symbol("torch", str(name)) if isinstance(vars(torch).get(name), _TORCH_CONSTANT):
            return vars(torch)[name]
        case Symbol("device", str(name)):
            return torch.device(name)
        case Symbol("slice", (int() | None as start, int() | None as stop, int() | None as step)):
            return slice(start, stop, step)
    require(symbol.kind == "ellipsis", "An operand is of an unknown kind, or a slice has bounds other than integers.")
    return ...


def inline(tree: object) -> bytes | None:
    """The tree as bytes, or None if it is large enough to go as a file."""
    if _tensor_bytes(tree) > _MAX_INLINE_TENSORS:
        return None
    data = bundle.serialize(tree)
    return data if len(data) <= _MAX_INLINE_TOTAL else None


def _tensor_bytes(tree: object) -> int:
    total = 0
    for leaf in leaves(tree):
        if isinstance(leaf, ObjectMessage | Call | Graph):
            total += _tensor_bytes(list(vars(leaf).values()))
        elif isinstance(leaf, torch.Tensor):
            total += leaf.numel() * leaf.element_size()
        elif isinstance(leaf, np.ndarray):
            total += leaf.nbytes
    return total
