"""Each row's gradient of a torch plan's loss, computed from that row alone.

The plan's `loss` only ever sees a batch of one row, so no loss and no layer can mix rows. `torch.func.vmap` runs many
such batches at once. What it cannot run, such as a branch on a value, runs in a loop with the same result. Each call
gets its own copies of the weights, the buffers and the other attributes, so no row leaves a trace.
"""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedmq.shared.errors import OnError
from fedmq.shared.plans import torch_batches
from fedmq.shared.plans.torch_plan import TorchPlan, checked_loss
from fedmq.shared.privacy.dp.isolation import isolated
from fedmq.shared.serde.tensors import Array

Tensors = dict[str, torch.Tensor]
Fetch = Callable[[Array], object]  # from the indices of rows to their batch

_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_BINARY_LOSSES = (functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits)
_CLASS_LOSSES = (functional.cross_entropy, functional.nll_loss)


class PerRow:
    """Computes the gradients of a plan's `loss` for each row alone, and never changes the plan or the model."""

    def __init__(self, plan: TorchPlan, model: torch.nn.Module) -> None:
        self._loss = _Loss(plan, model)
        self._vectorised = True

    @property
    def parameters(self) -> Tensors:
        return {name: tensor for name, tensor in self._loss.model.named_parameters() if tensor.requires_grad}

    def gradients(self, fetch: Fetch, rows: Array, on_error: OnError) -> Tensors:
        """For each parameter, its gradients stacked along a first axis, in float32 or wider."""
        each = self._all_at_once(fetch, rows) if self._vectorised else None
        if each is None:
            self._vectorised = False
            each = self._one_by_one(fetch, rows, on_error)
        return {name: stack.to(torch.promote_types(stack.dtype, torch.float32)) for name, stack in each.items()}

    def changed_by(self, batch: object) -> list[str]:
        """The weights and buffers that `loss` writes to. In training, it writes to copies that are thrown away."""
        before = self.parameters | dict(self._loss.model.named_buffers())
        after = _for_loss(self._copies())
        with self._isolated(), torch.no_grad():
            torch.func.functional_call(self._loss, after, (batch,))
        return [name for name, tensor in before.items() if not _same(tensor, after[f"model.{name}"])]

    def of_batch(self, batch: object) -> Tensors:
        """The gradient of whatever rows `batch` has, together."""
        parameters = self.parameters
        copies = self._copies()
        inputs = [copies[name].requires_grad_() for name in parameters]
        with self._isolated():
            loss = self._call(copies, batch)
        found = torch.autograd.grad(loss, inputs, materialize_grads=True) if loss.requires_grad else None
        gradients = found or [torch.zeros_like(tensor) for tensor in inputs]
        return {name: gradient.to_dense() for name, gradient in zip(parameters, gradients, strict=True)}

    def _all_at_once(self, fetch: Fetch, rows: Array) -> Tensors | None:
        """The rows' gradients by vmap. None if it fails, or if a row's random numbers would depend on its place."""
        copies = self._copies()

        def loss_of_row(parameters: Tensors, row: object) -> torch.Tensor:
            return self._call(copies | parameters, torch_batches.mapped(lambda part: part.unsqueeze(0), row))

        gradients = torch.func.vmap(torch.func.grad(loss_of_row), in_dims=(None, 0), randomness="different")
        try:
            batch = fetch(rows)
            generators_before = _other_generators()
            with self._isolated() as mode, warnings.catch_warnings(action="ignore"):
                each = gradients({name: copies[name] for name in self.parameters}, batch)
        except Exception:  # If the fault is the plan's, the loop meets it again.
            return None
        if mode.saw_own_generator or generators_before != _other_generators():
            return None
        return each

    def _one_by_one(self, fetch: Fetch, rows: Array, on_error: OnError) -> Tensors:
        each = {name: tensor.new_zeros(len(rows), *tensor.shape) for name, tensor in self.parameters.items()}
        for place in range(len(rows)):
            try:
                gradient = self.of_batch(fetch(rows[place : place + 1]))
            except Exception as error:
                on_error(error)
                continue
            for name, stack in each.items():
                stack[place] = gradient[name]
        return each

    def _copies(self) -> Tensors:
        tensors = self.parameters | dict(self._loss.model.named_buffers())
        return {name: tensor.detach().clone() for name, tensor in tensors.items()}

    def _call(self, tensors: Tensors, batch: object) -> torch.Tensor:
        return checked_loss(torch.func.functional_call(self._loss, _for_loss(tensors), (batch,))).reshape(())

    @contextmanager
    def _isolated(self) -> Iterator["_OneRow"]:
        model = self._loss.model
        owners = (self._loss.plan, *model.modules())
        shared = (*model.parameters(), *model.buffers())
        with isolated(owners, shared, untouched=_MODULE_INTERNALS), _OneRow() as mode:
            yield mode


class _Loss(torch.nn.Module):
    """The plan's `loss` as a module.

    `functional_call` swaps weights for the length of one `forward`, and `loss` may use them outside the model's own.
    """

    def __init__(self, plan: TorchPlan, model: torch.nn.Module) -> None:
        super().__init__()
        self.plan, self.model = plan, model

    def forward(self, batch: object) -> torch.Tensor:
        return self.plan.loss(self.model, batch)


class _OneRow(TorchFunctionMode):
    """Has torch's losses treat a batch of one row as they treat that row in a larger batch."""

    saw_own_generator = False

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        self.saw_own_generator |= kwargs.get("generator") is not None
        # A bare squeeze() also takes away the batch's axis, which a larger batch would keep.
        if function in _BINARY_LOSSES and args[0].squeeze().shape == args[1].squeeze().shape:
            args = (args[0].reshape(args[1].shape), *args[1:])
        if function in _CLASS_LOSSES and args[1].numel() == 1 and not args[1].is_floating_point():
            args = (args[0].reshape(1, -1), args[1].reshape(1))
            if kwargs["weight"] is not None and kwargs["reduction"] == "mean":
                kwargs = kwargs | {"reduction": "sum"}  # The mean would divide the class's weight out again.
        return function(*args, **kwargs)


def _for_loss(tensors: Tensors) -> Tensors:
    return {f"model.{name}": tensor for name, tensor in tensors.items()}


def _other_generators() -> tuple[object, ...]:
    """The state of the random sources that vmap does not handle, to see whether `loss` has used one.

    vmap gives each row its own draws only from torch's generator, and only while nobody seeds that anew.
    """
    _, words, position, *_ = np.random.get_state()
    return torch.initial_seed(), random.getstate(), np.asarray(words).tobytes(), position


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | (first != first)).all())
