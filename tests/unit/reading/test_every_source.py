"""The contract of a data source: one table, saved in every format, gives the same values and obeys the same flags."""

from datetime import datetime

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmq import DataError
from support.formats import FORMATS, read, save

SOURCES = [*FORMATS, "postgresql"]
EXPECTED = {
    "patient": ("text", ["007", "012", "120", "121"]),
    "age": ("integer", [63, 48, 0, 101]),
    "visits": ("integer", [2, None, -99, 7]),
    "weight": ("float", [1071.5, None, -0.25, 99.99]),
    "ward": ("text", ["Réa, sud", 'The "A" ward', None, "Réa, sud"]),
    "analyte": ("text", ["Na", "K", "Cl", "Na"]),
    "protein": ("text", ["-", "1+", "2+", "-"]),
    "icd": ("text", ["038.9", "38.9", "250.10", "250.1"]),
    "concept": ("text", ["912345671000000103", "912345671000000119", None, "22298006"]),
    "seen": ("date", [datetime(2024, 1, 15), datetime(1931, 2, 20, 8, 30), None, datetime(1900, 3, 1)]),
}


@pytest.fixture
def exported(request, kind, tmp_path_factory):
    """Saves a frame as `kind`, and returns what to register."""
    if kind == "postgresql":
        server = request.getfixturevalue("postgres_server")
        return lambda frame: server.save(frame, tmp_path_factory.mktemp("table"))
    return lambda frame: save(frame, kind, tmp_path_factory.mktemp("table"))


def frame_of(columns):
    types = {"integer": "Int64", "float": float, "text": object, "date": "datetime64[us]"}
    return pd.DataFrame({name: pd.Series(values, dtype=types[kind]) for name, (kind, values) in columns.items()})


def table():
    return frame_of(EXPECTED).astype({"age": int})


@pytest.mark.parametrize("kind", SOURCES)
def test_the_same_table_gives_the_same_values(exported):
    assert read(exported(table())) == EXPECTED


@pytest.mark.parametrize("kind", SOURCES)
def test_na_compares_by_value_and_is_counted(exported):
    notes = []
    found = read(exported(table()), notes, na=["-99.0", "99.99", "1900-03-01", "k", "age=0"])
    assert found["visits"] == ("integer", [2, None, None, 7])
    assert found["age"] == ("integer", [63, 48, None, 101])
    assert found["seen"][1][3] is None
    assert found["analyte"][1] == ["Na", None, "Cl", "Na"]
    assert found["weight"][1] == [1071.5, None, -0.25, None]
    assert "'analyte': read as missing: 'K' in 1 cell." in notes


@pytest.mark.parametrize("kind", SOURCES)
def test_text_keeps_a_column_and_spellings_are_matched_alike(exported):
    notes, frame = [], pd.DataFrame({"sex": ["Male", "male", "Male"], "kept": ["Aa", "AA", "aA"], "grade": [1, 2, 3]})
    found = read(exported(frame), notes, text=["GRADE"])
    assert [values for _, values in found.values()] == [["Male"] * 3, ["Aa", "AA", "aA"], ["1", "2", "3"]]
    assert "'sex': spellings of one label are read as one, unless --text: 'male' as 'Male' in 1 cell." in notes


@pytest.mark.parametrize("kind", [kind for kind in SOURCES if kind not in ("xls", "stata")])  # Their writers fail.
def test_the_last_day_of_the_calendar_stays(kind, exported):
    columns = {"n": ("integer", [1, 2]), "until": ("date", [datetime(9999, 12, 31), datetime(2020, 1, 13)])}
    frame = frame_of(columns).astype({"n": int})
    if "spss" in kind or "sas" in kind:
        frame["until"] = [day.date() for day in columns["until"][1]]
    assert read(exported(frame)) == columns


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind not in ("frame", "sqlite", "parquet folder")])
def test_a_file_that_is_cut_short_is_refused(kind, exported):
    path = exported(pd.concat([table()] * 50, ignore_index=True))
    whole = path.read_bytes()
    # A file of text can only be known to be cut short where that is in the middle of a line.
    end = (
        whole.index("Na".encode("utf-16-le" if kind == "utf-16" else "ascii"), 999)
        if kind[-3:] in ("csv", "-16")
        else None
    )
    path.write_bytes(whole[: end or len(whole) * 2 // 3 | 1])
    with pytest.raises(DataError, match="cut short|damaged"):
        read(path)


LABELS = st.sampled_from(
    ["Na", "K", "k", "-", "+", "1+", "Total", "mean", "none", "nil", "007", "7.10", "1.2.3", "é", "a;b"]
)
LABELS |= st.text('xyz,;"|#=', min_size=1, max_size=4).map("w{}w".format)
COLUMNS = {
    "integer": st.none() | st.integers(-(2**31) + 1, 2**31 - 1),
    "float": st.none() | st.integers(-(10**9), 10**9).map(lambda number: number / 8 + 1 / 16),
    "text": st.none() | LABELS,
    "date": st.none()
    | st.datetimes(datetime(1901, 1, 1), datetime(2200, 1, 1)).map(lambda at: at.replace(microsecond=0)),
}


@st.composite
def tables(draw):
    rows, kinds = draw(st.integers(2, 12)), draw(st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=4))
    columns = {"n": ("integer", list(range(rows)))}
    for at, kind in enumerate(kinds):
        values = draw(st.lists(COLUMNS[kind], min_size=rows - 1, max_size=rows - 1))
        # With one word among its cells, a column of text cannot be meant as numbers.
        values.insert(0, "word" if kind == "text" else draw(COLUMNS[kind].filter(lambda value: value is not None)))
        columns[f"c{at}"] = (kind, values)
    return columns


@pytest.mark.parametrize("kind", SOURCES)
@settings(max_examples=40)
@given(tables())
def test_a_written_table_reads_back_unchanged_or_is_refused(exported, columns):
    data = exported(frame_of(columns).astype({"n": int}))
    try:
        found = read(data)
    except DataError as refusal:
        assert "--" in str(refusal)  # It names the option that settles it.
        return
    assert {name: values for name, (_, values) in found.items()} == {
        name: values for name, (_, values) in columns.items()
    }
