"""A private object as a node's owner reads it, to decide on its release."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from fedmq.shared.objects import trees
from fedmq.shared.text import counted

_ELEMENTS = 10_000  # of one tensor
_CHARACTERS = 1_000_000
_OPERATIONS = 2000
# With the longest value, they fit into a message. Or whether a request fails would depend on its value's digits.
_OPERATION_BYTES = 1 << 20


def value(tree: object) -> str:
    text = "\n".join(_lines(tree))
    return text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}\n... and more, which is not shown"


def cautions(tree: object, rows: Mapping[str, int], is_as_read: bool, has_single_values: bool) -> list[str]:
    """`rows` has those of each dataset that it draws on."""
    found = ["These are patients' own values, just as they were read."] if is_as_read else []
    lengths = {length for tensor in trees.tensors(tree) for length in tensor.shape}
    found += [
        f"It seems to have a value for each of the {count:,} rows of {name}."
        for name, count in rows.items()
        if count in lengths
    ]
    if has_single_values and not found:
        return ["It has single patients' values, or numbers that follow from those, as a maximum or a row does."]
    return found


def abridged(operations: tuple[str, ...]) -> tuple[str, ...]:
    """A long history without its middle."""
    first = _within_limits(operations)
    last = _within_limits(operations[len(first) :][::-1])[::-1]
    omitted = len(operations) - len(first) - len(last)
    return (*first, f"... and {omitted:,} more ...", *last) if omitted else operations


def _within_limits(operations: tuple[str, ...]) -> tuple[str, ...]:
    sizes = itertools.accumulate(len(line.encode()) for line in operations[: _OPERATIONS // 2])
    return operations[: sum(size <= _OPERATION_BYTES // 2 for size in sizes)]


def _lines(tree: object) -> Iterator[str]:
    if isinstance(tree, Mapping | list | tuple):
        parts = tree.items() if isinstance(tree, Mapping) else ((f"Part {at}", one) for at, one in enumerate(tree, 1))
        for name, part in parts:
            yield f"{name}:"
            yield from (f"  {line}" for line in _lines(part))
    elif isinstance(tree, torch.Tensor) and not tree.is_meta:
        yield from _of_tensor(tree)
    else:
        yield str(tree)


def _of_tensor(tensor: torch.Tensor) -> Iterator[str]:
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype  # NumPy has no bfloat16.
    array = tensor.detach().cpu().to(dtype).numpy()
    shape = f", as {' × '.join(map(str, array.shape))}" if array.ndim > 1 else ""
    yield f"{counted(array.size, 'number')}{shape}{', of which only the ends are shown' * (array.size > _ELEMENTS)}:"
    numbers = np.array2string(array, max_line_width=100, threshold=_ELEMENTS, floatmode="unique", separator="  ")
    yield from numbers.replace("[", " ").replace("]", "").split("\n")
