"""How long registering a CSV file takes beside pyarrow.csv.read_csv, and in how much memory.

python benchmarks/reading.py [ROWS ...]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

COLUMNS, REPEATS = 100, 7


def floats(random, rows, at):
    return random.normal(50, 10, rows)


def clinical(random, rows, at):
    """Measurements with gaps, counts, a few labels and a date."""
    if at == 0:
        return np.datetime64("2015-01-01") + random.integers(0, 3000, rows)
    if at < 6:
        return np.array(["ward", "home", "intensive care", "unknown"])[random.integers(0, 4, rows)]
    if at < 30:
        return random.integers(0, 200, rows)
    return pa.array(random.normal(50, 10, rows).round(2), mask=random.random(rows) < 0.05)


def mebibytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def measure(what, path):
    """In a process of its own, without the time and memory of imports."""
    from fedmq.node.governance import registration
    from fedmq.node.site import Site
    from fedmq.simulation import enrol

    with tempfile.TemporaryDirectory() as folder:
        site = Site(enrol(Path(folder), ["lyon"], None)[1][0])
        before, start = mebibytes("VmRSS"), time.perf_counter()
        if what == "arrow":
            size = pyarrow.csv.read_csv(path).nbytes
        else:
            dataset = registration.add(site, Path(path), "table", {"allow": ["stats"], "researchers": ["all"]})
            size = site.catalog.snapshot(dataset).stat().st_size
        print(json.dumps([time.perf_counter() - start, mebibytes("VmHWM") - before, size / 2**20]))


def medians(path):
    """Of Arrow and of fedmq, which take turns so that a slow minute costs both alike."""
    commands = [[sys.executable, __file__, "--measure", what, path] for what in ("arrow", "fedmq")]
    runs = [[json.loads(subprocess.check_output(command)) for command in commands] for _ in range(REPEATS)]
    return np.median(runs, axis=0)


def main(sizes):
    print("table       rows  file MiB  read_csv s  fedmq s  ratio  table MiB  peak MiB  ratio")
    for make in (floats, clinical):
        for rows in sizes:
            with tempfile.TemporaryDirectory() as folder:
                random, path = np.random.default_rng(0), Path(folder, "table.csv")
                pyarrow.csv.write_csv(pa.table({f"x{at}": make(random, rows, at) for at in range(COLUMNS)}), path)
                (floor, _, _), (seconds, peak, size) = medians(path)
                print(
                    f"{make.__name__:8}{rows:8,}{path.stat().st_size / 2**20:10.0f}{floor:12.2f}{seconds:9.2f}"
                    f"{seconds / floor:7.1f}{size:11.0f}{peak:10.0f}{peak / size:7.1f}"
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        main(list(map(int, sys.argv[1:])) or [40_000, 400_000])
