"""What a plan's scores mean, and Dice, against scikit-learn and MONAI on the pooled rows."""

from typing import Literal

import monai
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as oracle
from torch import nn
from torch.nn import functional

import fedmq
from fedmq import ConfigError, DataError, Experiment, PlanError
from fedmq.shared.plans.torch_meaning import meaning
from support import FEATURES, hospitals
from support.plans import Linear

pytestmark = pytest.mark.slow
POOLED = pd.concat(hospitals().values())
WAYS = Literal[
    "logits",
    "clamped",
    "column",
    "softmax",
    "log",
    "own loss",
    "squared error",
    "meta",
    "meta logits",
    "log column",
    "one hot",
]


class Tagged(torch.Tensor):
    """A subclass, as MONAI's MetaTensor is."""


class Scoring(fedmq.TorchPlan):
    way: WAYS = "logits"

    def model(self):
        model = nn.Linear(3, 2)
        model.weight.data, model.bias.data = 0.05 * torch.tensor([[0, 0, 0], [1, -2, 0.5]]), torch.full((2,), 0.5)
        return model

    def data(self, source):
        return source.tensors("y", FEATURES)

    @torch.no_grad()
    def predict(self, model, batch):
        both = model(batch[0].as_subclass(Tagged) if "meta" in self.way else batch[0])
        chance = (both[:, 1] - both[:, 0]).sigmoid()
        return {
            "clamped": chance.clamp(1e-6, 1 - 1e-6),
            "column": both.softmax(1)[:, 1],
            "softmax": both.softmax(1),
            "log": both.log_softmax(1),
            "log column": both.log_softmax(1)[:, 1],
            "own loss": 1 / (1 + (both[:, 0] - both[:, 1]).exp()) * 0.999,
            "squared error": chance,
            "meta": chance,
        }.get(self.way, both.clamp(0, 1)), functional.one_hot(batch[1], 2).float() if self.way == "one hot" else batch[
            1
        ]

    def loss(self, model, batch):
        scores, y = self.predict(model, batch)
        if self.way == "own loss":
            return -(y * scores.log() + (1 - y) * (1 - scores).log()).mean()
        return functional.cross_entropy(scores, y) if scores.ndim == 2 else functional.mse_loss(scores, y.float())


def expected():
    chances = torch.tensor(POOLED[FEATURES].to_numpy() @ [0.05, -0.1, 0.025]).sigmoid().numpy()
    return {
        "accuracy": oracle.accuracy_score(POOLED.y, chances > 0.5),
        "brier": oracle.brier_score_loss(POOLED.y, chances),
        "auc": oracle.roc_auc_score(POOLED.y, chances),
    }


@pytest.mark.parametrize("way", [way for way in WAYS.__args__ if way != "own loss"])
def test_what_scores_mean_follows_from_how_they_are_made_and_used(cohort, way):
    found = Experiment(Scoring(way=way), cohort).evaluate("accuracy", "brier", "auc", on=cohort).overall
    assert found == pytest.approx(expected(), abs=2e-4)


def test_scores_that_only_look_like_probabilities_are_refused_until_declared(cohort):
    class Declared(Scoring):
        predicts = "probabilities"

    class Misspelt(Scoring):
        predicts = "probs"

    unsure = Experiment(Scoring(way="own loss"), cohort)
    with pytest.raises(PlanError, match='predicts = "probabilities"'):
        unsure.evaluate("accuracy", on=cohort)
    assert unsure.evaluate("auc", on=cohort).overall["auc"] == pytest.approx(expected()["auc"], abs=2e-4)
    found = Experiment(Declared(way="own loss"), cohort).evaluate("brier", on=cohort).overall
    assert found["brier"] == pytest.approx(expected()["brier"], abs=1e-3)
    with pytest.raises(PlanError, match="below 0 or above 1"):
        Experiment(Declared(way="log"), cohort).evaluate("accuracy", on=cohort)
    with pytest.raises(PlanError, match="predicts must be"):
        Experiment(Misspelt(), cohort)


def test_one_logit_of_a_softmax_is_refused(cohort):
    class Partial(Scoring):
        def predict(self, model, batch):
            return model(batch[0])[:, 1], batch[1]

        def loss(self, model, batch):
            return functional.cross_entropy(model(batch[0]), batch[1])

    with pytest.raises(PlanError, match="only some of the 2 logits"):
        Experiment(Partial(), cohort).evaluate("auc", on=cohort)


def test_a_regressions_values_give_no_accuracy(cohort):
    class Regressing(Scoring):
        def predict(self, model, batch):
            return model(batch[0])[:, 1], batch[1]

    with pytest.raises(PlanError, match="a regression's values"):
        Experiment(Regressing(), cohort).evaluate("accuracy", on=cohort)


def test_keep_best_needs_the_direction_of_a_plans_own_metric(cohort):
    class Own(Linear):
        def metrics(self, model, batches):
            return {"error": (sum(self.loss(model, batch) for batch in batches), 1)}

    with pytest.raises(ConfigError, match=r"'\+error' if more"):
        Experiment(Own(), cohort, holdout=0.3, keep_best="error")
    for sign, best in (("-", min), ("+", max)):
        experiment = Experiment(Own(), cohort, holdout=0.3, keep_best=f"{sign}error")
        experiment.run(4)
        assert experiment.evaluate("error", round="best").overall["error"] == best(experiment.history.error)


