"""Sharing, masks, encodings, noise and accounting, each against an oracle or its defining property."""

import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from opacus.accountants import RDPAccountant
from scipy import stats

import fedmq
from fedmq.researcher.training.options import as_privacy
from fedmq.shared import compression
from fedmq.shared.privacy.dp import accounting
from fedmq.shared.privacy.randomness import Stream
from fedmq.shared.privacy.secure_sum import exact, lookup_table, shamir, summands
from fedmq.shared.privacy.secure_sum.masks import Mask
from fedmq.shared.serde.messages import Compression, Encoding, Mechanism, Train


@given(st.binary(min_size=32, max_size=32), st.integers(2, 12), st.randoms())
def test_any_threshold_of_shares_gives_the_secret_and_one_fewer_does_not(secret, count, rng):
    threshold = count // 2 + 1
    shares = rng.sample(list(enumerate(shamir.split(secret, count, threshold))), threshold)
    assert shamir.combine(dict(shares)) == secret != shamir.combine(dict(shares[1:]))


def test_the_field_is_one():
    assert all(pow(base, shamir.PRIME - 1, shamir.PRIME) == 1 for base in (2, 3, 5, 7, 11))


def masks_that_cancel(count):
    seeds = [bytes([number]) * 32 for number in range(count)]
    return [Mask([(1, seeds[number]), (-1, seeds[number - 1])]) for number in range(count)]


NUMBERS = st.lists(st.floats(-1e60, 1e60), min_size=3, max_size=3)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(-(10**15), 10**15), NUMBERS), min_size=2, max_size=5))
def test_exact_sums_add_up_under_their_masks(parts):
    sums = [{"numbers": np.array(numbers), "count": np.array([[count]])} for count, numbers in parts]
    masked = list(map(exact.masked, sums, masks_that_cancel(len(parts))))
    total = exact.total(masked, exact.Shapes.of(sums[0]))
    assert total["count"].tolist() == [[sum(count for count, _ in parts)]]
    for at, number in enumerate(total["numbers"]):
        units = sum(int(Fraction(numbers[at]) * 2**200) for _, numbers in parts)  # Anything smaller is cut off.
        assert number == float(Fraction(units, 2**200))
    assert exact.total(masked[1:], exact.Shapes.of(sums[0])) is None


TABLES = st.dictionaries(st.integers(0, 2**lookup_table.KEY_BITS - 1), st.integers(1, 10**9), max_size=30)


def summed_tables(tables, places):
    parts = [np.array(list(table.items()), np.int64).reshape(-1, 2) for table in tables]
    return lookup_table.unpacked(sum(lookup_table.packed(part[:, 0], part[:, 1:], places) for part in parts))


@settings(max_examples=60)
@given(st.lists(TABLES, min_size=2, max_size=5))
def test_lookup_tables_add_up(tables):
    keys, sites, values = summed_tables(tables, lookup_table.places_for(sum(map(len, tables))))
    assert dict(zip(keys.tolist(), values[:, 0].tolist(), strict=True)) == sum(map(Counter, tables), Counter())
    assert sites.tolist() == [sum(key in table for table in tables) for key in keys.tolist()]


def test_a_table_of_many_cells_is_read_back_unless_it_is_too_full():
    cells = {random.Random(n).getrandbits(lookup_table.KEY_BITS): 1 + n % 3 for n in range(20_000)}
    keys, _, values = summed_tables([cells], lookup_table.places_for(len(cells)))
    assert dict(zip(keys.tolist(), values[:, 0].tolist(), strict=True)) == cells
    assert summed_tables([cells], lookup_table.places_for(0)) is None


@given(st.integers(-70, 70), st.lists(st.integers(1, 10**6), min_size=2, max_size=10), st.sampled_from([32, 64]))
def test_dense_summands_never_overflow_and_keep_their_precision(magnitude, rows, bits):
    rng = np.random.default_rng(len(rows))
    updates = [np.append(rng.uniform(-1, 1, 50), [1, -1]) * 10.0**magnitude for _ in rows]
    made = [summands.Summand.of({"w": update}) for update in updates]
    outlines = [one.outline(bytes([number]) * 32) for number, one in enumerate(made)]
    agreed = summands.encoding(np.sum(outlines, 0, np.uint32), bits)
    blocks = [next(one.quantised(n / sum(rows), agreed)["w"]) for one, n in zip(made, rows, strict=True)]
    mean = np.sum(blocks, 0, blocks[0].dtype).view(f"i{bits // 8}") * summands.units(agreed, made[0].sizes, 1)["w"]
    np.testing.assert_allclose(mean, np.average(updates, 0, rows), atol=1e-7 * 10.0**magnitude, rtol=0)


