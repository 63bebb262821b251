"""What an owner's commands and a request cost on a node that has run for years.

python benchmarks/old_node.py audit [10000000]    the audit log's commands, with that many entries
python benchmarks/old_node.py datasets [200]      adding a dataset, and a request, beside that many others
"""

import statistics
import sys
import time
from contextlib import ExitStack

import numpy as np
import pandas as pd
from soak_rig import Rig, command

import fedmq
from fedmq.node.governance import registration
from fedmq.node.site import Site
from fedmq.shared.processes import scratch_folder


def seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def audit(folder, count):
    command("federation", "init", folder / "federation", "--broker", "localhost:5671")
    command("federation", "add", folder / "federation", "--node", "a", "--home", folder / "a")
    site = Site.open(folder / "a")
    site.audit.record("plan revoked", reason="the oldest and rarest")
    about = {"researcher": "ann.1", "command": "train", "dataset": "heart", "plan": "f" * 64, "run": "0" * 16}
    for start in range(0, count, 100_000):
        with site.database.transaction():
            for number in range(start, min(start + 100_000, count)):
                site.audit.record("release" if number % 2 else "request", **about, round=number // 2)
    site.close()
    print(f"{count:,} entries take {(folder / 'a' / 'node.sqlite').stat().st_size / 2**30:.1f} GiB")
    for arguments in (
        ["show", "--last", "200"],
        ["show", "--event", "plan revoked"],
        ["show", "--text", "rarest"],
        ["verify"],
    ):
        took = seconds(command, "node", "audit", *arguments, "--home", folder / "a")
        print(f"audit {' '.join(arguments)}: {took:.1f} s")


def datasets(folder, count):
    def add(number):
        pd.DataFrame(np.random.default_rng(number).normal(size=(100, 8))).add_prefix("x").to_csv(
            path := folder / f"{number}.csv", index=False
        )
        return seconds(registration.add, site, path, f"other{number}", {"allow": ["stats"], "researchers": ["ann"]})

    def measure(first):
        adding = statistics.median(map(add, range(first, first + 5)))
        asking = statistics.median(seconds(cohort.describe) for _ in range(50))
        print(f"beside {first + 2} datasets: {adding * 1000:.0f} ms to add one, {asking * 1000:.0f} ms for `describe`")

    with ExitStack() as stack:
        Rig(folder, stack)
        site = Site.open(folder / "a")
        cohort = stack.enter_context(fedmq.connect(folder / "ann")).search("data", nodes=["a"])
        measure(0)
        for number in range(5, count):
            add(number)
        measure(count)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["audit" | "datasets" as mode, *size]:
            trial, default = {"audit": (audit, 10_000_000), "datasets": (datasets, 200)}[mode]
            with scratch_folder() as scratch:
                trial(scratch, int(size[0]) if size else default)
        case _:
            sys.exit(__doc__)
