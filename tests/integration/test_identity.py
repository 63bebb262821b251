"""Who the patients are is said by the owner: by flags, at a terminal or in the console, and in a simulation by `id`."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch

import fedmq
from fedmq import ConfigError, DataError, Experiment, PolicyError, RoundError
from support import table
from support.commands import offer
from support.plans import Linear
from support.visitor import visiting

pytestmark = pytest.mark.slow

PATIENT = np.arange(180) // 3
VISITS = table(180, 0).assign(
    mrn=[f"M{4100 + number}" for number in PATIENT],
    name=[f"Name{number}" for number in PATIENT],
    born=pd.Timestamp("1935-01-01") + pd.to_timedelta(PATIENT * 400, unit="D"),
)


class Listing(Linear):
    """The weight of each training row's number becomes 1."""

    lr: float = 1.0

    def model(self):
        return torch.nn.Embedding(200, 1, _weight=torch.zeros(200, 1))

    def data(self, source):
        return source.frame()["number"].tolist()

    def loss(self, model, batch):
        return -model(batch).sum()


def trained_on(cohort, **options):
    (experiment := Experiment(Listing(), cohort, holdout=0.4, **options)).run(1, progress=False)
    return set(np.flatnonzero(experiment.model().weight.detach()).tolist())


@pytest.fixture
def lab(open_lab):
    made = open_lab(approval=False)
    VISITS.to_csv(made.folder / "visits.csv", index=False)
    made.home, made.export = made.homes["lyon"].path, made.folder / "visits.csv"
    return made


def choices(lab):
    shown = lab.listing("lyon", "dataset", "show", "visits")
    return shown["identifier"], shown["patients"], shown["hidden"], shown["opened"]


def test_without_a_terminal_it_stops_until_flags_settle_each_column(lab):
    stored = set(lab.home.glob("datasets/*"))
    with pytest.raises(ConfigError, match=r"(?s)'mrn' looks like a record number.*'name'.*'born'.*--id COLUMN"):
        offer(lab.home, lab.export, "visits")
    with pytest.raises(ConfigError, match="'born' looks like a date of birth"):
        offer(lab.home, lab.export, "visits", "--id", "mrn", "--hide", "name", "--yes")
    assert set(lab.home.glob("datasets/*")) == stored and not lab.connect().search("visits")
    offer(lab.home, lab.export, "visits", "--id", "mrn", "--hide", "name", "--open", "born")
    assert choices(lab) == ("mrn", 60, ["name"], ["born"])
    assert lab.events("lyon", "dataset added")[-1]["opened"] == ["born"]


def test_a_column_that_is_new_in_an_update_stops_it(lab):
    offer(lab.home, lab.export, "visits", "--id", "mrn", "--hide", "name", "--open", "born")
    VISITS.assign(contact=[f"user{number}@example.org" for number in PATIENT]).to_csv(lab.export, index=False)
    with pytest.raises(ConfigError, match="'contact' looks like a way to reach someone"):
        lab.owner("lyon", "dataset", "update", "visits")
    assert "contact" not in lab.connect().search("visits")[0].columns
    lab.owner("lyon", "dataset", "update", "visits", "--hide", "contact")
    assert choices(lab) == ("mrn", 60, ["name", "contact"], ["born"])


def at_a_terminal(lab, answers):
    access = ["--name", "visits", "--allow", "train", "--researcher", "all", "--home", lab.home]
    command = [sys.executable, "-m", "fedmq", "node", "dataset", "add", lab.export, *access]
    ours, theirs = pty.openpty()
    process, screen = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs), b""
    os.close(theirs)
    os.write(ours, "".join(f"{answer}\n" for answer in answers).encode())
    with suppress(OSError):  # which is how a terminal ends
        while block := os.read(ours, 4096):
            screen += block
    os.close(ours)
    return process.wait(), screen.decode()


def test_at_a_terminal_it_asks_and_shows_what_will_be_opened(lab):
    code, screen = at_a_terminal(lab, ["none", "", "", "", "n"])
    assert code == 1 and not lab.connect().search("visits")
    code, screen = at_a_terminal(lab, ["", "nobody", "MRN", "", "y", "n", "y"])
    assert code == 0 and "There is no column 'nobody'" in screen
    opened = screen[screen.index("will be open") : screen.index("Open them?")]
    assert "born" in opened and "Name0" not in opened and "M4100" not in opened
    assert choices(lab) == ("mrn", 60, ["mrn", "name"], ["born"])


