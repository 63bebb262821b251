"""Gradients and optimizers through pointers give what plain torch gives, or are refused."""

import copy

import pytest
import torch
from torch import nn, optim, tensor
from torch.nn import functional
from torch.testing import assert_close

import fedmq
from fedmq import OperationError, Pointer
from fedmq.researcher.remote.node import Node
from fedmq.virtual import VirtualTransport

NODE, OTHER = fedmq.VirtualNode("bob"), fedmq.VirtualNode("alice")
X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
Y = (X.sum(1) > 0).long()


def plain(value):
    return value.get() if isinstance(value, fedmq.TensorKind) else value


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
    model.unused = nn.Parameter(torch.ones(2))
    model[0].bias.requires_grad = False
    return model


def step(model, optimizer, x=X, y=Y, clip=lambda parameters: None):
    optimizer.zero_grad()
    functional.cross_entropy(model(x), y).backward()
    clip(model.parameters())
    optimizer.step()


OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "Adam": lambda p: optim.Adam(p, 0.05, amsgrad=True, weight_decay=0.01),
    "AdamW": lambda p: optim.AdamW(p, 0.05, maximize=True),
    "RMSprop": lambda p: optim.RMSprop(p, momentum=0.5, centered=True),
    "groups": lambda p: optim.Adam([{"params": [next(p)], "lr": 0.5}, {"params": p}]),
    **{name: getattr(optim, name) for name in ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_with_a_scheduler_and_clipping_gives_the_bits_of_plain_torch(name):
    def clip(parameters):
        nn.utils.clip_grad_norm_(parameters := list(parameters), 0.5)
        nn.utils.clip_grad_value_(parameters, 0.1)

    local, remote = network(), NODE.put(network())
    for model, x in ((local, X), (remote, NODE.put(X))):
        optimizer = OPTIMIZERS[name](model.parameters())
        scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
        for _ in range(3):
            step(model, optimizer, x, clip=clip)
            scheduler.step()
    assert_close(remote.get(), dict(local.state_dict()), atol=0, rtol=0)
    moments = [value for state in optimizer.state.values() for value in state.values() if value.ndim]
    assert moments and all(isinstance(value, Pointer) for value in moments)


def test_a_step_is_one_message_and_a_whole_iteration_in_a_batch_is_three():
    sent = []

    class Watched(VirtualTransport):
        def _exchange(self, remote, payload):
            sent.append(remote)
            return super()._exchange(remote, payload)

    node = Node(Watched("bob", datasets={}, latency=0, policy=fedmq.Policy()))
    node.commands.transport.add_peer(node)
    for name in ("SGD", "Adam", "AdamW", "RMSprop"):
        model = node.put(network())
        optimizer = OPTIMIZERS[name](model.parameters())
        for _ in range(2):
            model(X).sum().backward()
            sent.clear()
            optimizer.step()
            assert len(sent) == 1, name
        sent.clear()
        with node.batch():
            step(model, optimizer, clip=lambda parameters: nn.utils.clip_grad_norm_(parameters, 1))
        assert len(sent) == 3, name


@pytest.mark.parametrize("option", ["foreach", "fused"])
def test_an_optimizers_state_follows_its_model_and_loads_from_a_checkpoint(option):
    local, remote = network(), NODE.put(network())
    ours, theirs = optim.Adam(local.parameters(), 0.1), optim.Adam(remote.parameters(), 0.1, **{option: True})
    for node in (NODE, OTHER, NODE):
        step(local, ours)
        step(remote.move(node), theirs)
    for state in (theirs.state_dict(), copy.deepcopy(ours.state_dict())):
        resumed = NODE.put(network())
        resumed.load_state_dict(remote.state_dict())
        optimizer = optim.Adam(resumed.parameters())
        optimizer.load_state_dict(state)
        step(resumed, optimizer)
        expected, reference = copy.deepcopy((local, ours))
        step(expected, reference)
        assert_close(resumed.get(), dict(expected.state_dict()))


@pytest.mark.parametrize(
    "make",
    [
        lambda: NODE.put(torch.ones(3, requires_grad=True)),
        lambda: NODE.torch.ones(3, requires_grad=True),
        lambda: NODE.put(torch.ones(3)).requires_grad_(),
    ],
)
def test_any_pointer_to_a_leaf_trains_also_by_a_closure(make):
    found = []
    for w in (torch.ones(3, requires_grad=True), make()):
        optimizer = optim.SGD([w], 0.1, momentum=0.5)

        def closure(w=w, optimizer=optimizer):
            optimizer.zero_grad(set_to_none=False)
            (X @ w).square().mean().backward()
            nn.utils.clip_grad_norm_(w, 1)

        for _ in range(3):
            optimizer.step(closure)
        found.append(plain(w))
    assert_close(*found)


def test_a_gradient_is_never_an_outdated_one():
    w = NODE.put(torch.ones(2, requires_grad=True))
    alias = w.contiguous()
    with NODE.batch():
        (w * 2).sum().backward()
        assert w.grad.get().tolist() == [2, 2]
        alias.grad = None
        assert w.grad is None
        alias.grad = torch.full((2,), 5.0)
    w.grad.move(OTHER)
    assert w.grad.location is NODE and w.move(OTHER).grad.get().tolist() == [5, 5]
    with pytest.raises(KeyError), OTHER.batch():
        w.grad = None
        raise KeyError
    assert w.grad.get().tolist() == [5, 5]


def test_a_step_that_fails_loses_no_later_command():
    model, x = NODE.put(network()), NODE.put(torch.zeros(1))
    model(X).sum().backward()
    pytest.raises(RuntimeError, optim.SparseAdam(model.parameters()).step)
    x += 1
    assert x.get() == 1
    pytest.raises(OperationError, x.add_, torch.zeros(3))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


class Several(torch.autograd.Function):
    @staticmethod
    def forward(x, y):
        return x.exp(), (x > 0).long(), x.round() * y

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(output[0], *inputs)

    @staticmethod
    def backward(context, first, _, third):
        exponential, x, y = context.saved_tensors
        return (first * exponential + third * y).clamp(-9, 9), third * x if context.needs_input_grad[1] else None


square = Square.apply


def hooked(x):
    h = x * 3
    h.register_hook(lambda gradient: gradient * scale)
    h.register_hook(lambda gradient: gradient * 100).remove()
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(max=7))
    scale = 5
    return h.relu_() * x


