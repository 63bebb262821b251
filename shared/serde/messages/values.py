"""The records that can stand anywhere in a tree of values."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fedmq.shared.errors import require

EVERYONE = "all"


@dataclass(frozen=True)
class AuxVariable:
    """Something that an optimizer module on one side tells its twin on the other, such as a Scaffold variate."""

    module: str
    name: str
    value: Any


@dataclass(frozen=True)
class ObjectMessage:
    """An object on its way to another member. Besides its owner, the `readers` may get it; "all" is anyone."""

    object: Any
    id: int | None = None
    tags: tuple[str, ...] = ()
    description: str = ""
    readers: tuple[str, ...] = (EVERYONE,)
    name: str = ""
    attrs: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("tags", "readers"):
            if isinstance(one := getattr(self, name), str):
                object.__setattr__(self, name, (one,))


@dataclass(frozen=True)
class ObjectRequestMessage:
    """Who asks for an object, and why."""

    id: int
    requester: str = ""
    reason: str = ""


@dataclass(frozen=True)
class Reference:
    """A pointer on the wire. One to something other than a tensor has no `dtype`."""

    id_at_location: int
    location: str
    shape: tuple[int, ...] = ()
    dtype: str = ""
    device: str = ""
    id: int = 0
    owner: str = ""
    garbage_collect_data: bool = False


@dataclass(frozen=True)
class Symbol:
    """An operand that is neither a value nor a tensor: a dtype, a device, a slice and their like."""

    kind: str
    value: Any


@dataclass(frozen=True)
class Call:
    """An operator by its name on the allow-list. Its results get the ids from `result` upwards."""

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
    """A function without branches. The symbol ("slot", n) stands for its nth input or, after those, result."""

    inputs: int
    calls: tuple[Call, ...]
    output: Any


@dataclass(frozen=True)
class DatasetHandle:
    """Names a registered dataset, never a path."""

    location: str
    name: str
    rows: int = 0
    data_type: str = ""
    target: str | None = None


@dataclass(frozen=True)
class LoaderHandle:
    dataset: DatasetHandle
    batch_size: int
    shuffle: bool
    drop_last: bool
