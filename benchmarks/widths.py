"""What ten times the columns or classes cost, on three simulated nodes. One has its columns' names in lower case.

python benchmarks/widths.py
"""

import statistics
import time
from functools import partial

import numpy as np
import pandas as pd
from sklearn.linear_model import SGDClassifier

import fedmq


class Classifier(fedmq.SklearnPlan):
    def model(self):
        return SGDClassifier(loss="log_loss")

    def data(self, source):
        return source.arrays(target="Y")


def seconds(call):
    call()
    times = []
    for _ in range(5):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def sites(table):
    return {"a": table, "b": table.rename(columns=str.lower), "c": table}


def by_columns(count):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(100, count))).add_prefix("GENE")
    with fedmq.simulate(sites(table)) as federation:
        cohort, preprocessor = federation.search("data"), fedmq.Preprocessor(standardize=list(table), impute="mean")
        return {
            "describe": seconds(cohort.describe),
            "Preprocessor": seconds(lambda: preprocessor.fit(cohort).transform(table)),
        }


def by_classes(count):
    table = pd.DataFrame({"X": np.random.default_rng(0).normal(size=2500), "Y": np.arange(2500) % count})
    with fedmq.simulate(sites(table)) as federation:
        experiment = fedmq.Experiment(Classifier(), cohort := federation.search("data"), batch_size=None)
        experiment.run(1, progress=False)
        return {"AUC": seconds(partial(experiment.evaluate, "auc", on=cohort))}


if __name__ == "__main__":
    small, large = by_columns(500) | by_classes(50), by_columns(5000) | by_classes(500)
    table = pd.DataFrame({"500 columns, 50 classes": small, "ten times that": large})
    print(table.assign(ratio=table.iloc[:, 1] / table.iloc[:, 0]).round(2))
