"""The owner's rules, limits and commands, on a running node."""

import logging
import sqlite3
import time

import numpy as np
import pytest
import torch

import fedmq
from fedmq import ConfigError, DataError, Experiment, PlanError, PolicyError
from fedmq.shared import seeds
from support import bits, table, until
from support.plans import Linear, Logistic, Net, flat, gradient


@pytest.fixture
def lab(open_lab):
    return open_lab(approval=False)


def add(lab, name, *options, frame=None):
    (table(40, 5) if frame is None else frame).to_csv(lab.folder / f"{name}.csv", index=False)
    return lab.owner("lyon", "dataset", "add", lab.folder / f"{name}.csv", "--name", name, *options)


def test_a_dataset_is_open_only_to_whom_and_for_what_its_owner_said(lab):
    add(lab, "closed", "--allow", "evaluate", "--researcher", "bob", "--tag", "2024", "--tag", "lung")
    assert not lab.connect("ann").search("closed")
    bob = lab.connect("bob")
    closed = bob.search("lung", "2024")
    assert not bob.search("lung", "2025")
    assert Experiment(Linear(), bob.search("data")).evaluate("mse", on=closed).rows == {"lyon": 40}
    with pytest.raises(PolicyError, match="does not allow 'train'"):
        Experiment(Linear(), closed).run(1)
    guessed = fedmq.Cohort(lab.connect("ann"), closed)
    with pytest.raises(PolicyError, match="no dataset 'closed' that ann may use"):
        Experiment(Linear(), guessed).evaluate("mse", on=guessed)


class Repeats(Linear):
    def loader(self, dataset, batch_size, training):
        return torch.utils.data.DataLoader(dataset, batch_size, sampler=[0, 1] * 50)


class Slow(Linear):
    seconds: float = 600

    def loss(self, model, batch):
        time.sleep(self.seconds)
        return super().loss(model, batch)


class Greedy(Linear):
    def loss(self, model, batch):
        return torch.ones(2**28).sum()


@pytest.mark.parametrize(
    ("rules", "plan", "settings", "refusal"),
    [
        ({"min_rows": 61}, Linear(), {}, "min_rows, 61"),
        ({"min_rows": 40}, Linear(), {"holdout": 0.5}, "fewer training rows"),
        ({}, Linear(), {"steps": 1, "batch_size": 1}, "fewer than 10 distinct rows"),
        ({}, Logistic(), {"steps": 3, "batch_size": 3}, "fewer than 10 distinct rows"),
        ({}, Repeats(), {}, "fewer than 10 distinct rows"),
        ({"min_update_rows": 33}, Linear(), {"steps": 1}, "fewer than 33 distinct rows"),
        ({"max_steps": 5}, Linear(), {"steps": 6}, "max_steps"),
        ({"max_steps": 5}, Linear(), {"epochs": 3}, "max_steps"),
        ({"max_seconds": 1}, Slow(), {}, "max_seconds"),
        ({"max_payload_mib": 1}, Net(hidden=40_000), {}, "max_payload_mib"),
        ({"max_memory_mib": 300}, Greedy(), {}, "max_memory_mib"),
    ],
)
def test_limits(lab, rules, plan, settings, refusal):
    cohort = lab.cohort()
    lab.set_rules("lyon", **rules)
    with pytest.raises((PolicyError, PlanError), match=f"(?s)^lyon: .*{refusal}"):
        Experiment(plan, cohort, **settings).run(1)
    assert all(release["command"] == "inspect" for release in lab.events("lyon", "release"))


def test_the_short_end_of_a_pass_does_not_trip_the_limit_on_distinct_rows(lab):
    experiment = Experiment(Linear(), lab.cohort(), steps=1, batch_size=19)
    experiment.run(9)
    assert len(experiment.history) == 9


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("min_row = 3", "'min_row' is not a key. Did you mean min_rows"),
        ('min_rows = "many"', "min_rows must be a whole number"),
        ("confine = 0", "confine must be true or false"),
        ('device = "gpu"', "device must be"),
        ("min_rows = = 3", "not valid TOML"),
        ('[datasets.x]\nalow = ["train"]', "Did you mean allow"),
        ('[datasets.x]\nallow = ["everything"]', "everything is not a use"),
        ("[datasets.x]\nmin_rows = 3", "belongs above the first"),
        ('[datasets.x]\nallow = ["train"]', "no such dataset"),
    ],
)
def test_a_mistake_in_the_policy_is_an_error(lab, line, problem):
    (lab.homes["lyon"].path / "policy.toml").write_text(line)
    with pytest.raises(ConfigError, match=problem):
        lab.owner("lyon", "policy", "check")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_policy_as_windows_saves_it_keeps_its_comments(lab, encoding):
    path = lab.homes["lyon"].path / "policy.toml"
    path.write_bytes("# décidé\r\nmin_rows = 25\r\n".encode(encoding))
    add(lab, "more", "--allow", "train,stats", "--researcher", "ann")
    rules = lab.listing("lyon", "policy", "show")
    assert (rules["min_rows"], rules["datasets"]) == (
        25,
        {"more": {"allow": ["train", "stats"], "researchers": ["ann"]}},
    )
    assert "# décidé" in path.read_text()


