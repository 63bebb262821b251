"""Functions and modules on a node. Their code is never sent: each call is traced here into a graph of operators."""

import copy
import dataclasses
import io
import warnings
from collections.abc import Callable, Iterator
from contextvars import Context
from functools import partial
from typing import Any, Self, TypeGuard

import numpy as np
import torch

from fedmq.researcher.remote.kind import Operation
from fedmq.researcher.remote.pointer import Location, Pointer, checked_node, reachable
from fedmq.researcher.remote.tracing import trace
from fedmq.shared.errors import OperationError
from fedmq.shared.objects import trees
from fedmq.shared.serde.messages import Graph, ObjectMessage

_CACHED_GRAPHS = 32  # earlier graphs that a function keeps, each traced for different inputs


class RemoteFunction(Pointer):
    """A pointer to a function or module, made by `node.put`. Calling it runs the code's operators on the node.

    The object on the node, which `get()` downloads, is a dict of the module's parameters and buffers. For a function
    that dict is empty.

    >>> lyon = fedmq.VirtualNode("lyon")
    >>> double = lyon.put(lambda v: v * 2)
    >>> double(lyon.put(torch.tensor([1, 2]))).get()
    tensor([2, 4])
    """

    def __init__(self, node: Location, message: ObjectMessage) -> None:
        super().__init__(node, message.id or 0)
        self._code = _copy(message.object)
        self._graphs: dict[str, Graph] = {}
        # The module's parameters and buffers by name: those of our copy, used for tracing, and those on the node.
        self._local_weights = _weights_of(self._code)
        self._weights: dict[str, Pointer] = {}
        with node.batch():
            for name, tensor in self._local_weights.items():
                id = trees.new_id()
                weight = ObjectMessage(tensor, id, readers=(), name=f"{message.name}/{name}", attrs=message.attrs)
                self._weights[name] = node.commands.store(weight, Pointer(node, id))
            node.commands.store(dataclasses.replace(message, object=self._state_dict()), self)

    def named_parameters(self) -> Iterator[tuple[str, Pointer]]:
        """The name of each of the module's parameters, and a pointer to it. A function has none."""
        if not isinstance(self._code, torch.nn.Module):
            return iter(())
        return ((name, self._weights[name]) for name, _ in self._code.named_parameters())

    def parameters(self) -> Iterator[Pointer]:
        """A pointer to each of the module's parameters. `torch.optim` cannot step them: use `torch.no_grad()`."""
        return (pointer for _, pointer in self.named_parameters())

    def zero_grad(self) -> None:
        """Set the gradient of each parameter to None."""
        with reachable(self.location, "pointer").batch():
            for pointer in self.parameters():
                pointer.grad = None

    def train(self, mode: bool = True) -> Self:
        """Like `Module.train`: choose how layers such as dropout behave in later calls. Returns this pointer."""
        if isinstance(self._code, torch.nn.Module):
            self._code.train(mode)
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def move(self, to: Location) -> Self:
        """Send the parameters and buffers straight to the node `to`. Later calls run there."""
        if checked_node(to) is self.location:
            return self
        for pointer in self._weights.values():
            pointer.move(to)
        self.delete()
        self.location = to
        self.garbage_collect_data = True
        message = ObjectMessage(
            self._weights, self.id_at_location, tags=self.tags, description=self.description, readers=(), name=self.name
        )
        to.commands.store(message, self)
        return self

    def __call__(self, *args: object, **kwargs: object) -> Any:
        args, kwargs = trees.mapped(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, (args, kwargs))
        inputs = [leaf for leaf in trees.leaves((args, kwargs)) if _is_input(leaf)]
        if any(isinstance(one, Pointer) and one.shape is None for one in inputs):
            raise OperationError("A pointer that is passed to a remote function must point to a tensor.")
        graph = self._graph_for(args, kwargs)
        return self.dispatch(Operation("graph.run", (graph, [*self._weights.values(), *inputs], self)))

    def _state_dict(self) -> dict[str, Pointer]:
        """The module's `state_dict`, with a pointer for each tensor. Tied weights have one pointer under two names."""
        if not isinstance(self._code, torch.nn.Module):
            return {}
        pointers = {id(tensor): self._weights[name] for name, tensor in self._local_weights.items()}
        state = self._code.state_dict(keep_vars=True)
        return {name: pointers[id(tensor)] for name, tensor in state.items() if id(tensor) in pointers}

    def _graph_for(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Graph:
        """A graph is valid for the same shapes and dtypes, the same other arguments, and the same training mode."""
        signature = trees.mapped(lambda x: (x.shape, x.dtype) if _is_input(x) else x, (args, kwargs))
        key = repr((signature, getattr(self._code, "training", None)))
        if key not in self._graphs:
            self._graphs = dict(list(self._graphs.items())[-_CACHED_GRAPHS:])
            self._graphs[key] = Context().run(self._trace, args, kwargs)
        return self._graphs[key]

    @torch.inference_mode(False)
    def _trace(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Graph:
        args, kwargs = trees.mapped(lambda x: _example(x) if _is_input(x) else x, (args, kwargs))
        graph = trace(
            partial(self._code, *args, **kwargs),
            state=list(self._local_weights.values()),
            arguments=trees.tensors((args, kwargs)),
        )
        for name, tensor in _weights_of(self._code).items():
            if tensor is not self._local_weights.get(name):
                raise OperationError(f"The module assigns a new tensor to {name}. Change it in place, with `copy_`.")
        return graph


@torch.inference_mode(False)
def _copy(code: Callable[..., object]) -> Callable[..., object]:
    """A private copy of a module, to trace. A plain function is returned as it is.

    TorchScript is copied by saving and loading it. Once it has run, it keeps fused kernels, and a trace cannot see
    their gradients.
    """
    if isinstance(code, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        with warnings.catch_warnings(action="ignore"):  # The user has seen the deprecation warning when scripting.
            saved = io.BytesIO()
            torch.jit.save(code, saved)
            return torch.jit.load(io.BytesIO(saved.getvalue()))
    if not isinstance(code, torch.nn.Module):
        return code
    scripted = [part for part in code.modules() if isinstance(part, torch.jit.ScriptModule)]
    return copy.deepcopy(code, memo={id(part): _copy(part) for part in scripted})


def _weights_of(code: Callable[..., object]) -> dict[str, torch.Tensor]:
    if not isinstance(code, torch.nn.Module):
        return {}
    return dict([*code.named_parameters(), *code.named_buffers()])


def _is_input(argument: object) -> TypeGuard[Pointer | torch.Tensor]:
    """Whether an argument becomes an input of the graph. Any other is traced as a constant."""
    return isinstance(argument, Pointer | torch.Tensor)


def _example(like: Pointer | torch.Tensor) -> torch.Tensor:
    """A tensor to trace with. Integer arrays get zeros, a valid index. Floats and scalars get ones, a valid divisor."""
    filling = 1 if like.is_floating_point() or like.ndim == 0 else 0
    return torch.full(like.shape, filling, dtype=like.dtype)
