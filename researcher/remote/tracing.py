"""Turning a call of a function into a graph of allow-listed operators, by running it on examples.

Each call is traced anew, so that a graph never has an earlier value of anything that the function reads.
"""

import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, replace
from typing import TypeGuard

import torch

from fedmq.researcher.remote import python_state
from fedmq.researcher.remote.pointer import Pointer
from fedmq.researcher.remote.recorder import SEEDED, NeedsFlags, NeedsValues, Recorder
from fedmq.shared.errors import FedmqError, OperationError
from fedmq.shared.objects import trees
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Graph

_Storages = weakref.WeakSet[torch.UntypedStorage]


@dataclass(frozen=True)
class _Task:
    """A call to trace.

    Asking a node for `requires_grad` takes a trip for each tensor. So unless the code reads that, and gets the
    `real_flags`, every float requires a gradient, and the graph has all that one would need.
    """

    code: Callable[..., object]
    args: Sequence[object]
    kwargs: Mapping[str, object]
    weights: Sequence[tuple[torch.Tensor, Pointer]]
    real_flags: bool = False


@dataclass(frozen=True)
class _Trace:
    """`draws` are as a `Recorder` has them. The storages in `made_up` have the examples' values, and not real ones."""

    graph: Graph
    draws: Sequence[int]
    made_up: _Storages


def trace(
    code: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    weights: Sequence[tuple[torch.Tensor, Pointer]] = (),
) -> Graph:
    """The graph of `code(*args, **kwargs)`. Its inputs are the `weights`, and then `inputs_of` the arguments.

    A weight is a local tensor that the code uses, with its pointer. Any other tensor becomes a constant of the graph.
    """
    task = _Task(code, args, kwargs, weights)
    before = python_state.snapshot(code)
    with suppress(NeedsFlags):
        return _checked(task, before)
    return _checked(replace(task, real_flags=True), before)


def inputs_of(args: Sequence[object], kwargs: Mapping[str, object]) -> list[Pointer | torch.Tensor]:
    """The arguments that become inputs of a graph. Any other is traced as a constant."""
    inputs = list(filter(_is_input, trees.leaves((args, kwargs))))
    if any(one.shape is None for one in inputs):
        raise OperationError("A pointer that is passed to a remote function must point to a tensor.")
    return inputs


def _kernels(graph: Graph) -> bytes:
    """For comparing graphs. The keys of their rules always differ."""
    return bundle.serialize([call for call in graph.calls if not call.operator.startswith("autograd.")])


def _checked(task: _Task, before: python_state.Snapshot) -> Graph:
    """A second trace shows whether the code has state that a node would lack."""
    first = _traced_once(task)
    after = python_state.snapshot(task.code)
    # A change is harmless if it happens only once, as when a size is noted.
    if not first.draws and not python_state.changed(before, after):
        return first.graph
    second = _traced_once(task)
    draws = [*first.draws, *second.draws]
    if len(set(draws)) < len(draws):
        raise OperationError(SEEDED)
    name = python_state.changed(after, python_state.snapshot(task.code))
    if name or (python_state.changed(before, after) and _kernels(second.graph) != _kernels(first.graph)):
        raise OperationError(
            f"Each call changes {name or 'something in Python'}, which is not on the node. Keep state in a "
            "module's buffer and change it in place, and draw random numbers with torch."
        )
    return first.graph


def _traced_once(task: _Task) -> _Trace:
    # An empty context, since the caller's scope is for the caller's own tensors.
    traced = Context().run(_record, task, with_gradients=torch.is_grad_enabled())
    if traced.made_up:
        gc.collect()
    if traced.made_up:
        raise OperationError(
            "The function keeps a tensor that it has computed, whose values exist only on the node. Return the tensor, "
            "or write it into a module's buffer with `copy_`. A gradient hook can only change the gradient."
        )
    return traced


@torch.inference_mode(False)
@torch.enable_grad()
def _record(task: _Task, with_gradients: bool) -> _Trace:
    def example(argument: object) -> object:
        return _example(argument, task.real_flags) if _is_input(argument) else argument

    args, kwargs = trees.mapped(example, (task.args, task.kwargs))
    arguments, weights = trees.tensors((args, kwargs)), [local for local, _ in task.weights]
    for local, pointer in task.weights:
        usual = isinstance(local, torch.nn.Parameter) and _is_differentiable(local)
        local.requires_grad_(pointer.requires_grad if task.real_flags else usual)
    recorder = Recorder(weights, arguments, has_real_flags=task.real_flags)
    try:
        with torch.set_grad_enabled(with_gradients):
            graph = recorder.graph_of(lambda: task.code(*args, **kwargs))
    except FedmqError:
        raise
    except NeedsValues as error:
        raise OperationError(
            f"The function may not branch on values, nor turn them into Python numbers or text. It calls {error}."
        ) from error
    except Exception as error:
        inputs = ", ".join(f"{list(one.shape)} {one.dtype}" for one in arguments)
        raise OperationError(
            f"The function fails on inputs like these: {inputs or 'none'}. Give it the shapes and dtypes that it "
            f"expects. {type(error).__name__}: {str(error)[:500]}"
        ) from error
    finally:
        torch.clear_autocast_cache()
        for weight in weights:
            if weight.grad_fn:  # A buffer that was changed in place would keep the examples alive.
                weight.detach_()
    return _Trace(graph, recorder.draws, _Storages(recorder.varying - {weight.untyped_storage() for weight in weights}))


def _is_input(argument: object) -> TypeGuard[Pointer | torch.Tensor]:
    return isinstance(argument, Pointer | torch.Tensor)


def _is_differentiable(like: Pointer | torch.Tensor) -> bool:
    return like.is_floating_point() or like.is_complex()


def _example(like: Pointer | torch.Tensor, real_flags: bool) -> torch.Tensor:
    """Integer arrays get zeros, a valid index. Floats and scalars get ones, a valid divisor."""
    filling = 1 if like.is_floating_point() or like.ndim == 0 else 0
    requires_grad = like.requires_grad if real_flags else _is_differentiable(like)
    leaf = torch.full(like.shape, filling, dtype=like.dtype, requires_grad=requires_grad)
    return leaf if real_flags and like.is_leaf else leaf.clone()  # A function may write to the clone.
