"""A function that was traced into a graph gives what the function gives, or is refused."""

import copy
import itertools
import pickle
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.nn import functional
from torch.testing import assert_close

import fedmq
from fedmq import OperationError

NODE = fedmq.VirtualNode("bob")
X = torch.randn(4, 6, 2, generator=torch.Generator().manual_seed(0))
NUMBERS = itertools.count(1)
OUTSIDE = tensor([1.0, 2.0])


def written(make):
    def function(x):
        whole = make()
        earlier_view = whole[:1]
        whole[0] = x.sum()
        return torch.cat([whole, earlier_view])

    return function


FUNCTIONS = [
    written(lambda: tensor([0.0, 0.0])),
    written(lambda: torch.zeros(2)),
    written(OUTSIDE.clone),
    written(lambda: OUTSIDE * 2),
    lambda x: x[tensor([True, False, True, True])] * int(OUTSIDE.sum()) + OUTSIDE.erfinv().isnan().sum(),
    lambda x: x.reshape(-1) + x.contiguous().view(-1),
    lambda x: x.mul_(2) + 1,
    lambda x: functional.one_hot(x.argmax(1), 6),
    lambda x: functional.pad(x, (1, 1), "replicate") * torch.linspace(0, 1, 4),
    lambda x: functional.interpolate(x[None, None], scale_factor=2, mode="trilinear"),
    lambda x: torch.cdist(x, x + 1),
    lambda x: x[x[:, 0, 0].argsort(), [0, 1, 2, 3]] * torch.tensor([OUTSIDE[0], OUTSIDE.tolist()[1]]),
    nn.Linear(2, 1),
    nn.GroupNorm(2, 6),
    nn.TransformerEncoderLayer(2, 1, 4, dropout=0),
    lambda x: functional.scaled_dot_product_attention(x[None], x[None, :, :3], x[None, :, 3:], torch.ones(6, 3).tril()),
]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_function_gives_the_same_there_as_here(function, transposed):
    there = NODE.put(X.transpose(0, 2).contiguous()).transpose(0, 2) if transposed else NODE.put(X)
    here = X.clone()
    assert_close([NODE.put(function)(there).get(), there.get()], [function(here), here])


def test_a_module_runs_in_inference_mode():
    layer = nn.Linear(2, 3)
    with torch.inference_mode():
        assert_close(NODE.put(layer)(NODE.put(X)).get(), layer(X))


class Smoothed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        self.level = (self.level + x.mean()) / 2
        return x - self.level


def forgiving(x):
    try:
        return x / x.max().item()
    except Exception:
        return x


def test_what_a_graph_would_get_wrong_is_refused():
    pointer, kept = NODE.put(X), []
    refused = {
        "assigns a new tensor to level": Smoothed(),
        "writes to a tensor from outside": lambda x: OUTSIDE[0].add_(x.sum()),
        "uses a pointer": lambda x: x + pointer,
        "keeps a tensor": lambda x: kept.append(x * 2) or x,
        "Python numbers or text": lambda x: print(x) or x,
        "tensor with a list of tensors": lambda x: torch.tensor([x.mean(), x.std()]),
        "__getitem__ with a list": lambda x: x[:, [x[0].argmax()]],
        "__float__": lambda x: torch.FloatTensor([x.mean()]),
        "_local_scalar_dense": forgiving,
        "freezes a tensor": lambda x: x.requires_grad_(False),
        "uses `backward`": lambda x: (x * x).sum().backward(),
        "uses `data =`": lambda x: setattr(x, "data", x * 2),
        "may not branch": lambda x: x * written(lambda: tensor([0.0]))(x)[1].item(),
        "nor turn them into Python numbers": lambda x: x * torch.rand(()).item(),
    }
    for problem, function in refused.items():
        with pytest.raises(OperationError, match=problem):
            NODE.put(function)(pointer)
    assert OUTSIDE.tolist() == [1, 2]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.sizes, self.hidden = function, 0, [], None

    def forward(self, x):
        return self.function(self, x)


def counts(module, x):
    module.calls += 1
    return x * module.calls


def warms_up(module, x):
    module.calls += 1
    return x if module.calls < 100 else -x


def remembers(module, x):
    module.hidden = x if module.hidden is None else module.hidden + x
    return module.hidden


