"""`Preprocessor` and `where` in training, and datasets that are folders."""

import base64
import os
import subprocess
import sys
from pathlib import Path

import nbformat
import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from nbclient import NotebookClient
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.linear_model import SGDClassifier
from sklearn.preprocessing import StandardScaler

import fedmq
from fedmq import ConfigError, DataError, Experiment, Preprocessor
from fedmq.node.datasets import readers
from fedmq.shared.data import literals
from fedmq.shared.data.split import split
from support import ROOT, bits, hospitals, until
from support.clinics import clinics
from support.commands import offer
from support.plans import Linear, flat, gradient


def frames():
    """One site lacks a stage, and has no spread in age."""
    made = {name: frame[["age", "dose", "arm", "stage", "died"]] for name, frame in clinics().items()}
    return made | {"oslo": made["oslo"].query("stage != 'I'").assign(age=60).iloc[:, ::-1]}


def recipe():
    return Preprocessor(standardize=["age", "dose"], one_hot=["arm", "stage"], impute="mean")


class Deaths(fedmq.SklearnPlan):
    def model(self):
        return SGDClassifier(loss="log_loss", learning_rate="constant", eta0=0.5, penalty=None)

    def data(self, source):
        return source.arrays("died")


@pytest.mark.parametrize("secure", [False, True])
def test_a_preprocessor_equals_scikit_learn_and_pandas_on_the_pooled_rows(simulate, secure):
    pooled = pd.concat(frames().values(), ignore_index=True)
    ours = recipe().fit(simulate(frames()).search(), secure=secure).transform(pooled.iloc[:, ::-1])
    expected = pd.get_dummies(pooled, dtype=float)
    expected[["age", "dose"]] = np.nan_to_num(StandardScaler().fit_transform(pooled[["age", "dose"]]))
    assert list(ours) == ["age", "dose", "arm_drug", "arm_placebo", "stage_I", "stage_II", "stage_III", "died"]
    assert_allclose(ours, expected[list(ours)], atol=1e-9)


def test_a_run_fits_it_on_the_training_rows_and_keeps_it(simulate, tmp_path):
    federation = simulate(frames())
    experiment = Experiment(Deaths(), federation.search(), tmp_path, batch_size=None, holdout=0.3, preprocess=recipe())
    experiment.run(1)
    training = pd.concat(f.iloc[split(readers.read(f), 0.3, None).training] for f in frames().values())
    at_home = Experiment.resume(tmp_path, federation).preprocess.transform(training)
    assert_allclose(at_home[["age", "dose"]].mean(), 0, atol=1e-9)
    x, y = at_home.drop(columns="died"), at_home["died"]
    assert_allclose(experiment.model().coef_[0], 0.5 * x.T @ (y - 0.5) / len(y), atol=1e-9)
    patient = pd.DataFrame({"stage": ["IV"], "Arm": ["Drug"], "age": [70], "dose": [None]})
    assert experiment.preprocess.transform(patient).iloc[0, 1:].tolist() == [0, 1, 0, 0, 0, 0]
    Experiment(Deaths(), federation.search(), tmp_path, batch_size=None, holdout=0.3, preprocess=recipe()).run(2)
    with pytest.raises(fedmq.ConfigError, match="preprocess.impute was"):
        other = Preprocessor(["age", "dose"], ["arm", "stage"], {"dose": 0})
        Experiment(Deaths(), federation.search(), tmp_path, batch_size=None, holdout=0.3, preprocess=other)


def test_an_outcome_is_never_imputed_and_text_points_to_the_preprocessor(simulate):
    cohort = simulate({"a": frames()["lyon"].assign(died=lambda f: f.died.mask(f.index < 9))}).search()
    with pytest.raises(DataError, match="target 'died' has missing"):
        Experiment(Deaths(), cohort, preprocess=recipe()).run(1)
    with pytest.raises(DataError, match="fedmq.Preprocessor"):
        Experiment(Deaths(), simulate(frames()).search()).run(1)


