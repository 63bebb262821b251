"""Gradients for kinds that torch's own autograd cannot see through, such as integers and shares of them."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self, TypeGuard

import torch

from fedmq.researcher.remote.arithmetic import Arithmetic, refusal
from fedmq.researcher.remote.kind import Operation, TensorKind, Tensorlike, assigned, require_assignable
from fedmq.shared.errors import OperationError
from fedmq.shared.objects import trees

# ruff: noqa: SLF001 (A kind's members without an underscore are public.)

Rule = Callable[[Tensorlike], Tensorlike]  # from the gradient of a result to that of one operand


@dataclass(eq=False)
class _Origin:
    """How a value came about: as a `parameter`, or from `sources`, each with the rule for its gradient."""

    shape: torch.Size
    parameter: "weakref.ref[Autograd] | None" = None
    sources: list[tuple["_Origin", Rule]] = field(default_factory=list)

    def history(self) -> list["_Origin"]:
        """This and all that it was computed from, each after its own sources."""
        order: dict[_Origin, None] = {}
        stack = [(self, False)]
        while stack:
            origin, sources_done = stack.pop()
            if sources_done:
                order[origin] = None
            elif origin not in order:
                stack.append((origin, True))
                stack.extend((source, False) for source, _ in origin.sources)
        return list(order)


class Autograd(Arithmetic):
    """Adds `backward` and `grad` to a `FixedPrecision`, a `LargePrecision` or shares.

    Gradients are computed in the arithmetic of `child`, and `grad` is of the child's kind. So the gradient of a shared
    tensor is shared too. Indexing and joining have no gradient here. A step such as `w -= 0.1 * w.grad` changes a
    parameter in place, and needs no `torch.no_grad()`.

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
        self._origin = _Origin(child.shape, parameter=weakref.ref(self))
        self._views = weakref.WeakSet([self])  # all that share its memory and its history

    def backward(self, gradient: Tensorlike | float | None = None) -> None:
        """Add the gradient of this result to the `grad` of each parameter that it was computed from.

        As in torch, a result of more than one element needs `gradient`: that of the loss with respect to the result.
        """
        if not self.requires_grad:
            raise OperationError("This result was not computed from anything that requires a gradient.")
        if gradient is None and self.numel() != 1:
            raise OperationError("backward() needs a gradient, unless the result is a single number.")
        seed = 1 if gradient is None else _bare(gradient)
        pending = {self._origin: self.child * 0 + seed}  # Adding it to zeros converts a plain seed to the child's kind.
        for origin in reversed(self._origin.history()):
            own = pending.pop(origin)
            if origin.parameter and (parameter := origin.parameter()) is not None:
                # Adding 0 makes a new object, so that no two parameters share one `grad`.
                parameter.grad = own + (0 if parameter.grad is None else parameter.grad)
            for source, rule in origin.sources:
                part = _summed_to(rule(own), source.shape)
                pending[source] = pending[source] + part if source in pending else part

    def detach(self) -> "Autograd":
        """The same value, through which no gradient flows."""
        return Autograd(self.child, requires_grad=False)

    def wrap(self, child: Any) -> Self:
        """A new parameter around another child."""
        return type(self)(child, self.requires_grad)

    def dispatch(self, operation: Operation) -> Any:
        """Run an operation that only rearranges one operand, such as `reshape` or `t`, and record its gradient."""
        if operation.name in ("data", "detach"):
            return self.detach()
        rule = _rearranging_rule(operation, self.shape)
        if operation.args[0] is not self or (rule is None and any(map(_is_tracked, operation.operands(Autograd)))):
            raise refusal(self, operation.name)
        sources = [(self, rule)] if rule else []

        def wrapped(value: Any) -> Autograd | None:
            return None if value is None else _result(value, *sources)

        results = trees.mapped(wrapped, operation.map(_bare)())
        for view in trees.instances(results, Autograd) if operation.name not in ("neg", "clone") else ():
            view._views = self._views
            view._views.add(view)
        return results

    def __getstate__(self) -> dict[str, object]:
        if self._origin.sources:
            raise OperationError("A result cannot be copied with the way that its gradient takes. `detach()` it first.")
        return {"child": self.child, "requires_grad": self.requires_grad, "grad": self.grad}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Autograd.__init__(self, state["child"], state["requires_grad"])
        self.grad = state["grad"]


@assigned.register
def _assigned(target: Autograd, result: Autograd) -> Autograd:
    """A parameter stays one, whatever is done to it in place. Any other value takes the result's history."""
    require_assignable(target, result)
    is_parameter = target.requires_grad and not target._origin.sources
    if result.requires_grad:
        parameters = {origin for origin in result._origin.history() if origin.parameter}
        if parameters != {target._origin} if is_parameter else len(target._views) > 1:
            raise OperationError(
                "No gradient could follow this change in place. Write `x = x + y`, or use `torch.no_grad()`."
            )
    target.child[...] = result.child
    if result.requires_grad and not is_parameter:
        target.requires_grad, target._origin = True, result._origin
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
    tracked = [(operand._origin, rule) for operand, rule in sources if _is_tracked(operand)]
    result = Autograd(value, requires_grad=bool(tracked))
    if tracked:
        plain = [one for one, _ in sources if isinstance(one, torch.Tensor) and one.requires_grad]
        result._origin = _Origin(value.shape, sources=[*((_Origin(one.shape), _refuse) for one in plain), *tracked])
    return result


def _refuse(gradient: Tensorlike) -> NoReturn:
    raise OperationError(
        "The gradient would have to reach a plain tensor, such as a local layer's weight. Encode or share that too, or "
        "`detach()` it."
    )


def _factors(a: object, b: object) -> tuple[Any, Any]:
    """Each one's values. They are copied if the other's gradient needs them, since they may change before then."""

    def kept(factor: object, other: object) -> object:
        value = _bare(factor)
        return value.clone() if _is_tracked(other) and isinstance(value, torch.Tensor | TensorKind) else value

    return kept(a, b), kept(b, a)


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
    x, y = _factors(a, b)
    return _result(x * y, (a, lambda g: g * y), (b, lambda g: g * x))


@Autograd.implements("matmul")
def _matmul(a: Tensorlike, b: Tensorlike) -> Tensorlike:
    a, b = (one if isinstance(one, TensorKind) else torch.as_tensor(one) for one in (a, b))
    if b.ndim == 1:
        return (a @ b.unsqueeze(-1)).squeeze(-1)
    if a.ndim == 1:
        return (a.unsqueeze(0) @ b).squeeze(-2)
    x, y = _factors(a, b)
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
