"""Whatever leaves a node obeys the same thresholds, counted in patients, under the policy as it stands then."""

import dataclasses
import time

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn import metrics

import fedmq
from fedmq import DataError, Experiment, Policy, PolicyError, Preprocessor, ProtocolError
from fedmq.researcher.client.totals import Context, Totals
from fedmq.shared import seeds
from fedmq.shared.algorithms.crosstab import Crosstab
from fedmq.shared.algorithms.describe import Moments
from fedmq.shared.algorithms.design import Model
from fedmq.shared.algorithms.factors import Design, Factor
from fedmq.shared.algorithms.glm import GlmStep
from fedmq.shared.algorithms.groups import Grouping
from fedmq.shared.algorithms.ranking import Sketch
from fedmq.shared.algorithms.survival_table import FinestBins
from fedmq.shared.algorithms.timeline import Timeline
from fedmq.shared.serde.messages import BUILT_IN, Side
from support import FEATURES, hospitals, table, until
from support.network import Network, evaluation_context
from support.plans import Linear, Logistic

NODES = ("lyon", "nice", "oslo")


def at_each_site(frame):
    return dict.fromkeys(NODES, frame)


def test_a_secure_table_lists_no_patient(simulate):
    frames = {
        node: pd.DataFrame({"code": np.arange(40) + 100 * at, "hiv": [0, 1] * 20}) for at, node in enumerate(NODES)
    }
    cohort = simulate(frames).search()
    for ask in (lambda: cohort.crosstab("code", "hiv", secure=True), lambda: cohort.histogram("code")):
        pytest.raises(PolicyError, ask).match("Over all nodes together: .*min_cell")
    guessed = Crosstab(["code", "hiv"], {"code": sorted(pd.concat(frames.values()).code), "hiv": [0, 1]})
    pytest.raises(PolicyError, cohort.summing(True).sum, guessed).match("min_cell")


def test_cells_that_are_small_at_each_site_pass_if_their_total_does(simulate):
    frame = pd.DataFrame({"blood": ["A"] * 30 + ["O"] * 30 + ["AB"] * 4, "died": [0, 1] * 32})
    cohort, pooled = simulate(at_each_site(frame)).search(), pd.concat([frame] * 3, ignore_index=True)
    pd.testing.assert_frame_equal(cohort.crosstab("blood", "died"), pd.crosstab(pooled.blood, pooled.died))
    encoded = Preprocessor(one_hot="blood").fit(cohort).transform(pooled)
    assert encoded.sum().to_dict() == {"blood_A": 90, "blood_AB": 12, "blood_O": 90, "died": 96}
    pytest.raises(PolicyError, cohort.crosstab, "blood", "died", secure=False).match("min_cell")
    with pytest.raises(PolicyError, match="several nodes have a category with fewer patients"):
        Preprocessor(one_hot="blood").fit(cohort.without("oslo"))


def test_a_site_of_three_patients_takes_part_in_a_secure_sum_only(simulate):
    frames = hospitals() | {"tiny": table(3, 9)}
    cohort, pooled = simulate(frames).search(), pd.concat(frames.values(), ignore_index=True)
    assert_allclose(cohort.describe().loc["mean"], pooled.astype(float).mean())
    assert cohort.histogram("y").tolist() == pooled.y.value_counts().sort_index().tolist()
    oracle = sm.Logit(pooled.y, sm.add_constant(pooled[["a", "c"]])).fit(disp=0)
    assert_allclose(cohort.glm("y", ["a", "c"]).params, oracle.params, rtol=1e-7)
    high = pooled[pooled.a > 1.5]  # which the tiny site has none of
    assert cohort.where("a", ">", 1.5).describe("b").loc["mean", "b"] == pytest.approx(high.b.mean())
    pytest.raises(PolicyError, cohort.describe, secure=False).match("^tiny: .*min_rows")


def test_every_node_uses_the_largest_threshold_of_any_owner(open_lab):
    lab = open_lab(nodes=NODES)
    cohort, edges = lab.cohort(), [-9, -1.5, 9]
    few = int((pd.concat(hospitals().values()).a < -1.5).sum())
    assert cohort.histogram("a", edges).tolist() == [few, 240 - few]
    lab.set_rules("nice", min_cell=few + 1)
    pytest.raises(PolicyError, cohort.histogram, "a", edges).match(f"min_cell, {few + 1}")


