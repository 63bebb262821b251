"""Rebuilding a tensor kind from the record that `TensorKind.as_record` has made of it."""

from collections.abc import Callable, Iterator

from fedmq.researcher.remote.kind import TensorKind, name_of_kind
from fedmq.researcher.remote.pointer import Location, Pointer
from fedmq.shared.errors import ProtocolError, require
from fedmq.shared.objects import trees
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import PackedKind, Symbol


def unpacked(record: PackedKind, revive: Callable[[object], object], locate: Callable[[str], Location | str]) -> object:
    """`revive` gives the object of each record inside, and `locate` the node of a name. Nothing is imported."""
    kinds = {name_of_kind(kind): kind for kind in _subclasses(TensorKind) if not issubclass(kind, Pointer)}
    require(record.name in kinds, f"There is no tensor kind {record.name[:100]!r} here. Define or import it first.")

    def part(leaf: object) -> object:
        if isinstance(leaf, Symbol):
            return locate(leaf.value) if leaf.kind == "node" else trees.from_symbol(leaf)
        return _kept_alive(revive(leaf))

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
