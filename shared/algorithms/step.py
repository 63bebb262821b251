"""The one primitive: a step goes to the nodes, and its total comes back.

A step is a frozen dataclass. Its fields are its arguments, whose types each node checks, and `sums` turns one node's
rows into arrays that add up. An algorithm is plain code that calls `nodes.sum(step)` in a loop, and stands in the same
file as its steps. It need not know whether a sum is clear or secure, and it has no code for retries or the audit log.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, ClassVar, Generic, Protocol, TypeVar, runtime_checkable

import numpy as np
import pydantic

from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.data.schema import Schema
from fedmq.shared.errors import DataError, ProtocolError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.messages import Side
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

Sums = Mapping[str, Array]  # integers or floats, with the same names and shapes at every node
_Input = TypeVar("_Input")
_Result = TypeVar("_Result")


def _flat(value: object) -> Array:
    if not isinstance(value, np.ndarray) or value.ndim != 1 or value.dtype.kind not in "biuf":
        raise ValueError("A vector of numbers is needed.")
    return value


# The one kind of array that an argument can be. NumPy would broadcast another over the rows, and so could pick out one.
Vector = Annotated[Array, pydantic.PlainValidator(_flat)]


def key_of(*vectors: Array) -> tuple[tuple[str, bytes], ...]:
    """For what a node remembers between steps. The same bytes are other numbers in another dtype."""
    return tuple((vector.dtype.str, vector.tobytes()) for vector in vectors)


class Step(ABC, Generic[_Input]):
    """`name` is the step's name on the wire and in the audit log, and never changes."""

    name: ClassVar[str]
    __pydantic_config__ = pydantic.ConfigDict(extra="forbid")

    @property
    def by_site(self) -> bool:
        """Whether its total could show one site's own sums. It then counts as a clear release, also when secure."""
        return False

    @abstractmethod
    def sums(self, rows: _Input, gate: Gate) -> Sums:
        """This node's part. It declares to the gate the counts of patients that the sums rest on."""


class TableStep(Step[Rows]):
    """A step over the columns of a dataset. It needs no plan, and so no approval."""


class Nodes(ABC):
    """The nodes that an algorithm runs on. `pools_counts` says whether their thresholds apply to the pooled counts."""

    schema: Schema
    is_secure: bool
    pools_counts: bool

    @abstractmethod
    def parts(self, step: Step[_Input]) -> Mapping[tuple[str, ...], Sums]:
        """The sums, by the nodes that they are of: a part for each node in the clear, and one for all when secure."""

    @abstractmethod
    def in_the_clear(self) -> "Nodes | None":
        """The same nodes, unless the researcher or an owner insists on secure sums."""

    @abstractmethod
    def each(self) -> Mapping[str, "Nodes"]:
        """Each node alone and in the clear, by its name."""

    @abstractmethod
    def note(self, call: str, result: object) -> None:
        """Put a call and its result on record, if these nodes are those of a study."""

    def separately(self) -> Sequence["Nodes"]:
        """Each node alone and in the clear, unless counts are pooled or a secure sum was asked for."""
        return [self] if self.pools_counts or not self.in_the_clear() else list(self.each().values())

    def pooled_or_clear(self) -> "Nodes":
        """For a step that cannot be secure unless counts are pooled: these nodes, or else the same in the clear."""
        return self if self.pools_counts else self.in_the_clear() or self

    def sum(self, step: Step[_Input]) -> Sums:
        return added(self.parts(step))


class ResumableNodes(Nodes):
    """The nodes of a long algorithm, which may hold rows out, and goes on where it was killed."""

    @abstractmethod
    def side(self, side: Side, holdout: float) -> "ResumableNodes":
        """The same nodes, for the rows on one side of a holdout."""

    @abstractmethod
    def checkpointed(self, question: object, work: Callable[["ResumableNodes"], _Result]) -> _Result:
        """What `work` makes of these nodes, which must follow from `question`. It is stored, and its totals are not."""


@runtime_checkable
class Summable(Protocol):
    """A cohort, as what lies below it knows it."""

    def summing(
        self, secure: bool | None = None, timeout: float | None = None, columns: Sequence[str] | None = None
    ) -> Nodes: ...


class UnlikeSums(ProtocolError):
    """`shapes` has those of each node's sums, by their names."""

    def __init__(self, shapes: Mapping[str, Mapping[str, Sequence[int]]]) -> None:
        super().__init__(f"The sums from {listed(shapes)} do not fit together.")
        self.shapes = shapes


def added(parts: Mapping[tuple[str, ...], Sums]) -> Sums:
    """Floats are rounded once, so the total has the same bits as a secure sum."""
    first, *others = sums = list(parts.values())
    shapes = [{name: array.shape for name, array in one.items()} for one in sums]
    if any(other != shapes[0] for other in shapes):
        raise UnlikeSums(dict(zip(map(listed, parts), shapes, strict=True)))
    if not all(np.isfinite(array).all() for one in sums for array in one.values()):
        raise DataError("A sum is not finite, or too large for floating-point numbers. Rescale the columns.")
    return {name: _added(np.stack([one[name] for one in sums])) for name in first} if others else first


def _added(stacked: Array) -> Array:
    if stacked.dtype.kind != "f":
        return np.asarray(stacked.sum(axis=0))
    columns = stacked.reshape(len(stacked), -1).T.tolist()
    return np.array(list(map(math.fsum, columns)), np.float64).reshape(stacked.shape[1:])
