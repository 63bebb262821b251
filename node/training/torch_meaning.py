"""What a `TorchPlan`'s scores mean, found by watching which of torch's functions make them or take them.

It goes by how a tensor was computed, and never by its values. Weights can make those a copy of a patient's.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode

from fedmq.shared.algorithms.metrics import Predicts
from fedmq.shared.plans.torch_plan import TorchPlan

_SQUASHING = {"sigmoid", "sigmoid_", "special_expit", "softmax", "special_softmax"}
_TAKING: dict[str, Predicts] = {
    **dict.fromkeys([*_SQUASHING, "log_softmax", "special_log_softmax", "log_sigmoid"], "logits"),
    **dict.fromkeys(["cross_entropy", "nll_loss", "binary_cross_entropy_with_logits"], "logits"),
    **dict.fromkeys(["multilabel_soft_margin_loss", "soft_margin_loss"], "logits"),
    **dict.fromkeys(["mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss"], "values"),
    "binary_cross_entropy": "probabilities",
}
# These may copy a tensor, and leave its meaning as it is. A view shares its storage, and needs no name here.
_COPYING = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "clone", "contiguous"),
    *("reshape", "flatten", "__getitem__", "index_select", "clamp", "clamp_", "clip", "clip_"),
}


def meaning(plan: TorchPlan, model: torch.nn.Module, batch: object) -> Predicts | None:
    """None if nothing shows it."""
    with _Watcher() as watcher:
        scores, _ = plan.predict(model, batch)
        kinds = watcher.kinds[watcher.origin(scores)]
        if "probabilities" not in kinds:
            with suppress(Exception):  # A plan with its own step need not have a loss.
                plan.loss(model, batch)
    order: tuple[Predicts, ...] = ("probabilities", "logits", "values")
    return next((kind for kind in order if kind in kinds), None)


class _Watcher(TorchFunctionMode):
    """Tensors that come from the same functions of the same tensors have the same origin, which is a number."""

    def __init__(self) -> None:
        super().__init__()
        self.kinds = defaultdict[int, set[Predicts]](set)  # by origin
        self._origins: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # by storage
        self._numbers: dict[object, int] = {}

    def origin(self, tensor: object) -> int:
        if (storage := _storage(tensor)) is None:
            return self._number(None)
        if storage not in self._origins:
            self._origins[storage] = self._number(object())
        return self._origins[storage]

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        name, given = getattr(function, "__name__", ""), list(_tensors((args, kwargs)))
        origins, storages = tuple(map(self.origin, given)), list(map(_storage, given))
        if origins and name in _TAKING:
            self.kinds[origins[0]].add(_TAKING[name])
        result = function(*args, **kwargs or {})
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        for position, tensor in enumerate(_tensors(result)):
            storage = _storage(tensor)
            if storage is not None and (is_in_place or not any(storage is other for other in storages)):
                is_copy = origins and name in _COPYING
                self._origins[storage] = origins[0] if is_copy else self._number((name, origins, position))
                if name in _SQUASHING:
                    self.kinds[self._origins[storage]].add("probabilities")
        return result

    def _number(self, recipe: object) -> int:
        return self._numbers.setdefault(recipe, len(self._numbers))


def _tensors(tree: object) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, Mapping | list | tuple):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _tensors(part)


def _storage(tensor: object) -> object:
    with suppress(RuntimeError):  # A sparse tensor has none.
        return tensor.untyped_storage() if isinstance(tensor, torch.Tensor) else None
    return None
