"""A steward decides, stops work and answers for what left, by keyboard in real Chromium, beside a running node."""

import csv
import time
import zipfile
from datetime import date, timedelta

import pandas as pd
import pytest

import fedmq
from fedmq import Experiment
from support import FEATURES, hospitals, until
from support.commands import offer
from support.plans import Linear, Logistic, Net

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"
IN_A_MONTH = (date.today() + timedelta(days=30)).isoformat()


class Slow(Linear):
    def loss(self, model, batch):
        time.sleep(0.01)  # </li><img src=x onerror=alert(1)>
        return super().loss(model, batch)


class Disguised(Linear):
    def loss(self, model, batch):
        bаtch = batch  # Its second letter is Cyrillic.
        model.bias.data = bаtch[1][:1]
        return super().loss(model, batch)


def test_a_plan_is_read_with_its_files_approved_until_a_day_and_revoked(lab, steward, tmp_path):
    cohort, words = lab.cohort(), tmp_path / "words.txt"
    words.write_text("alpha\nbeta\n")
    cohort.submit(Net(), assets={"words": words})
    steward.go("Inbox")
    steward.inspect("inbox")
    steward.go("Review the plan")
    assert steward.text.index("In plain words") < steward.text.index("The exact text")
    assert steward.sees("a neural network with PyTorch", "It names a, b, c, y.", "336 bytes", "an aid, not a proof")
    assert steward.download("Download").read_text() == "alpha\nbeta\n"
    steward.fill({"Last day": IN_A_MONTH})
    steward.enter("Last day")
    steward.enter("Change the last day")
    assert steward.value("Last day") == IN_A_MONTH and steward.sees(f"until {IN_A_MONTH} 23:59")
    words.write_text("alpha\ngamma\n")
    cohort.submit(Net(), assets={"words": words})
    steward.go("Inbox", "Review the plan")
    assert steward.text.count("words/words.txt") == 1 and steward.all(".files .badge") == ["changed", "approved before"]
    assert (steward.all(".removed"), steward.all(".added")) == (["-beta"], ["+gamma"])
    steward.inspect("plan")
    steward.enter("Read")
    assert steward.all(".code li") == ["alpha", "gamma"]
    steward.inspect("asset")
    steward.go("Back to the plan")
    steward.enter("Approve with no end")
    assert steward.sees("with no end") and lab.listing("lyon", "plan", "list")[0]["until"] is None
    first_tab, page = steward.browser.current_window_handle, steward.browser.current_url
    steward.browser.switch_to.new_window()
    steward.browser.get(page)
    steward.enter("Revoke")
    assert steward.focus.startswith("Reason")
    steward.fill({"Reason": "It overfits."})
    steward.enter("Reason")
    steward.browser.close()
    steward.browser.switch_to.window(first_tab)
    steward.enter("Change the last day")
    assert "has changed since it was shown" in steward.focus
    pytest.raises(fedmq.PolicyError, cohort.submit, Net()).match("revoked the plan .*It overfits")
    steward.go("Plans")
    steward.inspect("plans")


def test_a_near_copy_of_a_refused_plan_and_disguised_characters_are_marked(lab, steward):
    cohort = lab.cohort()
    cohort.submit(Linear())
    lab.owner("lyon", "plan", "approve", digest := lab.pending())
    lab.owner("lyon", "plan", "revoke", digest, "--reason", MARKUP)
    source = Disguised().source().replace("Cyrillic.", "Cyrillic.\u202e")
    lab.submit_text(source)
    steward.go("Inbox", "Review the plan")
    line = next(number for number, text in enumerate(source.split("\n"), 1) if "Cyrillic" in text)
    assert steward.sees(
        f"near copy of the plan {digest[:12]}",
        f"The reason: {MARKUP}",
        "Changes since the revoked plan",
        f"Lines {line}, {line + 1}: U+0430 (cyrillic small letter a) could pass",
        f"Line {line}: U+202E (right-to-left override) is invisible",
        f"Line {line + 1}: It sets weights or buffers by hand",
    )
    assert steward.all(f"#line-{line} mark") == ["а", "<U+202E>"] and "since the approved" not in steward.text
    steward.inspect("near-copy")


def test_a_run_stays_cancelled_and_a_node_is_paused_while_its_policy_is_broken(lab, steward):
    lab.set_rules("lyon", approval=False)
    cohort, policy = lab.cohort(), lab.homes["lyon"].path / "policy.toml"
    running = lab.background(Experiment(Slow(), cohort, steps=2).run, 100_000)
    until(lambda: steward.enter("Refresh") or "round" in steward.text)
    steward.inspect("overview")
    steward.enter("Cancel")
    pytest.raises(fedmq.PolicyError, running.result, 60).match("owner cancelled this run")
    pytest.raises(fedmq.PolicyError, Experiment(Slow(), cohort, steps=2).run, 1).match("cancelled a run of this plan")
    steward.enter("Lift the cancel")
    running = lab.background(Experiment(Slow(), cohort, steps=30_000).run, 1)
    until(lambda: steward.enter("Refresh") or "of 30,000" in steward.text)
    policy.write_text(f"min_row = 3\n{policy.read_text()}")
    steward.enter("Pause all work")
    assert steward.all(".figure")[0] == "Paused" and not steward.all(".figure.good")
    until(lambda: [job["status"] for job in lab.listing("lyon", "job", "list")] == ["waiting"])
    steward.enter("Cancel")
    pytest.raises(fedmq.PolicyError, running.result, 60).match("owner cancelled this run")
    steward.enter("Resume work")
    assert steward.all(".figure")[0] == "Cannot work" and steward.sees("policy.toml has an error")
    steward.enter("All runs")
    steward.inspect("runs")


