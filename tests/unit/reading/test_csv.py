"""From the bytes of a CSV file to its rows: encodings, separators, the header, and the lines that are no patients."""

import csv
import gzip
import io
import re
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedmq import DataError
from fedmq.node.datasets import readers
from fedmq.node.state.reading import Reading
from support import shared
from support.formats import read, written

CLEAN = 'id,age,weight,ward,seen,smoker\n007,63,1071.5,"Réa, sud",2024-01-15,true\n012,48,,Urgences,2024-02-20,false\n'
EXPECTED = {
    "id": ("text", ["007", "012"]),
    "age": ("integer", [63, 48]),
    "weight": ("float", [1071.5, None]),
    "ward": ("text", ["Réa, sud", "Urgences"]),
    "seen": ("date", [datetime(2024, 1, 15), datetime(2024, 2, 20)]),
    "smoker": ("boolean", [True, False]),
}
FRENCH = (
    "id;age;weight;ward;seen;smoker;;\r\n"
    "007;63;1 071,5;Réa, sud;15/01/2024;TRUE;;\r\n"
    "012;48;NA;Urgences;20/02/2024;FALSE\r\n"
)
BODY = "id,age,sbp\n" + "".join(f"P{number},{40 + number},{120 + number}\n" for number in range(20))


@pytest.mark.parametrize(
    "raw",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN + "\x1a",
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-32"),
        gzip.compress(CLEAN.encode()),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        "Export of 2024\n\n" + CLEAN.replace(",63,", ", 63 ,").replace("\n012", "\n,,,\n012") + "\n\n",
        CLEAN.replace("1071.5", '"1,071.5"'),
        CLEAN.replace(',"', ',  "'),
        FRENCH.encode("cp1252"),
        "sep=;\n" + FRENCH,
        FRENCH.replace(";", "\t"),
        CLEAN.replace("2024-01-15", "15 Jan 2024").replace("2024-02-20", "2/20/2024 12:00 AM"),
        CLEAN.replace("007", '="007"').replace(",,", ",#DIV/0!,").replace("63", "６３"),
        CLEAN.replace("\n007", "\n-,[a],kg,-,yyyy-mm-dd,-\n007"),
        CLEAN.replace("\n007", "\n---,---,------,----,----,---\n007"),
        CLEAN.replace("\n007", "\n--,---,------,----,----,---\n007"),
        "```csv\n" + CLEAN + "```\n",
        "# made by a script, in 2024\n" + CLEAN + CLEAN.split("\n")[0] + "\nTotal,111,1071.5\n\nSource: the ward\n",
    ],
)
def test_a_table_as_people_save_it(tmp_path, raw):
    assert read(written(tmp_path, raw)) == EXPECTED


