"""What the cells of a column mean: each rule keeps the value, or changes it and says so, or asks."""

from datetime import UTC, date, datetime, time
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmq import ConfigError, DataError
from fedmq.node.datasets import readers
from fedmq.node.state.reading import Reading, from_flags
from support.formats import contents, read, written


@pytest.fixture
def column(tmp_path):
    """Reads cells, which are separated by |, as the column `a` of a file."""

    def values(cells, notes=None, name="a", separator="\t", **flags):
        lines = [f"{name}{separator}b", *(f"{cell}{separator}x" for cell in cells.split("|"))]
        return read(written(tmp_path, "\n".join(lines) + "\n"), notes, **flags)[name][1]

    return values


def days(*texts):
    return [text and datetime.fromisoformat(text) for text in texts]


@pytest.mark.parametrize(
    "cells",
    [
        "Na|K|Cl",
        "-|1+|2+",
        "-|+|++",
        "none|mild|unknown",
        "K|k",
        "Aa|aa|AA",
        "038.9|38.9|008.45|V10.1",
        "007|12",
        "912345671000000103123|1",
        "1.2.3|1.10.0",
        "10.00.20|11.01.25|20.01.70|13.00.35",
        "12-34-56|65-43-21",
        "120/80|130/85",
        "10:30|11:45",
        "a  b|c",
        "10⁹/L|109/L",
    ],
)
def test_text_stays_as_it_is_written(column, cells):
    assert column(cells) == cells.split("|")


@pytest.mark.parametrize(
    ("cells", "values", "note"),
    [
        ("M|NA|F|NA", ["M", None, "F", None], "read as missing: 'NA' in 2 cells"),
        ("1|unknown|-|#DIV/0!", [1, None, None, None], "'unknown' in 1 cell, '-' in 1 cell, '#DIV/0!' in 1 cell"),
        ("2024-01-01|0000-00-00", days("2024-01-01", None), "'0000-00-00' in 1 cell"),
        ("Male|male|Male", ["Male"] * 3, "'male' as 'Male' in 1 cell"),
        ("1,5|2", [1.5, 2], "1 cell read with a decimal comma"),
        ("1,234.5|1 000", [1234.5, 1000], "2 cells such as '1,234.5' read with a mark between thousands"),
        ("55%|48 %|60", [55, 48, 60], "2 cells such as '55%' read without the sign of the unit"),
        ("$12|($3.50)", [12, -3.5], "1 cell such as '($3.50)' read as negative"),
        ('="12.10"|13', ["12.10", "13"], "formatted as text"),
        ("912345671000000103||1", ["912345671000000103", None, "1"], "too many digits"),
        ("18.00.00|7.30.15|NA", ["18:00:00", "07:30:15", None], "2 cells such as '18.00.00' read as a time of day"),
        ("25/12/2024|01/02/2024", days("2024-12-25", "2024-02-01"), "2 cells such as '25/12/2024' read with the day"),
        ("13/03/61|14/03/99", days("1961-03-13", "1999-03-14"), "read as one from 1900 to 1999"),
    ],
)
def test_a_rule_that_changes_a_value_says_so_with_its_count(column, cells, values, note):
    notes = []
    assert column(cells, notes) == values
    assert note in " ".join(notes)


