"""Nothing that a researcher can see depends on a private value. Each attempt is compared across secrets."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.nn import functional

import fedmq
from fedmq import GetNotPermittedError, Pointer, PolicyError
from fedmq.node.objects.shown import abridged
from fedmq.shared.objects import operators
from fedmq.shared.serde.messages import Call, Graph, Symbol


def holding(secret):
    node = fedmq.VirtualNode("bob")
    node.set_obj(secret.clone(), id=1, private=True)
    return node, Pointer(node, 1, shape=secret.shape, dtype=secret.dtype, garbage_collect_data=False)


def through_a_view(node, x):
    whole = node.torch.zeros(2, 4)
    whole[0].copy_(x)
    return whole.t()[0]


def through_an_earlier_view(node, x):
    whole = node.torch.zeros(4)
    part = whole[:2]
    whole += x
    return part


def through_setitem(node, x):
    public = node.put(np.zeros(4, np.float32))
    public[x > 0] = 1.0
    return public


def through_out(node, x):
    torch.add(x, 1, out=(public := node.torch.zeros(0)))
    return public


def through_a_gradient(node, x):
    w = node.put(torch.ones(4, requires_grad=True))
    (w * x).sum().backward()
    assert w.get().tolist() == [1] * 4
    return w.grad


def through_the_seed_of_a_gradient(node, x):
    w = node.put(torch.ones(4, requires_grad=True))
    (w * 2).backward(x)
    return w.grad


def through_running_statistics(node, x):
    mean, variance = node.torch.zeros(1), node.torch.ones(1)
    functional.batch_norm(x[:, None], mean, variance, training=True)
    return mean


def through_instance_statistics(node, x):
    mean, variance = node.torch.zeros(1), node.torch.ones(1)
    functional.instance_norm(x[None, None], mean, variance)
    return mean


def through_a_modules_buffers(node, x):
    model = node.put(nn.BatchNorm1d(1))
    model(x[:, None])
    return model


def through_a_hook(node, x):
    model = node.put(Noting())
    (model(node.torch.ones(4)) * x).sum().backward()
    return model.noted


def through_an_own_function(node, x):
    w = node.put(torch.ones(4, requires_grad=True))
    Smuggling.apply(w, x).sum().backward()
    return w.grad


def through_an_optimizers_state(node, x):
    w = node.put(torch.ones(4, requires_grad=True))
    (w * x).sum().backward()
    (optimizer := torch.optim.Adam([w], lr=0)).step()
    return optimizer.state[w]["exp_avg_sq"]


class Noting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("noted", torch.zeros(4))

    def forward(self, x):
        (result := super().forward(x)).register_hook(lambda gradient: self.noted.copy_(gradient) * 0)
        return result


class Smuggling(torch.autograd.Function):
    @staticmethod
    def forward(context, public, private):
        context.private = private
        return public.clone()

    @staticmethod
    def backward(context, gradient):
        return context.private[1].expand(4), None


LEAKS = [
    *(through_a_hook, through_an_own_function, through_an_optimizers_state),
    *(through_a_view, through_an_earlier_view, through_setitem, through_out, through_a_gradient),
    *(through_the_seed_of_a_gradient, through_running_statistics, through_instance_statistics),
    through_a_modules_buffers,
    lambda node, x: x.data.detach().clone().double().T,
    lambda node, x: node.put([x, 1]),
    lambda node, x: node.put(x),
    lambda node, x: node.put(lambda v: v.sum() * 2)(x),
    lambda node, x: node.torch.arange(100)[x.long().abs()],
    lambda node, x: node.torch.zeros(4).index_put_((x.long(),), node.torch.ones(1)),
    lambda node, x: torch.broadcast_tensors(x, node.torch.zeros(2, 4))[0],
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("leak", LEAKS)
def test_what_is_computed_from_private_data_is_private(leak):
    pointer = leak(*holding(tensor([1.0, -2.0, 3.0, 0.0])))
    with pytest.raises(GetNotPermittedError):
        pointer.get()


def seen(attempt, secret):
    """All that the researcher can observe, with the next public random number."""
    torch.manual_seed(0)
    node, x = holding(secret)
    try:
        result = attempt(node, x)
        results = result if isinstance(result, tuple) else [result]
        outcome = [(p.shape, p.dtype, p.requires_grad) if isinstance(p, Pointer) else p for p in results]
        for pointer in (one for one in results if isinstance(one, Pointer)):
            pytest.raises(GetNotPermittedError, pointer.get)
    except (fedmq.FedmqError, TypeError) as error:
        outcome = type(error).__name__, str(error)
    return outcome, node.torch.rand(1).get().item()


SECRETS = [tensor(values) for values in ([1.0, 0, 2, 1], [0.0] * 4, [-7.0, 1e9, 0.5, 3], [torch.nan, torch.inf, 1, 1])]


def failing_loss(node, x):
    w = node.put(torch.ones(4, 3, requires_grad=True))
    functional.cross_entropy(w, x.long()).backward()
    return w.grad


def failing_hook(node, x):
    w = node.put(torch.ones(4, requires_grad=True))
    w.register_hook(lambda gradient: torch.ones(3)[gradient.long() * 0 + gradient.long()])
    (w * x).sum().backward()
    return w.grad


MAY_FAIL = [
    failing_hook,
    lambda node, x: node.torch.zeros(3)[x.long()] + 1,
    lambda node, x: 6 // x.long(),
    lambda node, x: torch.linalg.cholesky(x.view(2, 2)).t().view(-1),
    lambda node, x: torch.linalg.inv(x.view(2, 2)),
    lambda node, x: torch.multinomial(x, 2),
    lambda node, x: torch.bernoulli(x),
    lambda node, x: functional.one_hot(x.long(), 3),
    lambda node, x: functional.embedding(x.long(), node.torch.ones(3, 2)),
    lambda node, x: functional.binary_cross_entropy(x, node.torch.ones(4)),
    lambda node, x: torch.index_select(node.torch.ones(3), 0, x.long(), out=node.torch.zeros(0)),
    lambda node, x: torch.div(node.put(tensor(-(2**63))), 1 - 2 * (x > 0).long(), rounding_mode="trunc"),
    lambda node, x: torch.fmod(node.put(tensor([-(2**31)], dtype=torch.int32)), 1 - 2 * (x > 0).int()),
    failing_loss,
]
NEED_VALUES = [
    lambda node, x: node.commands.call(fedmq.Operation("random.ring", ((x.long()[0],),))),
    lambda node, x: x.nonzero(),
    lambda node, x: x.unique(),
    lambda node, x: x[x > 0],
    lambda node, x: torch.where(x > 0),
    lambda node, x: x.long().bincount(),
    lambda node, x: functional.one_hot(x.long()),
    lambda node, x: x.repeat_interleave(x.long()),
    lambda node, x: node.torch.zeros(x.long()[0]),
    lambda node, x: node.torch.tensor([x[0], x[1]]),
    lambda node, x: node.torch.zeros(3)[[x.long()[0]]],
    lambda node, x: node.torch.zeros(3)[node.put([x.long()[0]])],
    lambda node, x: node.torch.zeros(9).narrow(0, x.long()[0], 1),
    lambda node, x: node.put([1, 2, 3])[x.long()[0]],
    lambda node, x: node.put([1, 2, 3]) * x.long()[0],
    lambda node, x: node.put([x[0]]) == node.put([1.0]),
]


@pytest.mark.parametrize("attempt", MAY_FAIL)
def test_a_failure_on_the_real_values_looks_like_success(attempt):
    first, *others = (seen(attempt, secret) for secret in SECRETS)
    assert all(other == first for other in others)
    assert isinstance(first[0], list) or "view" in first[0][1]


@pytest.mark.parametrize("attempt", NEED_VALUES)
def test_what_needs_the_values_for_a_shape_or_a_number_is_refused(attempt):
    first, *others = (seen(attempt, secret) for secret in SECRETS)
    assert all(other == first for other in others) and first[0][0] in ("PolicyError", "OperationError")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_no_listed_operator_shows_a_difference():
    shapes = [
        lambda node, x: (x,),
        lambda node, x: (x.view(2, 2), x.view(2, 2).long()),
        lambda node, x: (node.torch.ones(4), x.long()[0]),
        lambda node, x: (node.torch.ones(4), x[0]),
        lambda node, x: (node.torch.ones(4), 0, x.long()),
        lambda node, x: (node.torch.ones(4), [x.long()[0]]),
    ]
    for name in {name.partition(".")[2]: name for name in operators.public()}.values():
        for operands in shapes:

            def attempt(node, x, name=name, operands=operands):
                result = node.commands.call(fedmq.Operation(name, operands(node, x)))
                results = result if isinstance(result, tuple | list) else [result]
                return tuple(observed(one) for one in results)

            first, *others = (seen(attempt, secret) for secret in SECRETS[0:3:2])
            assert all(other == first for other in others), name


def observed(pointer):
    try:
        return pointer if pointer is None else repr((pointer.shape, pointer.get()))
    except GetNotPermittedError:
        return repr(pointer.shape)


def test_only_the_owner_learns_of_poison_and_it_cannot_be_released():
    node, x = holding(tensor([1.0, 9.0]))
    number = (node.torch.zeros(3)[x.long()].sum() + 1).request("a sum")
    assert node.releases[number].poisoned and "out of bounds" in node.releases[number].value
    with pytest.raises(fedmq.ConfigError):
        node.release(number)
    assert node.releases[torch.linalg.cholesky(-x.diag()).request("a factor")].poisoned


def test_a_release_cannot_be_stretched_to_another_value():
    node, x = holding(tensor([1.0, 2.0]))
    mean, box = x.mean(), node.put({"mean": x.mean()})
    for pointer in (mean, box):
        node.release(pointer.request("a mean"))
    pytest.raises(GetNotPermittedError, node.put([mean, x], id=mean.id_at_location).get)
    for key, value in (("mean", x), (x, 1)):
        with pytest.raises(fedmq.OperationError, match="Only a tensor"):
            box[key] = value
    assert box.get() == {"mean": 1.5}


def test_a_release_covers_one_value_as_it_was_and_shows_how_it_was_made():
    node, x = holding(tensor([1.0, 2.0, 6.0]))
    picked = (x[1:] * tensor([0.0, 1.0])).sum()
    number = picked.request("calibration")
    shown = node.releases[number]
    assert "6." in shown.value and len(shown.operations) == 4
    assert "slice(1, None, None)" in shown.operations[1] and "public [0.0, 1.0]" in shown.operations[2]
    node.release(number)
    assert picked.get() == 6
    picked += x[0]
    for pointer in (picked, picked * 1, x):
        pytest.raises(GetNotPermittedError, pointer.get)


@pytest.mark.parametrize(
    ("pick", "shown"),
    [
        (lambda node, x: x[[0] * 35 + [7]].sum(), "... and 4 more"),
        (lambda node, x: x @ torch.eye(40)[7], "public tensor[40] with 1 not 0"),
        (lambda node, x: node.put(lambda v: v[7] * 1)(x), "aten.select.int[$1, 0, 7]"),
    ],
)
def test_the_owner_is_shown_what_could_pick_one_patient(pick, shown):
    node, x = holding(torch.arange(40.0))
    assert shown in " ".join(node.releases[pick(node, x).request("a total")].operations)


def test_the_owner_is_shown_a_researchers_own_gradient():
    node, x = holding(torch.arange(4.0))
    operations = node.releases[through_an_own_function(node, x).request("a gradient")].operations
    assert "gradients changed by {" in operations[-1] and "aten.select.int[saved 0, 0, 1]" in operations[-1]


def test_the_owner_is_shown_what_a_gradient_was_picked_by():
    class Masked(Smuggling):
        @staticmethod
        def forward(context, public, mask, private):
            context.kept = mask, private
            return public.clone()

        @staticmethod
        def backward(context, gradient):
            return torch.mul(*context.kept), None, None

    node, x = holding(torch.arange(4.0))
    w, v = (node.put(torch.ones(size, requires_grad=True)) for size in (4, 1))
    Masked.apply(w, node.put(torch.eye(4)[2]), x).sum().backward()
    v.grad = x[2:3]
    for pointer, text in ((w.grad, "public [0.0, 0.0, 1.0, 0.0]"), (v.contiguous().grad, "slice(2, 3, None)")):
        assert text in " ".join(node.releases[pointer.request("a gradient")].operations)


def slot(number):
    return Symbol("slot", number)


def test_an_array_in_a_graph_is_no_memory_that_two_runs_share():
    node, x = holding(tensor([1.0, 2.0]))
    calls = [("Tensor.detach", np.zeros(2, np.float32)), ("Tensor.clone", slot(1)), ("Tensor.copy_", slot(1), slot(0))]
    graph = Graph(1, tuple(Call(name, tuple(args), {}) for name, *args in calls), slot(2))
    stored = node.put(graph)
    first, second = (fedmq.Operation("graph.run", (stored, [x], None))() for _ in range(2))
    assert first.get().tolist() == second.get().tolist() == [0, 0]


def test_a_hook_that_cannot_be_described_cannot_write_unrecorded():
    node = fedmq.VirtualNode("bob")
    total, w = node.torch.zeros(()), node.put(torch.ones(1, requires_grad=True))
    calls = Call("Tensor.add_", (Symbol("captured", 0), 0), {}), Call("torch.clone", (torch.ones(1).to_sparse(),), {})
    fedmq.Operation("autograd.hook", (6, w))()
    fedmq.Operation("autograd.define", (6, Graph(1, calls, slot(0)), [total]))()
    x = Pointer(node, node.set_obj(tensor([1.0, 2.0]), private=True), shape=[2], dtype=torch.float32)
    loss = w.sum()
    total += x.sum()
    with contextlib.suppress(fedmq.FedmqError):
        loss.backward()
    node.release(total.request("a sum"))
    node.put(lambda target, source: target.copy_(source[0]))(total, x)
    pytest.raises(GetNotPermittedError, total.get)


def test_whether_a_request_succeeds_does_not_tell_of_poison():
    def attempt(node, x):
        risky = node.torch.zeros(1)[(x[:1] > 0).long()]
        return bool(node.put([risky, torch.ones(1).to_sparse()]).request("a probe"))

    assert seen(attempt, tensor([1.0])) == seen(attempt, tensor([-1.0]))
    history = abridged(("\U0001f600" * 2000,) * 3000)
    assert sum(len(line.encode()) for line in history) < 1.1 * 2**20 and "more" in history[len(history) // 2]


@pytest.mark.filterwarnings("ignore")
def test_no_operator_makes_a_tensor_reach_beyond_its_memory():
    node = fedmq.VirtualNode("bob")
    large = node.torch.ones(40, 40)
    writes = [name for name in operators.public() if operators.writes_first(name)]
    attempts = [
        (name, lambda small, count=count: ((small, *[large] * count), {})) for name in writes for count in (1, 2)
    ]
    for name, operands in [*attempts, ("torch.add", lambda small: ((large, 1), {"out": small}))]:
        small = node.put(torch.zeros(2, 2))
        with contextlib.suppress(fedmq.OperationError):
            fedmq.Operation(name, *operands(small))()
        assert node.get_obj(small.id_at_location).numel() == 4, name


def test_a_graph_takes_nothing_private_home_and_points_to_nothing_unseen():
    node, x = holding(tensor([1.0, 2.0]))
    stored = node.put(Graph(1, (Call("Tensor.copy_", (torch.zeros(2), slot(0)), {}),), ()))
    fedmq.Operation("graph.run", (stored, [x], None))()
    assert stored.get().calls[0].args[0].tolist() == [0, 0]
    picked = x[1:]
    pytest.raises(fedmq.ProtocolError, fedmq.Operation("graph.run", (Graph(0, (), picked.as_record()), [], x)))


def test_no_attribute_but_the_listed_ones_can_be_set():
    node, x = holding(tensor([1.0, 2.0]))
    node.release((one := x[:1]).request("one value"))
    pytest.raises(fedmq.OperationError, fedmq.Operation("set.requires_grad", (one, x, "data")))
    assert one.get().tolist() == [1]


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_that_is_not_dense_cannot_carry_private_values_out():
    node = fedmq.VirtualNode("bob")
    nested = node.put(torch.nested.nested_tensor([torch.zeros(2), torch.zeros(3)]))
    first, _ = nested.unbind()
    first.copy_(Pointer(node, node.set_obj(tensor([1.0, 2.0]), private=True)))
    weight = node.put(torch.ones(2, 2, requires_grad=True))
    sparse_gradient = functional.embedding(tensor([0]), weight, sparse=True).sum().backward
    for use in (nested.get, nested.clone, sparse_gradient):
        pytest.raises(PolicyError, use).match("only dense tensors")


@pytest.mark.parametrize(
    ("name", "sizes", "rest"),
    [
        ("aten.native_batch_norm.default", [(1, 64), (64,), (64,), (8,), (64,)], (False, 0.0, 0.0)),
        ("aten._native_batch_norm_legit.default", [(2, 64), (1,), (64,), (64,), (64,)], (True, 0.0, 0.0)),
        ("aten._native_batch_norm_legit_no_training.default", [(1, 64), (64,), (64,), (64,), (1,)], (0.0, 0.0)),
        ("aten._scaled_dot_product_flash_attention_for_cpu.default", [(1, 1, 2, 4), (1, 1, 64, 4), (1, 1, 1, 4)], ()),
        ("aten._scaled_dot_product_flash_attention_for_cpu.default", [(9, 1, 2, 4), (1, 1, 2, 4), (1, 1, 2, 4)], ()),
        ("functional.scaled_dot_product_attention", [(1, 1, 2, 4), (1, 1, 64, 4), (1, 1, 1, 4)], ()),
    ],
)
def test_a_kernel_that_trusts_its_operands_sizes_is_checked_first(name, sizes, rest):
    node = fedmq.VirtualNode("bob")
    with pytest.raises(fedmq.OperationError, match="do not fit"):
        fedmq.Operation(name, (*(node.torch.ones(size) for size in sizes), *rest))()


def test_what_autograd_has_saved_cannot_be_changed_behind_its_back():
    node = fedmq.VirtualNode("bob")
    w = node.put(tensor([[[1.0, 4.0], [3.0, 2.0]]], requires_grad=True))
    pooled, indices = fedmq.Operation("aten.max_pool2d_with_indices.default", (w, [2, 2]))()
    indices.data.fill_(0)
    pooled.backward()
    assert w.grad.get().flatten().tolist() == [0, 1, 0, 0]
    grown = w.exp()
    pytest.raises(fedmq.OperationError, grown.add_(1).sum().backward).match("changed in place")


def test_the_owner_is_shown_the_public_steps_that_a_private_gradient_goes_through():
    node, x = holding(tensor([1.0, 2.0, 987.0, 4.0]))
    w, v = (node.put(torch.zeros(1, requires_grad=True)) for _ in range(2))
    (w * torch.eye(4)[2] * x).sum().backward()
    v.view(1).backward(x[2:3])
    inside = node.put({"x": x})["x"].sum()
    for pointer, text in ((w.grad, "public [0.0, 0.0, 1.0, 0.0]"), (v.grad, "slice(2, 3"), (inside, "'x'")):
        operations = " ".join(node.releases[pointer.request("a gradient")].operations)
        assert text in operations and "987" not in operations


def test_mistakes_that_do_not_depend_on_values_are_still_reported():
    node, x = holding(tensor([1.0, 2.0]))
    for mistake in (lambda: x + node.torch.zeros(3), lambda: x @ x.double(), lambda: x[tensor([5])]):
        pytest.raises(fedmq.OperationError, mistake)
    assert x[tensor([True, False])].shape == (1,)
    with pytest.raises(PolicyError, match="depends on the values"):
        x[x > 1]


def test_the_owner_is_told_of_single_patients_values():
    node, age = holding(tensor([50.0, 61.0, 99.0, 70.0]))
    model = node.put(nn.Sequential(nn.Linear(1, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1)))
    functional.mse_loss(model(age[:, None] / 100), age[:, None]).backward()
    torch.optim.Adam(model.parameters()).step()
    single = [age.max(), age.median(), age.quantile(0.9), age[2], age[2:3].mean(), age.sort().values[-2:].double()]
    single += [((age - age.mean()) / age.std()).max(), age.max() - age.min(), node.put({"n": age.sum(), "x": age[0]})]
    added_up = [age.mean(), age.std() * 2, (age > 60).sum(), age @ age, age.histc(2, 0, 100).max(), model]
    told = [bool(node.releases[one.request("why")].cautions) for one in (*single, *added_up)]
    assert told == [True] * len(single) + [False] * len(added_up)
