"""What a `TorchPlan`'s scores mean, found by watching which of torch's functions make them or take them.

It goes by how a tensor was computed, and never by its values. Weights can make those a copy of a patient's.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from fedmq.shared.errors import PlanError
from fedmq.shared.plans.plan import Predicts
from fedmq.shared.plans.torch_plan import TorchPlan

_SQUASHING = {"sigmoid", "sigmoid_", "special_expit", "softmax", "special_softmax"}
_LOGARITHMS = {"log_softmax", "special_log_softmax", "log_sigmoid"}
_TAKING: dict[str, Predicts] = {
    **dict.fromkeys([*_SQUASHING, *_LOGARITHMS], "logits"),
    **dict.fromkeys(["cross_entropy", "nll_loss", "binary_cross_entropy_with_logits"], "logits"),
    **dict.fromkeys(["multilabel_soft_margin_loss", "soft_margin_loss"], "logits"),
    **dict.fromkeys(["mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss"], "values"),
    "binary_cross_entropy": "probabilities",
}
_OF_ONE_CLASS = {"softmax", "special_softmax", "log_softmax", "special_log_softmax", "cross_entropy", "nll_loss"}
# These may copy a tensor, and leave its meaning as it is. A view shares its storage, and needs no name here.
_COPYING = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "clone", "contiguous"),
    *("reshape", "flatten", "__getitem__", "index_select", "clamp", "clamp_", "clip", "clip_"),
}


@dataclass(frozen=True)
class Meaning:
    """`kind` is None if nothing shows it. With `logarithms`, the scores are those of probabilities.

    Of `exclusive` classes each row has one, as a softmax makes them.
    """

    kind: Predicts | None = None
    logarithms: bool = False
    exclusive: bool = False


@dataclass
class _Uses:
    """Of one tensor: the functions that have `taken` it, the one that `made` it, and the classes of a softmax."""

    taken: set[str] = field(default_factory=set)
    made: str = ""
    classes: int = 0


def meaning(plan: TorchPlan, model: torch.nn.Module, batch: object) -> Meaning:
    """The plan's `predicts` goes before whatever is seen."""
    with _Watcher() as watcher:
        scores, _ = plan.predict(model, batch)
        uses = watcher.uses[watcher.origin(scores)]
        with suppress(Exception):  # A plan with its own step need not have a loss.
            plan.loss(model, batch)
    has_all_classes = uses.classes in np.shape(scores)[1:]
    exclusive = bool(uses.classes) and has_all_classes and uses.taken <= _OF_ONE_CLASS
    if plan.predicts or uses.made in _SQUASHING:
        return Meaning(plan.predicts or "probabilities", exclusive=exclusive)
    if uses.made in _LOGARITHMS:
        return Meaning("logits", exclusive=True) if exclusive else Meaning("probabilities", logarithms=True)
    if uses.classes and not has_all_classes and uses.taken <= _OF_ONE_CLASS:
        raise PlanError(
            f"`predict` gives only some of the {uses.classes} logits that the loss compares with each other, and those "
            "mean nothing alone. Give them all, or take them after the softmax."
        )
    order: tuple[Predicts, ...] = ("probabilities", "logits", "values")
    return Meaning(next((kind for kind in order if kind in map(_TAKING.get, uses.taken)), None), exclusive=exclusive)


class _Watcher(TorchFunctionMode):
    """Tensors that come from the same functions of the same tensors have the same origin, which is a number."""

    def __init__(self) -> None:
        super().__init__()
        self.uses = defaultdict[int, _Uses](_Uses)  # by origin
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
        classes = _classes(name, args, kwargs or {}) if given and name in _OF_ONE_CLASS else 0
        if origins and name in _TAKING:
            uses = self.uses[origins[0]]
            uses.taken.add(name)
            uses.classes = classes or uses.classes
        result = function(*args, **kwargs or {})
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        for position, tensor in enumerate(_tensors(result)):
            storage = _storage(tensor)
            if storage is not None and (is_in_place or not any(storage is other for other in storages)):
                is_copy = origins and name in _COPYING
                self._origins[storage] = origins[0] if is_copy else self._number((name, origins, position))
                if name in _SQUASHING | _LOGARITHMS:
                    uses = self.uses[self._origins[storage]]
                    uses.made, uses.classes = name, classes or uses.classes
        return result

    def _number(self, recipe: object) -> int:
        return self._numbers.setdefault(recipe, len(self._numbers))


def _classes(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    logits = args[0] if args else kwargs["input"]
    axis = (args[1] if len(args) > 1 else kwargs.get("dim")) if "softmax" in name else None
    return logits.shape[min(1, logits.ndim - 1) if axis is None else axis] if logits.ndim else 0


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
