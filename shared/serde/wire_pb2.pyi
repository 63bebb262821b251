from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NODE: _ClassVar[Role]
    RESEARCHER: _ClassVar[Role]

class Side(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EVERY: _ClassVar[Side]
    TRAINING: _ClassVar[Side]
    HELD_OUT: _ClassVar[Side]

class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    QUEUED: _ClassVar[Phase]
    WORKING: _ClassVar[Phase]
    APPROVAL: _ClassVar[Phase]
    PAUSED: _ClassVar[Phase]
    BLOCKED: _ClassVar[Phase]
    ASK_AGAIN: _ClassVar[Phase]
NODE: Role
RESEARCHER: Role
EVERY: Side
TRAINING: Side
HELD_OUT: Side
QUEUED: Phase
WORKING: Phase
APPROVAL: Phase
PAUSED: Phase
BLOCKED: Phase
ASK_AGAIN: Phase

class Document(_message.Message):
    __slots__ = ("version", "root")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ROOT_FIELD_NUMBER: _ClassVar[int]
    version: int
    root: Value
    def __init__(self, version: _Optional[int] = ..., root: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("flag", "integer", "big_integer", "real", "complex", "text", "blob", "list", "tuple", "set", "dict", "ordered_dict", "counter", "tensor", "aux_variable", "object_message", "object_request_message", "reference", "symbol", "call", "graph", "dataset_handle", "loader_handle", "packed_kind")
    FLAG_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    BIG_INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    COMPLEX_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    BLOB_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    TUPLE_FIELD_NUMBER: _ClassVar[int]
    SET_FIELD_NUMBER: _ClassVar[int]
    DICT_FIELD_NUMBER: _ClassVar[int]
    ORDERED_DICT_FIELD_NUMBER: _ClassVar[int]
    COUNTER_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    AUX_VARIABLE_FIELD_NUMBER: _ClassVar[int]
    OBJECT_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    OBJECT_REQUEST_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    SYMBOL_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    DATASET_HANDLE_FIELD_NUMBER: _ClassVar[int]
    LOADER_HANDLE_FIELD_NUMBER: _ClassVar[int]
    PACKED_KIND_FIELD_NUMBER: _ClassVar[int]
    flag: bool
    integer: int
    big_integer: bytes
    real: float
    complex: Complex
    text: str
    blob: bytes
    list: Items
    tuple: Items
    set: Items
    dict: Entries
    ordered_dict: Entries
    counter: Entries
    tensor: Tensor
    aux_variable: AuxVariable
    object_message: ObjectMessage
    object_request_message: ObjectRequestMessage
    reference: Reference
    symbol: Symbol
    call: Call
    graph: Graph
    dataset_handle: DatasetHandle
    loader_handle: LoaderHandle
    packed_kind: PackedKind
    def __init__(self, flag: bool = ..., integer: _Optional[int] = ..., big_integer: _Optional[bytes] = ..., real: _Optional[float] = ..., complex: _Optional[_Union[Complex, _Mapping]] = ..., text: _Optional[str] = ..., blob: _Optional[bytes] = ..., list: _Optional[_Union[Items, _Mapping]] = ..., tuple: _Optional[_Union[Items, _Mapping]] = ..., set: _Optional[_Union[Items, _Mapping]] = ..., dict: _Optional[_Union[Entries, _Mapping]] = ..., ordered_dict: _Optional[_Union[Entries, _Mapping]] = ..., counter: _Optional[_Union[Entries, _Mapping]] = ..., tensor: _Optional[_Union[Tensor, _Mapping]] = ..., aux_variable: _Optional[_Union[AuxVariable, _Mapping]] = ..., object_message: _Optional[_Union[ObjectMessage, _Mapping]] = ..., object_request_message: _Optional[_Union[ObjectRequestMessage, _Mapping]] = ..., reference: _Optional[_Union[Reference, _Mapping]] = ..., symbol: _Optional[_Union[Symbol, _Mapping]] = ..., call: _Optional[_Union[Call, _Mapping]] = ..., graph: _Optional[_Union[Graph, _Mapping]] = ..., dataset_handle: _Optional[_Union[DatasetHandle, _Mapping]] = ..., loader_handle: _Optional[_Union[LoaderHandle, _Mapping]] = ..., packed_kind: _Optional[_Union[PackedKind, _Mapping]] = ...) -> None: ...

class Complex(_message.Message):
    __slots__ = ("real", "imag")
    REAL_FIELD_NUMBER: _ClassVar[int]
    IMAG_FIELD_NUMBER: _ClassVar[int]
    real: float
    imag: float
    def __init__(self, real: _Optional[float] = ..., imag: _Optional[float] = ...) -> None: ...

class Items(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, items: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...

class Entries(_message.Message):
    __slots__ = ("keys", "values")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedCompositeFieldContainer[Value]
    values: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, keys: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., values: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("kind", "layout", "shape", "parts", "requires_grad")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ARRAY: _ClassVar[Tensor.Kind]
        SCALAR: _ClassVar[Tensor.Kind]
        TORCH: _ClassVar[Tensor.Kind]
        PARAMETER: _ClassVar[Tensor.Kind]
    ARRAY: Tensor.Kind
    SCALAR: Tensor.Kind
    TORCH: Tensor.Kind
    PARAMETER: Tensor.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    REQUIRES_GRAD_FIELD_NUMBER: _ClassVar[int]
    kind: Tensor.Kind
    layout: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    parts: _containers.RepeatedCompositeFieldContainer[Dense]
    requires_grad: bool
    def __init__(self, kind: _Optional[_Union[Tensor.Kind, str]] = ..., layout: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., parts: _Optional[_Iterable[_Union[Dense, _Mapping]]] = ..., requires_grad: bool = ...) -> None: ...

class Dense(_message.Message):
    __slots__ = ("dtype", "shape", "order", "data", "offset")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    order: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    offset: int
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., order: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., offset: _Optional[int] = ...) -> None: ...

class AuxVariable(_message.Message):
    __slots__ = ("module", "name", "value")
    MODULE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    module: str
    name: str
    value: Value
    def __init__(self, module: _Optional[str] = ..., name: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class ObjectMessage(_message.Message):
    __slots__ = ("object", "id", "tags", "description", "readers", "name", "attrs")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    OBJECT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    object: Value
    id: int
    tags: _containers.RepeatedScalarFieldContainer[str]
    description: str
    readers: _containers.RepeatedScalarFieldContainer[str]
    name: str
    attrs: _containers.ScalarMap[str, str]
    def __init__(self, object: _Optional[_Union[Value, _Mapping]] = ..., id: _Optional[int] = ..., tags: _Optional[_Iterable[str]] = ..., description: _Optional[str] = ..., readers: _Optional[_Iterable[str]] = ..., name: _Optional[str] = ..., attrs: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ObjectRequestMessage(_message.Message):
    __slots__ = ("id", "requester", "reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUESTER_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    id: int
    requester: str
    reason: str
    def __init__(self, id: _Optional[int] = ..., requester: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Reference(_message.Message):
    __slots__ = ("id_at_location", "location", "shape", "dtype", "device", "id", "owner", "garbage_collect_data", "is_sparse", "has_history")
    ID_AT_LOCATION_FIELD_NUMBER: _ClassVar[int]
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    GARBAGE_COLLECT_DATA_FIELD_NUMBER: _ClassVar[int]
    IS_SPARSE_FIELD_NUMBER: _ClassVar[int]
    HAS_HISTORY_FIELD_NUMBER: _ClassVar[int]
    id_at_location: int
    location: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    device: str
    id: int
    owner: str
    garbage_collect_data: bool
    is_sparse: bool
    has_history: bool
    def __init__(self, id_at_location: _Optional[int] = ..., location: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., device: _Optional[str] = ..., id: _Optional[int] = ..., owner: _Optional[str] = ..., garbage_collect_data: bool = ..., is_sparse: bool = ..., has_history: bool = ...) -> None: ...

class PackedKind(_message.Message):
    __slots__ = ("name", "state")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    name: str
    state: bytes
    def __init__(self, name: _Optional[str] = ..., state: _Optional[bytes] = ...) -> None: ...

class Symbol(_message.Message):
    __slots__ = ("kind", "value")
    KIND_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    value: Value
    def __init__(self, kind: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("operator", "args", "kwargs", "result", "grad", "name", "attrs")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    KWARGS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    GRAD_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    operator: str
    args: Value
    kwargs: Value
    result: int
    grad: bool
    name: str
    attrs: _containers.ScalarMap[str, str]
    def __init__(self, operator: _Optional[str] = ..., args: _Optional[_Union[Value, _Mapping]] = ..., kwargs: _Optional[_Union[Value, _Mapping]] = ..., result: _Optional[int] = ..., grad: bool = ..., name: _Optional[str] = ..., attrs: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("inputs", "calls", "output")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    inputs: int
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    output: Value
    def __init__(self, inputs: _Optional[int] = ..., calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ..., output: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class DatasetHandle(_message.Message):
    __slots__ = ("location", "name", "rows", "data_type", "target", "features", "classes")
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    location: str
    name: str
    rows: int
    data_type: str
    target: str
    features: _containers.RepeatedScalarFieldContainer[str]
    classes: Value
    def __init__(self, location: _Optional[str] = ..., name: _Optional[str] = ..., rows: _Optional[int] = ..., data_type: _Optional[str] = ..., target: _Optional[str] = ..., features: _Optional[_Iterable[str]] = ..., classes: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class LoaderHandle(_message.Message):
    __slots__ = ("dataset", "batch_size", "shuffle", "drop_last", "seed")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    DROP_LAST_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    dataset: DatasetHandle
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    def __init__(self, dataset: _Optional[_Union[DatasetHandle, _Mapping]] = ..., batch_size: _Optional[int] = ..., shuffle: bool = ..., drop_last: bool = ..., seed: _Optional[int] = ...) -> None: ...

class Card(_message.Message):
    __slots__ = ("name", "role", "generation", "signing_key", "sealing_key")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    SIGNING_KEY_FIELD_NUMBER: _ClassVar[int]
    SEALING_KEY_FIELD_NUMBER: _ClassVar[int]
    name: str
    role: Role
    generation: int
    signing_key: bytes
    sealing_key: bytes
    def __init__(self, name: _Optional[str] = ..., role: _Optional[_Union[Role, str]] = ..., generation: _Optional[int] = ..., signing_key: _Optional[bytes] = ..., sealing_key: _Optional[bytes] = ...) -> None: ...

class Roster(_message.Message):
    __slots__ = ("federation", "version", "members", "revoked", "brokers", "former_brokers")
    FEDERATION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    REVOKED_FIELD_NUMBER: _ClassVar[int]
    BROKERS_FIELD_NUMBER: _ClassVar[int]
    FORMER_BROKERS_FIELD_NUMBER: _ClassVar[int]
    federation: str
    version: int
    members: _containers.RepeatedCompositeFieldContainer[Card]
    revoked: _containers.RepeatedCompositeFieldContainer[Card]
    brokers: _containers.RepeatedScalarFieldContainer[str]
    former_brokers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, federation: _Optional[str] = ..., version: _Optional[int] = ..., members: _Optional[_Iterable[_Union[Card, _Mapping]]] = ..., revoked: _Optional[_Iterable[_Union[Card, _Mapping]]] = ..., brokers: _Optional[_Iterable[str]] = ..., former_brokers: _Optional[_Iterable[str]] = ...) -> None: ...

class Signed(_message.Message):
    __slots__ = ("body", "signature")
    BODY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    signature: bytes
    def __init__(self, body: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("version", "letter", "chunk", "roster")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LETTER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    version: int
    letter: Letter
    chunk: Chunk
    roster: Signed
    def __init__(self, version: _Optional[int] = ..., letter: _Optional[_Union[Letter, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., roster: _Optional[_Union[Signed, _Mapping]] = ...) -> None: ...

class Letter(_message.Message):
    __slots__ = ("header", "ciphertext", "signature")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CIPHERTEXT_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    header: bytes
    ciphertext: bytes
    signature: bytes
    def __init__(self, header: _Optional[bytes] = ..., ciphertext: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("federation", "roster_version", "sender", "generation", "reply_to", "mailbox", "keys", "sent")
    class KeysEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    FEDERATION_FIELD_NUMBER: _ClassVar[int]
    ROSTER_VERSION_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    REPLY_TO_FIELD_NUMBER: _ClassVar[int]
    MAILBOX_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SENT_FIELD_NUMBER: _ClassVar[int]
    federation: str
    roster_version: int
    sender: str
    generation: int
    reply_to: str
    mailbox: str
    keys: _containers.ScalarMap[str, bytes]
    sent: int
    def __init__(self, federation: _Optional[str] = ..., roster_version: _Optional[int] = ..., sender: _Optional[str] = ..., generation: _Optional[int] = ..., reply_to: _Optional[str] = ..., mailbox: _Optional[str] = ..., keys: _Optional[_Mapping[str, bytes]] = ..., sent: _Optional[int] = ...) -> None: ...

class Content(_message.Message):
    __slots__ = ("request", "reply", "status", "want", "envelope", "parcels")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    WANT_FIELD_NUMBER: _ClassVar[int]
    ENVELOPE_FIELD_NUMBER: _ClassVar[int]
    PARCELS_FIELD_NUMBER: _ClassVar[int]
    request: Request
    reply: Reply
    status: Status
    want: Want
    envelope: Envelope
    parcels: _containers.RepeatedCompositeFieldContainer[Parcel]
    def __init__(self, request: _Optional[_Union[Request, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., status: _Optional[_Union[Status, _Mapping]] = ..., want: _Optional[_Union[Want, _Mapping]] = ..., envelope: _Optional[_Union[Envelope, _Mapping]] = ..., parcels: _Optional[_Iterable[_Union[Parcel, _Mapping]]] = ...) -> None: ...

class Envelope(_message.Message):
    __slots__ = ("ticket", "protocol", "request")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    ticket: Ticket
    protocol: int
    request: bytes
    def __init__(self, ticket: _Optional[_Union[Ticket, _Mapping]] = ..., protocol: _Optional[int] = ..., request: _Optional[bytes] = ...) -> None: ...

class Parcel(_message.Message):
    __slots__ = ("label", "id", "size", "key", "digests", "follows", "inline")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    INLINE_FIELD_NUMBER: _ClassVar[int]
    label: str
    id: bytes
    size: int
    key: bytes
    digests: bytes
    follows: bool
    inline: bytes
    def __init__(self, label: _Optional[str] = ..., id: _Optional[bytes] = ..., size: _Optional[int] = ..., key: _Optional[bytes] = ..., digests: _Optional[bytes] = ..., follows: bool = ..., inline: _Optional[bytes] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("parcel", "index", "ciphertext")
    PARCEL_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    CIPHERTEXT_FIELD_NUMBER: _ClassVar[int]
    parcel: bytes
    index: int
    ciphertext: bytes
    def __init__(self, parcel: _Optional[bytes] = ..., index: _Optional[int] = ..., ciphertext: _Optional[bytes] = ...) -> None: ...

class Want(_message.Message):
    __slots__ = ("parcel", "indices", "prompted")
    PARCEL_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    PROMPTED_FIELD_NUMBER: _ClassVar[int]
    parcel: bytes
    indices: _containers.RepeatedScalarFieldContainer[int]
    prompted: int
    def __init__(self, parcel: _Optional[bytes] = ..., indices: _Optional[_Iterable[int]] = ..., prompted: _Optional[int] = ...) -> None: ...

class Ticket(_message.Message):
    __slots__ = ("run", "round", "step")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    run: str
    round: int
    step: str
    def __init__(self, run: _Optional[str] = ..., round: _Optional[int] = ..., step: _Optional[str] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("ticket", "attempt", "search", "ping", "submit", "train", "gradients", "cancel", "remote", "masking", "open_session", "compute", "propose", "deliver", "settle", "remove", "setup", "assignments", "secrecy")
    class AssignmentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Assignment
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Assignment, _Mapping]] = ...) -> None: ...
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SEARCH_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    REMOTE_FIELD_NUMBER: _ClassVar[int]
    MASKING_FIELD_NUMBER: _ClassVar[int]
    OPEN_SESSION_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_FIELD_NUMBER: _ClassVar[int]
    PROPOSE_FIELD_NUMBER: _ClassVar[int]
    DELIVER_FIELD_NUMBER: _ClassVar[int]
    SETTLE_FIELD_NUMBER: _ClassVar[int]
    REMOVE_FIELD_NUMBER: _ClassVar[int]
    SETUP_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENTS_FIELD_NUMBER: _ClassVar[int]
    SECRECY_FIELD_NUMBER: _ClassVar[int]
    ticket: Ticket
    attempt: int
    search: Search
    ping: Ping
    submit: Submit
    train: Train
    gradients: Gradients
    cancel: Cancel
    remote: Remote
    masking: Masking
    open_session: OpenSession
    compute: Compute
    propose: Propose
    deliver: Deliver
    settle: Settle
    remove: Remove
    setup: Setup
    assignments: _containers.MessageMap[str, Assignment]
    secrecy: Secrecy
    def __init__(self, ticket: _Optional[_Union[Ticket, _Mapping]] = ..., attempt: _Optional[int] = ..., search: _Optional[_Union[Search, _Mapping]] = ..., ping: _Optional[_Union[Ping, _Mapping]] = ..., submit: _Optional[_Union[Submit, _Mapping]] = ..., train: _Optional[_Union[Train, _Mapping]] = ..., gradients: _Optional[_Union[Gradients, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., remote: _Optional[_Union[Remote, _Mapping]] = ..., masking: _Optional[_Union[Masking, _Mapping]] = ..., open_session: _Optional[_Union[OpenSession, _Mapping]] = ..., compute: _Optional[_Union[Compute, _Mapping]] = ..., propose: _Optional[_Union[Propose, _Mapping]] = ..., deliver: _Optional[_Union[Deliver, _Mapping]] = ..., settle: _Optional[_Union[Settle, _Mapping]] = ..., remove: _Optional[_Union[Remove, _Mapping]] = ..., setup: _Optional[_Union[Setup, _Mapping]] = ..., assignments: _Optional[_Mapping[str, Assignment]] = ..., secrecy: _Optional[_Union[Secrecy, _Mapping]] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("dataset", "base", "keep", "preparation", "base_run", "revisions")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    PREPARATION_FIELD_NUMBER: _ClassVar[int]
    BASE_RUN_FIELD_NUMBER: _ClassVar[int]
    REVISIONS_FIELD_NUMBER: _ClassVar[int]
    dataset: str
    base: int
    keep: _containers.RepeatedScalarFieldContainer[int]
    preparation: Preparation
    base_run: str
    revisions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dataset: _Optional[str] = ..., base: _Optional[int] = ..., keep: _Optional[_Iterable[int]] = ..., preparation: _Optional[_Union[Preparation, _Mapping]] = ..., base_run: _Optional[str] = ..., revisions: _Optional[_Iterable[int]] = ...) -> None: ...

class Preparation(_message.Message):
    __slots__ = ("stages", "study")
    STAGES_FIELD_NUMBER: _ClassVar[int]
    STUDY_FIELD_NUMBER: _ClassVar[int]
    stages: _containers.RepeatedCompositeFieldContainer[Stage]
    study: Study
    def __init__(self, stages: _Optional[_Iterable[_Union[Stage, _Mapping]]] = ..., study: _Optional[_Union[Study, _Mapping]] = ...) -> None: ...

class Stage(_message.Message):
    __slots__ = ("where", "fold", "derive", "predict", "apply")
    WHERE_FIELD_NUMBER: _ClassVar[int]
    FOLD_FIELD_NUMBER: _ClassVar[int]
    DERIVE_FIELD_NUMBER: _ClassVar[int]
    PREDICT_FIELD_NUMBER: _ClassVar[int]
    APPLY_FIELD_NUMBER: _ClassVar[int]
    where: Where
    fold: Fold
    derive: Derive
    predict: Predict
    apply: Apply
    def __init__(self, where: _Optional[_Union[Where, _Mapping]] = ..., fold: _Optional[_Union[Fold, _Mapping]] = ..., derive: _Optional[_Union[Derive, _Mapping]] = ..., predict: _Optional[_Union[Predict, _Mapping]] = ..., apply: _Optional[_Union[Apply, _Mapping]] = ...) -> None: ...

class Where(_message.Message):
    __slots__ = ("expression",)
    EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    expression: str
    def __init__(self, expression: _Optional[str] = ...) -> None: ...

class Fold(_message.Message):
    __slots__ = ("folds", "number", "held_out")
    FOLDS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    HELD_OUT_FIELD_NUMBER: _ClassVar[int]
    folds: int
    number: int
    held_out: bool
    def __init__(self, folds: _Optional[int] = ..., number: _Optional[int] = ..., held_out: bool = ...) -> None: ...

class Derive(_message.Message):
    __slots__ = ("name", "expression", "by_node")
    class ByNodeEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    BY_NODE_FIELD_NUMBER: _ClassVar[int]
    name: str
    expression: str
    by_node: _containers.ScalarMap[str, str]
    def __init__(self, name: _Optional[str] = ..., expression: _Optional[str] = ..., by_node: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Predict(_message.Message):
    __slots__ = ("name", "model", "by_site")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    BY_SITE_FIELD_NUMBER: _ClassVar[int]
    name: str
    model: str
    by_site: bool
    def __init__(self, name: _Optional[str] = ..., model: _Optional[str] = ..., by_site: bool = ...) -> None: ...

class Apply(_message.Message):
    __slots__ = ("name", "source", "step", "columns", "call")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    name: str
    source: str
    step: str
    columns: _containers.RepeatedScalarFieldContainer[str]
    call: str
    def __init__(self, name: _Optional[str] = ..., source: _Optional[str] = ..., step: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ..., call: _Optional[str] = ...) -> None: ...

class Study(_message.Message):
    __slots__ = ("title", "purpose", "reference", "columns", "until", "exact_times")
    TITLE_FIELD_NUMBER: _ClassVar[int]
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    EXACT_TIMES_FIELD_NUMBER: _ClassVar[int]
    title: str
    purpose: str
    reference: str
    columns: _containers.RepeatedScalarFieldContainer[str]
    until: str
    exact_times: bool
    def __init__(self, title: _Optional[str] = ..., purpose: _Optional[str] = ..., reference: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ..., until: _Optional[str] = ..., exact_times: bool = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("preparation", "side", "holdout", "group")
    PREPARATION_FIELD_NUMBER: _ClassVar[int]
    SIDE_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    preparation: Preparation
    side: Side
    holdout: float
    group: str
    def __init__(self, preparation: _Optional[_Union[Preparation, _Mapping]] = ..., side: _Optional[_Union[Side, str]] = ..., holdout: _Optional[float] = ..., group: _Optional[str] = ...) -> None: ...

class Thresholds(_message.Message):
    __slots__ = ("min_rows", "min_update_rows", "min_cell", "rows_per_parameter", "local")
    MIN_ROWS_FIELD_NUMBER: _ClassVar[int]
    MIN_UPDATE_ROWS_FIELD_NUMBER: _ClassVar[int]
    MIN_CELL_FIELD_NUMBER: _ClassVar[int]
    ROWS_PER_PARAMETER_FIELD_NUMBER: _ClassVar[int]
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    min_rows: int
    min_update_rows: int
    min_cell: int
    rows_per_parameter: int
    local: bool
    def __init__(self, min_rows: _Optional[int] = ..., min_update_rows: _Optional[int] = ..., min_cell: _Optional[int] = ..., rows_per_parameter: _Optional[int] = ..., local: bool = ...) -> None: ...

class Secrecy(_message.Message):
    __slots__ = ("cohort", "threshold", "weighted")
    COHORT_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    WEIGHTED_FIELD_NUMBER: _ClassVar[int]
    cohort: _containers.RepeatedScalarFieldContainer[str]
    threshold: int
    weighted: bool
    def __init__(self, cohort: _Optional[_Iterable[str]] = ..., threshold: _Optional[int] = ..., weighted: bool = ...) -> None: ...

class Setup(_message.Message):
    __slots__ = ("source", "framework", "fields", "seed", "batch_size", "holdout", "group", "columns", "labels", "assets", "recipe", "private", "model_bytes")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FRAMEWORK_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    ASSETS_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_FIELD_NUMBER: _ClassVar[int]
    MODEL_BYTES_FIELD_NUMBER: _ClassVar[int]
    source: str
    framework: str
    fields: Value
    seed: int
    batch_size: int
    holdout: float
    group: str
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    labels: Labels
    assets: _containers.RepeatedCompositeFieldContainer[Asset]
    recipe: Value
    private: bool
    model_bytes: int
    def __init__(self, source: _Optional[str] = ..., framework: _Optional[str] = ..., fields: _Optional[_Union[Value, _Mapping]] = ..., seed: _Optional[int] = ..., batch_size: _Optional[int] = ..., holdout: _Optional[float] = ..., group: _Optional[str] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., labels: _Optional[_Union[Labels, _Mapping]] = ..., assets: _Optional[_Iterable[_Union[Asset, _Mapping]]] = ..., recipe: _Optional[_Union[Value, _Mapping]] = ..., private: bool = ..., model_bytes: _Optional[int] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("name", "type", "description", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: str
    description: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., description: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Labels(_message.Message):
    __slots__ = ("categories", "classes", "features")
    CATEGORIES_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    categories: Value
    classes: Value
    features: int
    def __init__(self, categories: _Optional[_Union[Value, _Mapping]] = ..., classes: _Optional[_Union[Value, _Mapping]] = ..., features: _Optional[int] = ...) -> None: ...

class Asset(_message.Message):
    __slots__ = ("path", "size", "sha256")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    path: str
    size: int
    sha256: str
    def __init__(self, path: _Optional[str] = ..., size: _Optional[int] = ..., sha256: _Optional[str] = ...) -> None: ...

class Search(_message.Message):
    __slots__ = ("tags",)
    TAGS_FIELD_NUMBER: _ClassVar[int]
    tags: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tags: _Optional[_Iterable[str]] = ...) -> None: ...

class Ping(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Submit(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Propose(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Deliver(_message.Message):
    __slots__ = ("name", "run", "round", "inputs", "local", "card")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    CARD_FIELD_NUMBER: _ClassVar[int]
    name: str
    run: str
    round: int
    inputs: Inputs
    local: _containers.RepeatedScalarFieldContainer[str]
    card: str
    def __init__(self, name: _Optional[str] = ..., run: _Optional[str] = ..., round: _Optional[int] = ..., inputs: _Optional[_Union[Inputs, _Mapping]] = ..., local: _Optional[_Iterable[str]] = ..., card: _Optional[str] = ...) -> None: ...

class Inputs(_message.Message):
    __slots__ = ("data_type", "identifier", "features", "files", "orientation", "preparation", "sites")
    DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
    IDENTIFIER_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    ORIENTATION_FIELD_NUMBER: _ClassVar[int]
    PREPARATION_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    data_type: str
    identifier: str
    features: _containers.RepeatedScalarFieldContainer[str]
    files: _containers.RepeatedScalarFieldContainer[str]
    orientation: str
    preparation: Preparation
    sites: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, data_type: _Optional[str] = ..., identifier: _Optional[str] = ..., features: _Optional[_Iterable[str]] = ..., files: _Optional[_Iterable[str]] = ..., orientation: _Optional[str] = ..., preparation: _Optional[_Union[Preparation, _Mapping]] = ..., sites: _Optional[_Iterable[str]] = ...) -> None: ...

class Train(_message.Message):
    __slots__ = ("epochs", "steps", "privacy", "compression", "accumulate", "clip_norm", "precision")
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    PRIVACY_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATE_FIELD_NUMBER: _ClassVar[int]
    CLIP_NORM_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    epochs: int
    steps: int
    privacy: Privacy
    compression: Compression
    accumulate: int
    clip_norm: float
    precision: str
    def __init__(self, epochs: _Optional[int] = ..., steps: _Optional[int] = ..., privacy: _Optional[_Union[Privacy, _Mapping]] = ..., compression: _Optional[_Union[Compression, _Mapping]] = ..., accumulate: _Optional[int] = ..., clip_norm: _Optional[float] = ..., precision: _Optional[str] = ...) -> None: ...

class Privacy(_message.Message):
    __slots__ = ("noise", "epsilon", "delta", "clip", "rounds")
    NOISE_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    CLIP_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    noise: float
    epsilon: float
    delta: float
    clip: float
    rounds: int
    def __init__(self, noise: _Optional[float] = ..., epsilon: _Optional[float] = ..., delta: _Optional[float] = ..., clip: _Optional[float] = ..., rounds: _Optional[int] = ...) -> None: ...

class Compression(_message.Message):
    __slots__ = ("kind", "fraction")
    KIND_FIELD_NUMBER: _ClassVar[int]
    FRACTION_FIELD_NUMBER: _ClassVar[int]
    kind: str
    fraction: float
    def __init__(self, kind: _Optional[str] = ..., fraction: _Optional[float] = ...) -> None: ...

class OpenSession(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Compute(_message.Message):
    __slots__ = ("step", "side", "round", "secure")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SIDE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SECURE_FIELD_NUMBER: _ClassVar[int]
    step: str
    side: Side
    round: int
    secure: SecureCall
    def __init__(self, step: _Optional[str] = ..., side: _Optional[_Union[Side, str]] = ..., round: _Optional[int] = ..., secure: _Optional[_Union[SecureCall, _Mapping]] = ...) -> None: ...

class SecureCall(_message.Message):
    __slots__ = ("session", "number", "keys")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    session: str
    number: int
    keys: _containers.RepeatedCompositeFieldContainer[Signed]
    def __init__(self, session: _Optional[str] = ..., number: _Optional[int] = ..., keys: _Optional[_Iterable[_Union[Signed, _Mapping]]] = ...) -> None: ...

class Masking(_message.Message):
    __slots__ = ("verb", "part", "statements", "encoding", "shares")
    class SharesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: SealedShares
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[SealedShares, _Mapping]] = ...) -> None: ...
    VERB_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    STATEMENTS_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    verb: str
    part: int
    statements: _containers.RepeatedCompositeFieldContainer[Signed]
    encoding: Encoding
    shares: _containers.MessageMap[str, SealedShares]
    def __init__(self, verb: _Optional[str] = ..., part: _Optional[int] = ..., statements: _Optional[_Iterable[_Union[Signed, _Mapping]]] = ..., encoding: _Optional[_Union[Encoding, _Mapping]] = ..., shares: _Optional[_Mapping[str, SealedShares]] = ...) -> None: ...

class Encoding(_message.Message):
    __slots__ = ("bits", "exponents")
    BITS_FIELD_NUMBER: _ClassVar[int]
    EXPONENTS_FIELD_NUMBER: _ClassVar[int]
    bits: int
    exponents: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, bits: _Optional[int] = ..., exponents: _Optional[_Iterable[int]] = ...) -> None: ...

class SealedShares(_message.Message):
    __slots__ = ("by_recipient",)
    class ByRecipientEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    BY_RECIPIENT_FIELD_NUMBER: _ClassVar[int]
    by_recipient: _containers.ScalarMap[str, bytes]
    def __init__(self, by_recipient: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class Gradients(_message.Message):
    __slots__ = ("round",)
    ROUND_FIELD_NUMBER: _ClassVar[int]
    round: int
    def __init__(self, round: _Optional[int] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("until", "run")
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    until: int
    run: str
    def __init__(self, until: _Optional[int] = ..., run: _Optional[str] = ...) -> None: ...

class Settle(_message.Message):
    __slots__ = ("run", "round")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    run: str
    round: int
    def __init__(self, run: _Optional[str] = ..., round: _Optional[int] = ...) -> None: ...

class Remove(_message.Message):
    __slots__ = ("run",)
    RUN_FIELD_NUMBER: _ClassVar[int]
    run: str
    def __init__(self, run: _Optional[str] = ...) -> None: ...

class Remote(_message.Message):
    __slots__ = ("operate", "search", "get", "disclose", "pull", "received", "freed", "datasets", "payload", "timeout")
    OPERATE_FIELD_NUMBER: _ClassVar[int]
    SEARCH_FIELD_NUMBER: _ClassVar[int]
    GET_FIELD_NUMBER: _ClassVar[int]
    DISCLOSE_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    FREED_FIELD_NUMBER: _ClassVar[int]
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    operate: Operate
    search: Search
    get: ObjectRequestMessage
    disclose: Disclose
    pull: Pull
    received: Received
    freed: _containers.RepeatedScalarFieldContainer[int]
    datasets: _containers.RepeatedScalarFieldContainer[str]
    payload: bytes
    timeout: float
    def __init__(self, operate: _Optional[_Union[Operate, _Mapping]] = ..., search: _Optional[_Union[Search, _Mapping]] = ..., get: _Optional[_Union[ObjectRequestMessage, _Mapping]] = ..., disclose: _Optional[_Union[Disclose, _Mapping]] = ..., pull: _Optional[_Union[Pull, _Mapping]] = ..., received: _Optional[_Union[Received, _Mapping]] = ..., freed: _Optional[_Iterable[int]] = ..., datasets: _Optional[_Iterable[str]] = ..., payload: _Optional[bytes] = ..., timeout: _Optional[float] = ...) -> None: ...

class Operate(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Disclose(_message.Message):
    __slots__ = ("id", "reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    id: int
    reason: str
    def __init__(self, id: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class Received(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class Pull(_message.Message):
    __slots__ = ("id", "source", "reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    id: int
    source: str
    reason: str
    def __init__(self, id: _Optional[int] = ..., source: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("ticket", "attempt", "failure", "found", "pong", "submitted", "computed", "returned", "session_opened")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    PONG_FIELD_NUMBER: _ClassVar[int]
    SUBMITTED_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_FIELD_NUMBER: _ClassVar[int]
    RETURNED_FIELD_NUMBER: _ClassVar[int]
    SESSION_OPENED_FIELD_NUMBER: _ClassVar[int]
    ticket: Ticket
    attempt: int
    failure: Failure
    found: Found
    pong: Pong
    submitted: Submitted
    computed: Computed
    returned: Returned
    session_opened: SessionOpened
    def __init__(self, ticket: _Optional[_Union[Ticket, _Mapping]] = ..., attempt: _Optional[int] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., found: _Optional[_Union[Found, _Mapping]] = ..., pong: _Optional[_Union[Pong, _Mapping]] = ..., submitted: _Optional[_Union[Submitted, _Mapping]] = ..., computed: _Optional[_Union[Computed, _Mapping]] = ..., returned: _Optional[_Union[Returned, _Mapping]] = ..., session_opened: _Optional[_Union[SessionOpened, _Mapping]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message", "private")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    private: str
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ..., private: _Optional[str] = ...) -> None: ...

class Found(_message.Message):
    __slots__ = ("datasets",)
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    datasets: _containers.RepeatedCompositeFieldContainer[Listing]
    def __init__(self, datasets: _Optional[_Iterable[_Union[Listing, _Mapping]]] = ...) -> None: ...

class Listing(_message.Message):
    __slots__ = ("name", "rows", "columns", "identifier", "data_type", "whole", "unsettled", "budgeted", "min_secure_nodes", "local_thresholds", "require_secure", "orientation", "revision", "files", "tags", "uses")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    IDENTIFIER_FIELD_NUMBER: _ClassVar[int]
    DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    UNSETTLED_FIELD_NUMBER: _ClassVar[int]
    BUDGETED_FIELD_NUMBER: _ClassVar[int]
    MIN_SECURE_NODES_FIELD_NUMBER: _ClassVar[int]
    LOCAL_THRESHOLDS_FIELD_NUMBER: _ClassVar[int]
    REQUIRE_SECURE_FIELD_NUMBER: _ClassVar[int]
    ORIENTATION_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    USES_FIELD_NUMBER: _ClassVar[int]
    name: str
    rows: int
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    identifier: str
    data_type: str
    whole: _containers.RepeatedScalarFieldContainer[str]
    unsettled: _containers.RepeatedScalarFieldContainer[str]
    budgeted: bool
    min_secure_nodes: int
    local_thresholds: bool
    require_secure: bool
    orientation: str
    revision: int
    files: _containers.RepeatedScalarFieldContainer[str]
    tags: _containers.RepeatedScalarFieldContainer[str]
    uses: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., rows: _Optional[int] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., identifier: _Optional[str] = ..., data_type: _Optional[str] = ..., whole: _Optional[_Iterable[str]] = ..., unsettled: _Optional[_Iterable[str]] = ..., budgeted: bool = ..., min_secure_nodes: _Optional[int] = ..., local_thresholds: bool = ..., require_secure: bool = ..., orientation: _Optional[str] = ..., revision: _Optional[int] = ..., files: _Optional[_Iterable[str]] = ..., tags: _Optional[_Iterable[str]] = ..., uses: _Optional[_Iterable[str]] = ...) -> None: ...

class Pong(_message.Message):
    __slots__ = ("versions", "running", "queued", "paused")
    class VersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    versions: _containers.ScalarMap[str, str]
    running: int
    queued: int
    paused: bool
    def __init__(self, versions: _Optional[_Mapping[str, str]] = ..., running: _Optional[int] = ..., queued: _Optional[int] = ..., paused: bool = ...) -> None: ...

class Submitted(_message.Message):
    __slots__ = ("status", "missing_imports", "detail")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    MISSING_IMPORTS_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    status: str
    missing_imports: _containers.RepeatedScalarFieldContainer[str]
    detail: str
    def __init__(self, status: _Optional[str] = ..., missing_imports: _Optional[_Iterable[str]] = ..., detail: _Optional[str] = ...) -> None: ...

class Computed(_message.Message):
    __slots__ = ("rows", "steps", "loss", "revision")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    rows: int
    steps: int
    loss: float
    revision: int
    def __init__(self, rows: _Optional[int] = ..., steps: _Optional[int] = ..., loss: _Optional[float] = ..., revision: _Optional[int] = ...) -> None: ...

class SessionOpened(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: Signed
    def __init__(self, key: _Optional[_Union[Signed, _Mapping]] = ...) -> None: ...

class Returned(_message.Message):
    __slots__ = ("payload", "failure", "disclosure", "outdated", "is_kept")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    DISCLOSURE_FIELD_NUMBER: _ClassVar[int]
    OUTDATED_FIELD_NUMBER: _ClassVar[int]
    IS_KEPT_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    failure: Failure
    disclosure: Disclosure
    outdated: _containers.RepeatedScalarFieldContainer[str]
    is_kept: bool
    def __init__(self, payload: _Optional[bytes] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., disclosure: _Optional[_Union[Disclosure, _Mapping]] = ..., outdated: _Optional[_Iterable[str]] = ..., is_kept: bool = ...) -> None: ...

class Disclosure(_message.Message):
    __slots__ = ("token", "value", "operations", "poisoned", "datasets", "cautions")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    POISONED_FIELD_NUMBER: _ClassVar[int]
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    CAUTIONS_FIELD_NUMBER: _ClassVar[int]
    token: str
    value: str
    operations: _containers.RepeatedScalarFieldContainer[str]
    poisoned: bool
    datasets: _containers.RepeatedScalarFieldContainer[str]
    cautions: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, token: _Optional[str] = ..., value: _Optional[str] = ..., operations: _Optional[_Iterable[str]] = ..., poisoned: bool = ..., datasets: _Optional[_Iterable[str]] = ..., cautions: _Optional[_Iterable[str]] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("ticket", "phase", "detail")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    ticket: Ticket
    phase: Phase
    detail: str
    def __init__(self, ticket: _Optional[_Union[Ticket, _Mapping]] = ..., phase: _Optional[_Union[Phase, str]] = ..., detail: _Optional[str] = ...) -> None: ...

class Statement(_message.Message):
    __slots__ = ("author", "context", "offer", "receipt", "confirmation", "session_key", "counts_receipt")
    AUTHOR_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATION_FIELD_NUMBER: _ClassVar[int]
    SESSION_KEY_FIELD_NUMBER: _ClassVar[int]
    COUNTS_RECEIPT_FIELD_NUMBER: _ClassVar[int]
    author: str
    context: bytes
    offer: Offer
    receipt: Receipt
    confirmation: Confirmation
    session_key: SessionKey
    counts_receipt: CountsReceipt
    def __init__(self, author: _Optional[str] = ..., context: _Optional[bytes] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., receipt: _Optional[_Union[Receipt, _Mapping]] = ..., confirmation: _Optional[_Union[Confirmation, _Mapping]] = ..., session_key: _Optional[_Union[SessionKey, _Mapping]] = ..., counts_receipt: _Optional[_Union[CountsReceipt, _Mapping]] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("rows", "least", "keys", "seeds")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    LEAST_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    least: int
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    seeds: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, rows: _Optional[int] = ..., least: _Optional[int] = ..., keys: _Optional[_Iterable[bytes]] = ..., seeds: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("part", "members", "least", "terms")
    PART_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    LEAST_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    part: int
    members: _containers.RepeatedScalarFieldContainer[str]
    least: int
    terms: bytes
    def __init__(self, part: _Optional[int] = ..., members: _Optional[_Iterable[str]] = ..., least: _Optional[int] = ..., terms: _Optional[bytes] = ...) -> None: ...

class Confirmation(_message.Message):
    __slots__ = ("part", "members", "least", "survivors")
    PART_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    LEAST_FIELD_NUMBER: _ClassVar[int]
    SURVIVORS_FIELD_NUMBER: _ClassVar[int]
    part: int
    members: _containers.RepeatedScalarFieldContainer[str]
    least: int
    survivors: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, part: _Optional[int] = ..., members: _Optional[_Iterable[str]] = ..., least: _Optional[int] = ..., survivors: _Optional[_Iterable[str]] = ...) -> None: ...

class SessionKey(_message.Message):
    __slots__ = ("public", "thresholds", "terms", "sealed")
    class SealedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    PUBLIC_FIELD_NUMBER: _ClassVar[int]
    THRESHOLDS_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    SEALED_FIELD_NUMBER: _ClassVar[int]
    public: bytes
    thresholds: Thresholds
    terms: bytes
    sealed: _containers.ScalarMap[str, bytes]
    def __init__(self, public: _Optional[bytes] = ..., thresholds: _Optional[_Union[Thresholds, _Mapping]] = ..., terms: _Optional[bytes] = ..., sealed: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class CountsReceipt(_message.Message):
    __slots__ = ("call", "request", "question", "known", "digest", "own")
    CALL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    KNOWN_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    OWN_FIELD_NUMBER: _ClassVar[int]
    call: int
    request: bytes
    question: bytes
    known: int
    digest: bytes
    own: bytes
    def __init__(self, call: _Optional[int] = ..., request: _Optional[bytes] = ..., question: _Optional[bytes] = ..., known: _Optional[int] = ..., digest: _Optional[bytes] = ..., own: _Optional[bytes] = ...) -> None: ...

class WorkerMessage(_message.Message):
    __slots__ = ("config", "job", "progress", "finished", "object_command", "count", "extract", "score", "make_column")
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    OBJECT_COMMAND_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    EXTRACT_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    MAKE_COLUMN_FIELD_NUMBER: _ClassVar[int]
    config: WorkerConfig
    job: WorkerJob
    progress: Progress
    finished: Finished
    object_command: ObjectCommand
    count: Count
    extract: Extract
    score: Score
    make_column: MakeColumn
    def __init__(self, config: _Optional[_Union[WorkerConfig, _Mapping]] = ..., job: _Optional[_Union[WorkerJob, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., finished: _Optional[_Union[Finished, _Mapping]] = ..., object_command: _Optional[_Union[ObjectCommand, _Mapping]] = ..., count: _Optional[_Union[Count, _Mapping]] = ..., extract: _Optional[_Union[Extract, _Mapping]] = ..., score: _Optional[_Union[Score, _Mapping]] = ..., make_column: _Optional[_Union[MakeColumn, _Mapping]] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("files",)
    FILES_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, files: _Optional[_Iterable[str]] = ...) -> None: ...

class WorkerConfig(_message.Message):
    __slots__ = ("node", "scratch", "path", "device", "threads", "confine", "max_memory", "max_file", "researcher", "folders")
    NODE_FIELD_NUMBER: _ClassVar[int]
    SCRATCH_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    CONFINE_FIELD_NUMBER: _ClassVar[int]
    MAX_MEMORY_FIELD_NUMBER: _ClassVar[int]
    MAX_FILE_FIELD_NUMBER: _ClassVar[int]
    RESEARCHER_FIELD_NUMBER: _ClassVar[int]
    FOLDERS_FIELD_NUMBER: _ClassVar[int]
    node: str
    scratch: str
    path: str
    device: str
    threads: int
    confine: bool
    max_memory: int
    max_file: int
    researcher: str
    folders: _containers.RepeatedCompositeFieldContainer[Folder]
    def __init__(self, node: _Optional[str] = ..., scratch: _Optional[str] = ..., path: _Optional[str] = ..., device: _Optional[str] = ..., threads: _Optional[int] = ..., confine: bool = ..., max_memory: _Optional[int] = ..., max_file: _Optional[int] = ..., researcher: _Optional[str] = ..., folders: _Optional[_Iterable[_Union[Folder, _Mapping]]] = ...) -> None: ...

class Folder(_message.Message):
    __slots__ = ("dataset", "path")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    dataset: str
    path: str
    def __init__(self, dataset: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class WorkerJob(_message.Message):
    __slots__ = ("request", "files", "thresholds", "max_steps", "selection", "inputs", "pooling", "budgeted", "mechanism", "any_expression", "require_secure", "may_boost", "sent_once")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    THRESHOLDS_FIELD_NUMBER: _ClassVar[int]
    MAX_STEPS_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    BUDGETED_FIELD_NUMBER: _ClassVar[int]
    MECHANISM_FIELD_NUMBER: _ClassVar[int]
    ANY_EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    REQUIRE_SECURE_FIELD_NUMBER: _ClassVar[int]
    MAY_BOOST_FIELD_NUMBER: _ClassVar[int]
    SENT_ONCE_FIELD_NUMBER: _ClassVar[int]
    request: Request
    files: _containers.RepeatedScalarFieldContainer[str]
    thresholds: Thresholds
    max_steps: int
    selection: SelectionCounts
    inputs: bytes
    pooling: Pooling
    budgeted: bool
    mechanism: Mechanism
    any_expression: bool
    require_secure: bool
    may_boost: bool
    sent_once: str
    def __init__(self, request: _Optional[_Union[Request, _Mapping]] = ..., files: _Optional[_Iterable[str]] = ..., thresholds: _Optional[_Union[Thresholds, _Mapping]] = ..., max_steps: _Optional[int] = ..., selection: _Optional[_Union[SelectionCounts, _Mapping]] = ..., inputs: _Optional[bytes] = ..., pooling: _Optional[_Union[Pooling, _Mapping]] = ..., budgeted: bool = ..., mechanism: _Optional[_Union[Mechanism, _Mapping]] = ..., any_expression: bool = ..., require_secure: bool = ..., may_boost: bool = ..., sent_once: _Optional[str] = ...) -> None: ...

class Count(_message.Message):
    __slots__ = ("selection", "thresholds", "any_expression", "files")
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    THRESHOLDS_FIELD_NUMBER: _ClassVar[int]
    ANY_EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    selection: Selection
    thresholds: Thresholds
    any_expression: bool
    files: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, selection: _Optional[_Union[Selection, _Mapping]] = ..., thresholds: _Optional[_Union[Thresholds, _Mapping]] = ..., any_expression: bool = ..., files: _Optional[_Iterable[str]] = ...) -> None: ...

class Extract(_message.Message):
    __slots__ = ("preparation", "any_expression", "files", "columns", "thresholds")
    PREPARATION_FIELD_NUMBER: _ClassVar[int]
    ANY_EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    THRESHOLDS_FIELD_NUMBER: _ClassVar[int]
    preparation: Preparation
    any_expression: bool
    files: _containers.RepeatedScalarFieldContainer[str]
    columns: _containers.RepeatedScalarFieldContainer[str]
    thresholds: Thresholds
    def __init__(self, preparation: _Optional[_Union[Preparation, _Mapping]] = ..., any_expression: bool = ..., files: _Optional[_Iterable[str]] = ..., columns: _Optional[_Iterable[str]] = ..., thresholds: _Optional[_Union[Thresholds, _Mapping]] = ...) -> None: ...

class MakeColumn(_message.Message):
    __slots__ = ("change", "least", "files")
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    LEAST_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    change: Apply
    least: int
    files: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, change: _Optional[_Union[Apply, _Mapping]] = ..., least: _Optional[int] = ..., files: _Optional[_Iterable[str]] = ...) -> None: ...

class Lacking(_message.Message):
    __slots__ = ("origins",)
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    origins: _containers.RepeatedCompositeFieldContainer[Preparation]
    def __init__(self, origins: _Optional[_Iterable[_Union[Preparation, _Mapping]]] = ...) -> None: ...

class SelectionCounts(_message.Message):
    __slots__ = ("filtered", "included", "excluded", "selected", "other_side", "slots")
    FILTERED_FIELD_NUMBER: _ClassVar[int]
    INCLUDED_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_FIELD_NUMBER: _ClassVar[int]
    SELECTED_FIELD_NUMBER: _ClassVar[int]
    OTHER_SIDE_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    filtered: bool
    included: int
    excluded: int
    selected: int
    other_side: int
    slots: _containers.RepeatedCompositeFieldContainer[Slot]
    def __init__(self, filtered: bool = ..., included: _Optional[int] = ..., excluded: _Optional[int] = ..., selected: _Optional[int] = ..., other_side: _Optional[int] = ..., slots: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ...) -> None: ...

class Slot(_message.Message):
    __slots__ = ("number", "digest", "nearest", "too_near")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    NEAREST_FIELD_NUMBER: _ClassVar[int]
    TOO_NEAR_FIELD_NUMBER: _ClassVar[int]
    number: int
    digest: bytes
    nearest: int
    too_near: bool
    def __init__(self, number: _Optional[int] = ..., digest: _Optional[bytes] = ..., nearest: _Optional[int] = ..., too_near: bool = ...) -> None: ...

class Pooling(_message.Message):
    __slots__ = ("secret", "leads")
    SECRET_FIELD_NUMBER: _ClassVar[int]
    LEADS_FIELD_NUMBER: _ClassVar[int]
    secret: bytes
    leads: bool
    def __init__(self, secret: _Optional[bytes] = ..., leads: bool = ...) -> None: ...

class Mechanism(_message.Message):
    __slots__ = ("noise", "rate", "steps", "clip", "rows")
    NOISE_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    CLIP_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    noise: float
    rate: float
    steps: int
    clip: float
    rows: int
    def __init__(self, noise: _Optional[float] = ..., rate: _Optional[float] = ..., steps: _Optional[int] = ..., clip: _Optional[float] = ..., rows: _Optional[int] = ...) -> None: ...

class ObjectCommand(_message.Message):
    __slots__ = ("remote", "requesters", "files", "datasets", "released", "quota", "lease")
    REMOTE_FIELD_NUMBER: _ClassVar[int]
    REQUESTERS_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    remote: Remote
    requesters: _containers.RepeatedScalarFieldContainer[str]
    files: _containers.RepeatedScalarFieldContainer[str]
    datasets: _containers.RepeatedCompositeFieldContainer[Listing]
    released: _containers.RepeatedScalarFieldContainer[str]
    quota: int
    lease: int
    def __init__(self, remote: _Optional[_Union[Remote, _Mapping]] = ..., requesters: _Optional[_Iterable[str]] = ..., files: _Optional[_Iterable[str]] = ..., datasets: _Optional[_Iterable[_Union[Listing, _Mapping]]] = ..., released: _Optional[_Iterable[str]] = ..., quota: _Optional[int] = ..., lease: _Optional[int] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("done", "total")
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    done: int
    total: int
    def __init__(self, done: _Optional[int] = ..., total: _Optional[int] = ...) -> None: ...

class Finished(_message.Message):
    __slots__ = ("failure", "computed", "returned", "selection_counts", "lacking", "patients", "update_patients", "left_processes")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_FIELD_NUMBER: _ClassVar[int]
    RETURNED_FIELD_NUMBER: _ClassVar[int]
    SELECTION_COUNTS_FIELD_NUMBER: _ClassVar[int]
    LACKING_FIELD_NUMBER: _ClassVar[int]
    PATIENTS_FIELD_NUMBER: _ClassVar[int]
    UPDATE_PATIENTS_FIELD_NUMBER: _ClassVar[int]
    LEFT_PROCESSES_FIELD_NUMBER: _ClassVar[int]
    failure: Failure
    computed: Computed
    returned: Returned
    selection_counts: SelectionCounts
    lacking: Lacking
    patients: int
    update_patients: int
    left_processes: bool
    def __init__(self, failure: _Optional[_Union[Failure, _Mapping]] = ..., computed: _Optional[_Union[Computed, _Mapping]] = ..., returned: _Optional[_Union[Returned, _Mapping]] = ..., selection_counts: _Optional[_Union[SelectionCounts, _Mapping]] = ..., lacking: _Optional[_Union[Lacking, _Mapping]] = ..., patients: _Optional[int] = ..., update_patients: _Optional[int] = ..., left_processes: bool = ...) -> None: ...
