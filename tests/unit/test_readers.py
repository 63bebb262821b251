import gzip
import subprocess
import sys
from datetime import date, datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
import xlwt
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmq import DataError
from fedmq.node.datasets import readers
from fedmq.node.state.reading import Reading
from support import shared
from support.commands import cli_json, offer

CLEAN = 'id,age,weight,ward,seen,smoker\n007,63,1071.5,"Réa, sud",2024-01-15,true\n012,48,,Urgences,2024-02-20,false\n'
EXPECTED = {
    "id": ("text", ["007", "012"]),
    "age": ("integer", ["63", "48"]),
    "weight": ("float", ["1071.5", "nan"]),
    "ward": ("text", ["Réa, sud", "Urgences"]),
    "seen": ("date", ["2024-01-15 00:00:00", "2024-02-20 00:00:00"]),
    "smoker": ("boolean", ["True", "False"]),
}
FRENCH = (
    "id;age;weight;ward;seen;smoker;;\r\n"
    "007;63;1 071,5;Réa, sud;15/01/2024;TRUE;;\r\n"
    "012;48;NA;Urgences;20/02/2024;FALSE\r\n"
)


@pytest.fixture
def read(tmp_path):
    def contents(raw, **flags):
        (tmp_path / "table").write_bytes(raw.encode() if isinstance(raw, str) else raw)
        table = readers.read(tmp_path / "table", Reading(**flags))
        rows = np.arange(table.rows)
        return {name: (s.type, list(map(str, s.plain(rows).tolist()))) for name, s in table.columns.items()}

    return contents


@pytest.mark.parametrize(
    "raw",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        gzip.compress(CLEAN.encode()),
        CLEAN.replace("\n", "\r"),
        "Export of 2024\n\n" + CLEAN.replace(",63,", ", 63 ,").replace("\n012", "\n,,,\n012") + "\n\n",
        CLEAN.replace("1071.5", '"1,071.5"'),
        FRENCH.encode("cp1252"),
        "sep=;\n" + FRENCH,
        FRENCH.replace(";", "\t"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("2024-01-15", "15 Jan 2024").replace("2024-02-20", "2024-02-20T00:00:00Z"),
        CLEAN.replace("2024-01-15", "1/15/24").replace("2024-02-20", "2/20/24 12:00 AM"),
        CLEAN.replace("007", '="007"').replace(",,", ",#DIV/0!,").replace("63", "６３"),
        CLEAN.replace("\n007", "\n-,years,kg,-,yyyy-mm-dd,-\n007").replace("years", "[a]"),
        "# made by a script, in 2024\n" + CLEAN + CLEAN.split("\n")[0] + "\nTotal,111,1071.5\n\nSource: the ward\n",
    ],
)
def test_a_table_as_people_save_it(read, raw):
    assert read(raw) == EXPECTED


@pytest.mark.parametrize(
    ("raw", "problem"),
    [
        ("", "empty"),
        ("1,7\n3,4\n", "Line 1 holds values.*--columns"),
        ("63,male,?\n48,female,2\n", "Line 1 holds values"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "Line 4 has 3 values"),
        ('a,b\n1,"x\n2,y\n', "Line 2 is broken"),
        ("a,a\n1,2\n", "Several columns are named 'a'"),
        ("a,b\n" + "1,2\n" * 9 + "<5,2\n", "Line 11, column 'a': '<5' is not a number.*--na.*--text"),
        ("a,b\n" + "".join(f"{n},2\npending,2\npending,2\n" for n in range(10)), "'pending' is not a number"),
        ("a;b\n1,234;x\n2,345;y\n", "--decimal"),
        ("a;b\n1.234;x\n2.345;y\n", "--decimal"),
        ("a;b\n1,5;x\n2.5;y\n", "another decimal mark"),
        ("a,b\n01/02/2024,x\n03/04/2024,y\n", "Line 2.*--dates dmy"),
        ("a,b\n31/01/2024,x\n31/02/2024,y\n", "Line 3.*no day of the calendar"),
        (b"PK\x03\x04", "zip"),
    ],
)
def test_what_is_broken_or_ambiguous_is_named(read, raw, problem):
    with pytest.raises(DataError, match=problem):
        read(raw)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.floats(allow_nan=False), st.integers(-(10**17), 10**17)), min_size=1), st.sampled_from(",;\t")
)
def test_numbers_that_pandas_writes_come_back_exactly(tmp_path_factory, rows, separator):
    frame, path = pd.DataFrame(rows, columns=["x", "n"]), tmp_path_factory.getbasetemp() / "numbers.csv"
    frame.to_csv(path, sep=separator, index=False)
    assert {name: s.values.tolist() for name, s in readers.read(path).columns.items()} == frame.to_dict("list")


