"""A researcher's own steps, against NumPy and pandas on the pooled rows."""

from collections import Counter

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import fedmq
from support.analyses import Least, solved
from support.clinics import POOLED

LEAST = Least(target="change", features=("age", "w"))


def test_a_total_is_the_pooled_one(cohort, secure):
    means = cohort.describe(["age", "w"]).loc["mean"]
    total = cohort.analyse(LEAST, secure=secure).gram(centre=means)
    x = (POOLED[["age", "w"]] - means).to_numpy()
    assert_allclose(total["xx"], x.T @ x, rtol=1e-12)
    assert_allclose(total["xy"], x.T @ POOLED.change, rtol=1e-12)
    assert total["rows"] == len(POOLED) and type(total["rows"]) is int


def test_it_takes_criteria_and_derived_columns(cohort, secure):
    some = cohort.where("dose IS NOT NULL").derive(w="ln(dose)").where("age > 50")
    rows = POOLED[POOLED.dose.notna() & (POOLED.age > 50)]
    expected = np.linalg.lstsq(np.column_stack([rows.age, np.log(rows.dose)]), rows.change)[0]
    assert_allclose(solved(some.analyse(LEAST, secure=secure).gram()), expected, rtol=1e-9)


@pytest.mark.parametrize("columns", ["ward", "died", "frail", ["arm", "died"]])
def test_counters_add_up_by_label(cohort, secure, columns):
    expected = Counter(POOLED[columns] if isinstance(columns, str) else map(tuple, POOLED[columns].to_numpy()))
    assert cohort.analyse(LEAST, secure=secure).tally(columns) == expected


def test_a_column_serves_statistics_criteria_and_further_steps(cohort, secure):
    nodes = cohort.analyse(LEAST, secure=secure)
    beta = solved(nodes.gram())
    with_error = cohort.derive(error=nodes.residual(beta=beta), half=nodes.residual(beta / 2))
    pooled = POOLED.assign(error=POOLED.change - POOLED[["age", "w"]] @ beta)
    fit = with_error.glm(formula="error ~ arm + age", family="gaussian", secure=secure)
    assert_allclose(fit.params, smf.ols("error ~ arm + age", pooled).fit().params, rtol=1e-7)
    assert with_error.where("error > 1").count(secure=secure) == (pooled.error > 1).sum()
    again = with_error.where("age > 50").analyse(Least(target="error", features=("w",)), secure=secure)
    twice = with_error.derive(error=again.residual([2.0])).describe("error", secure=secure)
    assert_allclose(twice.error["mean"], (pooled.error - 2 * pooled.w).mean())


class Mixed(fedmq.Analysis):
    @fedmq.summed
    def parts(self, source):
        frame = source.frame()
        at_nice = sum(frame.w[frame.site == "nice"].tolist())  # the integer 0 at the other nodes
        both = [("first", frame.age.sum()), ("second", [1.5, len(frame)])]
        return at_nice, {"inner": dict(both[:: 1 if len(frame) % 100 else -1]), "gaps": Counter(frame.dose * 0)}


def test_a_result_keeps_its_form_whatever_the_types_and_the_order_at_each_node(cohort, secure):
    at_nice, rest = cohort.analyse(Mixed(), secure=secure).parts()
    assert at_nice == pytest.approx(POOLED.w[POOLED.site == "nice"].sum())
    assert rest["inner"]["first"] == POOLED.age.sum()
    assert rest["inner"]["second"].tolist() == [1.5 * len(cohort), len(POOLED)]
    assert rest["gaps"] == {0: POOLED.dose.notna().sum(), None: POOLED.dose.isna().sum()}
