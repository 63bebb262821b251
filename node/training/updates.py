"""What a worker makes of a round's new weights: a compressed change, or a secure summand."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from fedmq.node.training.aux import AuxReply
from fedmq.shared import compression, weights
from fedmq.shared.layout import Layout
from fedmq.shared.privacy.secure_sum.summands import Summand
from fedmq.shared.serde.messages import Compression, Computed
from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import Weights


def compressed(
    new: Weights, old: Weights, lossy: Compression, trainable: Collection[str], residual: Weights
) -> dict[str, object]:
    """Statistics and counters stay exact. `residual` is updated to what the compression has lost."""
    changes = {}
    for name in (name for name in new if name in trainable and new[name].size):
        change = _change(new[name], old[name]) + residual.get(name, 0)
        changes[name] = compression.encode(change, lossy)
        residual[name] = change - compression.decode(changes[name], change.size)
    return {"weights": {name: array for name, array in new.items() if name not in changes}, "compressed": changes}


def in_the_clear(aux: Mapping[str, AuxReply]) -> dict[str, object]:
    return {module: reply.means if reply.tree is None else reply.tree for module, reply in aux.items()}


def as_summand(
    new: Weights, old: Weights, layout: Layout, aux: Mapping[str, AuxReply], computed: Computed, weighted: bool
) -> Summand:
    """Of weights as the `layout` packs them.

    If it is `weighted`, the secure sum multiplies it by its rows. The loss always is, and a plain sum never.
    """
    tensors = {f"weights/{name}": _change(new[name], old[name]) for name in old}
    buffers = {}
    for name in layout.buffers:
        parts = 2 if old[name].dtype.kind == "c" else 1
        buffers[f"weights/{name}"] = [parts * size for size in layout.sizes_in(name)]
    for module, reply in aux.items():
        sums = {name: value / (computed.rows if weighted else 1) for name, value in reply.sums.items()}
        tensors |= {f"aux/{module}/{name}": value for name, value in (reply.means | sums).items()}
    weight = 1 if weighted else computed.rows
    total, counted = (0.0, 0.0) if math.isnan(computed.loss) else (computed.loss * weight, float(weight))
    trees = {module: reply.tree for module, reply in aux.items() if reply.tree is not None}
    return Summand.of(tensors | {"loss": np.array([total]), "loss weight": np.array([counted])}, buffers, trees)


def _change(new: Array, old: Array) -> Array:
    """Flat. An infinity that the model was built with has not changed."""
    new, old = weights.flat(new), weights.flat(old)
    dtype = np.float64 if weights.is_exact(new.dtype) else weights.wide(new.dtype)
    with np.errstate(invalid="ignore"):
        change = new.astype(dtype, copy=False) - old.astype(dtype, copy=False)
    return change if not np.isnan(change.sum()) else np.where(np.isnan(change), 0, change)
