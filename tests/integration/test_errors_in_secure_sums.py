"""An error is an answer about a node's rows, so in a secure sum it must not be had from one node alone."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.cluster import KMeans

import fedmq
from fedmq import DataError, PolicyError
from fedmq.researcher.client.totals import Totals
from fedmq.shared import seeds
from fedmq.shared.algorithms.design import DesignMoments, Model
from fedmq.shared.algorithms.factors import Design, Factor
from fedmq.shared.algorithms.glm import GlmStep
from fedmq.shared.algorithms.kmeans import LloydStep
from fedmq.shared.privacy import pooled_errors
from fedmq.shared.serde.messages import BUILT_IN, Side
from support import table
from support.plans import Linear

SITES = {node: table(60, seed, shift=1).assign(age=np.arange(60) + 100 * seed) for seed, node in enumerate("abc")}
MOMENTS = Model(Design([Factor("a", "a")], [[(0, 0)]]), Factor("value", "value"))


class Unfinished(Exception):
    pass


class Probing(Totals):
    """A changed client. It makes the trips before the `last` with all nodes, and that one with the `chosen` only."""

    last, chosen = 0, ""

    def _all_answers(self, channel, call):
        if not call.attached:
            return super()._all_answers(channel, call)
        if self.last:
            self.last -= 1
            return super()._all_answers(channel, call)
        answers = super()._all_answers(channel, dataclasses.replace(call, nodes=list(self.chosen)))
        raise Unfinished([(len(answer.file), answer.tree()["shapes"]) for answer in answers.values()])


def heard(cohort, step, chosen, trip=0):
    """All that the researcher can tell from the chosen node's answer."""
    nodes = cohort.summing(secure=True)
    nodes.__class__, nodes.last, nodes.chosen = Probing, trip, chosen
    with pytest.raises((Unfinished, fedmq.FedmqError)) as caught:
        nodes.sum(step)
    return str(caught.value).removeprefix(f"{chosen}: ")


def poisson(shift):
    model = Model(Design([], [[]]), Factor("value", "value", [("+", shift)]))
    return GlmStep(model, np.zeros(1), np.ones(1), "poisson", None, np.zeros(1))


def moments(scale):
    return DesignMoments(MOMENTS, np.zeros(1), np.array([scale]))


@pytest.mark.parametrize("require_secure", [False, True])
def test_whether_one_patients_value_is_negative_makes_no_difference_to_any_answer(simulate, require_secure):
    one = simulate(SITES, fedmq.Policy(require_secure=require_secure)).search().where("age", "==", 47)
    for trip in range(2):
        assert heard(one, poisson(-100), "a", trip) == heard(one, poisson(100), "a", trip)
    pytest.raises(PolicyError, one.summing(secure=True).sum, poisson(-100)).match("must keep at least 10 patients")


def test_every_node_reports_a_small_sites_error_alike(simulate):
    cohort = simulate(SITES | {"d": table(1, 9).assign(age=1, value=-500.0)}).search()
    assert heard(cohort, poisson(100), "d") == heard(cohort, poisson(1000), "d")
    assert len({heard(cohort, poisson(100), node, trip=1) for node in "bcd"}) == 1
    [said] = {heard(cohort, poisson(100), node, trip=2) for node in "abcd"}
    assert "At one of the nodes" in said and "'value' has a negative value" in said


def test_a_node_that_requires_secure_sums_does_not_say_that_its_own_is_too_large(simulate):
    cohort = simulate(SITES, fedmq.Policy(require_secure=True)).search()
    assert heard(cohort, moments(2.0**-200), "b") == heard(cohort, moments(1.0), "b")
    pytest.raises(DataError, cohort.summing(secure=True).sum, moments(2.0**-200)).match("does not name.*too large")


def test_a_node_that_would_answer_in_the_clear_names_its_own_error(simulate):
    cohort = simulate(SITES | {"c": SITES["c"].assign(value=lambda rows: rows.value - 500)}).search()
    pytest.raises(DataError, cohort.summing(secure=True).sum, poisson(100)).match("^c: 'value' has a negative value")


def test_the_counts_that_a_failed_node_could_not_give_bring_no_false_refusal(simulate):
    sites = {
        node: table(6, seed).assign(w=np.arange(6.0) + (1 if node == "c" else -1)) for seed, node in enumerate("abc")
    }
    cohort = simulate(sites).search()
    pytest.raises(DataError, cohort.glm, "value", ["a"], "gaussian", weights="w").match("'w' has a negative value")
    sites = {node: rows.assign(y=rows.y + 1) for node, rows in SITES.items()} | {"d": table(3, 3).assign(age=1)}
    cohort = simulate(sites, fedmq.Policy(require_secure=True)).search()
    pytest.raises(DataError, cohort.glm, "y", ["a"]).match("must hold only 0 and 1")


