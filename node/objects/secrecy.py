"""Keeping private whatever is computed from private data, and keeping its values out of shapes and errors.

Privacy belongs to a tensor's storage, so it holds for every view. It spreads below autograd, where each of torch's
kernels is seen with what it reads and writes, so it also reaches in-place writes, buffers and gradients.

A kernel with a private input runs twice. The rehearsal has stand-ins for the private inputs, and only its errors
are reported. If the real run then fails, the rehearsal's result takes its place, marked as poisoned. To the
researcher the two outcomes are the same, or else a failing index would allow a binary search for any value.
"""

import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fedmq.shared.errors import PolicyError
from fedmq.shared.objects import operators, trees

DEPENDS_ON_VALUES = "{} is refused on private data: its result's shape, or a number it needs, depends on the values."
_FILLINGS: tuple[Callable[[torch.Tensor], object], ...] = (
    torch.Tensor.zero_,
    lambda tensor: tensor.fill_(1),
    lambda tensor: tensor.zero_().ndim < 2 or tensor.diagonal(0, -2, -1).fill_(1),  # for what needs an inverse
)


@dataclass(frozen=True, slots=True)
class Taint:
    """`steps` has a bit for each operation that led to a value. `poison` says what failed on the way."""

    steps: int
    poison: str = ""

    def __or__(self, other: "Taint | None") -> "Taint":
        return Taint(self.steps | other.steps, self.poison or other.poison) if other else self


class Secrecy(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._taints: weakref.WeakKeyDictionary[torch.UntypedStorage, Taint] = weakref.WeakKeyDictionary()
        self.current = Taint(0)  # of the operation that is running
        self.touched = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is ever compiled, and torch's guard against that is slow.

    @property
    def in_use(self) -> bool:
        return bool(self._taints)

    def of(self, tensors: Iterable[torch.Tensor]) -> Taint | None:
        found = None
        for tensor in tensors:
            if _dense(tensor) and (taint := self._taints.get(tensor.untyped_storage())):
                found = taint | found
        return found

    def mark(self, tensors: Iterable[torch.Tensor], taint: Taint) -> None:
        for tensor in tensors:
            if not _dense(tensor):
                raise PolicyError("Private data can only be held in dense tensors.")
            self._taints[tensor.untyped_storage()] = taint | self.of([tensor])

    def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = trees.tensors((args, kwargs))
        if not (taint := self.of(inputs)):
            return kernel(*args, **kwargs)
        self.touched = True
        if kernel.is_view:
            return kernel(*args, **kwargs)
        if operators.depends_on_values(kernel, args, lambda mask: self.of([mask])) or not all(map(_dense, inputs)):
            raise PolicyError(DEPENDS_ON_VALUES.format(kernel.overloadpacket.__name__))
        written, taint = _written(kernel, args, kwargs), taint | self.current
        with _own_randomness(torch.Tag.nondeterministic_seeded in kernel.tags):
            result = self._rehearse(kernel, args, kwargs, written)
            try:
                _require_no_trap(kernel, args)
                result = kernel(*args, **kwargs)
            except Exception as error:
                self.current |= Taint(0, f"{kernel}: {error}"[:500])
                taint |= self.current
        self.mark([*trees.tensors(result), *written], taint)
        return result

    def _rehearse(self, kernel: Any, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
        originals: dict[int, torch.Tensor] = {}

        def stand_in(operand: Any, fill: Callable[[torch.Tensor], object]) -> Any:
            if not isinstance(operand, torch.Tensor):
                return operand
            if self.of([operand]):
                fill(double := operand.new_empty_strided(operand.shape, operand.stride()))
            else:
                double = operand.clone() if any(operand is one for one in written) else operand
            originals[id(double)] = operand
            return double

        failures = []
        for fill in _FILLINGS:
            originals.clear()
            doubles = trees.mapped(lambda operand, fill=fill: stand_in(operand, fill), (args, kwargs))  # type: ignore[misc]
            try:
                _require_no_trap(kernel, doubles[0])
                result = kernel(*doubles[0], **doubles[1])
            except (RuntimeError, IndexError, ValueError) as error:
                failures.append(error)
            else:
                return trees.mapped(lambda output: originals.get(id(output), output), result)
        raise failures[0]


def _require_no_trap(kernel: Any, args: Any) -> None:
    """The least integer divided by -1 does not raise. It ends the process, and that would show."""
    if kernel.overloadpacket.__name__.removesuffix("_") in ("div", "floor_divide", "remainder", "fmod"):
        dtype = torch.result_type(*args[:2])
        if dtype in (torch.int32, torch.int64):
            dividend, divisor = (torch.as_tensor(operand).to(dtype) for operand in args[:2])
            if ((dividend == torch.iinfo(dtype).min) & (divisor == -1)).any():
                raise RuntimeError("integer overflow in a division")


def _dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


@cache
def _writable(kernel: Any) -> list[tuple[int, str]]:
    """Batch normalisation updates its running statistics without declaring it."""
    return [
        (position, argument.name)
        for position, argument in enumerate(kernel._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or (argument.name.startswith("running_") and "backward" not in kernel.name())
    ]


def _written(kernel: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    names = [argument.name for argument in kernel._schema.arguments] if _writable(kernel) else []
    if "training" in names and "batch_norm" in kernel.name() and not args[names.index("training")]:
        return []
    return trees.tensors([args[at] if at < len(args) else kwargs.get(name) for at, name in _writable(kernel)])


@contextmanager
def _own_randomness(needed: bool) -> Iterator[None]:
    """How much a kernel draws can depend on its input, and would show in the next public draw."""
    if not needed:
        yield
        return
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        torch.manual_seed(secrets.randbits(63))
        yield
