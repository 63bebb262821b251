"""Properties of the two codecs behind trees and analyses: a tree's splits, and a result taken apart into sums."""

import json
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmq import ProtocolError
from fedmq.shared.algorithms import analysis, built_in, xgboost_json
from fedmq.shared.algorithms.boost import Boosted, Grown
from fedmq.shared.algorithms.factors import Factor
from fedmq.shared.algorithms.forest import Feature, Forest, Tree, as_bits
from fedmq.shared.algorithms.rows import Patients, Rows
from fedmq.shared.data.table import FLOAT, Series, Table
from support.local_nodes import LocalNodes

VALUES = [-3e38, -1.5, -1e-30, 0.0, 1e-30, 0.1, 2.0, 3e38]
CUTS = st.sets(st.sampled_from(VALUES[1:-1])).map(lambda cuts: np.float32(sorted(cuts)).tolist())


@st.composite
def forests(draw):
    features = [Feature("x", draw(CUTS)), Feature("kind", labels=list(range(draw(st.integers(1, 20)))))]
    grown, leaves = Grown(values=[0.0], covers=[1.0]), [0]
    for number in range(draw(st.integers(0, 10))):
        size = features[at := draw(st.integers(0, 1))].size
        goes_right = np.array(draw(st.lists(st.booleans(), min_size=size, max_size=size)))
        if not at:
            goes_right[1:] = np.arange(1, size) > draw(st.integers(1, size - 1))
        grown.splits.append((leaves.pop(draw(st.integers(0, number))), at, as_bits(goes_right)))
        leaves += (children := [2 * number + 1, 2 * number + 2])
        grown.values += map(float, children)
        grown.covers += [1.0, 1.0]
        grown.gains.append(1.0)
    return Boosted(Forest("gaussian", Factor("y", "y"), features, [grown.tree]), [grown], 0, 0, [])


@settings(max_examples=60)
@given(forests())
def test_any_tree_sends_each_row_where_xgboost_does(boosted):
    kinds = [np.nan, *boosted.forest.features[1].labels]
    grid = np.array([[x, kind] for x in [np.nan, *VALUES] for kind in kinds])
    rows = Rows.of(Table({"x": Series(FLOAT, grid[:, 0]), "kind": Series(FLOAT, grid[:, 1])}))
    oracle = xgboost.Booster(model_file=bytearray(json.dumps(xgboost_json.document(boosted)).encode()))
    data = xgboost.DMatrix(grid, feature_names=["x", "kind"], feature_types=["float", "c"], enable_categorical=True)
    assert built_in.restored(boosted.forest.as_json()).linear(rows).tolist() == oracle.predict(data).tolist()


@pytest.mark.parametrize("nodes", [[1], [0, 0], [0, *range(1, 25, 2)]], ids=["no such node", "twice", "too deep"])
def test_a_malformed_tree_is_refused(nodes):
    with pytest.raises(ProtocolError):
        Tree([(node, 0, "") for node in nodes])


@dataclass
class Giving:
    """A node's rows, of which any step makes this `value`."""

    value: object
    patients = Patients(np.arange(1000), repeat=False)
    filtered = False
    parts_tried = 0

    def result(self, step, call, some=None):
        return self.value


KEYS = st.one_of(st.none(), st.integers(-9, 9), st.sampled_from(["a", "\0b", "[1]", "é", 0.5]))
COUNTERS = st.dictionaries(KEYS | st.tuples(KEYS, KEYS), st.integers(5, 99), max_size=4).map(Counter)
NUMBERS = st.integers(-(2**40), 2**40) | st.floats(1e-40, 1e60) | st.floats(-1e60, -1e-40)
RESULTS = st.recursive(
    NUMBERS | COUNTERS,
    lambda inner: st.dictionaries(st.text(max_size=3), inner, max_size=3) | st.lists(inner, max_size=3).map(tuple),
    max_leaves=6,
)


def doubled(value):
    if isinstance(value, tuple):
        return tuple(map(doubled, value))
    if isinstance(value, dict):
        return type(value)({key: doubled(inner) for key, inner in value.items()})
    return 2 * value


@given(RESULTS, st.booleans())
def test_any_result_comes_back_in_its_own_form(value, secure):
    found = analysis.total(LocalNodes([Giving(value), Giving(value)], secure), analysis.OwnStep("step", b""))
    assert found == doubled(value) and type(found) is type(value)
