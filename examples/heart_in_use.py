"""From a sweep to a model in use at four real hospitals, over a private RabbitMQ.

    python examples/heart_in_use.py FOLDER OUT

It tries three rates, goes on from the best round of the best at a lower one, and delivers that model. Each hospital
then scores its test file by the owner's command, and the scores are compared with those of the exported model.

FOLDER has HOSPITAL_train.csv and HOSPITAL_test.csv for each hospital, as docs/strategies.md describes. The records are
the UCI Heart Disease set (Janosi, Steinbrunn, Pfisterer and Detrano; CC BY 4.0), split as in the FLamby benchmark.
"""

import argparse
import runpy
import subprocess
import sys
from pathlib import Path

import pandas as pd
import torch
from torch import nn

import fedmq


class Heart(fedmq.TorchPlan):
    def model(self):
        return nn.Linear(13, 1)

    def data(self, source):
        return source.tensors("disease", dtype=torch.float32)

    def loss(self, model, batch):
        x, y = batch
        return nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], y)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("out", type=Path)
arguments = parser.parse_args()
folder, out = arguments.folder, arguments.out
names = [path.name.removesuffix("_train.csv") for path in sorted(folder.glob("*_train.csv"))]
if not names:
    parser.error(f"{folder} has no file named HOSPITAL_train.csv")
hospitals = {name: {part: folder / f"{name}_{part}.csv" for part in ("train", "test")} for name in names}

with fedmq.simulate(hospitals, broker="rabbitmq") as federation:
    print(federation.datasets()[["node", "name", "rows", "uses"]])
    cohort = federation.search("train")
    preprocess = fedmq.Preprocessor(standardize=["age", "trestbps", "chol", "thalach", "oldpeak"])
    settings = {"batch_size": 8, "holdout": 0.25, "keep_best": "loss", "validate": "auc", "preprocess": preprocess}
    runs = {}
    for lr in (0.003, 0.03, 0.3):
        runs[lr] = fedmq.Experiment(Heart(lr=lr), cohort, out / "sweep" / f"lr-{lr}", **settings)
        runs[lr].run(rounds=8, progress=False)
    sweep = fedmq.compare(out / "sweep")
    print(sweep[["lr", "best_round", "best_validation_loss", "best_auc"]])
    sweep.plot("validation_loss").figure.savefig(out / "sweep.png")

    lr = sweep.sort_values("best_validation_loss").lr.iloc[0]
    final = runs[lr].fork(out / "final", round="best", lr=lr / 3)
    final.run(rounds=12, progress=False)
    print(final.evaluate("accuracy", "auc", on=federation.search("test"), round="best"))

    use = "An example of federated learning. It is not for the care of patients."
    final.export(out / "model", round="best", intended_use=use)
    print(final.deliver("heart", round="best", intended_use=use))

    exported = runpy.run_path(str(out / "model" / "predict.py"))["load"]()
    for name, home in federation.homes.items():
        patients, scores = hospitals[name]["test"], out / f"{name}_scores.csv"
        predict = ["node", "model", "predict", "heart", patients, "--out", scores, "--home", home, "--yes"]
        subprocess.run([sys.executable, "-m", "fedmq", *predict], check=True)
        gap = pd.read_csv(scores).probability_1 - exported.predict(pd.read_csv(patients)).probability_1
        print(f"{name}: {len(gap)} scores, at most {gap.abs().max():.1e} from the exported model's")