def test_each_tensor_in_a_buffer_has_a_scale_of_its_own():
    arrays = {"buffer": np.array([3e-20, -5e-20, 7e9, 0]), "empty": np.zeros(0), "counts": np.array([1, 6], np.uint8)}
    summand = summands.Summand.of(arrays, buffers={"buffer": [2, 0, 1, 1]})
    agreed = summands.encoding(summand.outline(bytes(32)), 32)
    assert agreed.exponents == (-64, 33, -255, 3)
    units = summands.units(agreed, summand.sizes, 1)
    for name, blocks in summand.quantised(1, agreed).items():
        words = np.concatenate([np.zeros(0, np.uint32), *blocks])
        np.testing.assert_allclose(words.view(np.int32) * units[name], arrays[name], rtol=1e-8)


def test_what_cannot_be_encoded_is_reported():
    pytest.raises(fedmq.RoundError, summands.Summand.of, {"w": np.array([1e80])})
    pytest.raises(fedmq.DataError, exact.masked, {"x": np.array([np.inf])}, Mask([]))
    [noise] = summands.Summand.of({"w": np.full(100, 9.0)}).quantised(1, Encoding(32, (2,)))["w"]
    assert len(set(noise.tolist())) > 90
    pytest.raises(fedmq.ProtocolError, summands.signed_total, noise).match("do not add up")


def test_noise_is_normal_and_streams_differ():
    assert stats.kstest(Stream(bytes(32)).normal(200_001), "norm").pvalue > 0.01
    draws = [Stream(*given).uniform(4).tolist() for given in ([bytes(32)], [bytes(32)], [bytes(32), 1], [], [])]
    assert draws[0] == draws[1] and len(set(map(tuple, draws))) == 4


@pytest.mark.filterwarnings("ignore:Optimal order")
@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.floats(0.4, 30), st.floats(1e-4, 1) | st.just(1.0), st.integers(1, 10**4)), min_size=1, max_size=3
    )
)
def test_epsilon_equals_opacus(history):
    oracle = RDPAccountant()
    oracle.history = history
    spent = sum(accounting.cost(Mechanism(noise, rate, steps, 1.0, 100)) for noise, rate, steps in history)
    assert accounting.epsilon(spent, 1e-5) == pytest.approx(oracle.get_epsilon(1e-5), rel=1e-6)


@pytest.mark.parametrize("target", [0.3, 1, 8])
def test_calibration_spends_the_budget_and_no_more(target):
    mechanism = accounting.mechanism(
        Train(epochs=2, privacy=as_privacy(fedmq.DP(epsilon=target, delta=1e-5, rounds=10))), 32, 500
    )
    assert (mechanism.steps, mechanism.rate) == (32, 0.064)
    assert 0.999 * target < accounting.epsilon(10 * accounting.cost(mechanism), 1e-5) <= target


@given(arrays.arrays(np.float32, st.integers(1, 70_000), elements=st.floats(-1e6, 1e6, width=32)))
@settings(max_examples=40)
def test_compression_is_within_its_error(change):
    def restored(*kind):
        return compression.decode(compression.encode(change, Compression(*kind)), change.size)

    np.testing.assert_allclose(restored("bf16"), change, rtol=2**-8, atol=1e-37)
    np.testing.assert_allclose(restored("int8"), change, atol=abs(change).max() / 253 + 1e-35)
    kept = restored("top", 0.1) != 0
    np.testing.assert_allclose(restored("top", 0.1)[kept], change[kept], rtol=2**-8, atol=1e-37)
    assert kept.sum() <= np.ceil(change.size / 10) and abs(change[~kept]).max(initial=0) <= max(
        abs(change[kept]).min(initial=np.inf), 1e-37
    )
