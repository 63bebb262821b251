"""A pointer to an object on a node, and what a pointer needs from its node."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NoReturn, Protocol, Self

import torch

from fedmq.researcher.remote.claims import Claim
from fedmq.researcher.remote.kind import Operation, TensorKind, as_part_of_record, depth, values_error
from fedmq.researcher.remote.object_state import ObjectState
from fedmq.researcher.remote.placeholder import Placeholder
from fedmq.researcher.remote.transport import Transport
from fedmq.shared import checks
from fedmq.shared.errors import ConfigError, OperationError, RemoteObjectFoundError
from fedmq.shared.objects import operators, trees
from fedmq.shared.serde.messages import Disclose, ObjectMessage, Reference, Symbol

GradientHook = Callable[[torch.Tensor], torch.Tensor | None]


class Removable(Protocol):
    def remove(self) -> None: ...


class Commands(Protocol):
    """What pointers and dataset handles ask of their node. `NodeCommands` implements it."""

    transport: Transport

    def store(self, message: ObjectMessage, pointer: "Pointer") -> "Pointer":
        """Send the message's object to the node. Returns `pointer`, with the object's labels and metadata."""

    def call(self, operation: Operation) -> Any:
        """Run an operation on the node. Returns its result, with a pointer in place of each tensor."""

    def manage(self, command: str, *args: object, result: "Pointer | None" = None) -> None:
        """Send a command that manages a stored object, such as "object.delete"."""

    def add_hook(self, pointer: "Pointer", function: GradientHook) -> Removable:
        """Have the node apply a function to a tensor's gradient."""

    def get(self, pointer: "Pointer", reason: str, timeout: float | None) -> object:
        """Download a copy of an object."""


class Location(ABC):
    """A node, as far as pointers and dataset handles use it. `Node` implements it, and documents the public methods."""

    name: str

    @abstractmethod
    def put(self, obj: object, *, id: int | None = None) -> "Pointer":
        """Send a copy of an object to the node."""

    @abstractmethod
    def fetch(self, pointer: "Pointer", reason: str = "") -> "Pointer":
        """Have the node copy an object from another node."""

    @abstractmethod
    def batch(self) -> AbstractContextManager[None]:
        """A context in which commands are sent together."""

    @property
    @abstractmethod
    def commands(self) -> Commands:
        """What pointers and dataset handles send their commands through."""


