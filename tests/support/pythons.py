"""Other Pythons, from conda-forge. As a program: pythons.py FOLDER PACKAGE..."""

import asyncio
import shutil
import sys
from pathlib import Path

import rattler


def install(prefix, *packages):
    """The Python of an environment with these packages, which is made unless it is there."""
    if not (prefix / "complete").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        asyncio.run(_install(prefix, packages))
        (prefix / "complete").touch()
    return prefix / "bin" / "python"


async def _install(prefix, packages):
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    install(Path(sys.argv[1]).absolute(), *sys.argv[2:])