def test_where_selects_the_rows_that_train_and_that_are_evaluated(cohort, tmp_path):
    narrow = cohort.where("a", ">", 0)
    experiment = Experiment(Linear(), narrow, tmp_path, batch_size=None)
    w, rows = flat(experiment.model()), pd.concat(hospitals().values())
    experiment.run(1)
    assert_allclose(flat(experiment.model()), w - 0.1 * gradient(rows[rows.a > 0], w), atol=1e-12)
    assert sum(experiment.evaluate(on=cohort.where("b", "<=", 0)).rows.values()) == (rows.b <= 0).sum()
    with pytest.raises(fedmq.ConfigError, match="""was 'data' where "a" > 0 and is now 'data'"""):
        Experiment(Linear(), cohort, tmp_path, batch_size=None)


def test_names_and_text_labels_may_differ_in_case_between_sites(simulate):
    class Staging(Deaths):
        def data(self, source):
            return source.arrays("arm", ["age"])

    shouting = {name: f.assign(arm=f.arm.str.upper()).rename(columns=str.upper) for name, f in frames().items()}
    models = []
    for nodes in (frames(), shouting | {"lyon": frames()["lyon"]}):
        (experiment := Experiment(Staging(), simulate(nodes).search())).run(1)
        models.append(experiment.model())
    assert bits(models[0]) == bits(models[1])
    assert models[1].classes_.tolist() == ["DRUG", "PLACEBO"]  # as most sites spell them


@pytest.mark.parametrize("compared", [True, False])
def test_a_frame_spells_labels_alike_on_every_site(simulate, compared):
    class AsItIs(Deaths):
        def data(self, source):
            frame = source.frame()
            return frame[["age"]], frame.arm

    class Compared(Deaths):
        def data(self, source):
            frame = source.frame()
            return frame[["age"]], frame.arm == "drug"

    models = []
    for nodes in (frames(), frames() | {"oslo": frames()["oslo"].assign(arm=lambda f: f.arm.str.upper())}):
        (experiment := Experiment(Compared() if compared else AsItIs(), simulate(nodes).search())).run(1)
        models.append(bits(experiment.model()))
    assert models[0] == models[1]


def test_only_a_text_that_the_plan_compares_with_respells_a_label():
    source = """
KEPT = {"Kept": 1}
def data(self, f):
    f["female"] = f.sex.str.startswith("F") & f.arm.isin(["drug"]) & (f.stage != self.stage)
    return f.outcome.map(KEPT)
FIXED = {'stage': 'II'}
"""
    assert sorted(literals.compared(source)) == ["II", "Kept", "drug"]


def test_imputing_every_column_is_refused_where_that_may_fill_an_outcome(simulate):
    class Framed(Deaths):
        def data(self, source):
            return source.frame()[["age"]], source.frame().died

    cohort = simulate(frames()).search()
    with pytest.raises(ConfigError, match="also fills an outcome"):
        Experiment(Framed(), cohort, preprocess=recipe())
    named = Experiment(Framed(), cohort, preprocess=Preprocessor(impute={"age": "mean"}))
    filled = named.preprocess.transform(pd.DataFrame({"age": [np.nan, 50.0], "died": [np.nan, 1.0]}))
    assert filled.isna().sum().to_dict() == {"age": 0, "died": 1}


def test_an_updated_file_never_changes_a_run_silently(open_lab):
    lab = open_lab(approval=False)
    (experiment := Experiment(Linear(), lab.cohort())).run(1)
    hospitals()["lyon"][1:].to_csv(lab.folder / "lyon.csv", index=False, sep=";")
    with pytest.raises(DataError, match="has changed since it was registered"):
        experiment.run(2)
    home, before = lab.homes["lyon"].path, set((lab.homes["lyon"].path / "datasets").iterdir())
    lab.owner("lyon", "dataset", "update", "data")
    until(lambda: not list((home / "scratch").iterdir()))
    assert not before & set((home / "datasets").iterdir())
    with pytest.raises(DataError, match=r"lyon: Its data has changed since this run trained on it"):
        experiment.run(2)


