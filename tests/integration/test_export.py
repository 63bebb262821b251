"""The model that is saved or exported is the one that was measured, and takes raw rows."""

import re
import stat

import joblib
import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn import metrics
from sklearn.linear_model import SGDClassifier, SGDRegressor
from sklearn.pipeline import Pipeline
from torch import nn

import fedmq
from fedmq import ConfigError, PlanError
from fedmq.optim import Optimizer
from support import FEATURES, hospitals
from support.commands import cli
from support.exports import loaded, without_fedmq
from support.plans import Linear, Logistic
from support.ward import INPUTS, ByHand, Mlp, Sgd, patients, preprocessor, wards


@pytest.fixture
def ward(simulate):
    return simulate(wards(), id="patient").search("data")


def trained(plan, cohort, rounds=3, **settings):
    experiment = fedmq.Experiment(plan, cohort, **settings)
    experiment.run(rounds, progress=False)
    return experiment


def exported(experiment, folder):
    experiment.export(folder / "model")
    return loaded(folder / "model")


@pytest.mark.parametrize("plan", [Mlp(), Sgd()], ids=["torch", "sklearn"])
def test_an_export_scores_raw_rows_without_fedmq_as_the_nodes_measured_them(ward, tmp_path, plan):
    experiment, pooled = trained(plan, ward, preprocess=preprocessor()), pd.concat(wards().values())
    measured = experiment.evaluate("accuracy", "brier", on=ward, positive="died").overall
    experiment.export(tmp_path)
    [code] = re.findall(r"```python\n(.*?)```", (tmp_path / "MODEL_CARD.md").read_text(), re.DOTALL)
    scores = without_fedmq(code, pooled[INPUTS[::-1]].assign(name="unread"), tmp_path)
    assert list(scores) == ["prediction", "probability_alive", "probability_died"]
    assert metrics.accuracy_score(pooled.outcome, scores.prediction) == pytest.approx(measured["accuracy"])
    brier = metrics.brier_score_loss(pooled.outcome == "died", scores.probability_died)
    assert brier == pytest.approx(measured["brier"], abs=1e-6) and measured["accuracy"] > 0.8
    required = {line.partition("==")[0] for line in (tmp_path / "requirements.txt").read_text().split()}
    own = {"torch"} if plan.framework == "torch" else {"scikit-learn", "scipy", "joblib"}
    assert required == {"numpy", "pandas", "safetensors", *own}


def test_a_saved_estimator_is_a_pipeline_that_loads_without_fedmq(ward, tmp_path):
    experiment, pooled = trained(Sgd(), ward, preprocess=preprocessor()), pd.concat(wards().values())
    experiment.save(tmp_path / "model.joblib")
    assert isinstance(joblib.load(tmp_path / "model.joblib"), Pipeline)
    code = "import joblib\nscores = pd.DataFrame(joblib.load('model.joblib').predict_proba(rows))"
    scores = without_fedmq(code, pooled[INPUTS[::-1]], tmp_path)
    prepared = experiment.preprocess.transform(pooled[INPUTS])
    np.testing.assert_allclose(scores, experiment.model().predict_proba(prepared.to_numpy()), atol=1e-12)


class Chosen(fedmq.SklearnPlan):
    def model(self):
        return SGDRegressor(learning_rate="constant", eta0=0.1)

    def data(self, source):
        frame = source.frame()
        return frame[["arm_placebo", "grade_3", "grade_1", "height"]], source.arrays("age", ["height"])[1]


def test_a_pipeline_has_the_plans_own_choice_of_columns_and_the_outcomes_own_units(simulate, tmp_path):
    rng = np.random.default_rng(0)
    table = patients(200, 3).assign(grade=rng.choice([1, 2, 3, np.nan], 200), height=rng.normal(170, 9, 200))
    table.loc[::9, "arm"] = None
    table["age"] = 40 + (table.height - 170) + 10 * (table.grade == 3)
    preprocess = fedmq.Preprocessor(["height", "age"], ["arm", "grade"], impute={"arm": "unknown"})
    experiment = trained(Chosen(), simulate({"lyon": table}, id="patient").search("data"), 60, preprocess=preprocess)
    experiment.save(tmp_path / "model.joblib")
    new = table.drop(columns="age")
    np.testing.assert_allclose(joblib.load(tmp_path / "model.joblib").predict(new), table.age, atol=0.3)
    np.testing.assert_allclose(exported(experiment, tmp_path).predict(new).prediction, table.age, atol=0.3)
    with pytest.raises(ValueError, match="unknown categories"):
        joblib.load(tmp_path / "model.joblib").predict(new.assign(arm="surgery"))


