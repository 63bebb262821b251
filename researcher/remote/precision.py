"""Real numbers as integers: in 64 bits, which secret shares need, or in as many as are asked for."""

import math
from fractions import Fraction
from typing import Any, Self

import numpy as np
import torch

from fedmq.researcher.remote.arithmetic import Arithmetic, pair
from fedmq.researcher.remote.kind import Operation, TensorKind
from fedmq.shared import checks
from fedmq.shared.errors import ConfigError, OperationError

_LIMB = 16  # bits, so that sums of many products of two still fit in 64
_MASK = (1 << _LIMB) - 1


class FixedPrecision(Arithmetic):
    """`child` holds round(value * 2**bits) as int64. A product of two such wraps from 2**(62 - 2 * bits) on."""

    def __init__(self, value: Any, bits: int = 16) -> None:
        checks.number("bits", bits, lambda n: isinstance(n, int) and 0 <= n <= 30, "a whole number from 0 to 30")
        self.bits = bits
        self.dtype = _real_dtype(value)
        super().__init__(self._encoded(value))

    def _matches(self, other: Any) -> bool:
        return isinstance(other, FixedPrecision) and other.bits == self.bits

    def get(self) -> Any:
        raw = super().get()
        decoded = [(one.double() / 2**self.bits).to(self.dtype) for one in (raw if isinstance(raw, list) else [raw])]
        return decoded if isinstance(raw, list) else decoded[0]

    def _encoded(self, value: Any) -> Any:
        if isinstance(value, FixedPrecision):
            return value.child
        if isinstance(value, TensorKind):
            if isinstance(value, Arithmetic):
                return value * 2**self.bits
            return (value.detach().double() * 2**self.bits).round().long()
        scaled = torch.as_tensor(value, dtype=torch.float64).detach() * 2**self.bits
        if not (scaled.abs() < 2**62).all():
            raise OperationError(
                f"With {self.bits} bits after the point, values must be finite and below 2**{62 - self.bits}."
            )
        return scaled.round().long()


@FixedPrecision.implements("add")
def _add(a: Any, b: Any) -> Any:
    own = pair(FixedPrecision, a, b)
    return own.wrap(own._encoded(a) + own._encoded(b))


@FixedPrecision.implements("mul")
def _mul(a: Any, b: Any) -> Any:
    own = pair(FixedPrecision, a, b)
    other = b if own is a else a
    if isinstance(other, TensorKind):
        return own.wrap((own._encoded(a) * own._encoded(b)) >> own.bits)
    own._encoded(other)  # only to refuse what is out of range
    return own.wrap(_scaled(own.child, torch.as_tensor(other, dtype=torch.float64).detach()))


def _scaled(integers: Any, factor: torch.Tensor) -> Any:
    """Times a plain factor, to 30 significant bits. Each half is multiplied by itself, so only the result must fit."""
    if not factor.frac().any():
        return integers * factor.long()
    shift = min(max(30 - math.frexp(factor.abs().max())[1], 0), 62)
    digits, high = (factor * 2**shift).round().long(), integers >> 31
    upper = high * (digits << 31 - shift) if shift <= 31 else (high * digits) >> shift - 31
    return upper + (((integers - high * 2**31) * digits) >> shift)


@FixedPrecision.implements("matmul")
def _matmul(a: Any, b: Any) -> Any:
    own = pair(FixedPrecision, a, b)
    return own.wrap((own._encoded(a) @ own._encoded(b)) >> own.bits)


