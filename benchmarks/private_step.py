"""The time to sum the clipped gradients of 64 rows on one thread, in fedmq and with Opacus's hooks.

python benchmarks/private_step.py
"""

import statistics
import time
import warnings

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn

import fedmq
from fedmq.node.training.torch_trainer import TorchTrainer
from fedmq.shared.serde.messages import Setup, WorkerConfig

ROWS, REPEATS = 64, 41


class Mlp(fedmq.TorchPlan):
    shape = (100,)

    def model(self):
        return nn.Sequential(nn.Linear(100, 128), nn.ReLU(), nn.Linear(128, 96), nn.ReLU(), nn.Linear(96, 10))

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


class Cnn(Mlp):
    shape = (3, 32, 32)

    def model(self):
        blocks = [
            layer
            for inputs, outputs in ((3, 32), (32, 64), (64, 64))
            for layer in (
                nn.Conv2d(inputs, outputs, 3, padding=1),
                nn.GroupNorm(8, outputs),
                nn.ReLU(),
                nn.MaxPool2d(2),
            )
        ]
        return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


def with_fedmq(plan, dataset):
    trainer = TorchTrainer(
        plan, Setup("", "torch", {}, private=True), WorkerConfig("", "", None, "cpu", 1, False, 0, 0)
    )
    rows = np.arange(ROWS)

    def fail(error):
        raise error

    return lambda: trainer.clipped_gradients(dataset, rows, rows, 1.0, fail)


def with_opacus(plan, dataset):
    model = GradSampleModule(plan.model())
    inner = torch.optim.SGD(model.parameters(), lr=0)
    optimizer = DPOptimizer(inner, noise_multiplier=1, max_grad_norm=1, expected_batch_size=ROWS)

    def step():
        optimizer.zero_grad()
        plan.loss(model, dataset.tensors).backward()
        optimizer.clip_and_accumulate()

    return step


def medians(steps):
    """They take turns, so that a busy moment slows all alike."""
    seconds = [[] for _ in steps]
    for _ in range(REPEATS):
        for step, times in zip(steps, seconds, strict=True):
            started = time.perf_counter()
            step()
            times.append(time.perf_counter() - started)
    return [1000 * statistics.median(times) for times in seconds]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Full backward hook")
    for plan in (Mlp(), Cnn()):
        dataset = torch.utils.data.TensorDataset(torch.randn(ROWS, *plan.shape), torch.randint(10, (ROWS,)))
        ours, theirs = medians([with_fedmq(plan, dataset), with_opacus(plan, dataset)])
        size = sum(parameter.numel() for parameter in plan.model().parameters())
        print(f"{type(plan).__name__}, {size:,} weights: {ours:.1f} ms, Opacus {theirs:.1f} ms, {ours / theirs:.2f}×")