def test_an_estimator_without_preprocessing_knows_its_columns(cohort, tmp_path):
    trained(Logistic(), cohort).save(tmp_path / "model.joblib")
    estimator, table = joblib.load(tmp_path / "model.joblib"), hospitals()["lyon"]
    assert estimator.coef_.shape == (1, 3) and estimator.score(table[FEATURES], table.y) > 0.75
    with pytest.raises(ValueError, match="same order"):
        estimator.predict(table[FEATURES[::-1]])


class Clipped(Logistic):
    def data(self, source):
        x, y = source.arrays("y", FEATURES)
        return x.clip(-500, 500), y


class Scaled(Logistic):
    def data(self, source):
        x, y = source.arrays("y", FEATURES)
        return 10 * x - 3, y


@pytest.mark.parametrize("plan", [Clipped(), Scaled()], ids=["clipped", "scaled"])
def test_features_of_the_plans_own_are_not_saved_but_are_exported(cohort, tmp_path, plan):
    experiment, pooled = trained(plan, cohort), pd.concat(hospitals().values())
    with pytest.raises(ConfigError, match=r"features of its own.*experiment\.export"):
        experiment.save(tmp_path / "model.joblib")
    predicted = exported(experiment, tmp_path).predict(pooled[FEATURES]).prediction
    assert (predicted == pooled.y).mean() == pytest.approx(
        experiment.evaluate("accuracy", on=cohort).overall["accuracy"]
    )


def test_derived_columns_are_made_for_new_rows(cohort, tmp_path):
    prepared = cohort.derive(a="a * 10 + b", y="value > 1").where("c > 0")
    experiment, pooled = trained(Logistic(), prepared), pd.concat(hospitals().values())
    with pytest.raises(ConfigError, match="derives the feature 'a'"):
        experiment.save(tmp_path / "model.joblib")
    model, x = exported(experiment, tmp_path), pooled[FEATURES].assign(a=pooled.a * 10 + pooled.b).to_numpy()
    np.testing.assert_allclose(model.predict(pooled[FEATURES]).iloc[:, 1:], experiment.model().predict_proba(x))
    with pytest.raises(Exception, match="needs the column 'b'"):
        model.predict(pooled[["a", "c"]])
    assert "`where c > 0`" in (tmp_path / "model" / "MODEL_CARD.md").read_text()


def test_what_is_wrong_with_new_rows_is_named(ward, tmp_path):
    model, new = exported(trained(Mlp(), ward, preprocess=preprocessor()), tmp_path), patients(9, 5)[INPUTS]
    for rows, message in (
        (new.drop(columns="age"), "needs the column 'age'"),
        (new.drop(columns="sodium"), "needs the column 'sodium'"),
        (new.assign(arm=[*new.arm[:-1], "surgery"]), "In row 9, 'arm' is 'surgery', which the model does not know"),
        (new.assign(age=[50, None, *new.age[2:]]), "Row 2 has no value in 'age'"),
        (new.assign(age=[50, 60, "old", *new.age[3:]]), "In row 3, 'age' is 'old'"),
        (new.assign(sodium=np.inf), "In row 1, 'sodium' is 'inf'"),
        (new[:0], "no rows"),
    ):
        with pytest.raises(Exception, match=message):
            model.predict(rows)
    expected = model.predict(new)
    respelled = new.rename(columns=str.upper).assign(ARM=new.arm.str.title(), outcome=[None, "?", *["died"] * 7])
    pd.testing.assert_frame_equal(model.predict(respelled), expected)
    pd.testing.assert_frame_equal(model.predict(new[:1].assign(sodium=None)), expected[:1], atol=1e-6)