@pytest.mark.parametrize(
    ("cells", "problem", "flags", "values"),
    [
        ("NA|K|CL", "Line 2, column 'a': 'NA' could be a label", {"text": ["a"]}, ["NA", "K", "CL"]),
        ("EU|NA", "'NA' could be a label", {"na": ["a=NA"]}, ["EU", None]),
        ("Ann|Nan", "'Nan' could be a label", {"text": ["a"]}, ["Ann", "Nan"]),
        ("present|null", "'null' could be a label", {"text": ["a"]}, ["present", "null"]),
        ("pos|-", "'-' could be a label.*--na.*--text", {"na": ["-"]}, ["pos", None]),
        ("C|c|E", "'c' and 'C' could be one label or two", {"upper": ["a"]}, ["C", "C", "E"]),
        ("C|c|E", "--text", {"text": ["a"]}, ["C", "c", "E"]),
        ("CcDee|ccDEE|CCDee", "could be one label or two", {"text": ["a"]}, ["CcDee", "ccDEE", "CCDee"]),
        ("G/l|g/l", "could be one label or two", {"text": ["a"]}, ["G/l", "g/l"]),
        ("H33..|h33..", "could be one label or two", {"text": ["a"]}, ["H33..", "h33.."]),
        ("2024-01-01 08:00-10:00", "a span of time", {"text": ["a"]}, ["2024-01-01 08:00-10:00"]),
        ("01.03.24|00.00.00", "--", {"na": ["00.00.00"], "years_from": ["2000"]}, days("2024-03-01", None)),
        ("50%|0.6|70", "--shares", {"shares": ["a"]}, [50, 60, 70]),
        ('="12"|="13"', "stored as text", {"number": ["a"]}, [12, 13]),
        ("10|none|20", "'none' could be zero", {"na": ["none"]}, [10, None, 20]),
        ("ND|ND|ND|3", "'ND' could be zero", {"na": ["nd"]}, [None, None, None, 3]),
        ("€5|-", "'-' could be zero", {"na": ["-"]}, [5, None]),
        ("<5|<5|7", "Line 2.*a limit among numbers", {"text": ["a"]}, ["<5", "<5", "7"]),
        ("1|2|pending", "Line 4.*'pending' is not a number", {"na": ["Pending"]}, [1, 2, None]),
        ("55%|0.60", "Line 3.*--shares.*--number", {"shares": ["a"]}, [55, 60]),
        ("55%|0.60", "--number", {"number": ["a"]}, [55, 0.6]),
        ("$5|€6", "'€6' is in another unit", {"text": ["a"]}, ["$5", "€6"]),
        ("5|4-", "'4-' could be a negative number", {"number": ["a"]}, [5, -4]),
        ("05.5|12.3", "could be a code, or a number", {"number": ["a"]}, [5.5, 12.3]),
        ("3E1|4E2", "'3E1' could be a code", {"text": ["a"]}, ["3E1", "4E2"]),
        ("1,234|2,345", "--decimal", {"decimal": ","}, [1.234, 2.345]),
        ("1,234|2,345", "--decimal", {"decimal": "."}, [1234, 2345]),
        ("1,5|2.5|3,5", "'2.5' has another decimal mark", {"text": ["a"]}, ["1,5", "2.5", "3,5"]),
        ("01/02/2024", "--dates dmy or --dates mdy", {"dates": "mdy"}, days("2024-01-02")),
        ("31/01/2024|31/02/2024", "Line 3.*no day", {"na": ["31/02/2024"]}, days("2024-01-31", None)),
        ("13/03/21|13/03/40", "two centuries", {"years_from": ["a=1920"]}, days("1921-03-13", "1940-03-13")),
        ("15-Jan-24", "--years-from", {"years_from": ["1950"]}, days("2024-01-15")),
        ("24-01-15", "--dates ymd", {"dates": "ymd", "years_from": ["2000"]}, days("2024-01-15")),
        ("10.05.20|11.06.25", "--text", {"text": ["a"]}, ["10.05.20", "11.06.25"]),
        (
            "2024-06-01T12:00Z|2024-06-01 12:00",
            "has no time zone",
            {"na": ["2024-06-01T12:00Z"]},
            days(None, "2024-06-01 12:00"),
        ),
    ],
)
def test_what_could_be_read_in_two_ways_is_asked(column, cells, problem, flags, values):
    with pytest.raises(DataError, match=problem):
        column(cells)
    assert column(cells, **flags) == values


def test_the_rest_of_the_file_settles_a_doubt(tmp_path):
    assert read(written(tmp_path, "a;b\n1.234;0,5\n"))["a"] == ("integer", [1234])
    assert read(written(tmp_path, "a;b\n1.234;0.5\n"))["a"] == ("float", [1.234])
    assert read(written(tmp_path, "a,b\n01/02/2024,13/02/2024\n"))["a"][1] == days("2024-02-01")
    assert read(written(tmp_path, "a,b\n25.12.2024,01/02/2024\n"), dates="mdy")["a"][1] == days("2024-12-25")
    pytest.raises(DataError, read, written(tmp_path, "a;b\n1.234;x\n2.345;y\n")).match("--decimal")


def test_codes_that_are_equal_as_numbers_stay_apart(column):
    assert column("250.1|250.10", name="icd9") == ["250.1", "250.10"]
    assert column("250.1|250.10", name="weight") == [250.1, 250.1]
    assert column("250.00|410.70", name="dx1") == ["250.00", "410.70"]
    assert column("55|55.0|60.5", name="age_at_diagnosis") == [55, 55, 60.5]
    assert column("1|2", name="sex_code") == [1, 2]


def test_na_by_value_spares_codes_and_other_columns(column):
    assert column("9|009|9.0", na=["9"]) == [None, "009", None]
    assert column("250.00|250", na=["250.00"], text=["a"]) == [None, "250"]
    assert column("9|1", na=["b=9"]) == [9, 1]
    assert column("9.999|1,5", na=["9999"], separator=";") == [None, 1.5]


def test_a_hidden_column_is_no_reason_to_refuse(column):
    assert column("13/03/21|01/02/2024|-", hide=["a"]) == ["13/03/21", "01/02/2024", None]
    frame = pd.DataFrame({"a": [1, 2], "b": [[1], []]})
    assert read(frame, hide=["b"])["a"][1] == [1, 2]
    pytest.raises(DataError, read, frame).match("'b' holds something other.*--hide")


