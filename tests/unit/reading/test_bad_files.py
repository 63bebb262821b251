"""Files that are something else than they claim, and small files that expand past the limits."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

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


def _gzip(head, block, times):
    return lambda path: path.write_bytes(gzip.compress(head) + gzip.compress(block) * times)


def _parquet(array, groups=1, **options):
    def write(path):
        table = pa.table({"a": array()})
        with pq.ParquetWriter(path, table.schema, store_schema=False, compression="zstd", **options) as writer:
            for _ in range(groups):
                writer.write_table(table)

    return write


def _npz(shape, blocks):
    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("x.npy", "w") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})
            for _ in range(blocks):
                file.write(bytes(1 << 24))

    return write


EXPANDING = {
    "a long line": (_gzip(b"a,b\n1,", b"x" * (1 << 24), 8), "A line is longer than 16 MiB"),
    "a long cell": (_gzip(b"a,b\n1,", b"x" * 200_000, 1), "more than 131,072 characters"),
    "an open quote": (_gzip(b'a,b\n1,"', b"x\n" * (1 << 23), 8), "never closed"),
    "many columns": (_gzip(b"", b"a," * (1 << 20), 4), "columns, and the limit is 200,000"),
    "many rows": (_gzip(b"a,b\n", b"1,2\n" * (1 << 22), 60), "expand to more than 256 MiB"),
    "empty lines": (_gzip(b"a," * 9999 + b"a\n", b"\n" * (1 << 20) + b"1\n", 4), "limit"),
    "a repeated cell": (_parquet(lambda: pa.DictionaryArray.from_arrays([0] * 9999, ["x" * 200_000])), "131,072"),
    "constant rows": (_parquet(lambda: np.zeros(1 << 20), groups=80), "expand to more than"),
    "zeros": (_npz((20 << 11, 1 << 10), 20), "expand to more than"),
    "a claimed shape": (_npz((1 << 20, 1 << 20), 0), "cut short"),
    "an expanded tensor": (lambda path: torch.save(torch.zeros(1).expand(1 << 20, 1 << 20), path), "expand"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPANDING)
def test_a_small_file_that_expands_is_refused_in_little_memory(tmp_path, name):
    write, problem = EXPANDING[name]
    write(tmp_path / "small")
    code = (
        "import pathlib, sys, fedmq.node.datasets.readers as readers\n"
        "try: readers.read(pathlib.Path('small'))\n"
        "finally: print(pathlib.Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert problem in done.stderr.splitlines()[-1]
    assert int(done.stdout) >> 10 < 450