def counter():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x * calls

    return function


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        (Calling(counts), "changes `calls`"),
        (nn.Sequential(Calling(warms_up)), "changes `calls`"),
        (Calling(lambda module, x: module.sizes.append(len(x)) or x), "changes `sizes`"),
        (Calling(remembers), "keeps a tensor"),
        (Calling(lambda module, x: x if random.random() < 0.999 else -x), "`random`"),
        (lambda x: x * random.random(), "`random`"),
        (lambda x: x + torch.tensor(np.random.rand(2), dtype=x.dtype), "`numpy.random`"),
        (counter(), "changes `calls`"),
        (Calling(lambda module, x: setattr(module, "calls", 1) or x * next(NUMBERS)), "something in Python"),
    ],
)
def test_state_in_python_is_refused(code, problem):
    with pytest.raises(OperationError, match=problem):
        NODE.put(code)(NODE.put(X))


def test_each_call_reads_what_the_function_closes_over():
    settings, draws, expected = {"scale": 2}, random.Random(0), random.Random(0)
    scaled, noisy = NODE.put(lambda x: x * settings["scale"]), NODE.put(lambda x: x * draws.random())
    for settings["scale"] in (2, 3):
        assert_close([scaled(X).get(), noisy(X).get()], [X * settings["scale"], X * expected.random()])
    notes_its_size = NODE.put(Calling(lambda module, x: setattr(module, "calls", len(x)) or x * module.calls))
    assert_close([notes_its_size(X).get(), notes_its_size(X[:2]).get()], [X * 4, X[:2] * 2])


def network():
    layers = {"norm": nn.BatchNorm1d(6), "body": nn.Sequential(nn.Linear(2, 3), nn.Dropout(), nn.Linear(3, 1))}
    return nn.Sequential(OrderedDict(layers))


def test_a_module_has_its_submodules_and_they_share_its_weights():
    local = network().eval()
    remote, other = NODE.put(local), fedmq.VirtualNode("alice")
    assert [name for name, _ in remote.named_modules()] == [name for name, _ in local.named_modules()]
    assert [len(list(one.buffers())) for one in remote.children()] == [3, 0] and len(remote.body) == 3
    first = remote.body[0]
    assert first is remote.get_submodule("body.0") and first.weight is next(remote.body.parameters())
    assert (first.in_features, remote.training, remote.body.train().training) == (2, False, True)
    for model in (local, remote):
        with torch.no_grad():
            model.body[-1].bias.fill_(5)
        model.eval().norm.requires_grad_(False)
    assert [p.requires_grad for p in remote.parameters()] == [p.requires_grad for p in local.parameters()]
    remote.move(other)
    assert_close([remote(X).get(), first(X).get()], [local(X), local.body[0](X)])
    assert_close(first.get(), dict(local.body[0].state_dict()))
    for misuse in (lambda: first.move(NODE), lambda: first.bias.move(NODE), lambda: setattr(remote, "norm", None)):
        pytest.raises(OperationError, misuse)


def test_torch_takes_a_remote_module_for_a_module():
    local = network()
    remote = NODE.put(local)
    for model in (local, remote):
        for layer in model.modules():
            layer.train(not isinstance(layer, nn.Dropout | nn.BatchNorm1d))
    outer, expected = nn.Sequential(remote, nn.Tanh()), nn.Sequential(local, nn.Tanh())
    assert_close(outer(NODE.put(X)).get(), expected(X))
    assert_close({name: p.get() for name, p in outer.named_parameters()}, dict(expected.named_parameters()))
    with torch.autocast("cpu"):
        assert_close(remote.body(X).get(), local.body(X))


def test_a_state_dict_stays_on_the_node_and_loads_from_either_side():
    first, second = network(), network()
    remote, twin = NODE.put(first), NODE.put(second)
    state = remote.state_dict()
    assert_close({name: pointer.get() for name, pointer in state.items()}, dict(first.state_dict()))
    twin.load_state_dict(state)
    remote.load_state_dict(second.state_dict())
    assert_close([twin.get(), remote.get()], [dict(first.state_dict()), dict(second.state_dict())])
    wrong = first.state_dict() | {"body.2.bias": torch.ones(4)}
    pytest.raises(OperationError, remote.load_state_dict, wrong).match("size mismatch for body.2.bias")
    pytest.raises(OperationError, remote.load_state_dict, {}).match("Missing key")
    assert_close(remote.get(), dict(second.state_dict()))
    assert remote.body.load_state_dict({"2.bias": torch.ones(1)}, strict=False).missing_keys[0] == "0.weight"
    assert remote.body[2].bias.get() == 1


