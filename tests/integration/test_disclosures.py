"""What real work leaves in the account of disclosures."""

import csv
import io
import subprocess
from contextlib import closing
from dataclasses import replace

import pytest

import fedmq
from fedmq import Experiment
from fedmq.node.site import Site
from fedmq.node.state.operator import operator
from fedmq.researcher.client.channel import Channel
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.shared.serde.messages import Assignment, Masking, Remote, Search, Setup
from support import ROOT, hospitals, until
from support.accountant import opacus
from support.commands import cli_json, offer
from support.plans import Linear
from support.visitor import visiting


def by_kind(lab, *options):
    lines = lab.listing("lyon", "disclosures", *options)
    return {(line["kind"], line["protection"]): line for line in lines}


def test_each_kind_has_its_protection_its_bytes_and_who_decided(open_lab, tmp_path):
    lab = open_lab(nodes=("lyon", "nice", "oslo"))
    for node in ("nice", "oslo"):
        lab.set_rules(node, approval=False)
    with visiting(lab.homes["lyon"]) as maria:
        maria.get("/datasets/named/data").send("edit", researchers=["ann", "bob"], allow=["train", "stats"])
        lab.owner("lyon", "dataset", "edit", "data", "--researcher", "ann,bob", "--tag", "heart")
        cohort = lab.cohort()
        cohort.count(secure=False), cohort.count(secure=False), lab.cohort("bob").count(secure=True)
        cohort.submit(Linear())
        maria.get(f"/plans/{lab.pending()}").send("approve-1")
    Experiment(Linear(), cohort, secure=True).run(2)
    Experiment(Linear(), cohort).run(3)
    lines = by_kind(lab, "--researcher", "ann")
    assert {key: line["times"] for key, line in lines.items()} == {
        ("Descriptions of datasets", "clear"): 1,
        ("Statistics", "clear"): 2,
        ("Model updates", "secure"): 2,
        ("Model updates", "clear"): 3,
    }
    assert {line["decided_by"] for line in lines.values()} == {"maria (console)"}
    assert ("Statistics", "secure") in by_kind(lab, "--researcher", "bob")
    everything = lab.listing("lyon", "disclosures")
    sent = sum(entry["bytes"] for entry in lab.events("lyon", "release"))
    assert sum(line["bytes"] for line in everything if not line["kind"].startswith("Descriptions")) == sent
    exported = csv.DictReader(io.StringIO(lab.owner("lyon", "disclosures", "--csv").removeprefix("\ufeff")))
    assert [int(row["bytes"]) for row in exported] == [line["bytes"] for line in everything]


def test_the_privacy_cost_is_that_of_the_rounds_together(open_lab):
    lab = open_lab(approval=False)
    hospitals()["nice"].to_csv(path := lab.folder / "kept.csv", index=False)
    offer(lab.homes["lyon"].path, path, "kept", "--epsilon", 50, "--delta", 1e-6, allow="train")
    cohort = lab.connect().search("kept")
    for noise, rounds in ((1.0, 2), (2.0, 1)):
        Experiment(Linear(), cohort, batch_size=20, steps=3, dp=fedmq.DP(noise=noise, delta=1e-5)).run(rounds)
    line = by_kind(lab, "--dataset", "kept")["Model updates", "clear"]
    assert (line["times"], line["delta"], line["decided_by"]) == (3, 1e-6, operator())
    assert line["epsilon"] == pytest.approx(opacus((1.0, 0.2, 6), (2.0, 0.2, 3), delta=1e-6), rel=1e-4)
    assert line["epsilon"] == pytest.approx(lab.listing("lyon", "dataset", "show", "kept")["budget"]["spent"])


def test_a_value_from_pointers_names_just_the_datasets_that_it_is_from(open_lab):
    lab = open_lab()
    for name in ("first", "second", "third"):
        offer(lab.homes["lyon"].path, lab.folder / "lyon.csv", name, allow="pointers")
    lyon = lab.connect()["lyon"]
    first, second, _ = (lyon.dataset(name)["a"] for name in ("first", "second", "third"))
    lab.owner("lyon", "release", "approve", (total := first + second).request("to plot"))
    total.get(), lyon.put([1.0]).get()
    lines = by_kind(lab)
    assert lines["Values through pointers", "clear"]["dataset"] == "first, second"
    assert lines["Researchers' own objects", "clear"]["dataset"] == ""
    assert ("Values through pointers", "clear") in by_kind(lab, "--dataset", "second")
    assert ("Values through pointers", "clear") not in by_kind(lab, "--dataset", "third")