def test_the_console_asks_too_and_hides_what_is_doubtful_until_it_is_switched_on(lab):
    with visiting(lab.homes["lyon"], lab.export.parent) as maria:
        page = maria.get("/datasets/read", path=lab.export)
        offered = page.ticked("offered")
        assert not {"mrn", "name", "born"} & set(offered)
        page = page.send("draft", offered=[*offered, "born"], step="continue")
        assert page.focus == "patients"
        page = page.send("draft", patients="column:mrn", step="continue")
        assert page.send("result", name="visits", allow=["train"], researchers=["all"], step="apply").status == 200
        VISITS.assign(phone=PATIENT).to_csv(lab.export, index=False)
        page = maria.get("/datasets/named/visits/read")
        assert "phone" not in page.ticked("offered") and "It is new" in page.text
        assert page.send("draft", step="continue").send("result", step="apply").status == 200
    identifier, patients, hidden, opened = choices(lab)
    assert (identifier, patients, sorted(hidden), opened) == ("mrn", 60, ["mrn", "name", "phone"], ["born"])


def test_a_patient_keeps_their_side_from_export_to_export_under_a_hidden_identifier(lab):
    frame = VISITS[["mrn", "a"]].assign(number=range(180))
    frame[3:].to_csv(lab.export, index=False)
    offer(lab.home, lab.export, "visits", "--id", "mrn", "--hide", "mrn")
    before = trained_on(lab.connect().search("visits"))
    assert 50 < len(before) < 160 and all(3 * (number // 3) in before for number in before)
    frame.assign(a=0.5).sample(frac=1, random_state=0).to_csv(lab.export, index=False)
    lab.owner("lyon", "dataset", "update", "visits")
    assert trained_on(lab.connect().search("visits")) - {0, 1, 2} == before


@pytest.mark.parametrize("flag", ["--hide", "--open"])
@pytest.mark.parametrize("save", ["to_csv", "to_parquet"])
def test_a_record_number_that_is_not_named_still_keeps_a_patient_together(lab, flag, save):
    getattr(VISITS[["mrn", "a"]].assign(number=range(180)), save)(lab.export, index=False)
    assert "share a value of 'mrn' count as one patient" in offer(lab.home, lab.export, "visits", flag, "mrn")
    [entry] = cohort = lab.connect().search("visits")
    assert choices(lab)[:2] == (None, 60) and ("mrn" in entry.columns) == (flag == "--open")
    for rows in (trained_on(cohort), trained_on(cohort.where("number", "<", 150))):
        assert rows == {3 * (row // 3) + visit for row in rows for visit in range(3)}


def test_a_run_stops_when_an_export_has_other_keys_for_its_rows_even_if_it_accepts_new_data(lab):
    (experiment := Experiment(Linear(), lab.cohort(), holdout=0.3, accept_new_data=True)).run(1)
    frame = pd.read_csv(lab.folder / "lyon.csv")
    frame.round(2).to_csv(lab.folder / "lyon.csv", index=False)
    lab.owner("lyon", "dataset", "update", "data")
    for refused in (experiment.evaluate, lambda: experiment.run(2)):
        with pytest.raises(RoundError, match="trained on could now be held out"):
            refused()


def test_a_simulation_gives_no_statistics_of_such_a_column(simulate):
    cohort = simulate({"a": VISITS.assign(mrn=4_100_001 + PATIENT)}, fedmq.Policy(min_cell=1)).search()
    for column in ("mrn", "name", "born"):
        with pytest.raises(PolicyError, match=f"'{column}' looks like .*no statistics"):
            cohort.crosstab(column, "y")
    assert list(cohort.describe()) == ["a", "b", "c", "y", "value"]


def test_a_value_that_repeats_by_chance_does_not_stop_a_simulations_holdout(simulate):
    marker = 300_001 + 7 * np.minimum(np.arange(180), 177)
    frame = VISITS[["a"]].assign(
        number=range(180), marker=marker, remark=[f"remark {n % 120} in full" for n in range(180)]
    )
    assert trained_on(simulate({"a": frame}).search())


def test_a_simulation_splits_and_clips_only_once_it_knows_the_patients(simulate):
    frame = VISITS.assign(number=range(180), ward=np.arange(180) % 20)
    cohort = simulate({"a": frame}).search()
    for options in ({"holdout": 0.4}, {"holdout": 0.4, "group": "ward"}, {"dp": fedmq.DP(noise=1, delta=1e-5)}):
        with pytest.raises(DataError, match=r"repeats.*simulate\(..., id='mrn'\)"):
            Experiment(Linear(), cohort, **options).run(1)
    with pytest.raises(DataError, match="'mrn' looks like a record number and repeats"):
        trained_on(simulate({"a": frame}, id="number").search())
    by_id = trained_on(simulate({"a": frame}, id="mrn").search())
    assert by_id == trained_on(cohort, group="mrn") == {3 * (row // 3) + visit for row in by_id for visit in range(3)}
    with pytest.raises(DataError, match="^a: .*no column 'patient'"):
        fedmq.simulate({"a": frame}, id="patient")
