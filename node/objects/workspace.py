"""The handlers for commands on one researcher's objects. A node's worker and a `VirtualNode` run the same ones."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fedmq.node.objects.evaluator import Evaluator, local_operand
from fedmq.node.objects.handover import Handover
from fedmq.node.objects.rows import Rows
from fedmq.node.objects.secrecy import Taint
from fedmq.node.objects.store import ObjectStore, StoredObject
from fedmq.shared.errors import FedmqError, OperationError, ProtocolError, require
from fedmq.shared.objects import operators, trees
from fedmq.shared.serde.messages import (
    Call,
    DatasetHandle,
    Disclose,
    Disclosure,
    Failure,
    Graph,
    ObjectCommand,
    ObjectMessage,
    ObjectRequestMessage,
    Reference,
    Search,
)


@dataclass(frozen=True)
class Outcome:
    """What a command gave. After a `failure`, `tree` has the results of the calls that came before it.

    A `disclosure` comes with the value that is `withheld` until the owner has approved it. `outdated` has the tokens of
    earlier ones whose objects have been changed or deleted.
    """

    tree: Any = None
    failure: Failure | None = None
    disclosure: Disclosure | None = None
    withheld: ObjectMessage | None = None
    outdated: tuple[str, ...] = ()


class Workspace:
    """One researcher's objects on the node named `node`, and the operations on them."""

    def __init__(self, node: str, researcher: str, device: str = "cpu") -> None:
        self.node = node
        self.store = ObjectStore(researcher)
        self._evaluator = Evaluator(device)
        self._secrecy = self._evaluator.secrecy
        self._handover = Handover(self.store, self._evaluator)
        self._datasets: Mapping[str, Rows] = {}

    def handle(self, command: ObjectCommand, payload: object, datasets: Mapping[str, Rows]) -> Outcome:
        """Carry out a command. `payload` lists its calls and objects, and `datasets` are those that it may read."""
        self._datasets = datasets
        self.store.quota = command.quota
        self.store.lease = command.lease
        self.store.expire()
        for id in command.remote.freed:
            self.store.remove(id)
        self._handover.forget_freed()
        outcome = self._act(command, payload)
        return replace(outcome, outdated=self._handover.take_outdated())

    @property
    def disclosed(self) -> Mapping[str, int]:
        """By its token, each object whose release was asked for, while it is unchanged and has not been fetched."""
        return self._handover.disclosed

    def _act(self, command: ObjectCommand, payload: object) -> Outcome:
        results: list[object] = []
        try:
            match command.remote.action:
                case ObjectRequestMessage(id):
                    return Outcome(self._handover.copy(id, command.requesters, command.released))
                case Search(tags):
                    return Outcome(self._search(tags, command.requesters))
                case Disclose(id):
                    disclosure, value = self._handover.disclose(id)
                    return Outcome(disclosure=disclosure, withheld=value)
            if not isinstance(payload, list):
                raise ProtocolError("A command's payload must be a list of calls and objects.")
            for item in payload:
                results.append(self._call(item) if isinstance(item, Call) else self.put(item))
        except FedmqError as error:
            return Outcome(results, Failure.of(error))
        except Exception as error:  # Safe to report: `Secrecy` has caught any that could depend on private values.
            return Outcome(results, Failure(OperationError.__name__, f"{type(error).__name__}: {error}"[:2000]))
        return Outcome(results)

    def put(self, message: ObjectMessage, private: bool = False) -> Reference:
        """Store a message's object. Inside it, a pointer to one of this node's objects becomes that object."""
        require(isinstance(message, ObjectMessage), "A command holds something that is neither object nor call.")
        id = trees.new_id() if message.id is None else message.id
        value = message.object
        stored = StoredObject(
            value,
            name=message.name,
            attrs=message.attrs,
            tags=message.tags,
            description=message.description,
            readers=message.readers,
            is_array=isinstance(value, np.ndarray),
            reports_gradient=isinstance(value, torch.Tensor),
        )
        if not isinstance(value, torch.Tensor):
            stored.steps = self._steps_behind(value)
            stored.value = trees.mapped(self._content, value)
        if private:
            stored.steps = self._evaluator.log.record(f"{message.name or 'tensor'} = a private object of the owner's")
            self._secrecy.mark(trees.tensors(stored.value), Taint(stored.steps, has_single_values=True))
        self.store.put(id, stored)
        return self._reference(id, stored.value)

    # Operands.

    def _resolve(self, leaf: object) -> object:
        """The value that an operand stands for."""
        if not isinstance(leaf, Reference):
            return local_operand(leaf)
        if leaf.location != self.node:
            raise OperationError(f"An operand lies on {leaf.location}. Move it here first.")
        return self.store.get(leaf.id_at_location).value

    def _content(self, leaf: object) -> object:
        """The value of a part of an object that is put. A pointer to another node stays as it is."""
        is_foreign = isinstance(leaf, Reference) and leaf.location != self.node
        return leaf if is_foreign or isinstance(leaf, torch.Tensor) else self._resolve(leaf)

    def _referenced(self, tree: object) -> list[StoredObject]:
        """The objects on this node that the pointers in `tree` point to."""
        references = trees.instances(tree, Reference)
        return [self.store.get(one.id_at_location) for one in references if one.location == self.node]

    def _steps_behind(self, tree: object) -> int:
        """The steps that led to any of the objects that `tree` points to."""
        steps = 0
        for stored in self._referenced(tree):
            steps |= stored.steps
        return steps

    # Calls.

    def _call(self, call: Call) -> object:
        """Carry out a call, and record it as a step if private data took part. Tensors return as references."""
        secrecy = self._secrecy
        args, kwargs = trees.mapped(self._resolve, (call.args, call.kwargs))
        steps = self._steps_behind((call.args, call.kwargs)) if secrecy.in_use else 0
        # The call is described before it runs, since it may change its operands.
        may_be_private = secrecy.in_use or call.operator.startswith("dataset.")
        description = self._describe_call(call, args, kwargs) if may_be_private else ""
        steps |= self._evaluator.log.next_bit()
        secrecy.touched = False
        self._evaluator.rules_run.clear()
        gradients = self._gradients() if operators.changes_gradients(call.operator) else None
        try:
            with torch.set_grad_enabled(call.grad):
                result = self._carry_out(call.operator, args, kwargs, steps)
            if secrecy.in_use and secrecy.taint_of(trees.tensors(result)):
                secrecy.touched = True
        finally:  # A graph may fail after some of its kernels have written.
            if secrecy.touched:
                self._evaluator.log.record(description + self._describe_rules())
        if gradients is not None:
            return self._store_new_gradients(gradients)
        if isinstance(operators.returned(call.operator, call.args, call.kwargs), Reference):
            return self._reference(call.result, result)
        return self._store_result(call, result, steps if secrecy.touched else 0)

    def _gradients(self) -> dict[int, torch.Tensor | None]:
        """The gradient of each tensor that was put here, by the tensor's id."""
        return {id: stored.value.grad if stored.value.is_leaf else None for id, stored in self.store.reporting()}

    def _store_new_gradients(self, before: Mapping[int, torch.Tensor | None]) -> dict[int, Reference | None]:
        """Those that have become other objects, so that a researcher's optimizer need not ask for each."""
        changed: dict[int, Reference | None] = {}
        for id, gradient in self._gradients().items():
            if gradient is not before[id] and gradient is None:
                changed[id] = None
            elif gradient is not before[id]:
                owner, own_id = self.store.get(id), trees.new_id()
                self.store.put(own_id, StoredObject(gradient, f"{owner.name}.grad", owner.attrs))
                changed[id] = self._reference(own_id, gradient)
        return changed

    def _store_result(self, call: Call, result: object, steps: int) -> object:
        """Store each tensor of a result, under the ids from `call.result` upwards, and replace it by a reference."""
        positions = itertools.count()

        def store(leaf: object) -> object:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            position = next(positions)
            id = call.result + position
            name = f"{call.name}.{position}" if position else call.name
            self.store.put(id, StoredObject(leaf, name, call.attrs, steps=steps))
            return self._reference(id, leaf)

        return trees.mapped(store, result)

    def _carry_out(self, operator: str, args: tuple[object, ...], kwargs: dict[str, object], steps: int) -> object:
        match operator, args:
            case "object.delete", (int(id),):
                self.store.get(id)  # raises if there is no such object
                self.store.remove(id)
                return None
            case "object.allow", (int(id), str(reader)):
                stored = self.store.get(id)
                stored.readers = (*stored.readers, reader)
                return None
            case "object.label", (int(id), tuple(tags), str(description)) if all(isinstance(tag, str) for tag in tags):
                stored = self.store.get(id)
                stored.tags = tags
                stored.description = description
                return None
            case "object.place", (int(id), torch.device() as device):
                return self._place(id, device)
            case "random.ring", (tuple(shape),) if all(isinstance(size, int) for size in shape):
                return _random_integers(shape)
            case "graph.run", (Graph() as graph, list(inputs), _):
                return self._evaluator.run_graph(graph, inputs, steps)
            case _, (DatasetHandle() as handle, *rest) if handle.name in self._datasets:
                return self._from_dataset(operator, handle, rest, steps)
        return self._evaluator.apply(operator, args, kwargs, steps)

    def _place(self, id: int, device: torch.device) -> Reference:
        """Move the tensors of a stored object to a device."""
        stored = self.store.get(id)
        require(not self._handover.taint_of(stored), "To put a private object on another device, use `to`.")
        self._evaluator.require_device(torch.empty(0, device=device))
        stored.value = trees.mapped(lambda leaf: _placed(leaf, device), stored.value)
        return self._reference(id, stored.value)

    def _from_dataset(self, operator: str, handle: DatasetHandle, args: Sequence[object], steps: int) -> object:
        """Describe or read a dataset. Rows are chosen by public numbers, and whatever is read is private."""
        rows = self._datasets[handle.name]
        match operator, args:
            case "dataset.describe", []:
                return rows.describe(handle)
            case "dataset.read", [int() | str() | slice() as index]:
                read = rows.read(handle, index)
            case "dataset.read", [list(numbers)] if all(isinstance(number, int) for number in numbers):
                read = rows.read(handle, numbers)
            case _:
                raise ProtocolError("A dataset is indexed by integers, a slice or the name of a column.")
        self._secrecy.mark(trees.tensors(read.tensors), Taint(steps, read.problem, has_single_values=True))
        self._handover.note_read(handle.name, rows.listing.rows, self._evaluator.log.next_bit())
        return read.tensors

    def _describe_call(self, call: Call, args: tuple[object, ...], kwargs: Mapping[str, object]) -> str:
        """A call as the node's owner reads it, such as "mean_0 = Tensor.mean(read_0[3])"."""
        names = {id(stored.value): stored.name for stored in self._referenced((call.args, call.kwargs))}
        words = []
        match args:
            case (Graph() as graph, list(inputs), _):
                operands = [*inputs, graph]
            case (DatasetHandle() as handle, *rest):
                words.append(f"dataset {handle.name}")
                operands = rest
                if not (rest and isinstance(rest[0], str)):
                    words.append(f"columns {self._evaluator.log.describe(handle.features, names)}")
                if handle.target:
                    words.append(f"target {handle.target!r}")
                if handle.classes:
                    words.append(f"classes {self._evaluator.log.describe(handle.classes, names)}")
            case _:
                operands = list(args)
        words += [self._evaluator.log.describe(operand, names) for operand in operands]
        words += [f"{key}={self._evaluator.log.describe(operand, names)}" for key, operand in kwargs.items()]
        text = f"{call.operator}({', '.join(words)})"
        return f"{call.name} = {text}" if call.name else text

    def _describe_rules(self) -> str:
        """The researcher's own code that has run within a call."""
        rules = self._evaluator.rules_run
        return f", with gradients changed by {', '.join(rules)}" if rules else ""

    # What leaves the workspace.

    def _reference(self, id: int, value: object) -> Reference:
        has_history = any(tensor.grad_fn for tensor in trees.tensors(value))
        if not isinstance(value, torch.Tensor) or value.is_nested:
            return Reference(id, self.node, has_history=has_history)
        return Reference(
            id,
            self.node,
            shape=value.shape,
            dtype=str(value.dtype).removeprefix("torch."),
            device=str(value.device),
            is_sparse=value.is_sparse,
            has_history=has_history,
        )

    def _search(self, tags: Sequence[str], requesters: Sequence[str]) -> list[ObjectMessage]:
        found = self.store.tagged(tags, requesters)
        return [stored.as_message(id, self._reference(id, stored.value)) for id, stored in found]


def _random_integers(shape: tuple[int, ...]) -> torch.Tensor:
    """Uniform int64 for secret shares. They come from the operating system, since torch's generator is predictable."""
    random_bytes = bytearray(os.urandom(8 * int(np.prod(shape))))
    return torch.from_numpy(np.frombuffer(random_bytes, np.int64)).reshape(shape)


def _placed(leaf: object, device: torch.device) -> object:
    if not isinstance(leaf, torch.Tensor) or leaf.device == device:
        return leaf
    moved = leaf.detach().to(device).requires_grad_(leaf.requires_grad)
    return torch.nn.Parameter(moved, leaf.requires_grad) if isinstance(leaf, torch.nn.Parameter) else moved
