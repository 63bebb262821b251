"""A folder of DICOM files, with a row for each series and perhaps a table of labels.

No DICOM file reaches a plan. Each series is written anew as NIfTI, and a tag is a column only if the owner opens it.
"""

import hashlib
import re
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedmq.node.datasets import limits
from fedmq.node.datasets.sources import folders, frames, joining, orientation
from fedmq.node.datasets.sources.dicom_volumes import Frame, Volume, frames_of, library
from fedmq.node.datasets.sources.folders import Converted
from fedmq.node.datasets.sources.joining import ReadTable
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.table import SCANS, Series, Table
from fedmq.shared.errors import ConfigError, DataError, FedmqError
from fedmq.shared.text import counted, listed

SCAN, PATIENT = "scan", "PatientID"
_SERIES, _STUDY, _INSTANCE, _FOLDER = "SeriesInstanceUID", "StudyInstanceUID", "SOPInstanceUID", "folder"
_KEYS = (PATIENT, "AccessionNumber", _STUDY, _SERIES, _INSTANCE)  # that a table of labels may go by
_SECONDARY_CAPTURE = re.compile(r"1\.2\.840\.10008\.5\.1\.4\.1\.1\.7(\.\d)?")
_DEFLATED = "1.2.840.10008.1.2.1.99"
_PREAMBLE, _GROUP_LENGTH = 132, 12  # bytes before a file's meta information
_YEARS = {"Y": 1, "M": 12, "W": 365.25 / 7, "D": 365.25}  # in a year, of each unit of an age
_BURNT_IN, _CAPTURE = "images with burnt-in text, which are withheld", "screen captures, which are withheld"
_NO_IMAGE, _LOCALIZER = "no DICOM images", "localizers"


@dataclass(frozen=True)
class _File:
    """`tags` has only the keys and what the owner has opened."""

    path: Path
    tags: dict[str, Any]
    description: str
    frames: list[Frame]
    excluded_as: str | None


@dataclass(frozen=True)
class _Scan:
    files: list[_File]
    volume: Volume

    def key(self, kind: str) -> str:
        first = self.files[0]
        return "" if kind == _INSTANCE and len(self.files) > 1 else str(first.tags[kind] or "")


def is_dicom(path: Path) -> bool:
    if path.suffix.lower() in (".dcm", ".dicom", ".ima"):
        return True
    with path.open("rb") as file:
        return file.read(_PREAMBLE)[-4:] == b"DICM"


def read(folder: Path, files: Sequence[Path], reading: Reading, notes: Notes, read_table: ReadTable) -> Table:
    opened = [name for name in reading.open if library().datadict.tag_for_keyword(name)]
    listing, paths = joining.table_in(folder, files, "labels"), list(filter(is_dicom, files))
    folders.note_left_out(folder, set(files) - {*paths, listing}, "no DICOM files", notes)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about values that break the standard, as many scanners write them
        scans = list(_scans(folder, [_file(folder, path, opened) for path in paths], reading, notes))
    if not scans:
        raise DataError(f"No image is left to offer. {' '.join(notes)}")
    scans.sort(key=_impersonal_order)
    labels, keys = _labels(listing, scans, reading, notes, read_table) if listing else (Spelled[Series](), [])
    if unknown := [name for name in reading.open if name not in opened and name not in labels]:
        raise ConfigError(f"{unknown[0]!r} is no column of labels, and no DICOM keyword such as PatientAge.")
    names = [f"{scan.files[0].path}.series" for scan in scans]  # A plan gets a pseudonym for each.
    own = folders.verbatim({SCAN: names, PATIENT: [scan.key(PATIENT) or scan.key(_STUDY) for scan in scans]})
    if SCAN in labels and labels.own(SCAN) not in keys:
        raise DataError(f"The table of labels has a column {labels.own(SCAN)!r}, as the scans are called. Rename it.")
    tags = {
        name: [_one_value(scan, name) for scan in scans] for name in opened if name not in labels and name != PATIENT
    }
    columns = own | frames.read(pd.DataFrame(tags, dtype=object), reading, notes).columns
    columns |= {name: series for name, series in labels.items() if name not in own}
    placed = {
        name: orientation.of(one.volume.affine) for name, one in zip(names, scans, strict=True) if one.volume.has_place
    }
    letters = orientation.settled(placed, reading, notes)
    notes.append(f"It has {counted(len(scans), 'scan')}. The tags that plans get: {listed(opened)}.")
    if inverted := sum(scan.volume.frames[0].is_inverted for scan in scans):
        notes.append(f"Inverted, so that bright is high as in the others: {counted(inverted, 'scan')}.")
    offered = Spelled(dict.fromkeys(reading.open))
    hidden = {own.own(name) for name in (PATIENT, *keys) if name not in offered} - {SCAN}
    return Converted(
        columns,
        SCANS,
        paths=(SCAN,),
        identifier=PATIENT,
        orientation=letters,
        writers={name: partial(scan.volume.write, letters) for name, scan in zip(names, scans, strict=True)},
        hidden=hidden,
    )


