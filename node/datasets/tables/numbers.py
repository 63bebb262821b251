"""Numbers as people write them, and codes that only look like numbers."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

import numpy as np
import pyarrow as pa

from fedmq.node.datasets.tables.cells import Cells
from fedmq.node.datasets.tables.column import Column
from fedmq.shared.data.table import FLOAT, INTEGER, TEXT, Series
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import counted

EXACT = 2**53  # Up to here, a float holds every integer.
_EXPONENT = r"(?:[eE][+-]?\d+)?"
_INFINITY = r"[iI]nf(?:inity)?"
_FORMS = {
    ".": re.compile(
        rf"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+){_EXPONENT}|[1-9]\d{{0,2}}(?:,\d{{2,3}})*,\d{{3}}(?:\.\d*)?|{_INFINITY})",
        re.ASCII,
    ),
    ",": re.compile(
        rf"[+-]?(?:(?:\d+(?:,\d*)?|,\d+){_EXPONENT}|[1-9]\d{{0,2}}(?:\.\d{{3}})+(?:,\d*)?|{_INFINITY})", re.ASCII
    ),
}
_TO_POINT = {".": str.maketrans("", "", ","), ",": str.maketrans(",", ".", ".")}
_NO_OTHER_LETTERS = re.compile(rf"[\W\deE]{{1,400}}|[+-]?{_INFINITY}")
_LOOKALIKES = str.maketrans("−–－，．％０１２３４５６７８９", "---,.%0123456789")
_GROUPED = re.compile(r"(?<![\d.,])\d{1,3}(?:[ '’\u00a0\u202f\u2009]\d{3})+(?!\d)")
_SIGN = re.compile(r"(?<!\d)[%€$£]\s*|\s*[%€$£](?!\s*\d)")
_ACCOUNTING = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")
LEADING_ZERO = re.compile(r"0\d")
LIKE_A_WARD = r"\d+E\d+"  # Programs give an exponent a sign, or the number before it a point.
_NAME_OF_CODES = re.compile(r"icd|code|snomed|sct|loinc|diag|version|(?<![a-z])(dx|cpt|ops|drg)(?![a-z])", re.I)
_NAME_OF_A_QUANTITY = re.compile(r"(?<![a-z])(age|day|week|month|year|time|score|cost)|since|_at_|_to_", re.I)
_STORED_AS_TEXT = "is stored as text, and could be a code. Say --text or --number"
LOSES_A_ZERO = re.compile(r"\d+\.\d*0")


def is_number(cell: str) -> bool:
    if not _NO_OTHER_LETTERS.fullmatch(cell):
        return False
    bare = _bare(cell)
    return any(form.fullmatch(bare) for form in _FORMS.values())


def is_limit(cell: str) -> bool:
    """Whether the cell is a bound such as <0.5, as laboratories report them."""
    return cell[0] in "<>≤≥" and is_number(cell.lstrip("<>≤≥= "))


def value_of(cell: str, mark: str | None = None) -> Decimal | None:
    """The number in a cell, with `mark` as its decimal mark if that fits. None for a code, and for other text."""
    if not is_number(cell) or LEADING_ZERO.match(cell) or re.search(r"[eE][+-]?\d{4}", cell):
        return None
    bare = _bare(cell)
    fitting = next(one for one in (mark or ".", ".", ",") if _FORMS[one].fullmatch(bare))
    return Decimal(bare.translate(_TO_POINT[fitting]))


def marks_proven(cells: Iterable[str]) -> set[str]:
    """The decimal marks that these numbers prove: 1,5 can only have a decimal comma, while 1,500 proves nothing."""
    bare = list(map(_bare, cells))
    return {mark for mark, other in (".,", ",.") if not all(map(_FORMS[other].fullmatch, bare))}


def is_named_as_codes(column: Column) -> bool:
    return bool(_NAME_OF_CODES.search(column.name)) and not _NAME_OF_A_QUANTITY.search(column.name)


def are_codes(cells: Cells, found: list[str]) -> bool:
    """Whether a column that has the numbers `found` would lose something as numbers. If so, the owner is told."""
    if "number" in cells.column.flags:
        return False
    named_as_codes = is_named_as_codes(cells.column)
    if padded := set(filter(LEADING_ZERO.match, found)):
        shapes = {re.sub(r"\d", "0", cell) for cell in found}
        are_all_alike = len(shapes) == 1 or all(shape[:3] in ("00", "00.", "00,") for shape in shapes)
        if are_all_alike and not all(map(str.isdigit, found)) and not named_as_codes:
            cells.refuse(padded, "could be a code, or a number that is padded with zeros. Say --text or --number")
        cells.note(padded, "with a leading zero, so the column is text, unless --number")
        return True
    losing_a_zero = set(filter(LOSES_A_ZERO.fullmatch, found))
    if 2 * cells.declared_text >= cells.rows_with(found) > 0:
        if not (named_as_codes or losing_a_zero):  # Some programs export every cell as text.
            cells.refuse(cells.marked & set(found), _STORED_AS_TEXT)
        cells.column.note(f"{counted(cells.declared_text, 'cell')} formatted as text, so it is text, unless --number")
        return True
    # pandas gives each whole number a .0, in a column with gaps.
    if named_as_codes and losing_a_zero and not all(cell.endswith(".0") for cell in found):
        cells.note(losing_a_zero, "would lose a zero as a number, so this column of codes is text, unless --number")
        return True
    cells.refuse(cells.marked & losing_a_zero, _STORED_AS_TEXT)
    return False


def read(cells: Cells, mark: str) -> Series | None:
    """A column whose cells all are numbers with this decimal mark. None if numbers cannot hold them exactly."""
    bare = {cell: _bare(cell) for cell in cells.counts}
    cells.refuse({cell for cell in bare if not _FORMS[mark].fullmatch(bare[cell])}, f"does not fit --decimal {mark}")
    plain = {cell: text.translate(_TO_POINT[mark]) for cell, text in bare.items()}
    whole = {cell: int(text) for cell, text in plain.items() if text.lstrip("+-").isdigit()}
    all_whole = len(whole) == len(plain)
    longest = 10**18 - 1 if all_whole and not cells.has_gaps else EXACT
    too_long = {cell for cell, number in whole.items() if abs(number) > longest}
    if too_long and "number" not in cells.column.flags:
        cells.note(too_long, "with too many digits for a number, so the column is text, unless --number")
        return None
    floats = dict(zip(plain, pa.array(plain.values(), pa.string()).cast(pa.float64()).to_pylist(), strict=True))
    _require_no_doubt(cells, floats)
    _note_decorations(cells, bare, mark)
    if "shares" in cells.column.flags:
        shares = {cell: float(Decimal(plain[cell]) * 100) for cell in _could_be_shares(floats)}
        cells.note(shares, "read as a share of 1, and given in percent")
        return Series(FLOAT, cells.by_row(floats | shares, np.nan, np.float64))
    if all_whole and not too_long and not cells.has_gaps:
        return Series(INTEGER, cells.by_row(whole, 0, np.int64))
    return Series(INTEGER if all_whole else FLOAT, cells.by_row(floats, np.nan, np.float64))


def integers(column: Column, values: Array, missing: Array) -> Series:
    """Integers with gaps are stored as floats, or as text if a float would lose digits."""
    if not missing.any():
        return Series(INTEGER, values)
    present = values[~missing]
    if "number" in column.flags or not len(present) or max(int(present.max()), -int(present.min())) <= EXACT:
        return Series(INTEGER, np.where(missing, np.nan, values.astype(np.float64)))
    column.note("it has gaps, and too many digits for a number, so the column is text, unless --number")
    labels, found = np.unique(present.astype(str), return_inverse=True)
    codes = np.full(len(values), -1, np.int32)
    codes[~missing] = found
    return Series(TEXT, codes, json.dumps(labels.tolist()))


def has_currency(cells: Iterable[str]) -> bool:
    return any(_signs(cell) - {"%"} for cell in cells)


def _signs(cell: str) -> set[str]:
    return set(cell.replace("％", "%")) & set("%€$£")


def _bare(cell: str) -> str:
    """A number without its sign of a unit, spaces and look-alike characters. (12) and 12- become -12."""
    bare = _SIGN.sub("", cell.translate(_LOOKALIKES))
    bare = _GROUPED.sub(lambda digits: re.sub(r"\D", "", digits[0]), bare)
    return f"-{negative[1] or negative[2]}" if (negative := _ACCOUNTING.fullmatch(bare)) else bare


def _could_be_shares(values: Mapping[str, float]) -> set[str]:
    return {cell for cell, value in values.items() if 0 < abs(value) <= 1 and not _signs(cell)}


def _require_no_doubt(cells: Cells, values: Mapping[str, float]) -> None:
    overflown = {cell for cell, value in values.items() if math.isinf(value) and "nf" not in cell}
    cells.refuse(overflown, "is too large for a number. If it is a code, say --text")
    if "number" in cells.column.flags:
        return
    cells.refuse(
        {cell for cell in values if re.fullmatch(LIKE_A_WARD, cell)},
        "could be a code, or a number with an exponent. Say --text or --number",
    )
    signs = {cell: sign for cell in values for sign in _signs(cell)}
    first = next(iter(signs.values()), None)
    cells.refuse(
        {cell for cell, sign in signs.items() if sign != first},
        f"is in another unit than the cells with {first}. Convert it, or say --text",
    )
    if first == "%" and "shares" not in cells.column.flags:
        cells.refuse(
            _could_be_shares(values),
            "stands among percentages. If it is a share of 1, say --shares. If it is in percent too, say --number",
        )
    if not has_currency(values):
        cells.refuse(
            {cell for cell, value in values.items() if value < 0 and cell.translate(_LOOKALIKES)[0] != "-"},
            "could be a negative number, as accountants write one. If so, say --number. Otherwise say --text",
        )


def _note_decorations(cells: Cells, bare: Mapping[str, str], mark: str) -> None:
    between_thousands = "," if mark == "." else "."
    if mark == ",":
        cells.note({cell for cell in bare if "," in bare[cell]}, "read with a decimal comma")
    grouped = {cell for cell in bare if between_thousands in bare[cell] or _GROUPED.search(cell)}
    cells.note(grouped, "read with a mark between thousands")
    cells.note(set(filter(_signs, bare)), "read without the sign of the unit")
    cells.note({cell for cell in bare if bare[cell][0] == "-" and cell.endswith((")", "-"))}, "read as negative")
