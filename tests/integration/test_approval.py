"""No line of a plan runs before its owner has approved that text, for that researcher and that dataset."""

import dataclasses
import hashlib
import logging
import time
from datetime import datetime, timedelta

import pytest

import fedmq
from fedmq import ConfigError, Experiment, PolicyError
from fedmq.node.site import Site
from fedmq.shared.serde.messages import Setup
from support import until
from support.plans import Linear, Logistic


@pytest.fixture
def lab(open_lab):
    return open_lab()


def announced(cls):
    print("top-level code ran")
    return cls


@announced
class Loud(Logistic):
    pass


def approved(lab, plan, researcher="ann", *options):
    cohort = lab.cohort(researcher)
    assert cohort.submit(plan)["lyon"].status == "pending"
    lab.owner("lyon", "plan", "approve", lab.pending(), *options)
    return cohort


def test_a_round_waits_for_approval_and_then_goes_on_by_itself(lab, caplog, capsys):
    caplog.set_level(logging.INFO)
    run = lab.background(Experiment(Loud(), lab.cohort()).run, 2)
    plan, told = lab.pending(), []
    assert plan == hashlib.sha256(Loud().source().encode()).hexdigest()
    until(lambda: told.append(capsys.readouterr().err) or "approve" in "".join(told))
    assert f"Waiting for lyon: approval pending. Its owner must run `fedmq node plan show {plan[:12]}`" in "".join(told)
    lab.owner("lyon", "plan", "show", plan[:8])
    assert [job["status"] for job in lab.listing("lyon", "job", "list")] == ["waiting"]
    assert "top-level code ran" not in caplog.text
    lab.owner("lyon", "plan", "approve", plan[:8])
    run.result(60)
    assert "printed: top-level code ran" in caplog.text


def test_an_approval_covers_one_text_one_researcher_and_one_dataset(lab):
    cohort = approved(lab, Linear())
    lab.owner(
        "lyon", "dataset", "add", lab.folder / "lyon.csv", "--name", "other", "--allow", "train", "--researcher", "all"
    )
    Experiment(Linear(lr=0.01), cohort).run(1)
    assert cohort.submit(Linear(lr=0.3))["lyon"].status == "approved"
    assert lab.cohort("bob").submit(Linear())["lyon"].status == "pending"
    assert lab.connect().search("other").submit(Linear())["lyon"].status == "pending"
    approved(lab, Logistic(), "ann")
    assert cohort.submit(Logistic(target="a"))["lyon"].status == "pending"


def test_a_removed_dataset_takes_its_approvals_with_it(lab):
    cohort = approved(lab, Linear())
    lab.owner("lyon", "dataset", "remove", "data")
    with pytest.raises(PolicyError, match="no dataset 'data'"):
        cohort.submit(Linear())
    lab.owner(
        "lyon", "dataset", "add", lab.folder / "lyon.csv", "--name", "data", "--allow", "train", "--researcher", "ann"
    )
    assert cohort.submit(Linear())["lyon"].status == "pending"


def test_an_approval_runs_out(lab):
    soon = datetime.now() + timedelta(seconds=1.5)
    cohort = approved(lab, Linear(), "ann", "--until", soon.isoformat())
    until(lambda: lab.listing("lyon", "plan", "list")[0]["status"] == "expired")
    assert cohort.submit(Linear())["lyon"].status == "pending"
    for date in ("2001-01-01", "next week"):
        with pytest.raises(ConfigError, match="--until"):
            lab.owner("lyon", "plan", "approve", lab.pending(), "--until", date)
    lab.set_rules("lyon", approval_days=30)
    lab.owner("lyon", "plan", "approve", lab.pending())
    ends = datetime.fromisoformat(lab.listing("lyon", "plan", "list")[0]["until"])
    assert ends.timestamp() == pytest.approx(time.time() + 30 * 86_400, abs=300)


def test_a_rejection_carries_its_reason(lab):
    experiment = Experiment(Linear(), lab.cohort())
    run = lab.background(experiment.run, 1)
    lab.owner("lyon", "plan", "reject", plan := lab.pending(), "--reason", "No ethics vote\x1b[0m yet")
    with pytest.raises(PolicyError, match=r"lyon: The owner rejected .*: No ethics vote<U\+001B>\[0m yet"):
        run.result(60)
    lab.owner("lyon", "plan", "approve", plan)
    experiment.run(1)
    assert len(experiment.history) == 1


class Endless(Linear):
    def loss(self, model, batch):
        time.sleep(600)


