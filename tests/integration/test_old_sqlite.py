"""A node on SQLite 3.34, which RHEL 9 has."""

import os
import sqlite3
import subprocess
import sys

import platformdirs
import psutil
import pytest

from support import ROOT, pythons

TESTS = [
    "test_approval.py",
    "test_migrations.py",
    "../unit/test_disclosures.py",
    "test_damaged_nodes.py::test_a_restored_home_that_has_missed_nothing_goes_on",
]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it needs LD_PRELOAD")
def test_a_node_works_on_the_oldest_sqlite():
    own = [one.path for one in psutil.Process().memory_maps() if "libsqlite3" in one.path]
    if not own:
        pytest.skip(f"this Python has SQLite {sqlite3.sqlite_version} built in")
    prefix = platformdirs.user_cache_path("fedmq-tests") / "sqlite-3.34"
    pythons.install(prefix, "sqlite=3.34.0")
    # The machine's own library comes second, for the functions that Python links to and fedmq never calls.
    environment = os.environ | {"LD_PRELOAD": f"{prefix}/lib/libsqlite3.so.0 {own[0]}"}

    def python(*arguments):
        folder = ROOT / "tests" / "integration"
        return subprocess.run([sys.executable, *arguments], env=environment, cwd=folder, capture_output=True, text=True)

    assert python("-c", "import sqlite3; print(sqlite3.sqlite_version)").stdout.strip() == "3.34.0"
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *TESTS)
    assert done.returncode == 0, done.stdout[-5000:]
