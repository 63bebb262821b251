"""Files that are something else than they claim, and small files that expand past the limits."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import random
import zipfile

import pandas as pd
import pytest

from fedmq import DataError
from support.formats import FORMATS, read, save, saved, workbook, written


def zipped(members, flags=0):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
            archive.getinfo(name).flag_bits |= flags
    return content.getvalue()


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"%PDF-1.7\n", "a PDF document"),
        (b"\n<!DOCTYPE html><table><tr><td>1,2", "a web page"),
        (b'<?xml version="1.0"?><Workbook>', "XML"),
        (json.dumps([{"a": 1, "b": 2}], indent=1), "JSON"),
        (gzip.compress(b'{"a": 1, "b": 2}\n'), "JSON"),
        (bz2.compress(b"a,b\n"), "an archive"),
        (lzma.compress(b"a,b\n"), "an archive"),
        (zipped({"a.csv": "a,b\n"}), "a zip archive"),
        (zipped({"a.csv": "a,b\n"}, flags=1), "a password"),
        (zipped({"content.xml": ""}), "OpenDocument"),
        (b"PK\x03\x04", "cut short"),
        (b"SQLite format 3\0", "--database"),
        (pickle.dumps({}), "a pickle"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(2000), "has a password"),
        (b"PARE\x15\x00", "encrypted Parquet"),
        (b"\x1c\0\0\0\0\0\0\0ENCRYPTEDSAV", "SPSS file with a password"),
        (b"Salted__" + bytes(range(200)), "encrypted"),
        (random.Random(0).randbytes(5000), "no text, or it is encrypted"),
        (bytes(5000), "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(tmp_path, raw, cause):
    with pytest.raises(DataError, match=cause):
        read(written(tmp_path, raw, "export.csv"))


def test_a_strict_workbook_is_named(tmp_path):
    with zipfile.ZipFile(saved(workbook([["a"], [1]]), tmp_path)) as usual:
        strict = b"schemas.openxmlformats.org/spreadsheetml/2006", b"purl.oclc.org/ooxml/spreadsheetml"
        members = {name: usual.read(name).replace(*strict) for name in usual.namelist()}
        members = {
            name: member.replace(b'2006/relationships"', b'relationships"') if "rels" not in name else member
            for name, member in members.items()
        }
    pytest.raises(DataError, read, written(tmp_path, zipped(members))).match("strict")


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind not in ("frame", "parquet folder")])
def test_a_damaged_file_gives_a_table_or_a_message(tmp_path, kind):
    data = save(pd.DataFrame({"a": [1.5, 2.5], "b": ["x", "y"], "c": pd.Timestamp("2024-01-13")}), kind, tmp_path)
    whole, chance, refused = (tmp_path / "export").read_bytes(), random.Random(0), 0
    for _ in range(40):
        damaged = bytearray(whole)
        for _ in range(3):
            damaged[chance.randrange(min(len(whole), 5000))] = chance.choice([0, 1, 127, 255])
        written(tmp_path, damaged, "export")
        try:
            read(data)
        except DataError:
            refused += 1
    assert refused
