import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lifelines.utils import concordance_index
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics as oracle
from statsmodels.stats.proportion import proportion_confint

import fedmq
from fedmq.shared.algorithms.evaluation import evaluate
from fedmq.shared.algorithms.metrics import Predictions
from fedmq.shared.algorithms.plan_step import Measured
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.serde.messages import Labels, Side
from support.local_nodes import LocalNodes

CLASSIFICATION = ("accuracy", "precision", "recall", "specificity", "f1", "auc", "average_precision")


class Site:
    """A node's rows, as its plan's worker gives them to a step."""

    side, text_targets = Side.EVERY, ()

    def __init__(self, scores, targets):
        self.patients, self._predictions = Patients.of(np.arange(len(scores))), Predictions(scores, targets)

    def measured(self, names):
        return Measured(self._predictions, {})


def evaluated(names, sites, secure, positive=None):
    clear = LocalNodes(sites, secure=False, min_rows=1, min_cell=5 if len(sites) > 2 else 1)
    nodes = LocalNodes(sites, secure=True) if secure else clear
    return evaluate(nodes, None if secure else clear, names, Labels(), positive)


def federated(names, scores, targets, secure=True, positive=None):
    cuts = [len(targets) // 7, len(targets) // 2]
    sites = [Site(*part) for part in zip(np.split(scores, cuts), np.split(targets, cuts), strict=True)]
    return evaluated(names, sites, secure, positive).overall


def agree(found, expected):
    for name, value in expected.items():
        assert found[name] == pytest.approx(value, abs=0.002 if name in ("auc", "average_precision") else 1e-12), name


@settings(max_examples=40)
@given(
    st.integers(0, 10**6), st.sampled_from([(0, 1), (-1, 1), (1, 2)]), st.sampled_from([1e-4, 1, 300]), st.booleans()
)
def test_binary_metrics_equal_scikit_learns(seed, labels, scale, sort):
    rng = np.random.default_rng(seed)
    positive = rng.random(1000) < 0.3
    positive = np.sort(positive) if sort else positive  # Then some nodes have one class only.
    scores = scale * (rng.normal(size=1000) + positive - 0.5)
    expected = {
        "accuracy": oracle.accuracy_score(positive, scores > 0),
        "precision": oracle.precision_score(positive, scores > 0),
        "recall": oracle.recall_score(positive, scores > 0),
        "specificity": oracle.recall_score(positive, scores > 0, pos_label=False),
        "f1": oracle.f1_score(positive, scores > 0),
        "auc": oracle.roc_auc_score(positive, scores),
        "average_precision": oracle.average_precision_score(positive, scores),
    }
    agree(federated(CLASSIFICATION, scores, np.array(labels)[positive.astype(int)]), expected)
    agree(federated(CLASSIFICATION, np.column_stack([-scores / 2, scores / 2]), positive), expected)


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.integers(3, 6))
def test_multiclass_metrics_equal_scikit_learns(seed, classes):
    rng = np.random.default_rng(seed)
    y = np.sort(rng.integers(classes, size=900))
    logits = rng.normal(size=(900, classes)) + np.eye(classes)[y] - 9 * np.eye(classes)[0] * (seed % 2)
    predicted, chances = logits.argmax(1), softmax(logits, axis=1)
    macro = {"average": "macro", "zero_division": 0}
    matrices = oracle.multilabel_confusion_matrix(y, predicted)
    expected = {
        "accuracy": oracle.accuracy_score(y, predicted),
        "precision": oracle.precision_score(y, predicted, **macro),
        "recall": oracle.recall_score(y, predicted, **macro),
        "specificity": np.mean(matrices[:, 0, 0] / matrices[:, 0].sum(1)),
        "f1": oracle.f1_score(y, predicted, **macro),
        "auc": oracle.roc_auc_score(y, chances, multi_class="ovr"),
        "average_precision": oracle.average_precision_score(np.eye(classes)[y], chances),
    }
    agree(federated(CLASSIFICATION, logits, y), expected)


@pytest.mark.parametrize("shape", [(200,), (200, 1), (200, 3)])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_regression_metrics_equal_scikit_learns(shape, offset):
    rng = np.random.default_rng(0)
    y = offset + rng.normal(size=shape)
    predicted = y + rng.normal(size=shape) / 2
    assert federated(("mse", "mae", "r2"), predicted, y) == {
        "mse": pytest.approx(oracle.mean_squared_error(y, predicted)),
        "mae": pytest.approx(oracle.mean_absolute_error(y, predicted)),
        "r2": pytest.approx(oracle.r2_score(y, predicted)),
    }


def test_a_node_with_one_class_has_no_auc_and_the_cohorts_positive_label():
    sites = [Site(np.array([-1.0, -2, 3]), np.array([1, 1, 1])), Site(np.array([1.0]), np.array([2]))]
    only_ones = evaluated(["auc", "specificity"], sites, secure=False).by_node["0"]
    assert np.isnan(only_ones["auc"])
    assert only_ones["specificity"] == pytest.approx(2 / 3)


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.sampled_from([900, 3000]), st.sampled_from([None, 0]))
def test_in_the_clear_the_auc_comes_from_sketches_and_is_as_close(seed, rows, digits):
    rng = np.random.default_rng(seed)
    positive = rng.random(rows) < 0.4
    scores = rng.normal(size=rows) + positive + np.arange(rows) / rows
    scores = scores if digits is None else scores.round(digits)
    found = federated(["auc", "average_precision"], scores, positive, secure=False)
    assert found["auc"] == pytest.approx(oracle.roc_auc_score(positive, scores), abs=0.002)
    assert found["average_precision"] == pytest.approx(oracle.average_precision_score(positive, scores), abs=0.002)