def test_a_plan_that_takes_a_frame_gets_only_what_it_needs(ward, tmp_path):
    experiment, new = trained(ByHand(), ward), patients(30, 5)
    model = exported(experiment, tmp_path)
    x = torch.tensor(np.column_stack([new.age > 65, new.arm == "placebo"]), dtype=torch.float32)
    expected = experiment.model()(x).sigmoid().detach()[:, 0]
    for rows in (new, new[["arm", "age"]]):
        np.testing.assert_allclose(model.predict(rows).probability_died, expected, atol=1e-6)
    for needed, other in (("age", "arm"), ("arm", "age")):
        with pytest.raises(Exception, match=f"needs the column '{needed}', which"):
            model.predict(new[[other]][:1])


class Centred(Logistic):
    def data(self, source):
        x, y = source.arrays("y", FEATURES)
        return x - x.mean(axis=0), y


class CentredInTraining(Logistic):
    centre = 0.0

    def data(self, source):
        x, y = source.arrays("y", FEATURES)
        if source.training:
            self.centre = x.mean(axis=0)
        return x - self.centre, y


class Sorted(Logistic):
    def data(self, source):
        frame = source.frame().sort_values("a")
        return frame[FEATURES], frame.y


class Shifted(Linear):
    shift = 0.0

    def loss(self, model, batch):
        self.shift = batch[1].mean().item()
        return super().loss(model, batch)

    def predict(self, model, batch):
        return model(batch[0]) + self.shift, batch[1]


@pytest.mark.parametrize(
    "plan", [Centred(), CentredInTraining(), Sorted(), Shifted()], ids=lambda plan: type(plan).__name__
)
def test_a_plan_whose_scores_depend_on_other_patients_is_refused(cohort, tmp_path, plan):
    experiment = trained(plan, cohort, 1)
    for use in (lambda: experiment.export(tmp_path / "model"), lambda: experiment.deliver("model")):
        with pytest.raises(PlanError, match="train again"):
            use()
    assert not (tmp_path / "model").exists()


class Flipped(Mlp):
    def data(self, source):
        x, y = source.tensors("outcome").tensors
        return torch.utils.data.TensorDataset(x, 1 - y)


class FlippedInTheLoss(Mlp):
    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), 1 - batch[1])


@pytest.mark.parametrize("plan", [Flipped(), FlippedInTheLoss()], ids=["in data", "in the loss"])
def test_classes_that_the_plan_recodes_are_not_given_the_columns_labels(ward, tmp_path, plan):
    model = exported(trained(plan, ward, 1, preprocess=preprocessor()), tmp_path)
    assert list(model.predict(patients(1, 5))) == ["prediction", "probability_class_0", "probability_class_1"]


class OneOfThree(fedmq.TorchPlan):
    def model(self):
        return nn.Linear(2, 1)

    def loss(self, model, batch):
        return nn.functional.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1])

    def data(self, source):
        frame = source.frame().replace({"unknown": None})
        parts = (frame[["age", "age"]] / 50, frame.arm == "placebo")
        return torch.utils.data.TensorDataset(*(torch.tensor(part.to_numpy("float32")) for part in parts))


def test_a_label_that_the_plan_sets_against_the_rest_names_its_classes(ward, tmp_path):
    scores = exported(trained(OneOfThree(), ward, 1), tmp_path).predict(patients(3, 5)[["age"]])
    assert list(scores) == ["prediction", "probability_not placebo", "probability_placebo"]


class OneAndTwo(Mlp):
    def model(self):
        return nn.Linear(3, 1)

    def data(self, source):
        x, y = source.tensors("y", FEATURES).tensors
        return torch.utils.data.TensorDataset(x, (y - 1).float())

    def loss(self, model, batch):
        return nn.functional.binary_cross_entropy_with_logits(model(batch[0]).squeeze(), batch[1])

    def predict(self, model, batch):
        return model(batch[0]).squeeze(), batch[1]


def test_classes_that_are_coded_from_one_keep_their_codes(simulate, tmp_path):
    table = hospitals()["nice"].eval("y = y + 1")
    model = exported(trained(OneAndTwo(), simulate({"nice": table}).search("data"), 5), tmp_path)
    assert (model.predict(table[FEATURES]).prediction == table.y).mean() > 0.8
    assert list(model.predict(table[FEATURES][:1])) == ["prediction", "probability_1", "probability_2"]


