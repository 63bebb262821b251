"""Adding and updating a dataset, as its owner does."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import fedmq
from fedmq import DataError
from fedmq.node.state.catalog import Origin
from support import dicom, hospitals
from support.commands import offer
from support.plans import Linear


def snapshots_of(lab):
    return sorted(path.name.split(".")[0] for path in lab.homes["lyon"].path.glob("datasets/*"))


def test_add_shows_its_reading_and_update_remembers_it(open_lab, tmp_path):
    lab, path = open_lab(), tmp_path / "export.csv"
    path.write_text("Nr;Gewicht;Name\n1;1,234;a\n")
    flags = ["--decimal", ",", "--id", "nr", "--hide", "name", "--rename", "gewicht=weight", "--na", "gewicht=9,5"]
    shown = offer(lab.homes["lyon"].path, path, "export", *flags)
    assert "separator ';'" in shown and "1.234" in shown and "text (identifier)" in shown
    path.write_text("Nr;Gewicht;Name\n1;1,234;a\n2;2,345;b\n3;9,50;c\n")
    assert "2.345" in lab.owner("lyon", "dataset", "update", "export")
    facts = lab.listing("lyon", "dataset", "show", "export")
    assert (facts["rows"], facts["columns"]) == (3, {"Nr": "text", "weight": "float"})
    assert facts["notes"][-2:] == ["'Gewicht': read as missing: '9,5' in 1 cell.", "It had 1 row, and now has 3."]
    pytest.raises(DataError, lab.owner, "lyon", "dataset", "update", "export", "--na", "gewciht=1").match("no column")
    lab.owner("lyon", "dataset", "update", "export", "--hide", "gewicht")
    [entry] = lab.listing("lyon", "audit", "show", "--event", "dataset updated", "--last", 1)
    assert entry["hidden"] == ["name", "gewicht"]


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_file_that_is_added_twice_at_once_is_registered_at_most_once(open_lab, tmp_path, is_whole):
    lab, path = open_lab(), tmp_path / "export.parquet"
    path.write_bytes(hospitals()["nice"].to_parquet()[: None if is_whole else -20])
    flags = ["--name", "twice", "--allow", "stats", "--researcher", "all", "--home", lab.homes["lyon"].path]
    command = [sys.executable, "-m", "fedmq", "node", "dataset", "add", path, *flags]
    adding = [subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    errors = sorted(process.communicate()[1] for process in adding)
    assert ("exists" if is_whole else "cut short") in errors[1] and "Traceback" not in "".join(errors)
    assert bool(errors[0]) != is_whole
    assert snapshots_of(lab) == (["data", "twice"] if is_whole else ["data"])


def test_a_file_that_grows_while_it_is_read_is_refused(open_lab, tmp_path, monkeypatch):
    lab, path, origin_of = open_lab(), tmp_path / "export.csv", Origin.of
    path.write_text("age,sbp\n63,120\n")

    def as_the_export_goes_on(path):
        monkeypatch.undo()
        origin = origin_of(path)
        with path.open("a") as file:
            file.write("48,135\n")
        return origin

    monkeypatch.setattr(Origin, "of", as_the_export_goes_on)
    pytest.raises(DataError, offer, lab.homes["lyon"].path, path, "export").match("changed while it was being read")
    assert snapshots_of(lab) == ["data"]


def test_a_folder_that_fails_while_it_is_written_leaves_nothing(open_lab, tmp_path):
    lab, volume = open_lab(), np.ones((3, 4, 4))
    for patient in ("a", "b"):
        dicom.series(tmp_path / "export" / patient, volume, patient=patient)
    (last := tmp_path / "export/b/IM2").write_bytes(last.read_bytes()[:-4])
    pytest.raises(DataError, offer, lab.homes["lyon"].path, tmp_path / "export", "scans").match("cut short")
    assert snapshots_of(lab) == ["data"]


class MeanDensity(Linear):
    def data(self, source):
        import nibabel
        import torch

        frame = source.frame()
        densities = torch.tensor([nibabel.load(path).get_fdata().mean() for path in frame["scan"]])
        return torch.utils.data.TensorDataset(densities, torch.tensor(frame["density"].to_numpy()))

    def loss(self, model, batch):
        return sum(0 * parameter.sum() for parameter in model.parameters()) + (batch[0] - batch[1]).abs().max()


def test_a_plan_reads_dicom_series_and_sites_must_agree_on_their_orientation(simulate, tmp_path):
    for site, directions in (("lyon", [1, 0, 0, 0, 1, 0]), ("nice", [-1, 0, 0, 0, -1, 0])):
        for number in range(12):
            volume = np.full((2, 4, 4), 1024 + number)
            dicom.series(
                tmp_path / site / str(number), volume, patient=f"P{number}", ImageOrientationPatient=directions
            )
        (tmp_path / site / "labels.csv").write_text("PatientID,density\n" + "".join(f"P{n},{n}\n" for n in range(12)))
    cohort = simulate({site: tmp_path / site for site in ("lyon", "nice")}).search("data")
    assert next(fedmq.Experiment(MeanDensity(), cohort.without("nice")).rounds(1)).loss == 0
    with pytest.raises(DataError, match="LPS on lyon, RAS on nice.*--orient"):
        fedmq.Experiment(MeanDensity(), cohort).run(1)


@pytest.mark.parametrize("lower_case_at", [["a"], ["b"], ["a", "c"]])
def test_labels_are_matched_alike_whichever_site_has_which_spelling(simulate, lower_case_at):
    def site(name):
        stages = ["i", "ii", "iii"] if name in lower_case_at else ["I", "II", "III"]
        return hospitals()["lyon"].assign(stage=stages * 20, kell=["K", "k"] * 30 if name == "a" else "k")

    cohort = simulate({name: site(name) for name in "abc"}).search("data")
    assert {label.upper(): count for label, count in cohort.histogram("stage").items()} == {
        "I": 60,
        "II": 60,
        "III": 60,
    }
    assert cohort.histogram("kell").to_dict() == {"K": 30, "k": 150}


def test_a_criterion_on_times_with_a_zone_means_their_instant(simulate):
    times = pd.date_range("2024-06-01", periods=96, freq="15min", tz="America/New_York")
    sites = {
        "boston": pd.DataFrame({"at": times, "x": 1.0}),
        "lyon": pd.DataFrame({"at": times.tz_convert("CET"), "x": 1.0}),
    }
    late = simulate(sites).search("data").where("at", ">=", times[48].tz_convert("Asia/Tokyo"))
    assert late.describe("x").loc["count", "x"] == 96
