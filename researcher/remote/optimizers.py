"""What makes a step of any `torch.optim` optimizer right on pointers, and one batch of commands.

The optimizer's own code runs here, on pointers, so its state is made on the node. torch calls these functions around
each step of every optimizer.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from fedmq.researcher.remote.pointer import Location, Pointer, name_of, reachable
from fedmq.shared.errors import OperationError

_copies = WeakIdKeyDictionary()  # a list for each local parameter that was put on a node
_BRANCHING = tuple(getattr(torch.optim, name) for name in ("LBFGS", "Adafactor") if hasattr(torch.optim, name))


@dataclass(frozen=True)
class _Copy:
    """A local parameter's copy on a node. The local one had this `gradient` then, after so many `writes`."""

    pointer: weakref.ref[Pointer]
    gradient: weakref.ref[torch.Tensor] | None
    writes: int


def watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def note_copy(parameter: torch.Tensor, pointer: Pointer) -> None:
    gradient = parameter.grad
    if gradient is None:
        copy = _Copy(weakref.ref(pointer), None, 0)
    else:
        copy = _Copy(weakref.ref(pointer), weakref.ref(gradient), gradient._version)  # noqa: SLF001
    earlier = [one for one in _copies.get(parameter, ()) if one.pointer() is not None]
    _copies[parameter] = [*earlier, copy]


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if not (nodes := _nodes_of(optimizer)):
        return
    if isinstance(optimizer, _BRANCHING):
        name = type(optimizer).__name__
        raise OperationError(f"{name} branches on values, which stay on the node. Use `torch.optim.Adam`.")
    for group in optimizer.param_groups:  # Nodes do not allow these kernels, which give the same results faster.
        group.update({option: False for option in ("foreach", "fused") if group.get(option)})
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Pointer):
            _bring_state(state, parameter)
    for node in nodes:
        node.commands.transport.hold()


def _after_step(optimizer: Optimizer, *_: object) -> None:
    for node in _nodes_of(optimizer):
        node.commands.transport.end_hold()
    if _copies:
        _require_not_left_behind(optimizer)


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _nodes_of(optimizer: Optimizer) -> set[Location]:
    return {reachable(one.location, "pointer") for one in _parameters(optimizer) if isinstance(one, Pointer)}


def _bring_state(state: dict[str, Any], parameter: Pointer) -> None:
    """State follows a parameter that has moved. What `load_state_dict` has left here goes to the node too."""
    node = reachable(parameter.location, "pointer")
    for name, value in state.items():
        if isinstance(value, Pointer):
            value.move(node)
        elif isinstance(value, torch.Tensor) and name != "step" and value.shape == parameter.shape:
            state[name] = node.put(value)


def _require_not_left_behind(optimizer: Optimizer) -> None:
    """Refuse a step on local parameters, if it is their copies on a node that have the gradients."""
    copies = [(parameter, copy) for parameter in _parameters(optimizer) for copy in _copies.get(parameter, ())]
    if any(_has_new_gradient(parameter, copy) for parameter, copy in copies):
        return
    for _, copy in copies:
        pointer = copy.pointer()
        if pointer is not None and _has_gradient(pointer):
            raise OperationError(
                f"This optimizer has the local parameters, and the gradients are those of their copies on "
                f"{name_of(pointer.location)}. Make it from the copies: `remote = node.put(model)`, and then "
                "`remote.parameters()`."
            )


def _has_gradient(pointer: Pointer) -> bool:
    """As far as is known without asking its node, which may be gone."""
    claim = reachable(pointer.location, "pointer").commands.transport.claim_with_gradient(pointer.id_at_location)
    return claim is not None and claim.gradient is not None


def _has_new_gradient(parameter: torch.Tensor, copy: _Copy) -> bool:
    gradient = parameter.grad
    if gradient is None or not copy.gradient or gradient is not copy.gradient():
        return gradient is not None
    return gradient._version != copy.writes and bool(gradient.any())  # noqa: SLF001
