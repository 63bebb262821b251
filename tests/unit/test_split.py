import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from fedmq.node.datasets.readers import read
from fedmq.node.worker.trainer import index_batches
from fedmq.shared.plans.split import split


@given(st.integers(2, 500), st.floats(0.01, 0.99))
def test_rows_are_partitioned_in_the_share_asked_for(rows, holdout):
    training, held = split(read(pd.DataFrame({"x": range(rows)})), holdout, None)
    assert sorted([*training, *held]) == list(range(rows))
    assert len(training) and len(held) and abs(len(held) - holdout * rows) <= 1


@given(
    st.lists(st.integers(0, 20), min_size=2).filter(lambda ids: len(set(ids)) > 1), st.sampled_from([int, float, str])
)
def test_groups_stay_together_and_keep_their_side_when_the_file_is_sorted(ids, kind):
    def held_groups(values):
        training, held = split(read(pd.DataFrame({"id": list(map(kind, values))})), 0.3, "id")
        assert not set(np.array(values)[training]) & set(np.array(values)[held])
        return set(np.array(values)[held])

    assert held_groups(ids) == held_groups(sorted(ids))


def test_the_split_is_part_of_the_stored_format():
    """A run that is continued by a later release must hold out the same rows."""
    table = read(pd.DataFrame({"id": list("aabbccddee")}))
    assert (split(table, 0.3, None)[1].tolist(), split(table, 0.4, "id")[1].tolist()) == ([2, 4, 6], [0, 1, 8, 9])


@given(st.integers(1, 100), st.integers(1, 120) | st.none(), st.integers(0, 9) | st.none())
def test_a_pass_visits_every_row_once_and_leaves_no_row_alone(rows, size, seed):
    batches = index_batches(rows, size, seed)
    assert sorted(np.concatenate(batches)) == list(range(rows))
    assert max(map(len, batches)) <= (size or rows) + 1
    assert min(map(len, batches)) > 1 or 1 in (rows, size)
