"""Trying a `TorchPlan` on a few rows before it trains with `dp`.

Privacy does not rest on this: `per_row` keeps any plan within the bound. It finds the plans that would then learn
nothing, or something other than they seem to.
"""

from collections.abc import Mapping

import numpy as np
import torch

from fedmq.shared.errors import PlanError
from fedmq.shared.privacy.per_row import Fetch, PerRow

_ROWS = 32


def require_learning(per_row: PerRow, fetch: Fetch, count: int) -> None:
    rows, errors = np.arange(min(count, _ROWS)), list[Exception]()
    for row in rows[:, None]:
        try:
            gradient, written = per_row.of_batch(fetch(row)), per_row.changed_by(fetch(row))
        except Exception as error:
            errors.append(error)
            continue
        if written:
            raise PlanError(f"With `dp`, only gradients may change the model, but `loss` writes to {written[0]}.")
        if _is_informative(gradient):
            return
    if len(errors) == len(rows):
        raise errors[0]
    try:
        together = per_row.of_batch(fetch(rows))
    except Exception:  # Then there is nothing to compare with, and training never calls it like this.
        return
    if _is_informative(together):
        raise PlanError(
            "With `dp`, `loss` sees one row at a time, and this one has a gradient only between rows, as a Cox or a "
            "contrastive loss has. Use a loss that is a mean over rows, such as a discrete-time hazard."
        )


def _is_informative(gradient: Mapping[str, torch.Tensor]) -> bool:
    return all(part.isfinite().all() for part in gradient.values()) and any(part.any() for part in gradient.values())