class TwoOutcomes(fedmq.TorchPlan):
    lr: float = 0.3

    def model(self):
        return nn.Linear(1, 2)

    def data(self, source):
        frame = source.frame()
        parts = (torch.tensor(frame[names].to_numpy("float32")) for names in (["a"], ["cost", "days"]))
        return torch.utils.data.TensorDataset(*parts)

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])


def test_each_standardised_outcome_has_its_name_and_its_units(simulate, tmp_path):
    table = hospitals()["nice"][["a"]].eval("days = 20 + 3 * a").eval("cost = 5000 - 900 * a")
    cohort, preprocess = simulate({"nice": table}).search("data"), fedmq.Preprocessor(["a", "days", "cost"])
    scores = exported(trained(TwoOutcomes(), cohort, 12, preprocess=preprocess), tmp_path).predict(table[["a"]])
    np.testing.assert_allclose(scores[["prediction_days", "prediction_cost"]], table[["days", "cost"]], rtol=1e-3)


class Idioms(Sgd):
    idiom: int = 0

    def data(self, source):
        frame = source.frame().drop(columns="patient")
        features = [
            lambda: (frame.age > 70) & (frame.sodium > 141),
            lambda: frame.age.between(50, 60),
            lambda: frame.arm.map({label[::-1]: 1 for label in ("gurd",)}).fillna(0),
            lambda: frame.arm.astype("category").cat.codes,
            lambda: frame.age / frame.age.max(),
            lambda: frame.sodium.fillna(frame.sodium.median()),
            lambda: pd.get_dummies(frame[["arm"]], drop_first=True).reindex(columns=["arm_placebo"], fill_value=0),
        ]
        return np.column_stack([features[self.idiom]()]), [["alive", "died"].index(one) for one in frame.outcome]


@pytest.mark.parametrize(("idiom", "needed"), [(0, ["age", "sodium"]), (1, ["age"]), (2, ["arm"])])
def test_a_column_that_the_plan_reads_is_needed_whatever_its_stand_in_gives(ward, tmp_path, idiom, needed):
    model, new = exported(trained(Idioms(idiom=idiom), ward, 1), tmp_path), patients(30, 5)
    expected = model.predict(new)
    pd.testing.assert_frame_equal(model.predict(new[needed]), expected)
    pd.testing.assert_frame_equal(model.predict(new.assign(outcome=["pending", None, "died"] * 10)), expected)
    with pytest.raises(Exception, match=f"needs the column {', '.join(map(repr, needed))}, which"):
        model.predict(new.drop(columns=needed))


@pytest.mark.parametrize("idiom", [3, 4, 5, 6])
def test_codes_scales_and_fillings_that_come_from_the_rows_are_refused(ward, tmp_path, idiom):
    with pytest.raises(PlanError, match="another score among other rows"):
        trained(Idioms(idiom=idiom), ward, 1).export(tmp_path)


def admissions(rows):
    rng = np.random.default_rng(0)
    return patients(rows, 5).assign(
        icd=rng.choice(["I21.0", "I25.1", "J18.9"], rows),
        admitted=pd.Timestamp("2018-01-01") + pd.to_timedelta(rng.integers(0, 1800, rows), "D"),
        grade=rng.integers(1, 4, rows),
        dead=rng.integers(0, 2, rows),
        relapsed=rng.random(rows) < 0.5,
    )


class Written(Mlp):
    feature: int = 0
    outcome: int = 0

    def model(self):
        return nn.Linear(2, 2)

    def data(self, source):
        rows = source.frame().sort_index().drop(columns="patient").copy()
        features = [
            lambda: rows.age > 60,
            lambda: rows.icd.str.match("I2[0-5]", na=False),
            lambda: rows.icd.fillna("").str.contains("^I21|^I25"),
            lambda: rows.admitted.dt.year == 2020,
            lambda: pd.to_datetime(rows.admitted, errors="coerce").between("2020-01-01", "2020-12-31"),
            lambda: rows.admitted.notna(),
            lambda: rows.apply(lambda row: row["icd"][:2] == "I" + "2", axis=1),
            lambda: rows.grade % 7 == 5,
        ]
        outcomes = [
            lambda: rows.dead,
            lambda: rows.relapsed,
            lambda: rows.grade == 2,
            lambda: rows.grade >= 2,
            lambda: rows.grade.map({1: 0, 2: 1, 9: 1}).fillna(1),
            lambda: (rows.dead == 1) | (rows.grade > 2),
            lambda: (rows.outcome == "died") | (rows.grade > 2),
            lambda: (rows.outcome == "died") & (rows.arm != "drug"),
            lambda: rows.icd.str.match("I2[0-5]", na=False),
        ]
        x = np.column_stack([rows.age / 50, features[self.feature]()]).astype("float32")
        return torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(outcomes[self.outcome]().to_numpy(int)))


