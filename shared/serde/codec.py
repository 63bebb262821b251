"""Between protobuf and Python: one converter for every message, and one for trees of values.

Tensors are left to a callback, which decides where their bytes lie. Commands are converted without one, so a tensor
inside a command is refused, and a process that only handles commands never loads NumPy or torch.
"""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf.message import Error as ProtobufError

from fedmq.shared.errors import ProtocolError
from fedmq.shared.serde import messages, wire_pb2
from fedmq.shared.serde.schemas import Shape, schema

VERSION = 1
MAX_MESSAGE = 15 << 20  # bytes; a stock RabbitMQ refuses bodies above 16 MiB
MAX_DOCUMENT = 1 << 30  # bytes, of what `serialize` gives and of a bundle's manifest
MAX_DEPTH = 32  # containers within containers
MAX_VALUES = 2_000_000  # in one tree; a tensor counts as one

_M = TypeVar("_M")
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS = {"counter": Counter, "ordered_dict": OrderedDict, "dict": dict}  # subclasses first
_CONTAINERS: dict[type, str] = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS).items()}
_SCALARS = {bool: "flag", float: "real", str: "text", bytes: "blob"}
_PLAIN = {*_SCALARS.values(), "integer"}
_MALFORMED = (ProtobufError, ValueError, TypeError, OverflowError, LookupError, RuntimeError)
_RECORDS = {
    messages.AuxVariable: "aux_variable",
    messages.ObjectMessage: "object_message",
    messages.ObjectRequestMessage: "object_request_message",
    messages.Reference: "reference",
    messages.PackedKind: "packed_kind",
    messages.Symbol: "symbol",
    messages.Call: "call",
    messages.Graph: "graph",
    messages.DatasetHandle: "dataset_handle",
    messages.LoaderHandle: "loader_handle",
}


class Recordable(ABC):
    """A pointer, a tensor kind or a handle, which is serialized as a record that stands for it."""

    @abstractmethod
    def as_record(self) -> object:
        """The record that is serialized in this object's place."""


_Store = Callable[[object, wire_pb2.Tensor], bool]
_Load = Callable[[wire_pb2.Tensor], object]


def encode(message: object) -> bytes:
    """A dataclass of `messages` as bytes. Equal messages give equal bytes."""
    try:
        proto = getattr(wire_pb2, type(message).__name__)()
        _Converter().fill(proto, message, 0)
        return _limited(proto.SerializeToString(deterministic=True), MAX_MESSAGE)
    except _MALFORMED as error:
        raise _refusal("encode", error) from error


def decode(kind: type[_M], data: bytes) -> _M:
    try:
        proto = getattr(wire_pb2, kind.__name__).FromString(_limited(data, MAX_MESSAGE))
        if kind is messages.Frame:
            _check_version(proto.version)
        return _Converter().record(proto, 0)
    except _MALFORMED as error:
        raise _refusal("decode", error) from error


def encode_tree(tree: object, store: _Store | None = None) -> bytes:
    try:
        document = wire_pb2.Document(version=VERSION)
        _Converter(store=store).fill_value(document.root, tree, 0)
        return _limited(document.SerializeToString(deterministic=True), MAX_DOCUMENT)
    except _MALFORMED as error:
        raise _refusal("encode", error) from error


def decode_tree(data: bytes, load: _Load | None = None) -> Any:
    try:
        document = wire_pb2.Document.FromString(_limited(data, MAX_DOCUMENT))
        _check_version(document.version)
        return _Converter(load=load).value(document.root, 0)
    except _MALFORMED as error:
        raise _refusal("decode", error) from error


def _check_version(version: int) -> None:
    if version > VERSION:
        raise ProtocolError(f"These bytes have wire format {version}, and this fedmq reads {VERSION}. Upgrade fedmq.")
    if version < 1:
        raise ProtocolError("These bytes are not from fedmq: they have no format version.")


def _limited(data: bytes, limit: int) -> bytes:
    if len(data) > limit:
        raise ProtocolError(f"A message of {len(data):,} bytes is over the limit of {limit:,}.")
    return data


def _refusal(verb: str, error: Exception) -> ProtocolError:
    return ProtocolError(f"Cannot {verb} the message: {error}")


class _LatestSetup:
    """Each request of a run has the same setup, which lists every column and is most of the work of converting it."""

    def __init__(self) -> None:
        self._received: tuple[bytes | None, messages.Setup] = None, messages.BUILT_IN
        self._sent: tuple[messages.Setup | None, bytes] = None, b""

    def decoded(self, proto: wire_pb2.Setup) -> messages.Setup:
        known, setup = self._received
        if (data := proto.SerializeToString(deterministic=True)) != known:
            self._received = data, (setup := _Converter().record_of_fields(proto, 0))
        return setup

    def encoded(self, setup: messages.Setup) -> bytes:
        known, data = self._sent
        if setup is not known:
            _Converter().fill_fields(proto := wire_pb2.Setup(), setup, 0)
            self._sent = setup, (data := proto.SerializeToString(deterministic=True))
        return data


_latest_setup = _LatestSetup()


