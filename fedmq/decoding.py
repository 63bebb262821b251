"""`fedmq.deserialize`, which also brings pointers and handles back to life."""

import dataclasses
from typing import Any

from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import DatasetHandle, LoaderHandle, ObjectMessage, Reference


def deserialize(data: bytes, at: Any = None) -> Any:
    """The value that `serialize` was given. Anything else raises `ProtocolError`.

    `at` is a federation or a node, through which pointers can be used again. At the `VirtualNode` that it points
    to, a pointer becomes its object.
    """

    def locate(name: str) -> Any:
        return name if at is None else at._peer(name) if hasattr(at, "_peer") else at[name]

    def revive(value: Any) -> Any:
        if isinstance(value, Reference) and hasattr(at, "get_obj") and value.location == at.name:
            return at.get_obj(value.id_at_location)
        if isinstance(value, Reference | DatasetHandle | LoaderHandle):
            from fedmq.researcher.remote.node import revived

            return revived(value, locate)
        if isinstance(value, ObjectMessage):
            return dataclasses.replace(value, object=revive(value.object))
        if isinstance(value, dict):
            return type(value)({key: revive(item) for key, item in value.items()})
        return type(value)(map(revive, value)) if isinstance(value, list | tuple) else value

    return revive(bundle.deserialize(data))
