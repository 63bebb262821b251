"""Evaluation, holdout and validation, against scikit-learn on the pooled rows."""

import time

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from lifelines.utils import concordance_index
from scipy.special import logit
from sklearn import metrics

import fedmq
from fedmq import ConfigError, Experiment, PlanError, PolicyError
from support import FEATURES, bits, hospitals, table
from support.plans import Linear, Logistic, Net


def test_metrics_on_sites_that_did_not_train(cohort):
    experiment = Experiment(Net(), cohort.only("lyon"))
    experiment.run(3)
    result = experiment.evaluate("loss", "accuracy", "f1", "auc", on=cohort.without("lyon"))

    def expected(frame):
        logits = experiment.model()(torch.tensor(frame[FEATURES].to_numpy()).float()).detach()
        chance = logits.softmax(1)[:, 1].numpy()
        return {
            "loss": pytest.approx(metrics.log_loss(frame.y, chance), abs=1e-6),
            "accuracy": pytest.approx(metrics.accuracy_score(frame.y, chance > 0.5)),
            "f1": pytest.approx(metrics.f1_score(frame.y, chance > 0.5)),
            "auc": pytest.approx(metrics.roc_auc_score(frame.y, chance), abs=0.002),
        }

    frames = {node: hospitals()[node] for node in ("nice", "oslo")}
    assert result.overall == expected(pd.concat(frames.values()))
    assert result.by_node == {node: expected(frame) for node, frame in frames.items()}
    assert "overall    180" in repr(result)


def test_a_multiclass_estimator_is_measured_as_scikit_learn_would(simulate):
    frames = {name: frame.assign(grade=np.digitize(frame.value, [-1, 1]) * 10) for name, frame in hospitals().items()}
    cohort, pooled = simulate(frames).search(), pd.concat(frames.values())
    experiment = Experiment(Logistic(target="grade"), cohort)
    experiment.run(3)
    model, x = experiment.model(), pooled[FEATURES].to_numpy()
    assert experiment.evaluate("recall", "auc", on=cohort).overall == {
        "recall": pytest.approx(metrics.recall_score(pooled.grade, model.predict(x), average="macro")),
        "auc": pytest.approx(metrics.roc_auc_score(pooled.grade, model.predict_proba(x), multi_class="ovr"), abs=0.002),
    }


def test_margins_are_ranked_as_they_are(simulate):
    class Hinge(Logistic):
        def model(self):
            return super().model().set_params(loss="hinge")

    frame = table(300, 0).assign(grade=lambda f: np.digitize(f.value, [-1, 1]))
    (experiment := Experiment(Hinge(target="grade"), cohort := simulate({"a": frame}).search())).run(3)
    margins = experiment.model().decision_function(frame[FEATURES].to_numpy())
    expected = metrics.roc_auc_score(np.eye(3)[frame.grade], margins)
    assert experiment.evaluate("auc", on=cohort).overall["auc"] == pytest.approx(expected, abs=0.002)
    with pytest.raises(PlanError, match="mse measures a regression"):
        experiment.evaluate("mse", on=cohort)


def test_a_model_that_ends_in_a_sigmoid_and_metrics_in_two_passes(cohort):
    class Chance(Net):
        def model(self):
            return torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Sigmoid(), torch.nn.Flatten(0))

        def loss(self, model, batch):
            return torch.nn.functional.binary_cross_entropy(model(batch[0]), batch[1].float())

        def metrics(self, model, batches):
            return {"prevalence": (sum(y.sum() for _, y in batches), sum(len(y) for _, y in batches))}

    (experiment := Experiment(Chance(), cohort)).run(3)
    frame = pd.concat(hospitals().values())
    chance = experiment.model()(torch.tensor(frame[FEATURES].to_numpy()).float()).detach().numpy()
    assert experiment.evaluate(["accuracy", "mse", "prevalence"], on=cohort).overall == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(frame.y, chance > 0.5),
            "mse": metrics.brier_score_loss(frame.y, chance),
            "prevalence": frame.y.mean(),
        }
    )