def test_a_moved_object_and_a_derived_shape_are_booked_under_their_researcher_and_dataset(open_lab):
    lab = open_lab(nodes=("lyon", "nice"), objects=True)
    offer(lab.homes["lyon"].path, lab.folder / "lyon.csv", "first", allow="pointers")
    federation = lab.connect()
    federation["lyon"].put([1.0]).move(federation["nice"])
    assert by_kind(lab)["Researchers' own objects", "clear"]["researcher"] == "ann"
    assert (column := federation["lyon"].dataset("first")["a"]).shape == (60,)
    before = by_kind(lab, "--dataset", "first")["Shapes of remote objects", "clear"]["times"]
    assert column.mean().shape == ()
    assert by_kind(lab, "--dataset", "first")["Shapes of remote objects", "clear"]["times"] > before


def test_a_study_has_its_own_account_with_its_secure_rounds(open_lab, tmp_path):
    lab = open_lab(nodes=("lyon", "nice", "oslo"), approval=False)
    study = lab.cohort().study(tmp_path / "study", title="=Aspirin")
    for node in ("oslo", "nice", "lyon"):
        [proposal] = until(lambda node=node: lab.listing(node, "study", "list"))
        lab.owner(node, "study", "approve", proposal["id"])
    Experiment(Linear(), study, secure=True).run(1)
    lab.cohort().count()
    [updates] = [line for line in lab.listing("lyon", "disclosures") if line["kind"] == "Model updates"]
    assert updates in lab.listing("lyon", "disclosures", "--study", proposal["id"][:6]) and updates["times"] == 1
    assert "'=Aspirin" in lab.owner("lyon", "disclosures", "--csv")


def test_a_researcher_cannot_choose_what_a_disclosure_is_booked_under(open_lab, monkeypatch):
    lab = open_lab(nodes=("lyon", "nice", "oslo"), approval=False)
    cohort, made_up = lab.cohort(), Assignment("made-up")
    cohort.client.ask(Search(), ["lyon"], WaitPolicy(0, 30), Setup("x", "torch", {}), {"lyon": made_up})
    cohort.client.ask(Remote(Search(("x",)), datasets=("made-up",)), ["lyon"], WaitPolicy(0, 30))
    honest = Channel.ask

    def relabelled(channel, call, *rest, **more):  # in the researcher's own copy of fedmq
        if isinstance(call.request.command, Masking):
            call = replace(call, request=replace(call.request, assignments=dict.fromkeys(call.nodes, made_up)))
        return honest(channel, call, *rest, **more)

    monkeypatch.setattr(Channel, "ask", relabelled)
    pytest.raises(fedmq.ProtocolError, Experiment(Linear(), cohort, secure=True).run, 1).match("another dataset")
    assert {line["dataset"] for line in lab.listing("lyon", "disclosures")} == {"data", ""}


def test_a_home_of_the_first_release_is_summarised(tmp_path):
    subprocess.run(["tar", "--no-same-owner", "-xf", ROOT / "tests/fixtures/0.1.0.tar.xz", "-C", tmp_path], check=True)
    lines = cli_json("node", "disclosures", "--home", tmp_path / "lyon")
    with closing(Site.open(tmp_path / "lyon")) as site:
        rounds = [entry for entry in site.audit.entries("release") if entry["command"] == "train"]
        assert all(run.plan and run.dataset for run in site.runs.all())
        assert site.openings.by_use("data", "ann")["train"]
    updates = [line for line in lines if line["kind"] == "Model updates"]
    assert sum(line["times"] for line in updates) == len(rounds) > 0
    assert {(line["protection"], line["decided_by"], line["epsilon"]) for line in updates} == {("", "", None)}
