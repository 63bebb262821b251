"""The versions that decide whether two members can work together, and whether they compute alike."""

import importlib.metadata
import platform
from contextlib import suppress
from functools import cache

from fedmq.shared import VERSION

PROTOCOL = 2
UNSTATED_PROTOCOL = 1  # that of a member whose messages name none


@cache
def versions() -> dict[str, str]:
    found = {"fedmq": VERSION, "protocol": str(PROTOCOL), "python": platform.python_version()}
    for package in ("duckdb", "numpy", "scikit-learn", "torch"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def who_must_upgrade(node: int, researcher: int) -> str:
    """For a researcher to read beside the node's name, given the protocol of each."""
    remedy = "Its owner must upgrade fedmq" if node < researcher else "You must upgrade fedmq"
    return f"It speaks protocol {node}, and you speak protocol {researcher}. {remedy}, and the work then goes on."
