"""One suite for remote objects, against a VirtualNode, the in-memory link and RabbitMQ."""

import contextvars
import gc
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import fedmq
from fedmq import (
    GetNotPermittedError,
    ObjectNotFoundError,
    OperationError,
    Pointer,
    PolicyError,
    RemoteObjectFoundError,
    simulation,
)
from fedmq.researcher.remote.kind import Operation
from support import table

FRAME = table(23, 0).assign(ward=["east", "west"] * 11 + ["east"])
X = tensor(FRAME[["a", "b", "c", "value"]].to_numpy(np.float32))


@pytest.fixture(scope="module", params=["virtual", "memory", pytest.param("rabbitmq", marks=pytest.mark.rabbitmq)])
def nodes(request, forks, tmp_path_factory):
    if request.param == "virtual":
        yield [fedmq.VirtualNode(name, datasets={"data": FRAME}) for name in ("lyon", "nice", "oslo")]
        return
    members = simulation.enrol(tmp_path_factory.mktemp("objects"), {"lyon": FRAME, "nice": {}, "oslo": {}}, None)
    if request.param == "memory":
        federation = simulation.in_memory(ExitStack(), *members, forks, 0)
    else:
        federation = simulation.over_rabbitmq(ExitStack(), *members, request.getfixturevalue("broker_url"), 0)
    with federation:
        yield [federation[name] for name in ("lyon", "nice", "oslo")]


@pytest.fixture
def lyon(nodes):
    return nodes[0]


def test_put_and_get_keep_the_kind_of_object_and_its_id(lyon):
    pointer = lyon.put(tensor([1.0, 2.0]), id=41)
    assert (pointer.id_at_location, pointer.location, pointer.shape, pointer.dtype) == (41, lyon, (2,), torch.float32)
    assert_close(pointer.get(), pointer.get())
    parameter = lyon.put(nn.Parameter(torch.ones(2))).get()
    assert isinstance(parameter, nn.Parameter) and parameter.requires_grad
    array = lyon.put(np.arange(3, dtype=np.int16))
    assert isinstance(array.get(), np.ndarray) and array.get().dtype == np.int16
    assert (np.full(3, 2) * array).get().tolist() == [0, 2, 4]
    state = nn.Linear(2, 3).state_dict()
    assert_close(lyon.put(state).get(), dict(state))
    assert_close(lyon.put(state)["bias"].get(), state["bias"])


def test_an_object_larger_than_a_message_is_put_moved_and_got(nodes):
    lyon, nice, _ = nodes
    big = torch.randn(5_000_000)
    pointer = lyon.put(big, ["#big"], "twenty megabytes")
    id, courier = pointer.id_at_location, getattr(lyon, "_federation", None)
    traffic = courier and sum(a.courier.sent_bytes + a.courier.received_bytes for a in courier.client.channels.values())
    assert pointer.move(nice) is pointer and (pointer.location, pointer.id_at_location) == (nice, id)
    if courier:
        assert (
            sum(a.courier.sent_bytes + a.courier.received_bytes for a in courier.client.channels.values())
            < traffic + 50_000
        )
    assert not lyon.search("#big") and [found.description for found in nice.search("#big")] == ["twenty megabytes"]
    assert torch.equal(pointer.get(), big)


def test_a_node_gets_anothers_object_only_if_its_rule_allows(nodes):
    lyon, nice, oslo = nodes
    pointer = lyon.put(tensor([3]), readers=[nice])
    assert nice.fetch(pointer, "to compare").get() == 3 == pointer.get()
    with pytest.raises(GetNotPermittedError, match="has not let oslo"):
        oslo.fetch(pointer)


def test_search_needs_all_tags_and_its_pointers_free_nothing(lyon):
    both, one = lyon.put(tensor(1), ["#fun", "#mnist"]), lyon.put(tensor(2), "#fun").describe("two")
    assert len(lyon.search("#fun")) == 2 and not lyon.search("#fun", "#other")
    assert [found.get() for found in lyon.search(["#mnist", "#fun"]) + lyon.search("#fun", "#mnist")] == [1, 1]
    gc.collect()
    assert (both + one).get() == 3
    kept = lyon.put(tensor(3), "#fun")
    kept.garbage_collect_data, twin = False, Pointer(lyon, one.id_at_location)
    del both, one, kept
    assert sorted(int(found.get()) for found in lyon.search("#fun")) == [2, 3]
    del twin
    [last] = lyon.search("#fun")
    last.delete()
    for use in (last.get, last.delete, lambda: last + 1):
        with pytest.raises(ObjectNotFoundError, match="^lyon: There is no object"):
            use()