@settings(max_examples=300)
@given(st.text('ab1.,;"\n\r\t \0é-') | st.binary(max_size=40))
def test_any_file_gives_a_table_or_a_data_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    try:
        table = readers.read(path)
    except DataError:
        return
    assert {len(series.values) for series in table.columns.values()} == {table.rows}


def test_arrays_and_never_pickles(tmp_path):
    np.savez(tmp_path / "scans.npz", image=np.ones((4, 2, 2), np.uint8), label=np.array(list("abba")))
    table = readers.read(tmp_path / "scans.npz")
    assert (table.rows, table.columns["image"].values.shape, table.columns["label"].categories) == (
        4,
        (4, 2, 2),
        ["a", "b"],
    )
    for arrays, problem in (({"x": np.array([{}])}, "allow_pickle"), ({"x": np.ones(2), "y": np.ones(3)}, "lengths")):
        np.savez(tmp_path / "bad.npz", **arrays)
        with pytest.raises(DataError, match=problem):
            readers.read(tmp_path / "bad.npz")


@pytest.mark.parametrize(
    ("name", "shape"),
    [("montreal_bikes_2012", (310, 10)), ("world_bank_luxembourg", (1431, 64)), ("un_population", (7873, 7))],
)
def test_published_exports(name, shape):
    table = readers.read(shared("data", "messy", f"{name}.csv"))
    assert (table.rows, len(table.columns)) == shape


def test_values_in_the_published_exports():
    def column(name, label):
        return readers.read(shared("data", "messy", f"{name}.csv")).columns[label]

    assert column("montreal_bikes_2012", "Berri 1").values.sum() == 925_365
    assert str(column("montreal_bikes_2012", "Date").plain(np.array([1]))[0]).startswith("2012-01-02")
    assert column("un_population", "Value").values[0] == 6985.6


@pytest.mark.parametrize(("site", "rows"), [("cleveland", 303), ("hungarian", 294), ("switzerland", 123), ("va", 200)])
def test_the_raw_heart_files(site, rows):
    path = shared("data", "heart", f"processed.{site}.data")
    table, oracle = (
        readers.read(path, Reading(columns=list("abcdefghijklmn"))),
        pd.read_csv(path, header=None, na_values="?"),
    )
    np.testing.assert_array_equal(np.column_stack([series.values for series in table.columns.values()]), oracle)
    assert table.rows == rows


