"""Integers split into random shares that add up to them modulo 2**64, one share on each node.

Products use Beaver triples (Beaver 1991), and shifts the masked truncation of Dalskov, Escudero and Keller (2020).
A provider draws the randomness for both, and sends each node its share directly. The researcher opens only values
that this randomness has masked. All parties are assumed to follow the protocol, and the provider not to collude.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from fedmq.researcher.remote.arithmetic import Arithmetic, pair
from fedmq.researcher.remote.autograd import Autograd
from fedmq.researcher.remote.kind import Operation, TensorKind
from fedmq.researcher.remote.node import Node
from fedmq.researcher.remote.pointer import MultiPointer, Pointer
from fedmq.researcher.remote.precision import FixedPrecision
from fedmq.shared.errors import ConfigError, OperationError


class AdditiveShares(Arithmetic):
    """`child` is a MultiPointer to the shares. A `value` that is a pointer is split on its node, unseen."""

    def __init__(self, value: Any, *nodes: Node, provider: Node | None = None) -> None:
        everyone = [*nodes, *([provider] if provider else [])]
        if not all(isinstance(node, Node) for node in everyone) or len(nodes) < 2 or len(set(everyone)) < len(everyone):
            raise ConfigError("Shares need two different nodes or more, and a provider that is none of them.")
        value = value if isinstance(value, Pointer) else torch.as_tensor(value)
        if value.dtype is None or value.dtype.is_floating_point or value.dtype.is_complex:
            raise ConfigError("AdditiveShares hold integers. `fedmq.share` also takes floats.")
        self.nodes, self.provider = nodes, provider
        super().__init__(_dealt(value.long(), nodes))

    def _matches(self, other: Any) -> bool:
        return isinstance(other, AdditiveShares) and set(other.nodes) == set(self.nodes)

    def get(self) -> torch.Tensor:
        return _opened(self.child)

    def _plus(self, shares: MultiPointer, public: Any) -> MultiPointer:
        """One node adds it. The others add zeros, so that their shares broadcast alike."""
        public = _integers(public)
        return MultiPointer(share + public * (not at) for at, share in enumerate(shares.child.values()))

    def _random(self, shape: torch.Size) -> Pointer:
        if not self.provider:
            raise ConfigError("This operation needs randomness that no holder of a share knows. Give a `provider`.")
        return _uniform(self.provider, shape)

    def _together(self) -> ExitStack:
        stack = ExitStack()
        for node in filter(None, (*self.nodes, self.provider)):
            stack.enter_context(node.batch())
        return stack

    def _product(self, x: Any, y: Any, operator: str) -> "AdditiveShares":
        def times(left: Any, right: Any) -> Any:
            return Operation(operator, (left, right))()

        if not (isinstance(x, AdditiveShares) and isinstance(y, AdditiveShares)):
            return self.wrap(times(*(one.child if one is self else _integers(one) for one in (x, y))))
        with self._together():
            masks = self._random(x.shape), self._random(y.shape)
            a, b, c = (_dealt(value, self.nodes) for value in (*masks, times(*masks)))
            d, e = _opened(x.child - a), _opened(y.child - b)
            return self.wrap(self._plus(c + times(d, b) + times(a, e), times(d, e)))


@AdditiveShares.implements("add")
def _add(a: Any, b: Any) -> Any:
    own = pair(AdditiveShares, a, b)
    other = b if own is a else a
    return own.wrap(own.child + other.child if isinstance(other, AdditiveShares) else own._plus(own.child, other))


@AdditiveShares.implements("rshift")
def _shift(x: AdditiveShares, bits: int) -> AdditiveShares:
    """For values within ±2**62. The result is rounded up or down at random, without bias."""
    if not isinstance(bits, int) or not 0 <= bits <= 62:
        raise x._refusal("a shift by anything but 0 to 62 bits")
    if not bits:
        return x
    with x._together():
        mask = x._random(x.shape)
        r, high, sign = (_dealt(value, x.nodes) for value in (mask, _unsigned_shift(mask, bits), (mask < 0).long()))
        # Lifted into [0, 2**63), the value wraps exactly when the mask's top bit is set and the sum's is not.
        masked = _opened(x.child + r) + 2**62
        wrapped = sign * ((masked >= 0).long() << 64 - bits)
        return x.wrap(x._plus(wrapped - high, _unsigned_shift(masked, bits) - 2 ** (62 - bits)))


AdditiveShares.implements("mul")(lambda a, b: pair(AdditiveShares, a, b)._product(a, b, "operator.mul"))
AdditiveShares.implements("matmul")(lambda a, b: pair(AdditiveShares, a, b)._product(a, b, "operator.matmul"))


def share(value: Any, *nodes: Node, provider: Node | None = None, bits: int = 16) -> Any:
    """Split a tensor, or what a pointer points to, among `nodes`. Multiplying two such needs a `provider`.

    Floats get `bits` bits after the point. A tensor that requires a gradient gets one through `Autograd`.
    """
    value = value if isinstance(value, Pointer | torch.Tensor) else torch.as_tensor(value)
    if not value.is_floating_point():
        return AdditiveShares(value, *nodes, provider=provider)
    fixed = FixedPrecision(value, bits)
    shared = fixed.wrap(AdditiveShares(fixed.child, *nodes, provider=provider))
    return Autograd(shared) if value.requires_grad else shared


def _uniform(node: Node | None, shape: torch.Size) -> Any:
    """From the operating system's generator, on `node` or here."""
    if node:
        return node._call(Operation("random.ring", (tuple(shape),)))
    return torch.from_numpy(np.frombuffer(bytearray(os.urandom(8 * shape.numel())), np.int64)).reshape(shape)


def _dealt(value: Any, nodes: Sequence[Node]) -> MultiPointer:
    dealer = value._node if isinstance(value, Pointer) else None
    shares = [_uniform(dealer, value.shape) for _ in nodes[1:]]
    shares.append(value - sum(shares[1:], shares[0]))
    # If the dealer holds a share itself, it keeps the last, since that is the one which depends on the value.
    order = sorted(nodes, key=lambda node: node is dealer)
    placed = {node: one.move(node) if dealer else node.put(one) for node, one in zip(order, shares, strict=True)}
    return MultiPointer(placed[node] for node in nodes)


def _opened(shares: MultiPointer) -> torch.Tensor:
    first, *others = shares.get()
    return sum(others, first)


def _unsigned_shift(value: Any, bits: int) -> Any:
    return value >> bits & (1 << 64 - bits) - 1


def _integers(public: Any) -> torch.Tensor:
    tensor = None if isinstance(public, TensorKind) else torch.as_tensor(public)
    if tensor is None or tensor.is_floating_point():
        raise OperationError(
            "Shares of integers go with other shares and with plain integers. For fractions, share floats."
        )
    return tensor.long()
