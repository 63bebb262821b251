"""Made-up data has the real schema, and serves the plans and the studies that the real data does."""

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import fedmq
from fedmq import Experiment
from support.plans import Logistic


def clinic(seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "patient": [f"p{seed}-{number}" for number in range(300)],
            "age": rng.integers(40, 90, 300),
            "stage": rng.choice([1, 2, 4], 300),
            "pressure": np.where(rng.random(300) < 0.2, np.nan, rng.normal(130, 15, 300)),
            "arm": rng.choice(["aspirin", "placebo"], 300, p=[0.75, 0.25]),
            "smoker": rng.random(300) < 0.3,
            "seen": pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 99, 300), "D"),
            "died": rng.integers(0, 2, 300),
        }
    )


def schema(cohort):
    return [(one.node, one.columns, one.identifier, one.data_type, one.shapes) for one in cohort]


def test_no_node_is_asked_and_a_plan_runs_on_it(open_lab, simulate):
    lab = open_lab(nodes=("lyon", "nice"))
    cohort = lab.cohort()
    lab.stop("lyon")
    mock = cohort.mock(rows=50)
    assert [len(frame) for frame in mock.values()] == [50, 50] and not mock["lyon"].equals(mock["nice"])
    assert mock["lyon"].equals(cohort.mock(50)["lyon"]) and not mock["lyon"].equals(cohort.mock(50, seed=1)["lyon"])
    experiment = Experiment(Logistic(), simulate(mock).search())
    experiment.run(1)
    assert experiment.model().classes_.tolist() == [0, 1]


@pytest.mark.parametrize("use_statistics", [False, True])
def test_a_table_keeps_its_types_its_identifier_and_its_derived_columns(simulate, use_statistics):
    cohort = simulate({"a": clinic(0), "b": clinic(1)}, id="patient").search().derive(old="age >= 65")
    made_up = simulate(cohort.mock(use_statistics=use_statistics)).search()
    assert schema(made_up) == schema(cohort)
    assert len(made_up.glm(formula="died ~ age + arm + pressure").params) == 4


def test_with_statistics_it_has_the_labels_the_means_and_the_gaps(simulate):
    sites = {"a": clinic(0).assign(rare=["secret"] + ["usual"] * 299), "b": clinic(1).assign(rare="usual")}
    frame = simulate(sites, id="patient").search().mock(4000, use_statistics=True)["a"]
    assert frame.arm.value_counts(normalize=True).to_dict() == pytest.approx(
        {"aspirin": 0.75, "placebo": 0.25}, abs=0.05
    )
    assert set(frame.stage) == {1, 2, 4} and "secret" not in set(frame.rare)
    assert [frame.age.mean(), frame.pressure.mean(), frame.pressure.std()] == pytest.approx([65, 130, 15], abs=2)
    assert [frame.pressure.isna().mean(), frame.smoker.mean()] == pytest.approx([0.2, 0.3], abs=0.05)


class Looking(fedmq.TorchPlan):
    def model(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(3 * 4 * 6, 2))

    def data(self, source):
        if "T1" in (frame := source.frame()):
            volumes = [torch.tensor(nibabel.load(path).get_fdata()[:3, :4, :6]).float() for path in frame.T1]
            return list(zip(volumes, frame.ill, strict=True))
        return source.images() if "image" in frame else source.tensors("y")

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def test_arrays_images_and_scans(simulate, tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.random.default_rng(0).random((20, 3, 4, 6)), y=np.arange(20) % 2)
    for number in range(20):
        (folder := tmp_path / "images" / ("cyst" if number % 2 else "mole")).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 4), (number, 0, 9)).save(folder / f"{number}.png")
        (folder := tmp_path / "scans" / f"s{number}").mkdir(parents=True)
        nibabel.save(nibabel.Nifti1Image(np.ones((6, 6, 6), np.float32), np.eye(4)), folder / "T1.nii.gz")
    participants = {"participant_id": [f"s{number}" for number in range(20)], "ill": np.arange(20) % 2}
    pd.DataFrame(participants).to_csv(tmp_path / "scans/participants.tsv", sep="\t", index=False)
    cohort = simulate({name[:4]: tmp_path / name for name in ("rows.npz", "images", "scans")}).search()
    made_up = simulate(cohort.mock(rows=30)).search()
    assert schema(made_up) == schema(cohort)
    [folder] = cohort.only("scan").mock(rows=2, shapes={"T1": (9, 8, 7, 4)}).values()
    assert nibabel.load(next(folder.glob("*/T1.nii.gz"))).shape == (9, 8, 7, 4)
    for dataset in made_up:
        experiment = Experiment(Looking(), made_up.only(dataset.node))
        experiment.run(1)
        assert dataset.rows == 30 and np.isfinite(experiment.history.loss[0])
