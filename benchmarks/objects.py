"""The time of one remote operation over RabbitMQ, alone and in a batch, of training, and of starting a VirtualNode.

python benchmarks/objects.py
"""

import statistics
import time

import pandas as pd
import torch
from torch import nn

import fedmq


def median_seconds(action, times):
    seconds = []
    for _ in range(times):
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def training(lyon):
    """One iteration of Adam on 32 private rows, with a model of four tensors."""
    model = lyon.put(nn.Sequential(nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 2)))
    optimizer, dataset = torch.optim.Adam(model.parameters()), lyon.dataset("data", "y")

    def iteration():
        x, y = dataset[:32]
        with lyon.batch():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    return iteration


def main():
    tensors, start = [torch.ones(2, 2) for _ in range(10_000)], fedmq.VirtualNode
    print(f"A VirtualNode with 10,000 tensors starts in {median_seconds(lambda: start('bob', tensors), 7):.3f} s")
    table = pd.DataFrame(torch.randn(100, 30).numpy()).add_prefix("x").assign(y=[0, 1] * 50)
    with fedmq.simulate({"lyon": table}, broker="rabbitmq") as federation:
        lyon = federation["lyon"]
        x = lyon.put(torch.ones(8))

        def batch():
            with lyon.batch():
                for _ in range(500):
                    x + x

        print(f"x + x over RabbitMQ: {1000 * median_seconds(lambda: x + x, 1000):.2f} ms")
        print(f"inside batch():      {2 * median_seconds(batch, 9):.2f} ms")
        print(f"Adam on private rows: {1000 * median_seconds(training(lyon), 100):.0f} ms")


if __name__ == "__main__":
    main()