def test_a_time_with_a_zone_keeps_its_instant(tmp_path):
    times = pd.date_range("2024-11-02 12:00", periods=2, freq="D", tz="America/New_York")  # The clocks change between.
    frame = pd.DataFrame({"at": times, "x": 1})
    frame.to_csv(tmp_path / "several.csv", index=False)
    frame[:1].to_csv(tmp_path / "one.csv", index=False)
    frame.to_parquet(tmp_path / "named.parquet")
    objects = frame.assign(
        at=[datetime(2024, 11, 2, 16, tzinfo=UTC), datetime(2024, 11, 3, 18, tzinfo=ZoneInfo("CET"))]
    )
    sources = {"several": objects, "America/New_York": tmp_path / "named.parquet", "-04:00": tmp_path / "one.csv"}
    for zone, data in [*sources.items(), ("several", tmp_path / "several.csv"), ("America/New_York", frame)]:
        table = readers.read(data)
        assert contents(table)["at"][1] == days("2024-11-02 16:00", "2024-11-03 17:00")[: table.rows]
        assert table.columns["at"].zone == zone


@pytest.mark.parametrize(
    ("given_values", "expected"),
    [
        (pd.array([2**60 + 1, None], "Int64"), ("text", [str(2**60 + 1), None])),
        ([2**70, 1], ("text", [str(2**70), "1"])),
        ([Decimal("912345671000000103"), None], ("text", ["912345671000000103", None])),
        ([Decimal("912345671000000103.00"), Decimal(1)], ("integer", [912345671000000103, 1])),
        ([Decimal("0.1"), None], ("float", [0.1, None])),
        ([date.max, None], ("date", days("9999-12-31", None))),
        ([date(2020, 1, 1), datetime(2020, 1, 1, 8)], ("date", days("2020-01-01", "2020-01-01 08:00"))),
        (pd.array([date(1960, 1, 1), None], "date32[pyarrow]"), ("date", days("1960-01-01", None))),
        (pd.Series([np.datetime64("2020-01-01"), None], dtype=object), ("date", days("2020-01-01", None))),
        ([time(8, 30), None], ("text", ["08:30:00", None])),
        ([True, None], ("boolean", [1, None])),
        ([1, "3a"], ("text", ["1", "3a"])),
        (["NA", ""], ("text", ["NA", None])),
        (pd.Categorical([3, None]), ("integer", [3, None])),
        (pd.cut([1, 9], [0, 5, 10]), ("text", ["(0, 5]", "(5, 10]"])),
        ([1.0, None], ("integer", [1, None])),
        ([1.0, 2.0], ("float", [1, 2])),
        (np.array([1, 2**63 + 1], np.uint64), ("integer", [1, 2**63 + 1])),
    ],
)
def test_columns_that_come_with_a_type(given_values, expected):
    assert read(pd.DataFrame({"a": given_values}))["a"] == expected


NUMBERS = st.from_regex(r"-?(0|[1-9][0-9]{0,17})([.,][0-9]{1,4})?([eE]-?[0-9])?", fullmatch=True)


@given(
    st.lists(NUMBERS | st.sampled_from(["", "NA", "-", "01", "inf", "-nan", "+1", "1.", "0x1"]), min_size=1, max_size=5)
)
def test_the_quick_way_for_plain_numbers_reads_as_the_rules_do(tmp_path_factory, cells):
    """Full-width digits, which only the rules know, send a column their way."""

    def outcome(texts):
        raw = "a;b\n" + "".join(f"{text};x\n" for text in texts)
        try:
            kind, values = read(written(tmp_path_factory.getbasetemp(), raw), header=1)["a"]
        except DataError:
            return "refused"
        return kind if kind == "text" else (kind, values)

    full_width = str.maketrans("123456789", "１２３４５６７８９")
    assert outcome(cells) == outcome(cell.translate(full_width) for cell in cells)


@pytest.mark.parametrize(
    "flags",
    [
        {"dates": "ydm"},
        {"years_from": ["30"]},
        {"pixel_range": "5,1"},
        {"pixel_range": "a"},
        {"orient": "RLS"},
        {"keep": ["x"]},
    ],
)
def test_a_flag_that_makes_no_sense_is_refused(flags):
    with pytest.raises(ConfigError, match="take"):
        Reading(**from_flags(flags))


def test_a_later_flag_replaces_its_opposite():
    reading = Reading(text=["a", "b"], skip=[3, 4], hide=["c"]).plus({"number": ["a"], "keep": [3], "hide": ["d"]})
    assert (reading.text, reading.number, reading.skip, reading.hide) == (["b"], ["a"], [4], ["c", "d"])