def test_a_module_that_may_not_leave_stays_whole():
    node, other = fedmq.VirtualNode("carol"), fedmq.VirtualNode("alice")
    private = fedmq.Pointer(node, node.set_obj(X.clone(), private=True), shape=X.shape, dtype=X.dtype)
    remote = node.put(network())
    remote(private)  # which makes only the running statistics private
    pytest.raises(fedmq.GetNotPermittedError, remote.move, other)
    assert {weight.location for weight in remote.parameters()} == {node} and remote(private).shape == (4, 6, 1)


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda x: copy.deepcopy(x), "clone"),
        (lambda x: copy.deepcopy(NODE.put(nn.Linear(2, 1))), "state_dict"),
        (lambda x: copy.deepcopy(fedmq.FixedPrecision(x)), "clone"),
        (lambda x: pickle.dumps({"x": x}), "fedmq.serialize"),
        (lambda x: copy.deepcopy(NODE), "fedmq.serialize"),
        (np.exp, "numpy.exp needs the values.*torch's function"),
        (np.mean, "numpy.mean needs the values"),
        (lambda x: np.exp(fedmq.FixedPrecision(X)), "Call `get"),
        (lambda x: np.zeros(2).__iadd__(x), "Call `get"),
        (lambda x: torch.tensor(x), "Call `get"),
        (lambda x: NODE.put(nn.Linear(3, 1))(x), r"inputs like these: \[4, 6, 2\] torch.float32. Give it the shapes"),
        (lambda x: NODE.put(nn.Linear(2, 1))(x.double()), "torch.float64. Give it the shapes and dtypes"),
        (lambda x: NODE.put(nn.Linear(2, 1)).to(torch.float64), "Convert the local module"),
        (lambda x: NODE.put(nn.Linear(2, 1)).double(), "change the local module"),
        (lambda x: x.retain_grad(), "Write it with others"),
        (lambda x: nn.BatchNorm1d(6)(x), "update a local layer's state"),
        (lambda x: nn.Embedding(2, 2, max_norm=1)(x.long()), "update a local layer's state"),
        (lambda x: fedmq.FixedPrecision(x) / 0, "finite"),
        (lambda x: NODE.put(nn.LazyLinear(1)), "Call it once"),
        (lambda x: len(fedmq.MultiPointer([x, fedmq.VirtualNode("alice").put(X[:1])])), "differ"),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_misuse_is_told_what_to_do(misuse, advice):
    with pytest.raises(fedmq.FedmqError, match=advice):
        misuse(NODE.put(X))


def seeded(x):
    torch.manual_seed(0)
    return x + torch.rand(2)


def with_one_mask(x):
    with torch.random.fork_rng():
        dropped = functional.dropout(x)
    return dropped - functional.dropout(x)


@pytest.mark.parametrize(
    "code", [seeded, with_one_mask, lambda x: x + torch.rand(2, generator=torch.Generator().manual_seed(0))]
)
def test_draws_that_plain_torch_would_repeat_are_refused(code):
    torch.manual_seed(0)
    pytest.raises(OperationError, NODE.put(code), X).match("pass them as an argument")
    noise = torch.rand(2)
    assert_close(NODE.put(lambda x, noise: x + noise)(X, noise).get(), X + noise)
    dropout = NODE.put(nn.Dropout())
    assert not torch.equal(dropout(X).get(), dropout(X).get())


class Inquisitive(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        flags = [x.requires_grad, x.is_leaf, self.weight.requires_grad, y.requires_grad, y.is_leaf]
        return y + sum(flag << place for place, flag in enumerate(flags))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_traced_code_sees_what_really_requires_a_gradient(mode):
    local = Inquisitive(2, 2)
    remote, leaf = NODE.put(local), X.clone().requires_grad_()
    inputs = [(X, NODE.put(X)), (leaf, NODE.put(leaf)), (leaf * 2, NODE.put(leaf) * 2)]
    for trains, (x, pointer) in itertools.product((False, True), inputs):
        local.requires_grad_(trains), remote.requires_grad_(trains)
        with mode():
            assert_close(remote(pointer).get(), local(x))
    with mode():
        assert_close(NODE.put(lambda x: x * torch.is_grad_enabled())(X).get(), X * torch.is_grad_enabled())


def test_traced_code_can_let_a_tensor_train():
    pointer = NODE.put(X)
    NODE.put(lambda x: x.requires_grad_() ** 2)(pointer).sum().backward()
    assert_close(pointer.grad.get(), 2 * X)
