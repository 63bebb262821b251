"""Published results, with the rows dealt unevenly to nodes that have the default thresholds."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats
from scipy.special import expit

from fedmq import PolicyError
from support import ROOT, shared


def published(name):
    return pd.read_csv(shared("data", "studies", f"{name}.csv")).drop(columns="rownames")


def dealt(table, subject=None):
    """To nodes with about a tenth, three tenths and six tenths of the subjects."""
    codes = pd.factorize(table[subject])[0] if subject else np.arange(len(table))
    nodes = np.searchsorted([1, 4], codes % 10, side="right")
    return {name: table[nodes == at] for at, name in enumerate(["lyon", "nice", "oslo"])}


def test_datashields_simulated_cohorts(simulate):
    cohort = simulate({f"cnsim{at}": shared("data", "studies", f"cnsim{at}.csv") for at in (1, 2, 3)}).search()
    fit = cohort.glm(formula="DIS_DIAB ~ GENDER*PM_BMI_CONTINUOUS + LAB_HDL")
    assert (fit.rows, round(fit.deviance, 3)) == (7485, 1036.031)
    assert cohort.describe("LAB_HDL").loc["mean", "LAB_HDL"] == pytest.approx(1.5676188, abs=5e-8)
    assert cohort.quantiles("LAB_HDL", 0.05).loc[0.05, "LAB_HDL"] == pytest.approx(0.8714, abs=5e-5)
    assert cohort.compare_sites().empty


def test_the_effect_of_quitting_smoking_on_weight(simulate):
    squares = " + ".join(f"{name} + I({name} ** 2)" for name in ("age", "smokeintensity", "smokeyrs", "wt71"))
    formula = f"qsmk ~ sex + race + C(education) + C(exercise) + C(active) + {squares}"
    weighted = simulate(dealt(published("nhefs_complete"))).search().propensity(formula)
    fit = weighted.glm(formula="wt82_71 ~ qsmk", family="gaussian", weights="weight")
    assert_allclose([fit.rows, fit.params["qsmk"], fit.bse["qsmk"]], [1566, 3.4405, 0.5255], atol=5e-5)


def test_the_diabetic_retinopathy_study(simulate, tmp_path):
    everyone = simulate(dealt(published("diabetic"), "id"), id="id").search()
    cohort = everyone.study(tmp_path, title="Laser treatment", exact_times=True).derive(young="age < 20")
    plain, robust = (
        cohort.cox("time", "status", formula="trt + young", strata=None, cluster=by) for by in (None, "id")
    )
    assert_allclose([plain.params["trt"], plain.bse["trt"], robust.bse["trt"]], [-0.77893, 0.16893, 0.14851], atol=5e-6)
    binned = everyone.cox("time", "status", formula="trt + I(age < 20)", strata=None, cluster="id")
    assert binned.bins and binned.params["trt"] == pytest.approx(-0.77893, abs=0.005)


def test_the_sleep_study(simulate):
    fit = simulate(dealt(published("sleepstudy"), "Subject"), id="Subject").search().mixed("Reaction ~ Days", "Subject")
    assert_allclose([fit.group_variance, fit.residual_variance], [1378.2, 960.5], atol=0.05)


def test_pleuropneumonia_in_herds_against_direct_integration(simulate):
    table = published("cbpp")
    fit = simulate(dealt(table, "herd")).search().mixed("incidence ~ C(period)", "herd", "binomial", trials="size")
    x, u = np.column_stack([np.ones(len(table)), pd.get_dummies(table.period).iloc[:, 1:]]), np.linspace(-8, 8, 401)

    def deviance(point):
        chances = expit((x @ point[:4])[:, None] + point[4] * u)
        rows = stats.binom.pmf(table[["incidence"]], table[["size"]], chances)
        herds = pd.DataFrame(rows).groupby(table.herd).prod()
        return -2 * np.log(integrate.trapezoid(herds * stats.norm.pdf(u), u)).sum()

    best = optimize.minimize(deviance, [-1, -1, -1, -1, 0.5], jac="3-point", tol=1e-7)
    assert_allclose([*fit.params, np.sqrt(fit.group_variance), fit.deviance], [*best.x, best.fun], rtol=1e-6)


def test_the_trial_with_a_site_of_three_patients(simulate, tmp_path):
    sites = {name[2:]: rows for name, rows in published("indo_rct").groupby("site")}
    assert sorted(map(len, sites.values())) == [3, 22, 164, 413]
    cohort = simulate(sites, id="id").search().study(tmp_path, title="Indomethacin after ERCP")
    assert cohort.crosstab("rx", "outcome").to_numpy().tolist() == [[255, 52], [268, 27]]
    assert cohort.table_one(["age", "outcome"], by="rx").loc["outcome = 1_yes, n (%)", "1_indomethacin"] == "27 (9.2)"
    fit = cohort.glm(formula="outcome ~ rx", positive="1_yes")
    assert_allclose([fit.rows, fit.params.iloc[1], fit.bse.iloc[1]], [602, -0.70513, 0.25283], atol=5e-6)
    by_site = cohort.mixed("outcome ~ rx", family="binomial", positive="1_yes")  # as lme4's glmer with nAGQ = 25
    assert_allclose(
        [by_site.rows, by_site.params.iloc[1], by_site.group_variance], [602, -0.699507, 0.169818], atol=1e-5
    )
    pytest.raises(PolicyError, cohort.glm, formula="outcome ~ rx + node()", positive="1_yes").match(
        "take part in `mixed`"
    )
    pytest.raises(PolicyError, cohort.meta, "outcome ~ rx", positive="1_yes").match("Use `mixed`")


def test_the_omop_example_gives_the_book_of_ohdsis_hazard_ratio():
    command = [sys.executable, ROOT / "examples" / "omop.py", shared("data", "omop")]
    lines = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    assert lines[-4:-2] == [["celecoxib", str(1800 - 355), "355"], ["diclofenac", str(830 - 124), "124"]]
    assert [line[-1] for line in lines[-2:]] == ["1.34612", "1.34661"]
