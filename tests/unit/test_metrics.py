import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as oracle

from fedmq.shared import metrics

CLASSIFICATION = ("accuracy", "precision", "recall", "specificity", "f1", "auc", "average_precision")


def federated(names, scores, targets):
    cuts = [len(targets) // 7, len(targets) // 2]
    tallies = [
        metrics.of_scores(names, *part) for part in zip(np.split(scores, cuts), np.split(targets, cuts), strict=True)
    ]
    everyone = metrics.pooled(tallies)
    return {name: metrics.compute(name, everyone, everyone) for name in names}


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
    only_ones = metrics.of_scores(["auc", "specificity"], np.array([-1.0, -2, 3]), np.array([1, 1, 1]))
    everyone = metrics.pooled([only_ones, metrics.of_scores(["auc", "specificity"], np.array([1.0]), np.array([2]))])
    assert np.isnan(metrics.compute("auc", only_ones, everyone))
    assert metrics.compute("specificity", only_ones, everyone) == pytest.approx(2 / 3)
