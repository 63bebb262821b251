"""Gradients for kinds that torch's own autograd cannot see through, such as integers and shares of them."""

from collections.abc import Callable
from typing import Any

import torch

from fedmq.researcher.remote.arithmetic import Arithmetic
from fedmq.researcher.remote.kind import Operation, TensorKind
from fedmq.shared.errors import OperationError

Rule = Callable[[Any], Any]  # from the gradient of a result to that of one operand


class Autograd(Arithmetic):
    """Reverse-mode differentiation, in the arithmetic of `child`. `grad` is of the same kind as that."""

    _keeps = frozenset({"grad", "requires_grad"})

    def __init__(self, child: Any, requires_grad: bool = True) -> None:
        super().__init__(child)
        self.requires_grad = requires_grad
        self.grad: Any = None
        self._sources: list[tuple[Autograd, Rule]] = []

    def backward(self, gradient: Any = None) -> None:
        if gradient is None and self.numel() != 1:
            raise OperationError("backward() needs a gradient, unless the result is a single number.")
        order: dict[Autograd, None] = {}
        stack = [(self, False)]
        while stack:
            node, finished = stack.pop()
            if finished:
                order[node] = None
            elif node not in order:
                stack += [(node, True), *((source, False) for source, _ in node._sources)]
        # Adding to zeros of our own kind turns a plain gradient into one.
        pending = {self: self.child * 0 + (1 if gradient is None else _bare(gradient))}
        for node in reversed(order):
            own = pending.pop(node)
            if not node._sources:
                node.grad = own + (0 if node.grad is None else node.grad)  # never one that another parameter has too
            for source, rule in node._sources:
                part = _summed_to(rule(own), source.shape)
                pending[source] = pending[source] + part if source in pending else part

    def detach(self) -> "Autograd":
        return Autograd(self.child, requires_grad=False)

    def dispatch(self, operation: Operation) -> Any:
        """Operations that only rearrange one operand."""
        name, shape, args = operation.name, self.shape, operation.args[1:]
        rules: dict[str, Rule] = {
            **dict.fromkeys(("reshape", "flatten", "squeeze", "unsqueeze"), lambda g: g.reshape(shape)),
            **dict.fromkeys(
                ("t", "T", "mT", "transpose", "neg"), lambda g: Operation(operation.operator, (g, *args))()
            ),
            **dict.fromkeys(("clone", "pos", "expand"), lambda g: g),
        }
        if operation.args[0] is not self or (name not in rules and self.requires_grad and torch.is_grad_enabled()):
            raise self._refusal(name)
        return _result(operation.map(_bare)(), (self, rules.get(name, _bare)))

    def _become(self, result: Any) -> Any:
        """Under torch.no_grad(), a step of gradient descent leaves this the same parameter."""
        return result if result.requires_grad else super()._become(result)


def _bare(operand: Any) -> Any:
    return operand.child if isinstance(operand, Autograd) else operand


def _result(value: Any, *sources: tuple[Any, Rule]) -> Autograd:
    tracked = [
        (x, rule) for x, rule in sources if isinstance(x, Autograd) and x.requires_grad and torch.is_grad_enabled()
    ]
    result = Autograd(value, bool(tracked))
    result._sources = tracked
    return result


def _summed_to(gradient: Any, shape: torch.Size) -> Any:
    """Undo broadcasting."""
    extra = gradient.ndim - len(shape)
    axes = [at for at, size in enumerate(gradient.shape) if at < extra or size != shape[at - extra]]
    return gradient.sum(axes).reshape(shape) if axes else gradient


@Autograd.implements("add")
def _add(a: Any, b: Any) -> Autograd:
    return _result(_bare(a) + _bare(b), (a, lambda g: g), (b, lambda g: g))


@Autograd.implements("mul")
def _mul(a: Any, b: Any) -> Autograd:
    x, y = _bare(a), _bare(b)
    return _result(x * y, (a, lambda g: g * y), (b, lambda g: g * x))


@Autograd.implements("matmul")
def _matmul(a: Any, b: Any) -> Any:
    a, b = (one if isinstance(one, TensorKind) else torch.as_tensor(one) for one in (a, b))
    if b.ndim == 1:
        return (a @ b.unsqueeze(-1)).squeeze(-1)
    if a.ndim == 1:
        return (a.unsqueeze(0) @ b).squeeze(-2)
    x, y = _bare(a), _bare(b)
    return _result(x @ y, (a, lambda g: g @ y.transpose(-1, -2)), (b, lambda g: x.transpose(-1, -2) @ g))


@Autograd.implements("sum")
def _sum(a: Autograd, dim: Any = None, keepdim: bool = False) -> Autograd:
    shape = a.shape
    axes = list(range(a.ndim)) if dim is None else [at % a.ndim for at in ([dim] if isinstance(dim, int) else dim)]
    kept = [1 if at in axes else size for at, size in enumerate(shape)]
    return _result(a.child.sum(axes, keepdim), (a, lambda g: g.reshape(kept).expand(shape)))
