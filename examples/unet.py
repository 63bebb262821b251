"""Train MONAI's U-Net at three sites, with random transforms, a cache and loader workers, and report Dice by class.

    python examples/unet.py

It needs `monai`, and fedmq's `scans` extra. The volumes are synthetic: an organ (1) with a lesion (2) inside. The last
line is the same in every run on one machine.
"""

import hashlib
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

import fedmq

BOTH = ("image", "label")


class Segmentation(fedmq.TorchPlan):
    lr: float = 0.02

    def model(self):
        return UNet(spatial_dims=3, in_channels=1, out_channels=3, channels=(8, 16), strides=(2,), num_res_units=1)

    def data(self, source):
        steps = [transforms.LoadImaged(BOTH, ensure_channel_first=True), transforms.NormalizeIntensityd("image")]
        if source.training:
            steps += [
                transforms.RandFlipd(BOTH, prob=0.5, spatial_axis=0),
                transforms.RandRotate90d(BOTH, prob=0.5),
                transforms.RandGaussianNoised("image", prob=0.5, std=0.1),
            ]
        files = source.frame()[list(BOTH)].to_dict("records")
        return CacheDataset(files, transforms.Compose(steps), num_workers=2, progress=False)

    def loader(self, dataset, batch_size, training):
        return DataLoader(dataset, batch_size=batch_size, shuffle=training, num_workers=2)

    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=self.lr)

    def loss(self, model, batch):
        return DiceCELoss(to_onehot_y=True, softmax=True)(model(batch["image"]), batch["label"])

    def predict(self, model, batch):
        return model(batch["image"]), batch["label"]


def make_site(folder, noise, seed):
    rng, grid = np.random.default_rng(seed), np.indices((16, 16, 16)).T
    for number in range(50):
        distance = np.linalg.norm(grid - rng.uniform(6, 10, 3), axis=-1)
        label = np.add(distance < rng.uniform(5, 6), distance < rng.uniform(2.5, 3.5), dtype=np.uint8)
        (subject := folder / f"sub-{number:02}").mkdir(parents=True)
        for name, volume in (("image", label + rng.normal(0, noise, label.shape).astype(np.float32)), ("label", label)):
            nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), subject / f"{name}.nii.gz")
    return folder


with tempfile.TemporaryDirectory() as scratch:
    noises = {"lyon": 0.3, "nice": 0.5, "oslo": 0.7}
    sites = {name: make_site(Path(scratch, name), noise, seed) for seed, (name, noise) in enumerate(noises.items())}
    with fedmq.simulate(sites) as federation:
        experiment = fedmq.Experiment(Segmentation(), federation.search(), batch_size=4, holdout=0.3)
        experiment.run(rounds=6)
        print(experiment.evaluate("dice"))
        weights = fedmq.serialize(dict(experiment.model().state_dict()))
        print("SHA-256 of the weights:", hashlib.sha256(weights).hexdigest())