def test_a_column_is_needed_however_the_plan_reads_it(simulate, tmp_path):
    cohort, new = simulate({"lyon": admissions(60)}, id="patient").search("data"), admissions(6)
    for feature, needed in enumerate(["icd", "icd", "admitted", "admitted", "admitted", "icd", "grade"], 1):
        model = exported(trained(Written(feature=feature), cohort, 1), tmp_path)
        assert len(model.predict(new.drop(columns="dead"))) == 6
        with pytest.raises(Exception, match=f"needs the column '{needed}', which"):
            model.predict(new.drop(columns=needed))


def test_an_outcome_that_is_grouped_or_combined_is_not_needed_and_names_no_class(simulate, tmp_path):
    cohort, new = simulate({"lyon": admissions(60)}, id="patient").search("data"), admissions(6)
    for outcome in range(8):
        model = exported(trained(Written(outcome=outcome), cohort, 1), tmp_path)
        expected = ["probability_0", "probability_1"] if outcome < 2 else ["probability_class_0", "probability_class_1"]
        for rows in (new, new[["age"]]):
            assert list(model.predict(rows))[1:] == expected, outcome
    unseen = exported(trained(Written(outcome=8), cohort, 1), tmp_path)  # No stand-in matches its pattern.
    pd.testing.assert_frame_equal(unseen.predict(new[["age"]].assign(icd=None)), unseen.predict(new))


class CompleteCases(Logistic):
    def data(self, source):
        frame = source.frame().dropna()
        return frame[FEATURES], frame.y


def test_empty_columns_are_as_good_as_none(cohort, tmp_path):
    model, rows = exported(trained(CompleteCases(), cohort, 1), tmp_path), hospitals()["lyon"]
    empty = dict.fromkeys(rows.columns.difference(FEATURES))
    pd.testing.assert_frame_equal(model.predict(rows.assign(**empty)), model.predict(rows[FEATURES]))


class Lesions(fedmq.TorchPlan):
    def model(self):
        return nn.Conv3d(2, 1, 1)

    def data(self, source):
        rows = source.frame()[["T1", "T2", "lesion"]].to_numpy()
        volumes = torch.tensor(np.array([[nibabel.load(path).get_fdata(dtype="f4") for path in row] for row in rows]))
        return torch.utils.data.TensorDataset(volumes[:, :2], volumes[:, 2:])

    def loss(self, model, batch):
        return nn.functional.binary_cross_entropy_with_logits(model(batch[0]), batch[1])


def test_a_new_patient_needs_every_scan_but_the_mask(simulate, tmp_path):
    volumes = np.random.default_rng(0).integers(0, 2, (12, 3, 4, 4, 4)).astype("float32")
    for number, own in enumerate(volumes):
        (folder := tmp_path / "scans" / f"sub-{number:02}").mkdir(parents=True)
        for name, volume in zip(("T1", "T2", "lesion"), own, strict=True):
            nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), folder / f"{name}.nii")
    experiment = trained(Lesions(), simulate({"lyon": tmp_path / "scans"}).search("data"), 1)
    model, new = exported(experiment, tmp_path), pd.DataFrame({name: [folder / f"{name}.nii"] for name in ("T1", "T2")})
    expected = experiment.model()(torch.tensor(volumes[-1:, :2])).detach()
    np.testing.assert_allclose(model.outputs(new), expected, atol=1e-6)
    with pytest.raises(Exception, match="needs the column 'T2', which"):
        model.outputs(new[["T1"]])


