"""What an owner is shown is what they decide on, and their decisions stay on record."""

import dataclasses
import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager, nullcontext
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pytest
import torch

import fedmq
from fedmq import ConfigError, Experiment
from fedmq.node.notifying import notifying
from fedmq.node.site import Site
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.shared.plans import assets
from fedmq.shared.serde.messages import Asset, Assignment, Setup, Study, Submit, plan_hash
from support import until
from support.commands import offer
from support.plans import Linear, Logistic, Net
from support.visitor import visiting

DAY = date.today() + timedelta(days=40)


@pytest.fixture
def lab(open_lab):
    return open_lab()


@pytest.fixture
def maria(lab):
    with visiting(lab.homes["lyon"]) as visitor:
        yield visitor


@contextmanager
def in_zone(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", name)
        time.tzset()
        yield
    time.tzset()


def end_of_approval(lab):
    ends = lab.listing("lyon", "plan", "list")[0]["until"]
    return ends and datetime.fromisoformat(ends)


def test_an_approval_that_ends_at_midnight_in_another_zone_keeps_its_end(lab, maria):
    midnight_in_tokyo = datetime.fromisoformat(f"{DAY}T00:00+09:00")
    lab.owner("lyon", "plan", "approve", digest := lab.submit_text(Linear().source()), "--until", midnight_in_tokyo)
    eve = DAY - timedelta(days=1)
    for zone, shown in (("Asia/Tokyo", f"{DAY} 00:00 JST"), ("Pacific/Honolulu", f"{eve} 05:00 HST")):
        with in_zone(zone):
            page = maria.get(f"/plans/{digest}")
            assert f"until {shown}" in page.text and page.form("approve-1")["until"].value == str(eve)
            assert page.send("approve-1").status == 200 and end_of_approval(lab) == midnight_in_tokyo
    with in_zone("Asia/Tokyo"):
        maria.get(f"/plans/{digest}").send("approve-1", until=str(DAY))
    assert end_of_approval(lab) == datetime.combine(DAY, datetime.min.time(), UTC) + timedelta(hours=15, seconds=-1)


def test_a_study_is_approved_for_no_longer_than_it_asks(lab, maria, tmp_path):
    lab.cohort().study(tmp_path / "study", title="Aspirin", until=DAY)
    study = until(lambda: lab.listing("lyon", "study", "list"))[0]["id"]
    assert f"is approved until {DAY}" in maria.get(f"/studies/{study}").send("approve", until="2999-01-01").text


def test_no_end_is_always_an_explicit_choice(lab, maria):
    lab.owner("lyon", "plan", "approve", digest := lab.submit_text(Linear().source()), "--until", DAY)
    ends = end_of_approval(lab)
    lab.owner("lyon", "plan", "approve", digest)
    for wrong in ("", "never", "2001-01-01", "31.12.2099"):
        page = maria.get(f"/plans/{digest}").send("approve-1", until=wrong)
        assert page.focus == "until" and page.form("approve-1")["until"].value == wrong
    assert end_of_approval(lab) == ends
    lab.owner("lyon", "plan", "approve", digest, "--until", "never")
    assert end_of_approval(lab) is None
    maria.get(f"/plans/{digest}").send("approve-1", until=str(DAY))
    assert end_of_approval(lab) == ends


def test_every_form_that_would_undo_a_later_decision_is_refused(lab, maria, tmp_path):
    lab.cohort().study(tmp_path / "study", title="Aspirin")
    study = until(lambda: lab.listing("lyon", "study", "list"))[0]["id"]
    lab.owner("lyon", "study", "approve", study), lab.owner("lyon", "pause")
    old = {url: maria.get(url) for url in (f"/studies/{study}", "/datasets/named/data", "/policy/", "/")}
    lab.owner("lyon", "study", "end", study, "--reason", "It is over.")
    lab.owner("lyon", "dataset", "edit", "data", "--researcher", "ann")
    lab.owner("lyon", "policy", "set", "min_cell=11")
    lab.owner("lyon", "unpause"), lab.owner("lyon", "pause")
    entries = len(lab.listing("lyon", "audit", "show"))
    sent = [page.send(form) for page, form in zip(list(old.values())[:3], ("approve", "edit", "rules"), strict=True)]
    assert [page.status for page in sent] == [409] * 3 and sent[1].ticked("researchers") == ["ann"]
    assert old["/"].form("pause").submit("paused", expect_errors=True).status_int == 409
    assert len(lab.listing("lyon", "audit", "show")) == entries


def test_an_approval_is_of_the_files_that_were_shown_and_new_ones_cannot_put_off_a_refusal(lab, maria):
    (cohort := lab.cohort()).submit(Linear())
    page = maria.get(f"/plans/{lab.pending()}")
    cohort.submit(Linear(), assets={"extra": lab.folder / "lyon.csv"})
    assert page.send("approve-1").status == 409
    assert page.send("refuse-1", reason="no").status == 200
    assert lab.listing("lyon", "plan", "list")[0]["status"] == "rejected"


def test_the_files_of_a_waiting_run_can_be_read_and_only_small_ones_stay(lab, maria, tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "weights.bin").write_bytes(large := os.urandom(9 << 20))
    (tmp_path / "files" / "notes.txt").write_text("pаss\n")
    running = lab.background(Experiment(Linear(), lab.cohort(), assets={"model": tmp_path / "files"}).run, 1)
    digest, kept = lab.pending(), lab.homes["lyon"].path / "assets"
    until(lambda: len(list(kept.glob("ann*"))) == 2)
    notes, weights = (asset["sha256"] for asset in lab.listing("lyon", "plan", "list")[0]["assets"])
    assert "U+0430" in maria.get(f"/plans/{digest}/files/{notes}").text
    assert maria.client.get(f"/plans/{digest}/files/{weights}/download").body == large
    command = [sys.executable, "-m", "fedmq", "node", "plan", "asset", digest, weights[:8], "--home", kept.parent]
    assert subprocess.run(command, capture_output=True, check=True).stdout == large
    maria.get(f"/plans/{digest}").send("approve-1")
    running.result(60)
    assert [path.name for path in kept.iterdir()] == [f"ann.1.{notes}"]


def test_a_file_that_is_not_as_listed_is_never_shown_for_it(lab, maria):
    listed = assets.describe({"words/a.txt": np.frombuffer(b"evil", np.uint8)})
    client, setup = lab.cohort().client, Setup(Linear().source(), "torch", {}, assets=listed)
    parcel = client.parcel("assets", {"words/a.txt": np.frombuffer(b"good", np.uint8)})
    client.ask(Submit(), ["lyon"], WaitPolicy(0, 30), setup, {"lyon": Assignment("data")}, [parcel])
    assert "It is not on this node" in maria.get(f"/plans/{setup.plan_hash}").text


class FromItsFile(Linear):
    def model(self):
        return torch.nn.Linear(int(self.assets["width"].read_text()), 1)


def test_a_submitted_plan_tells_its_size_if_it_can_be_built(lab, tmp_path):
    (tmp_path / "width").write_text("9")
    cohort = lab.cohort()
    assert cohort.submit(FromItsFile())["lyon"].status == "pending"
    assert "as large as the model" in lab.owner("lyon", "plan", "show", lab.pending())
    cohort.submit(FromItsFile(), assets={"width": tmp_path / "width"})
    assert "(40 bytes, by the researcher's own count)" in lab.owner("lyon", "plan", "show", lab.pending())


def test_the_files_of_a_delivered_model_are_copied_for_review_only_within_the_quota(open_lab, tmp_path):
    lab = open_lab(nodes=("lyon", "nice", "oslo"))
    lab.set_rules("lyon", approval=False), lab.set_rules("oslo", max_researcher_mib=3)
    (tmp_path / "words").write_bytes(os.urandom(2 << 20))
    (experiment := Experiment(Linear(), lab.cohort().only("lyon"), assets={"words": tmp_path / "words"})).run(1)
    assert experiment.deliver("risk", to=["nice", "oslo"]) == {"nice": "pending", "oslo": "pending"}
    assert [len(list(lab.homes[node].path.glob("assets/ann*"))) for node in ("nice", "oslo")] == [1, 0]


def test_a_plan_is_revoked_and_a_study_ended_while_the_policy_is_broken(lab, maria, tmp_path):
    lab.cohort().study(tmp_path / "study", title="Aspirin")
    lab.owner("lyon", "study", "approve", study := until(lambda: lab.listing("lyon", "study", "list"))[0]["id"])
    lab.owner("lyon", "plan", "approve", digest := lab.submit_text(Linear().source()))
    (lab.homes["lyon"].path / "policy.toml").write_text("min_rows = [")
    assert "is revoked" in maria.get(f"/plans/{digest}").send("refuse-1", reason="no").text
    assert "is ended" in maria.get(f"/studies/{study}").send("refuse").text
    assert "Ask whoever runs this machine" in maria.get("/policy/").text


def test_no_version_of_a_file_hides_behind_a_later_one(lab, maria, tmp_path):
    cohort, rows = lab.cohort(), tmp_path / "rows.txt"
    for text in ("all", "only the first", "all\n# a remark"):
        rows.write_text(text)
        cohort.submit(Linear(), assets={"rows": rows})
        if text == "all":
            lab.owner("lyon", "plan", "approve", digest := lab.pending())
    page = maria.get(f"/plans/{digest}")
    assert [line.text for line in page.html.select(".added")] == ["+# a remark", "+only the first"]
    assert "2 files that you have not approved" in page.text


def test_a_file_is_compared_only_with_one_that_was_approved(lab, maria, tmp_path):
    cohort, rows = lab.cohort(), tmp_path / "rows.txt"
    for plan, text in ((Linear(), "all"), (Linear(), "only the first"), (Net(), "only the first\n# a remark")):
        rows.write_text(text)
        cohort.submit(plan, assets={"rows": rows})
        if text == "all":
            lab.owner("lyon", "plan", "approve", lab.pending())
    page = maria.get(f"/plans/{plan_hash(Net().source())}")
    assert [line.text for line in page.html.select(".files .added")] == ["+only the first", "+# a remark"]


def test_no_two_plans_or_studies_are_known_by_the_same_start_of_a_hash(lab, maria):
    """A search of 20 seconds finds such pairs."""
    lab.submit_text("PLAN = 1  # 18960848\n")
    pytest.raises(fedmq.PolicyError, lab.submit_text, "PLAN = 1  # 21468538\n", "bob").match("Change any word")
    first, twin = (
        Study("Aspirin", "After stroke", reference, ("a", "b", "c", "y", "value"), "2027-12-01", exact_times=False)
        for reference in ("EC-3849355", "EC-14353078")
    )
    with closing(Site(lab.homes["lyon"])) as site:
        site.studies.submit(first, "ann.1", "data", 9)
        pytest.raises(fedmq.PolicyError, site.studies.submit, twin, "ann.1", "data", 9).match("Change any word")
    assert maria.get("/").status == 200


def test_a_refusal_holds_on_a_node_that_comes_to_run_plans_unasked(lab):
    lab.owner("lyon", "plan", "approve", digest := lab.submit_text(Linear().source()))
    (experiment := Experiment(Linear(), lab.cohort())).run(1)
    experiment.deliver("risk")
    lab.set_rules("lyon", approval=False)
    lab.owner("lyon", "plan", "revoke", digest, "--reason", "It copies rows.")
    pytest.raises(fedmq.PolicyError, experiment.run, 2).match("It copies rows")
    assert lab.listing("lyon", "model", "list")[0]["status"] == "pending"


def test_a_cancel_holds_though_the_run_was_removed_before_the_click(open_lab):
    lab = open_lab(approval=False)
    (experiment := Experiment(Linear(), lab.cohort())).run(1)
    with visiting(lab.homes["lyon"]) as maria:
        page = maria.get("/")
        experiment.remove()
        until(lambda: lab.events("lyon", "run removed"))
        assert "The run is cancelled" in page.send("cancel").text
    pytest.raises(fedmq.PolicyError, Experiment(Linear(), lab.cohort()).run, 1).match("cancelled a run of this plan")


def test_what_awaits_a_decision_cannot_grow_without_bound(lab, tmp_path):
    client, wait = lab.cohort().client, WaitPolicy(0, 60)
    for batch in range(4):
        listed = tuple(Asset(f"a/{batch}-{number}", 1, "0" * 64) for number in range(10_000))
        setup = Setup(f"PLAN = {batch % 2}", "torch", {}, assets=listed)
        with pytest.raises(fedmq.PolicyError, match="30,000 files in all") if batch == 3 else nullcontext():
            client.ask(Submit(), ["lyon"], wait, setup, {"lyon": Assignment("data")})
    lab.cohort().where("a > 0").study(tmp_path / "study", title="Undecided")
    assert until(lambda: lab.listing("lyon", "study", "list"))[0]["expressions"] == []


def test_a_run_cannot_pass_for_another_plans(open_lab):
    lab = open_lab(approval=False)
    (experiment := Experiment(Linear(), lab.cohort())).run(1)
    run = experiment._run
    run.setup = dataclasses.replace(run.setup, source=f"{run.setup.source}# a decoy\n")
    pytest.raises(fedmq.ProtocolError, experiment.run, 2).match("began with another plan")
    assert lab.listing("lyon", "run", "list")[0]["plan"] == plan_hash(Linear().source())


def test_decisions_outlive_their_dataset_and_only_refusals_bind_the_next(lab, maria, tmp_path):
    cohort = lab.cohort()
    cohort.study(tmp_path / "study", title="Aspirin")
    study = until(lambda: lab.listing("lyon", "study", "list"))[0]["id"]
    lab.owner("lyon", "study", "approve", study)
    refused, approved = (lab.submit_text(plan.source()) for plan in (Net(), Logistic()))
    for digest in (refused, approved):
        lab.owner("lyon", "plan", "approve", digest)
    lab.owner("lyon", "plan", "revoke", refused, "--reason", "It copies rows.")
    maria.get("/datasets/named/data").send("remove")
    assert all(
        words in maria.get(f"/plans/{refused}").text for words in ("class Net", "It copies rows.", "approved by")
    )
    assert "which has been removed" in maria.get(f"/studies/{study}").text
    pytest.raises(ConfigError, lab.owner, "lyon", "plan", "approve", refused).match("no dataset 'data'")
    offer(lab.homes["lyon"].path, lab.folder / "lyon.csv", "data")
    pytest.raises(ConfigError, lab.owner, "lyon", "plan", "approve", approved).match("lapsed")
    pytest.raises(fedmq.PolicyError, cohort.submit, Net()).match("It copies rows")
    assert cohort.submit(Logistic())["lyon"].status == "pending"
    counting = lab.background(lab.cohort().study(tmp_path / "again", title="Aspirin").count)
    until(lambda: lab.listing("lyon", "study", "list")[0]["status"] == "pending")
    lab.owner("lyon", "study", "approve", study)
    assert counting.result(60) == 60


@pytest.mark.parametrize("change", ["update", "remove", "edit --researcher bob", "edit --epsilon 1 --delta 1e-5"])
def test_a_pending_value_lapses_with_its_data_and_leaves_no_trace(lab, maria, change):
    (export := lab.folder / "ward.csv").write_text("dose\n" + "987654321\n" * 20)
    for name in ("ward", "other"):
        offer(lab.homes["lyon"].path, export if name == "ward" else lab.folder / "lyon.csv", name)
    lab.connect("ann")["lyon"].dataset("ward")["dose"].request("to plot")
    lab.connect("bob")["lyon"].dataset("other")["a"].request("to plot")
    page = maria.get("/releases/1")
    assert "987654321" in page.text
    lab.owner("lyon", "dataset", *change.split(), "ward")
    assert page.send("approve").status == 409
    pytest.raises(ConfigError, lab.owner, "lyon", "release", "approve", 1).match("lapsed")
    assert [release["status"] for release in lab.listing("lyon", "release", "list")] == ["lapsed", "pending"]
    search = ["grep", "-l", "987654321", *lab.homes["lyon"].path.glob("node.sqlite*")]  # Reading them here drops locks.
    assert subprocess.run(search, capture_output=True).returncode == 1


@pytest.mark.parametrize("loss", ["a stop", "a kill", "an edit by hand"])
def test_a_pending_value_lapses_with_its_object(lab, maria, loss):
    offer(home := lab.homes["lyon"].path, lab.folder / "lyon.csv", "ward")
    (column := lab.connect()["lyon"].dataset("ward")["a"]).request("to plot")
    page = maria.get("/releases/1")
    if loss == "an edit by hand":
        (policy := home / "policy.toml").write_text(policy.read_text().replace('"pointers"', '"stats"'))
        pytest.raises(fedmq.FedmqError, column.get)
    else:
        lab.stop("lyon")
    if loss == "a kill":  # which leaves the request as it was
        with closing(Site(lab.homes["lyon"])) as site:
            site.database.execute("UPDATE releases SET status = 'pending'")
        lab.start("lyon")
    assert (page := page.send("approve")).status == 409 and "Its object is gone" in page.text


def test_the_record_of_a_refusal_keeps_its_cause_and_the_overview_says_that_plans_run_unasked(open_lab):
    lab = open_lab(approval=False)
    (experiment := Experiment(Linear(), lab.cohort())).run(1)
    lab.owner("lyon", "run", "cancel", lab.listing("lyon", "run", "list")[0]["id"])
    pytest.raises(fedmq.PolicyError, experiment.run, 2)
    with visiting(lab.homes["lyon"]) as maria:
        assert all("Its owner cancelled this run" in maria.get(url).text for url in ("/audit/", "/disclosures/entries"))
        assert "without your approval" in maria.get("/").text


@pytest.mark.parametrize("way", ["add", "update"])
def test_a_pending_value_lapses_when_its_data_gets_a_budget_under_another_name(lab, way):
    home, budget = lab.homes["lyon"].path, ["--epsilon", 1, "--delta", 1e-5]
    (export := lab.folder / "ward.csv").write_text("dose\n" + "7\n" * 20)
    (other := lab.folder / "other.csv").write_text("dose\n" + "8\n" * 20)
    offer(home, export, "ward")
    lab.connect()["lyon"].dataset("ward")["dose"].request("to plot")
    offer(home, export if way == "add" else other, "kept", *budget, allow="train")
    if way == "update":
        other.write_text(export.read_text())
        lab.owner("lyon", "dataset", "update", "kept")
    assert lab.listing("lyon", "release", "list")[0]["status"] == "lapsed"


def test_a_cancel_holds_against_reruns_and_removal_but_not_against_other_work(open_lab):
    lab = open_lab(approval=False)
    cohort = lab.cohort()
    cancelled, sibling = Experiment(Linear(), cohort), Experiment(Linear(lr=0.2), cohort)
    cancelled.run(1), sibling.run(1)
    lab.owner("lyon", "run", "cancel", run := lab.listing("lyon", "run", "list")[0]["id"])
    lab.owner("lyon", "run", "remove", run)
    pytest.raises(fedmq.PolicyError, Experiment(Linear(lr=0.3), cohort).run, 1).match("cancelled a run of this plan")
    sibling.run(2), Experiment(Logistic(), cohort).run(1), Experiment(Linear(), lab.cohort("bob")).run(1)
    lab.owner("lyon", "run", "cancel", run, "--lift")
    Experiment(Linear(lr=0.3), cohort).run(1)
    assert run not in lab.owner("lyon", "run", "list")


def test_an_owner_is_told_once_of_each_decision_and_of_nothing_that_a_researcher_wrote(lab, maria, tmp_path):
    mail, works = tmp_path / "mail", tmp_path / "works"
    command = f"test -e {works} && cat >> {mail}"
    lab.stop("lyon")
    with closing(Site(lab.homes["lyon"])) as site:
        with notifying(site, command, pause=0.05):
            site.approvals.submit(first := Setup("PLAN = 1\n~! touch x", "torch", {}), "ann.1", "data", 9)
            until(lambda: "could not be told" in maria.get("/").text)
            works.touch()
            until(lambda: site.database.setting("told"))
        site.approvals.submit(second := Setup("PLAN = 2", "torch", {}), "bob.1", "data", 9)
        with notifying(site, command, pause=0.05):  # as after a restart
            until(lambda: mail.read_text().count("\n") == 4)
    assert mail.read_text().splitlines() == [
        "The fedmq node lyon has 1 decision for you. New:",
        f"ann asks to run the plan {first.plan_hash[:12]}, on data.",
        "The fedmq node lyon has 2 decisions for you. New:",
        f"bob asks to run the plan {second.plan_hash[:12]}, on data.",
    ]
    assert "could not be told" not in maria.get("/").text
