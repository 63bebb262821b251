"""The log of one researcher's operations on private data, which the node's owner reads before a release."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from fedmq.node.objects.secrecy import Secrecy
from fedmq.shared.errors import OperationError, PolicyError
from fedmq.shared.objects import trees
from fedmq.shared.serde.messages import Call, Graph, Symbol
from fedmq.shared.text import visible

_MAX_STEPS = 200_000
_SIGNS = {"slot": "$", "captured": "saved "}  # before the number of a graph's value
_SHOWN_ELEMENTS = 32  # of a public operand, as the node's owner sees it
_SHOWN_CHARACTERS = 2000  # of one step


class StepLog:
    """A step is an operation in which private data took part. A set of steps is an int, with a bit for each line."""

    def __init__(self, secrecy: Secrecy) -> None:
        self._secrecy = secrecy
        self._lines: list[str] = []

    def record(self, text: str) -> int:
        """Add a step to the log, and return its bit."""
        bit = self.next_bit()
        line = visible(text[:_SHOWN_CHARACTERS])
        if len(text) > _SHOWN_CHARACTERS:
            line += f" ... and {len(text) - _SHOWN_CHARACTERS:,} more characters"
        self._lines.append(line)
        return bit

    def next_bit(self) -> int:
        """The bit that the next step will get."""
        if len(self._lines) >= _MAX_STEPS:
            raise PolicyError(
                f"A researcher may run at most {_MAX_STEPS:,} operations on private data. To do more, use a plan."
            )
        return 1 << len(self._lines)

    def history(self, steps: int) -> tuple[str, ...]:
        """The lines of the log for a set of steps, oldest first."""
        bits = reversed(f"{steps:b}")
        return tuple(line for line, bit in zip(self._lines, bits, strict=False) if bit == "1")

    def describe(self, operand: object, names: Mapping[int, str]) -> str:
        """An operand as the node's owner reads it. `names` has the names of stored tensors, by Python's `id`."""
        if isinstance(operand, list | tuple):
            items = [self.describe(item, names) for item in operand[:_SHOWN_ELEMENTS]]
            if len(operand) > _SHOWN_ELEMENTS:
                items.append(f"... and {len(operand) - _SHOWN_ELEMENTS:,} more")
            return f"[{', '.join(items)}]"
        if isinstance(operand, dict):
            return self.describe([[key, item] for key, item in operand.items()], names)
        if isinstance(operand, Symbol):
            sign = _SIGNS.get(operand.kind)
            return f"{sign}{operand.value}" if sign else self.describe(operand.value, names)
        if isinstance(operand, Graph):
            calls = [self.describe(call, names) for call in operand.calls]
            return f"{{{', '.join([*calls, f'giving {self.describe(operand.output, names)}'])}}}"
        if isinstance(operand, Call):
            return f"{operand.operator}{self.describe([*operand.args, *operand.kwargs.values()], names)}"
        if isinstance(operand, torch.Tensor):
            return self._describe_tensor(operand, names.get(id(operand), "tensor"))
        return repr(operand)

    def _describe_tensor(self, tensor: torch.Tensor, name: str) -> str:
        """A public tensor's values are shown, since it could be a mask that picks one patient."""
        self._secrecy.require_traceable([tensor])
        name_and_shape = f"{name}{list(tensor.shape)}"
        if self._secrecy.taint_of([tensor]) or tensor.is_meta:
            return name_and_shape
        made_by = self._describe_history(tensor) if tensor.grad_fn else ""
        if tensor.numel() > _SHOWN_ELEMENTS:
            nonzero = int((tensor.detach() != 0).sum())
            return f"public {name_and_shape} with {nonzero:,} not 0{made_by}"
        rounded = tensor.detach().double().round(decimals=4) if tensor.is_floating_point() else tensor
        return f"public {rounded.tolist()}{made_by}"

    def _describe_history(self, tensor: torch.Tensor) -> str:
        """Public steps are not in the log, but they could pick from a private gradient that flows through them."""
        nodes: list[Any] = [tensor.grad_fn]
        for node in nodes:  # The list grows meanwhile.
            if len(nodes) <= _SHOWN_ELEMENTS:
                nodes += [source for source, _ in node.next_functions if source and source not in nodes]
        steps = [f"{node.name()}{self.describe(_saved_by(node), {})}" for node in nodes if node.next_functions]
        return f" (its gradient goes through {', '.join(steps)}{' and more' if len(nodes) > _SHOWN_ELEMENTS else ''})"


def _saved_by(node: object) -> list[object]:
    """What a step of autograd has kept for its gradient, unless a `backward` has used that up."""
    saved = []
    for name in dir(node):
        with suppress(RuntimeError, OperationError):
            saved += [getattr(node, name)] if name.startswith("_saved_") else []
    return trees.mapped(lambda value: value.detach() if isinstance(value, torch.Tensor) else value, saved)
