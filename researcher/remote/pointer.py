"""A pointer to an object on a node, and what a pointer needs from its node."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, Self

import torch

from fedmq.researcher.remote.claims import Claim
from fedmq.researcher.remote.kind import Operation, TensorKind, depth, values_error
from fedmq.shared import checks
from fedmq.shared.errors import ConfigError, OperationError, RemoteObjectFoundError
from fedmq.shared.objects import operators, trees
from fedmq.shared.serde.codec import Recordable
from fedmq.shared.serde.messages import ObjectMessage, Reference, Symbol

# In a Reference, an empty dtype means "not a tensor". This one stands for a tensor of which only the shape is known.
_UNKNOWN_DTYPE = "unknown"


class Commands(Protocol):
    """What pointers and dataset handles ask of their node. `NodeCommands` implements it."""

    researcher: str  # in whose name the commands are sent

    def store(self, message: ObjectMessage, pointer: "Pointer") -> "Pointer":
        """Send the message's object to the node. Returns `pointer`, with the object's labels and metadata."""

    def call(self, operation: Operation) -> Any:
        """Run an operation on the node. Returns its result, with a pointer in place of each tensor."""

    def manage(self, command: str, *args: object, result: "Pointer | None" = None) -> None:
        """Send a command that manages a stored object, such as "object.delete"."""

    def get(self, id: int, reason: str) -> object:
        """Download a copy of an object."""

    def request_release(self, id: int, reason: str) -> int:
        """Ask the node's owner to release a private object. Returns the request's number."""

    def flush(self) -> None:
        """Send the commands that wait in the current batch, if there is one."""

    def claim(self, id: int) -> Claim:
        """The claim that all pointers to this object share."""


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


@dataclass
class ObjectState:
    """What the researcher's side knows of the object behind a pointer. Reading it never asks the node."""

    shape: torch.Size | None = None
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    pending: bool = False  # while the command that makes or changes the object waits in a batch
    from_local_parameter: bool = False  # whether it was computed from a local tensor that requires a gradient

    @property
    def is_tensor_or_pending(self) -> bool:
        return self.pending or self.shape is not None

    def update(self, reference: Reference) -> None:
        """Take the shape, dtype and device that the node has reported."""
        self.shape = torch.Size(reference.shape) if reference.dtype else None
        if reference.dtype in ("", _UNKNOWN_DTYPE):
            self.dtype = None
        else:
            self.dtype = trees.from_symbol(Symbol("torch", reference.dtype))
        self.device = torch.device(reference.device) if reference.device else None

    def end_pending(self, outcome: object) -> None:
        """Take the outcome of the command that was waiting. It is None if the command failed or never ran."""
        self.pending = False
        if isinstance(outcome, Reference):
            self.update(outcome)


class Pointer(TensorKind, Recordable):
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

    A pointer also has the object's `name`, `tags`, `description` and `attrs`.
    """

    child = None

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
        self.owner = owner or _researcher_at(location)
        self.name = ""
        self.description = ""
        self.tags: tuple[str, ...] = ()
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
            self._claim = self.location.commands.claim(self.id_at_location)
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

    def get(self, reason: str = "") -> Any:
        """Download a copy of the object, which also stays on its node. `reason` goes into the node's audit log.

        Raises `GetNotPermittedError` if you are not among the object's readers, or if it is private and has not been
        released (see `request`).
        """
        return self._commands.get(self.id_at_location, reason)

    def delete(self) -> None:
        """Free the object now. Using any pointer to it afterwards raises `ObjectNotFoundError`."""
        self._commands.manage("object.delete", self.id_at_location)
        self.garbage_collect_data = False

    def move(self, to: Location) -> Self:
        """Send the object straight from its node to the node `to`. It keeps its id, and this pointer follows it."""
        if checked_node(to) is self.location:
            return self
        self.allow(to)
        collects = self._collects
        arrived = to.fetch(self, "move")
        self.delete()
        self.location = to
        self.state.device = arrived.device
        self.garbage_collect_data = collects
        if not collects:
            arrived.garbage_collect_data = False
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
        requested = Requested(self._commands.request_release(self.id_at_location, reason))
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

    def as_record(self) -> Reference:
        """The record that `serialize` writes for this pointer."""
        if self.dtype:
            dtype = str(self.dtype).removeprefix("torch.")
        elif self.shape is not None:
            dtype = _UNKNOWN_DTYPE
        else:
            dtype = ""
        return Reference(
            self.id_at_location,
            name_of(self.location),
            shape=tuple(self.shape or ()),
            dtype=dtype,
            device=str(self.device or ""),
            id=self.id,
            owner=name_of(self.owner),
            garbage_collect_data=self._collects,
        )

    def dispatch(self, operation: Operation) -> Any:
        """Run an operation on this pointer's node. Every pointer among its operands must be on that node."""
        nodes = dict.fromkeys(name_of(pointer.location) for pointer in operation.operands(Pointer))
        if len(nodes) > 1:
            raise OperationError(f"The operands lie on {' and '.join(nodes)}. Bring them together first, with `move`.")
        if _writes_local_tensor(operation):
            raise values_error(self, "Writing into a local tensor")
        uses_local_parameter = torch.is_grad_enabled() and any(
            operand.state.from_local_parameter if isinstance(operand, Pointer) else operand.requires_grad
            for operand in operation.operands(Pointer | torch.Tensor)
        )
        if uses_local_parameter and operation.name == "backward":
            warnings.warn("Local parameters get no gradient from a node. Train `node.put(module)`.", stacklevel=4)
        result = self._commands.call(operation)
        if uses_local_parameter and operation.name not in ("detach", "grad"):
            for pointer in trees.instances(result, Pointer):
                pointer.state.from_local_parameter = True
        return result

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
            self._commands.flush()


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

    def get(self) -> Any:
        """Download the value. Raises `GetNotPermittedError` until the node's owner has approved the request."""
        return self.pointer.get()


def _writes_local_tensor(operation: Operation) -> bool:
    written = [operation.kwargs.get("out")]
    if operators.writes_first(operation.operator) or operation.name == "setitem":
        written.extend(operation.args[:1])
    return bool(trees.tensors(written))


def from_record(record: Reference, location: Location | str, collect: bool) -> Pointer:
    """The inverse of `Pointer.as_record`. Only with `collect` does dropping the new pointer free the object."""
    # A pointer that is made with only its node's name has no claim, as befits one whose original may still be in use.
    # Its `garbage_collect_data` can then read as it did on the original.
    pointer = Pointer(
        location if collect else name_of(location),
        record.id_at_location,
        id=record.id or None,
        owner=record.owner or _researcher_at(location),
        garbage_collect_data=collect or record.garbage_collect_data,
    )
    pointer.location = location
    pointer.state.update(record)
    return pointer


def with_labels(pointer: Pointer, message: ObjectMessage) -> Pointer:
    """Return `pointer`, which first takes the message's name, tags, description and attrs."""
    pointer.name = message.name
    pointer.tags = message.tags
    pointer.description = message.description
    pointer.attrs = message.attrs
    return pointer


def _researcher_at(location: Location | str) -> str:
    return location.commands.researcher if isinstance(location, Location) else ""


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
