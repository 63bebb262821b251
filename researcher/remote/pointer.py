"""A handle on an object that lies on a node, and one on an object that lies on each of several."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch

from fedmq.researcher.remote.kind import Operation, TensorKind
from fedmq.shared import checks
from fedmq.shared.errors import ConfigError, OperationError, RemoteObjectFoundError
from fedmq.shared.objects import operators, trees
from fedmq.shared.serde.messages import ObjectMessage, Reference, Symbol

if TYPE_CHECKING:
    from fedmq.researcher.remote.node import Node


class Pointer(TensorKind):
    """The object `id_at_location` on the node `location`. `id` and `owner` are the pointer's own, and its holder.

    With `garbage_collect_data`, dropping the last such pointer frees the object. A `location` that is only a name
    can be serialized, but not reached.
    """

    child = None
    _depth = 0
    _stranded = False  # whether its object was computed from a local tensor that wants a gradient

    def __init__(
        self,
        location: "Node | str",
        id_at_location: int,
        *,
        id: int | None = None,
        owner: "Node | str | None" = None,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        garbage_collect_data: bool = True,
    ) -> None:
        self.location, self.id_at_location = location, checked_id(id_at_location)
        self.id = trees.new_id() if id is None else checked_id(id)
        self.owner = owner or getattr(location, "_researcher", "")
        self._shape, self._dtype = None if shape is None else torch.Size(shape), dtype
        self._device: torch.device | None = None
        self.name, self.description = "", ""
        self.tags: tuple[str, ...] = ()
        self.attrs: Mapping[str, str] = {}
        self._awaited = False  # while the command that describes it waits in a batch
        self.garbage_collect_data = garbage_collect_data

    @property
    def garbage_collect_data(self) -> bool:
        return self._collects

    @garbage_collect_data.setter
    def garbage_collect_data(self, value: bool) -> None:
        if not value and (claim := vars(self).get("_claim")):
            claim.waive()
        self._collects = value
        self._claim = self._node._claim(self.id_at_location) if value and not isinstance(self.location, str) else None

    @property
    def shape(self) -> torch.Size:
        return self._known()._shape  # type: ignore[return-value]

    @property
    def dtype(self) -> torch.dtype | None:
        return self._known()._dtype

    @property
    def device(self) -> torch.device | None:
        return self._known()._device

    def get(self, reason: str = "") -> Any:
        """A copy of the object. It also stays where it is."""
        return self._node._get(self.id_at_location, reason)

    def delete(self) -> None:
        self._node._command("object.delete", self.id_at_location)
        self.garbage_collect_data = False

    def move(self, to: "Node") -> Self:
        """Send the object straight from its node to another. It keeps its id, and this pointer follows it."""
        if checked_node(to) is not self.location:
            self.allow(to)
            collects, arrived = self._collects, to.fetch(self, "move")
            self.delete()
            self.location, self._device = to, arrived.device
            self.garbage_collect_data = collects
            if not collects:
                arrived.garbage_collect_data = False
        return self

    def allow(self, member: "Node | str") -> Self:
        """Let a node or another researcher get the object. "all" is anyone."""
        self._node._command("object.allow", self.id_at_location, name_of(member))
        return self

    def request(self, reason: str) -> "Requested":
        """Ask the node's owner to release this private object, as it is now."""
        if not isinstance(reason, str) or not reason.strip():
            raise ConfigError("Say why you need the value: the owner decides by that.")
        requested = Requested(self._node._request(self.id_at_location, reason))
        requested.pointer = self
        return requested

    def tag(self, *tags: str | Sequence[str]) -> Self:
        self.tags = checks.tags([*self.tags, *tags])
        return self.describe(self.description)

    def describe(self, description: str) -> Self:
        self._node._command("object.label", self.id_at_location, self.tags, str(description))
        self.description = str(description)
        return self

    def cpu(self) -> Any:
        return self.to("cpu")

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return Operation("Tensor.to", (self, *args), kwargs).map(
            lambda x: torch.device(x) if isinstance(x, str) else x
        )()

    def is_floating_point(self) -> bool:
        return bool(self.dtype and self.dtype.is_floating_point)

    def dispatch(self, operation: Operation) -> Any:
        places = {name_of(pointer.location): None for pointer in operation.operands(Pointer)}
        if len(places) > 1:
            raise OperationError(f"The operands lie on {' and '.join(places)}. Bring them together first, with `move`.")
        in_place = operators.writes_first(operation.operator) or operation.name == "setitem"
        if trees.tensors([*operation.args[:1] * in_place, operation.kwargs.get("out")]):
            self._with_values("Writing into a local tensor")
        stranded = torch.is_grad_enabled() and any(
            one._stranded if isinstance(one, Pointer) else one.requires_grad
            for one in operation.operands(Pointer | torch.Tensor)
        )
        if stranded and operation.name == "backward":
            warnings.warn("Local parameters get no gradient from a node. Train `node.put(module)`.", stacklevel=4)
        result = self._node._call(operation)
        for pointer in trees.leaves(result) if stranded and operation.name not in ("detach", "grad") else ():
            if isinstance(pointer, Pointer):
                pointer._stranded = True
        return result

    def _with_values(self, name: str, *args: Any, **kwargs: Any) -> NoReturn:
        where = name_of(self.location)
        raise RemoteObjectFoundError(f"{name} needs the values, which are on {where}. Call `get()` first.", self)

    def __bool__(self) -> bool:
        self._with_values("bool()")

    def __float__(self) -> float:
        self._with_values("float()")

    def __int__(self) -> int:
        self._with_values("int()")

    def __index__(self) -> int:
        self._with_values("An index or a size")

    def __array__(self, *_: object, **__: object) -> Any:
        self._with_values("NumPy")

    def __format__(self, specification: str) -> str:
        return self._with_values("Formatting") if specification else repr(self)

    def __repr__(self) -> str:
        described = f" {list(self._shape)} {self._dtype}" if self._shape is not None else ""
        return f"<{type(self).__name__} to {self.name or self.id_at_location}{described} on {name_of(self.location)}>"

    @property
    def _node(self) -> "Node":
        if isinstance(self.location, str):
            raise ConfigError(
                f"This pointer only knows the name {self.location!r}. Deserialize it with `at=federation`."
            )
        return self.location

    def _known(self) -> Self:
        if self._awaited:
            self._node._flush()
        return self

    def _operand(self) -> Reference:
        return Reference(self.id_at_location, name_of(self.location))

    def _record(self) -> Reference:
        dtype = str(self.dtype or "").removeprefix("torch.")
        # A shape without a dtype is still a shape.
        described = (
            tuple(self.shape or ()),
            dtype or ("unknown" if self.shape is not None else ""),
            str(self.device or ""),
        )
        own = (self.id, name_of(self.owner), self._collects)
        return Reference(self.id_at_location, name_of(self.location), *described, *own)

    def _describe(self, reference: Reference) -> Self:
        self._awaited = False
        self._shape = torch.Size(reference.shape) if reference.dtype else None
        self._dtype = (
            trees.from_symbol(Symbol("torch", reference.dtype)) if reference.dtype not in ("", "unknown") else None
        )
        self._device = torch.device(reference.device) if reference.device else None
        return self

    def _label(self, message: ObjectMessage) -> Self:
        self.name, self.tags, self.description, self.attrs = (
            message.name,
            message.tags,
            message.description,
            message.attrs,
        )
        return self


