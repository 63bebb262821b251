"""Doing what a node's refusal says lets the work go on."""

import shutil
import time

import pytest

from fedmq import DataError, Experiment, PolicyError, RoundError
from support import table, until
from support.plans import Linear

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The cohort changes", "ignore:.*starts afresh")]


@pytest.fixture
def lab(open_lab):
    return open_lab(nodes=("lyon", "nice"), researchers=("ann",), approval=False)


def replace_data(lab, frame):
    frame.to_csv(lab.folder / "lyon.csv", index=False)
    lab.owner("lyon", "dataset", "update", "data")


class Choosy(Linear):
    def data(self, source):
        import torch

        rows = super().data(source)
        return rows if len(rows) > 60 else torch.utils.data.Subset(rows, [])


@pytest.mark.parametrize(("rows", "plan", "words"), [(6, Linear(), "min_rows"), (60, Choosy(), "no training rows")])
def test_a_node_with_too_little_is_left_out(lab, tmp_path, rows, plan, words):
    replace_data(lab, table(rows, 1))
    cohort = lab.cohort()
    with pytest.raises((PolicyError, DataError), match=f"lyon: .*{words}.*cohort.without"):
        Experiment(plan, cohort, tmp_path / "run").run(1)
    [report] = Experiment(plan, cohort.without("lyon"), tmp_path / "run").rounds(1)
    assert report.nodes == ("nice",)


def test_a_node_whose_holdout_has_moved_is_left_out(lab, tmp_path):
    def opened(cohort):
        return Experiment(Linear(), cohort, tmp_path / "run", holdout=0.3, accept_new_data=True)

    opened(lab.cohort()).run(1)
    replace_data(lab, table(60, 7))
    pytest.raises(RoundError, opened(lab.cohort()).run, 2).match("could now be held out.*cohort.without")
    *_, report = opened(lab.cohort().without("lyon")).rounds(2)
    assert report.nodes == ("nice",)


@pytest.mark.parametrize(("further", "words"), [(3, "stale or replayed"), (2, "no longer kept")])
def test_an_old_copy_of_a_runs_directory_goes_on_in_a_fork(lab, tmp_path, further, words):
    with lab.federation() as federation:
        experiment = Experiment(Linear(), federation.search("data"), tmp_path / "run")
        experiment.run(1)
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        experiment.run(further)
    until(lambda: not any(lab.homes["lyon"].path.glob("runs/*/replies/*")))
    copy = Experiment.resume(tmp_path / "copy", lab.connect())
    with pytest.raises(RoundError, match=f"{words}.*experiment.fork.*afresh=True"):
        copy.run(4)
    fork = copy.fork(tmp_path / "fork", afresh=True)
    fork.run(4)
    assert fork.history["round"].iloc[-1] == 4


def test_an_approval_outlasts_a_start_with_the_clock_a_year_ahead(open_lab, monkeypatch):
    lab = open_lab()
    cohort = lab.cohort()
    cohort.submit(Linear())
    lab.owner("lyon", "plan", "approve", lab.pending(), "--until", time.strftime("%F", time.gmtime(time.time() + 9e6)))
    (experiment := Experiment(Linear(), cohort)).run(1)
    lab.stop("lyon")
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time: now() + 365 * 86_400)
        lab.start("lyon")
        assert [one.status for one in cohort.submit(Linear()).values()] == ["pending"]
        lab.stop("lyon")
    lab.start("lyon")
    experiment.run(2)
    assert [plan["status"] for plan in lab.listing("lyon", "plan", "list")] == ["approved"]
