"""Integers split into random shares that add up to them modulo 2**64, one share on each node.

Products use Beaver triples (Beaver 1991), and shifts the masked truncation of Dalskov, Escudero and Keller (2020).
A provider draws the randomness for both, and sends each node its share directly. These protocols open only values
that this randomness has masked. All parties are assumed to follow the protocol, and the provider not to collude.
"""

import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
import torch

from fedmq.researcher.remote.arithmetic import Arithmetic, encoded_alike, operand_of, refusal
from fedmq.researcher.remote.autograd import Autograd
from fedmq.researcher.remote.fixed_precision import FixedPrecision, with_child
from fedmq.researcher.remote.kind import Operation, TensorKind, Tensorlike
from fedmq.researcher.remote.multi_pointer import MultiPointer
from fedmq.researcher.remote.node import Node
from fedmq.researcher.remote.pointer import Location, Pointer, reachable
from fedmq.shared.errors import ConfigError, OperationError

_Integers = TypeVar("_Integers", Pointer, torch.Tensor)


class AdditiveShares(Arithmetic):
    """Integers split into random shares, one on each node, that add up to them modulo 2**64. For floats, see `share`.

    >>> lyon, nice, oslo = (fedmq.VirtualNode(name) for name in ("lyon", "nice", "oslo"))
    >>> x = fedmq.AdditiveShares(torch.tensor([3, -4]), lyon, nice, provider=oslo)
    >>> (x * x + 1).get()
    tensor([10, 17])

    Args:
        value: Integers, or a pointer to them. A pointer's object is split on its node, and is not downloaded.
        nodes: The two or more nodes that each hold a share.
        provider: Another node, which draws the randomness for `>>` and for the product of two shared tensors.

    `child` is a `MultiPointer` to the shares. They hide the values from the nodes, but not from you.
    """

    child: MultiPointer

    def __init__(self, value: object, *nodes: Node, provider: Node | None = None) -> None:
        parties = _parties(nodes, provider)
        all_nodes = all(isinstance(party, Node) for party in parties)
        if not all_nodes or len(nodes) < 2 or len(set(parties)) < len(parties):
            raise ConfigError("Shares need two different nodes or more, and a provider that is none of them.")
        value = value if isinstance(value, Pointer) else torch.as_tensor(value)
        if value.dtype is None or value.dtype.is_floating_point or value.dtype.is_complex:
            raise ConfigError("AdditiveShares hold integers. `fedmq.share` also takes floats.")
        self.nodes, self.provider = nodes, provider
        super().__init__(_dealt(value.long(), nodes))

    def get(self) -> torch.Tensor:
        """Download every share, and return their sum: the values, as int64."""
        return _opened(self.child)

    def __getstate__(self) -> object:
        parties = _parties(self.nodes, self.provider)
        for node, other in itertools.permutations(parties, 2):
            if isinstance(node, Node) and isinstance(other, Node):  # So any of them will do as `deserialize`'s `at`.
                node.commands.transport.add_peer(other)
        return super().__getstate__()


@encoded_alike.register
def _same_nodes(own: AdditiveShares, other: object) -> bool:
    return isinstance(other, AdditiveShares) and set(other.nodes) == set(own.nodes)


def _plus(shares: MultiPointer, public: object) -> MultiPointer:
    """Add a public value to shares. The first node adds it. The others add zeros, to broadcast alike."""
    integers = _integers(public)
    zeros = torch.zeros_like(integers)
    first, *others = shares.child.values()
    return MultiPointer([first + integers, *(share + zeros for share in others)])


def _random(provider: Node | None, shape: torch.Size) -> Pointer:
    if not provider:
        raise ConfigError("This operation needs randomness that no holder of a share knows. Give a `provider`.")
    return _uniform_on(provider, shape)


def _batches(shares: AdditiveShares) -> ExitStack:
    """A context in which the commands to every party are batched."""
    stack = ExitStack()
    for node in _parties(shares.nodes, shares.provider):
        stack.enter_context(node.batch())
    return stack


def _product(x: object, y: object, operator: str) -> AdditiveShares:
    def times(left: Tensorlike, right: Tensorlike) -> Any:
        return Operation(operator, (left, right))()

    own = operand_of(AdditiveShares, x, y)
    if not (isinstance(x, AdditiveShares) and isinstance(y, AdditiveShares)):
        # One factor is public, so each node multiplies its own share by it.
        left, right = (own.child if one is own else _integers(one) for one in (x, y))
        return own.wrap(times(left, right))
    with _batches(own):
        # With shares of random a, b and c = ab, open d = x - a and e = y - b. Then xy = c + db + ae + de.
        x_mask, y_mask = _random(own.provider, x.shape), _random(own.provider, y.shape)
        a, b, c = (_dealt(value, own.nodes) for value in (x_mask, y_mask, times(x_mask, y_mask)))
        d = _opened(x.child - a)
        e = _opened(y.child - b)
        return own.wrap(_plus(c + times(d, b) + times(a, e), times(d, e)))


@AdditiveShares.implements("add")
def _add(a: object, b: object) -> AdditiveShares:
    own = operand_of(AdditiveShares, a, b)
    other = b if own is a else a
    if isinstance(other, AdditiveShares):
        return own.wrap(own.child + other.child)
    return own.wrap(_plus(own.child, other))


