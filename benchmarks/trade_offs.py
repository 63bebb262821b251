"""What compression and differential privacy cost in accuracy. Each figure is a mean over five seeds.

python benchmarks/trade_offs.py compression       the CNN of examples/images.py, on its data
python benchmarks/trade_offs.py privacy FOLDER    logistic regression on the heart data, as for flamby.py
"""

import statistics
import sys
import tempfile
from pathlib import Path

import flamby
import pandas as pd

import fedmq

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import images

SEEDS = range(5)


def compression():
    with tempfile.TemporaryDirectory() as folder, fedmq.simulate(images.make_sites(folder)) as federation:
        plan, plain = images.DigitsWithOwnNorms(channels=48), None
        for kind in (None, "bf16", "int8", fedmq.TopK(0.03)):
            scores = []
            for seed in SEEDS:
                options = {"holdout": 0.2, "compression": kind, "seed": seed}
                experiment = fedmq.Experiment(plan, federation.search("data"), **options)
                *_, last = experiment.rounds(20)
                scores.append(experiment.evaluate("accuracy").overall["accuracy"])
            plain = plain or last.bytes_down
            print(f"{kind or 'none'}: accuracy {flamby.spread(scores)}, upload 1 / {plain / last.bytes_down:.1f}")


def privacy(folder):
    raw = {n: {p: pd.read_csv(Path(folder, f"{n}_{p}.csv")) for p in ("train", "test")} for n in flamby.HOSPITALS}
    pooled = pd.concat(parts["train"] for parts in raw.values())
    nodes = {name: {p: flamby.standardised(table, pooled) for p, table in parts.items()} for name, parts in raw.items()}
    with fedmq.simulate(nodes) as federation:
        for epsilon in (0.5, 1, 2, 4, 8, None):
            results = []
            for seed in SEEDS:
                dp = epsilon and fedmq.DP(epsilon=epsilon, delta=1e-5, rounds=10)
                plan, cohort = flamby.Logistic(lr=0.3), federation.search("train")
                experiment = fedmq.Experiment(plan, cohort, steps=3, batch_size=32, dp=dp, seed=seed)
                experiment.run(10, progress=False)
                results.append(experiment.evaluate("accuracy", "auc", on=federation.search("test")).overall)
            accuracy, auc = ([result[name] for result in results] for name in ("accuracy", "auc"))
            print(f"epsilon {epsilon}: accuracy {flamby.spread(accuracy)}, AUC {statistics.mean(auc):.3f}")


if __name__ == "__main__":
    parts = {"compression": compression, "privacy": privacy}
    parts[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] and sys.argv[1] in parts else sys.exit(__doc__)