class Pointer(TensorKind, Placeholder):
    """A handle on an object that is stored on a node. Operations on it run there, and give new pointers.

    Pointers usually come from `node.put`, `node.search`, `node.torch`, a remote dataset, or other pointers.

    >>> lyon = fedmq.VirtualNode("lyon")
    >>> x = lyon.put(torch.tensor([1.0, 2.0]))
    >>> (x + x).sum().get()
    tensor(6.)

    Args:
        location: The node that stores the object. With only a node's name, the pointer can be serialized but not used.
        id_at_location: The object's id on that node.
        id: The pointer's own id. The default is random.
        owner: The member who holds the pointer. The default is you.
        shape: The shape of the object, if it is a tensor.
        dtype: The dtype of the object, if it is a tensor.
        garbage_collect_data: Whether dropping the last pointer to the object frees it.

    A pointer also has the object's `name`, `tags`, `description` and `attrs`, and the allowed methods of a tensor.
    One to a module has its submodules and weights as attributes. It also has `parameters`, `buffers`, `children`,
    `modules`, the `named_` form of each, `get_submodule`, `state_dict`, `load_state_dict`, `zero_grad`,
    `requires_grad_`, `train` and `eval`.
    """

    child = None
    # These hide a tensor's attributes of the same names.
    id = 0
    name = description = ""
    tags: tuple[str, ...] = ()

    def __init__(
        self,
        location: Location | str,
        id_at_location: int,
        *,
        id: int | None = None,
        owner: Location | str | None = None,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        garbage_collect_data: bool = True,
    ) -> None:
        self.location = location
        self.id_at_location = checked_id(id_at_location)
        self.id = trees.new_id() if id is None else checked_id(id)
        self.owner = owner or researcher_at(location)
        self.attrs: Mapping[str, str] = {}
        self.state = ObjectState(shape=None if shape is None else torch.Size(shape), dtype=dtype)
        self._claim: Claim | None = None
        self.garbage_collect_data = garbage_collect_data

    @property
    def garbage_collect_data(self) -> bool:
        """Whether dropping the last pointer to the object frees it. Set it to False to leave the object there."""
        return self._collects

    @garbage_collect_data.setter
    def garbage_collect_data(self, value: bool) -> None:
        if not value and self._claim:
            self._claim.waive()
        self._collects = value
        if value and not isinstance(self.location, str):
            self._claim = self.location.commands.transport.claim(self.id_at_location)
        else:
            self._claim = None

    @property
    def shape(self) -> torch.Size:
        """The object's shape, or None if it is not a tensor. Reading it in a batch may send the batch early."""
        self._await_metadata()
        return self.state.shape  # type: ignore[return-value]

    @property
    def dtype(self) -> torch.dtype | None:
        """The object's dtype, or None if it is not a tensor."""
        self._await_metadata()
        return self.state.dtype

    @property
    def device(self) -> torch.device | None:
        """The node's device that the object is on, or None if it is not a tensor."""
        self._await_metadata()
        return self.state.device

    @property
    def is_sparse(self) -> bool:
        """Whether the object is a sparse tensor."""
        self._await_metadata()
        return self.state.is_sparse

    def get(self, reason: str = "", timeout: float | None = None) -> Any:
        """Download a copy of the object, which also stays on its node. `reason` goes into the node's audit log.

        Raises `GetNotPermittedError` if you are not among the object's readers, or if it is private and has not been
        released (see `request`). With a `timeout`, it waits so many seconds for the owner's decision, or for a node
        that is away. Without one, it waits for the node without limit, and for the owner not at all.
        """
        checks.number("timeout", timeout, lambda seconds: seconds > 0, "a number of seconds", optional=True)
        return self._commands.get(self, reason, timeout)

    def register_hook(self, hook: GradientHook) -> Removable:
        """Like `Tensor.register_hook`: `hook` gets each gradient on the node, and returns the one to use instead."""
        return self._commands.add_hook(self, hook)

    def delete(self) -> None:
        """Free the object now. Using any pointer to it afterwards raises `ObjectNotFoundError`."""
        self._commands.manage("object.delete", self.id_at_location)
        self.garbage_collect_data = False

    def move(self, to: Location) -> Self:
        """Send the object straight from its node to the node `to`. It keeps its id, and this pointer follows it."""
        if checked_node(to) is self.location:
            return self
        if self.state.is_weight:
            raise OperationError("This is a weight of a module. Move the whole module, or a `detach().clone()` of it.")
        move_together([self], to)
        return self

    def allow(self, member: Location | str) -> Self:
        """Let a node or another researcher get the object, or anyone with "all". Returns this pointer."""
        self._commands.manage("object.allow", self.id_at_location, name_of(member))
        return self

    def request(self, reason: str) -> "Requested":
        """Ask the node's owner to release this private object, as it is now.

        The owner sees your `reason`, the value, and the operations that made it. Returns the request's number, an int
        that also has `pointer` and `get()`. Once the owner has approved, `get()` gives the value.
        """
        if not isinstance(reason, str) or not reason.strip():
            raise ConfigError("Say why you need the value. The node's owner reads that reason before deciding.")
        requested = Requested(self._commands.transport.ask(Disclose(self.id_at_location, reason)))
        requested.pointer = self
        return requested

    def tag(self, *tags: str | Sequence[str]) -> Self:
        """Add tags, by which `node.search` finds the object. Returns this pointer."""
        self.tags = checks.tags([*self.tags, *tags])
        return self.describe(self.description)  # One command carries both the tags and the description.

    def describe(self, description: str) -> Self:
        """Replace the object's description. Returns this pointer."""
        self._commands.manage("object.label", self.id_at_location, self.tags, str(description))
        self.description = str(description)
        return self

    def cpu(self) -> "Pointer":
        """A pointer to the tensor on the node's CPU. To download the tensor, use `get`."""
        return self.to("cpu")

    def to(self, *args: object, **kwargs: object) -> "Pointer":
        """Like `Tensor.to`: a pointer to the tensor in another dtype, or on another device of the same node."""
        operation = Operation("Tensor.to", (self, *args), kwargs)
        with_devices = operation.map(lambda x: torch.device(x) if isinstance(x, str) else x)
        return with_devices()

    def is_floating_point(self) -> bool:
        """Whether the object is a tensor of floats."""
        return bool(self.dtype and self.dtype.is_floating_point)

    def is_complex(self) -> bool:
        """Whether the object is a tensor of complex numbers."""
        return bool(self.dtype and self.dtype.is_complex)

    def as_record(self) -> Reference:
        """The record that `serialize` writes for this pointer."""
        self._await_metadata()
        return Reference(
            self.id_at_location,
            name_of(self.location),
            shape=tuple(self.shape or ()),
            dtype=self.state.dtype_name,
            device=str(self.device or ""),
            id=self.id,
            owner=name_of(self.owner),
            garbage_collect_data=self._collects,
            is_sparse=self.state.is_sparse,
            has_history=self.state.has_history,
        )

    def dispatch(self, operation: Operation) -> Any:
        """Run an operation on this pointer's node. Every pointer among its operands must be on that node."""
        nodes = dict.fromkeys(name_of(pointer.location) for pointer in operation.operands(Pointer))
        if len(nodes) > 1:
            raise OperationError(f"The operands lie on {' and '.join(nodes)}. Bring them together first, with `move`.")
        if _is_local(operators.written(operation.operator, operation.args, operation.kwargs)):
            raise values_error(self, "Writing into a local tensor")
        if _is_local(operators.updated(operation.operator, operation.args, operation.kwargs)):
            raise OperationError(
                f"{operation.name} would update a local layer's state, which a node cannot reach. `put` the layer, or "
                "use a norm's `eval()`."
            )
        return self._commands.call(operation)

    def __bool__(self) -> bool:
        raise values_error(self, "bool()")

    def __float__(self) -> float:
        raise values_error(self, "float()")

    def __int__(self) -> int:
        raise values_error(self, "int()")

    def __index__(self) -> int:
        raise values_error(self, "An index or a size")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise values_error(self, "NumPy")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise OperationError(
            "A pointer cannot be copied or pickled. Copy a tensor on its node with `clone()`, and a module by putting "
            "it again and loading this one's `state_dict()`. To store the pointer itself, use `fedmq.serialize`."
        )

    def __deepcopy__(self, memo: object) -> NoReturn:
        self.__reduce_ex__(None)

    def __format__(self, specification: str) -> str:
        if specification:
            raise values_error(self, "Formatting")
        return repr(self)

    def __repr__(self) -> str:
        metadata = f" {list(self.state.shape)} {self.state.dtype}" if self.state.shape is not None else ""
        return f"<{type(self).__name__} to {self.name or self.id_at_location}{metadata} on {name_of(self.location)}>"

    @property
    def _commands(self) -> Commands:
        return reachable(self.location, "pointer").commands

    def _await_metadata(self) -> None:
        if self.state.pending:
            self._commands.transport.flush()


