"""What a researcher can make on the nodes obeys the same thresholds as what the owners opened."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

from fedmq import DP, ConfigError, DataError, Experiment, Policy, PolicyError, Preprocessor, ProtocolError
from fedmq.shared.algorithms.design import Model
from fedmq.shared.algorithms.factors import Design, Factor
from fedmq.shared.algorithms.glm import GlmStep
from fedmq.shared.algorithms.groups import ONE_GROUP
from fedmq.shared.algorithms.mixed import MixedSums
from fedmq.shared.algorithms.predictions import Predictor
from fedmq.shared.algorithms.quantiles import FinestHistograms
from fedmq.shared.algorithms.survival_table import Survival, Times
from fedmq.shared.algorithms.timeline import Timeline
from fedmq.shared.algorithms.validation import Scored
from support import bits, hospitals, table
from support.clinics import clinics, pooled
from support.plans import Linear

POOLED = pooled()
ONE = POOLED.dropna().iloc[0]
ONE_PATIENT = f"age = {ONE.age} AND dose = {ONE.dose}"


@pytest.fixture(params=[False, True], ids=["clear", "secure"])
def secure(request):
    return request.param


def with_coefficients(fit, *coefficients):
    return dataclasses.replace(fit, predictor=dataclasses.replace(fit.predictor, coefficients=coefficients))


def test_no_column_term_weight_or_prediction_singles_out_a_patient(simulate, secure):
    cohort = simulate(clinics()).search()
    steep = with_coefficients(cohort.glm(formula="visits ~ dose", family="poisson"), -40, 8)
    made = cohort.derive(t=ONE_PATIENT, p=steep, nearly="1 - p / 1e20", few="age >= 80", other="age <= 80")
    made = made.derive(spike=f"1 / (dose - {ONE.dose} + 1e-9)", w="1 + 1000 * t")
    assert made.describe(["t", "p", "nearly", "spike", "few"], secure=secure).attrs["withheld"][:4] == [
        "t",
        "p",
        "nearly",
        "spike",
    ]
    for term in (
        "stamp:t",
        "t",
        "p",
        "age:spike",
        f"I(1 / (dose - {ONE.dose - 1e-9}))",
        "age + offset(p)",
    ):
        pytest.raises(PolicyError, made.glm, formula=f"months ~ {term}", family="gaussian", secure=secure).match(
            "min_cell"
        )
    for weights in ("p", "w", "t"):
        for ask in (
            lambda weights: made.glm(formula="died ~ age", weights=weights, secure=secure),
            lambda weights: made.cox("months", "died", "age", weights=weights, secure=secure),
            lambda weights: made.kaplan_meier("months", "died", bins=[99], weights=weights, secure=secure),
            lambda weights: made.table_one("age", weights=weights, secure=secure),
        ):
            pytest.raises(PolicyError, ask, weights).match("min_cell")
    pytest.raises(PolicyError, made.describe, "age", by="t", secure=secure).match("min_cell")
    pytest.raises(PolicyError, steep.evaluate, on=cohort, secure=secure).match("far outweigh")


def test_an_interaction_has_no_small_cell_also_where_it_is_the_reference(simulate, secure):
    frame = pd.DataFrame({"a": [0] * 41 + [1] * 80, "b": [0] + [1] * 80 + [0] * 40, "y": np.arange(121.0)})
    cohort = simulate({"lyon": frame, "nice": frame[1:], "oslo": frame[1:]}).search()
    assert cohort.glm(formula="y ~ C(a) + C(b)", family="gaussian", secure=secure).rows == 361
    pytest.raises(PolicyError, cohort.glm, formula="y ~ C(a) * C(b)", family="gaussian", secure=secure).match(
        "C.a.:C.b."
    )


def test_no_quantile_lies_near_an_end(simulate, secure):
    cohort = simulate(clinics()).search()
    for q in (0, 0.001, 0.999, 1):
        pytest.raises(PolicyError, cohort.quantiles, "dose", q, secure=secure).match(
            "within min_cell patients of an end"
        )
    visits = pd.DataFrame({"patient": [0] * 30 + list(range(1, 71)), "dose": np.arange(100.0)})
    repeated = simulate({"lyon": visits}, id="patient").search()
    pytest.raises(PolicyError, repeated.quantiles, "dose", 0.25).match("within min_cell patients of an end")
    assert repeated.quantiles("dose", 0.5).loc[0.5, "dose"] == 49.5


def test_a_nodes_own_histogram_has_no_small_bin_and_no_patients_value(cohort):
    for node, alone in cohort.summing().each().items():
        bins = alone.parts(FinestHistograms(["a"], ONE_GROUP, (), 1000))[node,]["0 0"]
        assert bins[:, 2].min() >= 5 and not np.isin(bins[:, :2], hospitals()[node].a).any()


def test_without_a_study_a_prediction_cannot_spell_out_a_record(open_lab):
    cohort = open_lab().cohort()
    coded = cohort.derive(code=with_coefficients(cohort.glm(formula="value ~ a + y", family="gaussian"), 0, 1e6, 1))
    for ask in (
        lambda: coded.quantiles("code"),
        lambda: coded.table_one("code"),
        lambda: coded.derive(x="code").quantiles("x"),
    ):
        pytest.raises(PolicyError, ask).match("need a study")
    assert coded.describe("code").loc["count", "code"] == 60


def test_only_a_study_with_exact_times_has_a_time_of_one_event(simulate, tmp_path, secure):
    frames = {name: frame.assign(months=frame.months + frame.stamp % 1) for name, frame in clinics().items()}
    cohort, times = simulate(frames).search(), np.unique(pd.concat(frames.values()).months)
    every_time = Survival(Timeline("months", times, np.ones(2 * len(times), bool)), Factor("died", "died"))
    for plain in (cohort, cohort.study(tmp_path, title="Without")):
        pytest.raises(PolicyError, plain.summing(secure).sum, every_time).match("A bin's count")
        assert not any(
            len(part["text"]) for part in plain.summing(secure).parts(Times(["months"], [], {}, 9999)).values()
        )
        assert plain.cox("months", "died", "age", strata=None, secure=secure).bins
    exact = cohort.study(tmp_path, title="With", exact_times=True)
    assert len(exact.kaplan_meier("months", "died", secure=secure).table) == len(times)
    pytest.raises(PolicyError, exact.histogram, "months", secure=secure).match("min_cell")


def test_a_model_has_min_cell_clusters(simulate, secure):
    cohort = simulate({name: frame.assign(site=name) for name, frame in clinics().items()}).search()
    for column in ("site", "arm", "stage"):
        pytest.raises(PolicyError, cohort.glm, formula="died ~ age", cluster=column, secure=secure).match("5 clusters")


def test_what_treats_the_nodes_differently_counts_as_a_release_of_each(simulate):
    frames = hospitals() | {"tiny": table(3, 9)}
    cohort = simulate(frames).search()
    converted = cohort.derive(a={"nice": "a * 7.5"})
    expected = pd.concat([frame.a * (7.5 if name == "nice" else 1) for name, frame in frames.items() if name != "tiny"])
    assert converted.without("tiny").describe("a").loc["mean", "a"] == pytest.approx(expected.mean())
    assert converted.describe("b").loc["count", "b"] == 243  # which it does not touch
    model = Model(Design([], [[]]), Factor("value", "value"))
    by_variance = MixedSums(model, np.zeros(1), np.ones(1), "gaussian", None, None, np.zeros(1), np.ones(1))
    for secure in (None, True):
        for ask in (
            lambda secure: converted.describe("a", secure=secure),
            lambda secure: converted.where("a > 0").count(secure=secure),
            lambda secure: cohort.glm(formula="value ~ a:node()", family="gaussian", secure=secure),
            lambda secure: cohort.summing(secure).sum(by_variance),
        ):
            pytest.raises(PolicyError, ask, secure).match("^tiny: .*min_rows")
    assert cohort.mixed("value ~ a").rows == 243


def test_require_secure_refuses_it(simulate):
    cohort = simulate(hospitals(), Policy(require_secure=True)).search()
    converted = cohort.derive(a={"nice": "a * 7.5"})
    by_site = simulate(hospitals()).search().glm(formula="value ~ node()", family="gaussian")
    for ask in (
        converted.describe,
        lambda: cohort.glm(formula="value ~ node()", family="gaussian"),
        lambda: cohort.derive(p=by_site).describe("p"),
        lambda: by_site.evaluate(on=cohort),
        lambda: Experiment(Linear(), converted, secure=True).run(1),
    ):
        pytest.raises(PolicyError, ask).match("require_secure")
    lying = dataclasses.replace(by_site.predictor.as_change("p"), by_site=False)
    pytest.raises(ProtocolError, cohort._then, lying).match("does not say")
    assert cohort.mixed("value ~ a").groups == 3


def test_training_on_derived_columns_equals_training_on_exported_ones(simulate, tmp_path):
    exported = {name: frame.assign(c=frame.a * frame.b)[frame.a > frame.b] for name, frame in hospitals().items()}
    derived = simulate(hospitals()).search().derive(c="a * b").where("a > b")
    runs = [
        Experiment(Linear(), cohort, tmp_path / name, preprocess=Preprocessor(standardize="c"), batch_size=16)
        for name, cohort in (("exported", simulate(exported).search()), ("derived", derived))
    ]
    for experiment in runs:
        experiment.run(2)
    assert bits(runs[0].model()) == bits(runs[1].model())
    with pytest.raises(ConfigError, match="takes no `where` or `derive`"):
        Experiment(Linear(), simulate(hospitals()).search().derive(c="a * b"), dp=DP(noise=1, delta=1e-4)).run(1)


def test_a_derived_column_moves_no_row_to_the_other_side_of_a_holdout(simulate):
    cohort = simulate(hospitals()).search()
    plain, derived = (Experiment(Linear(), one, holdout=0.3) for one in (cohort, cohort.derive(unused="a + 1")))
    assert plain.evaluate("mse").by_node == derived.evaluate("mse").by_node


def test_folds_keep_a_patients_rows_together_and_leave_each_node_out(simulate):
    frames = {name: frame.assign(patient=frame.index // 2, pair=frame.index % 2) for name, frame in clinics().items()}
    cohort = simulate(frames, id="patient").search()
    for _, test in cohort.folds(4):
        assert test.count("pair").nunique() == 1
    pairs = cohort.folds("node")
    assert [(len(train), test.count()) for train, test in pairs] == [(2, 400), (2, 650), (2, 500)]
    fit = pairs[0][0].glm(formula="died ~ age + arm")
    predicted = pairs[0][1].derive(risk=fit).describe("risk").loc["mean", "risk"]
    assert_allclose(predicted, fit.predict(frames["lyon"]).mean())


def test_two_limits_in_one_model_do_not_differ_by_a_patient(cohort, secure):
    limit = float(hospitals()["lyon"].a.sort_values().iloc[30])
    derived = cohort.derive(above=f"a >= {limit}", below=f"a <= {limit}")
    for terms in (f"I(a >= {limit}) + I(a > {limit})", "above + below + below:b", f"above + I(a > {limit})"):
        refusal = pytest.raises(PolicyError, derived.glm, formula=f"value ~ {terms}", family="gaussian", secure=secure)
        refusal.match("difference between two true-or-false terms")
    close = [round(limit + step * 1e-6, 9) for step in (-3, -1, 1, 3)]
    spline = f"cr(a, knots={close}, lower_bound=-1, upper_bound=1)"
    pytest.raises(PolicyError, cohort.glm, formula=f"y ~ {spline}", secure=secure).match("between the knots")


def test_hand_made_factors_and_validations_are_checked_as_they_are_used(simulate):
    pytest.raises(ProtocolError, Factor, "a", "a", [("*", 1e-6)], levels=[0]).match("levels that are not its values")
    nodes = simulate(hospitals(), Policy(require_secure=True)).search().summing()
    site = Model(Design([], [[]]), Factor("site", None, levels=["lyon", "nice", "oslo"]))
    by_site = GlmStep(site, np.zeros(1), np.ones(1), "gaussian", None, np.zeros(1))
    pytest.raises(PolicyError, nodes.sum, by_site).match("require_secure")
    model = Predictor("gaussian", Design([], [[]]), [0.0], [0.0], Factor("y", "y"))
    pytest.raises(ProtocolError, nodes.sum, Scored(model, "outline", {"metrics": ["auc"], "texts": []})).match(
        "malformed"
    )


@pytest.mark.parametrize("nodes", [("lyon",), ("lyon", "nice", "oslo")], ids=["clear", "secure"])
def test_without_a_study_nothing_that_is_made_leaves_out_or_hides_one_patient(open_lab, nodes):
    cohort, own = open_lab(nodes=nodes).cohort(), hospitals()["lyon"].a.iloc[0]
    fit = cohort.glm(formula="value ~ a", family="gaussian")

    def predicting(*factors):
        design = Design([Factor("a", "a"), *factors], [[(0, 0)], [(at + 1, 0) for at in range(len(factors))]])
        model = dataclasses.replace(fit.predictor, design=design, coefficients=[1, 1e-3])
        return dataclasses.replace(fit, predictor=model)

    hidden = predicting(Factor("one", "a", [("==", own)]), Factor("b", "b"))
    lacking = predicting(Factor("undefined", "a", [("+", -own), ("**", 2), ("log", 0)]))
    for ask, words in (
        (lambda: cohort.derive(p=hidden).describe("p"), "rarer side of 'one'"),
        (lambda: hidden.evaluate(on=cohort), "rarer side of 'one'"),
        (lambda: cohort.derive(p=lacking).describe("p"), "undefined"),
        (lambda: cohort.glm(formula=f"y ~ log((a - {own}) ** 2)"), "undefined"),
        (lambda: cohort.derive(t=f"a = {own} AND b > -9").describe("t"), "rarer side of 't'"),
        (lambda: cohort.derive(p=with_coefficients(fit, 99, 1)).kaplan_meier("p", "y"), "need a study"),
    ):
        pytest.raises(PolicyError, ask).match(words)
    assert cohort.derive(p=fit).describe("p").loc["mean", "p"] == pytest.approx(
        cohort.describe("value").loc["mean", "value"]
    )


def test_without_a_study_sums_by_bin_or_by_size_of_group_take_no_term_that_sets_a_patient_apart(open_lab):
    lab = open_lab(nodes=("lyon", "nice"))
    for node, frame in list(clinics().items())[:2]:
        frame.drop(columns="stamp").assign(team=np.where(frame.index, frame.index % 3, 9) + 10 * len(frame)).to_csv(
            lab.folder / f"{node}.csv", index=False
        )
        lab.owner(node, "dataset", "update", "data")
    cohort = lab.cohort()
    assert cohort.cox("months", "died", formula="arm + age", strata=None).bins
    for terms in ("I(age > 70) + dose", "stage:dose"):
        pytest.raises(PolicyError, cohort.cox, "months", "died", formula=terms, strata=None).match("needs a study")
    assert cohort.mixed("months ~ age").groups == 2
    pytest.raises(PolicyError, cohort.mixed, "months ~ age", "team").match("groups of one size")


def test_predict_takes_rows_as_the_datasets_have_them(simulate):
    cohort = simulate(clinics()).search()
    rows = POOLED.iloc[[1200, 0, 500, 1]].set_axis([7, 7, 3, 1])
    expected = cohort.glm(formula="died ~ age + arm").predict(rows)
    decades = cohort.derive(age="age / 10").derive(treated="arm = 'drug'")
    fit = decades.glm(formula="died ~ age + treated")
    pd.testing.assert_series_equal(fit.predict(rows), expected)
    assert_allclose(fit.predict(rows.assign(treated=rows.arm == "drug")), expected)
    pytest.raises(DataError, fit.predict, rows.assign(treated=rows.arm != "drug")).match("Drop that column")
    pytest.raises(DataError, fit.predict, rows.drop(columns="arm")).match("'arm'.*before `derive`")

    pytest.raises(DataError, decades.fit, LinearRegression(), "months", ["age"]).match("under a new name")
    renamed = decades.derive(decades="age")
    line = renamed.model(renamed.fit(LinearRegression(), "months", ["decades"]))
    assert_allclose(line.predict(rows), LinearRegression().fit(POOLED[["age"]], POOLED.months).predict(rows[["age"]]))

    by_node = cohort.derive(age={"lyon": "age + 5"}).glm(formula="months ~ age", family="gaussian")
    for unclear in (rows, rows.assign(node="paris")):
        pytest.raises(DataError, by_node.predict, unclear).match("a column 'node'")
    intercept, slope = by_node.params
    ages = rows.age + 5 * (rows.site == "lyon")
    assert_allclose(by_node.predict(rows.assign(node=rows.site)), intercept + slope * ages)


def test_a_refusal_on_pooled_counts_does_not_advise_fewer_nodes(simulate):
    nobody = simulate(clinics()).search().where("age > 108")
    pytest.raises(PolicyError, nobody.describe, "dose").match(r"together: .* patients \(min_rows\). Check .* limits\.$")
    pytest.raises(PolicyError, nobody.describe, "dose", secure=False).match("or leave this node out")
