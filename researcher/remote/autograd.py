"""Gradients for kinds that torch's own autograd cannot see through, such as integers and shares of them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch

from fedmq.researcher.remote.arithmetic import Arithmetic, refusal
from fedmq.researcher.remote.kind import Operation, TensorKind, Tensorlike, assigned
from fedmq.shared.errors import OperationError

Rule = Callable[[Tensorlike], Tensorlike]  # from the gradient of a result to that of one operand


class Autograd(Arithmetic):
    """Adds `backward` and `grad` to a `FixedPrecision`, a `LargePrecision` or shares.

    Gradients are computed in the arithmetic of `child`, and `grad` is of the child's kind. So the gradient of a shared
    tensor is shared too. Indexing and joining have no gradient here. `sources` has the operands that a result was
    computed from, each with the function that gives its gradient. A parameter has none.

    >>> w = fedmq.Autograd(fedmq.FixedPrecision(torch.tensor([1.0, 3.0])))
    >>> (w * w).sum().backward()
    >>> w.grad.get()
    tensor([2., 6.])
    """

    _own_attributes = frozenset({"grad", "requires_grad"})

    def __init__(self, child: Tensorlike, requires_grad: bool = True) -> None:
        super().__init__(child)
        self.requires_grad = requires_grad
        self.grad: Tensorlike | None = None
        self.sources: list[tuple[Autograd, Rule]] = []

    def backward(self, gradient: Tensorlike | float | None = None) -> None:
        """Add the gradient of this result to the `grad` of each parameter that it was computed from.

        As in torch, a result of more than one element needs `gradient`: that of the loss with respect to the result.
        """
        if gradient is None and self.numel() != 1:
            raise OperationError("backward() needs a gradient, unless the result is a single number.")
        seed = 1 if gradient is None else _bare(gradient)
        pending = {self: self.child * 0 + seed}  # Adding it to zeros converts a plain seed to the child's kind.
        for result in reversed(self._topological_order()):
            own = pending.pop(result)
            if not result.sources:
                # Adding 0 makes a new object, so that no two parameters share one `grad`.
                result.grad = own + (0 if result.grad is None else result.grad)
            for source, rule in result.sources:
                part = _summed_to(rule(own), source.shape)
                pending[source] = pending[source] + part if source in pending else part

    def detach(self) -> "Autograd":
        """The same value, through which no gradient flows."""
        return Autograd(self.child, requires_grad=False)

    def dispatch(self, operation: Operation) -> "Autograd":
        """Run an operation that only rearranges one operand, such as `reshape` or `t`, and record its gradient."""
        rule = _rearranging_rule(operation, self.shape)
        if operation.args[0] is not self or (rule is None and _is_tracked(self)):
            raise refusal(self, operation.name)
        value = operation.map(_bare)()
        return _result(value, (self, rule)) if rule else _result(value)

    def _topological_order(self) -> list["Autograd"]:
        """This result and all that it was computed from, each after its own sources."""
        order: dict[Autograd, None] = {}
        stack = [(self, False)]
        while stack:
            result, sources_done = stack.pop()
            if sources_done:
                order[result] = None
            elif result not in order:
                stack.append((result, True))
                stack.extend((source, False) for source, _ in result.sources)
        return list(order)


@assigned.register
def _assigned(target: Autograd, result: Autograd) -> Autograd:
    """Under `torch.no_grad()`, `w -= step` leaves `w` the same parameter. Otherwise `w` is a new result."""
    if result.requires_grad:
        return result
    target.child = result.child
    return target


def _rearranging_rule(operation: Operation, shape: torch.Size) -> Rule | None:
    """The gradient of an operation that rearranges an operand of this shape, or None if it has none here."""
    if operation.name in ("reshape", "flatten", "squeeze", "unsqueeze"):
        return lambda g: g.reshape(shape)
    if operation.name in ("t", "T", "mT", "transpose", "neg"):  # Each is its own inverse.
        return lambda g: Operation(operation.operator, (g, *operation.args[1:]))()
    if operation.name in ("clone", "pos", "expand"):  # `_summed_to` undoes the expanding.
        return lambda g: g
    return None


def _is_tracked(operand: object) -> TypeGuard[Autograd]:
    return isinstance(operand, Autograd) and operand.requires_grad and torch.is_grad_enabled()


def _bare(operand: object) -> Any:
    return operand.child if isinstance(operand, Autograd) else operand


def _result(value: Tensorlike, *sources: tuple[object, Rule]) -> Autograd:
    """Wrap a computed value. `sources` are its operands, each with the rule for its gradient."""
    tracked = [(operand, rule) for operand, rule in sources if _is_tracked(operand)]
    result = Autograd(value, requires_grad=bool(tracked))
    result.sources = tracked
    return result


def _summed_to(gradient: Tensorlike, shape: torch.Size) -> Tensorlike:
    """Sum a gradient over the axes along which an operand of this shape was broadcast."""
    extra = gradient.ndim - len(shape)
    axes = [at for at, size in enumerate(gradient.shape) if at < extra or size != shape[at - extra]]
    return gradient.sum(axes).reshape(shape) if axes else gradient


@Autograd.implements("add")
def _add(a: object, b: object) -> Autograd:
    return _result(_bare(a) + _bare(b), (a, lambda g: g), (b, lambda g: g))


@Autograd.implements("mul")
def _mul(a: object, b: object) -> Autograd:
    x, y = _bare(a), _bare(b)
    return _result(x * y, (a, lambda g: g * y), (b, lambda g: g * x))


@Autograd.implements("matmul")
def _matmul(a: Tensorlike, b: Tensorlike) -> Tensorlike:
    a, b = (one if isinstance(one, TensorKind) else torch.as_tensor(one) for one in (a, b))
    if b.ndim == 1:
        return (a @ b.unsqueeze(-1)).squeeze(-1)
    if a.ndim == 1:
        return (a.unsqueeze(0) @ b).squeeze(-2)
    x, y = _bare(a), _bare(b)
    return _result(x @ y, (a, lambda g: g @ y.transpose(-1, -2)), (b, lambda g: x.transpose(-1, -2) @ g))


@Autograd.implements("sum")
def _sum(a: Autograd, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Autograd:
    shape = a.shape
    if dim is None:
        dim = range(a.ndim)
    elif isinstance(dim, int):
        dim = [dim]
    axes = [at % a.ndim for at in dim]
    kept = [1 if at in axes else size for at, size in enumerate(shape)]
    return _result(a.child.sum(axes, keepdim), (a, lambda g: g.reshape(kept).expand(shape)))
