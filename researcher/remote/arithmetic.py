"""The base of kinds that can only add and multiply. Everything else that they offer is made of those two."""

import math
from typing import Any

import torch

from fedmq.researcher.remote.kind import Operation, TensorKind
from fedmq.shared.errors import OperationError

# Each output is a plain sum of inputs, so these work on encoded or shared values as they do on the values.
LINEAR = frozenset({"neg", "pos", "sum", "cumsum", "trace", "clone", "detach", "contiguous"}) | {
    *("reshape", "flatten", "squeeze", "unsqueeze", "expand", "repeat", "getitem", "cat", "stack", "split", "chunk"),
    *("t", "T", "mT", "transpose", "permute", "flip", "unbind"),
}


class Arithmetic(TensorKind):
    def dispatch(self, operation: Operation) -> Any:
        kinds = operation.operands(TensorKind)
        mixed = operation.name in ("cat", "stack") and operation.operands(torch.Tensor)
        if operation.name not in LINEAR or mixed or not all(self._matches(other) for other in kinds):
            raise self._refusal(operation.name)
        return super().dispatch(operation)

    def _matches(self, other: Any) -> bool:
        """Whether `other` is of this kind, and encoded alike."""
        return type(other) is type(self)

    def _refusal(self, name: str) -> OperationError:
        return OperationError(
            f"{type(self).__name__} cannot do {name} on these operands. docs/remote.md lists what it can."
        )

    def __bool__(self) -> bool:
        raise self._refusal("bool")


def pair(kind: Any, a: Any, b: Any) -> Any:
    """The operand that is of this kind. If both are, they must be encoded alike."""
    own, other = (a, b) if isinstance(a, kind) else (b, a)
    if isinstance(other, kind) and not own._matches(other):
        raise OperationError(f"These two {kind.__name__} tensors differ in their precision or their nodes.")
    return own


@Arithmetic.implements("sub")
def _sub(a: Any, b: Any) -> Any:
    return a + -b


@Arithmetic.implements("div")
def _div(a: Any, b: Any) -> Any:
    if isinstance(b, TensorKind):
        raise (b if isinstance(b, Arithmetic) else a)._refusal("division by anything but a plain number")
    return a * (1 / (b.double() if isinstance(b, torch.Tensor) else b))


@Arithmetic.implements("square")
def _square(a: Any) -> Any:
    return a * a


@Arithmetic.implements("pow")
def _pow(a: Any, exponent: Any) -> Any:
    if not isinstance(exponent, int) or exponent < 1:
        raise OperationError("Only whole powers of 1 or more can be had by multiplying.")
    return math.prod([a] * (exponent - 1), start=a) if exponent > 1 else a.clone()


@Arithmetic.implements("dot")
def _dot(a: Any, b: Any) -> Any:
    return a @ b


@Arithmetic.implements("mean")
def _mean(a: Any, *args: Any, **kwargs: Any) -> Any:
    total = a.sum(*args, **kwargs)
    return total / (a.numel() // total.numel())


@Arithmetic.implements("linear")
def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return input @ weight.t() if bias is None else input @ weight.t() + bias


@Arithmetic.implements("mse_loss")
def _mse_loss(input: Any, target: Any, reduction: str = "mean", **others: Any) -> Any:
    if given := [name for name, value in others.items() if value is not None]:
        raise OperationError(f"On these kinds, mse_loss takes no {given[0]}.")
    squares = (input - target) ** 2
    return squares if reduction == "none" else squares.sum() if reduction == "sum" else squares.mean()
