"""How each dataclass of `messages` lies in the protobuf message of the same name. It is worked out once for each."""

import dataclasses
from functools import cache
from typing import Any, Final, NamedTuple

from fedmq.shared.serde import messages


class Shape:
    """What a field holds. A oneof holds a record. This is no Enum, whose members take longer to look up."""

    SCALAR: Final = "scalar"
    SCALARS: Final = "scalars"
    SCALAR_MAP: Final = "map of scalars"
    RECORD: Final = "record"
    RECORDS: Final = "records"
    RECORD_MAP: Final = "map of records"


class Field(NamedTuple):
    """A field that is left out reads as `unset`. Of a oneof, `choices` has the name for each dataclass."""

    name: str
    shape: str
    unset: object
    choices: dict[type, str]


@dataclasses.dataclass(frozen=True)
class Schema:
    """`by_descriptor` has the name, the shape and the enum of each protobuf field. A `required` one is never None."""

    kind: type
    fields: list[Field]
    by_descriptor: dict[object, tuple[str, str, type | None]]
    unset: dict[str, object]
    maps: list[str]
    required: list[str]


@cache
def schema(proto: Any) -> Schema:
    """Of a class of protobuf messages."""
    message = proto.DESCRIPTOR
    kind = getattr(messages, message.name)
    fields, required = [], []
    by_descriptor: dict[object, tuple[str, str, type | None]] = {}
    for declared in dataclasses.fields(kind):
        name = declared.name
        if oneof := message.oneofs_by_name.get(name):
            descriptors = oneof.fields
            choices = {getattr(messages, one.message_type.name): one.name for one in descriptors}
            field = Field(name, Shape.RECORD, None, choices)
        else:
            descriptors = [message.fields_by_name[name]]
            field = Field(name, _shape(descriptors[0]), _unset(descriptors[0]), {})
        fields.append(field)
        by_descriptor |= {one: (name, field.shape, _enum(one)) for one in descriptors}
        if field.unset is None and "None" not in str(declared.type) and declared.type != "Any":
            required.append(name)
    maps = [field.name for field in fields if field.shape in (Shape.SCALAR_MAP, Shape.RECORD_MAP)]
    return Schema(kind, fields, by_descriptor, {field.name: field.unset for field in fields}, maps, required)


def _shape(descriptor: Any) -> str:
    inner = descriptor.message_type
    if inner and inner.GetOptions().map_entry:
        return Shape.RECORD_MAP if inner.fields_by_name["value"].message_type else Shape.SCALAR_MAP
    if descriptor.is_repeated:
        return Shape.RECORDS if inner else Shape.SCALARS
    return Shape.RECORD if inner else Shape.SCALAR


def _unset(descriptor: Any) -> object:
    if descriptor.is_repeated:
        return ()
    if descriptor.has_presence:
        return None
    enum = _enum(descriptor)
    return enum(0) if enum else descriptor.default_value


def _enum(descriptor: Any) -> type | None:
    return getattr(messages, descriptor.enum_type.name) if descriptor.enum_type else None
