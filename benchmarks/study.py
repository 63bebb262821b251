"""A study's statistics as secure sums over four nodes on RabbitMQ, against statsmodels on the pooled rows.

python benchmarks/study.py [ROWS ...]
"""

import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pandas as pd
import psutil
import statsmodels.api as sm

import fedmq

NODES, TERMS, MOST_POOLED = 4, 20, 2_000_000
FEATURES = [f"x{number}" for number in range(TERMS)]
LABELS = [f"label{number}" for number in range(10)]
CODES = [f"{letter}{number}" for letter in "ACEIJ" for number in range(2000)]


def patients(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, TERMS)), columns=FEATURES)
    ill = rng.random(rows) < 1 / (1 + np.exp(1 - table @ np.linspace(-0.4, 0.4, TERMS)))
    labelled = {name: pd.Categorical.from_codes(rng.integers(4, size=rows), list("abcd")) for name in LABELS}
    arm = pd.Categorical.from_codes(rng.integers(2, size=rows), ["drug", "placebo"])
    diagnosis = pd.Categorical.from_codes(rng.integers(len(CODES), size=rows), CODES)
    return table.assign(ill=ill.astype(int), arm=arm, diagnosis=diagnosis, **labelled)


def timed(call):
    started = time.perf_counter()
    result = call()
    return result, time.perf_counter() - started


@contextmanager
def peak_memory():
    """Of the nodes and their workers together, in MiB. Pages that they share count once."""
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.5):
            try:
                nodes = [one for one in psutil.Process().children(recursive=True) if "python" in one.name()]
                peak[0] = max(peak[0], sum(one.memory_full_info().pss for one in nodes) >> 20)
            except psutil.Error:
                continue

    (thread := threading.Thread(target=watch)).start()
    yield peak
    done.set()
    thread.join()


def trips(federation):
    """The requests that the first node has answered so far, as its audit log has them."""
    from fedmq.node.site import Site

    site = Site.open(next(iter(federation.homes.values())))
    [[count]] = site.database.execute("SELECT count(*) FROM audit")
    site.close()
    return count


def measure(rows):
    tables = {f"node{number}": patients(rows // NODES, number) for number in range(NODES)}
    oracle = None
    if rows <= MOST_POOLED:
        pooled = pd.concat(tables.values(), ignore_index=True)
        oracle, pooled_seconds = timed(
            sm.GLM(pooled.ill, sm.add_constant(pooled[FEATURES]), sm.families.Binomial()).fit
        )
    with fedmq.simulate(tables, broker="rabbitmq") as federation:
        tables.clear()
        cohort = federation.search("data")
        cohort.count()  # The workers start.
        calls = {
            "glm": lambda: cohort.glm(formula="ill ~ " + " + ".join(FEATURES), secure=True),
            "table_one": lambda: cohort.table_one([*FEATURES, *LABELS], by="arm", secure=True),
            "in 500": lambda: cohort.where("diagnosis", "in", CODES[:500]).count(),
            "in 5,000": lambda: cohort.where("diagnosis", "in", CODES[:5000]).count(),
            "in 50,000": lambda: cohort.where("diagnosis", "in", [*CODES[5000:], *map(str, range(45_000))]).count(),
        }
        for name, call in calls.items():
            before = trips(federation)
            with peak_memory() as peak:
                result, seconds = timed(call)
            print(f"{rows:>12,} rows  {name:<10}{seconds:7.2f} s{trips(federation) - before:4} trips{peak[0]:7,} MiB")
            if name == "glm" and oracle:
                error = abs(result.params.to_numpy() / oracle.params.to_numpy() - 1).max()
                print(f"{'':>19}statsmodels {pooled_seconds:5.2f} s, with coefficients within {error:.0e}")


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or ["1000000"]):
        measure(count)