def test_an_owner_can_keep_the_thresholds_local(simulate):
    frame = table(60, 0).assign(rare=[1] * 3 + [0] * 57, months=np.arange(60) % 12 + 1)
    cohort = simulate(at_each_site(frame), Policy(secure_thresholds=True)).search()
    assert cohort.describe().attrs["withheld"] == ["rare"]
    pytest.raises(PolicyError, cohort.histogram, "rare").match("^(lyon|nice|oslo): A cell")
    assert cohort.histogram("y").tolist() == (3 * frame.y.value_counts().sort_index()).tolist()
    assert cohort.kaplan_meier("months", "y").table["at_risk"].iloc[0] == 180
    pytest.raises(PolicyError, cohort.kaplan_meier, "months", "y", secure=True).match("secure_thresholds")


@pytest.mark.parametrize("nodes", [1, 3])
def test_thresholds_count_patients_and_not_their_visits(simulate, nodes):
    visits = pd.DataFrame({"patient": [0] * 20 + list(range(1, 41)), "ward": ["icu"] * 20 + ["day"] * 40})
    visits = visits.assign(ill=[1] * 20 + [0] * 40, age=np.arange(60.0))
    others = {node: visits[20:].assign(patient=visits.patient + 99) for node in NODES[1:nodes]}
    cohort = simulate({"lyon": visits, **others}, id="patient").search()
    pytest.raises(PolicyError, cohort.where("ward", "==", "icu").describe).match("keep at least 10 patients")
    pytest.raises(PolicyError, cohort.where, "patient", "==", 0).match("identifies patients")
    pytest.raises(PolicyError, cohort.histogram, "ward").match("min_cell")
    pytest.raises(PolicyError, cohort.histogram, "ill", [0, 0.5, 1]).match("min_cell")
    assert cohort.describe().attrs["withheld"] == ["ill"]


