"""Sites differ in size and in how they store a column, and a site may be a group of its own."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from fedmq import DataError, Policy, PolicyError


def trial(rows, seed):
    rng = np.random.default_rng(seed)
    treated, age = rng.integers(2, size=rows), rng.normal(60, 10, rows)
    return pd.DataFrame({"treated": treated, "age": age, "y": rng.integers(2, size=rows), "w": rng.uniform(1, 2, rows)})


def test_a_site_of_three_takes_part_in_a_weighted_model_but_not_once_the_nodes_are_treated_differently(simulate):
    frames = {"lyon": trial(300, 0), "nice": trial(200, 1), "oslo": trial(100, 2), "tiny": trial(3, 3)}
    cohort, pooled = simulate(frames).search(), pd.concat(frames.values())
    oracle = smf.glm("y ~ C(treated) + age", pooled, family=sm.families.Binomial(), var_weights=pooled.w).fit()
    assert_allclose(cohort.glm("y ~ C(treated) + age", weights="w").params, oracle.params, rtol=1e-6)
    with pytest.raises(PolicyError, match="tiny: .* A column differs by node"):
        cohort.derive(age={"nice": "age + 1"}).glm("y ~ age")


def test_a_flag_is_one_term_and_has_one_name_whether_a_site_stores_1_or_true_or_a_float(simulate):
    frames = {"lyon": trial(300, 0), "nice": trial(200, 1), "oslo": trial(100, 2)}
    stored = {
        name: frames[name].astype({"treated": kind}) for name, kind in zip(frames, (float, bool, int), strict=True)
    }
    alike, cohort = simulate(frames).search(), simulate(stored).search()
    pd.testing.assert_frame_equal(cohort.meta("y ~ treated").summary(), alike.meta("y ~ treated").summary())
    for secure in (False, True):
        assert list(cohort.glm("y ~ C(treated)", secure=secure).params.index) == ["Intercept", "C(treated)[T.1]"]


def test_the_site_is_a_group_and_a_cluster(simulate):
    frames = {f"site{at}": trial(60 + 10 * at, at) for at in range(6)}
    cohort, pooled = simulate(frames, Policy()).search(), pd.concat(frames, names=["site", None]).reset_index("site")
    assert cohort.count(by="node()").to_dict() == pooled.site.value_counts().to_dict()
    assert_allclose(cohort.describe(by="node()")["age"][:, "mean"], pooled.groupby("site").age.mean())
    assert list(cohort.table_one("age", by="node()")) == ["Overall", *frames, "SMD", "p"]
    oracle = smf.logit("y ~ age", pooled).fit(cov_type="cluster", cov_kwds={"groups": pooled.site.factorize()[0]})
    assert_allclose(cohort.glm("y ~ age", cluster="node()").bse, oracle.bse, rtol=1e-6)
    pytest.raises(DataError, cohort.count, by="node").match(r'write "node\(\)"')
    pytest.raises(PolicyError, simulate(frames, Policy(require_secure=True)).search().count, by="node()")
