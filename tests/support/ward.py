"""Patients as hospitals record them, with gaps and labels, and plans that need their preprocessing."""

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import SGDClassifier
from torch import nn

import fedmq

INPUTS = ["age", "arm", "sodium"]


def patients(rows, seed):
    rng = np.random.default_rng(seed)
    age, arm, sodium = (
        rng.integers(30, 90, rows),
        rng.choice(["drug", "placebo", "both"], rows),
        rng.normal(140, 4, rows),
    )
    risk = (age - 60) / 8 + 2 * (arm == "placebo") - (sodium - 140) / 4 + rng.normal(size=rows)
    sodium[::7] = np.nan
    columns = {"age": age, "arm": arm, "sodium": sodium.round(1), "outcome": np.where(risk > 0.5, "died", "alive")}
    return pd.DataFrame({"patient": [f"{seed}{number:05}" for number in range(rows)], **columns})


def wards():
    return {"lyon": patients(120, 1), "nice": patients(150, 2)}


def preprocessor():
    return fedmq.Preprocessor(standardize=["age", "sodium"], one_hot=["arm"], impute={"sodium": "mean"})


class Mlp(fedmq.TorchPlan):
    lr: float = 0.2

    def model(self):
        return nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.1), nn.Linear(6, 2))

    def data(self, source):
        return source.tensors("outcome")

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


class Sgd(fedmq.SklearnPlan):
    def model(self):
        return SGDClassifier(loss="log_loss", learning_rate="constant", eta0=0.5)

    def data(self, source):
        return source.arrays("outcome")


class ByHand(fedmq.TorchPlan):
    """It needs no preprocessor, and never reads the sodium."""

    lr: float = 0.5

    def model(self):
        return nn.Linear(2, 1)

    def data(self, source):
        frame = source.frame()
        x = np.column_stack([frame.age > 65, frame.arm == "placebo"])
        y = frame.outcome.map({"alive": 0, "died": 1})
        return torch.utils.data.TensorDataset(*(torch.tensor(np.asarray(part, np.float32)) for part in (x, y)))

    def loss(self, model, batch):
        return nn.functional.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1])
