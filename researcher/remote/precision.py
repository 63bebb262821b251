"""Real numbers encoded as integers: in 64 bits, which secret shares need, or in as many bits as are asked for."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from fedmq.researcher.remote.arithmetic import Arithmetic, encoded_alike, operand_of, refusal
from fedmq.researcher.remote.kind import Operation, TensorKind, Tensorlike
from fedmq.shared import checks
from fedmq.shared.errors import ConfigError, OperationError

# A large number is cut into limbs of this many bits, so that a sum of many products of two limbs fits in an int64.
_LIMB = 16
_MASK = (1 << _LIMB) - 1
_SIGN_BIT = 1 << (_LIMB - 1)


class FixedPrecision(Arithmetic):
    """Real numbers in fixed point: `child` holds round(value * 2**bits) as int64.

    `value` is a tensor, an array, nested lists or a pointer. `bits`, from 0 to 30, is the number of bits after the
    point. Values must stay below 2**(62 - bits), and a product of two encoded values below 2**(62 - 2 * bits), or they
    wrap around. Only local inputs are checked.

    >>> x = fedmq.FixedPrecision(torch.tensor([1.5, -2.0]), bits=8)
    >>> x.child, (x * x).get()
    (tensor([ 384, -512]), tensor([2.2500, 4.0000]))
    """

    def __init__(self, value: object, bits: int = 16) -> None:
        checks.number("bits", bits, lambda n: isinstance(n, int) and 0 <= n <= 30, "a whole number from 0 to 30")
        self.bits = bits
        self.dtype = _real_dtype(value)
        super().__init__(_fixed_point(value, bits))

    def get(self) -> Any:
        """The decoded values, as a tensor of floats. Over a `MultiPointer`, a list with one for each node."""
        integers = super().get()
        if isinstance(integers, list):
            return [self._decoded(one) for one in integers]
        return self._decoded(integers)

    def _decoded(self, integers: torch.Tensor) -> torch.Tensor:
        return (integers.double() / 2**self.bits).to(self.dtype)


@encoded_alike.register
def _same_bits(own: FixedPrecision, other: object) -> bool:
    return isinstance(other, FixedPrecision) and other.bits == own.bits


def _fixed_point(value: object, bits: int) -> Tensorlike:
    """The integers that encode `value`, with so many bits after the point."""
    if isinstance(value, FixedPrecision):
        return value.child
    if isinstance(value, Arithmetic):
        return value * 2**bits
    if isinstance(value, TensorKind):
        return (value.detach().double() * 2**bits).round().long()
    scaled = torch.as_tensor(value, dtype=torch.float64).detach() * 2**bits
    if not (scaled.abs() < 2**62).all():
        raise OperationError(f"With {bits} bits after the point, values must be finite and below 2**{62 - bits}.")
    return scaled.round().long()


@FixedPrecision.implements("add")
def _add(a: object, b: object) -> FixedPrecision:
    own = operand_of(FixedPrecision, a, b)
    return own.wrap(_fixed_point(a, own.bits) + _fixed_point(b, own.bits))


@FixedPrecision.implements("mul")
def _mul(a: object, b: object) -> FixedPrecision:
    own = operand_of(FixedPrecision, a, b)
    other = b if own is a else a
    if isinstance(other, TensorKind):
        return own.wrap((_fixed_point(a, own.bits) * _fixed_point(b, own.bits)) >> own.bits)
    _fixed_point(other, own.bits)  # only to refuse what is out of range
    return own.wrap(_scaled(own.child, torch.as_tensor(other, dtype=torch.float64).detach()))


def _scaled(integers: Tensorlike, factor: torch.Tensor) -> Tensorlike:
    """Multiply encoded integers by a plain factor, of which 30 significant bits are kept.

    The high and low 31 bits of each integer are multiplied separately, so only the final result must fit in 64 bits.
    """
    if not factor.frac().any():
        return integers * factor.long()
    _, exponent = math.frexp(factor.abs().max())
    shift = min(max(30 - exponent, 0), 62)
    digits = (factor * 2**shift).round().long()  # The factor is digits / 2**shift.
    high = integers >> 31
    high_product = high * (digits << (31 - shift)) if shift <= 31 else (high * digits) >> (shift - 31)
    low = integers - high * 2**31
    return high_product + ((low * digits) >> shift)


@FixedPrecision.implements("matmul")
def _matmul(a: object, b: object) -> FixedPrecision:
    own = operand_of(FixedPrecision, a, b)
    return own.wrap((_fixed_point(a, own.bits) @ _fixed_point(b, own.bits)) >> own.bits)


class LargePrecision(Arithmetic):
    """Real numbers in fixed point, with more than 64 bits. A result beyond their range wraps around.

    >>> x = fedmq.LargePrecision([10**20])
    >>> (x * x + 1).exact() == [10**40 + 1]
    True

    Args:
        value: A local tensor or array, or nested lists of ints, floats, Fractions or Decimals.
        bits: The bits of each number: a multiple of 16, up to 2048.
        fraction: How many of those are after the point: also a multiple of 16.

    `child` is an int64 tensor with one more axis, which holds each number in limbs of 16 bits. The lowest limb comes
    first, and only the last has a sign.
    """

    dtype = torch.float64

    def __init__(self, value: object, bits: int = 256, fraction: int = 64) -> None:
        whole_limbs = all(isinstance(n, int) and n % _LIMB == 0 for n in (bits, fraction))
        if not whole_limbs or not 0 <= fraction < bits <= 2048:
            raise ConfigError(
                "bits and fraction must be multiples of 16, with fraction below bits, and bits up to 2048."
            )
        self.bits, self.fraction = bits, fraction
        super().__init__(_in_limbs(value, like=self))

    @property
    def shape(self) -> torch.Size:
        """The shape of the tensor of numbers, without the child's axis of limbs."""
        return self.child.shape[:-1]

    def exact(self) -> Any:
        """The values without rounding, as nested lists of Fractions."""
        limbs = TensorKind.get(self).numpy().astype(object)
        weights = np.array([Fraction(2) ** (_LIMB * place - self.fraction) for place in range(limbs.shape[-1])])
        return np.asarray((limbs * weights).sum(axis=-1)).tolist()

    def get(self) -> torch.Tensor:
        """The values rounded to the nearest float64, as a tensor. `exact` does not round."""
        return torch.from_numpy(np.array(self.exact(), np.float64))

    def dispatch(self, operation: Operation) -> "LargePrecision":
        """Run a linear operation, such as `sum` or `reshape`, on each limb separately. Refuse any other."""
        if operation.name in ("split", "chunk", "unbind"):
            raise refusal(self, operation.name)
        # A dry run without values, for the base class to refuse what is not linear or not encoded alike.
        dry_run = operation.map(lambda x: _without_values(x) if isinstance(x, LargePrecision) else x)
        Arithmetic.dispatch(_without_values(self), dry_run)
        return _carried([_on_limb(operation, at)() for at in range(self.bits // _LIMB)], like=self)


@encoded_alike.register
def _same_precision(own: LargePrecision, other: object) -> bool:
    return isinstance(other, LargePrecision) and (other.bits, other.fraction) == (own.bits, own.fraction)


def _in_limbs(value: object, like: LargePrecision) -> Tensorlike:
    """The limbs that encode `value`, in the precision of `like`."""
    if isinstance(value, LargePrecision):
        return value.child
    if isinstance(value, TensorKind):
        raise OperationError(
            "LargePrecision encodes local values only. Encode first, and then send: x.wrap(node.put(x.child))."
        )
    numbers = np.array(value.tolist() if hasattr(value, "tolist") else value, object)
    try:
        scaled = [round(Fraction(number) * 2**like.fraction) for number in numbers.flat]
    except (ValueError, OverflowError, TypeError):
        raise OperationError("LargePrecision takes finite numbers only.") from None
    limit = 2 ** (like.bits - 1)
    if not all(-limit <= number < limit for number in scaled):
        raise OperationError(f"A value is not below 2**{like.bits - 1 - like.fraction}. Ask for more `bits`.")
    limbs = [_limbs_of(number, like.bits) for number in scaled]
    return torch.tensor(limbs, dtype=torch.int64).reshape(*numbers.shape, like.bits // _LIMB)


def _limbs_of(number: int, bits: int) -> list[int]:
    top = bits - _LIMB
    unsigned = [(number >> shift) & _MASK for shift in range(0, top, _LIMB)]
    return [*unsigned, number >> top]


def _carried(sums: Sequence[Any], like: LargePrecision, drop: int = 0) -> LargePrecision:
    """Carry each limb's overflow into the next, and wrap the result without its `drop` lowest limbs."""
    limbs: list[Any] = []
    carry = 0
    for at in range(drop + like.bits // _LIMB):
        total = (sums[at] if at < len(sums) else 0) + carry
        limbs.append(total & _MASK)
        carry = total >> _LIMB
    limbs[-1] = (limbs[-1] ^ _SIGN_BIT) - _SIGN_BIT  # Read the last limb as a signed number.
    return like.wrap(torch.stack(limbs[drop:], -1))


def _product(a: object, b: object, operator: str) -> LargePrecision:
    """Long multiplication: limb `at` of the product sums `left[i] * right[j]` over all i + j == at."""
    own = operand_of(LargePrecision, a, b)
    left = _in_limbs(a, own).unbind(-1)
    right = _in_limbs(b, own).unbind(-1)
    count = len(left)
    drop = own.fraction // _LIMB  # A product has twice as many bits after the point.
    sums = []
    for at in range(min(drop + count, 2 * count - 1)):
        pairs = [(left[i], right[at - i]) for i in range(count) if 0 <= at - i < count]
        sums.append(sum(Operation(operator, pair)() for pair in pairs))
    return _carried(sums, own, drop)


def _without_values(operand: LargePrecision) -> LargePrecision:
    return operand.wrap(torch.zeros(operand.shape, device="meta"))


def _on_limb(operation: Operation, at: int) -> Operation:
    """The operation with each LargePrecision replaced by one of its limbs."""
    return operation.map(lambda x: x.child[..., at] if isinstance(x, LargePrecision) else x)


@LargePrecision.implements("add")
def _add_large(a: object, b: object) -> LargePrecision:
    own = operand_of(LargePrecision, a, b)
    return _carried((_in_limbs(a, own) + _in_limbs(b, own)).unbind(-1), own)


@LargePrecision.implements("div")
def _div_large(a: LargePrecision, b: object) -> LargePrecision:
    if not isinstance(b, int | float | Fraction):
        raise refusal(operand_of(LargePrecision, a, b), "division by anything but a plain number")
    return a * (1 / Fraction(b))


@LargePrecision.implements("mul")
def _mul_large(a: object, b: object) -> LargePrecision:
    return _product(a, b, "operator.mul")


@LargePrecision.implements("matmul")
def _matmul_large(a: object, b: object) -> LargePrecision:
    return _product(a, b, "operator.matmul")


def _real_dtype(value: object) -> torch.dtype:
    """The dtype of floats that `value` is decoded to."""
    if isinstance(value, np.ndarray):
        return torch.float64
    dtype = value.dtype if isinstance(value, torch.Tensor | TensorKind) else None
    return dtype if dtype and dtype.is_floating_point else torch.float32
