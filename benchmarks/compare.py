"""The time of a round and of a statistic's trip on four nodes, against the bare broker's floor and Flower.

    make bench
    python benchmarks/compare.py [S] [M] [L]

fedmq runs as users run it: a process for each node, confined workers, sealing, journals and a run directory. They
take turns, because a machine's speed drifts. The first two rounds of each turn are dropped, and the rest give a median.
"""

import json
import os
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import floor
import pandas as pd
import psutil
import rig

from fedmq.broker.server import free_ports, port_in_use, private_broker
from fedmq.shared.processes import ChildProcess, scratch_folder

NODES = 4
TURNS = {"S": (2, 60), "M": (2, 7), "L": (1, 5)}  # and the rounds in each
FLOWER = Path(os.environ.get("FLOWER_PYTHON") or Path(__file__).parents[1] / ".venv-flower/bin/python")


def flower(size, rounds):
    """No rounds if it would exhaust the machine's memory."""
    [port], allowed = free_ports(1), 0.6 * psutil.virtual_memory().available
    with scratch_folder() as folder, (folder / "log").open("wb") as log, ExitStack() as stack:
        environment, family = os.environ | {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_HOME": str(folder)}, []
        for role in ["server", *["client"] * NODES]:
            command = [FLOWER, Path(__file__).with_name("flower_peer.py"), role, port, size, NODES, rounds]
            family.append(ChildProcess(list(map(str, command)), env=environment, output=log))
            stack.callback(family[-1].stop, 1)
            while family[0].running and not port_in_use("127.0.0.1", port):
                time.sleep(0.2)
        while family[0].running:
            with suppress(psutil.Error):
                if sum(psutil.Process(one.pid).memory_info().rss for one in family) > allowed:
                    print(f"Flower was stopped at {allowed / 2**30:.0f} GiB of memory.", file=sys.stderr)
                    return []
            time.sleep(0.1)
        output = (folder / "log").read_text()
    found = [line for line in output.splitlines() if line.startswith("seconds ")]
    return json.loads(found[0].removeprefix("seconds ")) if found else sys.exit(output[-3000:])


def measure(model, url, plain, secured):
    size, (turns, rounds), seconds = rig.SIZES[model], TURNS[model], defaultdict(list)
    contenders = {
        "fedmq": lambda: rig.seconds(plain, rig.Ballast(size=size), rounds),
        "floor": lambda: floor.rounds(url, size, NODES, rounds),
        "Flower": lambda: flower(size, rounds) if FLOWER.exists() else [],
        "with TLS": lambda: rig.seconds(secured, rig.Ballast(size=size), rounds),
        "secure=True": lambda: rig.seconds(plain, rig.Ballast(size=size), rounds, secure=True),
    }
    for _ in range(turns):
        for name, run in contenders.items():
            seconds[name] += run()[2:]
    return {name: statistics.median(values or [float("nan")]) for name, values in seconds.items()}


def measure_trips(url, cohort):
    seconds = defaultdict(list)
    for _ in range(5):
        seconds["floor, S"] += floor.rounds(url, rig.SIZES["S"], NODES, 100)[2:]
        seconds["clear"] += rig.trips(cohort, 100, secure=False)[2:]
        seconds["secure"] += rig.trips(cohort, 100, secure=True)[2:]
    medians = pd.Series({name: statistics.median(values) for name, values in seconds.items()})
    medians["clear / floor"] = medians["clear"] / medians["floor, S"]
    medians["secure / clear"] = medians["secure"] / medians["clear"]
    return medians


if __name__ == "__main__":
    with private_broker() as url, rig.without_tls(url, NODES) as plain, rig.with_tls(NODES) as secured:
        cohorts = [federation.search("data") for federation in (plain, secured)]
        trips = measure_trips(url, cohorts[0])
        table = pd.DataFrame({model: measure(model, url, *cohorts) for model in sys.argv[1:] or rig.SIZES})
    for ours, theirs in (("fedmq", "floor"), ("fedmq", "Flower"), ("secure=True", "fedmq")):
        table.loc[f"{ours} / {theirs}"] = table.loc[ours] / table.loc[theirs]
    print(f"Median seconds a round, on {NODES} nodes\n{table.round(4).to_string(na_rep='-')}")
    print(f"\nMedian seconds of a statistic's trip\n{trips.round(4).to_string()}")
