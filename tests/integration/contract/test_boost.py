"""Boosted trees. They need a secure sum, so their contract is that the dealing makes no difference."""

import json
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn import metrics

from fedmq import ConfigError, DataError, Policy, PolicyError, simulation
from support.clinics import POOLED

FEATURES = ["age", "marker", "rare", "ward", "grade"]
TARGETS = {
    "died": (None, "binary:logistic", metrics.log_loss),
    "cause": (None, "multi:softprob", metrics.log_loss),
    "cost": (None, "reg:squarederror", metrics.mean_squared_error),
    "visits": ("poisson", "count:poisson", metrics.mean_poisson_deviance),
}


def patients(rows, seed):
    rng = np.random.default_rng(seed)
    age, marker, rare = rng.normal(60, 12, rows).round(), rng.lognormal(0, 1, rows), rng.random(rows) < 0.01
    ward, grade, gap = rng.integers(0, 8, rows), rng.choice([2, 5, 9], rows), rng.random(rows) < 0.15
    risk = np.sin(age / 8) + np.where(gap, 1, -np.log(marker) / 2) + np.isin(ward, (1, 4, 6)) + 3 * rare - (grade == 5)
    return pd.DataFrame(
        {
            "age": age,
            "marker": np.where(gap, np.nan, marker),
            "rare": rare,
            "ward": np.where(rng.random(rows) < 0.05, None, np.char.add("w", ward.astype(str))),
            "grade": grade,
            "died": (rng.random(rows) < expit(risk - 1)).astype(int),
            "cause": np.array(["cancer", "heart", "none"])[np.digitize(risk + rng.normal(size=rows), [0, 1])],
            "cost": 900 + 100 * (risk + rng.normal(size=rows)),
            "visits": rng.poisson(np.exp(risk / 2)),
            "w": rng.gamma(2, 1, rows),
        }
    )


TRAIN, TEST = patients(3000, 0), patients(6000, 1)


@pytest.fixture(scope="module")
def dealt(forks, tmp_path_factory):
    """The same rows, evenly on three nodes, and on four by their risk, one of which has three patients."""
    by_cost = TRAIN.sort_values("cost")
    skewed = [by_cost[:3], by_cost[3:200], by_cost[200:1200], by_cost[1200:]]
    nodes = {name: {"skewed": rows} for name, rows in zip("abcd", skewed, strict=True)}
    for number, name in enumerate("abc"):
        nodes[name] |= {"even": TRAIN[number::3], "test": TEST[number::3]}
    members = simulation.enrol(tmp_path_factory.mktemp("trees"), nodes, Policy())
    with simulation.in_memory(ExitStack(), *members, forks, 0) as opened:
        yield opened


def matrix(frame, **options):
    typed = frame[FEATURES].astype({"ward": "category", "grade": "category"})
    return xgboost.DMatrix(typed, enable_categorical=True, **options)


def saved(model, path):
    model.save(path)
    return path.read_text()


@pytest.mark.parametrize("target", TARGETS)
def test_it_is_as_good_as_xgboost_which_loads_it_and_the_dealing_makes_no_difference(dealt, target, tmp_path):
    objective, name, loss = TARGETS[target]
    options = {"trees": 15, "depth": 3, "rate": 0.3, "min_leaf": 5, "weights": "w", "categorical": "grade"}
    model, other = (
        dealt.search(tag).boost(target, FEATURES, objective=objective, **options) for tag in ("even", "skewed")
    )
    assert saved(model, tmp_path / "even.json") == saved(other, tmp_path / "skewed.json")

    predicted = model.predict(TEST)
    loaded = xgboost.Booster(model_file=tmp_path / "even.json")
    assert_allclose(predicted, loaded.predict(matrix(TEST)), rtol=1e-6, atol=1e-7)
    assert loaded.num_boosted_rounds() == 15
    contributions = loaded.predict(matrix(TEST[:50]), pred_contribs=True).sum(axis=-1)
    assert_allclose(contributions, loaded.predict(matrix(TEST[:50]), output_margin=True), rtol=1e-4, atol=1e-4)
    gains = pd.Series(loaded.get_score(importance_type="total_gain")).reindex(FEATURES).fillna(0)
    assert_allclose(model.importances, gains / gains.sum(), atol=1e-5)

    labels = TRAIN[target].astype("category").cat.codes if target == "cause" else TRAIN[target]
    parameters = {"objective": name, "max_depth": 3, "eta": 0.3, "max_bin": 64, "num_class": 3 * (target == "cause")}
    oracle = xgboost.train(parameters | {"nthread": 1}, matrix(TRAIN, label=labels, weight=TRAIN.w), 15)
    assert loss(TEST[target], predicted) < 1.015 * loss(TEST[target], oracle.predict(matrix(TEST)))


