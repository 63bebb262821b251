"""The handlers for commands on one researcher's objects. A node's worker and a `VirtualNode` run the same ones."""

import hashlib
import itertools
import os
import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedmq.node.objects import shown
from fedmq.node.objects.evaluator import Evaluator
from fedmq.node.objects.rows import Rows
from fedmq.node.objects.secrecy import Taint
from fedmq.node.objects.store import ObjectStore, StoredObject
from fedmq.shared.errors import FedmqError, GetNotPermittedError, OperationError, ProtocolError, require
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
    Symbol,
)


@dataclass(frozen=True)
class Outcome:
    """What a command gave. After a `failure`, `tree` has the results of the calls that came before it."""

    tree: Any = None
    failure: Failure | None = None
    disclosure: Disclosure | None = None


class Workspace:
    """One researcher's objects on the node named `node`, and the operations on them."""

    def __init__(self, node: str, researcher: str, device: str = "cpu") -> None:
        self.node = node
        self.store = ObjectStore(researcher)
        self._evaluator = Evaluator(device)
        self._secrecy = self._evaluator.secrecy
        self._salt = secrets.token_hex(16)
        self._datasets: Mapping[str, Rows] = {}
        self._reads = defaultdict[str, int](int)  # the steps that read each dataset
        self._rows: dict[str, int] = {}  # of those datasets

    def handle(self, command: ObjectCommand, payload: object, datasets: Mapping[str, Rows]) -> Outcome:
        """Carry out a command. `payload` lists its calls and objects, and `datasets` are those that it may read."""
        self._datasets = datasets
        self.store.quota = command.quota
        self.store.lease = command.lease
        self.store.expire()
        for id in command.remote.freed:
            self.store.remove(id)
        results: list[object] = []
        try:
            match command.remote.action:
                case ObjectRequestMessage(id):
                    return Outcome(self._hand_over(id, command.requesters, command.released))
                case Search(tags):
                    return Outcome(self._search(tags, command.requesters))
                case Disclose(id):
                    return Outcome(disclosure=self._disclosure(self.store.get(id)))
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
        )
        if not isinstance(value, torch.Tensor):
            stored.steps = self._steps_behind(value)
            stored.value = trees.mapped(lambda leaf: self._resolve(leaf, allow_foreign=True), value)
        if private:
            stored.steps = self._evaluator.record_step(f"{message.name or 'tensor'} = a private object of the owner's")
            self._secrecy.mark(trees.tensors(stored.value), Taint(stored.steps))
        self.store.put(id, stored)
        return self._reference(id, stored.value)

    # Operands.

    def _resolve(self, leaf: object, allow_foreign: bool = False) -> object:
        """The value that an operand stands for. With `allow_foreign`, a pointer to another node stays as it is."""
        if isinstance(leaf, Reference) and leaf.location == self.node:
            return self.store.get(leaf.id_at_location).value
        if isinstance(leaf, Reference) and not allow_foreign:
            raise OperationError(f"An operand lies on {leaf.location}. Move it here first.")
        if isinstance(leaf, np.ndarray):
            return torch.from_numpy(leaf.astype(leaf.dtype.newbyteorder("="), copy=False))
        return trees.from_symbol(leaf) if isinstance(leaf, Symbol) else leaf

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
        steps |= self._evaluator.next_bit()
        secrecy.touched = False
        try:
            with torch.set_grad_enabled(call.grad):
                result = self._carry_out(call.operator, args, kwargs, steps)
            if secrecy.in_use and secrecy.taint_of(trees.tensors(result)):
                secrecy.touched = True
        finally:  # A graph may fail after some of its kernels have written.
            if secrecy.touched:
                self._evaluator.record_step(description)
        if operators.writes_first(call.operator) or isinstance(call.kwargs.get("out"), Reference):
            return self._reference(call.result, result)
        return self._store_result(call, result, steps if secrecy.touched else 0)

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
            case "random.ring", (tuple(shape),):
                return _random_integers(shape)
            case "graph.run", (Graph() as graph, list(inputs), _):
                return self._evaluator.run_graph(graph, inputs, self._resolve, steps)
            case _, (DatasetHandle() as handle, *rest) if handle.name in self._datasets:
                return self._from_dataset(operator, handle, rest, steps)
        return self._evaluator.apply(operator, args, kwargs, steps)

    def _place(self, id: int, device: torch.device) -> Reference:
        """Move the tensors of a stored object to a device."""
        stored = self.store.get(id)
        require(not self._taint(stored), "To put a private object on another device, use `to`.")
        self._evaluator.require_device(torch.empty(0, device=device))
        stored.value = trees.mapped(lambda leaf: _placed(leaf, device), stored.value)
        return self._reference(id, stored.value)

    def _from_dataset(self, operator: str, handle: DatasetHandle, args: Sequence[object], steps: int) -> object:
        """Describe, shuffle or read a dataset. Whatever is read is private.

        Rows are chosen by public numbers, or by a slice of an order that was drawn here and is never shown.
        """
        rows = self._datasets[handle.name]
        match operator, args:
            case "dataset.describe", []:
                return rows.listing.rows, rows.listing.data_type, [column.name for column in rows.listing.columns]
            case "dataset.shuffle", []:
                return rows.shuffle()
            case "dataset.read", [int() | str() | slice() as index]:
                result = rows.read(index, handle.target)
            case "dataset.read", [slice() as part, int(key)]:
                result = rows.read(rows.order(key)[part], handle.target)
            case _:
                raise ProtocolError("A dataset is indexed by an integer, a slice or the name of a column.")
        self._secrecy.mark(trees.tensors(result), Taint(steps))
        self._reads[handle.name] |= self._evaluator.next_bit()
        self._rows[handle.name] = rows.listing.rows
        return result

    def _describe_call(self, call: Call, args: tuple[object, ...], kwargs: Mapping[str, object]) -> str:
        """A call as the node's owner reads it, such as "mean_0 = Tensor.mean(read_0[3])"."""
        names = {id(stored.value): stored.name for stored in self._referenced((call.args, call.kwargs))}
        words = []
        match args:
            case (Graph() as graph, list(inputs), _):
                operands = [*inputs, *graph.calls]
            case (DatasetHandle() as handle, *rest):
                words.append(f"dataset {handle.name}")
                if len(rest) > 1:  # The second is the key of a shuffled order.
                    words.append("shuffled")
                operands = rest[:1]
            case _:
                operands = list(args)
        words += [self._evaluator.describe(operand, names) for operand in operands]
        words += [f"{key}={self._evaluator.describe(operand, names)}" for key, operand in kwargs.items()]
        text = f"{call.operator}({', '.join(words)})"
        return f"{call.name} = {text}" if call.name else text

    # What leaves the workspace.

    def _reference(self, id: int, value: object) -> Reference:
        if not isinstance(value, torch.Tensor) or value.is_nested:
            return Reference(id, self.node)
        dtype = str(value.dtype).removeprefix("torch.")
        return Reference(id, self.node, shape=value.shape, dtype=dtype, device=str(value.device))

    def _search(self, tags: Sequence[str], requesters: Sequence[str]) -> list[ObjectMessage]:
        found = self.store.tagged(tags, requesters)
        return [_message(id, stored, self._reference(id, stored.value)) for id, stored in found]

    def _taint(self, stored: StoredObject) -> Taint | None:
        """The taint of a stored object, or None if it is not private."""
        taint = self._secrecy.taint_of(trees.tensors(stored.value))
        return taint | Taint(stored.steps) if taint else None

    def _release_token(self, stored: StoredObject, taint: Taint) -> str:
        """The name under which the owner releases an object as it is now.

        Every write to a private tensor is a step, so any write changes the token. The values play no part in it.
        """
        return hashlib.sha256(f"{self._salt} {stored.serial} {taint.steps:x}".encode()).hexdigest()

    def _hand_over(self, id: int, requesters: Sequence[str], released: Sequence[str]) -> ObjectMessage:
        """An object, if all requesters may get it, and if it is public or its token is among those `released`."""
        stored = self.store.get(id)
        if not self.store.allows(stored, requesters):
            raise GetNotPermittedError(
                f"The object {id} belongs to {self.store.owner}, who has not let {requesters[0]} get it."
            )
        taint = self._taint(stored)
        if taint and self._release_token(stored, taint) not in released:
            raise GetNotPermittedError(
                "This object is computed from private data, and the node's owner has not released it as it is now. "
                "Ask with `pointer.request(reason)`."
            )
        content = stored.value.detach().cpu().numpy() if stored.is_array else stored.value
        return _message(id, stored, content)

    def _disclosure(self, stored: StoredObject) -> Disclosure:
        """What the node's owner is shown of a private object, to decide on its release."""
        taint = self._taint(stored)
        if not taint:
            raise OperationError("This object is not private, so `get` needs no release.")
        value = f"It failed on the real data, in {taint.poison}" if taint.poison else shown.value(stored.value)
        reads = {name: steps & taint.steps for name, steps in sorted(self._reads.items()) if steps & taint.steps}
        rows, is_as_read = {name: self._rows[name] for name in reads}, sum(reads.values()) == taint.steps
        return Disclosure(
            token=self._release_token(stored, taint),
            value="\n".join([*shown.cautions(stored.value, rows, is_as_read), value]),
            operations=shown.abridged(self._evaluator.history(taint.steps)),
            poisoned=bool(taint.poison),
            datasets=tuple(reads),
        )


def _message(id: int, stored: StoredObject, content: object) -> ObjectMessage:
    """A message that carries `content` with the labels of a stored object."""
    return ObjectMessage(
        content,
        id,
        tags=tuple(stored.tags),
        description=stored.description,
        readers=tuple(stored.readers),
        name=stored.name,
        attrs=dict(stored.attrs),
    )


def _random_integers(shape: tuple[int, ...]) -> torch.Tensor:
    """Uniform int64 for secret shares. They come from the operating system, since torch's generator is predictable."""
    random_bytes = bytearray(os.urandom(8 * int(np.prod(shape))))
    return torch.from_numpy(np.frombuffer(random_bytes, np.int64)).reshape(shape)


def _placed(leaf: object, device: torch.device) -> object:
    if not isinstance(leaf, torch.Tensor) or leaf.device == device:
        return leaf
    moved = leaf.detach().to(device).requires_grad_(leaf.requires_grad)
    return torch.nn.Parameter(moved, leaf.requires_grad) if isinstance(leaf, torch.nn.Parameter) else moved
