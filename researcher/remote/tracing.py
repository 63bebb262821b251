"""Turning a function into a graph of allow-listed operators, by running it on examples and noting its kernels.

torch's own tracers patch `nn.Module` for the whole process while they run. The modes here belong to one thread.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fedmq.shared.errors import OperationError, PolicyError
from fedmq.shared.objects import operators, trees
from fedmq.shared.serde.messages import Call, Graph, Symbol

# A node hands out no memory that was never written.
_STAND_INS = {
    "aten.empty.memory_format": "aten.zeros.default",
    "aten.empty_like.default": "aten.zeros_like.default",
    "aten.new_empty.default": "aten.new_zeros.default",
}
_tracing = ContextVar("fedmq tracing", default=False)


def trace(function: Callable[[], Any], state: Sequence[torch.Tensor], arguments: Sequence[torch.Tensor]) -> Graph:
    """Any other tensor that the function uses becomes a constant of the graph. Run it in a context of its own."""
    _tracing.set(True)
    recorder, versions = _Recorder([*state, *arguments]), [argument._version for argument in arguments]
    # The kernels that torch picks suit the examples, which are contiguous.
    for argument in arguments:
        recorder.note(Call("Tensor.contiguous", (recorder.spelled(argument),), {}), argument)
    try:
        with torch.enable_grad(), _plain_kernels(), _NoValues(), recorder:
            output = function()
    except (PolicyError, OperationError):
        raise
    except Exception as error:
        raise OperationError(
            "The function cannot be traced on tensors of these shapes. It may not branch on values, nor turn them "
            f"into Python numbers. {type(error).__name__}: {str(error)[:500]}"
        ) from error
    for at, argument in enumerate(arguments):
        if argument._version != versions[at]:  # A write must reach the argument itself, and not a copy.
            recorder.calls[at] = Call("operator.getitem", (recorder.calls[at].args, 0), {})
    output = trees.mapped(recorder.spelled, output)
    return Graph(len(state) + len(arguments), tuple(recorder.calls), output)


def require_not_tracing() -> None:
    if _tracing.get():
        raise OperationError("The function uses a pointer or a node from outside. Pass pointers as its arguments.")


@contextmanager
def _plain_kernels() -> Iterator[None]:
    """Fused ones belong to this machine's processor, and are not on the list."""
    with torch.jit._fuser.optimized_execution(False), torch.backends.mkldnn.flags(False, allow_tf32=None):
        yield


class _NoValues(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("tolist", "numpy", "__array__"):
            raise ValueError(f"It calls {func.__name__}.")
        own = operators.find("functional.one_hot") if func is torch.nn.functional.one_hot else func
        return own(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._inputs = len(inputs)
        self._slots = {id(tensor): (Symbol("slot", at), tensor) for at, tensor in enumerate(inputs)}
        self._varying = {tensor.untyped_storage() for tensor in inputs}  # where the examples' values mean nothing
        self._outside: set[torch.UntypedStorage] = set()

    def spelled(self, operand: Any) -> Any:
        if not isinstance(operand, torch.Tensor):
            return trees.to_symbol(operand)
        if id(operand) not in self._slots:
            self._outside.add(self._constant(operand).untyped_storage())
        return self._slots[id(operand)][0]

    def note(self, call: Call, result: Any) -> None:
        self.calls.append(call)
        slot = Symbol("slot", self._inputs + len(self.calls) - 1)
        if isinstance(result, torch.Tensor):
            self._slots[id(result)] = slot, result  # The tensor is kept, so that no other takes its id.
        for position, part in enumerate(result if isinstance(result, list | tuple) else ()):
            self.note(Call("operator.getitem", (slot, position), {}), part)

    def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if kernel is torch.ops.aten.lift_fresh.default:  # `torch.tensor([...])`
            return self._constant(kernel(*args))
        name, operands = _STAND_INS.get(str(kernel), str(kernel)), trees.tensors((args, kwargs))
        varies = any(map(self._varies, operands)) or torch.Tag.nondeterministic_seeded in kernel.tags
        needs_values, writes = operators.depends_on_values(kernel, args, self._varies), kernel._schema.is_mutable
        if operands and not varies and not writes and (needs_values or not operators.is_allowed(name)):
            return kernel(*args, **kwargs)
        if needs_values:
            raise ValueError(f"It calls {kernel}.")
        operators.find(name)
        placed = {key: value for key, value in kwargs.items() if key != "device"}
        spelled_args, spelled_kwargs = trees.mapped(self.spelled, (tuple(args), placed))
        if writes and operands[0].untyped_storage() in self._outside:
            raise OperationError("The function writes to a tensor from outside. Write to a clone, or to a buffer.")
        result = kernel(*args, **kwargs)
        self.note(Call(name, spelled_args, spelled_kwargs, 0, torch.is_grad_enabled()), result)
        self._varying.update(tensor.untyped_storage() for tensor in trees.tensors(result) if varies)
        return result

    def _varies(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._varying

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        self.note(Call("aten.clone.default", (tensor.detach().clone(),), {}), tensor)
        return tensor