def test_a_column_that_is_derived_by_site_needs_its_site(cohort, tmp_path):
    experiment = trained(Logistic(), cohort.without("oslo").derive(a={"nice": "a * 2"}), 1)
    experiment.export(tmp_path)
    for site in (None, "oslo"):
        with pytest.raises(ValueError, match="derived by site, for lyon, nice"):
            loaded(tmp_path, site=site)
    with pytest.raises(ConfigError, match="oslo is not among them"):
        experiment.deliver("model", to=cohort)
    rows = hospitals()["lyon"][FEATURES]
    at_nice, at_lyon = (loaded(tmp_path, site=site) for site in ("nice", "lyon"))
    pd.testing.assert_frame_equal(at_nice.predict(rows), at_lyon.predict(rows.eval("a = a * 2")))
    required = (tmp_path / "requirements.txt").read_text()
    assert "duckdb==" in required and "google" not in required


def test_a_pipeline_takes_whole_numbers_booleans_and_empty_columns(simulate, tmp_path):
    table = patients(200, 3).assign(grade=[1, 2, 3, 3] * 50, smoker=[True, False, False, False, True] * 40)
    preprocess = fedmq.Preprocessor(["age", "sodium"], ["arm", "grade", "smoker"], impute="mean")
    experiment = trained(Sgd(), simulate({"lyon": table}, id="patient").search("data"), 1, preprocess=preprocess)
    experiment.save(tmp_path / "model.joblib")
    for rows in (table, table[:2].assign(arm=np.nan, sodium=None)):
        expected = exported(experiment, tmp_path).predict(rows).iloc[:, 1:]
        np.testing.assert_allclose(joblib.load(tmp_path / "model.joblib").predict_proba(rows), expected)


class Tied(Linear):
    def model(self):
        first, second = nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)
        second.weight = first.weight
        return nn.Sequential(first, second, nn.Linear(3, 1)).bfloat16()

    def data(self, source):
        x, y = source.arrays("value", FEATURES)
        factor = float(self.assets["factor"].read_text())
        return list(zip(torch.from_numpy(x * factor).bfloat16(), torch.from_numpy(y).bfloat16(), strict=True))

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0])[:, 0], batch[1])

    def loader(self, dataset, batch_size, training):
        return torch.utils.data.DataLoader(dataset, batch_size, shuffle=True)

    def optimizer(self, model):
        return Optimizer(0.01) if self.round else fedmq.optim.Optimizer(0.02)


def test_an_export_has_assets_tied_and_narrow_weights_and_the_rows_order(cohort, tmp_path):
    (tmp_path / "factor.txt").write_text("0.5")
    experiment, rows = trained(Tied(), cohort, 1, assets={"factor": tmp_path / "factor.txt"}), hospitals()["lyon"]
    (tmp_path / "factor.txt").unlink()
    experiment.export(tmp_path)
    scores = without_fedmq("from predict import load\nscores = load().predict(rows)", rows[FEATURES], tmp_path)
    expected = experiment.model()(torch.tensor(rows[FEATURES].to_numpy() * 0.5).bfloat16()).detach().float()
    np.testing.assert_allclose(scores.prediction, expected[:, 0], atol=0.02)


class ThreeClasses(fedmq.SklearnPlan):
    def model(self):
        return SGDClassifier(penalty="l1", alpha=0.05, learning_rate="constant", eta0=0.2)

    def data(self, source):
        return source.arrays("arm", ["age"])


def test_an_estimator_without_probabilities_gives_its_margins(ward, tmp_path):
    experiment, new = trained(ThreeClasses(), ward), patients(20, 5)[["age"]]
    scores, estimator = exported(experiment, tmp_path).predict(new), experiment.model()
    assert list(scores) == ["prediction", "score_both", "score_drug", "score_placebo"]
    assert list(scores.prediction) == list(estimator.predict(new.to_numpy()))
    np.testing.assert_allclose(scores.iloc[:, 1:], estimator.decision_function(new.to_numpy()))