@pytest.mark.parametrize(
    ("raw", "problem", "flags", "column"),
    [
        ("1,7\n3,4\n", "Line 1 holds values.*--columns", {"columns": ["a", "b"]}, [1, 3]),
        ("63,male,?\n48,female,2\n", "Line 1 holds values", {"columns": ["a", "b", "c"]}, [63, 48]),
        ("a,b\n1,2\n3,4\n5,6,7\n", "Line 4 has 3 values.*--skip 4", {"skip": [4]}, [1, 3]),
        ('a,b\n1,"two\nlines"\n3,4,5\n', "Line 4 has 3 values", {"skip": [4]}, [1]),
        ("a,a\n1,2\n", "Several columns are named 'a'", {"columns": ["a", "b"]}, [1]),
        ("a,b,c\n1,2,3\n4,5,6\n7,8", "Line 4 .*cut short.*--keep 4", {"keep": [4]}, [1, 4, 7]),
        ("a,b\nŁódź,1\n".encode("utf-16-le"), "--encoding.*utf-16-le", {"encoding": "utf-16-le"}, ["Łódź"]),
        (
            "a,b\nA,5\nA,6\nA Total,11\nB,7\nB Total,7\nGrand Total,18\n",
            "Line 6 .*--skip 6",
            {"skip": [4, 6, 7]},
            list("AAB"),
        ),
        ("a,b\nflu,1\ngout,2\nType 2 diabetes,\n", "a remark or a patient", {"skip": [4]}, ["flu", "gout"]),
        ('a,b,c\n1,"x,3\n2,y",4\n', "runs on over other rows.*--keep 2", {"keep": [2]}, [1]),
        ("b\tc\nP1\tM\tx\nP2\tM\ty\n", "Line 2 holds values", {"header": 1, "columns": list("abc")}, ["P1", "P2"]),
        ("a;b\n7,125;8.30\n6,250;14.15\n", "--decimal", {"decimal": ",", "text": ["b"]}, [7.125, 6.25]),
        ('a,b\n1.125,"1,2"\n', "--decimal", {"decimal": ".", "text": ["b"]}, [1.125]),
        ("a,b\nTotal,6\nx,1\ny,2\nz,3\n", "Line 2 is the total.*--skip", {"skip": [2]}, ["x", "y", "z"]),
        ("a,b\nx,1\ny,2\nz,3\nSubtotal,6\nw,4\n", "Line 5 is the total", {"skip": [5]}, ["x", "y", "z", "w"]),
    ],
)
def test_a_refusal_names_the_flag_that_settles_it(tmp_path, raw, problem, flags, column):
    path = written(tmp_path, raw)
    with pytest.raises(DataError, match=problem):
        read(path)
    assert read(path, **flags)["a"][1] == column


@pytest.mark.parametrize(
    ("raw", "problem"),
    [
        ("", "empty"),
        ('a,b\n1,"x\n2,y\n', "Line 2 is broken: a quote is never closed"),
        ('a,b,c\n1,"x,3\n2,y,4\n3,z",5\n', "Line 2 is broken: a quote runs on"),
        ('a,b,c,d\n1,5,M,ICU\n2,5,F,"\n3,6,M,"\n4,6,F,A\n', "Line 3 is broken: a quote runs on"),
        ('a, b, c\n1, "big, 50\n2, ok, 55\n4, small", 60\n5, ok, 70\n', "Line 2 is broken: a quote runs on"),
        (b"a,b\n" + "é,1\n".encode() * 400_000 + "é,2\n".encode("cp1252"), "not all in utf_8"),
    ],
    ids=range(6),
)
def test_what_is_broken_is_named(tmp_path, raw, problem):
    with pytest.raises(DataError, match=problem):
        read(written(tmp_path, raw))


@pytest.mark.parametrize(
    ("raw", "flags", "column"),
    [
        ("a,b\nŁódź,1\n".encode("cp1250"), {"encoding": "cp1250"}, ["Łódź"]),
        ("x,y\n9,9\na,b\n1,2\n3,4\n", {"header": 3, "skip": [5]}, [1]),
        ("a   b\n 1.5  2\n-3    4\n", {}, [1.5, -3.0]),
        ("a\n1,5\n2,25\n", {}, [1.5, 2.25]),
        ('a\n1\n\n3\n""\n\n\n', {}, [1, None, 3, None]),
        ("a\nb\na\n", {}, ["b", "a"]),
        (",a\n0,5\n1,7\n", {}, [5, 7]),
        ("5,,,\n6,1,2,3\n7,1,2,3\n8,1,2,3\n", {"columns": list("abcd")}, [5, 6, 7, 8]),
        ("x,y\nz,w\n", {"columns": ["a", "b"], "keep": [1]}, ["x", "z"]),
        ("x,y\nz,w\n", {"columns": ["a", "b"], "header": 1}, ["z"]),
        ("a,b\n-,-\n+++,\n+,+\n", {}, ["-", "+++", "+"]),
        ("a,b\n+,+\n---,-\n", {"text": ["a"]}, ["+", "---"]),
        ("| a | b |\n|:---|---|\n| x | 1 |\n", {}, ["x"]),
        ('a,b,c\n1,50,"Hb 12,5\nLeuko 7,1\nCRP 0,5"\n2,60,x\n', {}, [1, 2]),
        ("a,b\nP1,M\nP2,F\nP3,F\nTotal,3\n", {}, ["P1", "P2", "P3"]),
        ("a,b,c,d\nx,1,2,3\ny,1,2,3\nCreated by GP,44,,\n", {}, ["x", "y", "Created by GP"]),
        ("a,b\n,x10^9/L\n1,2\n", {}, [1]),
        ("a,b\nm,kg\nf,kg\n", {}, ["m", "f"]),
        ('a,b\n"one, two,\nthree, four,\nfive, six",1\n', {}, ["one, two,\nthree, four,\nfive, six"]),
    ],
)
def test_where_the_rows_are(tmp_path, raw, flags, column):
    assert read(written(tmp_path, raw), **flags)["a"][1] == column


