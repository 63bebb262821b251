"""Quantiles that the nodes find among themselves are NumPy's, for any floats, however they are dealt."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedmq.shared.algorithms.groups import ONE_GROUP, Grouping
from fedmq.shared.algorithms.quantiles import found_quantiles
from fedmq.shared.algorithms.rows import Patients, Rows
from fedmq.shared.data.table import Series, Table
from support.local_nodes import LocalNodes

NEIGHBOURS = st.integers(-3, 3).map(lambda steps: 1 + steps * 2.0**-52)
VALUES = st.lists(st.floats(-1e300, 1e300) | NEIGHBOURS | st.sampled_from([0.0, -0.0, 7.0]), min_size=1, max_size=40)
Q = [0, 0.1, 0.25, 0.5, 0.77, 1]


def nodes(secure, least=1, **columns):
    sites = []
    for at in range(3):
        table = Table({name: Series("float", np.array(values[at::3], float)) for name, values in columns.items()})
        sites.append(Rows(table, np.arange(table.rows), Patients.of(np.arange(table.rows))))
    return LocalNodes(sites, secure, min_rows=1, min_cell=least)


@given(VALUES)
def test_they_are_exact(values):
    found = found_quantiles(nodes(True, x=values), ["x"], Q, ONE_GROUP).values[0, 0]
    low, high = (np.quantile(values, Q, method=method) for method in ("lower", "higher"))
    assert (abs(found - np.quantile(values, Q)) <= 1e-15 * np.maximum(abs(low), abs(high))).all()


@given(VALUES, st.integers(0, 10**6))
def test_with_weights_they_invert_the_distribution(values, seed):
    weights = np.random.default_rng(seed).uniform(0.1, 3, len(values))
    found = found_quantiles(nodes(True, x=values, w=weights), ["x"], Q, Grouping(weights="w")).values[0, 0]
    assert found.tolist() == np.quantile(values, Q, weights=weights, method="inverted_cdf").tolist()


@given(st.integers(0, 10**6), st.integers(40, 400), st.integers(0, 3))
def test_in_the_clear_they_are_within_the_error_that_they_state(seed, rows, digits):
    values = np.random.default_rng(seed).lognormal(1, 1, rows).round(digits)
    found = found_quantiles(nodes(False, least=5, x=values), ["x"], Q, ONE_GROUP)
    given_ones = ~found.withheld[0, 0]
    assert (abs(found.values - np.quantile(values, Q)) <= found.errors + 1e-12)[0, 0, given_ones].all()
    assert given_ones[3] or rows < 100
