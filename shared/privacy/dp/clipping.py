"""The sum of patients' gradients in torch, each cut to a norm. A patient's gradient is the sum of their rows'."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from fedmq.shared import weights
from fedmq.shared.privacy.dp.per_row import Tensors
from fedmq.shared.serde.tensors import Array

_ELEMENTS = 1 << 25  # of the rows' gradients that exist at one time


def clipped_sum(
    parameters: Tensors,
    gradients_of: Callable[[Array], Tensors],
    rows: Array,
    patients: Array,
    clip: float,
    most_elements: int = _ELEMENTS,
) -> Tensors:
    """The sum of the patients' gradients, each clipped to the norm `clip`. One that is not finite counts as zero.

    `patients` numbers the patient of each of the `rows`, in ascending order. `gradients_of` gives the gradients of
    some rows, stacked along a first axis.
    """
    sums = {
        name: torch.zeros(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32), device=tensor.device)
        for name, tensor in parameters.items()
    }
    most_rows = max(1, most_elements // max(1, sum(tensor.numel() for tensor in sums.values())))
    for span in _whole_patients(patients, most_rows):
        each = _by_patient(gradients_of, rows[span], patients[span], most_rows)
        norms = _norms(each)
        each = _without_unsound(each, norms)
        factors = torch.where(norms.isfinite(), clip / norms.clamp(min=clip), 0)
        for name, stack in each.items():
            sums[name] += torch.tensordot(factors.to(stack.dtype), stack, 1)
    return sums


def _whole_patients(patients: Array, most_rows: int) -> Iterator[slice]:
    """Spans of rows that never split a patient. Each has as many patients as fit in `most_rows`, and at least one."""
    start = 0
    while start < len(patients):
        end = start + most_rows
        if end < len(patients):
            cut = patients[end]
            end = int(np.searchsorted(patients, cut, "right" if cut == patients[start] else "left"))
        yield slice(start, end)
        start = end


def _by_patient(gradients_of: Callable[[Array], Tensors], rows: Array, patients: Array, most_rows: int) -> Tensors:
    """Each patient's gradient, stacked along a first axis."""
    distinct, places = np.unique(patients, return_inverse=True)
    if len(distinct) == len(rows):
        return gradients_of(rows)
    sums: Tensors = {}
    for span in weights.spans(len(rows), most_rows):
        each = gradients_of(rows[span])
        for name, stack in _without_unsound(each, _norms(each)).items():
            if name not in sums:
                sums[name] = stack.new_zeros(len(distinct), *stack.shape[1:])
            sums[name].index_add_(0, torch.from_numpy(places[span]).to(stack.device), stack)
    return sums


def _norms(each: Tensors) -> torch.Tensor:
    parts = [torch.linalg.vector_norm(stack.reshape(len(stack), -1), dim=1) for stack in each.values()]
    return torch.linalg.vector_norm(torch.stack(parts), dim=0)


def _without_unsound(each: Tensors, norms: torch.Tensor) -> Tensors:
    """The gradients, with zeros for those whose norm is not finite. Multiplying would not do: 0 times NaN is NaN."""
    unsound = (~norms.isfinite()).nonzero().ravel()
    return {name: stack.index_fill(0, unsound, 0) for name, stack in each.items()} if len(unsound) else each
