"""A researcher's gradient hooks and own `autograd.Function`s. Each is a graph, which runs during `backward`.

A rule is first attached to tensors under a key, and then defined. It lives as long as torch's autograd holds it.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from fedmq.shared.errors import OperationError, ProtocolError
from fedmq.shared.objects import trees
from fedmq.shared.serde.messages import Graph

_SEVERED = (
    "The gradient would have to reach a tensor that is not on this node, such as a local layer's weight or a result "
    "that was moved here. Train `node.put(module)`, or leave that tensor out: `detach()` it, or freeze its layer with "
    "`requires_grad_(False)`."
)


@dataclass(eq=False)
class Rule:
    """`captured` has the tensors that its graph uses besides the gradients, and `steps` those that led to them."""

    graph: Graph | None = None
    captured: Sequence[torch.Tensor] = ()
    steps: int = 0
    versions: list[int] = field(default_factory=list)


_Run = Callable[[Rule, Sequence[torch.Tensor]], Any]


class GradientRules:
    def __init__(self) -> None:
        self._rules: weakref.WeakValueDictionary[int, Rule] = weakref.WeakValueDictionary()

    def carry_out(self, operator: str, args: tuple[object, ...], steps: int, run: _Run) -> object:
        """`run` applies a rule's graph to gradients."""
        match operator, args:
            case "autograd.hook", (int(key), torch.Tensor() as tensor):
                if tensor.requires_grad:
                    rule = self._rules[key] = Rule()
                    tensor.register_hook(lambda gradient: run(rule, [gradient]) if rule.graph else None)
            case "autograd.function", (int(key), list(inputs), list(outputs)):
                rule = self._rules[key] = Rule()
                return _WithRule.apply(rule, run, outputs, *inputs)
            case "autograd.define", (int(key), Graph() | None as graph, list(captured)):
                if attached := self._rules.get(key):
                    attached.graph, attached.steps = graph, steps
                    attached.captured = [tensor.detach() for tensor in captured]  # or it would hold its own holder
                    attached.versions = _versions(attached)
            case "autograd.sever", (tree,):
                for tensor in trees.tensors(tree):
                    severed(tensor)
            case _:
                raise ProtocolError("A command on gradients is unknown or malformed.")
        return None


def severed(tensor: torch.Tensor) -> torch.Tensor:
    """Refuse any gradient for a copy of a tensor whose original, which wants that gradient, is elsewhere."""
    if tensor.requires_grad:
        tensor.register_hook(_refuse)
    return tensor


def _refuse(gradient: torch.Tensor) -> NoReturn:
    raise OperationError(_SEVERED)


def _versions(rule: Rule) -> list[int]:
    return [tensor._version for tensor in rule.captured]  # noqa: SLF001 (torch's count of writes)


class _WithRule(torch.autograd.Function):
    """Gives outputs that are already computed a history, in which a rule leads back to the inputs."""

    @staticmethod
    def forward(
        context: Any, rule: Rule, run: _Run, outputs: list[torch.Tensor], *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        context.rule, context.run = rule, run
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise OperationError("An own autograd.Function has no second derivative on a node. Drop `create_graph`.")
        if _versions(context.rule) != context.rule.versions:
            raise OperationError("A tensor that an autograd.Function has saved was changed in place. Change a clone.")
        return (None, None, None, *context.run(context.rule, gradients))