class Requested(int):
    """The number of a request for a release. It holds on to the pointer, and so keeps the object."""

    pointer: Pointer

    def get(self) -> Any:
        return self.pointer.get()


class MultiPointer(TensorKind):
    """A pointer on each of several nodes. `child` maps the node's name to it, and each command goes to all."""

    _depth = 1

    def __init__(self, pointers: Iterable[Pointer]) -> None:
        given = list(pointers.values() if isinstance(pointers, Mapping) else pointers)
        if not given or not all(isinstance(pointer, Pointer) for pointer in given):
            raise ConfigError("A MultiPointer needs one pointer or more.")
        super().__init__({name_of(pointer.location): pointer for pointer in given})
        if len(self.child) != len(given):
            raise ConfigError("The pointers of a MultiPointer must each be on another node.")

    @property
    def shape(self) -> torch.Size:
        return next(iter(self.child.values())).shape

    @property
    def dtype(self) -> torch.dtype | None:
        return next(iter(self.child.values())).dtype

    def delete(self) -> None:
        for pointer in self.child.values():
            pointer.delete()

    def get(self) -> list[Any]:
        """Each node's value, in the order of `child`."""
        return [pointer.get() for pointer in self.child.values()]

    def __bool__(self) -> bool:
        return all(self.child.values())

    def dispatch(self, operation: Operation) -> Any:
        if any(other.child.keys() != self.child.keys() for other in operation.operands(MultiPointer)):
            raise OperationError("These MultiPointers are not on the same nodes.")
        results = [
            operation.map(lambda x, node=node: x.child[node] if isinstance(x, MultiPointer) else x)()  # type: ignore[misc]
            for node in self.child
        ]
        return self if results[0] is next(iter(self.child.values())) else _joined(results)


def _joined(results: list[Any]) -> Any:
    if isinstance(results[0], tuple):
        return trees.tuple_like(results[0], [_joined(list(parts)) for parts in zip(*results, strict=True)])
    return MultiPointer(results) if isinstance(results[0], Pointer) else results[0]


def name_of(member: "Node | str") -> str:
    return member if isinstance(member, str) else member.name


def checked_node(node: "Node") -> "Node":
    if not hasattr(node, "fetch"):
        raise ConfigError(f'A node is needed here, such as federation["lyon"], not {node!r}.')
    return node


def checked_id(id: int) -> int:
    checks.number("An object's id", id, lambda n: isinstance(n, int) and 0 <= n < trees.MAX_ID, "from 0 to 2**63 - 1")
    return id
