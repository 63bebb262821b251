"""What a workbook has that a CSV file has not: formats, merged and hidden cells, formulas and sheets."""

import subprocess
import sys
import tracemalloc
from datetime import time

import pytest
import xlwt

from fedmq import DataError
from support.formats import read, saved, workbook


@pytest.mark.parametrize(
    ("values", "shown_as", "expected"),
    [
        ([0.55, 0.07], "0%", [55, 7]),
        ([0.555, 1], "0.0%", [55.5, 100]),
        ([55, 7], '0"%"', [55, 7]),
        ([7, 12], "000", ["007", "012"]),
        (["12", "250.10"], "@", ["12", "250.10"]),
        ([7, 12], "000-00;@", ["00007", "00012"]),
        ([1.5, 0.25], "[h]:mm", ["36:00:00", "06:00:00"]),
        ([20240101, 20240102], "dd/mm/yyyy", [20240101, 20240102]),
        (["12", "13"], "General", [12, 13]),
        ([1.234, 2.345], "0.0", [1.234, 2.345]),
        ([time(8, 30), time(9)], "hh:mm", ["08:30:00", "09:00:00"]),
    ],
)
def test_a_cells_format_is_part_of_its_value(tmp_path, values, shown_as, expected):
    new, old = (
        workbook([["a", "b"], *([value, "x"] for value in values)], {"A2": shown_as, "A3": shown_as}),
        xlwt.Workbook(),
    )
    sheet = old.add_sheet("Data")
    for line, value in enumerate(["a", *values]):
        sheet.write(line, 0, value, xlwt.easyxf(num_format_str=shown_as))
    assert read(saved(new, tmp_path))["a"][1] == read(saved(old, tmp_path))["a"][1] == expected


def test_text_that_a_number_would_change_is_asked_about(tmp_path):
    path = saved(workbook([["a", "b"], ["250.10", 1], ["250.1", 2]]), tmp_path)
    pytest.raises(DataError, read, path).match("Line 2.*stored as text.*--text or --number")
    assert read(path, text=["a"])["a"][1] == ["250.10", "250.1"]
    assert read(path, number=["a"])["a"][1] == [250.1, 250.1]


def test_one_number_that_is_formatted_as_text_leaves_its_column_numbers(tmp_path):
    book = workbook([["id", "age"], [None, "years"], [1, 45], [2, "46"], [3, 47]], {"B4": "@"})
    book.active.merge_cells("A1:A2")
    assert read(saved(book, tmp_path))["age"][1] == [45, 46, 47]


def test_numbers_beside_text_with_decimal_commas(tmp_path):
    path = saved(workbook([["a", "b"], [1.234, 1], ["2,5", 2]]), tmp_path)
    pytest.raises(DataError, read, path).match("--decimal")
    assert read(path, decimal=",")["a"][1] == [1.234, 2.5]


def test_a_cell_that_is_merged_down_holds_for_each_row(tmp_path):
    notes, book = [], workbook([["A title"], ["dose", "age"], [10, 60], [None, 61], [50, 62], [None, 63]])
    for cells in ("A1:B1", "A3:A4", "A5:A9"):
        book.active.merge_cells(cells)
    assert read(saved(book, tmp_path), notes)["dose"][1] == [10, 10, 50, 50]
    assert "Merged cells give their value to 2 cells below them." in notes


def test_a_cell_that_is_merged_across_and_a_formula_without_a_value_are_refused(tmp_path):
    book = workbook([["a", "b"], [1, 2], [3, None], [4, "=A4*2"], [5, 6]])
    book.active.merge_cells("A3:B3")
    path = saved(book, tmp_path)
    pytest.raises(DataError, read, path, skip=[3]).match("Line 4, column 'b': this formula has no saved value")
    pytest.raises(DataError, read, path, skip=[4]).match("Line 3, column 'b': the cell is merged")
    assert read(path, hide=["b"])["a"][1] == [1, 3, 4, 5]


def test_hidden_rows_and_columns_are_the_owners_choice(tmp_path):
    rows = [["surname", "age"], ["x", 60], ["y", 70], ["z", 80]]
    new, old = workbook(rows), xlwt.Workbook()
    new.active.column_dimensions["A"].hidden = new.active.row_dimensions[3].hidden = True
    sheet = old.add_sheet("Data")
    for line, (surname, age) in enumerate(rows):
        sheet.write(line, 0, surname)
        sheet.write(line, 1, age)
    sheet.col(0).hidden = sheet.row(2).hidden = True
    for book in (new, old):
        path, notes = saved(book, tmp_path), []
        pytest.raises(DataError, read, path).match(r"1 hidden row \(3\) and 1 hidden column \(A\).*--hidden-cells")
        assert read(path, notes, hidden_cells="exclude") == {"age": ("integer", [60, 80])}
        assert "It excludes 1 hidden row (3) and 1 hidden column (A)." in notes
        assert read(path, hidden_cells="include")["surname"][1] == ["x", "y", "z"]


def test_one_of_several_sheets_is_chosen(tmp_path):
    book = workbook([["a", "b"], [1, 2]])
    book.create_sheet("Empty")
    assert read(saved(book, tmp_path))["a"][1] == [1]
    book.create_sheet("Legend", 0).append(["what", "means"])
    pytest.raises(DataError, read, saved(book, tmp_path)).match("Legend, Sheet. Choose one with --sheet")
    assert read(saved(book, tmp_path), sheet="sheet")["a"][1] == [1]


def test_a_workbook_costs_what_its_content_costs(tmp_path):
    book = workbook([["a", "b"], *([row, row] for row in range(300))])
    for line in (*range(2, 300), 1_048_576):
        book.active.cell(line, 16_384).number_format = "0.00"
    path = saved(book, tmp_path)
    tracemalloc.start()
    try:
        assert read(path)["a"][1] == list(range(300))
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


def test_a_missing_extra_is_named(tmp_path):
    saved(workbook([]), tmp_path)
    code = "import sys, fedmq; sys.modules['openpyxl'] = None; fedmq.simulate({'a': 'book'})"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "needs openpyxl. Install it, or install fedmq with its `excel` extra" in done.stderr