@pytest.mark.parametrize(
    ("raw", "flags", "expected"),
    [
        ("a;b\n1,234;x\n", {"decimal": ","}, ("float", ["1.234"])),
        ("a;b\n1,234;x\n", {"decimal": "."}, ("integer", ["1234"])),
        ("a;b\n1.234;0,5\n", {}, ("integer", ["1234"])),
        ("a,b\n01/02/2024,x\n", {"dates": "mdy"}, ("date", ["2024-01-02 00:00:00"])),
        ("a,b\n01/02/2024,13/02/2024\n", {}, ("date", ["2024-02-01 00:00:00"])),
        ("a,b\n-99,x\n3,y\n", {"na": ["-99"]}, ("integer", ["nan", "3.0"])),
        ("a,b\n-99.0,x\n3.5,y\n", {"na": ["-99"]}, ("float", ["nan", "3.5"])),
        ("a,b\n-99,x\n3,y\n", {"na": ["-99.0"]}, ("integer", ["nan", "3.0"])),
        (pd.DataFrame({"a": [-99, 3.5]}).to_parquet(), {"na": ["-99"]}, ("float", ["nan", "3.5"])),
        (pd.DataFrame({"a": ["x", "Void"]}).to_parquet(), {"na": ["void"]}, ("text", ["x", "None"])),
        (pd.DataFrame({"a": [1, None]}).to_parquet(), {"text": ["a"]}, ("text", ["1", "None"])),
        (
            pd.DataFrame({"a": [date.max, None], "b": [[1], []]}).to_parquet(),
            {"hide": ["b"]},
            ("date", ["9999-12-31 00:00:00", "None"]),
        ),
        ("a,b\n01.02.2024,x\n", {"dates": "mdy"}, ("date", ["2024-01-02 00:00:00"])),
        ("a,b\n25.12.2024,01/02/2024\n", {"dates": "mdy"}, ("date", ["2024-12-25 00:00:00"])),
        ("a,b\n250.00,x\n250,y\n", {"na": ["250.00"], "text": ["a"]}, ("text", ["None", "250"])),
        ("a,b\n+,1\n-,2\n,3\n", {}, ("text", ["+", "-", "None"])),
        ("a,b\n1,x\n3a,y\n", {"text": ["A"]}, ("text", ["1", "3a"])),
        ("a,b\nMale,1\n male ,1\nMale,1\nAa,1\naa,1\n", {}, ("text", ["Male"] * 3 + ["Aa", "aa"])),
        ("a,b\nŁódź,1\n".encode("cp1250"), {"encoding": "cp1250"}, ("text", ["Łódź"])),
        ("x,y\n9,9\na,b\n1,2\n3,4\n", {"header": 3, "skip": [5]}, ("integer", ["1"])),
        ("a   b\n 1.5  2\n-3    4\n", {}, ("float", ["1.5", "-3.0"])),
        ("a\n1,5\n2,25\n", {}, ("float", ["1.5", "2.25"])),
        ("a,b\n12%,x\n(3.5),y\n", {}, ("float", ["12.0", "-3.5"])),
    ],
    ids=lambda value: "parquet" if isinstance(value, bytes) and value.startswith(b"PAR1") else None,
)
def test_a_flag_or_the_rest_of_the_file_settles_a_doubt(read, raw, flags, expected):
    assert read(raw, **flags)["a"] == expected


@pytest.mark.parametrize(
    ("footer", "rows"),
    [
        ("Mean,49.5,129.5\nSD,5.9,5.9\nMax,59,139", 20),
        ("Total (n=20),990,2590", 20),
        (",990,2590", 20),
        ("Moyenne,49.5,129.5", 20),
        ("Confidential - do not distribute", 20),
        ("Max,59,139", 21),
        ("median,59,139", 21),
        ("Total (right),59,139", 21),
        (",990,139", 21),
        (",59,139", 21),
        ("P20", 21),
    ],
)
def test_a_footer_is_no_patient_and_a_patient_no_footer(read, footer, rows):
    body = "".join(f"P{number},{40 + number},{120 + number}\n" for number in range(20))
    assert len(read(f"id,age,sbp\n{body}{footer}\n")["age"][1]) == rows


def test_limits_among_numbers_and_a_damaged_workbook_are_named(read):
    pytest.raises(DataError, read, "a,b\n" + "<5,x\n" * 9 + "7,y\n").match("Line 2.*a limit among numbers")
    pytest.raises(DataError, read, b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(2000)).match("workbook is damaged")


def test_folders_that_are_no_classes_are_refused(tmp_path):
    for name in ("train/benign", "test/benign"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "0.png").touch()
    pytest.raises(DataError, readers.read, tmp_path).match("parts of a split")
    (tmp_path / "train" / "malignant").symlink_to(tmp_path / "test" / "benign")
    pytest.raises(DataError, readers.read, tmp_path / "train").match("link to a folder")


