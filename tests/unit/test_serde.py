import dataclasses
import subprocess
import sys
import warnings
from collections import Counter, OrderedDict
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fedmq import ObjectMessage, ObjectRequestMessage, ProtocolError, deserialize, serialize
from fedmq.shared.serde import bundle, codec, messages, wire_pb2
from fedmq.shared.serde.messages import AuxVariable

ROOT = Path(__file__).parents[2]
TORCH_DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and not str(d).startswith("torch.q")}, key=str
)
NUMPY_DTYPES = [*"?bBhHiIlLqQefdgFDG", ">f4", ">i8", ">c16", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


@pytest.fixture(params=["message", "file", "content"])
def trip(request, tmp_path):
    def through_bundle(value):
        bundle.save(path := tmp_path / "bundle", value)
        return bundle.load(path) if request.param == "file" else bundle.parse(path.read_bytes())

    return (lambda value: deserialize(serialize(value))) if request.param == "message" else through_bundle


def random_bytes(count, boolean):
    return np.random.default_rng(0).integers(0, 2 if boolean else 256, count, dtype=np.uint8)


def same(a, b):
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if isinstance(a, dict):
        return same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b or repr(a) == repr(b)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_every_torch_dtype_keeps_its_bits(trip, dtype):
    raw = torch.from_numpy(random_bytes(6 * dtype.itemsize, dtype == torch.bool))
    back = trip(raw.view(dtype).reshape(2, 3))
    assert (back.dtype, back.shape) == (dtype, (2, 3))
    assert torch.equal(back.reshape(-1).view(torch.uint8), raw)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES, ids=str)
def test_every_numpy_dtype_keeps_its_bits(trip, dtype):
    dtype = np.dtype(dtype)
    array = random_bytes(6 * dtype.itemsize, dtype.kind == "b").view(dtype).reshape(2, 3)
    back = trip(array)
    assert same(back, array)
    assert back.flags.writeable and back.flags.aligned


def dense_layouts():
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    return {
        "scalar": torch.tensor(3.5),
        "empty": torch.empty(0, 3),
        "transposed": base.permute(3, 0, 2, 1),
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "sliced": base[1:, ::2, :, 1:4],
        "one element of a column": base[0, 0, :1, 2],
        "expanded": torch.arange(3.0).expand(4, 3),
        "conjugated": torch.tensor([1 + 2j, 3 - 1j]).conj(),
        "negated": torch.tensor([1 + 2j]).conj().imag,
    }


@pytest.mark.parametrize("name", dense_layouts())
def test_dense_layouts(trip, name):
    tensor = dense_layouts()[name]
    assert torch.equal(trip(tensor), tensor)
    array = tensor.resolve_conj().resolve_neg().numpy()
    assert same(trip(array), array)


def test_memory_order_survives(trip):
    assert trip(dense_layouts()["channels_last"]).is_contiguous(memory_format=torch.channels_last)
    assert trip(np.asfortranarray(np.ones((3, 4)))).flags.f_contiguous
    assert trip(np.arange(5)[::-1]).tolist() == [4, 3, 2, 1, 0]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc", "_mkldnn"])
def test_other_layouts(trip, layout):
    dense = torch.arange(16.0).reshape(4, 4).triu()
    if layout == "_mkldnn":
        tensor = dense.to_mkldnn()
    else:
        tensor = dense.to_sparse(layout=getattr(torch, layout), blocksize=(2, 2) if "_b" in layout else None)
    back = trip(tensor)
    assert back.layout == tensor.layout
    assert torch.equal(back.to_dense(), dense)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_uncoalesced_nested_and_quantized(trip):
    back = trip(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,)))
    assert not back.is_coalesced() and back.to_dense().tolist() == [0, 5, 0]
    for layout in (torch.jagged, torch.strided):
        back = trip(torch.nested.nested_tensor([torch.ones(2), torch.zeros(3)], layout=layout))
        assert back.layout == layout and [row.tolist() for row in back.unbind()] == [[1, 1], [0, 0, 0]]
    values = torch.arange(6.0).reshape(2, 3)
    for tensor in (
        torch.quantize_per_tensor(values, 0.1, 3, torch.qint8),
        torch.quantize_per_channel(values, torch.tensor([0.1, 0.3]), torch.tensor([1, 2]), 0, torch.quint8),
    ):
        assert torch.equal(trip(tensor), tensor)