FUNCTIONS = [
    lambda x: square(x) + x,
    lambda x: square(square(x)).relu_(),
    lambda x: Reverse.apply(x * 2, 0.5) * x,
    lambda x: sum(Several.apply(x, x.sin())),
    lambda x: Several.apply(x, tensor([1.0, 2.0]))[2],
]


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(tensor([1.0, 0.5]))

    def forward(self, x):
        return self.function(x * self.weight)


def gradient(function, put):
    v = put(tensor([3.0, -1.5], requires_grad=True))
    function(v).sum().backward()
    return plain(v.grad)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_own_function_has_its_own_gradient_on_pointers(function):
    assert_close(gradient(function, NODE.put), gradient(function, lambda v: v))
    assert gradient(FUNCTIONS[0], NODE.put)[0] == 7


@pytest.mark.parametrize("function", [*FUNCTIONS, hooked])
def test_own_functions_and_hooks_work_inside_a_module(function):
    local = Scaled(function)
    remote = NODE.put(Scaled(function).requires_grad_(False)).requires_grad_()
    for _ in range(2):
        assert_close(
            [gradient(remote, NODE.put), remote.weight.grad.get()], [gradient(local, lambda v: v), local.weight.grad]
        )


def test_an_own_function_goes_through_a_stack_of_kinds_or_is_refused():
    both = fedmq.MultiPointer([node.put(tensor(3.0, requires_grad=True)) for node in (NODE, OTHER)])
    logged = fedmq.Logged(tensor(3.0, requires_grad=True))
    for v in (both, logged):
        (square(v) + v).backward()
    assert both.grad.get() == [7, 7] and logged.grad.get() == 7 and logged.log[0] == "apply"
    pytest.raises(OperationError, square, fedmq.Autograd(fedmq.FixedPrecision([3.0])))


@pytest.mark.filterwarnings("ignore:Using backward")
def test_what_an_own_function_cannot_do_on_a_node_is_refused():
    v = NODE.put(tensor(3.0, requires_grad=True))
    pytest.raises(OperationError, square(v).backward, create_graph=True).match("second derivative")
    result = square(v)
    with torch.no_grad():
        v += 1
    pytest.raises(OperationError, result.backward).match("changed in place")


def test_a_hook_on_a_parameter_applies_as_it_is_at_each_backward():
    found, limits = [], {}
    for put in (lambda model: model, NODE.put):
        limits["most"] = 0.2
        model = network()
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-limits["most"], limits["most"]))
        model = put(model)
        handle = model[3].bias.register_hook(lambda gradient: gradient * tensor([0.0, 2.0]))
        optimizer = optim.SGD(model.parameters(), 1)
        for limits["most"] in (0.1, 0.01):
            step(model, optimizer)
            model = model.move(OTHER) if isinstance(model, Pointer) else model
        handle.remove()
        step(model, optimizer)
        found.append([plain(parameter) for parameter in model.parameters()])
    assert_close(*found)


