"""The base class of real numbers that are encoded as integers, and the bounds that keep those from wrapping around.

Each result gets a bound on its size from the bounds of its operands, which costs nothing. Such bounds grow faster than
the values do. Before a result is refused, its operands are therefore measured.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from fedmq.researcher.remote.arithmetic import Arithmetic, operand_of, require_linear
from fedmq.researcher.remote.kind import Operation, Tensorlike
from fedmq.shared.errors import OperationError
from fedmq.shared.objects import trees

# ruff: noqa: SLF001 (A kind's members without an underscore are public, and these are for its subclasses.)


@dataclass
class _Memory:
    """What a value shares with its views: the number of writes in place, and a bound on all that they wrote."""

    writes: int = 0
    bound: int = 0


class Encoded(Arithmetic):
    """`child` holds integers, whose absolute values must stay below `_limit`."""

    _limit: int

    def __init__(self, child: Tensorlike, bound: int) -> None:
        super().__init__(child)
        self._start(bound)

    def wrap(self, child: object) -> Self:
        """A new object with the same encoding, around another child."""
        return self._around(child, 2 * self._limit)

    def dispatch(self, operation: Operation) -> Any:
        """Run a linear operation, such as `sum` or `reshape`, on the encoded values. Refuse any other."""
        require_linear(self, operation)
        operands = operation.operands(Encoded)
        children = self._linear(operation)
        results = trees.mapped(self.wrap, children)
        for result in trees.instances(results, Encoded):
            terms = _terms(operation.name, self, result)
            result._start(require_fits(lambda *bounds, terms=terms: terms * max(bounds), *operands))
            if operation.name not in _COPYING:
                result._memory, result._writes = self._memory, self._memory.writes
        return results

    def __getstate__(self) -> dict[str, object]:
        own = {name: value for name, value in vars(self).items() if name not in ("_memory", "_writes")}
        return own | {"_bound": bound_of(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(self._bound)

    # For subclasses.

    def _like(self, value: object) -> Self:
        """A plain value, encoded as this one is."""
        raise NotImplementedError

    def _measure(self) -> int:
        """The largest absolute value among the integers."""
        raise NotImplementedError

    def _refusal(self) -> OperationError:
        """For a result that may not fit."""
        raise NotImplementedError

    def _linear(self, operation: Operation) -> Any:
        """The child of a linear operation's result, or a tuple of those."""
        return operation.map(lambda x: x.child if isinstance(x, Encoded) else x)()

    def _in_child(self, index: object) -> object:
        return index

    def _around(self, child: object, bound: int) -> Self:
        result = super().wrap(child)
        result._start(bound)
        return result

    def _start(self, bound: int) -> None:
        self._bound, self._memory, self._writes = bound, _Memory(), 0


_COPYING = ("neg", "sum", "cumsum", "trace", "clone", "cat", "stack", "repeat", "flip")


def _terms(name: str, operand: Encoded, result: Encoded) -> int:
    """The most elements of the operand that one of the result adds up."""
    if name == "sum":
        return operand.numel() // max(result.numel(), 1)
    return max(operand.shape, default=1) if name in ("cumsum", "trace") else 1


def bound_of(value: Encoded) -> int:
    """No integer of the value is larger, even after writes through its views."""
    return value._bound if value._writes == value._memory.writes else max(value._bound, value._memory.bound)


def require_fits(bound_from: Callable[..., int], *operands: Encoded) -> int:
    """The bound of a result, which `bound_from` gives for the bounds of the operands."""
    limit = operands[0]._limit
    if bound_from(*map(bound_of, operands)) >= limit:
        for operand in operands:
            operand._bound, operand._writes = operand._measure(), operand._memory.writes
    if (bound := bound_from(*map(bound_of, operands))) >= limit:
        raise operands[0]._refusal()
    return bound


def both_encoded(a: object, b: object) -> tuple[Any, Any]:
    """Two operands, of which at least one is encoded, in that one's encoding."""
    own = operand_of(Encoded, a, b)
    first, second = (one if isinstance(one, Encoded) else own._like(one) for one in (a, b))
    return first, second


@Encoded.implements("setitem")
def _setitem(target: object, index: object, value: object) -> None:
    if not isinstance(target, Encoded):
        raise OperationError("An encoded value cannot be written into a plain tensor. Call its `get()` first.")
    _, source = both_encoded(target, value)
    bound = bound_of(source)
    target.child[target._in_child(index)] = source.child
    target._bound = bound if index is ... else max(bound, bound_of(target))
    target._memory.bound = max(target._memory.bound, bound)
    target._writes = target._memory.writes = target._memory.writes + 1