def test_kinds_of_tensor_stay_what_they_were(trip):
    parameter, leaf, scalar = trip([torch.nn.Parameter(torch.ones(2)), torch.ones(1, requires_grad=True), np.int8(3)])
    assert type(parameter) is torch.nn.Parameter and parameter.requires_grad
    assert type(leaf) is torch.Tensor and leaf.requires_grad
    assert same(scalar, np.int8(3))


def test_object_messages_and_aux_variables(trip):
    sent = trip(ObjectMessage(torch.tensor([1, 2]), id=0, tags=("#a", "#b"), description="two"))
    assert (sent.object.tolist(), sent.id, sent.tags, sent.description) == ([1, 2], 0, ("#a", "#b"), "two")
    assert trip(ObjectMessage(None)) == ObjectMessage(None)
    assert trip(ObjectRequestMessage(7, "ann", "calibration")) == ObjectRequestMessage(7, "ann", "calibration")
    [aux] = trip([AuxVariable("scaffold", "state", {"w": np.arange(3.0)})])
    assert (aux.module, aux.name, aux.value["w"].tolist()) == ("scaffold", "state", [0, 1, 2])


keys = st.one_of(st.none(), st.booleans(), st.integers(), st.text(), st.binary())
numeric = st.one_of(arrays.floating_dtypes(), arrays.integer_dtypes(), arrays.complex_number_dtypes())
leaves = st.one_of(
    keys, st.floats(), st.complex_numbers(), st.sets(keys), arrays.arrays(numeric, arrays.array_shapes(min_dims=0))
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(OrderedDict),
        st.lists(keys).map(Counter),
    ),
    max_leaves=12,
)


@given(trees)
def test_any_tree_round_trips(tree):
    assert same(deserialize(serialize(tree)), tree)


def samples():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        eye = torch.eye(3)
        return {"a": [np.ones((2, 2), bool), eye.T], "b": (eye.to_sparse(), eye.to_sparse_csr(), ObjectMessage(2**70))}


@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=4), st.integers(0, 30))
def test_damaged_bytes_give_a_value_or_a_protocol_error(edits, cut):
    data = bytearray(serialize(samples()))
    for position, byte in edits:
        data[position % len(data)] = byte
    try:
        value = deserialize(bytes(data[: len(data) - cut * (cut % 2)]))
    except ProtocolError:
        return
    assert serialize(value)


@given(
    st.binary(max_size=60), st.sampled_from([messages.Frame, messages.Content, messages.Header, messages.WorkerMessage])
)
def test_random_bytes_give_a_message_or_a_protocol_error(data, kind):
    try:
        message = codec.decode(kind, data)
    except ProtocolError:
        return
    assert codec.decode(kind, codec.encode(message)) == message


@pytest.mark.parametrize(
    ("dense", "problem"),
    [
        ({"dtype": "<f4", "shape": [2**40, 2**40], "data": b"1234"}, "needs"),
        ({"dtype": "|O", "shape": [1], "data": bytes(8)}, "unknown dtype"),
        ({"dtype": "|b1", "shape": [1], "data": b"\x02"}, "0 and 1"),
        ({"dtype": "|u1", "shape": [1, 1], "order": [0, 0], "data": b"1"}, "order"),
        ({"dtype": "|u1", "shape": [1] * 33, "data": b"1"}, "32 axes"),
        ({"dtype": "|u1", "shape": [0, 2**63]}, "decode"),
    ],
)
def test_lying_descriptions_are_refused(dense, problem):
    document = wire_pb2.Document(version=1, root={"tensor": {"parts": [dense]}})
    with pytest.raises(ProtocolError, match=problem):
        deserialize(document.SerializeToString())


