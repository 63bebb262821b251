"""Finding a `data` hook that needs other patients' rows, by comparing what it makes of patients together and alone.

Privacy does not rest on this, since training calls it for each patient alone. But such a plan would then learn from
other values than it seems to.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fedmq.shared.errors import PlanError
from fedmq.shared.serde.tensors import Array

Fingerprints = Callable[[Array], Array]  # from rows of the table to a number for each row that `data` makes of them


def require_not_mixing(fingerprints: Fingerprints, patients: Sequence[Array], by_majority: bool) -> None:
    """`patients` has the rows of each. `by_majority`, it takes most of them to refuse the plan, and else any one."""
    rows = np.concatenate(list({own[0]: own for own in patients}.values()))
    try:
        together, again = fingerprints(rows), fingerprints(rows)
    except Exception:  # Then there is nothing to compare with, and training never calls it like this.
        return
    if not _are_among(again, together):  # It is random.
        return
    differing, made = 0, 0
    for own in patients:
        try:
            alone = fingerprints(own)
        except Exception:
            differing += 1
            continue
        differing += not _are_among(alone, together)
        made += len(alone)
    most_differ = 2 * differing > len(patients)
    any_differs = differing > 0 or made != len(together)
    if most_differ if by_majority else any_differs:
        raise PlanError(
            "With `dp`, `data` is called for each patient alone, and this one needs the other rows: as a mean, a "
            "deviation, a row's position or get_dummies do. Use constants, or a Preprocessor fitted on public data."
        )


def _are_among(some: Array, others: Array) -> bool:
    """In any order, and but for rounding."""
    return all(np.isclose(value, others, rtol=1e-5, atol=1e-5, equal_nan=True).any() for value in some)