EXPRESSIONS = [
    lambda a, b: torch.mean(a + b * 2 - 1) / 3,
    lambda a, b: (2**a, 1 - a, 3 / b, -a % 2, a // 0.3, abs(a) ** 0.5, (a > b) & ~(a == b) | (a <= 0)),
    lambda a, b: a @ b.T + a.mm(b.t()),
    lambda a, b: torch.cat([a, b], dim=1).view(-1, 2)[1:, None, ..., 0],
    lambda a, b: torch.stack(tensors=(a, b)).sum(dim=(0, 1), dtype=torch.float64),
    lambda a, b: (*torch.max(a, 1), a.max(), *b.split(2), *a.topk(2)),
    lambda a, b: a * np.arange(4.0, dtype=np.float32) + b + np.float32(2),
    lambda a, b: torch.ones(4) - a + torch.ones(4) / b + (torch.ones(4) > a),
    lambda a, b: functional.cross_entropy(functional.gelu(a), b.argmax(1), reduction="none"),
    lambda a, b: (torch.where(a > 0, a, b), a[a > 0], a[[0, 2]], torch.einsum("ij,kj->ik", a, b)),
    lambda a, b: (a.clone().add_(b).mul_(2), torch.add(a, b, alpha=2, out=a * 0), a.to(torch.int64), a.cpu().half()),
    lambda a, b: (a.max(1).values, a.sort(0).indices, torch.linalg.svd(a).S, torch.full((4,), 2.0) ** b),
    lambda a, b: (torch.linalg.norm(a), functional.one_hot(a.argmax(1), 4), *list(a)),
]


@pytest.mark.filterwarnings("ignore:__array_wrap__")  # torch's own, for a local tensor times an array
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_on_pointers_equals_the_same_on_tensors(lyon, expression):
    a, b = X[:3], X[3:6]
    remote, local = expression(lyon.put(a), lyon.put(b)), expression(a, b)
    remote, local = (result if isinstance(result, tuple) else (result,) for result in (remote, local))
    assert [(p.shape, p.dtype) for p in remote] == [(t.shape, t.dtype) for t in local]
    assert_close([pointer.get() for pointer in remote], list(local))


def test_writes_in_place_and_local_layers(lyon):
    pointer = same = lyon.put(torch.zeros(2, 4))
    pointer += 1
    pointer[0, 1:3] = lyon.put(tensor([5.0, 6.0]))
    assert pointer is same and pointer.get().tolist() == [[1, 5, 6, 1], [1] * 4]
    layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.LayerNorm(8), nn.Dropout(), nn.Unflatten(1, (2, 4))).eval()
    layers.append(nn.Conv1d(2, 1, 2)).append(nn.MaxPool1d(2)).append(nn.Flatten())
    assert_close(layers(pointer).get(), layers(pointer.get()))


def test_autograd_works_on_the_node(lyon):
    w, x = lyon.put(tensor([1.0, 2.0], requires_grad=True)), lyon.torch.tensor([3.0, 4.0])
    assert w.grad is None and w.requires_grad and not x.requires_grad
    ((w * x) ** 2).sum().backward()
    assert w.grad.get().tolist() == [18, 64]
    with torch.no_grad():
        w -= 0.5 * w.grad
    w.data -= 1
    w.grad = None
    assert w.get().tolist() == [-9, -31] and w.grad is None
    w.data = (w + 1).data
    w.data = w * 2
    assert w.get().tolist() == [-16, -60] and w.is_leaf
    with pytest.raises(OperationError, match="same shape"):
        w.data = x[0]


def test_misuse_gets_an_error_that_names_it(nodes):
    lyon, nice, _ = nodes
    x = lyon.put(tensor([1.0]))
    with pytest.raises(OperationError, match="lie on lyon and nice"):
        x + nice.put(tensor([1.0]))
    with pytest.raises(OperationError, match="^lyon: .*size"):
        lyon.torch.zeros(2) + lyon.torch.zeros(3)
    uses = [float, int, bool, np.asarray, lambda p: p.item(), lambda p: p.tolist(), lambda p: torch.equal(p, p)]
    with pytest.raises(fedmq.ConfigError, match="A node is needed"):
        x.move("nice")
    for use in (*uses, torch.zeros(1).add_, "{:.2f}".format):
        with pytest.raises(RemoteObjectFoundError) as raised:
            use(x)
        assert raised.value.pointer is x