def test_work_waits_while_the_policy_is_broken_or_the_node_is_paused(lab, capsys):
    experiment, told = Experiment(Linear(), lab.cohort()), []
    lab.set_rules("lyon", min_rows="oops")
    run = lab.background(experiment.run, 1)
    until(lambda: told.append(capsys.readouterr().err) or "blocked. Its policy.toml has an error" in "".join(told))
    lab.owner("lyon", "pause")
    lab.set_rules("lyon", min_rows=10)
    until(lambda: told.append(capsys.readouterr().err) or "lyon: paused" in "".join(told))
    assert lab.connect("bob").nodes()[0].paused and not lab.events("lyon", "release")
    lab.owner("lyon", "unpause")
    run.result(60)


def test_the_owner_cancels_a_job(lab):
    run = lab.background(Experiment(Slow(), lab.cohort()).run, 1)
    [job] = until(lambda: [job for job in lab.listing("lyon", "job", "list") if job["status"] == "running"])
    assert (job["researcher"], job["dataset"], job["round"]) == ("ann", "data", 1)
    lab.owner("lyon", "job", "cancel", job["id"])
    with pytest.raises(PolicyError, match="owner cancelled"):
        run.result(60)
    until(lambda: not list((lab.homes["lyon"].path / "scratch").iterdir()))


def test_researchers_take_turns_and_get_their_own_replies(open_lab):
    lab = open_lab(approval=False, concurrent_jobs=1, max_queued=3)
    lab.owner("lyon", "pause")
    rates = [("ann", 0.1), ("ann", 0.2), ("ann", 0.3), ("bob", 0.4), ("bob", 0.5)]
    experiments, runs = [Experiment(Linear(lr=lr), lab.cohort(name), batch_size=None) for name, lr in rates], []
    start = flat(experiments[0].model())
    for experiment in experiments:
        runs.append(lab.background(experiment.run, 1))
        until(lambda: len(lab.listing("lyon", "job", "list")) == len(runs))
    with pytest.raises(PolicyError, match="3 jobs of yours.*max_queued"):
        Experiment(Linear(), lab.cohort("ann")).run(1)
    lab.owner("lyon", "unpause")
    for run, experiment, (_, lr) in zip(runs, experiments, rates, strict=True):
        run.result(60)
        np.testing.assert_allclose(flat(experiment.model()), start - lr * gradient(table(60, 1), start), atol=1e-7)
    assert [release["researcher"][:3] for release in lab.events("lyon", "release")] == [
        "ann",
        "bob",
        "ann",
        "bob",
        "ann",
    ]


@pytest.mark.parametrize("raised", ["ValueError", "DataError"])
def test_an_errors_words_and_a_plans_prints_stay_in_the_nodes_log(lab, caplog, capsys, raised):
    class Leaks(Linear):
        ours: bool = False

        def data(self, source):
            secret = str(source.frame()["a"][0])
            print("printed", secret)
            raise (fedmq.DataError if self.ours else ValueError)(secret)

    caplog.set_level(logging.INFO)
    with pytest.raises(PlanError, match=f"raised {raised} at its line") as caught:
        Experiment(Leaks(ours=raised == "DataError"), lab.cohort()).run(1)
    secret = str(table(60, 1)["a"][0])
    assert secret not in str(caught.value) + capsys.readouterr().out + lab.owner("lyon", "audit", "show")
    assert f"{raised}: {secret}" in caplog.text and until(lambda: f"printed {secret}" in caplog.text)


def test_hidden_renamed_and_identifying_columns(lab):
    class Sees(Linear):
        def data(self, source):
            assert source.frame().columns.tolist() == ["a", "b", "c", "value", "patient"]
            assert source.frame()["patient"].dtype == "int64" and source.arrays("value")[0].shape[1] == 3
            return super().data(source)

    frame = table(240, 0).rename(columns={"a": "A"}).assign(patient=[f"Doe {row // 4}" for row in range(240)])
    options = ["--id", "patient", "--hide", "patient", "--hide", "y", "--rename", "A=a"]
    add(lab, "wards", "--allow", "train", "--researcher", "ann", *options, frame=frame)
    held_out = Experiment(Sees(), lab.connect().search("wards"), holdout=0.5).evaluate("mse").rows["lyon"]
    assert held_out % 4 == 0
    assert b"Doe" not in b"".join(path.read_bytes() for path in (lab.homes["lyon"].path / "datasets").iterdir())


