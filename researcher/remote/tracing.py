"""Turning a call of a function into a graph of allow-listed operators, by running it on examples.

Each call is traced anew, so that a graph never has an earlier value of anything that the function reads.
"""

import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from typing import TypeGuard

import torch

from fedmq.researcher.remote import python_state
from fedmq.researcher.remote.pointer import Pointer
from fedmq.researcher.remote.recorder import NeedsValues, Recorder
from fedmq.shared.errors import FedmqError, OperationError
from fedmq.shared.objects import trees
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Graph

_Storages = weakref.WeakSet[torch.UntypedStorage]


def trace(
    code: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    weights: Sequence[torch.Tensor] = (),
) -> Graph:
    """The graph of `code(*args, **kwargs)`. Its inputs are the local `weights`, and then `inputs_of` the arguments.

    Any other tensor that the code uses becomes a constant of the graph.
    """
    before = python_state.snapshot(code)
    graph = _traced_once(code, args, kwargs, weights)
    after = python_state.snapshot(code)
    if python_state.changed(before, after):  # That is harmless if it happens only once, as when a size is noted.
        again = _traced_once(code, args, kwargs, weights)
        name = python_state.changed(after, python_state.snapshot(code))
        if name or _kernels(again) != _kernels(graph):
            raise OperationError(
                f"Each call changes {name or 'something in Python'}, which is not on the node. Keep state in a "
                "module's buffer and change it in place, and draw random numbers with torch."
            )
    return graph


def inputs_of(args: Sequence[object], kwargs: Mapping[str, object]) -> list[Pointer | torch.Tensor]:
    """The arguments that become inputs of a graph. Any other is traced as a constant."""
    inputs = list(filter(_is_input, trees.leaves((args, kwargs))))
    if any(one.shape is None for one in inputs):
        raise OperationError("A pointer that is passed to a remote function must point to a tensor.")
    return inputs


def _kernels(graph: Graph) -> bytes:
    """For comparing graphs. The keys of their rules always differ."""
    return bundle.serialize([call for call in graph.calls if not call.operator.startswith("autograd.")])


def _traced_once(
    code: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], weights: Sequence[torch.Tensor]
) -> Graph:
    # An empty context, since the caller's scope is for the caller's own tensors.
    graph, made_up = Context().run(_record, code, args, kwargs, weights)
    if made_up:
        gc.collect()
    if made_up:
        raise OperationError(
            "The function keeps a tensor that it has computed, whose values exist only on the node. Return the tensor, "
            "or write it into a module's buffer with `copy_`. A gradient hook can only change the gradient."
        )
    return graph


@torch.inference_mode(False)
@torch.enable_grad()
def _record(
    code: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], weights: Sequence[torch.Tensor]
) -> tuple[Graph, _Storages]:
    """The graph, and the storages that have the examples' values in place of the real ones."""
    args, kwargs = trees.mapped(lambda x: _example(x) if _is_input(x) else x, (args, kwargs))
    arguments = trees.tensors((args, kwargs))
    recorder = Recorder(weights, arguments)
    try:
        graph = recorder.graph_of(lambda: code(*args, **kwargs))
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
    return graph, _Storages(recorder.varying - {weight.untyped_storage() for weight in weights})


def _is_input(argument: object) -> TypeGuard[Pointer | torch.Tensor]:
    return isinstance(argument, Pointer | torch.Tensor)


def _example(like: Pointer | torch.Tensor) -> torch.Tensor:
    """Integer arrays get zeros, a valid index. Floats and scalars get ones, a valid divisor.

    Floats require a gradient, so that the graph has all that a gradient would need.
    """
    filling = 1 if like.is_floating_point() or like.ndim == 0 else 0
    differentiable = like.is_floating_point() or like.is_complex()
    leaf = torch.full(like.shape, filling, dtype=like.dtype, requires_grad=differentiable)
    return leaf.clone()  # A function may write to this one.
