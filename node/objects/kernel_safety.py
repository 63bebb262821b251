"""Keeping torch's kernels within their operands' memory, beyond which lie patients' values.

torch trusts its own callers in two ways. Some kernels leave the check of sizes to a wrapper, which a graph passes by.
And a `backward` kernel takes the indices that it has saved to be in range, though a view could have changed them.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from fedmq.shared.errors import OperationError
from fedmq.shared.objects import trees


def require_fitting_sizes(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    if "batch_norm" in name:
        fits = _fit_batch_norm(*_in_order(("input",), args, kwargs))
    elif "scaled_dot_product" in name:
        fits = _fit_attention(name.startswith("aten."), *_in_order(("query", "key", "value"), args, kwargs))
    else:
        return
    if not fits:
        raise OperationError(f"The sizes of the operands of {name} do not fit each other.")


def _in_order(names: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object]) -> list[torch.Tensor]:
    """The tensors among the operands. Those that have these `names` are the first, however they were given."""
    named = [kwargs[name] for name in names if name in kwargs]
    others = [value for name, value in kwargs.items() if name not in names]
    return trees.tensors([args, named, others])


def _fit_batch_norm(values: torch.Tensor, *by_channel: torch.Tensor) -> bool:
    return values.ndim > 1 and all(tensor.shape == values.shape[1:2] for tensor in by_channel)


def _fit_attention(
    is_kernel: bool, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *masks: torch.Tensor
) -> bool:
    if not is_kernel:  # The wrapper broadcasts, or checks, all else.
        return key.shape[-2:-1] == value.shape[-2:-1]
    if not (query.ndim == key.ndim == 4 and key.shape == value.shape and query.numel() and key.numel()):
        return False
    scores = (*query.shape[:3], key.shape[2])
    same_batch_and_width = query.shape[::3] == key.shape[::3]
    masks_fit = all(torch.broadcast_shapes(mask.shape, scores) == scores for mask in masks)
    return same_batch_and_width and query.shape[1] % key.shape[1] == 0 and masks_fit


def saving_copies_of_indices() -> AbstractContextManager[None]:
    """A context in which autograd saves its own copy of whatever is not floats."""
    return torch.autograd.graph.saved_tensors_hooks(_saved, _unsaved)


def _saved(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    kept = tensor.detach() if tensor.is_floating_point() or tensor.is_complex() else tensor.clone()
    return kept, kept._version  # noqa: SLF001 (torch's count of writes, which it does not check under such hooks)


def _unsaved(saved: Any) -> torch.Tensor:
    tensor, version = saved
    if tensor._version != version:  # noqa: SLF001
        raise OperationError("A tensor that the gradient needs has been changed in place. Change a `clone()` of it.")
    return tensor