def test_the_card_has_the_data_the_metrics_the_settings_and_a_place_for_the_use(ward, tmp_path):
    settings = {"holdout": 0.3, "keep_best": "accuracy", "preprocess": preprocessor(), "epochs": 2}
    experiment = trained(Mlp(), ward.where("age >= 50"), directory=tmp_path / "run", **settings)
    measured = experiment.evaluate("auc", round="best", positive="died")
    cli("run", "export", tmp_path / "run", "--out", tmp_path / "model", "--round", "best")
    card = (tmp_path / "model" / "MODEL_CARD.md").read_text()
    low, high = measured.interval("auc")
    assert f"| `auc` | {measured.overall['auc']:.4g} (estimated) | {low:.4g} to {high:.4g} |" in card
    assert re.search(r"\| `accuracy` \| 0\.\d+ \| 0\.\d+ to 0\.\d+ \|", card)
    rows = sum(map(int, re.findall(r"\| `(?:lyon|nice)` \| `data` \| (\d+) \|", card)))
    assert rows + sum(measured.rows.values()) == sum((table.age >= 50).sum() for table in wards().values())
    for part in ("Not stated yet", "`where age >= 50`", "| `epochs` | `2` |", "| `lr` | `0.2` |", torch.__version__):
        assert part in card
    assert "| `aggregator` | `Mean (weighted: yes)` |" in card and not re.search("True|False|None", card)
    assert "without differential privacy" in card and "`both`, `drug`, `placebo`" in card and "`alive`, `died`" in card

    experiment.export(tmp_path / "model", intended_use="Triage. <img src=x> [a](b)\x1b[2J")
    assert r"Triage. \<img src=x> \[a\](b)\<U+001B>\[2J" in (tmp_path / "model" / "MODEL_CARD.md").read_text()


def test_the_card_has_the_privacy_spent_and_says_what_was_not_measured(cohort, tmp_path):
    experiment = trained(Logistic(), cohort, 2, dp=fedmq.DP(noise=2.0, delta=1e-4))
    experiment.export(tmp_path)
    card = (tmp_path / "MODEL_CARD.md").read_text()
    assert all(f"| `{node}` | {epsilon:.4g} |" in card for node, epsilon in experiment.privacy_spent().items())
    assert "has not been measured" in card


def test_an_export_replaces_only_an_export_and_notices_changed_weights(cohort, tmp_path):
    experiment, folder = trained(Linear(), cohort, 1), tmp_path / "model"
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match="is not empty"):
        experiment.export(tmp_path)
    experiment.export(folder)
    (folder / "scores.csv").write_text("mine")
    experiment.run(2, progress=False)
    experiment.export(folder)
    assert torch.equal(load_file(folder / "weights.safetensors")["weight"], experiment.model().weight)
    assert (folder / "scores.csv").exists() and stat.S_IMODE(folder.stat().st_mode) == 0o700
    (folder / "MODEL_CARD.md").write_text("For adults.")
    with pytest.raises(ConfigError, match="was edited"):
        experiment.export(folder)
    assert loaded(folder).model.weight.shape == (1, 3)
    (folder / "weights.safetensors").write_bytes((folder / "weights.safetensors").read_bytes()[:-1] + b"\1")
    with pytest.raises(ValueError, match="not the model that was measured"):
        loaded(folder)


class Personal(Linear):
    local_parameters = ["bias"]


def test_a_model_with_local_layers_is_never_given_or_measured_untrained(cohort, tmp_path):
    experiment = trained(Personal(), cohort.without("oslo"), 1)
    for use in (experiment.model, lambda: experiment.save(tmp_path / "a.pt"), lambda: experiment.export(tmp_path)):
        with pytest.raises(ConfigError, match=r"bias stay on each node.*shared_weights\(\)"):
            use()
    for use in (lambda: experiment.evaluate(on=cohort), lambda: experiment.deliver("mine", to=cohort)):
        with pytest.raises(ConfigError, match="oslo had not trained by round 1"):
            use()
    assert list(shared := experiment.shared_weights()) == ["weight"]
    assert torch.equal(fedmq.Experiment(Personal(), cohort, weights=shared).model().weight, shared["weight"])


@pytest.mark.filterwarnings("ignore:A round was validated without")
def test_a_node_is_validated_only_once_its_local_layers_are_trained(cohort):
    experiment = trained(Personal(), cohort, 1, schedule=fedmq.Cyclic(), holdout=0.4, keep_best="mse")
    with pytest.raises(ConfigError, match="had not trained"):
        experiment.evaluate("mse")
    [first] = experiment.history.nodes[0]
    alone = trained(Personal(), cohort.only(first), 1, holdout=0.4, keep_best="mse")
    assert experiment.history.mse[0] == pytest.approx(alone.history.mse[0])
