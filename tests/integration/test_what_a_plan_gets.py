"""A plan gets the rows, columns and files that the owner opened, and no others."""

import gc
import os
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

from fedmq import ConfigError, DataError, Experiment
from fedmq.node.datasets import readers
from fedmq.node.state.reading import Reading
from support import table, until
from support.commands import offer
from support.plans import Linear

CSV = table(30, 0).to_csv(index=False)


@pytest.fixture
def lab(open_lab):
    return open_lab(approval=False, min_rows=2)


def test_only_a_file_that_was_read_to_its_last_value_counts_as_whole(tmp_path):
    frame, tensor = table(30, 0), torch.zeros(30, 3)
    cases = [
        (True, "plain.csv", lambda path: path.write_text(f"\n{CSV}\n"), {}),
        (False, "titled.csv", lambda path: path.write_text(f"For the ward\n{CSV}"), {}),
        (False, "remark.csv", lambda path: path.write_text(f"{CSV}\nNote: one has withdrawn\n"), {}),
        (False, "skipped.csv", lambda path: path.write_text(CSV), {"skip": [7]}),
        (False, "late.csv", lambda path: path.write_text(CSV * 2), {"header": 32}),
        (True, "bare.csv", lambda path: path.write_text(CSV.partition("\n")[2]), {"columns": list("abcde")}),
        (False, "book.xlsx", lambda path: frame.to_excel(path, index=False), {}),
        (True, "plain.parquet", frame.to_parquet, {}),
        (False, "indexed.parquet", frame.set_axis([f"P{number}" for number in range(30)]).to_parquet, {}),
        (True, "all.npz", lambda path: np.savez(path, x=tensor, y=tensor), {}),
        (False, "some.npz", lambda path: np.savez(path, x=tensor, y=tensor), {"columns": ["x"]}),
        (True, "all.pt", lambda path: torch.save(tensor, path), {}),
        (False, "slice.pt", lambda path: torch.save(tensor[:20], path), {}),
    ]
    for whole, name, write, flags in cases:
        write(tmp_path / name)
        assert readers.read(tmp_path / name, Reading(**flags)).is_whole_file == whole, name


class Opening(Linear):
    def data(self, source):
        source.path.read_bytes()
        return super().data(source)


def test_a_plan_does_not_get_a_file_with_more_in_it(lab):
    (lab.folder / "skipped.csv").write_text(CSV)
    offer(lab.homes["lyon"].path, lab.folder / "skipped.csv", "skipped", "--skip", 7)
    with pytest.raises(DataError, match="source.path is not available"):
        Experiment(Opening(), lab.connect().search("skipped")).run(1)


class Searching(Linear):
    """Prints all the text that it can reach: in any table in memory, in any file it holds open, in its folders."""

    def data(self, source):
        tables = [one for one in gc.get_objects() if type(one).__name__ == "Table"]
        paths = [Path(path) for name in source._reader.table.paths for path in source.frame()[name]]
        beside = {file for path in paths for file in Path(str(path).partition(".files")[0] + ".files").rglob("*")}
        held = [os.pread(number, 1 << 20, 0) for number in range(3, 64) if self.readable(number)]
        print("labels", *(series.labels for one in tables for series in one.columns.values()), sep="\n")
        print("held", any(b"withdrawn" in content for content in held))
        print("files", len([file for file in beside if file.is_file()]), *(path.resolve() for path in beside), sep="\n")
        print("end")
        return torch.utils.data.TensorDataset(torch.zeros(len(source), 3).double(), torch.zeros(len(source)).double())

    def readable(self, number):
        try:
            return os.pread(number, 1, 0)
        except OSError:
            return False


def found_by_a_plan(cohort, caplog):
    caplog.set_level("INFO", "fedmq.node.sandbox.pool")
    caplog.clear()
    Experiment(Searching(), cohort).run(1)
    until(lambda: "printed: end" in caplog.text)
    return "\n".join(record.args[1] for record in caplog.records if "printed" in record.msg)


