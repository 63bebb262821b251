"""A result says no more than was computed, its labels stay text, and a model that has no estimate says why."""

import pickle

import numpy as np
import openpyxl
import pandas as pd
import pytest
import statsmodels.api as sm
from lifelines.statistics import multivariate_logrank_test
from numpy.testing import assert_allclose
from scipy.special import expit

from fedmq import CollinearityError, ConfigError, ConvergenceError, DataError, Policy, SeparationError
from support.clinics import clinic, clinics


def dealt(frame, nodes=3):
    return {f"n{at}": frame[at::nodes] for at in range(nodes)}


def test_each_bin_of_a_histogram_holds_what_its_label_says(simulate):
    ages = pd.DataFrame({"age": list(range(18, 91)) * 6})
    counts = simulate(dealt(ages, 2)).search().histogram("age", [18, 40, 65])
    assert counts.tolist() == [sum(age in label for age in ages.age) for label in counts.index] == [132, 156]
    message = str(pytest.raises(ConfigError, simulate(dealt(ages)).search().histogram, "age", range(20_000)).value)
    assert "at most 10,000 bins" in message and len(message) < 100


def test_a_curve_in_bins_gives_a_median_only_if_its_bin_is_narrow_and_nothing_past_the_last(simulate):
    death, lost = np.random.default_rng(0).exponential(20, (2, 6000))
    cohort = simulate(dealt(pd.DataFrame({"months": np.minimum(death, lost), "died": death <= lost}))).search()
    wide, narrow, short = (
        cohort.kaplan_meier("months", "died", bins=ends) for ends in ([12, 24], range(1, 30), [6, 9])
    )
    assert np.isnan([wide.median, short.median, short.survival(10), short.at_risk(10)]).all()
    assert "12 to 24" in repr(wide) and "over 9" in repr(short)
    assert_allclose([narrow.median, cohort.kaplan_meier("months", "died").median], 13.9, rtol=0.02)


def test_a_group_that_was_never_at_risk_adds_no_degree_of_freedom(simulate):
    followed = clinic(300, 0)
    table = pd.concat([followed, followed[:15].assign(arm="untreated", months=0.5, died=0)], ignore_index=True)
    found = simulate(dealt(table), Policy(min_cell=1)).search().kaplan_meier("months", "died", by="arm").logrank
    oracle = multivariate_logrank_test(followed.months, followed.arm, followed.died)
    assert_allclose([found.df, found.statistic, found.p_value], [1, oracle.test_statistic, oracle.p_value])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("spread", "nodes"), [(3, 2), (3, 3), (5, 1), (6, 3)])
def test_a_skewed_marker_is_no_separation(simulate, spread, nodes):
    rng = np.random.default_rng(1)
    marker = rng.lognormal(0, spread, 1500).round(3)
    table = pd.DataFrame({"marker": marker, "ill": rng.random(1500) < expit(0.5 * marker - 1)})
    oracle = sm.Logit(table.ill, sm.add_constant(table.marker)).fit(disp=0, maxiter=100, tol=1e-13)
    fit = simulate(dealt(table, nodes)).search().glm("ill", "marker")
    assert_allclose([*fit.params, *fit.bse], [*oracle.params, *oracle.bse], rtol=1e-6)


@pytest.mark.parametrize("secure", [False, True])
def test_separation_collinearity_and_no_convergence_each_have_their_error(simulate, secure):
    cohort = simulate({name: frame.assign(ward=f"{name} " + frame.stage) for name, frame in clinics().items()}).search()
    cohort = cohort.derive(old="age > 60", sure="died = 1 AND stage = 'I'", never="died = 0 AND stage = 'I'")
    cohort = cohort.derive(none="visits = 0 AND stage = 'I'", flat="length(ward) * 1.5", first="stage = 'I'")
    for ask, kind, words in (
        (lambda: cohort.glm(formula="old ~ age + dose", secure=secure), SeparationError, "of age"),
        (lambda: cohort.glm(formula="died ~ age + sure", secure=secure), SeparationError, r"of sure\[T.True\] grows"),
        (
            lambda: cohort.glm(formula="visits ~ age + none", family="poisson", secure=secure),
            SeparationError,
            "of none",
        ),
        (lambda: cohort.cox("months", "died", formula="age + never", secure=secure), SeparationError, "of never"),
        (lambda: cohort.glm(formula="died ~ stage + first", secure=secure), CollinearityError, r"first\[T.True\]"),
        (lambda: cohort.mixed("flat ~ age", "ward", secure=secure), ConvergenceError, "does not converge"),
    ):
        pytest.raises(kind, ask).match(words)