@as_part_of_record.register
def _as_part_of_record(node: Location) -> Symbol:
    return Symbol("node", node.name)


@depth.register
def _depth(pointer: Pointer) -> int:
    return 0


@values_error.register
def _values_error(pointer: Pointer, name: str) -> RemoteObjectFoundError:
    where = name_of(pointer.location)
    return RemoteObjectFoundError(f"{name} needs the values, which are on {where}. Call `get()` first.", pointer)


class Requested(int):
    """The number of a request for a release. It holds the `pointer`, so that the object is not freed meanwhile."""

    pointer: Pointer

    def get(self, timeout: float | None = None) -> Any:
        """Download the value. Raises `GetNotPermittedError` unless the owner has approved within `timeout` seconds."""
        return self.pointer.get(timeout=timeout)


def move_together(pointers: Sequence[Pointer], to: Location) -> None:
    """Move objects with their gradients, or none of them if any may not leave."""

    def copy_of(pointer: Pointer) -> Pointer:
        arrived = to.fetch(pointer.allow(to), "move")
        if pointer.is_floating_point() and not pointer.state.has_history and pointer.grad is not None:
            arrived.grad = to.fetch(pointer.grad.allow(to), "move")
        return arrived

    for pointer, arrived in zip(pointers, list(map(copy_of, pointers)), strict=True):
        collects = pointer.garbage_collect_data
        pointer.delete()
        pointer.location = to
        pointer.state = replace(arrived.state, is_weight=pointer.state.is_weight, kinds=pointer.state.kinds)
        pointer.garbage_collect_data = collects
        arrived.garbage_collect_data = collects


def _is_local(tree: object) -> bool:
    return any(not isinstance(tensor, Pointer) for tensor in trees.tensors(tree))


def researcher_at(location: Location | str) -> str:
    return location.commands.transport.researcher if isinstance(location, Location) else ""


def name_of(member: Location | str) -> str:
    return member if isinstance(member, str) else member.name


def reachable(location: Location | str, holder: str) -> Location:
    """The node of a pointer or handle. One that was deserialized without `at` has only the node's name."""
    if isinstance(location, str):
        raise ConfigError(
            f"This {holder} only knows the name of its node, {location!r}. Deserialize it with `at=federation`."
        )
    return location


def checked_node(node: object) -> Location:
    if not isinstance(node, Location):
        raise ConfigError(f'A node is needed here, such as federation["lyon"], not {node!r}.')
    return node


def checked_id(id: int) -> int:
    checks.number("An object's id", id, lambda n: isinstance(n, int) and 0 <= n < trees.MAX_ID, "from 0 to 2**63 - 1")
    return id
