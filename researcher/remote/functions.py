"""Functions and modules on a node. Their code never travels: each call is traced here into a graph of operators."""

import copy
import dataclasses
import io
import warnings
from collections.abc import Iterator
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from fedmq.researcher.remote.kind import Operation
from fedmq.researcher.remote.pointer import Pointer, checked_node
from fedmq.researcher.remote.tracing import trace
from fedmq.shared.errors import OperationError
from fedmq.shared.objects import trees
from fedmq.shared.serde.messages import Graph, ObjectMessage

if TYPE_CHECKING:
    from fedmq.researcher.remote.node import Node

_GRAPHS = 32  # kept for one function, each for other shapes


class RemoteFunction(Pointer):
    """Made by `node.put`. Its object is the dict of the module's parameters and buffers, empty for a function."""

    def __init__(self, node: "Node", message: ObjectMessage) -> None:
        super().__init__(node, message.id or 0)
        is_module = isinstance(message.object, torch.nn.Module)
        self._code = _copy(message.object)
        self._graphs: dict[str, Graph] = {}
        self._own = _tensors(self._code)
        with node.batch():
            self._weights = {}
            for name, tensor in self._own.items():
                part = ObjectMessage(
                    tensor, trees.new_id(), readers=(), name=f"{message.name}/{name}", attrs=message.attrs
                )
                self._weights[name] = node._keep(part, Pointer(node, part.id or 0))
            state = self._code.state_dict(keep_vars=True) if is_module else {}
            by_tensor = {id(tensor): self._weights[name] for name, tensor in self._own.items()}
            whole = {name: by_tensor[id(tensor)] for name, tensor in state.items() if id(tensor) in by_tensor}
            node._keep(dataclasses.replace(message, object=whole), self)

    def named_parameters(self) -> Iterator[tuple[str, Pointer]]:
        own = dict(self._code.named_parameters()) if self._own else {}
        return ((name, self._weights[name]) for name in own)

    def parameters(self) -> Iterator[Pointer]:
        return (pointer for _, pointer in self.named_parameters())

    def zero_grad(self) -> None:
        with self._node.batch():
            for pointer in self.parameters():
                pointer.grad = None

    def train(self, mode: bool = True) -> Self:
        if isinstance(self._code, torch.nn.Module):
            self._code.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def move(self, to: "Node") -> Self:
        if checked_node(to) is self.location:
            return self
        for pointer in self._weights.values():
            pointer.move(to)
        self.delete()
        self.location, self.garbage_collect_data = to, True
        to._keep(ObjectMessage(self._weights, self.id_at_location, self.tags, self.description, (), self.name), self)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = trees.mapped(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, (args, kwargs))
        inputs = Operation("", args, kwargs).operands(Pointer | torch.Tensor)
        if any(isinstance(one, Pointer) and one.shape is None for one in inputs):
            raise OperationError("A function takes pointers to tensors only.")
        outline = Operation("", args, kwargs).map(
            lambda x: (x.shape, x.dtype) if any(x is one for one in inputs) else x
        )
        key = repr((outline, getattr(self._code, "training", None)))
        if key not in self._graphs:
            self._graphs = dict(list(self._graphs.items())[-_GRAPHS:])
            self._graphs[key] = Context().run(self._traced, args, kwargs)
        return self.dispatch(Operation("graph.run", (self._graphs[key], [*self._weights.values(), *inputs], self)))

    @torch.inference_mode(False)
    def _traced(self, args: Any, kwargs: Any) -> Graph:
        given = Operation("", args, kwargs).map(lambda x: _example(x) if isinstance(x, Pointer | torch.Tensor) else x)
        run = partial(self._code, *given.args, **given.kwargs)
        graph = trace(run, list(self._own.values()), given.operands(torch.Tensor))
        for name, tensor in _tensors(self._code).items():
            if tensor is not self._own.get(name):
                raise OperationError(f"The module assigns a new tensor to {name}. Change it in place, with `copy_`.")
        return graph


@torch.inference_mode(False)
def _copy(code: Any) -> Any:
    """TorchScript is saved and loaded: once it has run, it keeps fused kernels whose gradients a trace cannot see."""
    if isinstance(code, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        with warnings.catch_warnings(action="ignore"):  # It is deprecated, as its author has been told already.
            torch.jit.save(code, saved := io.BytesIO())
            return torch.jit.load(io.BytesIO(saved.getvalue()))
    if not isinstance(code, torch.nn.Module):
        return code
    scripted = [part for part in code.modules() if isinstance(part, torch.jit.ScriptModule)]
    return copy.deepcopy(code, {id(part): _copy(part) for part in scripted})


def _tensors(code: Any) -> dict[str, torch.Tensor]:
    return dict([*code.named_parameters(), *code.named_buffers()]) if isinstance(code, torch.nn.Module) else {}


def _example(like: Any) -> torch.Tensor:
    """Zero is a valid index, and one a valid divisor."""
    return torch.full(like.shape, int(like.is_floating_point() or not like.ndim), dtype=like.dtype)