def test_a_hook_that_only_watches_is_refused():
    w, seen, layer = NODE.put(torch.ones(2, requires_grad=True)), [], nn.Linear(3, 1)
    for hook in (seen.append, print, lambda gradient: seen.append(1)):
        pytest.raises(OperationError, w.register_hook, hook)
    pytest.raises(OperationError, NODE.put(X).register_hook, torch.neg).match("does not require")
    layer.register_full_backward_hook(lambda *_: None)
    pytest.raises(OperationError, NODE.put(layer), X).match("backward hooks")


@pytest.mark.parametrize(
    "loss",
    [
        lambda layer: layer(NODE.put(X)),
        lambda layer: NODE.put(lambda x: layer(x))(X),
        lambda layer: NODE.put(layer(X)) * 2,
        lambda layer: NODE.put([layer(X)])[0],
        lambda layer: NODE.put(nn.Tanh())(layer(X)),
        lambda layer: NODE.put(layer)(X).move(OTHER),
        lambda layer: (whole := NODE.torch.zeros(2, 1))[0].copy_(layer.bias) is None or whole,
    ],
)
def test_a_gradient_that_would_have_to_leave_the_node_is_refused(loss):
    with pytest.raises(OperationError, match="not on this node.*node.put"):
        loss(nn.Linear(3, 1)).sum().backward()


def test_a_gradient_that_would_have_to_enter_a_node_or_leave_shares_is_refused():
    result = NODE.put(nn.Linear(3, 1))(X).get()
    pytest.raises(OperationError, result.sum().backward).match("downloaded with `get")
    parameter = NODE.put(torch.ones(1, requires_grad=True)).get()
    (parameter * result.detach().sum()).backward()
    assert parameter.grad == result.sum()
    encoded = fedmq.Autograd(fedmq.FixedPrecision(X))
    pytest.raises(OperationError, nn.Linear(3, 1)(encoded).sum().backward).match("a plain tensor")


def test_a_frozen_local_layer_passes_gradients_on():
    layer = nn.Linear(2, 2).requires_grad_(False)
    assert_close(gradient(layer, NODE.put), gradient(layer, lambda v: v))


@pytest.mark.parametrize("trained_before", [False, True])
@pytest.mark.parametrize("zero", [{}, {"set_to_none": False}, None])
def test_an_optimizer_of_the_local_module_is_refused_unless_that_trains_too(trained_before, zero):
    local = network()
    optimizer = optim.SGD(local.parameters(), 0.1)
    if trained_before:
        step(local, optimizer)
    remote = NODE.put(local)
    if zero is not None:
        optimizer.zero_grad(**zero)
    remote(X).sum().backward()
    pytest.raises(OperationError, optimizer.step).match("their copies on bob.*remote.parameters")
    before = local[3].bias.clone()
    step(local, optimizer)
    assert not torch.equal(local[3].bias, before)


@pytest.mark.parametrize("name", [name for name in ("LBFGS", "Adafactor") if hasattr(optim, name)])
def test_an_optimizer_that_cannot_work_names_one_that_does(name):
    local, remote = network(), NODE.put(network())
    pytest.raises(OperationError, step, remote, getattr(optim, name)(remote.parameters())).match("torch.optim.Adam")
    remote.load_state_dict(local.state_dict())
    for model in (local, remote):
        step(model, optim.Adam(model.parameters()))
    assert_close(remote.get(), dict(local.state_dict()))


def test_a_weight_that_two_modules_share_trains_as_one_or_not_at_all():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    apart = NODE.put(first), NODE.put(second)
    for module in apart:
        pytest.raises(OperationError, module, X).match("weight is shared with another module")
    with torch.no_grad():
        assert_close(apart[1](apart[0](X)).get(), second(first(X)))
    assert_close(apart[1].requires_grad_(False)(X).get(), second(X))

    local = nn.ModuleList([first, second])
    remote, untrained = NODE.put(local), NODE.put(nn.ModuleList([first, second]))
    for model in (local, remote):
        step(nn.Sequential(*model.children()), optim.SGD(model.parameters(), 0.1))
    assert_close(remote.get(), dict(local.state_dict()))
    assert not torch.equal(untrained[0](X).get(), remote[0](X).get())