@pytest.mark.parametrize("target", TARGETS)
def test_on_the_same_bins_it_is_xgboosts_model(simulate, target):
    rows = TRAIN.assign(age=TRAIN.age.clip(40, 79) // 5, marker=TRAIN.marker.clip(0, 4).round())
    features, (objective, name, _) = ["age", "marker", "grade"], TARGETS[target]
    cohort = simulate({node: rows[at::3] for at, node in enumerate("abc")}).search()
    model = cohort.boost(target, features, trees=5, depth=2, rate=0.5, min_leaf=5, objective=objective, weights="w")
    labels = rows[target].astype("category").cat.codes if target == "cause" else rows[target]
    parameters = {"objective": name, "max_depth": 2, "eta": 0.5, "num_class": 3 * (target == "cause"), "nthread": 1}
    data = xgboost.DMatrix(rows[features], label=labels, weight=rows.w)
    assert_allclose(model.predict(rows), xgboost.train(parameters, data, 5).predict(data), rtol=2e-5)


def test_early_stopping_keeps_the_best_round_however_the_rows_are_dealt(dealt, tmp_path):
    options = {"trees": 200, "rate": 0.8, "holdout": 0.3, "patience": 3}
    model, other = (dealt.search(tag).boost("died", FEATURES, **options) for tag in ("even", "skewed"))
    assert model.losses == other.losses and len(model.losses) == model.trees + 3 < 30
    assert np.argmin(model.losses) + 1 == model.trees
    assert min(model.losses) == pytest.approx(metrics.log_loss(TEST.died, model.predict(TEST)), abs=0.04)
    trees = json.loads(saved(model, tmp_path / "trees.json"))["learner"]["gradient_booster"]["model"]["trees"]
    assert len(trees) == model.trees


def test_the_nodes_measure_it_and_derive_its_predictions(dealt):
    train, test = dealt.search("even"), dealt.search("test")
    died, cause, cost = (train.boost(target, FEATURES, trees=4, rate=0.5) for target in ("died", "cause", "cost"))
    found = died.evaluate("loss", "brier", "auc", on=test).overall
    assert found["loss"] == pytest.approx(metrics.log_loss(TEST.died, died.predict(TEST)))
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(TEST.died, died.predict(TEST)), abs=2e-3)
    found = cause.evaluate("accuracy", "loss", on=test.only("a")).overall
    assert found["accuracy"] == (cause.predict(TEST[::3]).idxmax(axis=1) == TEST.cause[::3]).mean()
    assert found["loss"] == pytest.approx(metrics.log_loss(TEST.cause[::3], cause.predict(TEST[::3])))
    assert cost.evaluate().overall["mse"] == pytest.approx(metrics.mean_squared_error(TRAIN.cost, cost.predict(TRAIN)))
    assert test.derive(risk=died).describe("risk").risk["mean"] == pytest.approx(died.predict(TEST).mean())
    with pytest.raises(ConfigError, match="3 numbers for each row"):
        test.derive(risk=cause)


def test_a_leaf_has_enough_patients_who_have_several_rows(federation, tmp_path):
    model = federation.search("dealt").boost("change", ["age", "w", "dose"], trees=3, depth=7, min_leaf=5)
    model.save(tmp_path / "trees.json")
    leaves = xgboost.Booster(model_file=tmp_path / "trees.json").predict(
        xgboost.DMatrix(POOLED[["age", "w", "dose"]]), pred_leaf=True
    )
    assert min(POOLED.groupby(own).patient.nunique().min() for own in leaves.T) in range(5, 10)


def test_rare_labels_count_as_missing_and_other_new_ones_are_refused(simulate):
    rows = TRAIN[:600].assign(drug=["unique", "é", *["é", "b"] * 299])
    rows.loc[:10, "cost"] = np.nan
    rows.loc[20, "drug"] = "unique"
    cohort = simulate({node: rows[at::3] for at, node in enumerate("abc")}).search()
    model = cohort.boost("cost", ["drug", "ward"], trees=2)
    assert model.categories["drug"] == ["b", "é"] and (model.rows, model.dropped) == (589, 11)
    assert model.predict(rows.assign(drug="other")).equals(model.predict(rows.assign(drug=None)))
    others, known = cohort.where("ward != 'w3'"), rows[rows.ward != "w3"].dropna(subset=["ward", "cost"])
    for fitted in (others.boost("cost", ["ward"], trees=1), others.glm(formula="cost ~ ward", family="gaussian")):
        pytest.raises(PolicyError, fitted.evaluate, on=cohort).match("a label of 'ward' that the model has not met")
        expected = ((fitted.predict(known) - known.cost) ** 2).mean()
        assert fitted.evaluate("mse", on=others).overall["mse"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(DataError, match="no label 'w9' of 'ward'"):
        model.predict(rows.assign(ward="w9"))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"secure": False}, PolicyError, "only in a secure sum"),
        ({"min_leaf": 4}, PolicyError, "no leaf of fewer than 5"),
        ({"target": "grade", "features": ["age"]}, ConfigError, "classes, counts or amounts"),
        ({"target": "cause", "objective": "binary"}, DataError, "3 values"),
        ({"target": "cause", "objective": "poisson"}, DataError, "is text"),
        ({"target": "cost", "positive": 1}, ConfigError, "binary target"),
        ({"features": ["age", "died"]}, ConfigError, "both the target and a feature"),
        ({"features": ["agee"]}, DataError, "Did you mean 'age'"),
        ({"categorical": ["cost"]}, ConfigError, "not among the features"),
        ({"objective": "ranking"}, ConfigError, "objective must be"),
        ({"depth": 2.5}, ConfigError, "depth must be"),
        ({"bins": 1000}, ConfigError, "bins must be"),
    ],
)
def test_what_it_refuses(dealt, arguments, error, words):
    with pytest.raises(error, match=words):
        dealt.search("even").boost(**{"target": "died", "features": FEATURES, "trees": 1} | arguments)


def test_a_column_that_single_precision_cannot_hold_is_refused_and_a_large_mean_costs_no_precision(dealt):
    cohort = dealt.search("even").derive(stamp="1e9 + w", large="1e6 + cost")
    for target, feature in [("stamp", "age"), ("cost", "stamp")]:
        with pytest.raises(DataError, match="'stamp' hardly varies"):
            cohort.boost(target, [feature])
    large, plain = (cohort.boost(target, ["age"], trees=2, holdout=0.3) for target in ("large", "cost"))
    assert_allclose(large.losses, plain.losses, rtol=1e-4)
