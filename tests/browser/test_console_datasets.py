"""A steward adds and changes datasets, by keyboard in real Chromium, beside a running node."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedmq
from fedmq import Experiment
from support import table
from support.plans import Linear

pytestmark = pytest.mark.slow


def test_a_file_is_chosen_mended_previewed_and_offered(lab, steward, exports):
    (exports / "2024").mkdir()
    rows = "".join(f"P{n:04};{70 + n},500;Name{n};{'a long remark ' * 5}\n" for n in range(30))
    (exports / "2024" / "export.csv").write_text(f"Patient;Gewicht;Name;remark\n{rows}")
    steward.go("Datasets", "Add a dataset")
    steward.inspect("choose")
    steward.go("2024/", "export.csv")
    assert steward.sees("Line 2, column 'Gewicht'", "with “Decimal mark”") and steward.focus == "Decimal mark"
    steward.inspect("reading-error")
    steward.fill({"Decimal mark": "a comma"})
    steward.enter("File or folder")  # Enter previews here,
    assert steward.sees("30 rows", "70.5", "P0000", "It looks like", "a long remark a long remark a long rema…")
    assert [steward.control(name).is_selected() for name in ("Patient", "Gewicht", "Name It")] == [False, True, False]
    steward.fill({"remark": False})
    steward.inspect("reading")
    steward.enter("Continue")
    assert steward.focus == "Which column identifies a patient?" and not steward.control("remark").is_selected()
    steward.fill({"Which column": "Patient"})
    steward.enter("Gewicht")  # continues here,
    assert steward.all("tbody th") == ["Patient", "Gewicht"] and "P0000" not in steward.text
    steward.fill({"Name": "weights", "Tags": "2024, adults", "ann": True, "stats": True, "Epsilon": "3"})
    steward.enter("Tags")  # and adds here.
    assert steward.focus == "Delta" and steward.value("Tags") == "2024, adults"
    steward.fill({"Delta": "0,00001", "I understand": True})
    steward.enter("Delta")
    assert steward.sees("Nobody could use weights", "only training") and steward.focus.startswith("train")
    steward.inspect("result")
    steward.fill({"train": True, "stats": False})
    steward.enter("Add the dataset")
    assert steward.sees("weights is now offered", "ε 0.00 of 3, at δ 0.00001", "No other dataset shares it")
    steward.inspect("dataset")
    [entry] = lab.connect().search("adults")
    assert dict(entry.columns) == {"Patient": "integer", "Gewicht": "float"}
    assert lab.events("lyon", "dataset added")[-1]["by"] == "maria (console)"
    steward.go("Datasets")
    steward.inspect("datasets")


def test_a_moved_workbook_with_a_renamed_sheet_and_column_is_read_again(lab, steward, exports):
    frame = table(40, 1)[["a", "b"]].assign(mrn=[f"M{4100 + n}" for n in range(40)])

    def save(path, sheet, frame):
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"note": ["x"]}).to_excel(book, sheet_name="About", index=False)
            frame.to_excel(book, sheet_name=sheet, index=False)

    save(exports / "old.xlsx", "Visits", frame)
    steward.go("Datasets", "Add a dataset", "old.xlsx")
    assert steward.focus == "Sheet"
    steward.fill({"Sheet": "Visits"})
    steward.enter("Preview")
    steward.fill({"Which column": "mrn"})
    steward.enter("Continue")
    steward.fill({"Name": "visits", "all": True, "stats": True})
    steward.enter("Name")
    (exports / "old.xlsx").unlink()
    save(exports / "new.xlsx", "Visits 2025", frame[:35].rename(columns={"mrn": "Number", "a": "alpha"}).assign(z=1))
    steward.go("Inbox", "Open visits")
    assert steward.sees("no longer where it was")
    steward.go("Choose another file", "new.xlsx")
    assert steward.sees("There is no sheet 'Visits'") and steward.focus == "Sheet"
    steward.fill({"Sheet": "Visits 2025"})
    steward.go("Preview", "Continue")
    assert steward.focus == "mrn is now"
    steward.inspect("renamed")
    steward.fill({"mrn is now": "Number", "a is now": "alpha"})
    steward.enter("Continue")
    assert (
        steward.sees("It had 40 rows, and now has 35.", "new.xlsx", "They are now: z.") and "absent" not in steward.text
    )
    assert lab.listing("lyon", "dataset", "show", "visits")["rows"] == 40
    steward.inspect("changes")
    steward.enter("Apply this")
    cohort = lab.connect().search("visits")
    assert set(cohort.describe().columns) == {"a", "b"} and next(iter(cohort)).identifier == "mrn"
    assert cohort.describe().loc["mean", "a"] == pytest.approx(frame["a"][:35].mean())


def test_a_folder_shows_its_classes_and_one_that_was_not_named_cannot_be_read(lab, steward, exports):
    for label, count in (("benign", 3), ("malignant", 1)):
        (exports / "skin" / label).mkdir(parents=True)
        for number in range(count):
            Image.fromarray(np.full((4, 4), number, np.uint8)).save(exports / "skin" / label / f"{number}.png")
    steward.go("Datasets", "Add a dataset", "skin/", "Choose this whole folder")
    assert steward.sees("benign: 3 images", "malignant: 1 image")
    steward.fill({"File or folder": str(lab.folder / "lyon.csv")})
    steward.enter("File or folder")
    assert steward.sees("The console may not read") and steward.focus == "File or folder"
    assert steward.value("File or folder") == str(lab.folder / "lyon.csv")


def test_withdrawing_access_and_tightening_the_policy_stop_the_work(lab, steward):
    lab.set_rules("lyon", approval=False)
    running = lab.background(Experiment(Linear(), lab.cohort()).run, 100_000)
    steward.go("Datasets", "data")
    steward.fill({"all": False, "bob": True, "Tags": "heart"})
    steward.enter("Tags")
    pytest.raises(fedmq.PolicyError, running.result, 60).match("no dataset 'data' that ann may use")
    cohort = lab.connect("bob").search("heart")
    assert cohort.count() > 10
    steward.go("Policy")
    steward.fill({"The fewest patients to train on": "many", "The fewest nodes": "4"})
    steward.enter("The fewest nodes")
    assert steward.focus.startswith("The fewest patients to train on") and steward.value("The fewest nodes") == "4"
    steward.inspect("policy")
    steward.fill({"The fewest patients to train on": "5000"})
    steward.enter("Save the policy")
    pytest.raises(fedmq.PolicyError, cohort.describe).match("min_rows, 5000")
    [change] = lab.events("lyon", "policy changed")
    assert (change["min_rows"], change["min_secure_nodes"], change["by"]) == (5000, 4, "maria (console)")
