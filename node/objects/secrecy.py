"""Keeping private whatever is computed from private data, and keeping its values out of shapes and errors.

Privacy belongs to a tensor's storage, so it holds for every view. It spreads below autograd, where each of torch's
kernels is seen with what it reads and writes, so it also reaches in-place writes, buffers and gradients.

A kernel with a private input runs twice. The rehearsal has stand-ins for the private inputs, and only its errors
are reported. If the real run then fails, the rehearsal's result takes its place, marked as poisoned. To the
researcher the two outcomes are the same, or else a failing index would allow a binary search for any value.
"""

import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from fedmq.shared.errors import PolicyError
from fedmq.shared.objects import operators, trees

DEPENDS_ON_VALUES = "{} is refused on private data: its result's shape, or a number it needs, depends on the values."
# Kernels that choose, copy or order values. Like those that work element by element, they add none up.
_PICKING = frozenset(
    {"max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "cummax", "cummin", "median", "mode", "kthvalue"}
    | {"sort", "topk", "index", "index_select", "gather", "take", "flip", "roll", "repeat", "cat", "stack", "where"}
    | {"clone", "copy", "_to_copy", "_unsafe_view", "masked_fill"}
)
_Fill = Callable[[torch.Tensor], object]


def _fill_with_ones(tensor: torch.Tensor) -> None:
    tensor.fill_(1)


def _fill_with_identity(tensor: torch.Tensor) -> None:
    """For kernels that need a matrix with an inverse."""
    tensor.zero_()
    if tensor.ndim >= 2:
        tensor.diagonal(0, -2, -1).fill_(1)


# The values that a rehearsal tries for its stand-ins, until a kernel accepts them.
_FILLS: tuple[_Fill, ...] = (torch.Tensor.zero_, _fill_with_ones, _fill_with_identity)


@dataclass(frozen=True, slots=True)
class Taint:
    """The mark on a private value.

    `steps` has a bit for each operation that led to the value. `poison` is the error, if one failed on the real data.
    It `has_single_values` if some come from what was read without being added up on the way.
    """

    steps: int
    poison: str = ""
    has_single_values: bool = False

    def __or__(self, other: "Taint | None") -> "Taint":
        if not other:
            return self
        has_single_values = self.has_single_values or other.has_single_values
        return Taint(self.steps | other.steps, self.poison or other.poison, has_single_values)


class Secrecy(TorchDispatchMode):
    """Knows which tensors are private. It sees every kernel, and passes their taint on to its results."""

    def __init__(self) -> None:
        super().__init__()
        self._taints: weakref.WeakKeyDictionary[torch.UntypedStorage, Taint] = weakref.WeakKeyDictionary()
        self.current = Taint(0)  # of the operation that is running
        self.touched = False  # whether private data has taken part in that operation
        self._is_watching = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is ever compiled, and torch's guard against that is slow.

    @property
    def in_use(self) -> bool:
        """Whether any private tensor exists."""
        return bool(self._taints)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A context in which kernels are seen, if anything is private. A gradient's hook opens one within another."""
        if self._is_watching or not self.in_use:
            yield
            return
        self._is_watching = True
        try:
            with self:
                yield
        finally:
            self._is_watching = False

    def taint_of(self, tensors: Iterable[torch.Tensor]) -> Taint | None:
        """The combined taint of the tensors, or None if all are public."""
        found = None
        for tensor in tensors:
            if _dense(tensor) and (taint := self._taints.get(tensor.untyped_storage())):
                found = taint | found
        return found

    def require_traceable(self, tensors: Iterable[torch.Tensor]) -> None:
        """A sparse or nested tensor has no taint, though it may share its memory with a dense one that has."""
        if self.in_use and not all(map(_dense, tensors)):
            raise PolicyError("While you hold private data on this node, only dense tensors can be used or downloaded.")

    def mark(self, tensors: Iterable[torch.Tensor], taint: Taint) -> None:
        """Make the tensors and all their views private, adding `taint` to any that they have."""
        for tensor in tensors:
            if not _dense(tensor):
                raise PolicyError("Private data can only be held in dense tensors.")
            self._taints[tensor.untyped_storage()] = taint | self.taint_of([tensor])

    def __torch_dispatch__(
        self, kernel: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        inputs = trees.tensors((args, kwargs))
        self.require_traceable(inputs)
        taint = self.taint_of(inputs)
        if not taint:
            return kernel(*args, **kwargs)
        self.touched = True
        if kernel.is_view:
            return kernel(*args, **kwargs)
        if operators.depends_on_values(kernel, args, self._is_private):
            raise PolicyError(DEPENDS_ON_VALUES.format(kernel.overloadpacket.__name__))
        written = _written(kernel, args, kwargs)
        if taint.has_single_values and not _keeps_values_apart(kernel, inputs):
            taint = replace(taint, has_single_values=False)
        taint |= self.current
        with _own_randomness(torch.Tag.nondeterministic_seeded in kernel.tags):
            result = self._rehearse(kernel, args, kwargs, written)
            try:
                _require_no_trap(kernel, args)
                result = kernel(*args, **kwargs)
            except Exception as error:
                self.current |= Taint(0, poison=f"{kernel}: {error}"[:500])
                taint |= self.current
        self.mark([*trees.tensors(result), *written], taint)
        return result

    def _is_private(self, tensor: torch.Tensor) -> bool:
        return self.taint_of([tensor]) is not None

    def _rehearse(
        self, kernel: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], written: list[torch.Tensor]
    ) -> object:
        """Run a kernel on stand-ins for its private inputs, and on copies of the public tensors that it writes to."""
        originals: dict[int, torch.Tensor] = {}  # by the id of the stand-in

        def stand_in(operand: object, fill: _Fill) -> object:
            if not isinstance(operand, torch.Tensor):
                return operand
            if self._is_private(operand):
                substitute = operand.new_empty_strided(operand.shape, operand.stride())
                fill(substitute)
            elif any(operand is one for one in written):
                substitute = operand.clone()
            else:
                substitute = operand
            originals[id(substitute)] = operand
            return substitute

        failures = []
        for fill in _FILLS:
            originals.clear()
            trial_args, trial_kwargs = trees.mapped(partial(stand_in, fill=fill), (args, kwargs))
            try:
                _require_no_trap(kernel, trial_args)
                result = kernel(*trial_args, **trial_kwargs)
            except (RuntimeError, IndexError, ValueError) as error:
                failures.append(error)
            else:
                # A kernel that works in place returns its operand, which must be the real one.
                return trees.mapped(lambda output: originals.get(id(output), output), result)
        raise failures[0]


def _keeps_values_apart(kernel: OpOverload, inputs: Sequence[torch.Tensor]) -> bool:
    is_picking = kernel.overloadpacket.__name__.removesuffix("_") in _PICKING
    return is_picking or torch.Tag.pointwise in kernel.tags or all(tensor.numel() == 1 for tensor in inputs)


def _require_no_trap(kernel: OpOverload, args: Sequence[Any]) -> None:
    """Raise where the least integer would be divided by -1. That kills the process, which the researcher would see."""
    if kernel.overloadpacket.__name__.removesuffix("_") in ("div", "floor_divide", "remainder", "fmod"):
        dtype = torch.result_type(*args[:2])
        if dtype in (torch.int32, torch.int64):
            dividend, divisor = (torch.as_tensor(operand).to(dtype) for operand in args[:2])
            if ((dividend == torch.iinfo(dtype).min) & (divisor == -1)).any():
                raise RuntimeError("integer overflow in a division")


def _dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


@cache
def _writable(kernel: OpOverload) -> list[tuple[int, str]]:
    """The position and name of each argument that a kernel may write to."""
    found = []
    for position, argument in enumerate(kernel._schema.arguments):  # noqa: SLF001
        declared = argument.alias_info and argument.alias_info.is_write
        # Batch normalisation updates its running statistics without declaring it.
        running_statistic = argument.name.startswith("running_") and "backward" not in kernel.name()
        if declared or running_statistic:
            found.append((position, argument.name))
    return found


def _written(kernel: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> list[torch.Tensor]:
    """The tensors that a kernel writes to in this call."""
    writable = _writable(kernel)
    if not writable:
        return []
    names = [argument.name for argument in kernel._schema.arguments]  # noqa: SLF001
    if "training" in names and "batch_norm" in kernel.name() and not args[names.index("training")]:
        return []
    return trees.tensors([args[at] if at < len(args) else kwargs.get(name) for at, name in writable])


@contextmanager
def _own_randomness(needed: bool) -> Iterator[None]:
    """Give a kernel a generator of its own. How much it draws can depend on its input, and later draws would tell."""
    if not needed:
        yield
        return
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        torch.manual_seed(secrets.randbits(63))
        yield
