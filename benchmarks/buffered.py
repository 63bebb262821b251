"""Time to a target loss with one node of four ten times slower than the others: Buffered against Sync.

    python benchmarks/buffered.py

The data is scikit-learn's digits, dealt at random. A step takes 20 ms, or 200 ms on the slow node. The target is the
loss on all rows together that Sync() has after 10 rounds.
"""

import time

import pandas as pd
import torch
from sklearn.datasets import load_digits

import fedmq


class Digits(fedmq.TorchPlan):
    lr: float = 0.5

    def model(self):
        return torch.nn.Linear(64, 10)

    def data(self, source):
        self.delay = source.frame()["delay"][0]
        return source.tensors("digit", [f"p{i}" for i in range(64)])

    def loss(self, model, batch):
        time.sleep(self.delay)
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def curve(cohort, schedule, x, y):
    """The seconds so far and the loss, after each round."""
    experiment, seconds = fedmq.Experiment(Digits(), cohort, steps=10, schedule=schedule), 0.0
    try:
        for report in experiment.rounds(1000):
            seconds += report.seconds
            yield seconds, torch.nn.functional.cross_entropy(experiment.model()(x), y).item()
    finally:
        experiment.cancel()


def main():
    x, y = load_digits(return_X_y=True)
    table = pd.DataFrame(x / 16).add_prefix("p").assign(digit=y).sample(frac=1, random_state=0)
    nodes = {f"node{n}": table[n::4].assign(delay=0.02 if n else 0.2) for n in range(4)}
    x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)
    with fedmq.simulate(nodes, broker="rabbitmq") as federation:
        cohort = federation.search("data")
        fedmq.Experiment(Digits(), cohort, steps=1).run(1, progress=False)  # so that neither pays for the imports
        *_, (_, (sync, target)) = zip(range(10), curve(cohort, fedmq.Sync(), x, y), strict=False)
        print(f"Sync()       loss {target:.3f} after {sync:.1f} s")
        for size in (2, 3):
            seconds = next(at for at, loss in curve(cohort, fedmq.Buffered(size), x, y) if loss <= target)
            print(f"Buffered({size})  the same after {seconds:.1f} s, {seconds / sync:.2f} of the time")


if __name__ == "__main__":
    main()
