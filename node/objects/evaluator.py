"""Carrying out one allow-listed operator or graph, and noting every step that private data takes part in."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch

from fedmq.node.objects.secrecy import DEPENDS_ON_VALUES, Secrecy, Taint
from fedmq.shared.errors import OperationError, PolicyError, require
from fedmq.shared.objects import operators, trees
from fedmq.shared.serde.messages import Call, Graph, Symbol
from fedmq.shared.text import visible

_MAX_STEPS = 200_000
_INDEXING = ("operator.getitem", "operator.setitem", "aten.index.Tensor")
_NO_PASS = ("Tensor.backward", "get.", "set.")  # These read no values, and need the real tensor's graph or gradient.
_SHOWN = 32  # elements of a public operand that the owner sees
_LINE = 2000  # characters of one step


class Evaluator:
    def __init__(self, device: str) -> None:
        self.secrecy, self.log = Secrecy(), list[str]()
        self._devices = {"cpu", "meta", torch.device(device).type}

    def step(self, text: str) -> int:
        """Note a step, and return its bit."""
        bit = self.next_bit()
        self.log.append(visible(text[:_LINE]) + f" ... and {len(text) - _LINE:,} more characters" * (len(text) > _LINE))
        return bit

    def next_bit(self) -> int:
        if len(self.log) >= _MAX_STEPS:
            raise PolicyError(f"A researcher has at most {_MAX_STEPS:,} operations on private data. Use a plan.")
        return 1 << len(self.log)

    def history(self, steps: int) -> tuple[str, ...]:
        return tuple(text for text, bit in zip(self.log, reversed(f"{steps:b}"), strict=False) if bit == "1")

    def spell(self, operand: Any, names: Mapping[int, str]) -> str:
        """An operand for the owner. A public one is shown, since it could be a mask that picks one patient."""
        if isinstance(operand, list | tuple):
            rest = [f"... and {len(operand) - _SHOWN:,} more"] * (len(operand) > _SHOWN)
            return f"[{', '.join([*(self.spell(item, names) for item in operand[:_SHOWN]), *rest])}]"
        if isinstance(operand, Symbol):
            return f"${operand.value}" if operand.kind == "slot" else self.spell(operand.value, names)
        if isinstance(operand, Call):
            return f"{operand.operator}{self.spell([*operand.args, *operand.kwargs.values()], names)}"
        if not isinstance(operand, torch.Tensor):
            return repr(operand)
        outline = f"{names.get(id(operand), 'tensor')}{list(operand.shape)}"
        if self.secrecy.of([operand]) or operand.is_meta:
            return outline
        if operand.numel() > _SHOWN:
            return f"public {outline} with {int((operand.detach() != 0).sum()):,} not 0"
        return f"public {(operand.double().round(decimals=4) if operand.is_floating_point() else operand).tolist()}"

    def require_device(self, value: Any) -> None:
        for tensor in trees.tensors(value):
            if tensor.device.type not in self._devices:
                raise PolicyError(f"This node's policy does not allow the device {tensor.device}.")

    def apply(self, name: str, args: Any, kwargs: dict[str, Any], steps: int) -> Any:
        """`steps` are those behind the operands, with the bit that this one will get."""
        self.secrecy.current = Taint(steps)
        out = kwargs.pop("out", None)
        private = self.secrecy.in_use and self.secrecy.of(trees.tensors((args, kwargs)))
        function = operators.find(name)
        if (operators.writes_first(name) or name == "operator.setitem") and not isinstance(args[0], torch.Tensor):
            raise OperationError("Only a tensor can be changed in place. Put a new list or dict instead.")
        if private:
            self._without_data(name, function, args, kwargs)
        with self.secrecy if self.secrecy.in_use else nullcontext():
            result = function(*args, **kwargs)
            if out is not None:
                result = _write_into(out, result)
        if self.secrecy.current.poison:  # The kernel that failed may have been a check, with no output of its own.
            self.secrecy.mark(trees.tensors(result), self.secrecy.current)
        self.require_device(result)
        require(not private or _only_tensors(name, result), f"{name} gave something other than tensors.")
        return result

    def run(self, graph: Graph, inputs: list[Any], resolve: Any, steps: int) -> Any:
        require(len(inputs) == graph.inputs, f"The function takes {graph.inputs} tensors, not {len(inputs)}.")
        slots = list(inputs)

        def operand(leaf: Any) -> Any:
            return slots[leaf.value] if isinstance(leaf, Symbol) and leaf.kind == "slot" else resolve(leaf)

        for call in graph.calls:
            args, kwargs = trees.mapped(operand, (call.args, call.kwargs))
            with torch.set_grad_enabled(call.grad and torch.is_grad_enabled()):
                slots.append(self.apply(call.operator, args, kwargs, steps))
        return trees.mapped(operand, graph.output)

    def _without_data(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Some of torch's code reads values before any kernel runs. On the meta device there are none to read."""
        if name.startswith(_NO_PASS) or (
            name in _INDEXING and not isinstance(args[0], torch.Tensor) and _plain(args[1])
        ):
            return
        indices = args[1] if name in _INDEXING and isinstance(args[1], tuple) else args[1:2]
        nested = name.startswith("operator.") and name in _INDEXING and any(map(_holds_tensors, indices))
        if nested or name.removeprefix("torch.") in operators.FACTORIES:
            raise PolicyError(DEPENDS_ON_VALUES.format(name))
        masks = {id(t) for t in trees.tensors(args[1]) if not self.secrecy.of([t])} if name in _INDEXING else set()

        def to_meta(operand: Any) -> Any:
            if isinstance(operand, torch.Tensor) and not (id(operand) in masks and operand.dtype == torch.bool):
                return torch.empty_strided(operand.shape, operand.stride(), dtype=operand.dtype, device="meta")
            return "meta" if isinstance(operand, torch.device) else operand

        try:
            function(*trees.mapped(to_meta, args), **trees.mapped(to_meta, kwargs))
        except (RuntimeError, TypeError, ValueError) as error:
            words = str(error).lower()
            if isinstance(error, NotImplementedError) or "meta" in words or "data is not allocated" in words:
                raise PolicyError(DEPENDS_ON_VALUES.format(name)) from None
            raise


def _plain(index: Any) -> bool:
    return isinstance(index, int | str | slice)


def _holds_tensors(index: Any) -> bool:
    return isinstance(index, list | tuple) and bool(trees.tensors(index))


def _only_tensors(name: str, result: Any) -> bool:
    return name.startswith("get.") or all(x is None or isinstance(x, torch.Tensor) for x in trees.leaves(result))


def _write_into(out: Any, result: Any) -> Any:
    """torch's own `out=` resizes first, and a failure after that would leave old memory to be read."""
    targets, values = trees.tensors(out), trees.tensors(result)
    if len(targets) != len(values) or not all(
        map(torch.can_cast, *([t.dtype for t in ts] for ts in (values, targets)))
    ):
        raise OperationError("`out` does not fit the result, in its number of tensors or in their dtypes.")
    for target, value in zip(targets, [value.clone() for value in values], strict=True):
        (target if target.shape == value.shape else target.resize_(value.shape).zero_()).copy_(value)
    return out
