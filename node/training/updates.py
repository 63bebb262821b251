"""What a worker makes of a round's new weights: the weights themselves, a compressed change, or a secure summand."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from fedmq.shared import compression, weights
from fedmq.shared.optim import scaffold
from fedmq.shared.privacy.secure_sum import summands
from fedmq.shared.serde.messages import AuxVariable, Compression
from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import Weights


def in_clear(
    new: Weights,
    old: Weights,
    variate: Weights | None,
    lossy: Compression | None,
    trainable: Collection[str],
    residual: Weights,
) -> dict[str, Any]:
    """Statistics and counters stay exact. `residual` is updated to what the compression has lost."""
    compressed = {}
    for name in (name for name in new if lossy and name in trainable and new[name].size):
        assert lossy
        change = _change(new[name], old[name]) + residual.get(name, 0)
        compressed[name] = compression.encode(change, lossy)
        residual[name] = change - compression.decode(compressed[name], change.size)
    return {
        "weights": {name: array for name, array in new.items() if name not in compressed},
        "compressed": compressed,
        "aux": [AuxVariable(scaffold.NAME, "delta", variate)] if variate else [],
    }


def as_summand(new: Weights, old: Weights, variate: Weights | None, loss: float, weight: int) -> summands.Summand:
    """The loss is a mean over rows, so it needs a `weight` where the sum itself has none."""
    tensors = {f"weights/{name}": _change(new[name], old[name]) for name in old}
    tensors |= {f"variate/{name}": value for name, value in (variate or {}).items()}
    total, counted = (0.0, 0.0) if math.isnan(loss) else (loss * weight, float(weight))
    return summands.dense(tensors | {"loss": np.array([total]), "loss weight": np.array([counted])})


def _change(new: Array, old: Array) -> Array:
    """Flat. An infinity that the model was built with has not changed."""
    new, old = weights.flat(new), weights.flat(old)
    dtype = np.float64 if weights.is_exact(new.dtype) else weights.wide(new.dtype)
    with np.errstate(invalid="ignore"):
        change = new.astype(dtype, copy=False) - old.astype(dtype, copy=False)
    return change if not np.isnan(change.sum()) else np.where(np.isnan(change), 0, change)