def test_sparse_indices_out_of_range_are_refused():
    document = wire_pb2.Document.FromString(serialize(torch.eye(3).to_sparse()))
    document.root.tensor.shape[:] = [2, 2]
    with pytest.raises(ProtocolError):
        deserialize(document.SerializeToString())


def test_limits():
    nested = 0
    for _ in range(codec.MAX_DEPTH):
        nested = {"in": nested}
    assert deserialize(serialize(nested)) == nested
    loop = []
    loop.append(loop)
    for value in ([nested], loop):
        with pytest.raises(ProtocolError, match="32 deep"):
            serialize(value)
    with pytest.raises(ProtocolError, match="over the limit"):
        codec.decode(messages.Frame, bytes(codec.MAX_MESSAGE + 1))


@pytest.mark.parametrize("value", [object(), print, np.array(["a"]), np.array([None]), "\ud800", torch.nn.ReLU()])
def test_what_would_need_pickle_is_refused(value):
    with pytest.raises(ProtocolError):
        serialize({"x": value})


def test_a_newer_format_says_to_upgrade():
    with pytest.raises(ProtocolError, match="Upgrade"):
        deserialize(wire_pb2.Document(version=2).SerializeToString())
    with pytest.raises(ProtocolError, match="Upgrade"):
        codec.decode(messages.Frame, wire_pb2.Frame(version=2).SerializeToString())


def test_a_command_cannot_hold_a_tensor():
    setup = wire_pb2.Setup(framework="torch", fields=wire_pb2.Document.FromString(serialize({"x": np.ones(1)})).root)
    with pytest.raises(ProtocolError, match="none is allowed"):
        codec.decode(messages.Setup, setup.SerializeToString())


@pytest.mark.parametrize("keep", [0, 10, 70, -1])
def test_a_truncated_bundle_is_refused(tmp_path, keep):
    path = tmp_path / "bundle"
    bundle.save(path, {"w": np.ones(100)})
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ProtocolError):
        bundle.load(path)
    with pytest.raises(ProtocolError):
        bundle.parse(path.read_bytes())


def test_each_request_keeps_its_own_setup():
    setups = [messages.Setup("text", "torch", {"lr": lr}) for lr in (1, 1.0, True, 1)]
    for setup in (*setups, *setups):
        request = messages.Request(messages.Ticket("run", 1, "step"), 1, messages.Ping(), setup)
        for _ in range(2):
            assert repr(codec.decode(messages.Request, codec.encode(request)).setup) == repr(setup)


def test_writing_to_a_loaded_tensor_leaves_the_file_alone(tmp_path):
    bundle.save(tmp_path / "bundle", np.zeros(3))
    bundle.load(tmp_path / "bundle")[0] = 1
    assert bundle.load(tmp_path / "bundle").tolist() == [0, 0, 0]


def test_dataclasses_mirror_the_schema():
    spelled_out = {"Document", "Value", "Complex", "Items", "Entries", "Tensor", "Dense"}
    for name, descriptor in wire_pb2.DESCRIPTOR.message_types_by_name.items():
        if name not in spelled_out:
            oneofs = {f: f.containing_oneof.name for f in descriptor.fields if f.containing_oneof}
            expected = {f.name if oneofs.get(f, "_").startswith("_") else oneofs[f] for f in descriptor.fields}
            assert {f.name for f in dataclasses.fields(getattr(messages, name))} == expected
    for name, descriptor in wire_pb2.DESCRIPTOR.enum_types_by_name.items():
        assert {m.name: m.value for m in getattr(messages, name)} == {v.name: v.number for v in descriptor.values}


def test_generated_code_is_current(tmp_path):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", ".", "fedmq/shared/serde/wire.proto"]
    subprocess.run([*protoc, f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"], cwd=ROOT, check=True)
    for name in ("wire_pb2.py", "wire_pb2.pyi"):
        generated = tmp_path / "fedmq/shared/serde" / name
        assert generated.read_text() == (ROOT / "shared/serde" / name).read_text(), "run `make proto`"