def test_labels_stay_text_in_a_terminal_a_plot_and_a_spreadsheet(simulate, tmp_path):
    clear, formula = "\x1b[2J", '=HYPERLINK("x")'
    frame = (
        clinic(600, 0)
        .replace({"drug": f"a{clear}", "placebo": formula})
        .rename(columns={"age": f"={clear}age", "arm": "_arm"})
    )
    cohort, age = simulate({"a": frame}).search(), f"={clear}age"
    curves = cohort.kaplan_meier("months", "died", by="_arm")
    tables = [
        cohort.describe(by="_arm"),
        cohort.count("_arm"),
        cohort.quantiles(age, by="_arm"),
        cohort.histogram(age, 3, by="_arm"),
        cohort.crosstab("_arm", "died"),
        cohort.table_one([age, "_arm"]),
        cohort.table_one("stage", by="_arm"),
        cohort.where("_arm", "==", f"a{clear}").flow(),
        cohort.glm("died", [age, "_arm"]).summary(),
        cohort.cox("months", "died", [age, "_arm"]).check_proportional(),
        cohort.cumulative_incidence("months", "died", by="_arm").table,
        curves.table,
        curves.median,
    ]
    for table in tables:
        table.to_excel(tmp_path / "table.xlsx")
        cells = [cell for row in openpyxl.load_workbook(tmp_path / "table.xlsx").active for cell in row]
        assert "\x1b" not in table.to_string() and all(cell.data_type != "f" for cell in cells)
    assert len(curves.plot().get_legend().get_texts()) == 2


def test_a_text_outcome_needs_its_event_named_unless_it_says_yes(simulate):
    frame = clinic(600, 0)
    cohort = simulate({"a": frame.assign(dead=frame.died.map({0: "no", 1: "Yes"}))}).search()
    assert_allclose(cohort.glm(formula="dead ~ age").params, cohort.glm(formula="died ~ age").params)
    pytest.raises(ConfigError, cohort.glm, formula="arm ~ age").match("positive='drug' or 'placebo'")
    drug, placebo = (cohort.glm(formula="arm ~ age", positive=label) for label in ("DRUG", "placebo"))
    assert_allclose(drug.params, -placebo.params)
    assert drug.evaluate("recall").overall["recall"] == pytest.approx(
        (drug.predict(frame) > 0.5)[frame.arm == "drug"].mean()
    )
    pytest.raises(DataError, cohort.glm, formula="stage ~ age").match("two labels, and this has 3")


def test_a_model_can_be_pickled_and_still_predicts(simulate):
    frame = clinic(600, 0)
    fit = simulate({"a": frame}).search().cox("months", "died", formula="stage + log(dose)")
    copy = pickle.loads(pickle.dumps(fit))
    pd.testing.assert_series_equal(copy.predict(frame), fit.predict(frame))
    assert copy.predict(frame).isna().equals(frame.dose.isna())
    pytest.raises(DataError, copy.predict, frame.assign(stage="IV")).match("knows no level 'IV' of stage")
    pytest.raises(ConfigError, copy.check_proportional).match("not connected")


def test_a_mistake_is_named_before_any_node_works(open_lab):
    lab = open_lab()
    cohort = lab.cohort()
    for mistake, words in (
        (lambda: cohort.where("valeu > 1"), "Did you mean 'value'"),
        (lambda: cohort.where("a"), "must be true or false"),
        (lambda: cohort.derive(x="a + 1").where("sqr(x) > 1"), "Did you mean 'sqrt'"),
        (lambda: cohort.derive(x={"paris": "a"}), "paris is not in this cohort"),
        (lambda: cohort.glm(formula="y ~ a + valeu"), r"Did you mean 'value'.*\n +y ~ a \+ valeu\n {12}\^{5}$"),
        (lambda: cohort.glm(formula="y ~ a +"), "malformed"),
        (lambda: cohort.glm("y", ["a"], formula="y ~ a"), "either"),
        (lambda: cohort.cox("a", "y", formula="y ~ b"), "no outcome"),
        (lambda: cohort.table_one(["a", "valeu"]), "Did you mean 'value'"),
        (lambda: cohort.quantiles("a", 50), "from 0 to 1"),
        (lambda: cohort.folds(1), "from 2 to 100"),
    ):
        pytest.raises((ConfigError, DataError), mistake).match(words)
    assert not lab.events("lyon", "release") and not lab.events("lyon", "failure")
