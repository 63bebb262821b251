"""The handlers for commands on one researcher's objects. A node's worker and a `VirtualNode` run the same ones."""

import hashlib
import itertools
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedmq.node.objects.evaluator import Evaluator
from fedmq.node.objects.rows import Rows
from fedmq.node.objects.secrecy import Taint
from fedmq.node.objects.store import Entry, ObjectStore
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

_SHOWN = 10_000  # elements of a tensor that its owner is shown in full


@dataclass(frozen=True)
class Outcome:
    tree: Any = None
    failure: Failure | None = None
    disclosure: Disclosure | None = None


class Workspace:
    def __init__(self, node: str, researcher: str, device: str = "cpu") -> None:
        self.node, self.shelf, self._evaluator = node, ObjectStore(researcher), Evaluator(device)
        self._salt = secrets.token_hex(16)
        self._datasets: Mapping[str, Rows] = {}

    def handle(self, visit: ObjectCommand, payload: Any, datasets: Mapping[str, Rows]) -> Outcome:
        shelf, done, self._datasets = self.shelf, list[Any](), datasets
        shelf.quota, shelf.lease = visit.quota, visit.lease
        shelf.expire()
        for id in visit.remote.freed:
            shelf.remove(id)
        try:
            match visit.remote.action:
                case ObjectRequestMessage(id):
                    return Outcome(self._hand_over(id, visit.requesters, visit.released))
                case Search(tags):
                    return Outcome(
                        [
                            self._label(id, e, self._reference(id, e.value))
                            for id, e in shelf.tagged(tags, visit.requesters)
                        ]
                    )
                case Disclose(id):
                    return Outcome(disclosure=self._disclosure(shelf.get(id)))
            require(isinstance(payload, list), "A command has no list of things to do.")
            for item in payload:
                done.append(self._call(item) if isinstance(item, Call) else self._reference(*self.keep(item)))
        except FedmqError as error:
            return Outcome(done, Failure.of(error))
        except Exception as error:  # Those that could depend on private values never get this far.
            return Outcome(done, Failure("OperationError", f"{type(error).__name__}: {error}"[:2000]))
        return Outcome(done)

    def keep(self, message: ObjectMessage, private: bool = False) -> tuple[int, Any]:
        """Its id, and what is kept: a pointer to one of this node's objects becomes that object."""
        require(isinstance(message, ObjectMessage), "A command holds something that is neither object nor call.")
        id, value = trees.new_id() if message.id is None else message.id, message.object
        entry = Entry(value, message.name, message.attrs, message.tags, message.description, message.readers)
        if not isinstance(value, torch.Tensor):
            entry.array, entry.steps = isinstance(value, np.ndarray), self._steps_behind(value)
            entry.value = trees.mapped(lambda leaf: self._resolve(leaf, foreign=True), value)
        if private:
            entry.steps = self._evaluator.step(f"{message.name or 'tensor'} = a private object of the owner's")
            self._evaluator.secrecy.mark(trees.tensors(entry.value), Taint(entry.steps))
        self.shelf.put(id, entry)
        return id, entry.value

    def _resolve(self, leaf: Any, foreign: bool = False) -> Any:
        if isinstance(leaf, Reference) and leaf.location == self.node:
            return self.shelf.get(leaf.id_at_location).value
        if isinstance(leaf, Reference) and not foreign:
            raise OperationError(f"An operand lies on {leaf.location}. Move it here first.")
        if isinstance(leaf, np.ndarray):
            return torch.from_numpy(leaf.astype(leaf.dtype.newbyteorder("="), copy=False))
        return trees.from_symbol(leaf) if isinstance(leaf, Symbol) else leaf

    def _entries(self, tree: Any) -> list[Entry]:
        own = (leaf for leaf in trees.leaves(tree) if isinstance(leaf, Reference) and leaf.location == self.node)
        return [self.shelf.get(reference.id_at_location) for reference in own]

    def _steps_behind(self, tree: Any) -> int:
        steps = 0
        for entry in self._entries(tree):
            steps |= entry.steps
        return steps

    def _call(self, call: Call) -> Any:
        args, kwargs = trees.mapped(self._resolve, (call.args, call.kwargs))
        evaluator, secrecy = self._evaluator, self._evaluator.secrecy
        steps = self._steps_behind((call.args, call.kwargs)) if secrecy.in_use else 0
        text = self._spelled(call, args, kwargs) if secrecy.in_use or call.operator.startswith("dataset.") else ""
        steps |= evaluator.next_bit()
        secrecy.touched = False
        try:
            with torch.set_grad_enabled(call.grad):
                result = self._carry_out(call.operator, args, kwargs, steps)
            secrecy.touched |= bool(secrecy.in_use and secrecy.of(trees.tensors(result)))
        finally:  # A graph may fail after some of its kernels have written.
            if secrecy.touched:
                evaluator.step(text)
        if operators.writes_first(call.operator) or isinstance(call.kwargs.get("out"), Reference):
            return self._reference(call.result, result)
        ids = itertools.count(call.result)

        def store(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            name = call.name if (id := next(ids)) == call.result else f"{call.name}.{id - call.result}"
            self.shelf.put(id, Entry(value, name, call.attrs, steps=steps if secrecy.touched else 0))
            return self._reference(id, value)

        return trees.mapped(store, result)

    def _carry_out(self, name: str, args: Any, kwargs: dict[str, Any], steps: int) -> Any:
        match name, args:
            case "object.delete", (int(id),):
                self.shelf.get(id)
                return self.shelf.remove(id)
            case "object.allow", (int(id), str(reader)):
                self.shelf.get(id).readers = (*self.shelf.get(id).readers, reader)
                return None
            case "object.label", (int(id), tuple(tags), str(description)) if all(isinstance(tag, str) for tag in tags):
                self.shelf.get(id).tags, self.shelf.get(id).description = tags, description
                return None
            case "object.place", (int(id), torch.device() as device):
                entry = self.shelf.get(id)
                require(not self._taint(entry), "A private object changes its device with `to`.")
                self._evaluator.require_device(torch.empty(0, device=device))
                entry.value = trees.mapped(lambda leaf: _placed(leaf, device), entry.value)
                return self._reference(id, entry.value)
            case "random.ring", (tuple(shape),):  # for secret shares, which torch's generator would give away
                return torch.from_numpy(
                    np.frombuffer(bytearray(os.urandom(8 * int(np.prod(shape)))), np.int64)
                ).reshape(shape)
            case "graph.run", (Graph() as graph, list(inputs), _):
                return self._evaluator.run(graph, inputs, self._resolve, steps)
            case _, (DatasetHandle() as handle, *rest) if handle.name in self._datasets:
                return self._from_dataset(name, self._datasets[handle.name], handle.target, rest, steps)
        return self._evaluator.apply(name, args, kwargs, steps)

    def _from_dataset(self, name: str, rows: Rows, target: str | None, rest: Sequence[Any], steps: int) -> Any:
        """Rows are named by public numbers, or by a part of an order that was drawn here and is never shown."""
        match name, rest:
            case "dataset.describe", []:
                return rows.listing.rows, rows.listing.data_type, [column.name for column in rows.listing.columns]
            case "dataset.shuffle", []:
                return rows.shuffle()
            case "dataset.read", [int() | str() | slice() as index]:
                result = rows.read(index, target)
            case "dataset.read", [slice() as part, int(key)]:
                result = rows.read(rows.order(key)[part], target)
            case _:
                raise ProtocolError("A dataset is indexed by an integer, a slice or the name of a column.")
        self._evaluator.secrecy.mark(trees.tensors(result), Taint(steps))
        return result

    def _spelled(self, call: Call, args: Any, kwargs: Mapping[str, Any]) -> str:
        names = {id(entry.value): entry.name for entry in self._entries((call.args, call.kwargs))}
        match args:
            case (Graph() as graph, list(rest), _):
                words, rest = [], [*rest, *graph.calls]
            case (DatasetHandle() as handle, *rest):
                words = [f"dataset {handle.name}", *["shuffled"] * (len(rest) > 1)]
                rest = rest[:1]
            case _:
                words, rest = [], args
        words += [self._evaluator.spell(operand, names) for operand in rest]
        words += [f"{key}={self._evaluator.spell(operand, names)}" for key, operand in kwargs.items()]
        return f"{call.name} = " * bool(call.name) + f"{call.operator}({', '.join(words)})"

    def _reference(self, id: int, value: Any) -> Reference:
        if not isinstance(value, torch.Tensor) or value.is_nested:
            return Reference(id, self.node)
        return Reference(id, self.node, value.shape, str(value.dtype).removeprefix("torch."), str(value.device))

    def _label(self, id: int, entry: Entry, content: Any) -> ObjectMessage:
        return ObjectMessage(
            content, id, tuple(entry.tags), entry.description, tuple(entry.readers), entry.name, dict(entry.attrs)
        )

    def _taint(self, entry: Entry) -> Taint | None:
        taint = self._evaluator.secrecy.of(trees.tensors(entry.value))
        return taint and taint | Taint(entry.steps)

    def _token(self, entry: Entry, taint: Taint) -> str:
        """Every write to a private tensor is a step, so the token changes when the value does, and never with it."""
        return hashlib.sha256(f"{self._salt} {entry.serial} {taint.steps:x}".encode()).hexdigest()

    def _hand_over(self, id: int, requesters: Sequence[str], released: Sequence[str]) -> ObjectMessage:
        entry = self.shelf.get(id)
        if not self.shelf.allows(entry, requesters):
            raise GetNotPermittedError(
                f"The object {id} is {self.shelf.owner}'s, who has not let {requesters[0]} get it."
            )
        if (taint := self._taint(entry)) and self._token(entry, taint) not in released:
            raise GetNotPermittedError(
                "This object is computed from private data, and its owner has not released it as it is now. "
                "Ask with `pointer.request(reason)`."
            )
        return self._label(id, entry, entry.value.detach().cpu().numpy() if entry.array else entry.value)

    def _disclosure(self, entry: Entry) -> Disclosure:
        if not (taint := self._taint(entry)):
            raise OperationError("This object is not private, so `get` needs no release.")

        def shown(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or leaf.is_meta:
                return leaf
            return leaf.detach().cpu().to(torch.float32 if leaf.dtype == torch.bfloat16 else leaf.dtype).numpy()

        with np.printoptions(threshold=_SHOWN, linewidth=100, precision=8, suppress=True):
            value = (
                f"It failed on the real data, in {taint.poison}"
                if taint.poison
                else repr(trees.mapped(shown, entry.value))
            )
        operations = self._evaluator.history(taint.steps)
        if len(operations) > 2000:
            operations = (*operations[:1000], f"... and {len(operations) - 2000:,} more ...", *operations[-1000:])
        return Disclosure(self._token(entry, taint), value[:1_000_000], operations, bool(taint.poison))


def _placed(leaf: Any, device: torch.device) -> Any:
    if not isinstance(leaf, torch.Tensor) or leaf.device == device:
        return leaf
    moved = leaf.detach().to(device).requires_grad_(leaf.requires_grad)
    return torch.nn.Parameter(moved, leaf.requires_grad) if isinstance(leaf, torch.nn.Parameter) else moved
