"""Peak anonymous memory on every side, above what the same processes take with a tiny model, and a node at rest.

python benchmarks/memory.py M|L [NODES]
"""

import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import rig
import torch

import fedmq
from fedmq.broker.server import private_broker


class Descent(rig.Ballast):
    """With real gradients, and plain SGD."""

    def step(self, model, batch, optimizer):
        optimizer.zero_grad()
        sum(parameter.square().mean() for parameter in model).backward()
        optimizer.step()
        return torch.zeros(())


def anonymous(processes):
    """In MiB. Mapped files are left out: the kernel takes those back when it needs to."""
    total = 0
    for process in processes:
        with suppress(OSError, IndexError):
            total += int(Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024
    return total


def peaks(sides, action):
    highest, done = dict.fromkeys(sides, 0.0), threading.Event()

    def watch():
        while not done.wait(0.01):
            highest.update({name: max(highest[name], anonymous(side())) for name, side in sides.items()})

    (watcher := threading.Thread(target=watch)).start()
    action()
    done.set()
    watcher.join()
    return highest


def named(word):
    return next(p for p in psutil.Process().children(recursive=True) if word in " ".join(p.cmdline()[:4]))


def main(model, nodes):
    size = rig.SIZES[model]
    with private_broker() as url, rig.without_tls(url, nodes) as federation:
        cohort, consumer, broker = federation.search("data"), named("fedmq.node.simulated"), named("beam.smp")

        def node():  # The worker that is newest is the run's.
            return [consumer, *sorted(consumer.children(recursive=True), key=psutil.Process.create_time)[-1:]]

        sides = {"researcher": lambda: [psutil.Process()], "node": node, "broker": lambda: [broker]}
        rig.seconds(cohort, Descent(size=600), 3)
        base = {name: anonymous(side()) for name, side in sides.items()}
        peak = peaks(sides, lambda: rig.seconds(cohort, Descent(size=size), 3))
        for side in ("researcher", "node"):
            above = peak[side] - base[side]
            print(f"{side}: {above:.0f} MiB above {base[side]:.0f}, {above / (4 * size / 2**20):.2f} models")
        print(f"broker: {peak['broker']:.0f} MiB in all")
        [*_, last] = fedmq.Experiment(rig.Ballast(size=size), cohort, steps=1).rounds(2)
        print(f"The researcher sends {last.bytes_up / (4 * size):.3f} models a round to {nodes} nodes.")
        before = sum(consumer.cpu_times()[:2])
        time.sleep(20)
        busy, resident = (sum(consumer.cpu_times()[:2]) - before) / 20, consumer.memory_info().rss / 2**20
        print(f"The idle consumer afterwards: {resident:.0f} MiB resident, {busy:.2%} of a core")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 4) if sys.argv[1:] else sys.exit(__doc__)
