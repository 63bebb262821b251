"""What fedmq adds to a small job: local training against a hand-written loop, and the time to start.

python benchmarks/overhead.py [DEVICE]    # "cpu", or a GPU such as "cuda"
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fedmq
from fedmq.shared.processes import scratch_folder

FIRST_ROUND = """
import fedmq, torch

class Plan(fedmq.TorchPlan):
    def model(self): return torch.nn.Linear(1, 2)
    def data(self, source): return source.tensors("y")
    def loss(self, model, batch): return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

with fedmq.simulate(dict.fromkeys("abcd", "table.csv")) as federation:
    fedmq.Experiment(Plan(), federation.search("data")).run(1)
"""


class Small(fedmq.TorchPlan):
    convolutional: bool = False

    def model(self):
        if self.convolutional:
            return nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 2))
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2))

    def data(self, source):
        return source.tensors("y")

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def by_hand(plan, x, y, device):
    """As tight as such a loop gets: no DataLoader, and one gather for each batch."""
    model, total = plan.model().to(device), 0.0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for indices in torch.randperm(len(x)).split(32):
        optimizer.zero_grad()
        inputs, targets = x[indices], y[indices]
        if device != "cpu":
            inputs, targets = inputs.to(device), targets.to(device)
        loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        total += loss.item()


def timed(action, *arguments, **options):
    started = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - started


def training(folder, device):
    torch.set_num_threads(1)
    x, y = torch.randn(128_000, 1, 8, 8), torch.randint(2, (128_000,))
    np.savez(folder / "rows.npz", x=x, y=y)
    with fedmq.simulate({"node": folder / "rows.npz"}, policy=fedmq.Policy(device=device)) as federation:
        for name, plan in (("MLP", Small()), ("CNN", Small(convolutional=True))):
            reports = fedmq.Experiment(plan, federation.search("data")).rounds(6)
            ratios = [report.seconds / timed(by_hand, plan, x, y, device) for report in reports]
            print(f"A round of 4,000 steps of a small {name}: {statistics.median(ratios[1:]):.2f} of the loop's time")


def starting(folder):
    (folder / "table.csv").write_text("x,y\n" + "0.5,0\n1.5,1\n" * 10)
    (folder / "first.py").write_text(FIRST_ROUND)
    commands = {
        "import fedmq": [sys.executable, "-c", "import fedmq"],
        "fedmq --help": [Path(sys.executable).with_name("fedmq"), "--help"],
        "a script that simulates one round": [sys.executable, "first.py"],
    }
    for name, command in commands.items():
        seconds = [timed(subprocess.run, command, cwd=folder, check=True, capture_output=True) for _ in range(3)]
        print(f"{name}: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    with scratch_folder() as scratch:
        starting(scratch)
        training(scratch, sys.argv[1] if sys.argv[1:] else "cpu")
