"""Trees and estimators on real nodes: what the owners must allow, what a changed client gets, and their use."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from fedmq import ConfigError, ConvergenceError, DataError, PolicyError, ProtocolError, SeparationError
from fedmq.shared.algorithms.affine import Affine
from fedmq.shared.algorithms.boost import Task, TreeHistograms, TreeLoss, _digest
from fedmq.shared.algorithms.design import Model
from fedmq.shared.algorithms.factors import Design, Factor, plain
from fedmq.shared.algorithms.forest import Feature, Forest, Tree, as_bits
from fedmq.shared.algorithms.logistic import SoftmaxStep
from fedmq.shared.algorithms.validation import evaluate
from support import FEATURES, hospitals, table
from support.commands import cli, offer
from support.exports import loaded, without_fedmq

NODES = ("lyon", "nice", "oslo")
POOLED = pd.concat(hospitals().values(), ignore_index=True)


@pytest.fixture
def lab(open_lab):
    """The dataset "data" allows train and stats, and "trees" only boost."""
    lab = open_lab(nodes=NODES)
    for node in NODES:
        offer(lab.homes[node].path, lab.folder / f"{node}.csv", "trees", allow="boost")
    return lab


def stump(above):
    """A forest that can part the patients with the highest `a` from the others, and its one split."""
    model = Forest("gaussian", Factor("value", "value"), [Feature("a", [float(POOLED.a.nlargest(above).min())])])
    return model, ((0, 0, as_bits(np.array([0, 0, 1], bool))),)


def task_of(model):
    return Task(model.as_json(), None, (10.0, 1.0), False)


def test_trees_need_their_own_use_and_a_secure_sum_of_pooled_counts(lab):
    federation = lab.connect()
    with pytest.raises(PolicyError, match="does not allow 'boost'"):
        federation.search("data").boost("y", FEATURES)
    model = (cohort := federation.search("trees")).boost("y", FEATURES, trees=3)
    assert roc_auc_score(POOLED.y, model.predict(POOLED)) > 0.85
    assert {event["command"].split()[0] for event in lab.events("lyon", "release")} == {"boost"}
    with pytest.raises(PolicyError, match="at least 3 nodes"):
        cohort.without("oslo").boost("y", FEATURES)
    step = TreeHistograms(task_of(stump(50)[0]), b"", [], [Tree()], [(0, 0)])
    with pytest.raises(PolicyError, match="only in a secure sum"):
        cohort.summing(secure=False).sum(step)
    with pytest.raises(PolicyError, match="only in a secure sum"):
        cohort.derive(a={"lyon": "b"}).summing().sum(step)
    lab.set_rules("nice", min_cell=30)
    with pytest.raises(PolicyError, match="no leaf of fewer than 30"):
        cohort.boost("y", FEATURES, trees=1)
    lab.set_rules("nice", min_cell=5)
    assert cohort.boost("y", FEATURES, trees=1).trees == 1
    lab.set_rules("nice", secure_thresholds=True)
    with pytest.raises(PolicyError, match="do not pool their counts"):
        federation.search("trees").boost("y", FEATURES)


def test_the_nodes_refuse_a_small_leaf_in_any_tree(lab):
    nodes = lab.connect().search("trees").summing()
    model, split = stump(5)
    [histogram] = nodes.sum(TreeHistograms(task_of(model), b"", [], [Tree(split)], [(0, 2)]))["found"]
    assert histogram[0, :, 2].tolist() == [0, 0, 5]
    model, split = stump(4)
    task, finished = task_of(model), [Tree(split, (0.0, 0.0, 100.0))]
    for trees, growing in (([], Tree(split)), (finished, Tree())):
        with pytest.raises(PolicyError, match="A leaf has fewer patients"):
            nodes.sum(TreeHistograms(task, b"", trees, [growing], [(0, len(growing.splits))]))
    nodes.sum(TreeLoss(task, b"", finished))  # It counts no leaves, so its margins must serve no histogram.
    found = nodes.sum(TreeHistograms(task, _digest(b"", finished), [], [Tree()], [(0, 0)]))
    assert found["lacking"] == 3


def test_a_node_that_lacks_the_trees_spoils_the_total(lab):
    nodes, (model, split) = lab.connect().search("trees").summing(), stump(50)
    task, finished = task_of(model), [Tree(split, (0.0, 0.0, 1.0))]
    nodes.sum(TreeHistograms(task, b"", finished, [Tree()], [(0, 0)]))
    later = TreeHistograms(task, _digest(b"", finished), [], [Tree()], [(0, 0)])
    assert nodes.sum(later)["found"][..., 2].sum() == len(POOLED)
    for node in ("nice", "oslo"):  # Another selection pushes theirs out.
        alone = lab.connect().search("trees").only(node)
        with pytest.raises(PolicyError):
            alone.summing().sum(later)
    found = nodes.sum(later)
    assert found["lacking"] == 2 and abs(found["found"]).min() > 2**40


def test_outside_a_study_the_predictions_of_trees_need_a_sum_that_could_grow_them(lab):
    federation = lab.connect()
    for node in NODES:
        offer(lab.homes[node].path, lab.folder / f"{node}.csv", "both", allow="stats,boost")
    model = federation.search("trees").boost("value", FEATURES, trees=3, min_leaf=10)
    assert set(model.evaluate(on=federation.search("both")).rows) == {"overall"}
    with pytest.raises(PolicyError, match="predictions of trees could single out"):
        model.evaluate(on=federation.search("both").only("lyon"))
    with pytest.raises(PolicyError, match="predictions of trees could single out"):
        federation.search("data").derive(risk=model).describe("risk")


@pytest.mark.parametrize(("family", "slope"), [("poisson", 700.0), ("gaussian", 1e308)])
def test_an_estimators_prediction_cannot_overflow_for_one_patient(family, slope):
    with pytest.raises(ProtocolError):
        Affine(family, Factor("y", "y"), ["a"], [0.0], [[slope]], [0.0])


def test_a_metric_that_bends_cannot_add_up_the_patients_beyond_a_limit(lab):
    nodes, highest = lab.cohort().summing(), POOLED.a.nlargest(2).mean()
    for limit in (highest, POOLED.a.median()):
        for levels, slopes in (([0, 1], [[1e6]]), ([0, 1, 2], [[0.0], [0.0], [1e6]])):
            family, outcome = "binomial" if len(levels) == 2 else "multinomial", Factor("y", "y", levels=levels)
            with pytest.raises(PolicyError, match="so extreme"):
                evaluate(nodes, Affine(family, outcome, ["a"], [limit], slopes, [0.0] * len(slopes)), "loss", None)
    line = Affine("gaussian", Factor("value", "value"), ["a"], [highest], [[1e6]], [0.0])
    with pytest.raises(PolicyError, match="above or below their prediction"):
        evaluate(nodes, line, "mae", None)
    honest = lab.cohort().model(lab.cohort().fit(LogisticRegression(), "y", FEATURES))
    assert honest.evaluate("loss").overall["loss"] == pytest.approx(log_loss(POOLED.y, honest.predict(POOLED)))


def test_an_estimators_step_refuses_coefficients_that_single_out_a_patient(lab):
    cohort = lab.cohort()
    model = Model(Design(plain("a"), [[(0, 0)], []]), Factor("y", "y", levels=[0, 1]))
    step = SoftmaxStep(model, np.zeros(2), np.ones(2), np.array([0, 0, 500, -500 * POOLED.a.max()]), np.ones(2))
    with pytest.raises(PolicyError, match="so extreme"):
        cohort.summing().sum(step)
    three = replace(model, outcome=Factor("y", "y", levels=[0, 1, 2]))
    with pytest.raises(PolicyError, match="so extreme"):  # The third class would have all of a half-space.
        cohort.summing().sum(replace(step, model=three, beta=np.array([0, 0, 0, 0, 1e7, 0]), class_weights=np.ones(3)))
    with pytest.raises(PolicyError, match="need a study"):
        cohort.fit(KMeans(2, init=np.eye(2)), features=["a", "b"])
    assert cohort.fit(LogisticRegression(), "y", FEATURES).score(POOLED[FEATURES], POOLED.y) > 0.8


@pytest.mark.parametrize(
    ("estimator", "target", "error", "words"),
    [
        (LogisticRegression(warm_start=True), "y", ConfigError, "warm_start=True cannot be honoured"),
        (LogisticRegression(solver="liblinear"), "kind", ConfigError, "solver='liblinear' cannot be honoured"),
        (LogisticRegression(l1_ratio=1, solver="lbfgs"), "y", ConfigError, "scikit-learn refuses.*lbfgs"),
        (LogisticRegression(C=-1), "y", ConfigError, "'C' parameter"),
        (LogisticRegression(class_weight={7: 2}), "y", ConfigError, "class_weight"),
        (LogisticRegression(max_iter=2), "y", ConvergenceError, "raise max_iter"),
        (LogisticRegression(C=np.inf), "positive", SeparationError, "grows without bound"),
        (LogisticRegression(), "value", DataError, "no set of classes"),
        (Lasso(precompute=np.eye(3)), "value", ConfigError, "precompute"),
        (Ridge(), "kind", DataError, "numbers are needed"),
        (Ridge(), "gappy", DataError, "dropna=True"),
        (Ridge(), None, ConfigError, "needs a `target`"),
        (PCA(), "y", ConfigError, "takes no `target`"),
        (PCA("mle"), None, ConfigError, "n_components='mle' cannot be honoured"),
        (PCA(4), None, ConfigError, "n_components=4"),
        (KMeans(2), None, ConfigError, r"init='k-means\+\+' cannot be honoured"),
        (KMeans(2, init=[[0, 0, 0], [99, 99, 99]]), None, DataError, "no patients"),
        (RandomForestClassifier(), "y", ConfigError, "`fit` takes LogisticRegression"),
        (make_pipeline(MinMaxScaler(), Ridge()), "value", ConfigError, "after a StandardScaler"),
        (Ridge, "value", ConfigError, "`fit` takes"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(sites, estimator, target, error, words):
    with pytest.raises(error, match=words):
        sites.search().fit(estimator, target, FEATURES)


def patients(rows, seed):
    frame = table(rows, seed)
    kind = np.array(["low", "middle", "high"])[np.digitize(frame.value, [-1, 1])]
    arm = np.where(frame.index % 3, "drug", "placebo")
    return frame.assign(kind=kind, arm=arm, positive=frame.a > 0, gappy=frame.value.where(frame.index % 5 > 0))


@pytest.fixture
def sites(simulate):
    return simulate({node: patients(150, seed) for seed, node in enumerate(NODES)})


NEW = patients(40, 9)


def test_exported_trees_take_raw_rows_without_fedmq(sites, tmp_path):
    cohort = sites.search().derive(both="a * b")
    model = cohort.boost("kind", ["both", "arm", "gappy"], trees=3)
    accuracy = model.evaluate("accuracy", on=cohort.only("oslo")).overall["accuracy"]
    model.export(tmp_path / "model", intended_use="A test.")
    code = "import sys; sys.path.insert(0, 'model'); import predict; scores = predict.load().predict(rows)"
    scores = without_fedmq(code, NEW[["a", "b", "arm", "gappy"]], tmp_path, needs=["pydantic", "duckdb"])
    assert_allclose(scores.drop(columns="prediction"), expected := model.predict(NEW.assign(both=NEW.a * NEW.b)))
    assert scores.prediction.equals(expected.idxmax(axis=1))
    card = (tmp_path / "model/MODEL_CARD.md").read_text()
    assert f"| `data at oslo` | 150 | `accuracy` | {accuracy:.4g} |" in card and "`both = a * b`" in card.replace(
        "with ", ""
    )
    assert {"pydantic", "duckdb"} < {
        line.partition("=")[0] for line in (tmp_path / "model/requirements.txt").read_text().split()
    }
    with pytest.raises(Exception, match="needs the column 'b'"):
        loaded(tmp_path / "model").predict(NEW.drop(columns="b"))


@pytest.mark.parametrize(
    ("estimator", "target", "method"),
    [
        (make_pipeline(StandardScaler(), LogisticRegression()), "kind", "predict_proba"),
        (LogisticRegression(), "y", "predict_proba"),
        (LinearRegression(fit_intercept=False), "value", "predict"),
        (make_pipeline(StandardScaler(), PCA(2, whiten=True)), None, "transform"),
        (make_pipeline(StandardScaler(), KMeans(3, init=np.eye(3))), None, "predict"),
    ],
    ids=["multinomial", "binomial", "linear", "components", "clusters"],
)
def test_an_estimator_scores_on_a_node_as_it_does_at_home(sites, estimator, target, method, tmp_path):
    cohort = sites.search()
    fitted = pickle.loads(pickle.dumps(cohort.fit(estimator, target, FEATURES)))
    assert set(cohort.model(fitted).deliver("model").values()) == {"delivered"}
    NEW[FEATURES[::-1]].to_csv(tmp_path / "new.csv", index=False)
    cli(
        "node",
        "model",
        "predict",
        "model",
        tmp_path / "new.csv",
        "--out",
        tmp_path / "out.csv",
        "--home",
        sites.homes["nice"],
    )
    scores = pd.read_csv(tmp_path / "out.csv").drop(columns=["row", *["prediction"] * (method == "predict_proba")])
    assert_allclose(scores.squeeze(), getattr(fitted, method)(NEW[FEATURES]), atol=1e-9)


def test_delivered_trees_need_no_approval_and_are_audited(lab, tmp_path):
    model = lab.connect().search("trees").boost("y", FEATURES, trees=3)
    assert model.deliver("risk", to="lyon") == {"lyon": "delivered"}
    NEW.to_csv(tmp_path / "new.csv", index=False)
    lab.owner("lyon", "model", "predict", "risk", tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    assert_allclose(pd.read_csv(tmp_path / "out.csv").probability_1, model.predict(NEW))
    lab.owner("lyon", "model", "export", "risk", tmp_path / "folder")
    assert_allclose(loaded(tmp_path / "folder").predict(NEW).probability_1, model.predict(NEW))
    assert not lab.listing("lyon", "plan", "list") and len(lab.events("lyon", "prediction")) == 1
    copy = pickle.loads(pickle.dumps(model))
    assert copy.predict(NEW).equals(model.predict(NEW))
    with pytest.raises(ConfigError, match="not connected"):
        copy.deliver("risk")


def test_only_an_estimator_as_it_was_fitted_gets_a_card(sites):
    cohort = sites.search()
    fitted = cohort.fit(LogisticRegression(), "y", FEATURES)
    pooled = pd.concat(patients(150, seed) for seed in range(3))
    chances = fitted.predict_proba(pooled[FEATURES])[:, 1]
    assert cohort.model(fitted).evaluate("brier").overall["brier"] == pytest.approx(((chances - pooled.y) ** 2).mean())
    assert cohort.derive(risk=cohort.model(fitted)).describe("risk").risk["mean"] == pytest.approx(chances.mean())
    with pytest.raises(ConfigError, match="changed or fitted again"):
        cohort.model(fitted.fit(NEW[FEATURES], NEW.y))
    with pytest.raises(ConfigError, match="no estimator that `cohort.fit` has given"):
        cohort.model(Ridge().fit(NEW[FEATURES], NEW.y))


def test_a_study_keeps_trees_and_no_histograms_and_more_trees_go_on_from_them(sites, tmp_path):
    def histograms():
        audit = json.loads(cli("node", "audit", "show", "--json", "--home", sites.homes["lyon"]))
        return sum(entry.get("command") == "boost tree-histograms" for entry in audit)

    cohort = sites.search().study(tmp_path / "study", title="Trees")
    cohort.boost("y", FEATURES, trees=4, depth=1)
    before = histograms()
    longer = cohort.boost("y", FEATURES, trees=5, depth=1)
    assert 0 < histograms() - before <= 2
    assert longer.predict(NEW).equals(sites.search().boost("y", FEATURES, trees=5, depth=1).predict(NEW))
    assert not any(b"tree-histograms" in path.read_bytes() for path in (tmp_path / "study/totals").iterdir())
    cli("study", "report", tmp_path / "study")
    assert "importance" in next((tmp_path / "study").glob("*.html")).read_text()


def test_a_model_is_not_used_on_the_namesake_of_a_column_that_was_derived_for_it(sites):
    raw = sites.search()
    scaled = raw.derive(a="a * 10")
    for model in (scaled.boost("y", ["a"], trees=1), scaled.glm("y", ["a"])):
        with pytest.raises(DataError, match=r"a cohort with a = a \* 10"):
            model.evaluate("brier", on=raw)
        with pytest.raises(DataError, match=r"a cohort with a = a \* 10"):
            raw.derive(risk=model)
        assert raw.derive(a="a * 10", risk=model).count() == 450