@AdditiveShares.implements("setitem")
def _setitem(target: object, index: object, value: object) -> None:
    if not isinstance(target, AdditiveShares):
        raise OperationError("Shares cannot be written into a tensor that is not shared. Call their `get()` first.")
    operand_of(AdditiveShares, target, value)  # raises unless they are on the same nodes
    target.child[index] = value.child if isinstance(value, AdditiveShares) else _plus(target.child[index] * 0, value)


@AdditiveShares.implements("rshift")
def _shift(x: AdditiveShares, bits: int) -> AdditiveShares:
    """`x >> bits`, for values within ±2**62. The result is rounded up or down at random, without bias."""
    if not isinstance(bits, int) or not 0 <= bits <= 62:
        raise refusal(x, "a shift by anything but 0 to 62 bits")
    if not bits:
        return x.clone()
    with _batches(x):
        mask = _random(x.provider, x.shape)
        parts = mask, _unsigned_shift(mask, bits), (mask < 0).long()
        shared_mask, shifted_mask, top_bit = (_dealt(part, x.nodes) for part in parts)
        # Lifted into [0, 2**63), the value wraps exactly when the mask's top bit is set and the sum's is not.
        masked = _opened(x.child + shared_mask) + 2**62
        wrapped = top_bit * ((masked >= 0).long() << (64 - bits))
        public_part = _unsigned_shift(masked, bits) - 2 ** (62 - bits)
        return x.wrap(_plus(wrapped - shifted_mask, public_part))


@AdditiveShares.implements("mul")
def _mul(a: object, b: object) -> AdditiveShares:
    return _product(a, b, "operator.mul")


@AdditiveShares.implements("matmul")
def _matmul(a: object, b: object) -> AdditiveShares:
    return _product(a, b, "operator.matmul")


def share(value: object, *nodes: Node, provider: Node | None = None, bits: int = 16) -> TensorKind:
    """Split a tensor into secret shares among nodes, and return an object that computes on them like a tensor.

    Integers become `AdditiveShares`. Floats become a `FixedPrecision` around those, and floats that require a gradient
    an `Autograd` around that. `get()` on any of them gives the values back.

    >>> lyon, nice, oslo = (fedmq.VirtualNode(name) for name in ("lyon", "nice", "oslo"))
    >>> x = fedmq.share(torch.tensor([1.5, 2.0]), lyon, nice, provider=oslo)
    >>> (x * x).get()
    tensor([2.2500, 4.0000])

    Args:
        value: A tensor, or a pointer to one. A pointer's object is split on its node. Only its largest absolute
            value is downloaded, to check that it fits.
        nodes: The two or more nodes that each hold a share.
        provider: Another node, which draws randomness. It is needed to multiply by shares or by fractions.
        bits: The bits after the point, for floats.
    """
    value = value if isinstance(value, Pointer | torch.Tensor) else torch.as_tensor(value)
    if not value.is_floating_point():
        return AdditiveShares(value, *nodes, provider=provider)
    fixed = FixedPrecision(value, bits)
    shared = with_child(fixed, AdditiveShares(fixed.child, *nodes, provider=provider))
    return Autograd(shared) if value.requires_grad else shared


def _parties(nodes: Sequence[Node], provider: Node | None) -> list[Node]:
    return [*nodes, provider] if provider else list(nodes)


def _uniform_on(node: Location, shape: torch.Size) -> Pointer:
    """A pointer to uniform int64, which the node draws from its operating system's generator."""
    return node.commands.call(Operation("random.ring", (tuple(shape),)))


def _uniform(shape: torch.Size) -> torch.Tensor:
    """Uniform int64 from the operating system's generator."""
    random_bytes = bytearray(os.urandom(8 * shape.numel()))
    return torch.from_numpy(np.frombuffer(random_bytes, np.int64)).reshape(shape)


def _dealt(value: Pointer | torch.Tensor, nodes: Sequence[Node]) -> MultiPointer:
    """Split a tensor or a pointer's object into shares, where it lies, and send one to each node."""
    dealer = reachable(value.location, "pointer") if isinstance(value, Pointer) else None
    shares = [_uniform_on(dealer, value.shape) if dealer else _uniform(value.shape) for _ in nodes[1:]]
    shares.append(value - sum(shares[1:], shares[0]))
    # If the dealer holds a share itself, it keeps the last, since that is the one which depends on the value.
    order = sorted(nodes, key=lambda node: node is dealer)
    placed = {
        node: one.move(node) if isinstance(one, Pointer) else node.put(one)
        for node, one in zip(order, shares, strict=True)
    }
    return MultiPointer(placed[node] for node in nodes)


def _opened(shares: MultiPointer) -> torch.Tensor:
    """Download the shares, and add them up."""
    first, *others = shares.get()
    return sum(others, first)


def _unsigned_shift(value: _Integers, bits: int) -> _Integers:
    """`value >> bits`, reading the int64 as unsigned."""
    remaining_bits = (1 << (64 - bits)) - 1
    return (value >> bits) & remaining_bits


def _integers(public: object) -> torch.Tensor:
    tensor = None if isinstance(public, TensorKind) else torch.as_tensor(public)
    if tensor is None or tensor.is_floating_point():
        raise OperationError(
            "AdditiveShares can be combined only with other shares and with plain integers. "
            "To compute with fractions, give `fedmq.share` a tensor of floats."
        )
    return tensor.long()
