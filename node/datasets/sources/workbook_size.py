"""What reading an .xlsx file will cost, from a quick look at its XML. A tag of five bytes becomes a Python object."""

import re
import zipfile
from pathlib import Path

from fedmq.node.datasets import limits
from fedmq.shared.errors import DataError

# For the parts that are read, about the bytes of memory that one element takes.
_BYTES_FOR_AN_ELEMENT = {
    r"xl/(worksheets/[^/]*|sharedStrings)\.xml": 100,
    r"xl/(styles|workbook)\.xml|\[Content_Types\]\.xml|.*\.rels": 600,
}
_PIECE = 2 << 20  # bytes, which is more than the longest cell takes in XML


def require_within_limits(path: Path) -> None:
    cost, file_size = 0, path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            for pattern, each in _BYTES_FOR_AN_ELEMENT.items():
                if re.fullmatch(pattern, member.filename, re.IGNORECASE):
                    cost += each * _elements(archive, member)
                    limits.require_growth(cost, file_size)


def _elements(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    count = 0
    with archive.open(member) as file:
        while piece := file.read(_PIECE):
            if not count and b"<!ENTITY" in piece.partition(b"<![CDATA[")[0]:  # One can stand for any amount of text.
                raise DataError("Its XML declares entities, which Excel never does. Save it again in Excel.")
            tags = piece.count(b"<")
            if not tags and len(piece) == _PIECE:
                limits.require_cell(_PIECE, "The workbook")
            count += tags - piece.count(b"</")
    return count
