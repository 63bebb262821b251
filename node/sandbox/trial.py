"""For `fedmq doctor`: a program that exits with an error unless confinement holds here, and the device works in it.

Its arguments are a file that it must not be able to read, and the policy's device.
"""

import socket
import sys
from contextlib import suppress
from pathlib import Path

from fedmq.node.sandbox import confinement


def _trial(secret: Path, device: str) -> None:
    confinement.confine([], Path("/nonexistent"), gpu=device != "cpu")
    for forbidden in (secret.read_bytes, socket.socket):
        with suppress(PermissionError):
            forbidden()
            sys.exit("a confined process could still read a key or open a socket")
    if device != "cpu":
        import torch

        layer = torch.nn.Conv2d(1, 2, 3, device=device)
        loss = layer(torch.ones(1, 1, 4, 4, device=device)).square().sum()
        loss.backward()
        loss.item()


if __name__ == "__main__":
    _trial(Path(sys.argv[1]), sys.argv[2])