class _Converter:
    """One conversion, in either direction, with its count of values so far."""

    def __init__(self, store: _Store | None = None, load: _Load | None = None) -> None:
        self._store, self._load = store, load
        self._values = 0

    def _count(self, depth: int, values: int = 1) -> None:
        self._values += values
        if depth > MAX_DEPTH:
            raise ProtocolError(f"Values are nested more than {MAX_DEPTH} deep, or contain themselves.")
        if self._values > MAX_VALUES:
            raise ProtocolError(f"A message holds more than {MAX_VALUES:,} values. Put long lists in arrays.")

    def fill(self, proto: Any, value: object, depth: int) -> None:
        proto.SetInParent()
        if type(proto) is wire_pb2.Value:
            return self.fill_value(proto, value, depth + 1)
        if isinstance(value, messages.Setup):
            proto.MergeFromString(_latest_setup.encoded(value))
            return None
        return self.fill_fields(proto, value, depth)

    def fill_fields(self, proto: Any, value: object, depth: int) -> None:
        for name, shape, unset, choices in schema(proto.__class__).fields:
            member = getattr(value, name)
            if member is None or member is unset:
                continue
            if shape is Shape.SCALAR:
                setattr(proto, name, member)
            elif shape is Shape.RECORD:
                self.fill(getattr(proto, choices[type(member)] if choices else name), member, depth)
            elif shape is Shape.SCALARS:
                getattr(proto, name).extend(member)
            elif shape is Shape.RECORDS:
                for item in member:
                    self.fill(getattr(proto, name).add(), item, depth)
            elif shape is Shape.SCALAR_MAP:
                getattr(proto, name).update(member)
            else:
                for key, item in member.items():
                    self.fill(getattr(proto, name)[key], item, depth)

    def record(self, proto: Any, depth: int) -> Any:
        if type(proto) is wire_pb2.Value:
            return self.value(proto, depth + 1)
        if type(proto) is wire_pb2.Setup:
            return _latest_setup.decoded(proto)
        return self.record_of_fields(proto, depth)

    def record_of_fields(self, proto: Any, depth: int) -> Any:
        known = schema(proto.__class__)
        members = known.unset.copy()
        for name in known.maps:
            members[name] = {}
        for descriptor, raw in proto.ListFields():
            name, shape, enum = known.by_descriptor[descriptor]
            if shape is Shape.SCALAR:
                members[name] = enum(raw) if enum else raw
            elif shape is Shape.RECORD:
                members[name] = self.record(raw, depth)
            elif shape is Shape.SCALARS:
                members[name] = tuple(raw)
            elif shape is Shape.RECORDS:
                self._count(depth, len(raw))
                members[name] = tuple([self.record(item, depth) for item in raw])
            elif shape is Shape.SCALAR_MAP:
                members[name] = {key: raw[key] for key in sorted(raw)}
            else:
                self._count(depth, len(raw))
                members[name] = {key: self.record(raw[key], depth) for key in sorted(raw)}
        for name in known.required:
            if members[name] is None:
                kind = known.kind.__name__
                raise ProtocolError(f"A {kind} lacks its {name}, or has one that only a newer fedmq knows.")
        return known.kind(**members)

    def fill_value(self, out: wire_pb2.Value, value: Any, depth: int) -> None:
        self._count(depth)
        kind = type(value)
        if value is None:
            out.SetInParent()
        elif kind in _SCALARS:
            setattr(out, _SCALARS[kind], value)
        elif kind is int and -(2**63) <= value < 2**63:
            out.integer = value
        elif kind is int:
            out.big_integer = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
        elif kind is complex:
            out.complex.CopyFrom(wire_pb2.Complex(real=value.real, imag=value.imag))
        elif kind in _RECORDS:
            self.fill(getattr(out, _RECORDS[kind]), value, depth)
        elif isinstance(value, list | tuple | set | dict):
            self._fill_container(out, value, depth + 1)
        elif isinstance(value, str):
            out.text = str.__str__(value)
        elif isinstance(value, Recordable):
            self.fill_value(out, value.as_record(), depth)
        elif not (self._store and self._store(value, out.tensor)):
            raise ProtocolError(
                f"A {kind.__module__}.{kind.__qualname__} cannot be sent. Use tensors, numeric arrays, numbers, "
                "text, bytes, None, and lists, tuples, sets and dicts of those."
            )

    def _fill_container(self, out: wire_pb2.Value, value: Any, depth: int) -> None:
        name = _CONTAINERS.get(type(value)) or next(
            _CONTAINERS[kind] for kind in _CONTAINERS if isinstance(value, kind)
        )
        container = getattr(out, name)
        container.SetInParent()
        if name in _SEQUENCES:
            for item in sorted(value, key=repr) if name == "set" else value:
                self.fill_value(container.items.add(), item, depth)
        else:
            for key, item in value.items():
                self.fill_value(container.keys.add(), key, depth)
                self.fill_value(container.values.add(), item, depth)

    def value(self, proto: wire_pb2.Value, depth: int) -> object:
        self._count(depth)
        name = proto.WhichOneof("kind")
        if name is None:
            if proto.ByteSize():
                raise ProtocolError("A value is of a kind that only a newer fedmq knows. Upgrade fedmq.")
            return None
        raw = getattr(proto, name)
        if name in _PLAIN:
            return raw
        if name in _SEQUENCES:
            return _SEQUENCES[name]([self.value(item, depth + 1) for item in raw.items])
        if name in _MAPPINGS:
            pairs = zip(raw.keys, raw.values, strict=True)
            return _MAPPINGS[name]({self.value(k, depth + 1): self.value(v, depth + 1) for k, v in pairs})
        if name in _RECORDS.values():
            return self.record(raw, depth)
        if name == "tensor":
            if self._load is None:
                raise ProtocolError("A tensor stands where none is allowed.")
            return self._load(raw)
        if name == "complex":
            return complex(raw.real, raw.imag)
        return int.from_bytes(raw, "little", signed=True)
