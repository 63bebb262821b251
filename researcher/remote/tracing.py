"""Turning a function into a graph of allow-listed operators, by running it on examples and noting its kernels.

torch's own tracers patch `nn.Module` for the whole process while they run. The modes here belong to one thread.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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


def trace(function: Callable[[], Any], inputs: Sequence[torch.Tensor]) -> Graph:
    """Any tensor that the function uses besides `inputs` becomes a constant of the graph."""
    recorder = _Recorder(inputs)
    try:
        with torch.enable_grad(), _plain_kernels(), _NoValues(), recorder:
            output = function()
    except PolicyError:
        raise
    except Exception as error:
        raise OperationError(
            "The function cannot be traced on tensors of these shapes. It may not branch on values, nor turn them "
            f"into Python numbers. {type(error).__name__}: {str(error)[:500]}"
        ) from error
    return Graph(len(inputs), tuple(recorder.calls), trees.mapped(recorder.spelled, output))


@contextmanager
def _plain_kernels() -> Iterator[None]:
    """Fused ones belong to this machine's processor, and are not on the list."""
    with torch.jit._fuser.optimized_execution(False), torch.backends.mkldnn.flags(False, allow_tf32=None):
        yield


class _NoValues(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("tolist", "numpy", "__array__"):
            raise ValueError(f"It calls {func.__name__}.")
        return func(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._inputs = len(inputs)
        self._slots = {id(tensor): (Symbol("slot", at), tensor) for at, tensor in enumerate(inputs)}

    def spelled(self, operand: Any) -> Any:
        if not isinstance(operand, torch.Tensor):
            return trees.to_symbol(operand)
        return self._slots[id(operand)][0] if id(operand) in self._slots else operand.detach().clone()

    def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        operands = trees.tensors((args, kwargs))
        if operands and not any(id(tensor) in self._slots for tensor in operands):
            return kernel(*args, **kwargs)
        if operators.depends_on_values(kernel, args, lambda mask: id(mask) in self._slots):
            raise ValueError(f"It calls {kernel}.")
        operators.find(name := _STAND_INS.get(str(kernel), str(kernel)))
        placed = {key: value for key, value in kwargs.items() if key != "device"}
        call = Call(
            name,
            trees.mapped(self.spelled, tuple(args)),
            trees.mapped(self.spelled, placed),
            0,
            torch.is_grad_enabled(),
        )
        self._note(call, result := kernel(*args, **kwargs))
        return result

    def _note(self, call: Call, result: Any) -> None:
        self.calls.append(call)
        slot = Symbol("slot", self._inputs + len(self.calls) - 1)
        if isinstance(result, torch.Tensor):
            self._slots[id(result)] = slot, result  # The tensor is kept, so that no other takes its id.
        for position, part in enumerate(result if isinstance(result, list | tuple) else ()):
            self._note(Call("operator.getitem", (slot, position), {}), part)