def test_revoking_stops_a_running_job_while_the_policy_is_broken(lab):
    run = lab.background(Experiment(Endless(), approved(lab, Endless())).run, 1)
    until(lambda: [job["status"] for job in lab.listing("lyon", "job", "list")] == ["running"])
    whole = (policy := lab.homes["lyon"].path / "policy.toml").read_text()
    policy.write_text("min_rows = [")
    lab.owner("lyon", "plan", "revoke", lab.listing("lyon", "plan", "list")[0]["hash"])
    until(lambda: [job["status"] for job in lab.listing("lyon", "job", "list")] == ["waiting"])
    policy.write_text(whole)
    pytest.raises(PolicyError, run.result, 60).match("revoked")


def test_revoking_stops_a_running_job_and_releases_nothing(lab):
    run = lab.background(Experiment(Endless(), approved(lab, Endless())).run, 1)
    [job] = until(lambda: [job for job in lab.listing("lyon", "job", "list") if job["status"] == "running"])
    lab.owner("lyon", "plan", "revoke", job["plan"], "--reason", "consent withdrawn")
    with pytest.raises(PolicyError, match="revoked.*consent withdrawn"):
        run.result(60)
    assert not lab.events("lyon", "release")


def test_what_the_owner_is_shown(lab, tmp_path):
    cohort = approved(lab, Logistic())
    (tmp_path / "words.txt").write_text("abc")
    lab.background(Experiment(Logistic(target="a"), cohort, assets={"words": tmp_path / "words.txt"}).run, 1)
    shown = lab.owner("lyon", "plan", "show", lab.pending())
    text = "".join(line[7:] + "\n" for line in shown.splitlines() if line[4:6] == " |")
    assert text == Logistic(target="a").source()
    assert "-FIXED = {'target': 'y'}\n+FIXED = {'target': 'a'}" in shown
    assert f"words/words.txt\n    new, 3 bytes, SHA-256 {hashlib.sha256(b'abc').hexdigest()}" in shown
    assert "pending  ann         data" in shown and "can vary without a new approval: ()" in shown


@pytest.mark.parametrize(
    "hidden", ["\u202e", "\u2066", "\u200b", "\r", "\x1b", "\x0c", "\u2028", "\u3164", "\U000e0041"]
)
def test_hidden_characters_are_made_visible(lab, hidden):
    setup = Setup(f"safe = 1  # {hidden}import os\nPLAN = '{hidden}'\n", "torch", {})
    Site(lab.homes["lyon"]).approvals.submit(setup, "ann.1", "data", 9)
    shown = lab.owner("lyon", "plan", "show", setup.plan_hash) + lab.owner("lyon", "plan", "list")
    assert hidden not in shown and f"# <U+{ord(hidden):04X}>import os" in shown
    assert all(f"Line {line}: U+{ord(hidden):04X}" in shown for line in (1, 2))


def test_submit_reports_imports_that_a_node_lacks(lab):
    class Needy(Linear):
        def loss(self, model, batch):
            import a_package_that_nobody_has  # noqa: F401

    with pytest.warns(UserWarning, match="lyon lacks a_package_that_nobody_has"):
        assert dataclasses.astuple(lab.cohort().submit(Needy())["lyon"]) == ("pending", ("a_package_that_nobody_has",))


def test_undecided_plans_are_limited(open_lab):
    cohort = open_lab(max_queued=2).cohort()
    for target in "ab":
        cohort.submit(Logistic(target=target))
    with pytest.raises(fedmq.PolicyError, match="max_queued"):
        cohort.submit(Logistic(target="c"))


def test_an_asset_that_the_owner_has_not_seen_needs_a_new_decision(lab, tmp_path):
    cohort, assets = approved(lab, Linear()), {"words": tmp_path / "words.txt"}
    for text in ("one", "two"):
        assets["words"].write_text(text)
        assert cohort.submit(Linear(), assets=assets)["lyon"].status == "pending"
        lab.owner("lyon", "plan", "approve", lab.pending())
        Experiment(Linear(), cohort, assets=assets).run(1)


def test_extending_one_approval_does_not_overturn_anothers_rejection(lab):
    approved(lab, Linear())
    lab.cohort("bob").submit(Linear())
    lab.owner("lyon", "plan", "reject", plan := lab.pending(), "--reason", "no")
    lab.owner("lyon", "plan", "approve", plan, "--until", "2999-01-01")
    pytest.raises(ConfigError, lab.owner, "lyon", "plan", "approve", plan).match("Say whom you mean")
    assert [row["status"] for row in lab.listing("lyon", "plan", "list")] == ["approved", "rejected"]
