"""Turning the records that a node or `deserialize` gives back into pointers, kinds and handles."""

from collections.abc import Callable, Iterator

from fedmq.researcher.remote.data import RemoteDataLoader, RemoteDataset
from fedmq.researcher.remote.kind import TensorKind, name_of_kind
from fedmq.researcher.remote.pointer import Location, Pointer, name_of, researcher_at
from fedmq.shared.errors import ProtocolError, require
from fedmq.shared.objects import trees
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import DatasetHandle, LoaderHandle, ObjectMessage, PackedKind, Reference, Symbol


def revived(record: object, locate: Callable[[str], Location | str], collect: bool = False) -> object:
    """The pointer, kind or handle that a decoded record stands for. Anything else is returned as it is.

    `locate` gives the node of a name. Only with `collect` does dropping a revived pointer free its object.
    """
    if isinstance(record, Reference):
        return _pointer_from(record, locate(record.location), collect)
    if isinstance(record, PackedKind):
        return _kind_from(record, locate)
    if isinstance(record, DatasetHandle):
        return RemoteDataset(locate(record.location), record)
    if isinstance(record, LoaderHandle):
        dataset = RemoteDataset(locate(record.dataset.location), record.dataset)
        return RemoteDataLoader(dataset, record.batch_size, record.shuffle, record.drop_last, record.seed)
    return record


def _pointer_from(record: Reference, location: Location | str, collect: bool) -> Pointer:
    """The inverse of `Pointer.as_record`. Only with `collect` does dropping the new pointer free the object."""
    # A pointer that is made with only its node's name has no claim, as befits one whose original may still be in use.
    # Its `garbage_collect_data` can then read as it did on the original.
    pointer = Pointer(
        location if collect else name_of(location),
        record.id_at_location,
        id=record.id or None,
        owner=record.owner or researcher_at(location),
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


def _kind_from(record: PackedKind, locate: Callable[[str], Location | str]) -> object:
    """The inverse of `TensorKind.as_record`. Its class must have been defined, since nothing is imported."""
    kinds = {name_of_kind(kind): kind for kind in _subclasses(TensorKind) if not issubclass(kind, Pointer)}
    require(record.name in kinds, f"There is no tensor kind {record.name[:100]!r} here. Define or import it first.")

    def part(leaf: object) -> object:
        if isinstance(leaf, Symbol):
            return locate(leaf.value) if leaf.kind == "node" else trees.from_symbol(leaf)
        return _kept_alive(revived(leaf, locate))

    kind = object.__new__(kinds[record.name])
    try:
        state = trees.mapped(part, bundle.deserialize(record.state))
        require(isinstance(state, dict) and "child" in state, "A tensor kind lacks its child.")
        kind.__setstate__(state)
    except (AttributeError, KeyError, TypeError, RecursionError):
        raise ProtocolError(f"A {record.name} is malformed.") from None
    return kind


def _subclasses(kind: type[TensorKind]) -> Iterator[type[TensorKind]]:
    """A class that has been defined twice comes last in its later form."""
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)


def _kept_alive(part: object) -> object:
    """A pointer joins those that keep its object alive, if there are any. So shares outlive their first owner."""
    if isinstance(part, Pointer) and isinstance(part.location, Location):
        part.garbage_collect_data = part.location.commands.transport.is_claimed(part.id_at_location)
    return part
