"""`fedmq.deserialize`, which also turns decoded records back into pointers, tensor kinds and dataset handles."""

import dataclasses
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import DatasetHandle, LoaderHandle, ObjectMessage, PackedKind, Reference

if TYPE_CHECKING:
    from fedmq.researcher.federation import Federation
    from fedmq.researcher.remote.node import Node
    from fedmq.researcher.remote.pointer import Location


@runtime_checkable
class _VirtualNode(Protocol):
    name: str

    def get_obj(self, id: int) -> object: ...


def deserialize(data: bytes, at: "Federation | Node | None" = None) -> Any:
    """Decode the bytes that `serialize` made. Any other bytes raise `ProtocolError`.

    `at` is a federation or a node, through which decoded pointers and dataset handles reach their nodes. Without it
    they know only their node's name. If `at` is the `VirtualNode` that a pointer points to, the pointer becomes its
    object. Dropping a decoded pointer frees nothing.

    >>> fedmq.deserialize(fedmq.serialize({"weights": torch.ones(2)}))
    {'weights': tensor([1., 1.])}
    """

    # Nodes are recognised by their members. Importing their classes would import torch, which may not be installed.
    virtual_node = at if isinstance(at, _VirtualNode) else None

    def locate(name: str) -> "Location | str":
        if at is None:
            return name
        return at.commands.transport.peer(name) if hasattr(at, "commands") else at[name]

    def revive(value: object) -> object:
        if isinstance(value, Reference) and virtual_node and value.location == virtual_node.name:
            return virtual_node.get_obj(value.id_at_location)
        if isinstance(value, Reference | PackedKind | DatasetHandle | LoaderHandle):
            from fedmq.researcher.remote.reviving import revived

            return revived(value, locate)
        if isinstance(value, ObjectMessage):
            return dataclasses.replace(value, object=revive(value.object))
        if isinstance(value, dict):
            return type(value)({key: revive(item) for key, item in value.items()})
        if isinstance(value, list | tuple):
            return type(value)(map(revive, value))
        return value

    return revive(bundle.deserialize(data))