def test_what_data_keeps_on_self_for_the_evaluation_never_reaches_training(cohort):
    class Balanced(Net):
        def data(self, source):
            dataset = super().data(source)
            self.weight = len(source) / torch.bincount(dataset.tensors[1])
            return dataset

        def loss(self, model, batch):
            return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], self.weight)

    plain, validated = (Experiment(Balanced(), cohort, holdout=0.3, validate=names) for names in ((), "loss"))
    plain.run(3), validated.run(3)
    assert bits(plain.model()) == bits(validated.model())


def test_an_evaluation_sees_what_training_has_put_on_self(cohort):
    class Warming(Linear):
        def optimizer(self, model):
            self.beta = float(self.round)
            return super().optimizer(model)

        def metrics(self, model, batches):
            return {"beta": (self.beta, 1)}

    reports = Experiment(Warming(), cohort, holdout=0.3, validate="beta").rounds(3)
    assert [report.metrics["beta"] for report in reports] == [1, 2, 3]


class Fingerprints(Linear):
    """Its metrics tell which rows were held out, and it fails if `data` is called more than once for them."""

    def data(self, source):
        self.calls = [*getattr(self, "calls", []), source.training]
        assert self.calls.count(source.training) == 1
        return super().data(source)

    def metrics(self, model, batches):
        values = torch.cat([y for _, y in batches])
        return {"sum": (values.sum(), 1), "rows": (len(values), 1), "round": (self.round, 1)}


def test_the_same_rows_are_held_out_whatever_the_round_the_seed_or_the_restart(simulate):
    seen = []
    for seed in (0, 1):
        experiment = Experiment(Fingerprints(), simulate(hospitals()).search(), holdout=0.25, seed=seed, validate="sum")
        seen += [report.metrics["sum"] for report in experiment.rounds(2)]
        result = experiment.evaluate("rows", "round")
        assert (result.rows, result.overall["round"]) == ({"lyon": 17, "nice": 30, "oslo": 13}, 2)
    assert len(set(seen)) == 1


def test_a_group_is_never_on_both_sides(simulate, capsys):
    class Patients(Linear):
        def data(self, source):
            print(source.training, *source.frame()["patient"].unique(), flush=True)
            return super().data(source)

    frame = table(120, 0).assign(patient=[f"p{row % 30}" for row in range(120)])
    experiment = Experiment(Patients(), simulate({"lyon": frame}).search(), holdout=0.2, group="patient")
    experiment.run(1)
    assert experiment.evaluate().rows == {"lyon": 24}
    training, held_out = (set(line.split()[2:]) for line in capsys.readouterr().out.splitlines())
    assert (len(training), len(held_out), training & held_out) == (24, 6, set())


def test_keep_best_keeps_the_best_round(cohort):
    class Overshoots(Linear):
        def optimizer(self, model):
            return torch.optim.SGD(model.parameters(), lr=0.5 if self.round <= 3 else 4.0)

    settings = {"holdout": 0.2, "batch_size": None, "validate": ["loss"], "keep_best": "mse"}
    experiment, stopped = Experiment(Overshoots(), cohort, **settings), Experiment(Overshoots(), cohort, **settings)
    experiment.run(6)
    stopped.run(3)
    history = experiment.history
    assert history["round"][history["mse"].idxmin()] == 3
    assert history["validation_loss"].tolist() == pytest.approx((history["mse"] / 2).tolist())
    assert bits(experiment.model("best")) == bits(stopped.model()) != bits(experiment.model())
    assert experiment.evaluate("mse", round="best").overall["mse"] == history["mse"].min()


def test_keep_best_begins_anew_when_a_harder_site_joins(simulate, tmp_path):
    cohort = simulate({"easy": table(100, 0), "hard": table(100, 1, shift=9)}).search()
    Experiment(Linear(lr=1e-3), cohort.only("easy"), tmp_path, holdout=0.2, keep_best="mse").run(2)
    with pytest.warns(match="hard joins"):
        experiment = Experiment(Linear(lr=1e-3), cohort, tmp_path, holdout=0.2, keep_best="mse")
    experiment.run(4)
    scores = experiment.history["mse"]
    assert scores[:2].max() < scores[2:].min() == experiment.evaluate("mse", round="best").overall["mse"]