@pytest.mark.parametrize("secure", [False, True])
def test_rows_are_counted_before_their_weights_are_looked_at(simulate, secure):
    above, below = [("+", -46.5), ("log", 0)], [("*", -1), ("+", 47.5), ("log", 0)]
    one_patient = Design([Factor("above", "age", above), Factor("below", "age", below)], [[]])
    step = DesignMoments(Model(one_patient, Factor("a", "a"), "value"), np.zeros(1), np.ones(1))
    cohort = simulate({node: rows.assign(value=-1.0) for node, rows in SITES.items()}).search()
    pytest.raises(PolicyError, cohort.summing(secure=secure).sum, step).match("Fewer patients than its min_rows")


def test_a_holdout_by_a_derived_column_is_refused_whatever_its_values(open_lab):
    cohort = open_lab().cohort()
    for limit in (-100, 100):
        nodes = cohort.derive(side=f"a > 0 AND value > {limit}").where("side IS NOT NULL").summing(secure=False)
        nodes = nodes._with(side=Side.TRAINING, setup=dataclasses.replace(BUILT_IN, holdout=0.3, group="side"))
        pytest.raises(PolicyError, nodes.sum, moments(1.0)).match("A holdout by 'side' needs a study")


@pytest.mark.parametrize("group", ["side", "SIDE"])
def test_a_plan_splits_by_a_derived_column_only_in_a_study(simulate, tmp_path, group):
    cohort = simulate(SITES).search()
    for limit in (46, 47):
        probing = cohort.only("a").derive(side=f"age = 46 AND age >= {limit}")
        run = fedmq.Experiment(Linear(), probing, holdout=0.3, group=group).run
        pytest.raises(PolicyError, run, 1).match(f"A holdout by '{group}' needs a study")
    decades = cohort.study(tmp_path / "study", title="Decades").derive(side="floor(age / 10)")
    experiment = fedmq.Experiment(Linear(), decades, holdout=0.5, group=group)
    experiment.run(1)
    assert {rows % 10 for rows in experiment.evaluate().rows.values()} == {0}


def test_a_small_sites_groups_bring_no_refusal_of_their_own(simulate):
    sites = SITES | {"d": table(2, 9).assign(age=[37, 81])}
    between_the_two = sum(seeds.derive("group", age) / 2**63 for age in ("37", "81")) / 2
    nodes = simulate(sites, fedmq.Policy(require_secure=True)).search().summing(secure=True)
    setup = dataclasses.replace(BUILT_IN, holdout=between_the_two, group="age")
    pooled = pd.concat(sites.values())
    keys = np.array([seeds.derive("group", str(age)) / 2**63 for age in pooled.age])
    total = nodes._with(side=Side.TRAINING, setup=setup).sum(moments(1.0))["sum"]
    assert total == pytest.approx([pooled.a[keys >= round(between_the_two, 2)].sum()])


def test_the_history_of_selections_does_not_show_which_node_has_failed(simulate):
    ages = {"a": np.delete(np.arange(61), 30), "b": np.arange(60), "c": np.delete(np.arange(61), 30)}
    sites = {node: rows.assign(age=ages[node]) for node, rows in SITES.items()}
    sites["b"]["value"] -= 500
    cohort = simulate(sites, fedmq.Policy(require_secure=True)).search()
    heard(cohort.where("age", ">=", 30), poisson(1000), "ac")
    heard(cohort.where("age", ">=", 30), poisson(100), "b")
    near = cohort.where("age", ">", 30).summing(secure=True)
    pytest.raises(PolicyError, near.sum, moments(1.0)).match("differ by fewer patients")


def test_a_site_that_fails_or_has_no_rows_in_k_means_answers_like_any(simulate):
    cohort = simulate(SITES | {"d": table(1, 9).assign(age=1, value=-500.0)}).search()
    step = LloydStep(dataclasses.replace(MOMENTS, weights="w"), np.zeros(1), np.ones(1), np.array([0.0, 2.0]))
    assert len({heard(cohort.derive(w=f"value + {limit}"), step, "d") for limit in (499, 501)}) == 1
    means, rows = KMeans(2, n_init=1, init=[[0.0], [2.0]]), pd.concat(SITES.values()).query("age >= 20")
    fitted = cohort.where("age", ">=", 20).fit(means, features=["a"])
    assert fitted.cluster_centers_ == pytest.approx(clone(means).fit(rows[["a"]]).cluster_centers_)


def test_the_same_bytes_in_another_dtype_do_not_silence_the_other_nodes(simulate):
    cohort = simulate(SITES).search()
    heard(cohort, DesignMoments(MOMENTS, np.zeros(1), np.ones(1).view(np.int64)), "bc")
    total = cohort.summing(secure=True).sum(moments(1.0))["sum"]
    assert total == pytest.approx([sum(rows.a.sum() for rows in SITES.values())])


@pytest.mark.parametrize(
    ("errors", "kind", "words"),
    [
        ([PolicyError("Trop élevé.")] * 1000, PolicyError, "name: Trop élevé.$"),
        ([DataError("é" * 1000), None], DataError, "éééé"),
        ([KeyError("Smith")], DataError, "name: KeyError was raised in the step.$"),
        ([DataError("One."), DataError("Another.")], DataError, "for different reasons"),
    ],
)
def test_errors_add_up(errors, kind, words):
    with pytest.raises(kind, match=words):
        raise pooled_errors.error_in(sum(map(pooled_errors.as_words, errors)))
