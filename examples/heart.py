"""Predict heart disease across four real hospitals, over a private RabbitMQ.

    python examples/heart.py FOLDER

FOLDER has HOSPITAL_train.csv and HOSPITAL_test.csv for each hospital, as docs/strategies.md describes. The records are
the UCI Heart Disease set (Janosi, Steinbrunn, Pfisterer and Detrano; CC BY 4.0), split as in the FLamby benchmark.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import fedmq

# A typical value and spread of each measurement. They are clinical knowledge, so no hospital has to reveal its own.
TYPICAL = {"age": (54, 10), "trestbps": (130, 20), "chol": (220, 90), "thalach": (140, 25), "oldpeak": (1, 1)}


class Heart(fedmq.TorchPlan):
    lr: float = 0.05

    def model(self):
        return nn.Linear(13, 1)

    def data(self, source):
        frame = source.frame()
        for column, (centre, spread) in TYPICAL.items():
            frame[column] = (frame[column] - centre) / spread
        disease = frame.pop("disease")
        return torch.utils.data.TensorDataset(*(torch.tensor(part.to_numpy("float32")) for part in (frame, disease)))

    def loss(self, model, batch):
        x, y = batch
        return nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], y)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder
names = [path.name.removesuffix("_train.csv") for path in sorted(folder.glob("*_train.csv"))]
if not names:
    parser.error(f"{folder} has no file named HOSPITAL_train.csv")
hospitals = {name: {part: folder / f"{name}_{part}.csv" for part in ("train", "test")} for name in names}

with fedmq.simulate(hospitals, broker="rabbitmq") as federation:
    cohort = federation.search("train")
    print(cohort)
    experiment = fedmq.Experiment(Heart(), cohort, batch_size=8)
    experiment.run(rounds=20)
    print(experiment.evaluate("accuracy", "auc", on=federation.search("test")))