def test_given_names_do_not_replace_a_patient_unasked(tmp_path):
    with pytest.raises(DataError, match="--header 1 or --keep 1"):
        read(written(tmp_path, "x,y\nz,w\n"), columns=["a", "b"])


@pytest.mark.parametrize(
    ("footer", "rows"),
    [
        ("Mean,49.5,129.5\nSD,5.9,5.9\nMax,59,139", 20),
        ("Total (n=20),990,2590", 20),
        ("Total,20,2590", 20),
        (",990,2590", 20),
        ("Total patients,990,2590", 20),
        ("Insgesamt,990,2590", 20),
        ("Total hip replacement,59,139", 21),
        ("Moyenne,49.5,129.5", 20),
        ("Confidential - do not distribute", 20),
        ("\n(20 rows)", 20),
        ("Max,59,139", 21),
        ("median,59,139", 21),
        ("Total (right),59,139", 21),
        ("total,71,150", 21),
        ("average,44,150", 21),
        ("total,71,150\nTotal,1061,2740", 21),
        (",990,139", 21),
        (",59,139", 21),
        ("P20", 21),
        ("\nP20", 21),
        ("Page", 21),
    ],
)
def test_a_footer_is_no_patient_and_a_patient_no_footer(tmp_path, footer, rows):
    assert len(read(written(tmp_path, f"{BODY}{footer}\n"))["age"][1]) == rows


@pytest.mark.parametrize("footer", ["Total,985,2590", "Average,50,130", "Total,,"])
def test_a_row_that_could_be_either_is_asked_about(tmp_path, footer):
    path = written(tmp_path, f"{BODY}{footer}\n")
    with pytest.raises(DataError, match="Line 22.*--skip 22.*--keep 22"):
        read(path)
    assert [len(read(path, **{flag: [22]})["age"][1]) for flag in ("skip", "keep")] == [20, 21]


def test_each_line_that_is_left_out_is_counted(tmp_path):
    notes, raw = [], "Ward list\n" + BODY.replace("\nP0,", "\n,years,mmHg\nP0,").replace("P9", ",,\n\nid,age,sbp\nP9")
    read(written(tmp_path, (raw + "Total,,2590\nNote: café\n").encode("cp1252")), notes)
    assert notes == [
        "These words have accents: 'café'. If they look wrong, name the encoding with --encoding.",
        "The encoding is cp1252, and the separator ','.",
        "The header is line 2.",
        "Left out as units: 1 line (3).",
        "Left out as a title: 1 line (1).",
        "Left out as empty: 2 lines (13, 14).",
        "Left out as the header once more: 1 line (15).",
        "Left out as a total: 1 line (27).",
        "Left out as a remark: 1 line (28).",
    ]