def _impersonal_order(scan: _Scan) -> bytes:
    """The order of the folders could be that of the patients' names."""
    return hashlib.sha256(str(scan.files[0].tags[_INSTANCE]).encode()).digest()


def _file(folder: Path, path: Path, opened: Sequence[str]) -> _File:
    try:
        header = _header(path)
        excluded_as = _reason_to_exclude(header)
        tags = {name: _value(header, name) for name in (*_KEYS, *opened)}
        tags[_FOLDER] = path.relative_to(folder).parts[0]
        found = [] if excluded_as == _NO_IMAGE else frames_of(path, header)
        return _File(path, tags, str(header.get("SeriesDescription") or ""), found, excluded_as)
    except FedmqError:
        raise
    except Exception as error:  # pydicom's errors share no base class.
        raise folders.unusable(folder, path, f"is cut short, or is no DICOM file ({str(error)[:200]})") from None


def _header(path: Path) -> Any:
    pydicom = library()
    meta = pydicom.filereader.read_file_meta_info(path)
    if meta.TransferSyntaxUID == _DEFLATED:  # pydicom unpacks such a file whole.
        packed = path.read_bytes()[_PREAMBLE + _GROUP_LENGTH + meta.FileMetaInformationGroupLength :]
        unpacker, expanded = zlib.decompressobj(-zlib.MAX_WBITS), 0
        for start in range(0, len(packed), 4096):
            expanded += len(unpacker.decompress(packed[start : start + 4096]))
            limits.require_growth(expanded, len(packed))
    return pydicom.dcmread(path, defer_size=1024)


