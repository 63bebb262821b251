"""Turning a function into a graph of allow-listed operators, by running it on examples and recording its kernels.

torch's own tracers patch `nn.Module` for the whole process while they run. The modes here belong to one thread.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fedmq.shared.errors import OperationError, PolicyError
from fedmq.shared.objects import operators, trees
from fedmq.shared.serde.messages import Call, Graph, Symbol

# A node hands out no uninitialised memory, so a graph makes zeros where the function asks for an empty tensor.
_REPLACEMENTS = {
    "aten.empty.memory_format": "aten.zeros.default",
    "aten.empty_like.default": "aten.zeros_like.default",
    "aten.new_empty.default": "aten.new_zeros.default",
}
_tracing = ContextVar("fedmq tracing", default=False)


def trace(function: Callable[[], object], state: Sequence[torch.Tensor], arguments: Sequence[torch.Tensor]) -> Graph:
    """Run `function` and return its graph, whose inputs are `state` and then `arguments`.

    Any other tensor that the function uses becomes a constant of the graph. Call this in a `Context` of its own,
    because no command can be sent to a node from that context afterwards.
    """
    _tracing.set(True)
    recorder = _Recorder([*state, *arguments])
    versions = [argument._version for argument in arguments]  # noqa: SLF001 (torch's count of writes)
    # torch picks kernels that suit the examples, which are contiguous. So the graph first makes each argument so.
    for argument in arguments:
        recorder.record(Call("Tensor.contiguous", (recorder.encode(argument),), {}), argument)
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
        if argument._version != versions[at]:  # noqa: SLF001
            # The function writes to this argument, so it must not get a contiguous copy. `(x,)[0]` is x itself.
            recorder.calls[at] = Call("operator.getitem", (recorder.calls[at].args, 0), {})
    output = trees.mapped(recorder.encode, output)
    return Graph(inputs=len(state) + len(arguments), calls=tuple(recorder.calls), output=output)


def require_not_tracing() -> None:
    if _tracing.get():
        raise OperationError("The function uses a pointer or a node from outside. Pass pointers as its arguments.")


@contextmanager
def _plain_kernels() -> Iterator[None]:
    """Turn off fused kernels. They are specific to this machine's processor, and are not on the allow-list."""
    unoptimized = torch.jit._fuser.optimized_execution(False)  # noqa: SLF001
    # `mkldnn.flags` would reset the other flags too, and which there are differs between releases.
    mkldnn: Any = torch.backends.mkldnn
    was_enabled, mkldnn.enabled = mkldnn.enabled, False
    try:
        with unoptimized:
            yield
    finally:
        mkldnn.enabled = was_enabled


class _NoValues(TorchFunctionMode):
    """Refuses the ways of reading a tensor's values that run no kernel, and that `_Recorder` would miss."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if getattr(func, "__name__", "") in ("tolist", "numpy", "__array__"):
            raise ValueError(f"It calls {func.__name__}.")
        if func is torch.nn.functional.one_hot:  # torch's reads the values, and ours does not.
            func = operators.find("functional.one_hot")
        return func(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    """Records each kernel as a `Call`. Each input and each call's result has a numbered slot, as in a `Graph`."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._inputs = len(inputs)
        self._slots = {id(tensor): (Symbol("slot", at), tensor) for at, tensor in enumerate(inputs)}
        # Storages that will hold other values when the graph runs: the inputs, random draws, and what comes of them.
        self._varying = {tensor.untyped_storage() for tensor in inputs}
        # Storages of the tensors that the function closes over.
        self._outside: set[torch.UntypedStorage] = set()

    def encode(self, operand: object) -> object:
        """An operand as it stands in the graph. A tensor is its slot, and one not seen before becomes a constant."""
        if not isinstance(operand, torch.Tensor):
            return trees.to_symbol(operand)
        if id(operand) not in self._slots:
            self._outside.add(self._constant(operand).untyped_storage())
        return self._slots[id(operand)][0]

    def record(self, call: Call, result: object) -> None:
        """Add a call to the graph. If it has several results, each gets a slot of its own."""
        self.calls.append(call)
        slot = Symbol("slot", self._inputs + len(self.calls) - 1)
        if isinstance(result, torch.Tensor):
            self._slots[id(result)] = slot, result  # The tensor is kept, so that no other takes its id.
        elif isinstance(result, list | tuple):
            for position, part in enumerate(result):
                self.record(Call("operator.getitem", (slot, position), {}), part)

    def __torch_dispatch__(
        self, kernel: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if kernel is torch.ops.aten.lift_fresh.default:  # `torch.tensor([...])`
            return self._constant(kernel(*args))
        name = _REPLACEMENTS.get(str(kernel), str(kernel))
        operands = trees.tensors((args, kwargs))
        varies = any(map(self._varies, operands)) or torch.Tag.nondeterministic_seeded in kernel.tags
        needs_values = operators.depends_on_values(kernel, args, self._varies)
        writes = kernel._schema.is_mutable  # noqa: SLF001
        gives_constant = operands and not varies and not writes
        if gives_constant and (needs_values or not operators.is_allowed(name)):
            return kernel(*args, **kwargs)  # A node could not run it, but need not: the result is always the same.
        if needs_values:
            raise ValueError(f"It calls {kernel}.")
        operators.find(name)  # raises unless it is on the allow-list
        without_device = {key: value for key, value in kwargs.items() if key != "device"}
        encoded_args, encoded_kwargs = trees.mapped(self.encode, (tuple(args), without_device))
        if writes and operands[0].untyped_storage() in self._outside:
            raise OperationError("The function writes to a tensor from outside. Write to a clone, or to a buffer.")
        result = kernel(*args, **kwargs)
        self.record(Call(name, encoded_args, encoded_kwargs, grad=torch.is_grad_enabled()), result)
        if varies:
            self._varying.update(tensor.untyped_storage() for tensor in trees.tensors(result))
        return result

    def _varies(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._varying

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        self.record(Call("aten.clone.default", (tensor.detach().clone(),), {}), tensor)
        return tensor
