"""The base class of kinds that can only add and multiply. Their other operations are built from those two."""

import math
from functools import singledispatch
from typing import Any, TypeVar

import torch

from fedmq.researcher.remote.kind import Operation, TensorKind, Tensorlike, values_error
from fedmq.shared.errors import OperationError

# Each output element is a plain sum of input elements, so these work unchanged on encoded or shared values.
LINEAR = frozenset({"neg", "pos", "sum", "cumsum", "trace", "clone", "detach", "data", "contiguous"}) | {
    *("reshape", "flatten", "squeeze", "unsqueeze", "expand", "repeat", "getitem", "cat", "stack", "split", "chunk"),
    *("t", "T", "mT", "transpose", "permute", "flip", "unbind"),
}


class Arithmetic(TensorKind):
    """A kind whose child holds encoded values. A subclass implements "add", "mul" and "matmul"."""

    def dispatch(self, operation: Operation) -> Any:
        """Run a linear operation, such as `sum` or `reshape`, on the encoded values. Refuse any other."""
        require_linear(self, operation)
        return super().dispatch(operation)

    def __bool__(self) -> bool:
        raise refusal(self, "bool")


_Kind = TypeVar("_Kind", bound=Arithmetic)


@singledispatch
def encoded_alike(own: Arithmetic, other: object) -> bool:
    """Whether `other` is of the same kind as `own`, and encoded alike. A kind with settings registers its own test."""
    return type(other) is type(own)


def require_linear(own: Arithmetic, operation: Operation) -> None:
    joins_plain_tensor = operation.name in ("cat", "stack") and operation.operands(torch.Tensor)
    all_alike = all(encoded_alike(own, other) for other in operation.operands(TensorKind))
    converts = operation.operands(torch.dtype) or "out" in operation.kwargs
    if operation.name not in LINEAR or joins_plain_tensor or converts or not all_alike:
        raise refusal(own, operation.name)


def refusal(kind: object, name: str) -> OperationError:
    return OperationError(
        f"{type(kind).__name__} cannot do {name} on these operands. docs/remote.md lists what it can do."
    )


def operand_of(kind: type[_Kind], a: Any, b: Any) -> _Kind:
    """Whichever of two operands is of this kind. If both are, they must be encoded alike, and it is the first."""
    own, other = (a, b) if isinstance(a, kind) else (b, a)
    if isinstance(other, kind) and not encoded_alike(own, other):
        raise OperationError(f"These two {type(own).__name__} tensors differ in their precision or their nodes.")
    return own


@Arithmetic.implements("copy_")
def _copy(target: Tensorlike, source: Any) -> Tensorlike:
    if not isinstance(target, TensorKind):
        raise values_error(source, "Writing into a local tensor")
    target[...] = source
    return target


@Arithmetic.implements("zero_")
def _zero(target: Arithmetic) -> Arithmetic:
    target[...] = 0
    return target


@Arithmetic.implements("sub")
def _sub(a: Tensorlike | float, b: Tensorlike | float) -> Tensorlike | float:
    return a + -b


@Arithmetic.implements("div")
def _div(a: Tensorlike | float, b: Tensorlike | float) -> Tensorlike | float:
    if isinstance(b, TensorKind):
        refusing = b if isinstance(b, Arithmetic) else a
        raise refusal(refusing, "division by anything but a plain number")
    return a * (1 / torch.as_tensor(b, dtype=torch.float64))


@Arithmetic.implements("square")
def _square(a: Arithmetic) -> Arithmetic:
    return a * a


@Arithmetic.implements("pow")
def _pow(a: Arithmetic, exponent: object) -> Arithmetic:
    if not isinstance(exponent, int) or exponent < 1:
        raise OperationError("This kind computes a power by multiplying, so the exponent must be an int, 1 or more.")
    if exponent == 1:
        return a.clone()
    return math.prod([a] * (exponent - 1), start=a)


@Arithmetic.implements("dot")
def _dot(a: Tensorlike, b: Tensorlike) -> Tensorlike:
    return a @ b


@Arithmetic.implements("mean")
def _mean(a: Arithmetic, *args: object, **kwargs: object) -> Arithmetic:
    total = a.sum(*args, **kwargs)
    return total / (a.numel() // max(total.numel(), 1))


@Arithmetic.implements("linear")
def _linear(input: Tensorlike, weight: Tensorlike, bias: Tensorlike | None = None) -> Tensorlike:
    product = input @ weight.t()
    return product if bias is None else product + bias


@Arithmetic.implements("mse_loss")
def _mse_loss(input: Tensorlike, target: Tensorlike, reduction: str = "mean", **others: object) -> Tensorlike:
    if given := [name for name, value in others.items() if value is not None]:
        raise OperationError(f"On encoded or shared tensors, mse_loss does not support `{given[0]}`.")
    squares = (input - target) ** 2
    if reduction == "none":
        return squares
    return squares.sum() if reduction == "sum" else squares.mean()
