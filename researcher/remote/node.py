"""A node as a researcher who holds pointers sees it. Its transport says how commands reach the node."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NoReturn

import torch

from fedmq.researcher.remote import data, hook
from fedmq.researcher.remote.commands import NodeCommands
from fedmq.researcher.remote.functions import put_code
from fedmq.researcher.remote.kind import NoSuchMember, Operation, TensorKind
from fedmq.researcher.remote.layouts import OwnLayout
from fedmq.researcher.remote.pointer import Location, Pointer, checked_id, name_of, reachable
from fedmq.researcher.remote.reviving import with_labels
from fedmq.researcher.remote.transport import Transport
from fedmq.shared import checks, scopes
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import OperationError
from fedmq.shared.objects import operators, trees
from fedmq.shared.serde.messages import (
    ObjectMessage,
    Pull,
    Search,
)


class Node(Location):
    """A node that stores objects for you: `federation[name]`, or a `VirtualNode`."""

    def __init__(self, transport: Transport) -> None:
        self.name = transport.name
        self._transport = transport

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise OperationError("A node, or a handle on its data, cannot be copied or pickled. Use `fedmq.serialize`.")

    def put(
        self,
        obj: object,
        tags: str | Sequence[str] = (),
        description: str = "",
        *,
        id: int | None = None,
        readers: Sequence[Location | str] = (),
    ) -> Pointer:
        """Send a copy of an object to the node, and return a pointer to it.

        Args:
            obj: A tensor, an array, a dict or list of those, a function or a module. The pointer to a function or
                module can be called.
            tags: Words by which `search` finds the object.
            description: Free text, for whoever finds it.
            id: The object's id on the node. It replaces any object of yours with that id. The default is random.
            readers: The nodes and researchers who may get the object, besides you. "all" is anyone.
        """
        label = hook.label_of(obj)
        scope = scopes.current_scope()
        if id is None:
            # Under the hook a tensor has an id, but a second copy must not replace one that is in use.
            id = trees.new_id() if label.id is None or self._transport.is_claimed(label.id) else label.id
        checked_id(id)
        if isinstance(readers, str | Location):
            readers = [readers]
        is_code = callable(obj) and not isinstance(obj, TensorKind)
        message = ObjectMessage(
            obj,
            id,
            readers=tuple(map(name_of, readers)),
            name=scope.name(_name_of_code(obj) if is_code else "tensor"),
            tags=checks.tags([label.tags, *checks.tags(tags)]),
            description=str(description or label.description),
            attrs=dict(scope.attrs),
        )
        return put_code(self, message) if is_code else self.commands.store(message, Pointer(self, id))

    def search(self, *tags: str | Sequence[str]) -> list[Pointer]:
        """Pointers to the objects that have all the tags, and that you may get. Dropping them frees nothing."""
        messages = self._transport.ask(Search(checks.tags(tags)))
        return [with_labels(self.commands.revive(message.object), message) for message in messages]

    def fetch(self, pointer: Pointer, reason: str = "") -> Pointer:
        """Have this node copy an object straight from the node that holds it. Returns a pointer to the copy.

        This node must be among the object's readers (see `Pointer.allow`). `reason` goes into the audit logs.
        """
        source = reachable(pointer.location, "pointer")
        source.commands.transport.end_hold()
        source.commands.transport.flush()
        self._transport.add_peer(source)
        fetched = Pointer(self, pointer.id_at_location)
        [reference] = self._transport.ask(Pull(pointer.id_at_location, source.name, reason))
        fetched.name = pointer.name
        fetched.tags = pointer.tags
        fetched.description = pointer.description
        fetched.state.update(reference)
        if pointer.state.has_history:
            Operation("autograd.sever", (fetched,))()
        self._transport.note_gradient(fetched.id_at_location, None)
        return fetched

    def dataset(
        self,
        name: str,
        target: str | None = None,
        features: Sequence[str] | None = None,
        classes: Sequence[Label] | None = None,
    ) -> data.RemoteDataset:
        """A handle on one of the node's datasets, which its owner must have opened to pointers.

        Args:
            name: The dataset's name.
            target: A column. Each item is then a tuple that ends with it, as in `(features, label)`.
            features: The columns of a row, in order. The default is a table's numeric ones, in the file's order.
            classes: The target's labels, which are numbered in this order. By default numbers stay as they are, and
                text is numbered in alphabetical order. A second node refuses that default, since it may have other
                labels.
        """
        handle = data.wanted(self.name, name, target, features, classes)
        rows, data_type, columns, is_text = self.commands.call(Operation("dataset.describe", (handle,)))
        own_order = () if handle.features else tuple(columns)
        own = OwnLayout(self._transport.federation, target, own_order, numbers_labels=is_text and not handle.classes)
        return data.RemoteDataset(self, replace(handle, rows=rows, data_type=data_type, features=tuple(columns)), own)

    @property
    def torch(self) -> "_Torch":
        """torch's allowed functions, run on this node: `node.torch.zeros(2, 3)` gives a pointer."""
        return _Torch(self)

    def batch(self) -> AbstractContextManager[None]:
        """A context in which commands are sent together, instead of each waiting for its answer.

        The first error is raised at the end of the block, and no command after the failed one is run. Anything that
        needs an answer, such as `get()` or a new result's `shape`, sends the commands so far.

        >>> lyon = fedmq.VirtualNode("lyon")
        >>> x = lyon.torch.zeros(1)
        >>> with lyon.batch():
        ...     for _ in range(100):
        ...         x += 1
        >>> x.get()
        tensor([100.])
        """
        return self._transport.batch()

    @property
    def commands(self) -> NodeCommands:
        """What pointers and dataset handles send their commands through. It is for fedmq's own use."""
        # It is made anew each time. If it were kept, the two would form a cycle, and a dropped node would linger.
        return NodeCommands(self, self._transport)


class _Torch:
    """What `node.torch` is: the allowed functions of the torch module, run on one node."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __dir__(self) -> list[str]:
        return [name.removeprefix("torch.") for name in operators.public() if name.startswith("torch.")]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = operators.public().get(f"torch.{name}")
        if not function:
            raise NoSuchMember(f"torch.{name} {operators.NOT_ALLOWED}")

        def run(*args: object, **kwargs: object) -> object:
            keywords: dict[str, Any] = scopes.with_defaults(function, args, kwargs)
            if keywords.get("device"):
                keywords["device"] = torch.device(keywords["device"])
            return self._node.commands.call(Operation(f"torch.{name}", args, keywords))

        return run


def _name_of_code(code: object) -> str:
    """A function's name or a module's class, as in "lambda" or "linear"."""
    return getattr(code, "__name__", type(code).__name__).strip("<>").lower()