def test_a_changed_file_stops_a_run_until_its_owner_accepts_the_change(lab):
    experiment = Experiment(Linear(), lab.cohort(), accept_new_data=True)
    experiment.run(1)
    (lab.folder / "lyon.csv").touch()
    experiment.run(2)
    table(60, 1)[1:].to_csv(lab.folder / "lyon.csv", index=False)
    before = bits(experiment.model())
    with pytest.raises(DataError, match="has changed.*dataset update data"):
        experiment.run(3)
    assert bits(experiment.model()) == before
    lab.owner("lyon", "dataset", "update", "data")
    experiment.run(3)
    assert (
        lab.listing("lyon", "dataset", "show", "data")["rows"]
        == experiment._run.directory.records[-1].rows["lyon"]
        == 59
    )
    assert len(list((lab.homes["lyon"].path / "datasets").iterdir())) == 1


def test_the_audit_log_has_every_request_decision_and_release(open_lab):
    lab = open_lab()
    run = lab.background(Experiment(Linear(), lab.cohort()).run, 1)
    lab.owner("lyon", "plan", "approve", plan := lab.pending())
    run.result(60)
    entries = {entry["event"]: entry for entry in lab.listing("lyon", "audit", "show")}
    assert {"dataset added", "answer", "plan submitted", "request", "plan approved", "release"} <= entries.keys()
    for event in ("request", "plan approved", "release"):
        assert (entries[event]["researcher"], entries[event]["plan"], entries[event]["dataset"]) == (
            "ann.1",
            plan,
            "data",
        )
    assert entries["plan approved"]["by"] and entries["release"]["bytes"] > 32
    assert "is whole" in lab.owner("lyon", "audit", "verify")


@pytest.mark.parametrize(
    ("tampering", "found"),
    [
        ("UPDATE audit SET entry = replace(entry, 'paused', 'unpaused') WHERE number = 3", "entry 3 was edited"),
        ("DELETE FROM audit WHERE number = 2", "entry 2 was removed"),
        ("DELETE FROM audit WHERE number = 1", "entry 1 was removed"),
        ("DELETE FROM audit WHERE number = 4", "removed"),
        ("DELETE FROM audit; DELETE FROM settings", "removed"),
        (
            "UPDATE audit SET number = -number WHERE number IN (2, 3); "
            "UPDATE audit SET number = 5 + number WHERE number < 0",
            "entry 2 was edited, moved",
        ),
        (
            "INSERT INTO audit SELECT 5, entry, link FROM audit WHERE number = 4",
            "entry 5 was edited, moved or inserted",
        ),
    ],
)
def test_tampering_with_the_audit_log_shows_also_after_later_entries(lab, tampering, found):
    lab.owner("lyon", "pause")
    lab.owner("lyon", "unpause")
    with sqlite3.connect(lab.homes["lyon"].path / "node.sqlite") as database:
        database.executescript(tampering)
    for _ in range(2):
        with pytest.raises(ConfigError, match=found):
            lab.owner("lyon", "audit", "verify")
        lab.owner("lyon", "pause")


def test_values_that_a_plan_mistakes_for_column_names_stay_on_the_node(lab, caplog):
    class Mistaken(Logistic):
        def data(self, source):
            return source.arrays("y", features=source.frame()["name"])

    add(lab, "named", "--allow", "train", "--researcher", "all", frame=table(40, 5).assign(name="patient 17"))
    with pytest.raises(DataError, match="a column that the dataset does not have") as raised:
        Experiment(Mistaken(), lab.connect().search("named")).run(1)
    assert "patient 17" not in str(raised.value) and "patient 17" in caplog.text


def test_a_group_cannot_split_a_few_rows_off(lab):
    add(lab, "rare", "--allow", "train", "--researcher", "all", frame=table(40, 5).assign(flag=[1] + [0] * 39))
    between_the_two = sum(seeds.derive("group", flag) / 2**63 for flag in "01") / 2
    with pytest.raises(PolicyError, match="single rows out"):
        Experiment(Linear(), lab.connect().search("rare"), holdout=between_the_two, group="flag").run(1)


def test_a_quiet_run_loses_its_weights_first_and_is_forgotten_later(lab):
    experiment, home = Experiment(Net(), lab.cohort()), lab.homes["lyon"].path
    for _ in range(12):
        experiment.gradients()
    [folder] = (home / "runs").iterdir()
    assert len(list((folder / "replies").iterdir())) <= 8

    def after(days):
        lab.stop("lyon")
        with sqlite3.connect(home / "node.sqlite") as database:
            database.execute("UPDATE runs SET quiet = ?", [days * 86_400])
        lab.start("lyon")

    experiment.run(1)
    after(days=10)
    until(lambda: not any((folder / "blobs").iterdir()))
    experiment.run(2)
    after(days=200)
    until(lambda: not folder.exists())
    with pytest.raises(fedmq.RoundError, match="keep_runs_days"):
        experiment.run(3)