class Segmenting(fedmq.TorchPlan):
    """Its scores are its input."""

    def model(self):
        return nn.Linear(1, 1)

    def data(self, source):
        return source.tensors("y", "x")

    def predict(self, model, batch):
        return batch[0].as_subclass(Tagged), batch[1]

    def loss(self, model, batch):
        return model.bias.sum()


def scans(rows, seed, kind):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 4, (rows, 1, 6, 5, 4))
    labels[::3][labels[::3] == 2] = 0
    labels[-1] = 0
    masks = {"labels": labels == np.arange(4)[:, None, None, None], "one mask": labels == 2}.get(
        kind, labels > np.arange(3)[:, None, None, None]
    )
    x = (2 * masks - 1 + (1 + seed) * rng.normal(size=masks.shape)).astype(np.float32)
    return {"x": x, "y": labels if kind == "labels" else masks.astype(np.int64)}


def in_monai(parts, kind):
    x, y = (torch.tensor(np.concatenate([part[name] for part in parts])) for name in "xy")
    called = x > 0
    if kind == "labels":
        called, y = (monai.networks.one_hot(labels, 4) for labels in (x.argmax(1, keepdim=True), y))
    metric = monai.metrics.DiceMetric(include_background=kind != "labels")
    metric(called, y)
    by_class = enumerate(metric.aggregate("mean_batch").tolist(), int(kind == "labels"))
    each = {f"dice_{number}": value for number, value in by_class if kind != "one mask"}
    return pytest.approx({"dice": metric.aggregate().item(), **each}, abs=1e-6)


def sites_of(simulate, tmp_path, parts):
    for node, arrays in parts.items():
        np.savez(tmp_path / node, **arrays)
    return simulate({node: tmp_path / f"{node}.npz" for node in parts}).search()


@pytest.mark.parametrize("kind", ["labels", "one mask", "nested masks"])
def test_dice_equals_monais_for_each_class_overall_and_by_site(simulate, tmp_path, kind):
    parts = {node: scans(rows, seed, kind) for seed, (node, rows) in enumerate({"a": 20, "b": 45, "c": 30}.items())}
    cohort = sites_of(simulate, tmp_path, parts)
    found = Experiment(Segmenting(), cohort, batch_size=7).evaluate("dice", on=cohort)
    assert found.overall == in_monai(parts.values(), kind)
    assert found.by_node == {node: in_monai([part], kind) for node, part in parts.items()}
    assert found.interval("dice")[0] < found.overall["dice"] < found.interval("dice")[1]
    hidden = Experiment(Segmenting(), cohort, secure=True).evaluate("dice", on=cohort)
    assert hidden.overall == in_monai(parts.values(), kind) and not hidden.by_node


def test_a_class_of_few_patients_has_no_dice_by_site_and_if_rare_everywhere_none(simulate, tmp_path):
    parts = {node: scans(30, seed, "labels") for seed, node in enumerate("abc")}
    for part in parts.values():
        part["y"][3:][part["y"][3:] == 3] = 0
    cohort = sites_of(simulate, tmp_path, parts)
    found = Experiment(Segmenting(), cohort).evaluate("dice", on=cohort)
    assert found.overall == in_monai(parts.values(), "labels") and not found.by_node
    with pytest.raises(fedmq.PolicyError, match="A class has fewer"):
        Experiment(Segmenting(), cohort).evaluate("dice", on=cohort.only("a"))


def test_dice_counts_patients_in_any_order_and_is_withheld_where_few_differ(simulate, tmp_path):
    class Shuffling(Segmenting):
        def loader(self, dataset, batch_size, training):
            return torch.utils.data.DataLoader(dataset, batch_size, shuffle=True)

    part = scans(200, 0, "labels") | {"who": np.arange(200) // 10}
    part["x"][1:, 1] = -99
    np.savez(tmp_path / "found once", **part)
    part["y"][10:][part["y"][10:] == 3] = 0
    np.savez(tmp_path / "one patient", **part)
    cohort = simulate({"a": tmp_path / "found once.npz", "b": tmp_path / "one patient.npz"}, id="who").search()
    found = Experiment(Shuffling(), cohort).evaluate("dice", on=cohort.only("a"))
    assert np.isnan([found.overall["dice"], found.overall["dice_1"]]).all() and found.overall["dice_2"] > 0.3
    with pytest.raises(fedmq.PolicyError, match="A class has fewer"):
        Experiment(Shuffling(), cohort).evaluate("dice", on=cohort.only("b"))


def test_what_scores_mean_does_not_depend_on_their_values():
    class Squashing(Scoring):
        def predict(self, model, batch):
            return model(batch[0].double().float()), batch[1]

        def loss(self, model, batch):
            return functional.binary_cross_entropy(model(batch[0])[:, 0].sigmoid(), batch[1])

    model = nn.Linear(1, 1)
    model.weight.data[:], model.bias.data[:] = 1, 0
    for logit in (-3.0, 0.659046):  # The second equals its own sigmoid.
        assert meaning(Squashing(), model, (torch.tensor([[logit]]), torch.ones(1))).kind == "logits"


def test_arrays_of_another_shape_on_one_node_are_named(simulate, tmp_path):
    parts = {
        node: {"x": np.ones((20, *shape)), "y": np.arange(20) % 2} for node, shape in (("a", (2, 3)), ("b", (3, 2)))
    }
    with pytest.raises(DataError, match=r"b: .*'x' has the shape \(3, 2\) here, and \(2, 3\)"):
        Experiment(Segmenting(), sites_of(simulate, tmp_path, parts)).run(1)