@pytest.mark.filterwarnings("ignore:.*(left out|validated without)")
def test_a_round_that_only_a_small_node_answers_has_no_score_and_is_not_the_best(simulate):
    class Stalling(Linear):
        def loss(self, model, batch):
            time.sleep(3600 * (len(batch[0]) > 50 and self.round == 1))
            return super().loss(model, batch)

    cohort = simulate({"large": table(100, 0), "small": table(30, 1)}).search()
    settings = {"holdout": 0.2, "batch_size": None, "keep_best": "mse", "schedule": fedmq.Sync(quorum=1)}
    [report] = (experiment := Experiment(Stalling(), cohort, **settings)).rounds(1)
    assert report.missing == ("large",) and np.isnan(report.metrics["mse"])
    pytest.raises(ConfigError, experiment.model, "best").match("no best round")


def test_an_evaluation_between_rounds_does_not_undo_a_cancellation(cohort):
    rounds = (experiment := Experiment(Linear(), cohort, holdout=0.2)).rounds(3)
    next(rounds)
    experiment.cancel()
    experiment.evaluate()
    pytest.raises(fedmq.RoundError, next, rounds).match("cancelled")


def test_too_few_held_out_rows_are_refused_where_no_secure_total_can_hide_them(simulate):
    cohort = simulate({"large": table(100, 0), "small": table(30, 1)}).search()
    for few in (cohort, cohort.only("small")):
        with pytest.raises(PolicyError, match="small: .*min_rows"):
            Experiment(Linear(), few, holdout=0.2).evaluate("mse")


def test_what_cannot_be_evaluated_says_why(cohort):
    with pytest.raises(ConfigError, match="no rows to evaluate on"):
        Experiment(Linear(), cohort).evaluate("mse")
    with pytest.raises(ConfigError, match="acuracy is not a metric"):
        Experiment(Linear(), cohort).evaluate("acuracy", on=cohort)
    with pytest.raises(PlanError, match="'jaccard' is neither"):
        Experiment(Fingerprints(), cohort).evaluate("jaccard", on=cohort)
    with pytest.raises(fedmq.DataError, match="at most two labels"):
        Experiment(Linear(), cohort).evaluate("accuracy", on=cohort)
    with pytest.raises(ConfigError, match="needs `keep_best`"):
        Experiment(Linear(), cohort).model("best")


class Hazard(Linear):
    def data(self, source):
        return source.tensors(target=["months", "y"], features=FEATURES)

    def loss(self, model, batch):
        return (model(batch[0]).flatten() + batch[1][:, 0]).square().mean()


class OwnConcordance(Hazard):
    def metrics(self, model, batches):
        return {"c_index": (1.0, 4.0)}


def test_a_plan_has_the_c_index_unless_it_has_its_own(simulate):
    frames = {name: frame.assign(months=frame.value.abs().round(1)) for name, frame in hospitals().items()}
    cohort, pooled = simulate(frames).search(), pd.concat(frames.values())
    experiment = Experiment(Hazard(), cohort)
    risks = experiment.model()(torch.tensor(pooled[FEATURES].to_numpy())).detach().flatten()
    found = experiment.evaluate("c_index", on=cohort).overall["c_index"]
    assert found == pytest.approx(concordance_index(pooled.months, -risks, pooled.y))
    assert Experiment(OwnConcordance(), cohort).evaluate("c_index", on=cohort).overall == {"c_index": 0.25}


def test_a_plan_is_validated_as_a_model_is(cohort):
    experiment, pooled = Experiment(Logistic(), cohort), pd.concat(hospitals().values())
    experiment.run(2)
    found = experiment.evaluate("brier", "observed_expected", "calibration_slope", on=cohort)
    chances = experiment.model().predict_proba(pooled[FEATURES].to_numpy())[:, 1]
    slope = sm.Logit(pooled.y, sm.add_constant(logit(chances))).fit(disp=0).params.iloc[1]
    expected = [metrics.brier_score_loss(pooled.y, chances), pooled.y.sum() / chances.sum(), slope]
    assert list(found.overall.values()) == pytest.approx(expected) and sum(found.calibration["rows"]) == len(pooled)
    with pytest.raises(ConfigError, match="cannot pick the best round"):
        Experiment(Logistic(), cohort, holdout=0.3, keep_best="calibration_slope")
