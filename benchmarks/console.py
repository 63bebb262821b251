"""How long the console's pages take on a node that has run for years.

    python benchmarks/console.py [1000000]    with that many entries in its audit log

The entries are spread evenly over three years, and over five researchers, four datasets and twenty studies, so that
hardly two are added up in advance. Half of them are releases. A real node runs beside the console.
"""

import http.cookiejar
import random
import re
import statistics
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

from soak_rig import FEDMQ, Rig

from fedmq.node.governance import accounts
from fedmq.node.site import Site
from fedmq.node.state.studies import short_id
from fedmq.shared.processes import scratch_folder
from fedmq.shared.serde.messages import Setup, Study

PASSWORD = "only for this benchmark"
YEARS = timedelta(days=3 * 365)
PLAN = Setup("import fedmq\n\n\nclass Heart(fedmq.TorchPlan): ...\n\n\nPLAN = Heart\n", "torch", {})


def fill(site, count):
    """Returns the ID of a study."""
    rng, start, subjects = random.Random(0), datetime.now(UTC) - YEARS, []
    for number in range(20):
        study = Study(f"Study {number}", "", "", ("x0",), "2999-01-01", exact_times=False)
        researcher, dataset = f"researcher{number % 5}.1", ("data", "private", "heart", "skin")[number % 4]
        site.studies.submit(study, researcher, dataset, most_pending=99)
        site.approvals.submit(PLAN, researcher, dataset, most_pending=99)
        about = {"study": short_id(study, researcher, dataset), "title": study.title, "plan": PLAN.plan_hash}
        subjects.append({"researcher": researcher, "dataset": dataset, **about})
    private = {"delta": 1e-5, "noise": 1.1, "rate": 0.01, "steps": 10}
    for first in range(0, count, 100_000):
        with site.database.transaction():
            for number in range(first, min(first + 100_000, count), 2):
                entry = rng.choice(subjects) | {"time": (start + YEARS / count * number).isoformat(timespec="seconds")}
                entry |= {"command": rng.choice(["train", "statistic moments", "evaluate"]), "round": number}
                site.audit.record("request", **entry)
                entry |= private if entry["command"] == "train" and entry["dataset"] == "private" else {}
                site.audit.record("release", **entry, protection="clear", by="maria (console)", bytes=40_000)
    return subjects[0]["study"]


def timed(what, function):
    started = time.perf_counter()
    function()
    print(f"{what}: {time.perf_counter() - started:.1f} s")


def main(folder, count):
    with ExitStack() as stack:
        Rig(folder, stack)
        site = Site.open(folder / "a")
        accounts.add(site, "maria", "steward", PASSWORD)
        study = fill(site, count)
        timed("adding them all up once, as after an upgrade", site.tallies.catch_up)
        command = [*FEDMQ, "node", "console", "--home", folder / "a", "--port", "0"]
        console = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(console.terminate)
        address = re.search(r"http://\S+", console.stdout.readline())[0]
        cookies = urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar())
        browser = urllib.request.build_opener(cookies, urllib.request.ProxyHandler({}))
        browser.open(f"{address}login", urllib.parse.urlencode({"name": "maria", "password": PASSWORD}).encode())
        month = datetime.now() - timedelta(days=400)
        pages = ["", "inbox", "runs", "datasets/", "datasets/named/private", "studies/", f"studies/{study}", "plans/"]
        pages += [f"plans/{PLAN.plan_hash[:12]}", "releases/", "models/", "policy/", "accounts/", "disclosures/"]
        pages += [f"disclosures/?from={month:%Y-%m-01}&to={month:%Y-%m-28}&zone=Asia/Kathmandu", "disclosures/print"]
        pages += ["disclosures/summary.csv", "disclosures/entries", f"disclosures/entries?study={study}"]
        pages += ["audit/", "audit/?event=user+added", "audit/?text=nowhere", "audit/?text=researcher"]
        for page in pages:
            seconds = []
            for _ in range(5):
                started = time.perf_counter()
                browser.open(address + page).read()
                seconds.append(time.perf_counter() - started)
            print(f"/{page}: {statistics.median(seconds):.2f} s, and the first time {seconds[0]:.2f} s")
        timed("verifying the log", site.verify_audit)


if __name__ == "__main__":
    with scratch_folder() as scratch:
        main(scratch, int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
