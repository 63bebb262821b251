"""How long `fedmq node model predict` takes, and the peak memory of all its processes, as the file grows.

python benchmarks/scoring.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import Image
from torch import nn

import fedmq

COLUMNS, SIDE, REPEATS = 30, 128, 3


class Table(fedmq.TorchPlan):
    def model(self):
        return nn.Sequential(nn.Linear(COLUMNS, 64), nn.ReLU(), nn.Linear(64, 2))

    def data(self, source):
        return source.tensors("y")

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


class Pictures(Table):
    def model(self):
        return nn.Sequential(nn.Conv2d(3, 8, 5, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))

    def data(self, source):
        return source.images()


def table(path, rows):
    values = np.random.default_rng(0).normal(size=(rows, COLUMNS)).round(3)
    pd.DataFrame(values).add_prefix("x").assign(y=np.arange(rows) % 2).to_csv(path, index=False)
    return path


def pictures(folder, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        (label := folder / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (SIDE, SIDE, 3), np.uint8)).save(label / f"{number}.jpg")
    return folder


def measured(home, model, path):
    command = ["node", "model", "predict", model, path, "--out", f"{path}.scores", "--home", home, "--yes"]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "fedmq", *command], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [own := psutil.Process(process.pid), *own.children(recursive=True)]
                peak = max(peak, sum(one.memory_info().rss for one in family))
            time.sleep(0.05)
    assert not process.returncode
    return time.perf_counter() - start, peak / 2**20


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    datasets = {"table": table(folder / "train.csv", 200), "pictures": pictures(folder / "train", 40)}
    with fedmq.simulate({"lyon": datasets}) as federation:
        print("model        rows  seconds  peak MiB")
        for model, plan, make, sizes in (
            ("table", Table(), table, (10_000, 100_000, 1_000_000)),
            ("pictures", Pictures(), pictures, (200, 2_000, 20_000)),
        ):
            experiment = fedmq.Experiment(plan, federation.search(model))
            experiment.run(1, progress=False)
            experiment.deliver(model)
            for size in sizes:
                path = make(folder / f"{model}-{size}", size)
                runs = [measured(federation.homes["lyon"], model, path) for _ in range(REPEATS)]
                seconds, peak = map(statistics.median, zip(*runs, strict=True))
                print(f"{model:8}{size:9,}{seconds:9.1f}{peak:10.0f}", flush=True)