def test_a_study_is_decided_followed_accounted_for_and_ended(lab, steward, tmp_path):
    terms = {"title": f"Aspirin {MARKUP}", "purpose": "To learn.", "reference": "EC-12", "exact_times": True}
    cohort = lab.cohort().study(tmp_path / "study", **terms).where("a > b - 1")
    counting = lab.background(cohort.count)
    until(lambda: lab.listing("lyon", "study", "list"))
    steward.go("Inbox", "Review the study")
    assert steward.sees(MARKUP, "To learn.", "EC-12", "any expression", "exact times")
    steward.fill({"Last day": IN_A_MONTH})
    steward.enter("Last day")
    counting.result(60)
    training = lab.background(Experiment(Linear(), cohort).run, 3)
    lab.pending()
    steward.go("Inbox", "Review the plan", "Approve")
    training.result(60)
    steward.go("Studies")
    steward.inspect("studies")
    steward.enter("Aspirin")
    assert steward.sees("where a > b - 1", "Linear", "Model updates", f"{IN_A_MONTH} 23:59")
    steward.inspect("study")
    steward.enter("End it now")
    pytest.raises(fedmq.PolicyError, cohort.count, "y").match("ended the study")
    steward.go("Disclosures", "This month")
    steward.fill({"Time zone": "Europe/Paris", "Study": "Aspirin", "Last day": IN_A_MONTH})
    steward.enter("Last day")
    assert steward.sees("in the time zone Europe/Paris") and steward.all("svg rect")
    steward.inspect("disclosures")
    with steward.download("Download as CSV").open(encoding="utf-8-sig") as file:
        [updates] = [row for row in csv.DictReader(file) if row["kind"] == "Model updates"]
    assert (updates["times"], updates["protection"], updates["decided_by"]) == ("3", "clear", "maria (console)")
    steward.enter("Printable page")
    assert steward.sees("What left the node lyon", "Model updates", "Date and signature")
    steward.go("Back to the disclosures", "Model updates")
    assert [f"round {number}" in row for number, row in zip((3, 2, 1), steward.all("tbody tr"), strict=True)] == [
        True
    ] * 3
    steward.inspect("entries")
    steward.go("Audit log", "Verify the chain")
    assert steward.sees("is whole")
    steward.inspect("audit")
    steward.fill({"Containing": "ec-12"})
    steward.enter("Containing")
    assert steward.all("tbody th") == ["study submitted"]


def test_values_are_released_refused_or_lapse(lab, steward):
    offer(lab.homes["lyon"].path, lab.folder / "lyon.csv", "open", allow="pointers")
    column = lab.connect()["lyon"].dataset("open")["a"]
    single, whole, mean = column[0], column * 1, column.mean()
    single.request(MARKUP + "\u202e"), whole.request("to plot"), mean.request("to calibrate")
    steward.go("Inbox", "Review the value")
    assert steward.sees(MARKUP + "<U+202E>", "1 number:")
    steward.inspect("release")
    steward.fill({"Reason": "one patient"})
    steward.enter("Reason")  # It rejects, although the button to release comes first.
    pytest.raises(fedmq.GetNotPermittedError, single.get).match("one patient")
    steward.go("Inbox", "Review the value")
    assert steward.all(".notice") == ["It seems to have a value for each of the 60 rows of open."]
    steward.go("Release this value")
    assert len(whole.get()) == len(hospitals()["lyon"])
    steward.go("Disclosures")
    [row] = [row for row in steward.all("tbody tr") if "Values through pointers" in row]
    assert row.startswith("ann open Values") and row.endswith("maria (console)")
    steward.go("Datasets", "open", "Read it again", "Continue")
    assert steward.sees("the same rows, columns and values")
    steward.go("Apply this", "Releases")
    steward.inspect("releases")
    steward.enter("Release 3")
    assert steward.sees("lapsed", "was read again") and "Release this value" not in steward.text


def test_a_delivered_model_is_read_downloaded_and_used(lab, steward, exports):
    lab.set_rules("lyon", approval=False)
    experiment = Experiment(Logistic(), lab.cohort())
    experiment.run(2)
    experiment.deliver("risk", intended_use=f"Triage. {MARKUP} ![x](http://localhost:1/x) [y](javascript:1)")
    patients = hospitals()["nice"][FEATURES][:12]
    patients.to_csv(exports / "clinic.csv", index=False)
    patients[["a"]].to_csv(exports / "partial.csv", index=False)
    steward.go("Models")
    steward.inspect("models")
    steward.enter("risk")
    assert steward.sees(f"Triage. {MARKUP}") and not steward.all(".foreign a")
    steward.inspect("model")
    assert "risk/weights.safetensors" in zipfile.ZipFile(steward.download("Download the model")).namelist()
    steward.go("Score patients", "partial.csv", "Score them")
    assert steward.focus == "File or folder" and steward.sees("'b'")
    steward.inspect("scoring")
    steward.go("Choose another file", "clinic.csv", "Score them")
    steward.inspect("scores")
    scores = pd.read_csv(steward.download("Download the scores"))
    assert scores.iloc[:, -1].to_numpy() == pytest.approx(experiment.model().predict_proba(patients.to_numpy())[:, 1])
    assert lab.events("lyon", "prediction")[0]["by"] == "maria (console)"
