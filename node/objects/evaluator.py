"""Carrying out one allow-listed operator or graph, with the guards on private data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fedmq.node.objects import kernel_safety
from fedmq.node.objects.gradient_rules import GradientRules, Rule, severed
from fedmq.node.objects.secrecy import DEPENDS_ON_VALUES, Secrecy, Taint
from fedmq.node.objects.step_log import StepLog
from fedmq.shared.errors import OperationError, PolicyError, ProtocolError, require
from fedmq.shared.objects import operators, trees
from fedmq.shared.serde.messages import Graph, Reference, Symbol

_INDEXING = ("operator.getitem", "operator.setitem", "aten.index.Tensor")
# Operators that start with these skip the dry run. They read no values, and need the real tensor's graph or gradient.
_NO_DRY_RUN = ("Tensor.backward", "get.", "set.")


class Evaluator:
    """Runs operators for one researcher. A set of `steps` is as in its `log`."""

    def __init__(self, device: str) -> None:
        self.secrecy = Secrecy()
        self.log = StepLog(self.secrecy)
        self.rules_run: list[str] = []  # by the call that is under way, as its line in the log describes them
        self._rules = GradientRules()
        self._devices = {"cpu", "meta", torch.device(device).type}

    def require_device(self, tree: object) -> None:
        """Raise unless every tensor in `tree` is on a device that the node's policy allows."""
        for tensor in trees.tensors(tree):
            if tensor.device.type not in self._devices:
                raise PolicyError(f"This node's policy does not allow the device {tensor.device}.")

    def apply(self, name: str, args: tuple[object, ...], kwargs: dict[str, object], steps: int) -> object:
        """Run the operator `name`. `steps` are those that led to the operands, and the bit that this one will get."""
        self.secrecy.current = Taint(steps)
        self.secrecy.require_traceable(trees.tensors((args, kwargs)))
        if name.startswith("autograd."):
            return self._rules.carry_out(name, args, steps, self._run_rule)
        out = kwargs.pop("out", None)
        private = self.secrecy.in_use and self.secrecy.taint_of(trees.tensors((args, kwargs)))
        function = operators.find(name)
        if not isinstance(operators.written(name, args, kwargs), torch.Tensor | None):
            raise OperationError("Only a tensor can be changed in place. Put a new list or dict instead.")
        kernel_safety.require_fitting_sizes(name, args, kwargs)
        if private:
            self._dry_run(name, function, args, kwargs)
        with self.secrecy.watching(), kernel_safety.saving_copies_of_indices():
            if operators.changes_gradients(name):  # Its second operand is a gradient.
                args = (*args[:1], *trees.mapped(self._with_own_history, args[1:2]), *args[2:])
                if "gradient" in kwargs:
                    kwargs["gradient"] = trees.mapped(self._with_own_history, kwargs["gradient"])
            result = function(*args, **kwargs)
            if out is not None:
                result = _write_into(out, result)
        if self.secrecy.current.poison:  # The kernel that failed may have been a check, with no output of its own.
            self.secrecy.mark(trees.tensors(result), self.secrecy.current)
        self.require_device(result)
        require(not private or _only_tensors(name, result), f"{name} gave something other than tensors.")
        return result

    def run_graph(
        self, graph: Graph, inputs: Sequence[object], steps: int, captured: Sequence[torch.Tensor] = ()
    ) -> object:
        """Run a traced function, or a rule with the tensors that it has `captured`."""
        require(len(inputs) == graph.inputs, f"The function takes {graph.inputs} tensors, not {len(inputs)}.")
        values: dict[str, Any] = {"slot": list(inputs), "captured": captured}

        def operand(leaf: object) -> object:
            if isinstance(leaf, Symbol) and leaf.kind in values:
                return values[leaf.kind][leaf.value]
            require(not isinstance(leaf, Reference), "A graph points to an object that is not among its inputs.")
            if isinstance(leaf, torch.Tensor):  # A copy, so that nothing private is ever written into the graph itself.
                leaf = leaf.detach().clone().requires_grad_(leaf.requires_grad)
            return local_operand(leaf)

        for call in graph.calls:
            args, kwargs = trees.mapped(operand, (call.args, call.kwargs))
            with torch.set_grad_enabled(call.grad and torch.is_grad_enabled()):
                values["slot"].append(self.apply(call.operator, args, kwargs, steps))
        return trees.mapped(operand, graph.output)

    def _run_rule(self, rule: Rule, gradients: Sequence[torch.Tensor]) -> object:
        """Run a hook or a Function's `backward`, as a part of the `backward` that is under way."""
        if rule.graph is None:
            raise ProtocolError("An autograd.Function has come without its `backward`.")
        if self.secrecy.in_use:
            self.rules_run.append(
                f"{self.log.describe(rule.graph, {})} with saved {self.log.describe(rule.captured, {})}"
            )
        outer = self.secrecy.current | Taint(rule.steps)
        try:
            output = self.run_graph(rule.graph, gradients, outer.steps, rule.captured)
            self.secrecy.current |= outer
            return trees.mapped(self._with_own_history, output)
        finally:
            self.secrecy.current |= outer

    def _with_own_history(self, gradient: object) -> object:
        """A view has the history of its whole storage. As a gradient it must also have the steps that picked it."""
        if isinstance(gradient, torch.Tensor) and self.secrecy.taint_of([gradient]):
            return gradient.clone()
        return gradient

    def _dry_run(
        self, name: str, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        """Run an operator on the meta device, and refuse it if it needs values.

        Some of torch's code reads values before any kernel runs, where `Secrecy` cannot see it. On the meta device
        there are no values, so such code fails.
        """
        if name.startswith(_NO_DRY_RUN) or _picks_from_container(name, args):
            return
        if _indexes_with_list_of_tensors(name, args) or name.removeprefix("torch.") in operators.FACTORIES:
            raise PolicyError(DEPENDS_ON_VALUES.format(name))
        # A public mask keeps its values, since the result's shape depends on them.
        indices = trees.tensors(args[1]) if name in _INDEXING else []
        public_masks = {id(one) for one in indices if one.dtype == torch.bool and not self.secrecy.taint_of([one])}

        def to_meta(operand: object) -> object:
            if isinstance(operand, torch.Tensor) and id(operand) not in public_masks:
                return torch.empty_strided(operand.shape, operand.stride(), dtype=operand.dtype, device="meta")
            return "meta" if isinstance(operand, torch.device) else operand

        try:
            function(*trees.mapped(to_meta, args), **trees.mapped(to_meta, kwargs))
        except (RuntimeError, TypeError, ValueError) as error:
            if _failed_for_lack_of_values(error):
                raise PolicyError(DEPENDS_ON_VALUES.format(name)) from None
            raise


def local_operand(leaf: object) -> object:
    """The value of an operand that has come with its call."""
    if isinstance(leaf, torch.Tensor):
        return severed(leaf)
    if isinstance(leaf, np.ndarray):
        # A copy, since two storages over one array would not share their taint.
        return torch.from_numpy(leaf.astype(leaf.dtype.newbyteorder("="), copy=True))
    return trees.from_symbol(leaf) if isinstance(leaf, Symbol) else leaf


def _picks_from_container(name: str, args: tuple[object, ...]) -> bool:
    """Whether a list or dict is indexed by a plain key, which reads no tensor."""
    return name in _INDEXING and not isinstance(args[0], torch.Tensor) and isinstance(args[1], int | str | slice)


def _indexes_with_list_of_tensors(name: str, args: tuple[object, ...]) -> bool:
    """Whether this is like `x[[i, j]]` with tensors i and j, whose values torch reads to build the index."""
    if name not in _INDEXING or not name.startswith("operator."):
        return False
    indices = args[1] if isinstance(args[1], tuple) else [args[1]]
    return any(isinstance(index, list | tuple) and trees.tensors(index) for index in indices)


def _failed_for_lack_of_values(error: Exception) -> bool:
    """torch has no class of error for reading a meta tensor, so this goes by its messages."""
    message = str(error).lower()
    return isinstance(error, NotImplementedError) or "meta" in message or "data is not allocated" in message


def _only_tensors(name: str, result: object) -> bool:
    """Whether a result holds no Python value that could come from the data. Attributes such as `is_leaf` cannot."""
    return name.startswith("get.") or all(x is None or isinstance(x, torch.Tensor) for x in trees.leaves(result))


def _write_into(out: object, result: object) -> object:
    """Copy a result into `out`. torch's own `out=` resizes first, and a failure then leaves old memory to be read."""
    targets = trees.tensors(out)
    values = trees.tensors(result)
    fits = len(targets) == len(values) and all(
        torch.can_cast(value.dtype, target.dtype) and (target.shape == value.shape or not target.numel())
        for target, value in zip(targets, values, strict=True)
    )
    if not fits:
        raise OperationError("`out` does not fit the result, in its number of tensors, their shapes or dtypes.")
    copies = [value.clone() for value in values]  # A value may share its memory with a target.
    for target, value in zip(targets, copies, strict=True):
        if target.shape != value.shape:
            target.set_(torch.zeros(value.shape, dtype=target.dtype, device=target.device))  # type: ignore[call-overload]
        target.copy_(value)
    return out
