"""The versions that decide whether two machines compute alike."""

import importlib.metadata
import platform
from contextlib import suppress
from functools import cache

from fedmq.shared import VERSION


@cache
def versions() -> dict[str, str]:
    found = {"fedmq": VERSION, "python": platform.python_version()}
    for package in ("numpy", "scikit-learn", "torch"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
