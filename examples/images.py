"""A CNN with BatchNorm on images from three sites whose scanners differ, with and without FedBN.

The images are scikit-learn's 8 x 8 handwritten digits (Alpaydin and Kaynak). Each site keeps them as an .npz file.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import fedmq


class Network(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.first_norm = nn.Conv2d(1, channels, 3, bias=False), nn.BatchNorm2d(channels)
        self.second, self.second_norm = nn.Conv2d(channels, channels, 3, bias=False), nn.BatchNorm2d(channels)
        self.head = nn.Linear(16 * channels, 10)

    def forward(self, images):
        features = self.first_norm(self.first(images[:, None])).relu()
        return self.head(self.second_norm(self.second(features)).relu().flatten(1))


class Digits(fedmq.TorchPlan):
    channels: int = 16
    lr: float = 0.03

    def model(self):
        return Network(self.channels)

    def data(self, source):
        return source.tensors(target="label", features="image")

    def loss(self, model, batch):
        images, labels = batch
        return nn.functional.cross_entropy(model(images), labels)

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=self.lr, momentum=0.9)


class DigitsWithOwnNorms(Digits):
    """FedBN (Li et al. 2021): each site keeps the normalisation that fits its scanner."""

    local_parameters = ["*_norm.*"]


def make_sites(folder):
    digits, scanners = load_digits(), {"dim": (0.2, 0), "plain": (1, 0), "bright": (3, 20)}
    sites = {name: Path(folder, f"{name}.npz") for name in scanners}
    for position, (name, (gain, offset)) in enumerate(scanners.items()):
        np.savez(sites[name], image=digits.images[position::3] * gain + offset, label=digits.target[position::3])
    return sites


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, fedmq.simulate(make_sites(scratch)) as federation:
        for plan in (Digits(), DigitsWithOwnNorms()):
            experiment = fedmq.Experiment(plan, federation.search("data"), holdout=0.2)
            experiment.run(rounds=8)
            print(type(plan).__name__, experiment.evaluate("accuracy"), sep="\n")