class LargePrecision(Arithmetic):
    """`bits` in all, `fraction` of them after the point. Beyond that range a result wraps around.

    `child` has one more axis, with 16 bits of the number in each place, lowest first and signed only in the last.
    The value may be a tensor, or nested lists of ints, floats, Fractions or Decimals.
    """

    dtype = torch.float64

    def __init__(self, value: Any, bits: int = 256, fraction: int = 64) -> None:
        whole = isinstance(bits, int) and isinstance(fraction, int) and not bits % _LIMB and not fraction % _LIMB
        if not whole or not 0 <= fraction < bits <= 2048:
            raise ConfigError(
                "bits and fraction must be multiples of 16, with fraction below bits, and bits up to 2048."
            )
        self.bits, self.fraction = bits, fraction
        super().__init__(self._encoded(value))

    @property
    def shape(self) -> torch.Size:
        return self.child.shape[:-1]

    def _matches(self, other: Any) -> bool:
        return isinstance(other, LargePrecision) and (other.bits, other.fraction) == (self.bits, self.fraction)

    def exact(self) -> Any:
        """Nested lists of Fractions."""
        limbs = TensorKind.get(self).numpy().astype(object)
        weights = np.array([Fraction(2) ** (_LIMB * place - self.fraction) for place in range(limbs.shape[-1])])
        return np.asarray((limbs * weights).sum(axis=-1)).tolist()

    def get(self) -> torch.Tensor:
        """The nearest float64."""
        return torch.from_numpy(np.array(self.exact(), np.float64))

    def dispatch(self, operation: Operation) -> Any:
        """What is linear is done to each place by itself."""
        if operation.name in ("split", "chunk", "unbind"):
            raise self._refusal(operation.name)
        Arithmetic.dispatch(self.wrap(torch.zeros(self.shape, device="meta")), operation.map(_outline))
        places = [
            operation.map(lambda x, at=at: x.child[..., at] if isinstance(x, LargePrecision) else x)()  # type: ignore[misc]
            for at in range(self.bits // _LIMB)
        ]
        return self._carried(places)

    def _encoded(self, value: Any) -> Any:
        if isinstance(value, LargePrecision):
            return value.child
        if isinstance(value, TensorKind):
            raise OperationError("LargePrecision encodes local values. Send it afterwards: x.wrap(node.put(x.child)).")
        numbers = np.array(value.tolist() if hasattr(value, "tolist") else value, object)
        try:
            scaled = [round(Fraction(number) * 2**self.fraction) for number in numbers.flat]
        except (ValueError, OverflowError, TypeError):
            raise OperationError("LargePrecision takes finite numbers only.") from None
        if not all(-(2 ** (self.bits - 1)) <= number < 2 ** (self.bits - 1) for number in scaled):
            raise OperationError(f"A value is not below 2**{self.bits - 1 - self.fraction}. Ask for more `bits`.")
        top = self.bits - _LIMB
        limbs = [[*(n >> shift & _MASK for shift in range(0, top, _LIMB)), n >> top] for n in scaled]
        return torch.tensor(limbs, dtype=torch.int64).reshape(*numbers.shape, self.bits // _LIMB)

    def _carried(self, places: list[Any], drop: int = 0) -> Self:
        carry, limbs = 0, list[Any]()
        for place in [*places, *[0] * (drop + self.bits // _LIMB - len(places))][: drop + self.bits // _LIMB]:
            total = place + carry
            limbs.append(total & _MASK)
            carry = total >> _LIMB
        limbs[-1] = (limbs[-1] ^ 1 << _LIMB - 1) - (1 << _LIMB - 1)
        return self.wrap(torch.stack(limbs[drop:], -1))

    def _product(self, a: Any, b: Any, operator: str) -> Self:
        left, right = (self._encoded(x).unbind(-1) for x in (a, b))
        drop, count = self.fraction // _LIMB, len(left)
        places = [
            sum(
                Operation(operator, (left[i], right[at - i]))()
                for i in range(max(0, at - count + 1), min(at + 1, count))
            )
            for at in range(min(drop + count, 2 * count - 1))
        ]
        return self._carried(places, drop)


def _outline(operand: Any) -> Any:
    return operand.wrap(torch.zeros(operand.shape, device="meta")) if isinstance(operand, LargePrecision) else operand


@LargePrecision.implements("add")
def _add_large(a: Any, b: Any) -> Any:
    own = pair(LargePrecision, a, b)
    return own._carried(list((own._encoded(a) + own._encoded(b)).unbind(-1)))


@LargePrecision.implements("div")
def _div_large(a: Any, b: Any) -> Any:
    if not isinstance(b, int | float | Fraction):
        raise pair(LargePrecision, a, b)._refusal("division by anything but a plain number")
    return a * (1 / Fraction(b))


LargePrecision.implements("mul")(lambda a, b: pair(LargePrecision, a, b)._product(a, b, "operator.mul"))
LargePrecision.implements("matmul")(lambda a, b: pair(LargePrecision, a, b)._product(a, b, "operator.matmul"))


def _real_dtype(value: Any) -> torch.dtype:
    if isinstance(value, np.ndarray):
        return torch.float64
    dtype = value.dtype if isinstance(value, torch.Tensor | TensorKind) else None
    return dtype if dtype and dtype.is_floating_point else torch.float32
