"""100 secure trees of depth 4 on 30 columns, over four nodes on RabbitMQ, against XGBoost on the pooled rows.

python benchmarks/boost.py [ROWS ...]
"""

import os
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pandas as pd
import psutil
import xgboost
from sklearn.metrics import log_loss
from study import timed, trips

import fedmq

NODES, COLUMNS, TREES = 4, 30, 100
FEATURES = [f"x{number}" for number in range(COLUMNS)]


def patients(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, COLUMNS))
    risk = x[:, :10] @ np.linspace(-0.6, 0.6, 10) + x[:, 10] * x[:, 11] + np.sin(2 * x[:, 12]) + (x[:, 13] > 1)
    x[rng.random(x.shape) < 0.05] = np.nan
    return pd.DataFrame(x, columns=FEATURES).assign(ill=(rng.random(rows) < 1 / (1 + np.exp(1 - risk))).astype(int))


@contextmanager
def node_memory():
    """The most that any node has, with its workers, in MiB: before, and at the peak. Shared pages count in part."""

    def largest():
        nodes = [one for one in psutil.Process().children() if "python" in one.name()]
        families = ([node, *node.children(recursive=True)] for node in nodes)
        return max(sum(one.memory_full_info().pss for one in family) for family in families) >> 20

    def watch():
        while not done.wait(1):
            found[1] = max(found[1], largest())

    found, done = [largest(), 0], threading.Event()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield found
    finally:
        done.set()
        thread.join()


def measure(rows):
    tables, test = {f"node{number}": patients(rows // NODES, number) for number in range(NODES)}, patients(100_000, 99)
    pooled, table = pd.concat(tables.values()), tables["node0"].memory_usage().sum() / 2**20
    oracle = xgboost.XGBClassifier(
        n_estimators=TREES, max_depth=4, learning_rate=0.1, max_bin=64, n_jobs=len(os.sched_getaffinity(0))
    )
    pooled_seconds = timed(lambda: oracle.fit(pooled[FEATURES], pooled.ill))[1]
    with fedmq.simulate(tables, broker="rabbitmq") as federation:
        cohort = federation.search("data")
        cohort.count()  # The workers start.
        before = trips(federation)
        with node_memory() as memory:
            model, seconds = timed(lambda: cohort.boost("ill", FEATURES, trees=TREES))
        made = trips(federation) - before
    losses = log_loss(test.ill, model.predict(test)), log_loss(test.ill, oracle.predict_proba(test[FEATURES]))
    print(f"{rows:,} rows: {seconds:.1f} s in {made} trips, {seconds / pooled_seconds:.1f}× of {pooled_seconds:.1f} s")
    print(f"  log loss on new patients: {losses[0]:.4f}, against {losses[1]:.4f}")
    print(f"  a node: {memory[0]} MiB before and {memory[1]} MiB at the peak, for a table of {table:.0f} MiB")


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or ["1000000"]):
        measure(count)
