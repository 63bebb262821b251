"""The time of one remote operation over RabbitMQ, alone and in a batch, and of starting a VirtualNode.

python benchmarks/objects.py
"""

import statistics
import time

import torch

import fedmq


def median_seconds(action, times):
    seconds = []
    for _ in range(times):
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def main():
    tensors, start = [torch.ones(2, 2) for _ in range(10_000)], fedmq.VirtualNode
    print(f"A VirtualNode with 10,000 tensors starts in {median_seconds(lambda: start('bob', tensors), 7):.3f} s")
    with fedmq.simulate(["lyon"], broker="rabbitmq") as federation:
        lyon = federation["lyon"]
        x = lyon.put(torch.ones(8))

        def batch():
            with lyon.batch():
                for _ in range(500):
                    x + x

        print(f"x + x over RabbitMQ: {1000 * median_seconds(lambda: x + x, 1000):.2f} ms")
        print(f"inside batch():      {2 * median_seconds(batch, 9):.2f} ms")


if __name__ == "__main__":
    main()
