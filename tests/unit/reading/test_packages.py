"""SPSS, Stata and SAS."""

from datetime import datetime

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from fedmq import DataError
from fedmq.node.datasets import readers
from support import shared
from support.formats import read


def spss(folder, columns, **about):
    pyreadstat.write_sav(pd.DataFrame(columns), str(folder / "export.sav"), **about)
    return folder / "export.sav"


@pytest.mark.parametrize("suffix", ["sav", "dta", "sas7bdat", "xpt"])
def test_the_samples_have_the_values_of_their_csv(suffix):
    expected = read(shared("data", "packages", "sample.csv"))
    expected["mytime"] = "text", ["10:10:10", "23:10:10", "00:00:00", "16:10:10", None]
    found = read(shared("data", "packages", f"sample.{suffix}"), number=["mylabl", "myord"])
    assert {name.lower(): column for name, column in found.items()} == expected


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_value_labels_and_variable_labels(suffix):
    path, notes = shared("data", "packages", f"sample.{suffix}"), []
    assert read(path, notes)["mylabl"] == ("text", ["Male", "Female", "Male", "Female", "Male"])
    assert "'mylabl': 5 cells read as their labels, unless --number: 1 is 'Male', 2 is 'Female'." in notes
    assert readers.read(path).columns["myord"].description == "ordinal"


def test_user_defined_missing_values_are_missing_and_counted():
    notes = []
    found = read(shared("data", "packages", "sample_missing.sav"), notes)
    assert [found[name][1][-2:] for name in ("mynum", "mylabl", "myord")] == [[None, None]] * 3
    assert "'mynum': read as missing: '-1' in 1 cell, '2500' in 1 cell." in notes
    assert "'mylabl': read as missing: '-1 undetermined' in 1 cell." in notes


def test_special_missing_values_and_missing_text(tmp_path):
    frame, notes = pd.DataFrame({"sbp": [120.5, "a", "b", np.nan]}), []
    pyreadstat.write_dta(frame, str(tmp_path / "export.dta"), missing_user_values={"sbp": ["a", "b"]})
    assert read(tmp_path / "export.dta", notes) == {"sbp": ("float", [120.5, None, None, None])}
    assert notes == ["'sbp': read as missing: 'a' in 1 cell, 'b' in 1 cell."]
    path = spss(
        tmp_path,
        {"arm": ["a", "ZZ", "b"]},
        missing_ranges={"arm": ["ZZ"]},
        variable_value_labels={"arm": {"a": "drug", "b": "placebo"}},
    )
    assert read(path)["arm"][1] == ["drug", None, "placebo"]


def test_a_stata_file_that_is_cut_short_after_its_rows_is_refused(tmp_path):
    pd.DataFrame({"sex": pd.Categorical(["f", "m"])}).to_stata(path := tmp_path / "export.dta", version=118)
    path.write_bytes(path.read_bytes()[:-40])
    pytest.raises(DataError, read, path).match("cut short")


def test_a_scale_with_labelled_ends_stays_numbers(tmp_path):
    path = spss(tmp_path, {"pain": [0, 4, 10]}, variable_value_labels={"pain": {0: "no pain", 10: "worst"}})
    assert read(path)["pain"] == ("integer", [0, 4, 10])


def test_a_label_that_makes_a_value_doubtful_is_asked_about(tmp_path):
    path = spss(tmp_path, {"age": [63, 999, 48]}, variable_value_labels={"age": {999: "Unknown"}})
    pytest.raises(DataError, read, path).match("999 is labelled 'Unknown'.*--na 'age=999'.*--number")
    assert read(path, na=["age=999"])["age"][1] == [63, None, 48]
    path = spss(tmp_path, {"site": [1, 2]}, variable_value_labels={"site": {1: "other", 2: "Other"}})
    pytest.raises(DataError, read, path).match("several codes have one label.*--number")
    assert read(path, number=["site"])["site"][1] == [1, 2]


def test_formats_that_change_what_a_number_means(tmp_path):
    day = (datetime(2024, 1, 1) - datetime(1582, 10, 14)).total_seconds()
    columns, formats = (
        {"stay": [90_000.0], "zip": [1234], "month": [day]},
        {"stay": "TIME8", "zip": "N5", "month": "MOYR8"},
    )
    found = read(spss(tmp_path, columns, variable_format=formats))
    assert [values for _, values in found.values()] == [["25:00:00"], ["01234"], [datetime(2024, 1, 1)]]


@pytest.mark.parametrize("unit", ["td", "tm", "tq", "th", "tw", "ty"])
def test_statas_dates(tmp_path, unit):
    frame = pd.DataFrame({"at": pd.to_datetime(["1955-01-01", "2024-07-01", None])})
    frame.to_stata(tmp_path / "export.dta", convert_dates={"at": unit}, write_index=False)
    oracle = pd.read_stata(tmp_path / "export.dta")["at"]
    assert read(tmp_path / "export.dta")["at"][1] == ([1955, 2024, None] if unit == "ty" else [*oracle[:2], None])


def test_variable_labels_reach_the_researcher_and_give_a_record_number_away(tmp_path, simulate):
    labels = {"v1": "Systolic pressure, mmHg", "v2": "Medical record number"}
    path = spss(tmp_path, {"v1": np.arange(30) + 0.5, "v2": np.arange(30)}, column_labels=labels)
    cohort = simulate({"lyon": path}).search("data")
    assert cohort[0].descriptions == labels
    assert "v1: Systolic pressure, mmHg" in repr(cohort)
    assert list(cohort[0].unsettled) == ["v2"]