def _reason_to_exclude(header: Any) -> str | None:
    kind = header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID
    if not any(name in header for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        if "Image Storage" in kind.name:
            raise ValueError("it has no pixels")
        return _NO_IMAGE
    image_type = str(header.get("ImageType", "")).upper()
    if str(header.get("BurnedInAnnotation", "")).strip().upper() not in ("", "NO", "NONE"):
        return _BURNT_IN
    if _SECONDARY_CAPTURE.fullmatch(kind) or "SCREEN" in image_type or header.get("ConversionType") == "WSD":
        return _CAPTURE
    if header.get("Modality") in ("RTDOSE", "SEG"):
        return _NO_IMAGE
    return _LOCALIZER if "LOCALIZER" in image_type else None


def _value(header: Any, keyword: str) -> object:
    if keyword not in header or (element := header[keyword]).is_empty:
        return None
    if element.VR == "SQ" or isinstance(element.value, bytes):
        raise ConfigError(f"The tag {keyword} holds no single value, so it cannot be opened.")
    text = "\\".join(map(str, element.value)) if element.VM > 1 else str(element.value).strip()
    if element.VR == "DA" and re.fullmatch(r"\d{8}", text):
        return date.fromisoformat(text) if int(text) else None
    if element.VR == "AS" and (age := re.fullmatch(r"(\d+)([YMWD])", text)):
        return int(age[1]) / _YEARS[age[2]]
    if isinstance(element.value, int | float):
        return int(element.value) if isinstance(element.value, int) else float(element.value)
    return text


def _scans(folder: Path, files: Sequence[_File], reading: Reading, notes: Notes) -> Iterator[_Scan]:
    left_out, series = defaultdict[str, list[Path]](list), defaultdict[object, list[_File]](list)
    seen: dict[object, _File] = {}
    for file in files:
        earlier = seen.setdefault((*map(file.tags.get, _KEYS), *(frame.position for frame in file.frames)), file)
        if folders.is_left_out(reading, str(file.tags[_SERIES]), file.description):
            left_out["--leave-out says"].append(file.path)
        elif earlier is not file and earlier.path.read_bytes() == file.path.read_bytes():
            left_out["copies of other files"].append(file.path)
        else:
            # Images without a position, such as the two views of a chest, are no slices of one volume.
            is_slice = bool(file.frames and file.frames[0].position)
            series[file.tags[PATIENT], file.tags[_SERIES], None if is_slice else file.path].append(file)
    marked = {(file.tags[PATIENT], file.tags[_SERIES]) for file in files if file.excluded_as == _BURNT_IN}
    for members in series.values():
        kept = [file for file in members if not file.excluded_as]
        for file in members:
            if file.excluded_as:
                left_out[file.excluded_as].append(file.path)
        if kept and (kept[0].tags[PATIENT], kept[0].tags[_SERIES]) in marked:
            left_out["other images of a series with burnt-in text, which are withheld"] += [file.path for file in kept]
        elif kept:
            yield _scan(kept)
    for why, paths in left_out.items():
        folders.note_left_out(folder, paths, why, notes)


def _scan(files: list[_File]) -> _Scan:
    try:
        return _Scan(files, Volume.of([frame for file in files for frame in file.frames]))
    except ValueError as reason:
        raise DataError(
            f"The series of {files[0].path} is no single volume: {reason}. "
            f"Complete it, or say --leave-out {files[0].description or files[0].tags[_SERIES]!r}."
        ) from None


def _one_value(scan: _Scan, keyword: str) -> object:
    if len({file.tags[keyword] for file in scan.files}) > 1:
        raise ConfigError(f"{keyword} differs between the slices of {scan.files[0].path}, so it cannot be a column.")
    return scan.files[0].tags[keyword]


def _labels(
    path: Path, scans: Sequence[_Scan], reading: Reading, notes: Notes, read_table: ReadTable
) -> tuple[Spelled[Series], list[str]]:
    """The columns of the table, with a row for each scan, and the names of those that hold keys."""
    keys = {kind: [scan.key(kind) for scan in scans] for kind in (*reversed(_KEYS), _FOLDER)}
    table, [join, *others] = joining.joined(path, keys, reading, notes, read_table)
    if twice := [key for key, rows in zip(keys[join.kind], join.rows, strict=True) if len(rows) > 1]:
        raise DataError(f"{path.name} has several rows for {twice[0]!r}. Give it a column with each {_SERIES}.")
    if unlisted := [scan.files[0].path for scan, rows in zip(scans, join.rows, strict=True) if not rows]:
        raise DataError(
            f"{path.name} has no row for {counted(len(unlisted), 'scan')}, such as that of {unlisted[0]}. "
            "Add their rows, or name them with --leave-out."
        )
    notes.append(f"The labels are those of {path.name}, whose column {join.column!r} is the {join.kind}.")
    if unused := table.rows - len(set(join.rows)):
        notes.append(f"Left out as labels of no scan: {counted(unused, 'row')}.")
    with_keys = [join.column, *(other.column for other in others if other.kind != _FOLDER)]
    named_as_keys = [table.columns.own(kind) for kind in _KEYS if kind in table.columns]
    return table.subset(np.array([min(rows) for rows in join.rows])).columns, with_keys + named_as_keys
