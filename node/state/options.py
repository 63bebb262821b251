"""What an owner can say of a dataset's data, as a flag of the commands and as a field of the console's forms.

Each is a field of `Reading`, `Query` or `Budget`, by its key here.
"""

from typing import Any, NamedTuple

MANY = list[str]


class Option(NamedTuple):
    """`takes` is the form of its value. Where that lists choices, they are separated by |."""

    kind: Any
    flag: str
    takes: str
    label: str
    help: str

    @property
    def is_repeated(self) -> bool:
        return self.kind == MANY


# fmt: off
OF_OFFERING = {
    "hide": Option(MANY, "--hide", "COLUMN", "Columns to hide", "Keep a column from every researcher."),
    "open": Option(MANY, "--open", "COLUMN", "Columns to offer as they are",
                   "Offer a DICOM tag, or a column that seems to identify patients."),
    "categories": Option(MANY, "--categories", "COLUMN=A,B", "Classes of each outcome",
                         "Declare a column's classes, as a budget needs."),
}
OF_A_BUDGET = {
    "epsilon": Option(float, "--epsilon", "E", "Epsilon",
                      "A privacy budget, for all researchers together and for good."),
    "delta": Option(float, "--delta", "D", "Delta", "The budget's delta, well below 1 / patients."),
}
OF_A_DATABASE = {
    "url": Option(str, "--database", "URL", "Address of the database",
                  "Such as postgresql://USER@HOST/NAME or sqlite:///FILE."),
    "table": Option(str, "--table", "NAME", "Table", "The table or view to read."),
    "sql_file": Option(str, "--query", "FILE", "Query", "A file with the SELECT statement to run."),
    "password_env": Option(str, "--password-env", "NAME", "Variable with the password",
                           "The variable with the password."),
    "password_file": Option(str, "--password-file", "FILE", "File with the password", "The file with the password."),
}
OF_READING = {
    "identifier": Option(str, "--id", "COLUMN", "Which column identifies a patient?",
                         "The patient's identifier. Rows that share one are one patient."),
    "rename": Option(MANY, "--rename", "OLD=NEW", "Columns to rename", "Offer a column by another name."),
    "derive": Option(MANY, "--derive", "NAME=EXPRESSION", "Columns to derive",
                     "Add or replace a column, by SQL that may read hidden ones."),
    # Where the table is
    "sep": Option(str, "--sep", "CHAR", "Separator", "What separates the cells: a character, tab or space."),
    "encoding": Option(str, "--encoding", "NAME", "Encoding", "Such as utf-8, cp1252 or cp1250."),
    "sheet": Option(str, "--sheet", "NAME", "Sheet", "The sheet of a workbook."),
    "hidden_cells": Option(str, "--hidden-cells", "include|exclude", "Hidden cells",
                           "For a sheet's hidden rows and columns."),
    "columns": Option(MANY, "--columns", "A,B,...", "Names of the columns",
                      "The names of the columns, or which arrays to take."),
    "header": Option(int, "--header", "LINE", "Header line", "The line with the names of the columns."),
    "skip": Option(MANY, "--skip", "LINE,...", "Lines to leave out", "Lines that are no part of the table."),
    "keep": Option(MANY, "--keep", "LINE,...", "Lines that are patients",
                   "Lines that are patients, whatever they look like."),
    # What the cells mean
    "decimal": Option(str, "--decimal", ".|,", "Decimal mark", "The decimal mark."),
    "dates": Option(str, "--dates", "dmy|mdy|ymd", "Order of dates",
                    "Whether 01/02/24 has the day, the month or the year first."),
    "years_from": Option(MANY, "--years-from", "YEAR|COLUMN=YEAR", "Earliest year",
                         "The earliest year that two digits can mean."),
    "na": Option(MANY, "--na", "VALUE|COLUMN=VALUE", "Words for a missing value",
                 "Another way in which a missing value is written."),
    "text": Option(MANY, "--text", "COLUMN", "Columns to keep as text",
                   "Keep a column as the text that it is written as."),
    "number": Option(MANY, "--number", "COLUMN", "Columns that are numbers",
                     "Read a column as numbers, although they look like codes."),
    "upper": Option(MANY, "--upper", "COLUMN", "Columns in which case means nothing",
                    "Put a column's labels in upper case, since case means nothing."),
    "shares": Option(MANY, "--shares", "COLUMN", "Columns in which 0.6 is 60%",
                     "In a column of percentages, 0.6 without a sign is 60%."),
    # Images and scans
    "pixel_range": Option(str, "--range", "LOW,HIGH", "Black and white in deep images",
                          "The values that become 0 and 1, in images of over 8 bits."),
    "orient": Option(str, "--orient", "RAS|keep", "Orientation of scans",
                     "Turn all scans to one orientation, or keep each as it is."),
    "leave_out": Option(MANY, "--leave-out", "PATTERN", "Files or series to leave out",
                        "Files, folders or DICOM series that are no part of it."),
}
# fmt: on
ALL = OF_READING | OF_OFFERING | OF_A_BUDGET | OF_A_DATABASE
