"""Each kind against plain torch, or against Python's own exact numbers."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.nn import functional
from torch.testing import assert_close

import fedmq
from fedmq import AdditiveShares, Autograd, FixedPrecision, LargePrecision, Logged, OperationError, share
from fedmq.shared.serde.messages import PackedKind

pytestmark = pytest.mark.slow

A, B, C, PROVIDER = (fedmq.VirtualNode(name) for name in ("a", "b", "c", "provider"))
KINDS = {
    "fixed": FixedPrecision,
    "fixed on a node": lambda x: FixedPrecision(A.put(x)),
    "large": lambda x: LargePrecision(x, 96, 32),
    "two shares": lambda x: share(x, A, B, provider=PROVIDER),
    "three shares": lambda x: share(x, A, B, C, provider=PROVIDER),
    "logged shares": lambda x: Logged(share(x, A, B, provider=PROVIDER)),
}
EXPRESSIONS = [
    lambda x, y: x + y - 1.5,
    lambda x, y: 2 - x * y[0],
    lambda x, y: x @ y.t(),
    lambda x, y: (x * 0.001 + y / 3).sum(0),
    lambda x, y: torch.ones(3).double() * x**2 + torch.ones(2, 3).double(),
    lambda x, y: functional.linear(x, y, y[:, 0]).mean(),
    lambda x, y: torch.cat([x, -y]).reshape(3, 4)[1:],
]


def matrices(seed):
    return torch.randn(2, 2, 3, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * 5


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from(EXPRESSIONS))
def test_arithmetic_is_within_its_stated_error(kind, seed, expression):
    x, y = matrices(seed)
    # Each factor is off by up to 2**-17, and each product by 2**-16 more.
    bound = 2**-16 * (4 + 6 * float(max(x.abs().max(), y.abs().max())))
    assert_close(expression(KINDS[kind](x), KINDS[kind](y)).get(), expression(x, y), atol=bound, rtol=0)


@pytest.mark.parametrize("kind", ["fixed", "two shares"])
@settings(max_examples=60)
@given(st.integers(-(2**44), 2**44), st.floats(1e-12, 1.9), st.sampled_from([float, torch.tensor]))
def test_with_a_plain_factor_only_the_result_must_fit(kind, value, factor, wrapped):
    x, factor = torch.tensor([value, -value / 2], dtype=torch.float64), wrapped(factor)
    assert_close((KINDS[kind](x) * factor).get(), x * factor, atol=2**-14 + abs(value) * 2**-62, rtol=2**-29)


@pytest.mark.parametrize("kind", ["fixed", "two shares"])
def test_each_element_of_a_plain_factor_keeps_its_bits(kind):
    x, factor = torch.tensor([[1e9, 1e9, 1e6, -1.0], [1e-9, 1e3, 1e-6, 1e4 / 3]], dtype=torch.float64)
    assert_close((KINDS[kind](x) * factor).get(), x * factor, atol=2**-13, rtol=2**-29)


@pytest.mark.parametrize("kind", ["fixed", "two shares"])
def test_a_mean_may_have_a_large_sum(kind):
    x = KINDS[kind](torch.full((100_000,), 50_000.0))
    assert_close(
        [x.mean().get(), (x[0] / torch.tensor(1e6)).get()],
        [torch.tensor(5e4), torch.tensor(0.05)],
        atol=1e-4,
        rtol=1e-7,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_an_operator_in_place_changes_the_object(kind):
    kept = [KINDS[kind](torch.ones(2)), Autograd(KINDS[kind](torch.ones(2)))]
    with torch.no_grad():
        for one in kept:
            one -= 0.5
            one *= 3
    assert [one.get().tolist() for one in kept] == [[1.5, 1.5]] * 2 and kept[1].requires_grad


def test_a_running_total_passes_gradients_on_and_each_parameter_has_its_own():
    w, v, total = (Autograd(FixedPrecision(torch.ones(1)), tracked) for tracked in (True, True, False))
    total += w + v
    total.backward()
    w.grad *= 4
    assert (w.grad.get(), v.grad.get()) == (4, 1)


def test_attributes_and_names_pass_through_a_stack():
    x = Logged(fedmq.MultiPointer([node.put(torch.ones(2)) for node in (A, B)]))
    x.requires_grad = True
    for _ in range(2):
        x.grad = None
        x.max(0).values.backward()
    assert [one.tolist() for one in x.grad.get()] == [[1, 0]] * 2 and x.dtype == torch.float32


@given(*[st.integers(-(2**63), 2**63 - 1)] * 2)
@settings(max_examples=50)
def test_shares_of_integers_are_exact_in_their_ring(a, b):
    x, y = (AdditiveShares(torch.tensor([value]), A, B, provider=PROVIDER) for value in (a, b))
    assert (x * y - x).get().item() % 2**64 == (a * b - a) % 2**64
    small = AdditiveShares(torch.tensor([a >> 2]), A, B, C, provider=PROVIDER)
    assert (small >> 20).get().item() - (a >> 22) in (0, 1)


@given(*[st.integers(-(2**110), 2**110)] * 2)
def test_large_precision_is_exact_far_beyond_64_bits(a, b):
    x, y = (LargePrecision([Fraction(value, 2**32)]) for value in (a, b))
    assert (x * y - x).exact() == [Fraction(a * b, 2**64) - Fraction(a, 2**32)]


def test_large_precision_stacks_on_a_pointer():
    local = LargePrecision([10**20, -3], bits=160, fraction=16)
    remote = local.wrap(A.put(local.child))
    assert (remote * remote + 1).exact() == [10**40 + 1, 10]


def test_a_share_alone_is_uniform_and_no_seed_repeats_it():
    def first_share():
        torch.manual_seed(0)
        return AdditiveShares(torch.zeros(20_000, dtype=torch.int64), A, B).child.get()[1]

    assert stats.chisquare(np.bincount(first_share().numpy().view(np.uint8))).pvalue > 1e-9
    assert not torch.equal(first_share(), first_share())


@pytest.mark.parametrize("kind", ["fixed", "two shares"])
@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([*EXPRESSIONS[:1], *EXPRESSIONS[2:5], lambda x, y: (x * y).mean(1) @ y]))
def test_gradients_equal_torchs(kind, seed, expression):
    plain = [one.clone().requires_grad_() for one in matrices(seed)]
    ours = [Autograd(KINDS[kind](one.detach())) for one in plain]
    for operands in (plain, ours):
        (expression(*operands).sum() + operands[1].sum()).backward()
    assert_close([one.grad.get() for one in ours], [one.grad for one in plain], atol=0.005, rtol=0)


def test_a_linear_model_is_fitted_on_shares():
    x = torch.randn(40, 2, generator=torch.Generator().manual_seed(0))
    inputs, targets = (share(t, A, B, provider=PROVIDER) for t in (x, x @ torch.tensor([2.0, -1.0]) + 0.5))
    w, b = (share(torch.zeros(size, requires_grad=True), A, B, provider=PROVIDER) for size in (2, 1))
    for _ in range(25):
        functional.mse_loss(inputs @ w + b, targets).backward()
        with torch.no_grad():
            for parameter in (w, b):
                parameter -= 0.3 * parameter.grad
                parameter.grad = None
    assert_close(torch.cat([w.get(), b.get()]), torch.tensor([2.0, -1.0, 0.5]), atol=0.01, rtol=0)


def test_what_a_kind_cannot_do_is_refused():
    x = share(torch.ones(2), A, B)
    for misuse in (x.exp, lambda: x > 0, lambda: 1 / x, lambda: x + share(torch.ones(2), A, C), lambda: bool(x)):
        pytest.raises(OperationError, misuse)
    pytest.raises(OperationError, torch.add, x, x, alpha=2)
    pytest.raises(OperationError, functional.mse_loss, x, x, weight=torch.ones(2))
    pytest.raises(OperationError, FixedPrecision, torch.tensor([1e30]))
    for misuse in (lambda: x * x, lambda: share(torch.ones(1), A), lambda: share(torch.ones(1), A, B, provider=A)):
        pytest.raises(fedmq.ConfigError, misuse)


def test_a_users_own_kind_stacks_with_the_others():
    class Clipped(fedmq.TensorKind):
        pass

    @Clipped.implements("add")
    def add(a, b):
        return Clipped((a.child + getattr(b, "child", b)).clamp(max=3))

    x = Logged(Clipped(fedmq.MultiPointer([A.put(torch.tensor([1, 5])), B.put(torch.tensor([0, 2]))])))
    result = torch.add(x, 1).mul(2) + x
    assert [one.tolist() for one in result.get()] == [[3, 3], [2, 3]] and x.log == ["add", "mul", "add"]


@pytest.mark.parametrize("kind", ["fixed", "fixed on a node", "two shares"])
@settings(max_examples=40)
@given(st.integers(0, 2**32), st.integers(0, 44), st.integers(0, 44), st.sampled_from(EXPRESSIONS))
def test_at_any_size_a_result_is_right_or_refused(kind, seed, first, second, expression):
    x, y = (one.round() * 2.0**size / 32 for one, size in zip(matrices(seed), (first, second), strict=True))
    try:
        found = expression(KINDS[kind](x), KINDS[kind](y)).get()
    except OperationError:
        assert max(first, second) > 20
    else:
        assert_close(found, expression(x, y), atol=2 ** (max(first, second) - 28) + 2**-12, rtol=1e-8)


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_product_is_right_and_one_beyond_the_range_is_refused(kind):
    x = torch.tensor([50_000.0, -250_000.25], dtype=torch.float64)
    encoded = KINDS[kind](x)
    assert_close([(encoded**2).get(), (encoded @ encoded).get()], [x**2, x @ x], atol=1e-4, rtol=0)
    huge = KINDS[kind](torch.full((2**19,), 2.0**45)) if kind == "fixed" else KINDS[kind](torch.full((2,), 2.0**45))
    for overflow in (lambda: encoded**4, lambda: huge * 2.0**40, lambda: huge.repeat(2**18 // len(huge) + 1).sum()):
        pytest.raises(OperationError, overflow).match("below 2")


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e30])
def test_what_cannot_be_encoded_is_refused_behind_a_pointer_too(value):
    x = torch.tensor([1.0, value])
    for remote in (A.put(x), fedmq.MultiPointer([A.put(torch.ones(2)), B.put(x)])):
        pytest.raises(OperationError, FixedPrecision, remote).match("finite")
    pytest.raises(OperationError, share, A.put(x), A, B).match("finite")
    private = fedmq.Pointer(A, A.set_obj(x, private=True), shape=[2], dtype=x.dtype)
    pytest.raises(fedmq.GetNotPermittedError, FixedPrecision, private).match("Private values")


def written_through_views(x):
    row, column, flat = x[0], x.t()[1], x.reshape(6)
    row += 1
    column *= 2
    x[1, 1:] -= x[0, :2]
    x[..., 0] = 4
    flat[5:].copy_(row[:1])
    x.unsqueeze(0)[0, 0, 2].zero_()
    copied = x[[0]]
    copied += 100
    x -= 3
    return x, row, column, flat


@pytest.mark.parametrize("kind", [*KINDS, "integers", "autograd"])
def test_a_write_to_a_view_changes_what_it_is_a_view_of(kind):
    others = {"integers": lambda x: share(x.long(), A, B), "autograd": lambda x: Autograd(FixedPrecision(x), False)}
    x = torch.arange(6.0).reshape(2, 3).double()
    found = written_through_views((KINDS | others)[kind](x))
    assert_close([one.get().double() for one in found], list(written_through_views(x)), atol=1e-4, rtol=0)


def test_a_write_to_a_view_raises_the_bound_of_all_that_share_its_memory():
    whole = FixedPrecision(torch.ones(2, 2))
    row, other = whole[0], whole.t()
    row += 2.0**40
    for alias in (whole, other):
        pytest.raises(OperationError, lambda alias=alias: alias * alias)
    pytest.raises(OperationError, row.__iadd__, whole).match("another shape")


@pytest.mark.parametrize("kind", ["fixed", "large", "two shares"])
def test_a_parameter_trains_by_steps_in_place(kind):
    w = Autograd(KINDS[kind](torch.zeros(2)))
    for at in range(12):
        ((w - torch.tensor([1.0, -2.0])) ** 2).sum().backward()
        if at % 2:
            w -= 0.4 * w.grad + 0 * w
            w.grad = None
        else:
            w.data -= 0.4 * w.grad
            w.grad.zero_()
    assert_close(w.get().float(), torch.tensor([1.0, -2.0]), atol=1e-3, rtol=0)


def test_a_change_in_place_never_gives_a_wrong_gradient():
    w, v = (Autograd(FixedPrecision([value])) for value in (2.0, 3.0))
    product = same = w * v
    earlier = product * product
    product += w
    w -= 1
    (same + earlier).backward()
    assert (w.grad.get(), v.grad.get()) == (3 + 1 + 36, 2 + 24)
    view = product.reshape(1, 1)
    for misuse in (lambda: w.__iadd__(v), lambda: view.__imul__(2), lambda: product.__imul__(2)):
        pytest.raises(OperationError, misuse).match("in place")


class Labelled(fedmq.TensorKind):
    def __init__(self, child):
        super().__init__(child)
        self.unit = "kg"


ROUND_TRIPS = KINDS | {
    "integers": lambda x: share(x.long(), A, B, provider=PROVIDER),
    "parameter": lambda x: share(x.clone().requires_grad_(), A, B, provider=PROVIDER),
    "own": lambda x: Labelled(Logged(x)),
}


@pytest.mark.parametrize("kind", ROUND_TRIPS)
def test_a_kind_survives_serialize_and_put(kind):
    x = torch.tensor([1.0, -2.0], dtype=torch.float64)
    original = ROUND_TRIPS[kind](x)
    copies = [fedmq.deserialize(fedmq.serialize({"x": original}), at=A)["x"]]
    copies += [node.put(ROUND_TRIPS[kind](x)).get() for node in (A, C)]
    for one in copies:
        assert type(one) is type(original) and vars(one).keys() == vars(original).keys()
        assert_close((one * one + 1).get(), (original * original + 1).get(), atol=1e-4, rtol=0)


def test_a_multi_pointer_and_a_gradient_survive_and_a_forged_kind_is_refused():
    both = fedmq.MultiPointer([A.put(torch.tensor(1)), B.put(torch.tensor(2))])
    assert (A.put(both).get() * 2).get() == [2, 4]
    w = Autograd(FixedPrecision([3.0]))
    (w * w).backward()
    assert fedmq.deserialize(fedmq.serialize(w)).grad.get() == 6
    pytest.raises(OperationError, fedmq.serialize, w * w).match("detach")
    for name, state in (("os.system", {"child": 1}), ("fedmq.Pointer", {"child": 1}), ("fedmq.Autograd", {"child": 1})):
        pytest.raises(fedmq.ProtocolError, fedmq.deserialize, fedmq.serialize(PackedKind(name, fedmq.serialize(state))))