def test_a_worker_never_holds_the_rows_outside_its_where(lab, caplog):
    table(40, 0).assign(consent=["given", "withdrawn"] * 20).to_csv(lab.folder / "consent.csv", index=False)
    offer(lab.homes["lyon"].path, lab.folder / "consent.csv", "consent")
    cohort = lab.connect().search("consent")
    everything, selected = (found_by_a_plan(one, caplog) for one in (cohort, cohort.where("consent", "==", "given")))
    assert "withdrawn" in everything and "held True" in everything
    assert "withdrawn" not in selected and "held False" in selected


def test_a_scans_path_does_not_hold_a_hidden_name_and_its_neighbours_are_those_selected(lab, caplog):
    for number in range(6):
        (folder := lab.folder / "scans" / f"Name{number}").mkdir(parents=True)
        for modality in ("T1", "face"):
            scan = nibabel.Nifti1Image(np.zeros((2, 2, 2), np.float32), np.eye(4))
            nibabel.save(scan, folder / f"Name{number}_{modality}.nii.gz")
        (folder / "letter.txt").write_text("Dear colleague")
    rows = "".join(f"Name{number},{number % 2}\n" for number in range(6))
    (lab.folder / "scans/participants.csv").write_text(f"name,odd\n{rows}")
    offer(lab.homes["lyon"].path, lab.folder / "scans", "scans", "--hide", "name", "--hide", "face")
    cohort = lab.connect().search("scans")
    for selected, count in ((cohort, 6), (cohort.where("odd", "==", 1), 3)):
        found = found_by_a_plan(selected, caplog)
        assert "Name" not in found and f"files\n{count}\n" in found


def test_an_image_goes_by_a_pseudonym_and_goes_with_its_dataset(lab, caplog):
    for number in range(6):
        (folder := lab.folder / "pictures" / ("benign", "malignant")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(folder / f"Name{number}.png")
    (folder / "Names.txt").write_text("a list")
    offer(lab.homes["lyon"].path, lab.folder / "pictures", "pictures")
    found = found_by_a_plan(lab.connect().search("pictures"), caplog)
    assert "Name" not in found and "files\n6\n" in found and "/malignant/" in found
    lab.owner("lyon", "dataset", "remove", "pictures")
    assert not list(lab.homes["lyon"].path.glob("datasets/pictures*"))
    assert len(list(lab.folder.glob("pictures/*/*.png"))) == 6


def test_images_on_another_file_system_are_copied(lab, caplog):
    if not os.access("/dev/shm", os.W_OK) or Path("/dev/shm").stat().st_dev == lab.folder.stat().st_dev:
        pytest.skip("there is no second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        for number in range(4):
            (folder := Path(elsewhere, ("benign", "malignant")[number % 2])).mkdir(exist_ok=True)
            Image.new("L", (4, 4), number).save(folder / f"Name{number}.png")
        offer(lab.homes["lyon"].path, elsewhere, "pictures")
        found = found_by_a_plan(lab.connect().search("pictures"), caplog)
    assert "Name" not in found and "files\n4\n" in found
    copies = lab.homes["lyon"].path.glob("datasets/*.files/*/*.png")
    assert {Image.open(path).tobytes() for path in copies} == {bytes([number]) * 16 for number in range(4)}


def test_an_approval_covers_only_the_assets_that_were_shown(open_lab):
    lab = open_lab()
    (asset := lab.folder / "steering.txt").write_text("row 7")
    (cohort := lab.cohort()).submit(Linear())
    plan = lab.pending()
    assert "Assets: none" in lab.owner("lyon", "plan", "show", plan)
    cohort.submit(Linear(), assets={"steering": asset})
    with pytest.raises(ConfigError, match="new assets: steering"):
        lab.owner("lyon", "plan", "approve", plan)
    assert "steering" in lab.owner("lyon", "plan", "show", plan)
    lab.owner("lyon", "plan", "approve", plan)
    assert cohort.submit(Linear(), assets={"steering": asset})["lyon"].status == "approved"


def test_an_owner_who_approves_is_told_what_updates_reveal_without_a_budget(open_lab):
    lab = open_lab()
    lab.cohort().submit(Linear())
    plan = lab.pending()
    for verb in ("show", "approve"):
        assert "can reveal single rows" in lab.owner("lyon", "plan", verb, plan)
    lab.owner("lyon", "dataset", "update", "data", "--epsilon", 3, "--delta", 1e-5)
    assert "can reveal single rows" not in lab.owner("lyon", "plan", "show", plan)