@pytest.mark.parametrize(("rows", "bound"), [(60, 0.02), (180, 0.003), (600, 0.0004)])
def test_the_auc_is_within_the_bounds_that_the_manual_gives(rows, bound):
    for seed in range(100):
        rng = np.random.default_rng(seed)
        positive = rng.random(rows) < 0.4
        scores = rng.normal(size=rows) + 1.5 * positive + np.arange(rows) / rows
        sites = [Site(*part) for part in zip(np.split(scores, 2), np.split(positive, 2), strict=True)]
        for secure, error in ((False, bound), (True, 0.0002)):
            found = evaluate(LocalNodes(sites, secure), None, ["auc"], Labels(), None).overall["auc"]
            assert found == pytest.approx(oracle.roc_auc_score(positive, scores), abs=error)


@pytest.mark.parametrize("labels", [(0, 1), (2, 4)])
def test_the_smaller_label_can_be_the_positive_one(labels):
    rng = np.random.default_rng(0)
    larger = rng.random(500) < 0.7
    scores, y = rng.normal(size=500) + larger - 0.5, np.array(labels)[larger.astype(int)]
    expected = {
        "recall": oracle.recall_score(~larger, scores <= 0),
        "precision": oracle.precision_score(~larger, scores <= 0),
        "auc": oracle.roc_auc_score(larger, scores),
        "average_precision": oracle.average_precision_score(~larger, -scores),
    }
    agree(federated(list(expected), scores, y, positive=labels[0]), expected)
    pytest.raises(fedmq.ConfigError, federated, ["recall"], scores, y, positive=7).match("one of the labels")


def test_three_labels_are_refused_though_no_site_has_more_than_two():
    sites = [Site(np.arange(20.0), np.tile(pair, 10)) for pair in ([0, 1], [1, 2], [0, 1])]
    pytest.raises(fedmq.DataError, evaluated, ["accuracy"], sites, secure=True).match("at most two labels")


@pytest.mark.parametrize("labels", [2, 4])
@pytest.mark.parametrize("secure", [False, True])
def test_multilabel_metrics_equal_scikit_learns(labels, secure):
    rng = np.random.default_rng(labels)
    y = (rng.random((1200, labels)) < 0.4).astype(int)
    logits = rng.normal(size=y.shape) + y - 0.6
    expected = {
        "accuracy": oracle.accuracy_score(y, logits > 0),
        "f1": oracle.f1_score(y, logits > 0, average="macro"),
        "auc": oracle.roc_auc_score(y, logits),
        "brier": oracle.brier_score_loss(y.ravel(), expit(logits).ravel()),
    }
    agree(federated(list(expected), logits, y, secure), expected)
    one_hot = np.eye(labels)[rng.integers(labels, size=1200)]
    pytest.raises(fedmq.PlanError, federated, ["accuracy"], logits, one_hot, secure).match("exactly one of the labels")


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([200, 3000]), st.sampled_from([0, 1, 9]), st.sampled_from([0, 9]))
def test_the_pooled_c_index_is_within_the_error_that_it_states(seed, rows, time_digits, risk_digits):
    rng = np.random.default_rng(seed)
    risks, died = rng.normal(size=rows).round(risk_digits), rng.random(rows) < 0.6
    targets = np.column_stack([rng.exponential(9 * np.exp(-risks)).round(time_digits), died])
    found = evaluated(["c_index"], [Site(risks[at::3], targets[at::3]) for at in range(3)], secure=True)
    error = found.errors.get("c_index", 0)
    assert abs(found.overall["c_index"] - concordance_index(targets[:, 0], -risks, died)) <= error + 1e-12 < 0.005


def test_the_intervals_of_a_share_and_of_an_average_loss():
    rng = np.random.default_rng(0)
    y = rng.random(400) < 0.4
    logits = rng.normal(size=400) + y
    found = evaluated(["recall", "brier", "f1"], [Site(logits, y)], secure=False)
    assert found.interval("recall") == pytest.approx(
        proportion_confint((logits[y] > 0).sum(), y.sum(), method="wilson")
    )
    losses = (expit(logits) - y) ** 2
    assert found.interval("brier") == pytest.approx(stats.norm.interval(0.95, losses.mean(), stats.sem(losses)))
    pytest.raises(fedmq.ConfigError, found.interval, "f1").match("recall, brier")


@pytest.mark.parametrize("secure", [True, False])
@pytest.mark.parametrize(("centre", "spread"), [(5, 1e-3), (-30, 1e-6), (0.3, 1e-10), (0, 1e-20), (1e6, 1e-3)])
def test_the_auc_holds_when_the_logits_lie_close_together(centre, spread, secure):
    rng = np.random.default_rng(0)
    positive = rng.random(2000) < 0.3
    scores = centre + spread * (rng.normal(size=2000) + positive)
    found = federated(["auc"], scores, positive, secure)["auc"]
    assert found == pytest.approx(oracle.roc_auc_score(positive, scores), abs=3e-4)
