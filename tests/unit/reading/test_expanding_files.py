"""Small files that expand past the limits."""

import gzip
import struct
import subprocess
import sys
import zipfile

import nibabel
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from support.formats import read, saved, workbook

pytestmark = pytest.mark.slow
SPREADSHEET = b"http://schemas.openxmlformats.org/spreadsheetml/2006/main"
SHARED_STRINGS = (
    b'<Override PartName="/xl/sharedStrings.xml" '
    b'ContentType="application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"/>'
)
TWO_STRINGS = b"<si><t>a</t></si><si><t>b</t></si>"
INLINE = b'<row><c t="inlineStr"><is><t>%s</t></is></c></row>'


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


def _workbook(sheet=(b"", 0), strings=(b"", 0), styles=(b"", 0), within=b"%s", prolog=b""):
    """Each part gets a piece of XML so many times. The sheet's stands `within` its data."""

    def write(path):
        book = zipfile.ZipFile(saved(workbook([["a"], ["b"]]), path.parent))
        parts = {name: book.read(name) for name in book.namelist()}
        additions = [
            ("xl/worksheets/sheet1.xml", b"</sheetData>", within % (sheet[0] * sheet[1])),
            ("xl/styles.xml", b"</cellXfs>", styles[0] * styles[1]),
            ("[Content_Types].xml", b"</Types>", b"" if "xl/sharedStrings.xml" in parts else SHARED_STRINGS),
        ]
        for name, end, addition in additions:
            parts[name] = parts[name].replace(end, addition + end)
        parts["xl/worksheets/sheet1.xml"] = prolog + parts["xl/worksheets/sheet1.xml"]
        parts["xl/sharedStrings.xml"] = b'<sst xmlns="%s">%s</sst>' % (
            SPREADSHEET,
            strings[0] * strings[1] or TWO_STRINGS,
        )
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
            for name, content in parts.items():
                archive.writestr(name, content)

    return write


def _scan(start=352, extension=0, zeros=0, shape=(2, 2, 2)):
    def write(path):
        header = nibabel.Nifti1Header()
        header.set_data_shape(shape)
        header["vox_offset"] = start
        head = header.binaryblock + (struct.pack("<4B2i", 1, 0, 0, 0, extension, 0) if extension else bytes(4))
        (path / "one").mkdir(parents=True)
        _gzip(head, bytes(1 << 22), zeros >> 22)(path / "one" / "T1.nii.gz")

    return write


def _image(side):
    def write(path):
        (path / "benign").mkdir(parents=True)
        Image.new("1", (side, side)).convert("P").save(path / "benign" / "one.png", bits=1)

    return write


def _prefixed(path):
    """Each text is stored as what it adds to the one before."""
    table = pa.table({"a": ["x" * 100_000 + str(number) for number in range(500)]})
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY", "write_statistics": False}
    with pq.ParquetWriter(path, table.schema, compression="zstd", **options) as writer:
        for _ in range(10):
            writer.write_table(table)


def _stata(path):
    pd.DataFrame({"a": ["x" * 100_000] * 10_000}).to_stata(path, version=118, convert_strl=["a"], write_index=False)


def _flags(path):
    with path.open("wb") as file:
        np.savez_compressed(file, x=np.zeros(90_000_000, np.int8))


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
    "short lines": (_gzip(b"a,b,c\n" + b"1,2,3\n" * 300, b"1\n" * (1 << 22), 60), "expand to more than"),
    "texts that share their start": (_prefixed, "expand to more than"),
    "small integers": (_flags, "expand to more than"),
    "a workbook's long cell": (_workbook((b"x", 5 << 20), within=INLINE), "more than 131,072 characters"),
    "a workbook's wide row": (_workbook((b"<c><v>1</v></c>", 4_000_000), within=b"<row>%s</row>"), "expand"),
    "a workbook's strings": (_workbook(strings=(b"<si/>", 10_000_000)), "expand to more than"),
    "a workbook's styles": (_workbook(styles=(b"<xf/>", 1_000_000)), "expand to more than"),
    "a workbook's repeated string": (
        _workbook((b'<row><c t="s"><v>0</v></c></row>', 10_000), (b"<si><t>%s</t></si>" % (b"x" * 100_000), 2)),
        "expand to more than",
    ),
    "a workbook's entities": (_workbook(prolog=b'<!DOCTYPE worksheet [<!ENTITY a "aa">]>'), "declares entities"),
    "a scan's voxels": (_scan(shape=(2000, 2000, 2000)), "voxels, and the limit"),
    "a scan's extension": (_scan(start=(1 << 30) + 384, extension=1 << 30, zeros=1 << 30), "header of more than"),
    "a scan's false extension": (_scan(start=384, extension=1 << 30, zeros=1 << 30), "damaged"),
    "a scan's late start": (_scan(start=1 << 30, zeros=1 << 30), "header of more than"),
    "a scan's tail": (_scan(zeros=1 << 30), "expand to more than"),
    "an image's pixels": (_image(14_000), "exceeds limit"),
    "a blank image": (_image(12_000), "expand to more than"),
    "Stata's repeated text": (_stata, "expand to more than"),
}


# Each file is read in a fork of one process, which has done the imports.
READER = """
import os, pathlib, resource, sys
import nibabel, openpyxl, pyreadstat, torch
from fedmq.node.datasets import readers

def mebibytes(name):
    return int(pathlib.Path("/proc/self/status").read_text().split(name)[1].split()[0]) >> 10

for path in sys.stdin:
    if not os.fork():
        resource.setrlimit(resource.RLIMIT_DATA, [(mebibytes("VmData:") + 3000) << 20] * 2)
        before = mebibytes("VmRSS:")
        try:
            outcome = readers.read(pathlib.Path(path.strip())).rows
        except Exception as error:
            outcome = error
        print(mebibytes("VmHWM:") - before, repr(outcome), flush=True)
        os._exit(0)
    if os.wait()[1]:
        print(0, "killed", flush=True)
"""


@pytest.fixture(scope="module")
def reader():
    with subprocess.Popen(
        [sys.executable, "-c", READER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield process


@pytest.mark.parametrize("name", EXPANDING)
def test_a_small_file_that_expands_is_refused_in_little_memory(tmp_path, reader, name):
    write, problem = EXPANDING[name]
    write(tmp_path / "small")
    print(tmp_path / "small", file=reader.stdin, flush=True)
    mebibytes, outcome = reader.stdout.readline().split(maxsplit=1)
    assert outcome.startswith("DataError") and problem in outcome
    assert int(mebibytes) < 500


@pytest.mark.parametrize("rows", [16 + 128 + 1024 + 1024, 3000])
def test_texts_that_could_have_been_long_are_read_whole(tmp_path, rows):
    frame = pd.DataFrame({"note": [f"note {row % 7}" for row in range(rows)], "age": np.arange(rows)})
    frame.to_stata(tmp_path / "notes.dta", version=118, convert_strl=["note"], write_index=False)
    assert read(tmp_path / "notes.dta") == read(frame)
