"""The records that can stand anywhere in a tree of values."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fedmq.shared.errors import require

EVERYONE = "all"


@dataclass(frozen=True)
class AuxVariable:
    """A value that an optimizer module sends to its counterpart on the other side, such as a Scaffold variate."""

    module: str
    name: str
    value: Any


@dataclass(frozen=True)
class ObjectMessage:
    """An object with its labels, as it is sent to a node or comes back from one.

    >>> lyon = fedmq.VirtualNode("lyon")
    >>> answer = lyon.recv_msg(fedmq.serialize(fedmq.ObjectMessage(torch.ones(2), id=7, tags=("#demo",))))
    >>> fedmq.deserialize(answer), lyon.get_obj(7)
    (7, tensor([1., 1.]))

    Args:
        object: A tensor, an array, or a dict or list of those.
        id: The object's id on the node. With None it is the `id` that a tensor has under the hook, or the node draws
            one. Such a tensor also brings its tags and description.
        tags: Words by which `search` finds the object.
        description: Free text, for whoever finds it.
        readers: The members who may get the object, besides the researcher who owns it. "all" is anyone.
        name: The name that pointers to the object show.
        attrs: Text by key, as a `scope` attaches it.
    """

    object: Any
    id: int | None = None
    tags: tuple[str, ...] = ()
    description: str = ""
    readers: tuple[str, ...] = (EVERYONE,)
    name: str = ""
    attrs: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.id is None and isinstance(own_id := getattr(self.object, "id", None), int):
            object.__setattr__(self, "id", own_id)
            for name in ("tags", "description"):
                object.__setattr__(self, name, getattr(self, name) or getattr(self.object, name, getattr(self, name)))
        for name in ("tags", "readers"):
            if isinstance(one := getattr(self, name), str):
                object.__setattr__(self, name, (one,))


@dataclass(frozen=True)
class ObjectRequestMessage:
    """A request for a copy of the object `id`, by the member named `requester`. The answer is an `ObjectMessage`.

    >>> lyon, nice = fedmq.VirtualNode("lyon"), fedmq.VirtualNode("nice")
    >>> id = lyon.set_obj(torch.ones(2))
    >>> nice.send_msg(fedmq.ObjectRequestMessage(id, reason="to compare"), to=lyon).object
    tensor([1., 1.])
    """

    id: int
    requester: str = ""
    reason: str = ""


@dataclass(frozen=True)
class Reference:
    """A pointer as it is serialized. `dtype` is empty if its object is not a tensor.

    A tensor `has_history` if a gradient would flow through it, to what it was computed from.
    """

    id_at_location: int
    location: str
    shape: tuple[int, ...] = ()
    dtype: str = ""
    device: str = ""
    id: int = 0
    owner: str = ""
    garbage_collect_data: bool = False
    is_sparse: bool = False
    has_history: bool = False


@dataclass(frozen=True)
class PackedKind:
    """A tensor kind as it is serialized. Its attributes are serialized apart, so that a node leaves them alone."""

    name: str
    state: bytes


@dataclass(frozen=True)
class Symbol:
    """An operand that is neither a value nor a tensor: a dtype, a device, a slice and their like."""

    kind: str
    value: Any


@dataclass(frozen=True)
class Call:
    """A call of an operator, by its name on the allow-list. Its results get the ids from `result` upwards."""

    operator: str
    args: Any
    kwargs: Any
    result: int = 0
    grad: bool = True
    name: str = ""
    attrs: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(isinstance(self.args, tuple) and isinstance(self.kwargs, dict), "A call is malformed.")


@dataclass(frozen=True)
class Graph:
    """A traced function: a list of calls, without branches.

    The symbol ("slot", n) stands for a value. The first slots hold the `inputs`, and each call's result takes the next.
    """

    inputs: int
    calls: tuple[Call, ...]
    output: Any


@dataclass(frozen=True)
class DatasetHandle:
    """A `RemoteDataset` as it is serialized. `name` is that of a registered dataset, and never a path."""

    location: str
    name: str
    rows: int = 0
    data_type: str = ""
    target: str | None = None
    features: tuple[str, ...] = ()
    classes: Any = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", self.classes or ())
        is_plain = isinstance(self.classes, tuple) and all(isinstance(one, str | int | float) for one in self.classes)
        require(is_plain, "A dataset's classes are malformed.")


@dataclass(frozen=True)
class LoaderHandle:
    """A `RemoteDataLoader` as it is serialized."""

    dataset: DatasetHandle
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int | None = None
