"""Makes the pictures of the manual, from made-up patients. Run it with `make pictures`."""

import random
import time
from datetime import UTC, datetime, timedelta

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from torch import nn

import fedmq
from fedmq.node.site import Site
from support import ROOT, manual, until
from support.browser import as_wide_as, photograph


class Recovery(fedmq.TorchPlan):
    lr: float = 0.05

    def model(self):
        return nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2))

    def data(self, source):
        return source.tensors("died", ["age", "pressure"])

    def loss(self, model, batch):
        time.sleep(0.01)
        return nn.functional.cross_entropy(model(batch[0] / 100), batch[1])


class Survival(fedmq.TorchPlan):
    lr: float = 0.01

    def model(self):
        return nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2))

    def data(self, source):
        return source.tensors("died", ["age", "pressure"])

    def loss(self, model, batch):
        model[2].bias.data = batch[0][0]
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def test_draw_the_readmes_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = {}
    exec(manual.program(ROOT / "README.md").partition("train, test =")[0], made)
    made["federation"].close()
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.2), width_ratios=(3, 2), layout="constrained")
    made["curves"].plot(left)
    made["hazards"].plot(right)
    figure.savefig(picture := ROOT / "docs/images/survival.png", dpi=120, metadata={"Software": None})
    assert plt.imread(picture).shape[:2] == (384, 1320)


def test_take_the_pictures(lab, steward, exports, tmp_path, monkeypatch):
    def take(name, script=""):
        steward.browser.execute_script(f"document.querySelector('.notice.good')?.remove(); {script}")
        with as_wide_as(steward.browser, 1200):
            photograph(steward.browser, name)

    monkeypatch.setenv("FEDMQ_TEST_SCREENSHOTS", str(ROOT / "docs/images"))
    rng, rows = np.random.default_rng(0), 1200
    columns = {"record": [f"R{40_000 + 7 * row}" for row in range(rows)], "age": rng.integers(40, 95, rows)}
    columns["born"] = [f"{2026 - age}-0{1 + row % 9}-1{row % 10}" for row, age in enumerate(columns["age"])]
    columns |= {"pressure": rng.normal(150, 20, rows).round(1), "died": rng.integers(0, 2, rows)}
    pd.DataFrame(columns).to_csv(exports / "stroke.csv", index=False, sep=";")
    lab.owner("lyon", "dataset", "remove", "data")
    steward.go("Datasets", "Add a dataset", "stroke.csv")
    steward.fill({"Which column": "record"})
    steward.enter("Preview")
    take("columns", "document.querySelector('[name=path]').value = '/srv/exports/stroke.csv'")
    steward.fill({"File or folder": str(exports / "stroke.csv")})
    steward.enter("Continue")
    steward.fill({"Name": "stroke", "ann": True, "bob": True, "train": True, "stats": True, "pointers": True})
    steward.enter("Name")
    terms = {
        "title": "Blood pressure after stroke",
        "purpose": "To predict death within six months.",
        "reference": "EC-14",
    }
    cohort = lab.connect().search("stroke").study(tmp_path / "study", **terms).where("age >= 50")
    until(lambda: lab.listing("lyon", "study", "list"))
    steward.go("Inbox", "Review the study", "Approve this study")
    cohort.describe(["age", "pressure"])
    lab.background(fedmq.Experiment(Recovery(), cohort, steps=200).run, 100_000)
    lab.pending()
    steward.go("Inbox", "Review the plan", "Approve")
    bob = lab.connect("bob")
    bob.search("stroke").submit(Survival())
    bob["lyon"].dataset("stroke")["pressure"].mean().request("to calibrate the cuffs")
    until(lambda: steward.enter("Overview") or ("round 3" in steward.text and "of 200" in steward.text))
    take("overview")
    steward.enter("Review the plan")
    take("plan")
    steward.go("Overview", "Cancel", "Studies", "Blood pressure")
    take("study")
    _add_a_year(Site(lab.homes["lyon"]))
    steward.go("Disclosures")
    take("disclosures")


def _add_a_year(site):
    rng, [latest] = random.Random(0), site.audit.latest(1, "release")
    of_study = {key: value for key, value in latest.items() if key not in ("number", "event")}
    private = {"researcher": "bob.1", "study": "", "title": "", "delta": 1e-5, "noise": 2.0, "rate": 0.02, "steps": 20}
    for days, details in ((200, {"protection": "secure"}), (330, private)):
        for _ in range(days * 2):
            moment = datetime.now(UTC) - timedelta(days=rng.triangular(days - 190, days))
            site.audit.record("release", **of_study | details | {"time": moment.isoformat(), "bytes": 41_000})
