"""`fedmq.deserialize`, which also turns decoded records back into pointers and dataset handles."""

import dataclasses
from typing import Any

from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import DatasetHandle, LoaderHandle, ObjectMessage, Reference


def deserialize(data: bytes, at: Any = None) -> Any:
    """Decode the bytes that `serialize` made. Any other bytes raise `ProtocolError`.

    `at` is a federation or a node, through which decoded pointers and dataset handles reach their nodes. Without it
    they know only their node's name. If `at` is the `VirtualNode` that a pointer points to, the pointer becomes its
    object. Dropping a decoded pointer frees nothing.

    >>> fedmq.deserialize(fedmq.serialize({"weights": torch.ones(2)}))
    {'weights': tensor([1., 1.])}
    """

    # Nodes are recognised by their methods. Importing their classes would import torch, which may not be installed.
    at_node = hasattr(at, "_peer")
    at_virtual_node = hasattr(at, "get_obj")

    def locate(name: str) -> Any:
        if at is None:
            return name
        return at._peer(name) if at_node else at[name]

    def revive(value: Any) -> Any:
        if isinstance(value, Reference) and at_virtual_node and value.location == at.name:
            return at.get_obj(value.id_at_location)
        if isinstance(value, Reference | DatasetHandle | LoaderHandle):
            from fedmq.researcher.remote.node import revived

            return revived(value, locate)
        if isinstance(value, ObjectMessage):
            return dataclasses.replace(value, object=revive(value.object))
        if isinstance(value, dict):
            return type(value)({key: revive(item) for key, item in value.items()})
        if isinstance(value, list | tuple):
            return type(value)(map(revive, value))
        return value

    return revive(bundle.deserialize(data))