def test_a_large_file_whose_columns_change_far_down(tmp_path):
    """Its rows lie in several blocks, and some cells span the end of one."""
    rows = 150_000
    frame = pd.DataFrame({"n": np.arange(rows), "code": "12", "late": None, "remark": "a long remark,\n" * 8 + "end"})
    frame.loc[rows - 2, ["code", "late"]] = "012", "café"
    frame.to_csv(tmp_path / "large", index=False, encoding="cp1252")
    assert {name: values for name, (_, values) in read(tmp_path / "large").items()} == frame.to_dict("list")
    with (tmp_path / "large").open("a") as file:
        file.write("x,12,,\n")
    with pytest.raises(DataError, match=f"Line {9 * rows + 2}, column 'n': 'x' is not a number"):
        read(tmp_path / "large")


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.floats(allow_nan=False), st.integers(-(10**17), 10**17)), min_size=1), st.sampled_from(",;\t")
)
def test_numbers_that_pandas_writes_come_back_exactly(tmp_path_factory, rows, separator):
    frame, path = pd.DataFrame(rows, columns=["x", "n"]), tmp_path_factory.getbasetemp() / "numbers.csv"
    frame.to_csv(path, sep=separator, index=False)
    assert {name: values for name, (_, values) in read(path, decimal=".").items()} == frame.to_dict("list")


@settings(max_examples=150)
@given(st.lists(st.lists(st.text('ab,;" \né', max_size=5).map("x{}x".format), min_size=1, max_size=3), min_size=1))
def test_cells_are_split_as_the_csv_module_joined_them(tmp_path_factory, rows):
    text = io.StringIO()
    csv.writer(text).writerows([["n", "a", "b", "c"], *([at, *row] for at, row in enumerate(rows))])
    try:
        found = read(written(tmp_path_factory.getbasetemp(), text.getvalue()), sep=",", text=list("abc"))
    except DataError as refusal:
        assert "quote runs on" in str(refusal)
        return
    assert [list(filter(None, row)) for row in zip(*(found[name][1] for name in "abc"), strict=True)] == rows


@settings(max_examples=400)
@given(st.text('ab01.,;"\n\r\t \0é-%/:=') | st.binary(max_size=40))
@example(b"PK\x03\x04")
def test_any_file_gives_a_table_or_a_refusal_of_our_own(tmp_path_factory, content):
    path = written(tmp_path_factory.getbasetemp(), content)
    try:
        table = readers.read(path)
    except DataError as refusal:
        # Hypothesis also draws the constants in our code. A file that begins as another format does is its library's.
        signatures = (re.escape(readers._ZIP), *readers._BY_FIRST_BYTES)
        assert refusal.__cause__ is None or any(re.match(one, path.read_bytes()) for one in signatures)
        return
    assert {len(series.values) for series in table.columns.values()} <= {table.rows}


@pytest.mark.parametrize(
    ("name", "shape"),
    [("montreal_bikes_2012", (310, 10)), ("world_bank_luxembourg", (1431, 64)), ("un_population", (7873, 7))],
)
def test_published_exports(name, shape):
    table = readers.read(shared("data", "messy", f"{name}.csv"))
    assert (table.rows, len(table.columns)) == shape


def test_values_in_the_published_exports():
    bikes = read(shared("data", "messy", "montreal_bikes_2012.csv"))
    assert (sum(bikes["Berri 1"][1]), bikes["Date"][1][1]) == (925_365, datetime(2012, 1, 2))
    assert read(shared("data", "messy", "un_population.csv"))["Value"][1][0] == 6985.6


@pytest.mark.parametrize("site", ["cleveland", "hungarian", "switzerland", "va"])
def test_the_raw_heart_files(site):
    path = shared("data", "heart", f"processed.{site}.data")
    table = readers.read(path, Reading(columns=list("abcdefghijklmn")))
    oracle = pd.read_csv(path, header=None, na_values="?")
    np.testing.assert_array_equal(np.column_stack([series.values for series in table.columns.values()]), oracle)
