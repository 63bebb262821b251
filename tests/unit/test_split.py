from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedmq import DataError
from fedmq.node.governance import registration
from fedmq.node.state.reading import Reading
from fedmq.node.training.batches import index_batches
from fedmq.shared.data.split import require_sound_groups, split

ROWS = st.lists(
    st.tuples(st.integers(0, 12) | st.none(), st.integers(0, 3), st.sampled_from(["a", "b", None])), min_size=1
)
READINGS = st.sampled_from([Reading(open=["who"]), Reading("who"), Reading("who", hide=["who"])])


def table_of(frame, reading=None):
    return registration.read(frame, reading or Reading())[0]


def held_out(rows, reading, holdout):
    frame = pd.DataFrame(rows, columns=["who", "dose", "arm"]).astype({"who": float})
    sides = split(table_of(frame, reading), holdout, None)
    assert sorted([*sides.training, *sides.held_out]) == list(range(len(rows)))
    return Counter(rows[row] for row in sides.held_out)


@given(ROWS, ROWS, READINGS, st.floats(0.05, 0.95), st.randoms())
def test_a_rows_side_depends_on_no_other_row_and_on_no_position(rows, others, reading, holdout, rng):
    more = rng.sample(rows + others, len(rows + others))
    before, after = held_out(rows, reading, holdout), held_out(more, reading, holdout)
    assert before <= after
    assert after - before <= Counter(others)


@given(ROWS, st.floats(0.05, 0.95))
def test_a_patients_rows_stay_together(rows, holdout):
    held = held_out(rows, Reading("who"), holdout)
    assert {row[0] for row in held}.isdisjoint({row[0] for row in Counter(rows) - held} - {None})


@pytest.mark.parametrize("holdout", [0.1, 0.5, 0.8])
@pytest.mark.parametrize("distinct", [2, 20_000])
def test_the_share_is_met_as_by_chance_also_among_equal_rows(holdout, distinct):
    values = np.arange(20_000) % distinct
    held = split(table_of(pd.DataFrame({"x": values})), holdout, None).held_out
    for half in (0, 1):
        assert stats.binomtest(int((values[held] % 2 == half).sum()), 10_000, holdout).pvalue > 1e-4


def test_another_export_of_the_same_values_is_split_alike():
    frame = pd.DataFrame({"age": range(20, 80), "Smoker": ["yes", "no", None] * 20})
    other = pd.DataFrame({"smoker": frame["Smoker"].str.upper(), "empty": np.nan, "AGE": frame["age"].astype(float)})
    assert split(table_of(frame), 0.3, None).held_out.tolist() == split(table_of(other), 0.3, None).held_out.tolist()


def test_a_group_that_would_part_a_patients_rows_is_refused():
    frame = pd.DataFrame({"who": np.arange(200) // 2, "ward": np.arange(200) // 10, "month": np.arange(200) % 12})
    table = table_of(frame, Reading("who"))
    sides = split(table, 0.4, "ward")
    assert set(frame["ward"][sides.training]).isdisjoint(frame["ward"][sides.held_out])
    with pytest.raises(DataError, match="could fall on both sides"):
        require_sound_groups(table, "month", split(table, 0.4, "month").keys, min_rows=10)


def test_no_share_is_fine_enough_to_find_one_patients_key():
    table = table_of(pd.DataFrame({"x": np.arange(20_000)}))
    sizes = {len(split(table, holdout, None).held_out) for holdout in np.linspace(1e-9, 1 - 1e-9, 500)}
    assert len(sizes) == 99 and np.diff([0, *sorted(sizes), 20_000]).min() > 100


def test_the_split_is_part_of_the_stored_format():
    """A run that is continued by a later release must hold out the same rows."""
    frame = pd.DataFrame({"who": list("aabbccddee"), "x": np.arange(10) / 4, "day": pd.Timestamp("2024-02-29")})
    by_values, by_group = (split(table_of(frame), 0.4, group).held_out.tolist() for group in (None, "who"))
    assert (by_values, by_group) == ([0, 1, 6, 7, 9], [0, 1, 8, 9])


@given(st.integers(1, 100), st.integers(1, 120) | st.none(), st.integers(0, 9) | st.none())
def test_a_pass_visits_every_row_once_and_leaves_no_row_alone(rows, size, seed):
    batches = index_batches(rows, size, seed)
    assert sorted(np.concatenate(batches)) == list(range(rows))
    assert max(map(len, batches)) <= (size or rows) + 1
    assert min(map(len, batches)) > 1 or 1 in (rows, size)
