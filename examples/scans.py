"""Segment a bright sphere in small, synthetic NIfTI volumes at two sites, with Dice as the metric.

    python examples/scans.py

It needs fedmq's `scans` extra. Each site has a folder for each subject, and a participants table.
"""

import tempfile
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import torch
from torch import nn

import fedmq


class Volumes(torch.utils.data.Dataset):
    """Reads a subject's files when it is asked for, and flips them at random in training only."""

    def __init__(self, subjects, augment):
        self.subjects, self.augment = subjects, augment

    def __len__(self):
        return len(self.subjects)

    def __getitem__(self, index):
        paths = self.subjects.iloc[index][["T1", "lesion"]]
        pair = torch.from_numpy(np.stack([nibabel.load(path).get_fdata(dtype=np.float32) for path in paths]))
        if self.augment:
            pair = pair.flip([axis for axis in (1, 2, 3) if torch.rand(()) < 0.5])
        return pair[:1], pair[1:]


class Segmentation(fedmq.TorchPlan):
    lr: float = 0.03

    def model(self):
        return nn.Sequential(nn.Conv3d(1, 6, 3, padding=1), nn.ReLU(), nn.Conv3d(6, 1, 3, padding=1))

    def data(self, source):
        return Volumes(source.frame(), augment=source.training)

    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=self.lr)

    def loss(self, model, batch):
        lesions_count_more = torch.tensor(3.0)
        return nn.functional.binary_cross_entropy_with_logits(model(batch[0]), batch[1], pos_weight=lesions_count_more)


def make_site(folder, noise, seed):
    rng, grid = np.random.default_rng(seed), np.indices((16, 16, 16)).T
    subjects = [f"sub-{number:02}" for number in range(40)]
    for subject in subjects:
        lesion = np.linalg.norm(grid - rng.uniform(4, 12, 3), axis=-1) < rng.uniform(3, 5)
        (folder / subject).mkdir(parents=True)
        for name, volume in (("T1", lesion + rng.normal(0, noise, lesion.shape)), ("lesion", lesion)):
            nibabel.save(nibabel.Nifti1Image(volume.astype(np.float32), np.eye(4)), folder / subject / f"{name}.nii.gz")
    ages = rng.integers(40, 90, len(subjects))
    pd.DataFrame({"participant_id": subjects, "age": ages}).to_csv(folder / "participants.tsv", sep="\t", index=False)
    return folder


with tempfile.TemporaryDirectory() as scratch:
    sites = {"lyon": make_site(Path(scratch, "lyon"), 0.4, 0), "nice": make_site(Path(scratch, "nice"), 0.7, 1)}
    with fedmq.simulate(sites) as federation:
        experiment = fedmq.Experiment(Segmentation(), federation.search(), batch_size=4, holdout=0.25, validate="dice")
        experiment.run(rounds=10)
        print(experiment.evaluate("dice"))
