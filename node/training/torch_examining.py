"""Trying a `TorchPlan` on a few rows before it trains with `dp`.

Privacy does not rest on this: `per_row` keeps any plan within the bound. It finds the plans that would then learn
nothing, or something other than they seem to.
"""

from collections.abc import Mapping

import torch

from fedmq.shared.errors import PlanError
from fedmq.shared.privacy.dp.per_row import Fetch, PerRow
from fedmq.shared.serde.tensors import Array


def require_learning(per_row: PerRow, fetch: Fetch, rows: Array) -> None:
    """Faults that may lie in a row's values count only if most of the `rows` have them."""
    errors, unsound, moving = list[Exception](), 0, 0
    for tried, row in enumerate(rows[:, None], 1):
        try:
            gradient = per_row.of_batch(fetch(row))
            written = per_row.changed_by(fetch(row))
        except Exception as error:
            errors.append(error)
            continue
        if written:
            errors.append(
                PlanError(f"With `dp`, only gradients may change the model, but `loss` writes to {written[0]}.")
            )
            continue
        unsound += not _is_finite(gradient)
        moving += _is_informative(gradient)
        if moving and 2 * (tried - len(errors) - unsound) >= len(rows):
            return
    if 2 * len(errors) > len(rows):
        raise errors[0]
    if not moving and _learns_from_all(per_row, fetch, rows):
        raise PlanError(
            "With `dp`, `loss` sees one row at a time, and this one has a gradient only between rows, as a Cox or a "
            "contrastive loss has. Use a loss that is a mean over rows, such as a discrete-time hazard."
        )
    if 2 * unsound > len(rows):
        raise PlanError(
            "With `dp`, `loss` sees one row at a time, and for most rows its gradient is NaN or infinite. Impute "
            "missing values, and leave out terms that need several rows, such as a deviation."
        )


def _learns_from_all(per_row: PerRow, fetch: Fetch, rows: Array) -> bool:
    try:
        return _is_informative(per_row.of_batch(fetch(rows)))
    except Exception:  # Training never calls it like this.
        return False


def _is_finite(gradient: Mapping[str, torch.Tensor]) -> bool:
    return all(part.isfinite().all() for part in gradient.values())


def _is_informative(gradient: Mapping[str, torch.Tensor]) -> bool:
    return _is_finite(gradient) and any(part.any() for part in gradient.values())
