"""Compare local, federated and leave-one-site-out models in one table, as a paper on federated learning reports them.

    python examples/sites.py

The four hospitals are synthetic, and differ in size and case mix. All three models are measured on the same patients: a
fifth of each hospital's, which none of them has trained on.
"""

import numpy as np
import pandas as pd
from torch import nn

import fedmq

FEATURES = [f"marker_{number}" for number in range(30)]


class Risk(fedmq.TorchPlan):
    lr: float = 0.1

    def model(self):
        return nn.Linear(len(FEATURES), 1)

    def data(self, source):
        return source.tensors("died", FEATURES)

    def loss(self, model, batch):
        return nn.functional.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1].float())


def hospital(rows, seed):
    rng, effects = np.random.default_rng(seed), np.linspace(-0.5, 0.5, len(FEATURES))
    markers = rng.normal(size=(rows, len(FEATURES))) + rng.normal(0, 0.2, len(FEATURES))
    return pd.DataFrame(markers, columns=FEATURES).assign(
        died=(markers @ effects > rng.logistic(size=rows)).astype(int)
    )


def trained(cohort):
    experiment = fedmq.Experiment(Risk(), cohort)
    experiment.run(rounds=20, progress=False)
    return experiment


def auc(experiment, patients):
    found = experiment.evaluate("auc", on=patients)
    return "{:.2f} ({:.2f} to {:.2f})".format(found.overall["auc"], *found.interval("auc"))


sizes = {"lyon": 2000, "nice": 800, "oslo": 300, "bern": 200}
with fedmq.simulate({name: hospital(rows, seed) for seed, (name, rows) in enumerate(sizes.items())}) as federation:
    train, test = federation.search().folds(5)[0]
    federated = trained(train)
    table = {
        site: {
            "local": auc(trained(train.only(site)), test.only(site)),
            "federated": auc(federated, test.only(site)),
            "site left out": auc(trained(train.without(site)), test.only(site)),
        }
        for site in sizes
    }
print("AUC (95% interval)", pd.DataFrame(table).T.to_string(), sep="\n")