def test_only_listed_operators_run_and_the_node_checks_that_itself(lyon):
    assert lyon.torch.rand(2, 3).shape == lyon.torch.randn(2, 3).shape == lyon.torch.zeros(2, 3).shape == (2, 3)
    x = lyon.put(tensor([1.0]))
    for holder, name in ((lyon.torch, "load"), (lyon.torch, "empty"), (lyon.torch, "from_file"), (x, "set_")):
        with pytest.raises(AttributeError, match="not among the operators"):
            getattr(holder, name)
    for name in ("torch.load", "Tensor.resize_", "aten.from_file.default", "aten.add.out", "get.__class__"):
        with pytest.raises(PolicyError, match="^lyon: .* is not among the operators"):
            lyon.commands.call(Operation(name, (x,)))


def test_a_batch_travels_together_and_fails_at_its_end(lyon):
    x, local, reached = lyon.put(torch.zeros(2)), torch.ones(2), []
    with lyon.batch():
        for _ in range(1500):
            x = x + local
            local += 0 if reached else 1
            reached.append(True)
        assert (x * 2).shape == (2,)
    assert x.get().tolist() == [2999, 2999]
    with pytest.raises(OperationError), lyon.batch():
        x += 1
        never = x + lyon.torch.zeros(3)
        x += 1
        reached.append("the end")
    assert reached[-1] == "the end" and x.get().tolist() == [3000, 3000]
    with pytest.raises(ObjectNotFoundError):
        never.get()


def plus_two(x):
    return x + 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_functions_travel_as_graphs(lyon):
    for function in (plus_two, torch.jit.script(plus_two)):
        assert lyon.put(function)(lyon.put(tensor(4))).get() == 6 == lyon.put(function)(tensor(4)).get()
    several = lyon.put(lambda x, scale=1: {"top": x.max(1)[0] * scale, "rest": [x - X[0], x.relu()]})
    result = several(lyon.put(X), scale=3)
    assert_close([result["top"].get(), result["rest"][0].get()], [X.max(1)[0] * 3, X - X[0]])
    with pytest.raises(OperationError, match="may not branch on values"):
        lyon.put(lambda x: x if x.sum() > 0 else -x)(lyon.put(X))
    with pytest.raises(PolicyError, match="aten.as_strided.default is not among"):
        lyon.put(lambda x: x.as_strided((2,), (1,)))(lyon.put(X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "prepare", [lambda net: net, torch.jit.script, lambda net: nn.Sequential(torch.jit.script(net))]
)
def test_a_module_trains_on_the_node_as_it_does_here(nodes, prepare):
    lyon, nice, _ = nodes
    layers = [nn.Conv2d(1, 2, 2, padding=1), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    local, x = prepare(nn.Sequential(*layers, nn.Linear(2, 3))), X.reshape(-1, 1, 2, 2)
    remote = lyon.put(local)
    for model, batch in ((local, x), (remote, lyon.put(x))):
        for _ in range(2):
            model.zero_grad()
            model(batch).square().mean().backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad
    assert_close(remote.get(), dict(local.state_dict()))
    assert_close(remote.move(nice).eval()(x).get(), local.eval()(x))


def test_pointers_and_handles_survive_protobuf(lyon):
    pointer, loader = lyon.put(tensor([[1, 2]])), lyon.dataset("data", target="y").loader(5, drop_last=True)
    detached = fedmq.deserialize(fedmq.serialize({"p": pointer}))["p"]
    names = ("id", "id_at_location", "owner", "shape", "dtype", "garbage_collect_data")
    assert [getattr(detached, name) for name in names] == [getattr(pointer, name) for name in names]
    assert detached.location == "lyon"
    revived = fedmq.deserialize(fedmq.serialize(loader), at=lyon)
    assert (len(revived), revived.dataset.data_type, [y.shape for _, y in revived]) == (4, "table", [(5,)] * 4)
    assert lyon.put(pointer).get().tolist() == [[1, 2]]


def test_a_pointer_kept_on_another_node_stays_a_pointer(nodes):
    lyon, nice, _ = nodes
    inner = lyon.put(tensor(7))
    back = nice.put(inner).get()
    assert isinstance(back, Pointer) and back.location is lyon and back.get() == 7


def test_a_dataset_yields_pointers_that_cannot_be_got(lyon):
    dataset = lyon.dataset("data")
    assert (len(dataset), dataset[0].shape, dataset[2:9].shape, dataset["ward"].shape) == (23, (5,), (7, 5), (23,))
    assert len(dataset.loader()) == 23 and [b.shape[0] for b in dataset.loader(10, shuffle=True)] == [10, 10, 3]
    for pointer in (dataset[-1], dataset["y"].sum(), next(iter(dataset.loader()))):
        with pytest.raises(GetNotPermittedError, match="pointer.request"):
            pointer.get()
    with pytest.raises(IndexError):
        dataset[23]
    with pytest.raises(fedmq.DataError, match="no column 'z'"):
        dataset["z"]
    with pytest.raises(PolicyError, match="no dataset '"):
        lyon.dataset("other")


def released(node, pointer):
    asked = pointer.request("a test")
    node.release(asked)
    return asked.get(timeout=60)


def test_a_dataset_has_the_order_and_the_numbers_that_were_asked_for(lyon):
    assert lyon.dataset("data", "y").columns == ["a", "b", "c", "value"]
    dataset = lyon.dataset("data", "ward", features=["C", "a"], classes=["West", "north", "east"])
    loader = fedmq.deserialize(fedmq.serialize(dataset.loader(10, shuffle=True, seed=3)), at=lyon)
    assert (loader.dataset.columns, loader.dataset.classes) == (["C", "a"], ["West", "north", "east"])
    rows = TensorDataset(X[:, [2, 0]], tensor([2, 0] * 11 + [2]))
    expected = DataLoader(rows, 10, shuffle=True, generator=torch.Generator().manual_seed(3))
    found = released(lyon, lyon.put([[*loader, *loader], dataset["ward"], dataset[-1]]))
    assert_close(found, [[*expected, *expected], rows.tensors[1], rows[-1]])


def test_adam_trains_on_private_rows_as_plain_torch_does(lyon):
    local = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2))
    local[0].weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    remote, loader = lyon.put(local), lyon.dataset("data", "y").loader(8)
    rows = DataLoader(TensorDataset(X, tensor(FRAME["y"].to_numpy())), 8)
    for model, batches in ((local, rows), (remote, loader)):
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for x, y in batches:
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    for private in (remote, remote[0].weight.grad, optimizer.state[remote[2].bias]["exp_avg"]):
        pytest.raises(GetNotPermittedError, private.get)
    assert_close(released(lyon, remote), dict(local.state_dict()))


