"""Real numbers in fixed point, in as many bits as are asked for."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Self

import numpy as np
import torch

from fedmq.researcher.remote.arithmetic import encoded_alike, operand_of, refusal
from fedmq.researcher.remote.encoded import Encoded, both_encoded, require_fits
from fedmq.researcher.remote.kind import Operation, TensorKind, Tensorlike
from fedmq.shared.errors import ConfigError, OperationError

# ruff: noqa: SLF001 (A kind's members without an underscore are public.)

# A large number is cut into limbs of this many bits, so that a sum of many products of two limbs fits in an int64.
_LIMB = 16
_MASK = (1 << _LIMB) - 1
_SIGN_BIT = 1 << (_LIMB - 1)


class LargePrecision(Encoded):
    """Real numbers in fixed point, with more than 64 bits. A result that may lie beyond their range is refused.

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
        self.bits, self.fraction, self._limit = bits, fraction, 2 ** (bits - 1)
        if isinstance(value, LargePrecision):
            value = value.exact()
        if isinstance(value, TensorKind):
            raise OperationError(
                "LargePrecision encodes local values only. Encode first, and then send: x.wrap(node.put(x.child))."
            )
        numbers = np.array(value.tolist() if hasattr(value, "tolist") else value, object)
        try:
            integers = [round(Fraction(number) * 2**fraction) for number in numbers.flat]
        except (ValueError, OverflowError, TypeError):
            raise OperationError("LargePrecision takes finite numbers only.") from None
        if (bound := max(map(abs, integers), default=0)) >= self._limit:
            raise self._refusal()
        limbs = torch.tensor([_limbs_of(integer, bits) for integer in integers], dtype=torch.int64)
        super().__init__(limbs.reshape(*numbers.shape, bits // _LIMB), bound)

    @property
    def shape(self) -> torch.Size:
        """The shape of the tensor of numbers, without the child's axis of limbs."""
        return self.child.shape[:-1]

    def exact(self) -> Any:
        """The values without rounding, as nested lists of Fractions."""
        return np.asarray(self._integers() * Fraction(1, 2**self.fraction)).tolist()

    def get(self) -> torch.Tensor:
        """The values rounded to the nearest float64, as a tensor. `exact` does not round."""
        return torch.from_numpy(np.array(self.exact(), np.float64))

    def _integers(self) -> Any:
        limbs = TensorKind.get(self).numpy().astype(object)
        weights = np.array([1 << (_LIMB * place) for place in range(limbs.shape[-1])], object)
        return np.asarray((limbs * weights).sum(axis=-1), object)

    def _like(self, value: object) -> Self:
        return type(self)(value, self.bits, self.fraction)

    def _measure(self) -> int:
        return max(map(abs, self._integers().flat), default=0)

    def _refusal(self) -> OperationError:
        return OperationError(f"A value may not be below 2**{self.bits - 1 - self.fraction}. Ask for more `bits`.")

    def _in_child(self, index: object) -> object:
        return (*(index if isinstance(index, tuple) else [index]), slice(None))

    def _linear(self, operation: Operation) -> Tensorlike:
        """What gives a view of a tensor gives a view of the limbs. The rest runs on each limb separately."""
        if operation.name in ("split", "chunk", "unbind"):
            raise refusal(self, operation.name)
        count = self.bits // _LIMB
        shape = operation.map(lambda x: torch.zeros(x.shape) if isinstance(x, Encoded) else x)().shape
        match operation.name:
            case "getitem":
                return self.child[self._in_child(operation.args[1])]
            case "reshape" | "flatten" | "squeeze" | "unsqueeze" | "detach" | "data" | "contiguous" | "pos":
                return self.child.reshape(*shape, count)
            case "expand":
                return self.child.expand(*shape, count)
            case "t" | "T" | "mT" | "transpose" | "permute":
                numbered_axes = torch.empty(tuple(range(self.ndim)), device="meta")
                order = operation.map(lambda x: numbered_axes if x is self else x)().shape
                return self.child.permute(*order, self.ndim)
        return _carried([_on_limb(operation, at)() for at in range(count)], count)


@encoded_alike.register
def _same_precision(own: LargePrecision, other: object) -> bool:
    return isinstance(other, LargePrecision) and (other.bits, other.fraction) == (own.bits, own.fraction)


def _limbs_of(number: int, bits: int) -> list[int]:
    top = bits - _LIMB
    unsigned = [(number >> shift) & _MASK for shift in range(0, top, _LIMB)]
    return [*unsigned, number >> top]


def _carried(sums: Sequence[Any], count: int, drop: int = 0) -> Tensorlike:
    """Carry each limb's overflow into the next. Returns `count` limbs, above the `drop` lowest."""
    limbs: list[Any] = []
    carry = 0
    for at in range(drop + count):
        total = (sums[at] if at < len(sums) else 0) + carry
        limbs.append(total & _MASK)
        carry = total >> _LIMB
    limbs[-1] = (limbs[-1] ^ _SIGN_BIT) - _SIGN_BIT  # Read the last limb as a signed number.
    return torch.stack(limbs[drop:], -1)


def _product(a: LargePrecision, b: LargePrecision, operator: str, terms: int) -> LargePrecision:
    """Long multiplication: limb `at` of the product sums `left[i] * right[j]` over all i + j == at."""
    bound = require_fits(lambda x, y: (x * y * terms >> a.fraction) + 1, a, b)
    left, right = a.child.unbind(-1), b.child.unbind(-1)
    count = len(left)
    drop = a.fraction // _LIMB  # A product has twice as many bits after the point.
    sums = []
    for at in range(min(drop + count, 2 * count - 1)):
        pairs = [(left[i], right[at - i]) for i in range(count) if 0 <= at - i < count]
        sums.append(sum(Operation(operator, pair)() for pair in pairs))
    return a._around(_carried(sums, count, drop), bound)


def _on_limb(operation: Operation, at: int) -> Operation:
    """The operation with each LargePrecision replaced by one of its limbs."""
    return operation.map(lambda x: x.child[..., at] if isinstance(x, LargePrecision) else x)


@LargePrecision.implements("add")
def _add(a: object, b: object) -> LargePrecision:
    left, right = both_encoded(a, b)
    bound = require_fits(lambda x, y: x + y, left, right)
    return left._around(_carried((left.child + right.child).unbind(-1), left.bits // _LIMB), bound)


@LargePrecision.implements("div")
def _div(a: LargePrecision, b: object) -> LargePrecision:
    if not isinstance(b, int | float | Fraction) or not b:
        raise refusal(operand_of(LargePrecision, a, b), "division by anything but a plain number other than 0")
    return a * (1 / Fraction(b))


@LargePrecision.implements("mul")
def _mul(a: object, b: object) -> LargePrecision:
    return _product(*both_encoded(a, b), "operator.mul", terms=1)


@LargePrecision.implements("matmul")
def _matmul(a: object, b: object) -> LargePrecision:
    left, right = both_encoded(a, b)
    return _product(left, right, "operator.matmul", terms=left.shape[-1] if left.ndim else 1)
