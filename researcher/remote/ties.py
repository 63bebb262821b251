"""Noticing a parameter that two modules share, when each is put by itself and so gets a copy of its own.

A module may be put again, also as a part of a larger one: those copies are meant to be apart.
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fedmq.researcher.remote.pointer import Pointer
from fedmq.shared.errors import OperationError

_copies = WeakIdKeyDictionary()  # for each local parameter, a list of its copies on nodes
_ties = WeakIdKeyDictionary()  # for the pointer to such a copy, those that came with other modules


@dataclass(frozen=True)
class _Copy:
    """`layers` are those of the module that it came with."""

    pointer: weakref.ref[Pointer]
    layers: frozenset[weakref.ref[nn.Module]]


def note_copies(module: nn.Module, pointers: Mapping[str, Pointer]) -> None:
    """`pointers` has one for each of the module's parameters, by its name."""
    layers = frozenset(weakref.ref(layer) for layer in module.modules() if list(layer.parameters(recurse=False)))
    for name, parameter in module.named_parameters():
        _note_copy(parameter, pointers[name], layers)


def _note_copy(parameter: torch.Tensor, pointer: Pointer, layers: frozenset[weakref.ref[nn.Module]]) -> None:
    copies = [_Copy(weakref.ref(pointer), layers)]
    for earlier in _copies.get(parameter, ()):
        if (other := earlier.pointer()) is None:
            continue
        copies.append(earlier)
        if not (earlier.layers <= layers or layers <= earlier.layers):
            _ties.setdefault(pointer, []).append(earlier.pointer)
            _ties.setdefault(other, []).append(weakref.ref(pointer))
    _copies[parameter] = copies


def require_none_trains_apart(weights: Mapping[str, Pointer]) -> None:
    """Copies of one parameter stay equal only while neither is trained."""
    for name, pointer in weights.items():
        is_tied = any(other() is not None for other in _ties.get(pointer, ()))
        if is_tied and torch.is_grad_enabled() and pointer.requires_grad:
            raise OperationError(
                f"{name} is shared with another module that was put by itself, so its two copies would train apart. "
                "Put them together, as in `first, second = node.put(nn.ModuleList([first, second])).children()`. For "
                "copies that are meant to differ, put a `copy.deepcopy` of each module."
            )