def test_a_kind_is_put_and_comes_back(nodes):
    lyon, nice, oslo = nodes
    back = lyon.put(fedmq.share(tensor([1.5, -2.0]), lyon, nice, provider=oslo)).get()
    assert_close((back * back).get(), tensor([2.25, 4.0]), atol=1e-4, rtol=0)


def test_a_request_keeps_its_object_until_it_is_released(lyon):
    asked = lyon.dataset("data")["a"].mean().request("to choose a threshold")
    gc.collect()
    pytest.raises(GetNotPermittedError, asked.get)
    lyon.release(asked)
    assert_close(asked.get(), X[:, 0].mean())


def test_operators_on_what_is_no_tensor_give_plain_values(lyon):
    assert (lyon.put([1.0]) * 2, lyon.put(3) + 1) == ([1.0, 1.0], 4)
    assert None not in [lyon.put(X)]


def test_a_task_that_outlives_a_batch_loses_no_command(lyon):
    x = lyon.put(torch.zeros(1))
    with lyon.batch():
        inherited = contextvars.copy_context()
    inherited.run(x.add_, 1)
    assert x.get() == 1


def test_private_data_does_not_move(nodes):
    with pytest.raises(GetNotPermittedError):
        (nodes[0].dataset("data")["a"] * 0).move(nodes[1])


def test_shares_add_and_multiply_among_real_nodes(nodes):
    lyon, nice, oslo = nodes
    x = fedmq.share(tensor([1.5, -2.0]), lyon, nice, provider=oslo)
    w = fedmq.share(lyon.put(tensor([[2.0, 0.5], [-1.0, 4.0]])), lyon, nice, provider=oslo)
    assert_close((x * x - x + 1).get(), tensor([1.75, 7.0]), atol=1e-4, rtol=0)
    assert_close((x @ w).get(), tensor([5.0, -7.25]), atol=1e-4, rtol=0)


def test_threads_each_build_and_run_a_model_in_their_own_scope(lyon):
    together, found = threading.Barrier(2), {}

    def work(name, dtype):
        with fedmq.scope(dtype=dtype, prefix=name, attrs={"arm": name}):
            together.wait()
            model = lyon.put(nn.Linear(4, 2))
            with lyon.batch():
                together.wait()
                result = model(lyon.torch.ones(3, 4))
            found[name] = (result.dtype, result.attrs, [parameter.name for parameter in model.parameters()])

    threads = [threading.Thread(target=work, args=pair) for pair in (("a", torch.float64), ("b", torch.float32))]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert found == {
        "a": (torch.float64, {"arm": "a"}, ["a/linear_0/weight", "a/linear_0/bias"]),
        "b": (torch.float32, {"arm": "b"}, ["b/linear_0/weight", "b/linear_0/bias"]),
    }
