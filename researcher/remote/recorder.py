"""Recording the kernels that some code runs, with its gradient hooks and the `backward` of its own Functions.

torch's own tracers patch `nn.Module` for the whole process while they run. The modes here belong to one thread.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

from fedmq.researcher.remote.kind import TensorKind
from fedmq.shared.errors import OperationError
from fedmq.shared.objects import operators, trees
from fedmq.shared.serde.messages import Call, Graph, Symbol

# A node hands out no uninitialised memory, so a graph makes zeros where the function asks for an empty tensor.
_REPLACEMENTS = {
    "aten.empty.memory_format": "aten.zeros.default",
    "aten.empty_like.default": "aten.zeros_like.default",
    "aten.new_empty.default": "aten.new_zeros.default",
}
# These run no kernel, so a graph would lack them.
_READS_VALUES = ("tolist", "numpy", "__array__", "__repr__", "__format__", "__float__", "__int__", "__index__")
_READS_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__")
_READS_FLAGS = ("requires_grad.__get__", "is_leaf.__get__")
_SETS_FLAG = ("requires_grad.__set__", "requires_grad_")
_UNRECORDED = {
    "backward": "Return the loss, and call `backward` on its pointer.",
    "grad.__get__": "Pass the gradient as an argument.",
    "grad.__set__": "Set it on the pointer.",
    "data.__set__": "Change the tensor in place, with `data.copy_`.",
    "grad_fn.__get__": "A module's backward hooks do too. Use a tensor's `register_hook`.",
    "register_post_accumulate_grad_hook": "Use `register_hook`.",
}
_FROM_OUTSIDE = "The function uses a pointer or a node from outside. Pass pointers as its arguments."
SEEDED = (
    "The function seeds or restores a random generator, and a node draws from its own. Draw the numbers outside the "
    "function, and pass them as an argument."
)
_current: ContextVar["Recorder | None"] = ContextVar("fedmq recorder", default=None)


class NeedsValues(BaseException):
    """Its argument names what has asked for a tensor's values. The traced code's `except Exception` lets it pass."""


class NeedsFlags(BaseException):
    """The traced code has read `requires_grad` or `is_leaf`, and the examples do not have those of the real inputs."""


def current() -> "Recorder | None":
    """The recorder of the code that is running, if it is being traced."""
    return _current.get()


def require_not_tracing() -> None:
    if current():
        raise OperationError(_FROM_OUTSIDE)


@dataclass(frozen=True)
class _Rule:
    """Code that turns `gradients` into other gradients: a hook with its `handle`, or else a Function's `backward`."""

    key: int
    code: Callable[..., object]
    gradients: Sequence[torch.Tensor]
    handle: RemovableHandle | None = None