def test_training_counts_patients_too(simulate):
    frame = table(90, 0).assign(patient=np.arange(90) // 10)
    with pytest.raises(PolicyError, match="fewer patients than this node's min_rows"):
        Experiment(Linear(), simulate({"lyon": frame}, id="patient").search()).run(1)
    cohort = simulate({"lyon": table(300, 0).assign(patient=np.minimum(np.arange(300), 12))}, id="patient").search()
    with pytest.raises(PolicyError, match="min_update_rows"):
        Experiment(Linear(), cohort, steps=1, batch_size=10).run(1)


@pytest.mark.parametrize(
    "sites",
    [[[1] + [0] * 59], [[1] + [0] * 59, [0] * 60, [0] * 60], [[1], [0] * 60, [0] * 60], [[0, 0, 1], [0] * 3, [0] * 30]],
)
def test_describe_withholds_a_mean_that_counts_one_patient_and_gives_the_rest(simulate, sites):
    frames = {f"n{at}": pd.DataFrame({"hiv": hiv, "age": np.arange(len(hiv)) + 20.0}) for at, hiv in enumerate(sites)}
    described = (cohort := simulate(frames).search()).describe()
    assert described["hiv"].isna().all() and described.attrs["withheld"] == ["hiv"]
    assert described.loc["mean", "age"] == pytest.approx(pd.concat(frames.values()).age.mean())
    assert not cohort.summing().sum(Moments(["hiv"], np.zeros(1)))["moments"].any()
    pytest.raises(PolicyError, Preprocessor(standardize="hiv").fit, cohort).match("'hiv' is withheld")
    pytest.raises(PolicyError, cohort.glm, "hiv", ["age"]).match("rarer side of 'hiv'")


def ages(fifty):
    age = [*range(20, 50), *[50] * fifty, *range(51, 81)]
    return table(len(age), 0).assign(age=age)


@pytest.mark.parametrize("second", [(">", 50), ("<=", 50)])
def test_a_selection_a_few_patients_from_an_earlier_one_is_refused_also_after_a_restart(open_lab, second):
    lab = open_lab(approval=False)
    ages(1).to_csv(lab.folder / "lyon.csv", index=False)
    lab.owner("lyon", "dataset", "update", "data")
    cohort = lab.cohort()
    first = cohort.where("age", ">=", 50).describe()
    lab.stop("lyon"), lab.start("lyon")
    near = cohort.where("age", *second)
    for ask in (near.describe, Experiment(Linear(), near).gradients, lambda: Experiment(Linear(), near).run(1)):
        pytest.raises(PolicyError, ask).match("differ by fewer patients than its min_cell")
    pd.testing.assert_frame_equal(cohort.where("age", ">", 49.5).describe(), first)
    assert cohort.where("age", ">", 60).describe().loc["count", "age"] == 20
    assert lab.cohort("bob").where("age", *second).describe().loc["count", "age"] in (30, 31)


def test_owners_who_require_secure_sums_and_keep_their_counts_ask_for_bins(simulate):
    frame = table(60, 0).assign(months=np.arange(60) % 12 + 1)
    cohort = simulate(at_each_site(frame), Policy(secure_thresholds=True, require_secure=True)).search()
    pytest.raises(PolicyError, cohort.kaplan_meier, "months", "y").match("Give `bins`")
    assert cohort.kaplan_meier("months", "y", bins=[12]).table["at_risk"].tolist() == [180]


def test_in_a_secure_sum_the_pooled_difference_decides(simulate):
    for fifty, allowed in ((1, False), (2, True)):
        cohort = simulate(at_each_site(ages(fifty))).search()
        cohort.where("age", ">=", 50).describe()
        near = cohort.where("age", ">", 50)
        if allowed:
            assert near.describe().loc["count", "age"] == 90
        else:
            pytest.raises(PolicyError, near.describe).match("differ by fewer")
        pytest.raises(PolicyError, near.describe, secure=False).match("differ by fewer")


def test_a_selection_that_passed_with_other_nodes_must_pass_again(simulate):
    cohort = simulate({"lyon": ages(1), "nice": ages(0), "oslo": ages(0), "rome": ages(9)}).search()
    cohort.without("rome").where("age", ">=", 50).describe()
    cohort.without("oslo").where("age", ">=", 50).describe()
    assert cohort.without("oslo").where("age", ">", 50).describe().loc["count", "age"] == 90
    pytest.raises(PolicyError, cohort.without("rome").where("age", ">", 50).describe).match("differ by fewer")


@pytest.mark.parametrize("secure", [False, True])
def test_hand_made_arguments_pick_out_no_patient(simulate, secure):
    frame = table(100, 0).assign(age=[97] + [80] * 5 + [*range(30, 77)] * 2)
    others = frame[1:]
    nodes = simulate({"lyon": frame, "nice": others, "oslo": others}).search().summing(secure)
    for by_row in (Moments(["a"], np.eye(1, 100)), Moments(["a"], [[0.0] * 100]), Moments("a", np.zeros(1))):
        pytest.raises(ProtocolError, nodes.sum, by_row).match("malformed arguments")
    by_age = Model(Design([Factor("age", "age")], [[], [(0, 0)]]), Factor("y", "y"))
    over_81 = GlmStep(by_age, np.zeros(2), np.ones(2), "binomial", None, np.array([-81e3, 1e3]))
    pytest.raises(PolicyError, nodes.sum, over_81).match("so extreme")
    aged_97 = FinestBins(Timeline("y", np.arange(3.0), np.ones(6, bool)), Factor("y", "y"), Grouping("age", [97]))
    pytest.raises(PolicyError, nodes.sum, aged_97).match("A group's count")


def test_the_finest_bins_show_neither_the_first_time_nor_the_last(simulate):
    frame = pd.DataFrame({"days": np.arange(1234, 1534, 10), "died": 1})
    step = FinestBins(Timeline("days", np.arange(3000.0), np.ones(6000, bool)), Factor("died", "died"))
    closes = simulate({"lyon": frame}).search().summing().sum(step)["closes"][1::2]
    assert np.flatnonzero(closes).tolist() == [1274, 1324, 1374, 1424, 1474, *range(2000, 3000)]


@pytest.mark.parametrize("nodes", [1, 3])
def test_the_average_time_in_a_bin_shows_neither_a_few_patients_nor_their_weights(simulate, nodes):
    def averages(few, weight):
        frame = pd.DataFrame({"flag": np.arange(60) < few, "died": 1, "age": np.linspace(40, 80, 60)})
        frame.loc[0, "age"] = weight
        cohort = simulate({f"n{at}": frame[at::nodes].astype(float) for at in range(nodes)}).search()
        return cohort.kaplan_meier("flag", "died", bins=[1], weights="age").course.found.lateness.tolist()

    assert averages(0, 40) == averages(1, 70) == averages(4, 55) != averages(20, 40)


def test_holdouts_cannot_be_moved_patient_by_patient(simulate):
    cohort = simulate({"lyon": table(100, 0).assign(patient=range(100))}, id="patient").search()
    keys = np.array([seeds.derive("group", str(patient)) / 2**63 for patient in range(100)])
    assert [(keys < holdout).sum() for holdout in (0.01, 0.18, 0.2, 0.23)] == [1, 21, 23, 30]

    def training_rows(holdout):
        setup = dataclasses.replace(BUILT_IN, holdout=holdout)
        nodes = Totals(cohort.client, cohort, False, Context(setup=setup, side=Side.TRAINING))
        return nodes.sum(Moments(["a"], np.zeros(1)))["sizes"][0, 0]

    pytest.raises(PolicyError, training_rows, 0.01).match("other side of the holdout")
    assert training_rows(0.18) == 79
    pytest.raises(PolicyError, training_rows, 0.2).match("differ by fewer")
    assert training_rows(0.23) == 70


def copying(cohort, column):
    """An experiment whose scores are one column."""
    weights = {"coef_": np.eye(3)[[FEATURES.index(column)]], "intercept_": np.zeros(1)}
    return Experiment(Logistic(), cohort, weights=weights)


def test_an_auc_releases_no_table_of_the_scores(simulate):
    frames = {name: frame.assign(a=frame.a.round(), b=(frame.index == 0) * 1.0) for name, frame in hospitals().items()}
    cohort, pooled = simulate(frames).search(), pd.concat(frames.values())
    pytest.raises(PolicyError, cohort.crosstab, "a", "y").match("min_cell")
    found = (experiment := copying(cohort, "a")).evaluate("auc", on=cohort)
    assert found.overall["auc"] == pytest.approx(metrics.roc_auc_score(pooled.y, pooled.a))
    clear = Totals(cohort.client, cohort, False, evaluation_context(experiment))
    for part in clear.parts(Sketch(["auc"], 1, 0.5, False)).values():
        assert part["runs"][:, 3].min() >= 5
    pytest.raises(PolicyError, copying(cohort, "b").evaluate, "auc", on=cohort).match(
        "rarer side of the model's scores"
    )


@pytest.mark.parametrize("metric", ["accuracy", "mae"])
def test_no_metric_counts_the_one_patient_with_an_outcome(simulate, metric):
    frames = {
        name: frame.assign(value=(frame.index == 0) * float(name == "lyon")) for name, frame in hospitals().items()
    }
    cohort = simulate(frames).search()
    pytest.raises(PolicyError, Experiment(Linear(), cohort).evaluate, metric, on=cohort).match("side of the outcome")


def test_a_secure_auc_tells_apart_scores_that_are_nearly_equal(simulate):
    frames = {name: frame.assign(a=1 + (frame.a * 8).round() / 2**20) for name, frame in hospitals().items()}
    cohort, pooled = simulate(frames).search(), pd.concat(frames.values())
    found = copying(cohort, "a").evaluate("auc", on=cohort).overall["auc"]
    assert found == pytest.approx(metrics.roc_auc_score(pooled.y, pooled.a))


def test_one_patients_class_is_not_named_and_one_that_is_rare_everywhere_is(simulate):
    frames = {name: frame.assign(y=frame.y.mask(frame.index < 2, 7)) for name, frame in hospitals().items()}
    assert Experiment(Logistic(), simulate(frames).search()).model().classes_.tolist() == [0, 1, 7]
    for rare in (2, 97):
        one = hospitals() | {"nice": hospitals()["nice"].assign(y=lambda f, rare=rare: f.y.mask(f.index == 0, rare))}
        experiment = Experiment(Logistic(), simulate(one).search())
        assert experiment.model().classes_.tolist() == [0, 1]
        pytest.raises(DataError, experiment.run, 1).match("min_cell")


class Gated(Linear):
    """It trains only once its worker's folder has a file named go."""

    def loss(self, model, batch):
        import pathlib

        pathlib.Path("started").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.01)
        return super().loss(model, batch)


