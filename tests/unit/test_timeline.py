"""The finest bins of any counts, and the curves that they give, against the curve of the times themselves."""

import lifelines
import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmq.shared.algorithms.course import Course
from fedmq.shared.algorithms.kaplan_meier import Curve
from fedmq.shared.algorithms.survival_table import SurvivalTable
from fedmq.shared.algorithms.timeline import Timeline, finest

ENDS = np.arange(1.0, 31)
LEAST = 5
COUNTS = st.lists(st.sampled_from([0, 0, 0, 1, 1, 2, 4, 5, 9, 25]), min_size=60, max_size=60).map(
    lambda counts: np.reshape(counts, (1, 30, 2))
)
ENOUGH = COUNTS.filter(lambda counts: counts.sum(axis=1).min() >= LEAST)
EVERY_END = Timeline("days", ENDS, np.ones(60, bool))


def binned(counts, timeline):
    totals = np.zeros(counts.shape)
    np.add.at(totals, (0, timeline.stops()[0], np.arange(2)), counts[0])
    return totals


def merged(timeline, counts):
    own = binned(counts, timeline).astype(int)
    return Timeline("days", ENDS, finest(timeline, own, own, LEAST).ravel())


@settings(derandomize=True, deadline=None)
@given(ENOUGH, ENOUGH)
def test_no_bin_is_small_at_any_node_that_has_merged_them(first, second):
    timeline = merged(merged(EVERY_END, first), second)
    for counts in (first, second):
        totals = binned(counts, timeline)
        assert totals[totals > 0].min() >= LEAST and totals.sum() == counts.sum()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(ENOUGH)
def test_where_a_curve_is_known_it_is_near_the_exact_one(counts):
    timeline = merged(EVERY_END, counts)
    begins, stops = np.append(ENDS, 0)[timeline.starts()], ENDS[timeline.stops()]
    rows, late = binned(counts, timeline), binned(counts * (ENDS[:, None] - begins) / (stops - begins), timeline)
    lateness = np.divide(late, rows, out=np.ones(rows.shape), where=rows > 0)
    curve = Curve(Course(SurvivalTable(timeline, rows, rows, rows, lateness, 0, given=False, discrete=True), 0))
    pooled = pd.DataFrame({"days": ENDS.repeat(2), "died": [0, 1] * 30}).loc[np.arange(60).repeat(counts.ravel())]
    exact = lifelines.KaplanMeierFitter().fit(pooled.days, pooled.died).predict(ENDS).to_numpy()
    assert not (abs(curve.survival(ENDS) - exact) > 0.1).any()
    assert abs(curve.at_risk(1) - counts.sum()) < 1e-9
