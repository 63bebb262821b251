"""The time of a round and of a statistic's trip on four nodes, against the floor, the bound and Flower.

    make bench
    python benchmarks/compare.py [S4] [S] [M] [L] [--runs 3]

fedmq runs as users run it: a process for each node, confined workers, sealing, journals and a run directory. They
take turns, because a machine's speed drifts. The first two rounds of each turn are dropped, and the rest give a median.
Each ratio is taken within one run, and the table has the medians of the runs.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import bound
import floor
import pandas as pd
import psutil
import rig

import fedmq
from fedmq.broker.server import free_ports, port_in_use, private_broker
from fedmq.shared.processes import ChildProcess, scratch_folder

NODES = 4
MODELS = {
    "S4": rig.Ballast(size=rig.SIZES["S"], tensors=4),
    **{name: rig.Ballast(size=size) for name, size in rig.SIZES.items()},
}
ROUNDS = {"S4": 100, "S": 100, "M": 8, "L": 4}  # in a turn
SKIPPED = ("secure with TLS", "secure with a quorum")  # for L, where they would take long
RATIOS = (
    ("fedmq", "floor"),
    ("fedmq", "Flower"),
    ("fedmq", "bound"),
    ("bound", "floor"),
    ("bound", "Flower"),
    ("with TLS", "floor"),
    ("with TLS", "Flower"),
    ("secure", "fedmq"),
    ("secure with TLS", "with TLS"),
    ("secure with a quorum", "fedmq"),
)
PEER = Path(__file__).with_name("flower_peer.py")
FLOWER = Path(os.environ.get("FLOWER_PYTHON") or Path(__file__).parents[1] / ".venv-flower/bin/python")


def flower(plan, rounds):
    """No rounds if it would exhaust the machine's memory."""
    [port], allowed = free_ports(1), 0.6 * psutil.virtual_memory().available
    with scratch_folder() as folder, (folder / "log").open("wb") as log, ExitStack() as stack:
        environment, family = os.environ | {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_HOME": str(folder)}, []
        for role in ["server", *["client"] * NODES]:
            command = [FLOWER, PEER, role, port, plan.size, plan.tensors, NODES, rounds]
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
    plan, rounds, quorum = MODELS[model], ROUNDS[model], fedmq.Sync(quorum=NODES - 1, timeout=600)
    contenders = {
        "fedmq": lambda: rig.seconds(plain, plan, rounds),
        "floor": lambda: floor.rounds(url, plan.size, NODES, rounds),
        "bound": lambda: bound.rounds(url, plan, NODES, rounds),
        "Flower": lambda: flower(plan, rounds) if FLOWER.exists() else [],
        "with TLS": lambda: rig.seconds(secured, plan, rounds),
        "secure": lambda: rig.seconds(plain, plan, rounds, secure=True),
        "secure with TLS": lambda: rig.seconds(secured, plan, rounds, secure=True),
        "secure with a quorum": lambda: rig.seconds(plain, plan, rounds, secure=True, schedule=quorum),
    }
    skipped = SKIPPED if model == "L" else ()
    seconds = {name: [] if name in skipped else run()[2:] for name, run in contenders.items()}
    medians = {name: statistics.median(values or [float("nan")]) for name, values in seconds.items()}
    return pd.Series(medians | {f"{ours} / {theirs}": medians[ours] / medians[theirs] for ours, theirs in RATIOS})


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--runs", type=int, default=3)
    arguments, runs = parser.parse_args(), {}
    with private_broker() as url, rig.without_tls(url, NODES) as plain, rig.with_tls(NODES) as secured:
        cohorts = [federation.search("data") for federation in (plain, secured)]
        print(f"Median seconds of a statistic's trip\n{measure_trips(url, cohorts[0]).round(4).to_string()}\n")
        for model, run in itertools.product(arguments.models, range(arguments.runs)):
            runs[model, run] = measure(model, url, *cohorts)
            print(f"{model}, run {run + 1}: {runs[model, run].round(4).to_dict()}", file=sys.stderr)
    table = pd.DataFrame(runs).T.groupby(level=0, sort=False).median().T
    print(f"Median seconds a round, on {NODES} nodes\n{table.round(4).to_string(na_rep='-')}")