def test_work_under_way_obeys_a_policy_that_is_tightened_meanwhile(open_lab):
    lab = open_lab(approval=False)
    running = lab.background(Experiment(Gated(), lab.cohort(), holdout=0.3).run, 1)
    [started] = until(lambda: list(lab.homes["lyon"].path.glob("scratch/*/scratch/started")))
    lab.set_rules("lyon", min_rows=55)
    started.with_name("go").touch()
    pytest.raises(PolicyError, running.result, 60).match("fewer training rows than its min_rows, 55")
    assert not lab.events("lyon", "release")


def test_an_update_that_was_offered_is_not_masked_under_a_tighter_policy(open_lab):
    lab = open_lab(nodes=NODES, approval=False)
    experiment = Experiment(Linear(), lab.cohort(), steps=1, secure=True)
    network = Network(experiment, dict.fromkeys(NODES, "train-mask-0"))
    pytest.raises(fedmq.RoundError, experiment.run, 1)
    lab.set_rules("lyon", min_update_rows=40)
    network.silent = {}
    pytest.raises(PolicyError, experiment.run, 1).match("^lyon: .*min_update_rows")


def test_a_warm_worker_obeys_the_policy_of_today(open_lab):
    lab = open_lab(approval=False)
    most = lab.cohort().where("a", ">", -0.8)
    (experiment := Experiment(Linear(), most)).run(1)
    most.describe()
    lab.set_rules("lyon", min_rows=20)
    for ask in (lambda: experiment.run(2), most.describe, lambda: experiment.evaluate(on=most)):
        pytest.raises(PolicyError, ask).match("leave out none or at least")
