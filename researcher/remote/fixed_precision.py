"""Real numbers in fixed point, in the 64 bits that secret shares have."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch

from fedmq.researcher.remote.arithmetic import encoded_alike, operand_of
from fedmq.researcher.remote.encoded import Encoded, both_encoded, bound_of, require_fits
from fedmq.researcher.remote.kind import Operation, TensorKind, Tensorlike
from fedmq.researcher.remote.multi_pointer import MultiPointer
from fedmq.researcher.remote.pointer import Pointer
from fedmq.shared import checks
from fedmq.shared.errors import ConfigError, GetNotPermittedError, OperationError
from fedmq.shared.objects import trees

# ruff: noqa: SLF001 (A kind's members without an underscore are public.)

_LIMIT = 2**62  # Shares of anything larger cannot be shifted.


class FixedPrecision(Encoded):
    """Real numbers in fixed point: `child` holds round(value * 2**bits) as int64.

    `value` is a tensor, an array, nested lists or a pointer. `bits`, from 0 to 30, is the number of bits after the
    point. A value or a result that may not be below 2**(62 - bits) is refused.

    >>> x = fedmq.FixedPrecision(torch.tensor([1.5, -2.0]), bits=8)
    >>> x.child, (x * x).get()
    (tensor([ 384, -512]), tensor([2.2500, 4.0000]))
    """

    _limit = _LIMIT

    def __init__(self, value: object, bits: int = 16) -> None:
        checks.number("bits", bits, lambda n: isinstance(n, int) and 0 <= n <= 30, "a whole number from 0 to 30")
        self.bits = bits
        self.dtype = _real_dtype(value)
        if isinstance(value, FixedPrecision) and value.bits == bits:
            super().__init__(value.child.clone(), bound_of(value))
            return
        if isinstance(value, Encoded):
            raise ConfigError("This value is encoded already, in another way. Encode what its `get()` gives.")
        values: Any = value if isinstance(value, TensorKind) else torch.as_tensor(value, dtype=torch.float64)
        if not (largest := _largest(values) * 2**bits) < _LIMIT:
            raise self._refusal()
        if values.dtype.is_floating_point:
            integers = (values.detach().double() * 2**bits).round().long()
        else:
            integers = (values if values.dtype == torch.int64 else values.long()) * 2**bits
        super().__init__(integers, math.ceil(largest))

    def get(self) -> Any:
        """The decoded values, as a tensor of floats. Over a `MultiPointer`, a list with one for each node."""
        return trees.mapped(self._decoded, super().get())

    def _decoded(self, integers: Any) -> torch.Tensor:
        return (integers.double() / 2**self.bits).to(self.dtype)

    def _like(self, value: object) -> Self:
        return type(self)(value, self.bits)

    def _measure(self) -> int:
        return math.ceil(_largest(self.child))

    def _refusal(self) -> OperationError:
        return OperationError(
            f"With {self.bits} bits after the point, values must be finite and below 2**{62 - self.bits}, and the "
            f"smaller factor of a product below 2**{62 - 2 * self.bits}. That goes by the largest element of each "
            "operand. Scale them down, or use fewer `bits`."
        )


@encoded_alike.register
def _same_bits(own: FixedPrecision, other: object) -> bool:
    return isinstance(other, FixedPrecision) and other.bits == own.bits


def with_child(fixed: FixedPrecision, child: Tensorlike) -> FixedPrecision:
    """Like `wrap`, for a child that stands for the same integers, and so has the same bound."""
    return fixed._around(child, bound_of(fixed))


def _largest(values: Any) -> float:
    """The largest absolute value, or NaN. Of a pointer only that one is downloaded, and shares are opened."""
    if isinstance(values, Pointer | MultiPointer) and values.numel():
        values = values.detach().double().abs().max()
    try:
        plain = values.get() if isinstance(values, TensorKind) else values
    except GetNotPermittedError as error:
        raise GetNotPermittedError(
            "Private values cannot be encoded or shared, since nobody may check that they fit.", node=error.node
        ) from None
    parts = [part.detach().double().abs().flatten() for part in trees.tensors(plain)]
    return float(torch.cat([*parts, torch.zeros(1, device="cpu")]).max())


def _real_dtype(value: object) -> torch.dtype:
    """The dtype of floats that `value` is decoded to."""
    if isinstance(value, np.ndarray):
        return torch.float64
    dtype = value.dtype if isinstance(value, torch.Tensor | TensorKind) else None
    return dtype if dtype and dtype.is_floating_point else torch.float32


@FixedPrecision.implements("add")
def _add(a: object, b: object) -> FixedPrecision:
    left, right = both_encoded(a, b)
    bound = require_fits(lambda x, y: x + y, left, right)
    return operand_of(FixedPrecision, a, b)._around(left.child + right.child, bound)


@FixedPrecision.implements("mul")
def _mul(a: object, b: object) -> FixedPrecision:
    own = operand_of(FixedPrecision, a, b)
    other = b if own is a else a
    if isinstance(other, TensorKind):
        return _product(a, b, "operator.mul")
    own._like(other)  # only to refuse what is out of range
    factor = torch.as_tensor(other, dtype=torch.float64).detach()
    bound = require_fits(lambda x: math.ceil(x * _largest(factor) * (1 + 2**-29)) + 8, own)
    first, *others = (_scaled(own.child, *term) for term in _terms(factor, bound_of(own)))
    return own._around(sum(others, first), bound)


@FixedPrecision.implements("matmul")
def _matmul(a: object, b: object) -> FixedPrecision:
    return _product(a, b, "operator.matmul")


def _product(a: object, b: object, operator: str) -> FixedPrecision:
    """The integers' product has twice the bits after the point. If it may not fit, the larger factor is split first."""
    own = operand_of(FixedPrecision, a, b)
    left, right = both_encoded(a, b)
    bits = own.bits
    terms = left.shape[-1] if operator == "operator.matmul" and left.ndim else 1

    def result_bound(x: int, y: int) -> int:
        return (x * y * terms >> bits) + 2

    def largest_step(x: int, y: int) -> int:
        return max(result_bound(x, y), min(x * y, min(x, y) << bits) * terms)

    require_fits(largest_step, left, right)
    x, y = bound_of(left), bound_of(right)
    if x * y * terms < _LIMIT:
        return own._around(Operation(operator, (left.child, right.child))() >> bits, result_bound(x, y))

    larger = left if x >= y else right

    def times(part: Tensorlike) -> Any:
        return Operation(operator, (part, right.child) if x >= y else (left.child, part))()

    whole = larger.child >> bits
    return own._around(times(whole) + (times(larger.child - whole * 2**bits) >> bits), result_bound(x, y))


def _terms(factor: torch.Tensor, bound: int) -> Iterator[tuple[torch.Tensor, int]]:
    """A plain factor as a sum of `digits / 2**shift`, with digits of 30 bits.

    A second term is needed only if the elements differ so much in size that a small one would lose bits that matter.
    """
    if not factor.frac().any():
        yield factor.long(), 0
        return
    rest = factor
    while True:
        shift = min(max(30 - math.frexp(rest.abs().max())[1], 0), 62)
        digits = (rest * 2**shift).round()
        yield digits.long(), shift
        rest = rest - digits / 2**shift
        if ((rest.abs() <= factor.abs() * 2**-30) | (rest.abs() * float(bound) <= 0.5)).all():
            return


def _scaled(integers: Tensorlike, digits: torch.Tensor, shift: int) -> Tensorlike:
    """The high and low 31 bits of each integer are multiplied separately, so only the result must fit in 64 bits."""
    if not shift:
        return integers * digits
    high = integers >> 31
    high_product = high * (digits << (31 - shift)) if shift <= 31 else (high * digits) >> (shift - 31)
    low = integers - high * 2**31
    return high_product + ((low * digits) >> shift)
