"""Putting a torch module back as it was, in all that its state dict does not hold.

A layer may count its calls, a plan may add a hook in each round, and a library's trainer leaves itself on the model.
None of that would outlast a restart, so none of it outlasts a job.
"""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch

from fedmq.node.training.held_arrays import HeldArrays
from fedmq.shared.errors import PlanError

_CONTAINERS = (dict, list, set)


class Checkpoint:
    def __init__(self, model: torch.nn.Module) -> None:
        self._attributes = [(layer, dict(vars(layer))) for layer in model.modules()]
        values = [value for _, attributes in self._attributes for value in attributes.values()]
        self._containers = [(value, copy.copy(value)) for value in values if isinstance(value, _CONTAINERS)]
        stored = set(map(id, model.state_dict(keep_vars=True).values()))
        self._loose = HeldArrays()
        for value in (*model.buffers(), *values):
            if isinstance(value, torch.Tensor) and id(value) not in stored:
                self._loose.add(value)
        self._trainable = [(parameter, parameter.requires_grad) for parameter in model.parameters()]

    def restore(self) -> None:
        for layer, attributes in self._attributes:
            vars(layer).clear()
            vars(layer).update(attributes)
        for container, content in self._containers:
            if container or content:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(content)
        self._loose.reset()
        for parameter, is_trainable in self._trainable:
            parameter.requires_grad_(is_trainable).grad = None


@contextmanager
def refusing_counters(model: torch.nn.Module, names: Collection[str]) -> Iterator[None]:
    """A count or a running mean that a layer has under one of these `names` would begin anew in each round."""
    before = _unstored_numbers(model, names)
    yield
    for (layer, name), now in _unstored_numbers(model, names).items():
        if (layer, name) in before and not torch.equal(now, before[layer, name]):
            raise PlanError(
                f"{type(layer).__name__}.{name} builds on its last value, and would begin anew in each round. Keep it "
                f"in a buffer, as in `self.register_buffer({name!r}, torch.tensor(0.0))`, or on the plan's `self`."
            )


def _unstored_numbers(
    model: torch.nn.Module, names: Collection[str]
) -> dict[tuple[torch.nn.Module, str], torch.Tensor]:
    if not names:
        return {}
    stored = set(map(id, model.state_dict(keep_vars=True).values()))
    values = {
        (layer, name): value
        for layer in model.modules()
        for name, value in (*vars(layer).items(), *layer.named_buffers(recurse=False))
        if name in names
    }
    return {
        key: torch.as_tensor(value).detach().to("cpu", copy=True)
        for key, value in values.items()
        if isinstance(value, int | float | torch.Tensor) and id(value) not in stored
    }


def version(tensor: torch.Tensor) -> int:
    """A count of the writes to a tensor."""
    return tensor._version  # noqa: SLF001  torch has no public way to it.