class Recorder(TorchDispatchMode):
    """Records each kernel as a `Call`. Each input and each call's result has a numbered slot, as in a `Graph`.

    With `has_real_flags`, the code may read `requires_grad` and `is_leaf`. The recorder of a rule has an `outer` one.
    The tensors of that one which the rule uses are `captured`.
    """

    def __init__(
        self,
        weights: Sequence[torch.Tensor],
        arguments: Sequence[torch.Tensor],
        *,
        has_real_flags: bool,
        outer: "Recorder | None" = None,
    ) -> None:
        super().__init__()
        inputs = [*weights, *arguments]
        self.has_real_flags = has_real_flags
        self.captured: list[torch.Tensor] = []
        self.draws: list[int] = outer.draws if outer else []  # the state of torch's generator before each
        # Storages that will hold other values when the graph runs: the inputs, random draws, and what comes of them.
        self.varying: set[torch.UntypedStorage] = outer.varying if outer else set()
        self.varying.update(tensor.untyped_storage() for tensor in inputs)
        self._arguments, self._inputs, self._outer = arguments, len(inputs), outer
        self._calls: list[Call] = []
        self._rules: list[_Rule] = []
        self._slots = {id(tensor): (Symbol("slot", at), tensor) for at, tensor in enumerate(inputs)}
        # Storages of the tensors that the function closes over.
        self._outside: set[torch.UntypedStorage] = set()

    def graph_of(self, function: Callable[[], object]) -> Graph:
        """Run a function of the inputs, and return its graph."""
        versions = [argument._version for argument in self._arguments]  # noqa: SLF001 (torch's count of writes)
        # torch picks kernels that suit the examples, which are contiguous. So the graph first makes each argument so.
        for argument in self._arguments:
            self._record(Call("Tensor.contiguous", (self._encode(argument),), {}), argument)
        try:
            with self._recording():
                output = function()
            for at, argument in enumerate(self._arguments):
                if argument._version != versions[at]:  # noqa: SLF001
                    # The function writes to this argument, so it must not get a contiguous copy. `(x,)[0]` is x itself.
                    self._calls[at] = Call("operator.getitem", (self._calls[at].args, 0), {})
            for rule in self._rules:
                self._define(rule)
        finally:
            for handle in filter(None, (rule.handle for rule in self._rules)):
                handle.remove()
        output = trees.mapped(self._encode, output)
        return Graph(inputs=self._inputs, calls=tuple(self._calls), output=output)

    def note_hook(self, tensor: torch.Tensor, hook: Callable[..., object], handle: RemovableHandle) -> None:
        rule = _Rule(trees.new_id(), hook, [tensor], handle)
        self._rules.append(rule)
        self._record(Call("autograd.hook", (rule.key, self._encode(tensor)), {}), None)

    def note_requires_grad(self, tensor: torch.Tensor) -> None:
        self._record(Call("Tensor.requires_grad_", (self._encode(tensor),), {}), None)

    def note_function(self, name: str, args: Sequence[object], result: object) -> None:
        """After an `autograd.Function` has run its `forward`, whose kernels were recorded without gradients."""
        outputs: list[Any] = list(result) if isinstance(result, tuple) else [result]
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            contexts = [output.grad_fn if isinstance(output, torch.Tensor) else None for output in outputs]
        differentiable = [output for output, context in zip(outputs, contexts, strict=True) if context]
        if not differentiable or not torch.is_grad_enabled():
            return
        if any(output is argument for output in differentiable for argument in args):
            raise OperationError(f"{name} changes its input in place. Have it return a new tensor.")
        context: Any = next(filter(None, contexts))

        def backward(*gradients: torch.Tensor) -> list[object]:
            given = iter(gradients)
            padded = [next(given) if own else _no_gradient(one) for one, own in zip(outputs, contexts, strict=True)]
            found = context.apply(*padded)
            found = found if isinstance(found, tuple) else (found,)
            if len(found) < len(args):
                raise OperationError(f"The backward of {name} must return a gradient, or None, for each argument.")
            return [gradient for gradient, one in zip(found, args, strict=False) if isinstance(one, torch.Tensor)]

        rule = _Rule(trees.new_id(), backward, differentiable)
        self._rules.append(rule)
        inputs = [argument for argument in args if isinstance(argument, torch.Tensor)]
        operands = trees.mapped(self._encode, (inputs, differentiable))
        self._record(Call("autograd.function", (rule.key, *operands), {}), differentiable)

    def _define(self, rule: _Rule) -> None:
        """A rule is traced last, so that it sees the function's variables as `backward` would."""
        if rule.handle and rule.handle.id not in (rule.handle.hooks_dict_ref() or ()):
            return
        gradients = [torch.ones_like(like) for like in rule.gradients]
        inner = Recorder((), gradients, has_real_flags=self.has_real_flags, outer=self)
        with torch.no_grad():
            graph = inner.graph_of(lambda: rule.code(*gradients))
        self._record(Call("autograd.define", (rule.key, graph, trees.mapped(self._encode, inner.captured)), {}), None)

    def __torch_dispatch__(
        self, kernel: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if kernel is torch.ops.aten.lift_fresh.default:  # `torch.tensor([...])`
            return self._constant(kernel(*args))
        name = _REPLACEMENTS.get(str(kernel), str(kernel))
        operands = trees.tensors((args, kwargs))
        may_draw = torch.Tag.nondeterministic_seeded in kernel.tags
        varies = may_draw or any(map(self.varies, operands))
        needs_values = operators.depends_on_values(kernel, args, self.varies)
        writes = kernel._schema.is_mutable  # noqa: SLF001
        gives_constant = operands and not varies and not writes
        if gives_constant and (needs_values or not operators.is_allowed(name)):
            return kernel(*args, **kwargs)  # A node could not run it, but need not: the result is always the same.
        if needs_values:
            raise NeedsValues(kernel)
        operators.find(name)  # raises unless it is on the allow-list
        if trees.instances((args, kwargs), torch.Generator):
            raise OperationError(SEEDED)
        without_device = {key: value for key, value in kwargs.items() if key != "device"}
        encoded_args, encoded_kwargs = trees.mapped(self._encode, (tuple(args), without_device))
        if writes and operands[0].untyped_storage() in self._outside:
            raise OperationError("The function writes to a tensor from outside. Write to a clone, or to a buffer.")
        with self._noting_a_draw() if may_draw else nullcontext():
            result = kernel(*args, **kwargs)
        self._record(Call(name, encoded_args, encoded_kwargs, grad=torch.is_grad_enabled()), result)
        if varies:
            self.varying.update(tensor.untyped_storage() for tensor in trees.tensors(result))
        return result

    def varies(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self.varying

    @contextmanager
    def _noting_a_draw(self) -> Iterator[None]:
        before = _generator_state()
        yield
        if _generator_state() != before:  # Attention without dropout draws nothing.
            self.draws.append(before)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with _plain_kernels(), _WithoutKernels(self), self:
                yield
        finally:
            _current.reset(token)

    def _encode(self, operand: object) -> object:
        """An operand as it stands in the graph. A tensor is its slot, and one not seen before becomes a constant."""
        if not isinstance(operand, torch.Tensor):
            return trees.to_symbol(operand)
        if id(operand) in self._slots:
            return self._slots[id(operand)][0]
        if isinstance(operand, TensorKind):
            raise OperationError(_FROM_OUTSIDE)
        if not self.varies(operand):
            self._outside.add(self._constant(operand).untyped_storage())
        elif self._outer:
            self._slots[id(operand)] = Symbol("captured", len(self.captured)), operand
            self.captured.append(operand)
        else:
            raise OperationError("The function makes a tensor of another class from its inputs. Use plain tensors.")
        return self._slots[id(operand)][0]

    def _record(self, call: Call, result: object) -> None:
        """Add a call to the graph. If it has several results, each gets a slot of its own."""
        self._calls.append(call)
        slot = Symbol("slot", self._inputs + len(self._calls) - 1)
        if isinstance(result, torch.Tensor):
            self._slots[id(result)] = slot, result  # The tensor is kept, so that no other takes its id.
        elif isinstance(result, list | tuple):
            for position, part in enumerate(result):
                self._record(Call("operator.getitem", (slot, position), {}), part)

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        """It keeps `requires_grad`, by which the node knows to refuse a gradient for it."""
        copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        self._record(Call("aten.clone.default", (copy,), {}), tensor)
        return tensor


def _generator_state() -> int:
    return hash(torch.get_rng_state().numpy().tobytes())


def _in_lists(name: str, args: Sequence[object], kwargs: Mapping[str, object] | None) -> list[torch.Tensor]:
    """The tensors that torch would read as numbers, to make one tensor of a list of them."""
    operands = [*args, *(kwargs or {}).values()]
    if name.endswith("item__") and isinstance(args[1], tuple):  # That tuple has an index for each axis.
        operands[1:2] = args[1]
    return trees.tensors([operand for operand in operands if isinstance(operand, list | tuple)])


def _no_gradient(output: object) -> torch.Tensor | None:
    """What torch gives a `backward` for an output that has no gradient."""
    return torch.zeros_like(output) if isinstance(output, torch.Tensor) else None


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


class _WithoutKernels(TorchFunctionMode):
    """Notes or refuses what runs no kernel, and what the `recorder` would therefore miss."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = f"{getattr(func.__self__, '__name__', '')}.{name}"
        if name in _READS_VALUES and self._recorder.varies(args[0]):
            raise NeedsValues(name)
        if name in _READS_LISTS and any(map(self._recorder.varies, _in_lists(name, args, kwargs))):
            raise NeedsValues(f"{name} with a list of tensors, where `torch.stack` would do")
        if name in _READS_FLAGS and not self._recorder.has_real_flags and self._recorder.varies(args[0]):
            raise NeedsFlags
        if name in _SETS_FLAG and False in (*args[1:], *(kwargs or {}).values()):
            raise OperationError("The function freezes a tensor. Use `detach()`, or freeze it through its pointer.")
        if name in _UNRECORDED:
            used = name.replace(".__get__", "").replace(".__set__", " =")
            raise OperationError(f"The function uses `{used}`, which cannot run on a node. {_UNRECORDED[name]}")
        if func is torch.nn.functional.one_hot:  # torch's reads the values, and ours does not.
            func = operators.find("functional.one_hot")
        result = func(*args, **kwargs or {})
        if func is torch.Tensor.register_hook:
            self._recorder.note_hook(args[0], args[1], result)
        if name in _SETS_FLAG:
            self._recorder.note_requires_grad(args[0])
        return result