def pictures(folder, classes, mode="L"):
    for label, level in classes.items():
        (folder / label).mkdir(parents=True)
        for number in range(12):
            Image.new("L", (6, 4), level + number).convert(mode).save(folder / label / f"{number}.png")
    (folder / ".DS_Store").write_text("")
    (folder / next(iter(classes)) / "Thumbs.db").write_text("")
    return folder


class Brightness(fedmq.TorchPlan):
    def model(self):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(24, 3))

    def data(self, source):
        return source.images(lambda image: 4 * image - 2, channels=1)

    def loss(self, model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def test_images_are_labelled_alike_where_a_site_lacks_a_class(simulate, tmp_path):
    first, second = {"dark": 0, "grey": 120, "light": 240}, {"Light": 235, "Grey": 125}
    federation = simulate({"a": pictures(tmp_path / "a", first), "b": pictures(tmp_path / "b", second, "RGB")})
    (experiment := Experiment(Brightness(lr=0.1), cohort := federation.search(), epochs=5, batch_size=8)).run(15)
    assert experiment.evaluate("accuracy", on=cohort).overall["accuracy"] == 1
    assert "tmp" not in repr([vars(entry) for entry in cohort])
    with pytest.raises(fedmq.PolicyError, match="identifies patients or files"):
        cohort.histogram("image")
    images, labels = next(iter(federation["b"].dataset("data").loader(5)))
    assert (images.shape, labels.shape, labels.dtype) == ((5, 3, 4, 6), (5,), torch.int64)
    Image.new("L", (6, 4)).save(tmp_path / "a" / "dark" / "new.png")
    with pytest.raises(DataError, match="has changed"):
        experiment.run(16)


def test_scans_come_with_their_participants_and_without_hidden_columns(open_lab, tmp_path):
    for number in range(1, 13):
        for place in (f"anat/sub-{number:02}_T1w.nii.gz", "mask/whatever.nii")[: 1 + (number > 1)]:
            (path := tmp_path / "scans" / f"sub-{number:02}" / place).parent.mkdir(parents=True)
            nibabel.save(nibabel.Nifti1Image(np.full((2, 2, 2), number, np.float32), np.eye(4)), path)
    rows = "".join(f"{number:02}\t{number % 2}\tname {number}\n" for number in reversed(range(1, 13)))
    (tmp_path / "scans" / "participants.tsv").write_text("id\todd\tname\n" + rows)
    lab = open_lab(approval=False)
    shown = offer(lab.homes["lyon"].path, tmp_path / "scans", "brains", "--hide", "name")
    assert "1 of them have no mask scan" in shown
    [entry] = cohort = lab.connect().search("brains")
    assert (list(entry.columns), entry.identifier, entry.data_type) == (["id", "odd", "T1w", "mask"], "id", "scans")

    class Reading(Deaths):
        snoop: str = ""

        def data(self, source):
            frame = source.frame()
            if self.snoop:
                open(self.snoop).close()
            values = np.array([nibabel.load(path).get_fdata().mean() for path in frame["T1w"]])
            assert (values == frame["id"].astype(int)).all()
            return values[:, None], frame["odd"]

    Experiment(Reading(), cohort).run(1)
    with pytest.raises(fedmq.PlanError, match="PermissionError"):
        Experiment(Reading(snoop=str(tmp_path / "scans" / "participants.tsv")), cohort).run(1)
    with pytest.raises(DataError, match="type 'scans'"):
        lab.connect()["lyon"].dataset("brains")


@pytest.mark.slow
def test_the_segmentation_example_learns():
    done = subprocess.run([sys.executable, ROOT / "examples" / "scans.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) > 0.8


@pytest.mark.slow
def test_the_study_notebook_runs_and_draws_its_pictures(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(ROOT / "examples" / "study.ipynb", 4)
    NotebookClient(notebook, timeout=250, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pictures = [output.data["image/png"] for output in outputs if "image/png" in output.get("data", ())]
    assert len(pictures) == 5 and "The report has 21 tables" in outputs[-1].text
    for number, picture in enumerate(pictures if (folder := os.environ.get("FEDMQ_TEST_SCREENSHOTS")) else ()):
        Path(folder, f"study-{number}.png").write_bytes(base64.b64decode(picture))
