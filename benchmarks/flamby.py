"""FLamby's Fed-Heart-Disease results (Ogier du Terrail et al. 2022), reproduced through fedmq.

    python benchmarks/flamby.py FOLDER

FOLDER is as for examples/heart.py. The protocol is FLamby's: each hospital is standardised with its own training
rows; Linear(13, 1) trains for 15 rounds of 100 steps on batches of 4; the figure is the unweighted mean of the four
test accuracies, over five seeds. It exits with 1 if a result is more than 0.03 below the published one.
"""

import statistics
import sys
from pathlib import Path

import pandas as pd
import torch
from declearn.optimizer.regularizers import FedProxRegularizer
from sklearn.linear_model import LogisticRegression

import fedmq
from fedmq.optim import FedAdagrad, FedAdam, FedYogi, Optimizer

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
SEEDS = range(5)


class Logistic(fedmq.TorchPlan):
    def model(self):
        return torch.nn.Linear(13, 1)

    def data(self, source):
        return source.tensors("disease", dtype=torch.float32)

    def loss(self, model, batch):
        return torch.nn.functional.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1])


class Proximal(Logistic):
    def optimizer(self, model):
        return Optimizer(self.lr, regularizers=[FedProxRegularizer(alpha=0.01)])


STRATEGIES = {
    "FedAvg": (0.685, Logistic(lr=0.001), {}),
    "FedProx": (0.685, Proximal(lr=0.001), {}),
    "Scaffold": (0.684, Logistic(lr=0.001), {"scaffold": True}),
    "Cyclic": (0.718, Logistic(lr=0.01), {"schedule": fedmq.Cyclic()}),
    "FedAdam": (0.726, Logistic(lr=0.01), {"server_optimizer": FedAdam(0.01)}),
    "FedYogi": (0.731, Logistic(lr=0.003162), {"server_optimizer": FedYogi(0.01)}),
    "FedAdagrad": (0.731, Logistic(lr=0.003162), {"server_optimizer": FedAdagrad(0.316228)}),
}


def standardised(table, by):
    return ((table - by.mean()) / (by.std() + 1e-9)).assign(disease=table["disease"])


def evaluations(federation, kind, plan, options):
    for seed in SEEDS:
        cohort = federation.search(f"{kind}-train")
        experiment = fedmq.Experiment(plan, cohort, steps=100, batch_size=4, seed=seed, **options)
        experiment.run(15, progress=False)
        yield experiment.evaluate("accuracy", on=federation.search(f"{kind}-test"))


def spread(scores):
    return f"{statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}"


def main(folder):
    raw = {name: {part: pd.read_csv(folder / f"{name}_{part}.csv") for part in ("train", "test")} for name in HOSPITALS}
    pooled = {part: pd.concat(tables[part] for tables in raw.values()) for part in ("train", "test")}
    nodes = {
        name: {
            f"{kind}-{part}": standardised(table, by)
            for part, table in tables.items()
            for kind, by in (("own", tables["train"]), ("common", pooled["train"]))
        }
        for name, tables in raw.items()
    }
    met = True
    # The protocol needs each hospital's own accuracy, and one has a single healthy patient to test on.
    with fedmq.simulate(nodes, policy=fedmq.Policy(min_cell=1)) as federation:
        print(f"{'strategy':<12}{'fedmq':<16}FLamby")
        for name, (published, plan, options) in STRATEGIES.items():
            results = evaluations(federation, "own", plan, options)
            scores = [statistics.mean(node["accuracy"] for node in result.by_node.values()) for result in results]
            print(f"{name:<12}{spread(scores):<16}{published}", flush=True)
            met &= statistics.mean(scores) >= published - 0.03
        scores = [result.overall["accuracy"] for result in evaluations(federation, "common", Logistic(lr=0.01), {})]
    (x, y), test = (
        (t.drop(columns="disease"), t["disease"]) for t in (standardised(p, pooled["train"]) for p in pooled.values())
    )
    reference = LogisticRegression().fit(x, y).score(*test)
    print(f"With one standardisation, on all test rows: FedAvg {spread(scores)}, pooled training {reference:.3f}")
    return met and statistics.mean(scores) >= reference - 0.01


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) != 2 else not main(Path(sys.argv[1])))
