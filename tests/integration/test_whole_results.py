"""A result is of the whole cohort and of the call that asked for it, or it is refused."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

import fedmq
from fedmq import ConfigError, DataError, Experiment, Preprocessor
from fedmq.shared import seeds
from support import FEATURES, hospitals, table, until
from support.commands import cli
from support.plans import Linear, Logistic, Net, flat

pytestmark = pytest.mark.slow

NODES = ("lyon", "nice", "oslo")
POOLED = pd.concat(hospitals().values(), ignore_index=True)


def test_a_node_that_was_silent_in_the_search_must_be_settled_first(open_lab, tmp_path):
    lab = open_lab(nodes=NODES, approval=False)
    federation = lab.connect()
    (begun := Experiment(Linear(), federation.search("data"), tmp_path / "run")).run(1)
    lab.stop("oslo")
    with pytest.warns(match="No answer from oslo"):
        cohort = federation.search("data", timeout=1)
    for ask in (
        cohort.describe,
        cohort.where("a", ">", 0).describe,
        cohort[:].describe,
        cohort[1:].describe,
        lambda: Preprocessor("a").fit(cohort),
        lambda: Experiment(Linear(), cohort),
        lambda: begun.evaluate(on=cohort),
        lambda: cohort.submit(Linear()),
    ):
        pytest.raises(DataError, ask).match(r"oslo did not answer.*cohort.without\(cohort.absent\)")
    assert cohort.without(cohort.absent).describe().loc["count", "a"] == 160
    lab.start("oslo")
    assert [report.nodes for report in Experiment(Linear(), cohort, tmp_path / "run").rounds(2)] == [NODES] * 2


def test_a_run_goes_on_without_a_node_that_has_closed_its_dataset_only_if_told_to(open_lab, tmp_path):
    lab = open_lab(nodes=NODES, approval=False)
    federation, directory = lab.connect(), tmp_path / "run"
    Experiment(Linear(), federation.search("data").without("oslo"), directory).run(1)
    cli("node", "dataset", "remove", "data", "--yes", "--home", lab.homes["lyon"].path)
    cohort = federation.search("data").without("oslo")
    pytest.raises(DataError, Experiment, Linear(), cohort, directory).match(r"on lyon.*cohort.only\(\['nice'\]\)")
    pytest.raises(DataError, Experiment.resume, directory, federation, cohort=cohort)
    with pytest.warns(match="lyon leaves"):
        experiment = Experiment(Linear(), cohort.only(["nice"]), directory)
    assert [report.nodes for report in experiment.rounds(2)] == [("lyon", "nice"), ("nice",)]


def test_sites_with_few_held_out_rows_count_in_a_total_with_no_figures_by_site(simulate):
    frames = {"big": table(200, 0), **{f"small{n}": table(24, n + 1).assign(y=lambda f: 1 - f.y) for n in range(3)}}
    frames = {name: frame.assign(patient=range(len(frame))) for name, frame in frames.items()}
    experiment = Experiment(Logistic(), simulate(frames, id="patient").search(), holdout=0.2, validate="auc")
    experiment.run(3)
    pooled = pd.concat(frames.values())
    held_out = pooled[[seeds.derive("group", str(one)) < 0.2 * 2**63 for one in pooled.patient]]
    scores = experiment.model().decision_function(held_out[FEATURES].to_numpy())
    result = experiment.evaluate("accuracy", "auc")
    assert result.overall["accuracy"] == pytest.approx(metrics.accuracy_score(held_out.y, scores > 0))
    assert result.overall["auc"] == pytest.approx(metrics.roc_auc_score(held_out.y, scores), abs=0.002)
    assert result.overall["auc"] == experiment.history["auc"].iloc[-1]
    assert (result.by_node, result.rows) == ({}, {"overall": len(held_out)}) and "secure total" in repr(result)


def test_a_site_without_any_such_rows_adds_nothing(simulate):
    frames = hospitals() | {"oslo": hospitals()["oslo"].assign(c=-9.0)}
    cohort, pooled = simulate(frames).search(), pd.concat(frames.values())
    (experiment := Experiment(Net(), cohort.without("oslo"))).run(1)
    rows = pooled[pooled.c > -5]
    called = experiment.model()(torch.tensor(rows[FEATURES].to_numpy()).float()).argmax(1)
    result = experiment.evaluate("loss", "f1", "auc", on=cohort.where("c", ">", -5))
    assert result.overall["f1"] == pytest.approx(metrics.f1_score(rows.y, called))


def test_labels_and_a_preprocessor_wait_for_a_node_that_is_late_at_the_start(open_lab, capsys):
    lab = open_lab(nodes=NODES, approval=False, reminder_seconds=0.1)
    schedule, told = fedmq.Sync(quorum=2, timeout=0.1), []
    experiment = Experiment(Logistic(), lab.cohort(), schedule=schedule, preprocess=Preprocessor(standardize="a"))
    lab.stop("oslo")
    model = lab.background(experiment.model)
    until(lambda: told.append(capsys.readouterr().err) or "oslo: offline" in "".join(told))
    lab.start("oslo")
    model.result(60)
    assert experiment.preprocess.transform(POOLED)["a"].mean() == pytest.approx(0, abs=1e-12)


class Status(Net):
    def data(self, source):
        return source.tensors("status", FEATURES)


@pytest.mark.parametrize("plan", [Logistic(target="status"), Status()], ids=["sklearn", "torch"])
def test_the_positive_one_of_two_text_labels_is_asked_for(simulate, plan):
    frames = {
        name: frame.assign(status=np.where(frame.value > 2, "case", "control")) for name, frame in hospitals().items()
    }
    cohort, pooled = simulate(frames).search(), pd.concat(frames.values())
    (experiment := Experiment(plan, cohort)).run(2)
    model, x = experiment.model(), pooled[FEATURES].to_numpy()
    called = (
        model.predict(x)
        if plan.framework == "sklearn"
        else np.array(["case", "control"])[model(torch.tensor(x).float()).argmax(1)]
    )
    pytest.raises(ConfigError, experiment.evaluate, "recall", on=cohort).match("positive='case' or positive='control'")
    assert experiment.evaluate("accuracy", on=cohort).overall["accuracy"] == (called == pooled.status).mean()
    for label in ("case", "control"):
        expected = metrics.recall_score(pooled.status, called, pos_label=label)
        assert experiment.evaluate("recall", on=cohort, positive=label).overall["recall"] == pytest.approx(expected)
    validated = Experiment(plan, cohort, holdout=0.4, validate="recall", positive="Case")
    [report] = validated.rounds(1)
    assert report.metrics == validated.evaluate("recall", positive="case").overall


def test_yes_is_positive_without_being_told(simulate):
    frame = table(200, 0).assign(status=lambda f: np.where(f.value > 2, "Yes", "no"))
    (experiment := Experiment(Logistic(target="status"), cohort := simulate({"a": frame}).search())).run(2)
    expected = metrics.recall_score(
        frame.status, experiment.model().predict(frame[FEATURES].to_numpy()), pos_label="Yes"
    )
    assert experiment.evaluate("recall", on=cohort).overall["recall"] == pytest.approx(expected)


def test_a_clash_of_names_is_named(simulate):
    frame = table(80, 0).assign(therapy=["chemo", "radio"] * 40, const=np.arange(80.0))
    frame = frame.assign(therapy_radio=np.arange(80) % 7, months=np.arange(80) + 1)
    cohort = simulate({"a": frame}).search()
    pytest.raises(DataError, Preprocessor(one_hot="therapy").fit, cohort).match("'therapy_radio' would name both")
    pytest.raises(DataError, cohort.glm, "y", ["therapy", "therapy_radio"]).match("'therapy_radio' would name both")
    pytest.raises(DataError, cohort.glm, "y", ["a", "const"]).match("'const' would name both the intercept and")
    fitted = Preprocessor(one_hot="therapy").fit(simulate({"a": frame[["therapy"]]}).search())
    pytest.raises(DataError, fitted.transform, frame).match("would name both")
    shuffled = simulate({"a": frame.assign(const=frame.b)}).search().cox("months", "y", ["a", "const"])
    assert [label.get_text() for label in shuffled.plot().get_yticklabels()] == ["a", "const"]


class ByRows(fedmq.Aggregator):
    def weigh(self, updates):
        return [update.rows for update in updates]


class ByShareOfRows(fedmq.Aggregator):
    def weigh(self, updates):
        return [update.rows / sum(one.rows for one in updates) for update in updates]


@pytest.mark.parametrize("aggregator", [ByRows(), ByShareOfRows()], ids=repr)
@pytest.mark.parametrize("schedule", [fedmq.Sync(), fedmq.Sync(sample=2)], ids=["all", "sampled"])
def test_scaffold_weighs_its_variates_as_an_own_aggregator_does_its_updates(cohort, aggregator, schedule):
    options = {"scaffold": True, "steps": 4, "batch_size": None, "schedule": schedule}
    own, mean = Experiment(Linear(), cohort, aggregator=aggregator, **options), Experiment(Linear(), cohort, **options)
    own.run(5), mean.run(5)
    np.testing.assert_allclose(flat(own.model()), flat(mean.model()), atol=1e-12)


def test_evaluations_from_several_threads_each_get_their_own_answer(cohort):
    (experiment := Experiment(Linear(), cohort)).run(1)
    sites = [cohort.only(node) for node in NODES[:2]] + [cohort]

    def error(on):
        return experiment.evaluate("mse", on=on).overall["mse"]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(error, sites * 6)) == list(map(error, sites)) * 6


class PersonalBias(Linear):
    local_parameters = ("bias",)


def test_an_evaluation_beside_a_run_is_of_one_of_its_rounds_and_changes_nothing(cohort):
    calm, busy = (Experiment(PersonalBias(), cohort, holdout=0.3) for _ in range(2))
    errors = [calm.run(number, progress=False) or calm.evaluate("mse").overall["mse"] for number in range(16)]
    with ThreadPoolExecutor(1) as thread:
        training, seen = thread.submit(busy.run, 15, progress=False), []
        while not training.done():
            seen.append(busy.evaluate("mse").overall["mse"])
        training.result()
    assert set(seen) <= set(errors) and busy.shared_weights()["weight"].equal(calm.shared_weights()["weight"])


def test_a_thread_that_waits_for_a_paused_node_holds_up_no_other(open_lab):
    lab = open_lab(nodes=NODES[:2])
    cohort = (federation := lab.connect()).search("data")
    lab.owner("nice", "pause")
    waiting = lab.background(cohort.only("nice").describe)
    [job] = until(lambda: lab.listing("nice", "job", "list"))
    assert cohort.only("lyon").describe().loc["count", "a"] == 60 and len(federation.nodes()) == 2
    lab.owner("nice", "job", "cancel", job["id"])
    pytest.raises(fedmq.PolicyError, waiting.result, 60).match("owner cancelled")


def test_statistics_from_several_clients_leave_no_more_workers_than_the_cap(open_lab):
    lab = open_lab(concurrent_jobs=2)

    def describe(cohort):
        return [cohort.describe() for _ in range(15)]

    for running in [lab.background(describe, lab.cohort()) for _ in range(4)]:
        running.result(120)
    assert 1 <= len(list(lab.homes["lyon"].path.glob("scratch/*/scratch"))) <= 3