ROWS = [
    [7, 63, 1071.5, "Réa, sud", datetime(2024, 1, 15), True],
    [12, 48, None, "Urgences", datetime(2024, 2, 20), False],
]


def test_workbooks_and_parquet(read, tmp_path):
    new, old = openpyxl.Workbook(), xlwt.Workbook()
    sheet = old.add_sheet("Data")
    for row, values in enumerate([["A title"], [], list(EXPECTED), *ROWS]):
        for column, value in enumerate(values):
            shown = {0: "000", 4: "dd/mm/yy"}.get(column, "General")
            new.active.cell(row + 1, column + 1, value).number_format = shown
            sheet.write(row, column, value, xlwt.easyxf(num_format_str=shown))
    for book in (new, old):
        book.save(tmp_path / "book")
        assert read((tmp_path / "book").read_bytes()) == EXPECTED
    new.create_sheet("Legend", 0).append(["what", "means"])
    new.save(tmp_path / "book")
    with pytest.raises(DataError, match="Legend, Sheet. Choose one with --sheet"):
        read((tmp_path / "book").read_bytes())
    assert read((tmp_path / "book").read_bytes(), sheet="sheet") == EXPECTED
    frame = pd.DataFrame(ROWS, columns=list(EXPECTED)).assign(id=["007", "012"], seen=lambda f: f.seen.dt.date)
    assert read(frame.set_index("id").to_parquet()) == EXPECTED


def test_tensors_and_nothing_that_could_run(tmp_path):
    x, y, path = torch.ones(4, 2, 3), torch.arange(4), tmp_path / "data.pt"
    for content in (torch.utils.data.TensorDataset(x, y), (x, y[:, None]), {"x": x.bfloat16(), "y": y}):
        torch.save(content, path)
        assert {name: s.values.shape for name, s in readers.read(path).columns.items()} == {"x": (4, 2, 3), "y": (4,)}
    torch.save({"x": x, "code": print}, path)
    with pytest.raises(DataError, match="could run code"):
        readers.read(path)


def test_a_missing_extra_is_named(tmp_path):
    openpyxl.Workbook().save(tmp_path / "book.xlsx")
    code = "import sys, fedmq; sys.modules['openpyxl'] = None; fedmq.simulate({'a': 'book.xlsx'})"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "needs openpyxl. Install it, or install fedmq with its `excel` extra" in done.stderr


def test_add_shows_its_reading_and_update_remembers_it(open_lab, tmp_path):
    lab, path = open_lab(), tmp_path / "export.csv"
    path.write_text("Nr;Gewicht;Name\n1;1,234;a\n")
    flags = ["--decimal", ",", "--id", "nr", "--hide", "name", "--rename", "gewicht=weight"]
    shown = offer(lab.homes["lyon"].path, path, "export", *flags)
    assert "separator ';'" in shown and "1.234" in shown and "text (identifier)" in shown
    path.write_text("Nr;Gewicht;Name\n1;1,234;a\n2;2,345;b\n")
    assert "2.345" in lab.owner("lyon", "dataset", "update", "export")
    facts = cli_json("node", "dataset", "show", "export", "--home", lab.homes["lyon"].path)
    assert (facts["rows"], facts["columns"]) == (2, {"Nr": "text", "weight": "float"})
    lab.owner("lyon", "dataset", "update", "export", "--hide", "gewicht")
    [entry] = lab.listing("lyon", "audit", "show", "--event", "dataset updated", "--last", 1)
    assert entry["hidden"] == ["name", "gewicht"]
    assert len(lab.listing("lyon", "audit", "show", "--event", "dataset added", "--last", 1)) == 1


def test_a_gap_does_not_turn_integers_into_floats(tmp_path):
    frame = pd.DataFrame({"label": [1, None, 0], "dose": [1.5, None, 2], "full": [1.0, 2.0, 3.0]})
    frame.to_csv(tmp_path / "saved.csv", index=False)
    frame.to_parquet(tmp_path / "saved.parquet")
    for data in (frame, *tmp_path.iterdir()):
        assert [series.type for series in readers.read(data).columns.values()] == ["integer", "float", "float"]
