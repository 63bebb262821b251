"""NIfTI scans, with a folder for each subject. That includes BIDS, with the results of pipelines in derivatives/."""

import gzip
import io
import math
import re
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fedmq.node.datasets import limits
from fedmq.node.datasets.sources import dicom, folders, joining, orientation
from fedmq.node.datasets.sources.folders import Converted
from fedmq.node.datasets.sources.joining import ReadTable
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.table import SCANS, Table
from fedmq.shared.errors import DataError
from fedmq.shared.text import listed

_SUFFIX = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
_BIDS_KINDS = ("anat", "func", "dwi", "perf", "pet", "fmap")
_USUAL_WORD = re.compile(
    r"t[12]\w{0,4}|flair|pdw?|dwi|adc|swi|bold|asl|pet|ct|mri?|scan|image|img|(brain|lesion|tumou?r)?(mask|d?seg\w*|labels?)?"
    r"|(ses|run|acq|task|echo|dir)-\w{1,5}",
    re.IGNORECASE,
)
_NO_SUBJECTS = ("derivatives", "sourcedata", "code", "stimuli")


class _TooLargeError(Exception):
    """Its text follows the name of the file."""


def is_scan(path: Path) -> bool:
    return bool(_SUFFIX.search(path.name))


def read(folder: Path, files: Sequence[Path], reading: Reading, notes: Notes, read_table: ReadTable) -> Table:
    listing = joining.table_in(folder, files, "participants")
    paths = _by_modality_and_subject(folder, list(filter(is_scan, files)), notes)
    folders.note_left_out(folder, (path for path in files if not is_scan(path) and path != listing), "no NIfTI", notes)
    found = {path: _orientation(folder, Path(path)) for by_subject in paths.values() for path in by_subject.values()}
    letters = orientation.settled(found, reading, notes)
    subjects = sorted({subject for by_subject in paths.values() for subject in by_subject})
    _require_no_dicom_subject(folder, files, subjects)
    if len(subjects) > 1:
        _require_impersonal(folder, paths, reading)
    if listing:
        table, column, order = _participants(listing, subjects, reading, notes, read_table)
    else:
        table, column, order = Table(folders.verbatim({"subject": subjects})), "subject", subjects
    scans = folders.verbatim({name: [paths[name].get(one) for one in order] for name in sorted(paths)})
    if clash := [name for name in scans if name in table.columns]:
        raise DataError(f"{listed(clash)} names both a kind of scan and a column of the participants.")
    notes.append(f"The subjects are in {column!r}, and their scans are {listed(scans)}.")
    notes += [f"{count} of them have no {name} scan." for name, one in scans.items() if (count := one.missing().sum())]
    writers = {path: partial(_copy_without_text, path) for path in found if reading.hide}
    writers |= {path: partial(_turn, path, letters) for path, own in found.items() if letters and own != letters}
    columns = {**table.columns, **scans}
    return Converted(columns, SCANS, paths=tuple(scans), identifier=column, orientation=letters, writers=writers)


def _participants(
    listing: Path, subjects: Sequence[str], reading: Reading, notes: Notes, read_table: ReadTable
) -> tuple[Table, str, list[str]]:
    """The table, its column of subjects, and for each of its rows the subject's folder."""
    table, [join, *_] = joining.joined(listing, {"folder": subjects}, reading, notes, read_table)
    if unlisted := [subject for subject, rows in zip(subjects, join.rows, strict=True) if not rows]:
        raise DataError(f"{listing.name} has no row for the folders {listed(unlisted, 5)}. See --leave-out.")
    by_row = {row: subject for subject, rows in zip(subjects, join.rows, strict=True) for row in rows}
    return table, join.column, [by_row.get(row, "") for row in range(table.rows)]


def _require_no_dicom_subject(folder: Path, files: Sequence[Path], subjects: Sequence[str]) -> None:
    known = {*subjects, *_NO_SUBJECTS}
    others = (path for path in files if path.relative_to(folder).parts[0] not in known)
    if path := next(filter(dicom.is_dicom, others), None):
        raise DataError(
            f"Some subjects have NIfTI files, and {path} is DICOM. Name one kind with --leave-out, as '*.nii*' does."
        )


def _require_impersonal(folder: Path, paths: Mapping[str, Mapping[str, str]], reading: Reading) -> None:
    """Every researcher sees the names of columns, and one that only one subject has could be that subject's name."""
    decided = Spelled(dict.fromkeys([*reading.open, *reading.hide, *reading.rename]))
    for name, by_subject in paths.items():
        [path, *others] = by_subject.values()
        is_usual = all(map(_USUAL_WORD.fullmatch, re.split(r"[_. ]+", name)))
        is_derived = Path(path).is_relative_to(folder / "derivatives")
        if not (others or is_usual or is_derived or name in decided):
            raise DataError(
                f"Only {path} is a scan of the kind {name!r}, which researchers would see as a column's name. "
                f"Name each subject's files alike, or say --open {name!r} if that is no patient's name or number."
            )


def _by_modality_and_subject(folder: Path, scans: Sequence[Path], notes: Notes) -> dict[str, dict[str, str]]:
    in_each_folder = Counter(path.parent for path in scans)
    paths: dict[str, dict[str, str]] = {}
    of_nobody = []
    for path in scans:
        if not (place := _place(path.relative_to(folder).parts, is_alone=in_each_folder[path.parent] == 1)):
            of_nobody.append(path)
            continue
        subject, modality = place
        if paths.setdefault(modality, {}).setdefault(subject, str(path)) != str(path):
            raise DataError(f"{subject} has two scans that are both {modality!r}: {path} is the second.")
    folders.note_left_out(folder, of_nobody, "no scans of a subject", notes)
    if not paths:
        raise DataError("No scan lies in the folder of a subject.")
    return paths


def _place(parts: Sequence[str], is_alone: bool) -> tuple[str, str] | None:
    """The subject and modality of SUBJECT/T1.nii.gz, SUBJECT/T1/anything.nii.gz or SUBJECT/anat/SUBJECT_T1.nii.gz.

    Any of them may lie in derivatives/PIPELINE/, and the modality is then PIPELINE_T1.
    """
    if parts[0] == "derivatives":
        start = next((at for at, name in enumerate(parts[:-1]) if name.startswith("sub-")), None)
        if start is None or not (place := _place(parts[start:], is_alone=False)):
            return None
        return place[0], "_".join([*(parts[1:start] or parts[:1]), place[1]])
    if len(parts) == 1 or parts[0] in _NO_SUBJECTS:
        return None
    subject, *between, name = parts
    if between and between[-1] not in _BIDS_KINDS and is_alone:
        return subject, "_".join(between)
    return subject, _SUFFIX.sub("", name).removeprefix(subject).strip("_-. ") or "scan"


def _orientation(folder: Path, path: Path) -> str:
    """Also checks that the file is whole."""
    nibabel = orientation.library()
    try:
        _require_short_header(path)
        scan = nibabel.load(path)
        voxels = math.prod(scan.shape)
        is_whole = voxels > limits.CELLS or _holds(path, scan.dataobj.offset + voxels * scan.dataobj.dtype.itemsize)
        is_stated = scan.header["sform_code"] or scan.header["qform_code"]
        letters = orientation.of(scan.affine) if is_stated else orientation.UNKNOWN
    except _TooLargeError as error:
        raise folders.unusable(folder, path, str(error)) from None
    except Exception as error:  # nibabel's errors share no base class.
        raise folders.unusable(folder, path, f"is cut short, damaged or no NIfTI ({type(error).__name__})") from None
    if voxels > limits.CELLS:
        raise folders.unusable(folder, path, f"has {voxels:,} voxels, and the limit is {limits.CELLS:,}")
    if not is_whole:
        raise folders.unusable(folder, path, "is cut short")
    return letters


def _require_short_header(path: Path) -> None:
    """nibabel reads a header's extensions whole, however long they say they are. Here it gets only so much."""
    nibabel = orientation.library()
    with nibabel.openers.Opener(path) as file:
        start = file.read(nibabel.Nifti2Header.sizeof_hdr)
        kind = nibabel.Nifti2Header if nibabel.Nifti2Header.may_contain_header(start) else nibabel.Nifti1Header
        offset = kind(start[: kind.sizeof_hdr], check=False).get_data_offset()
        if offset > limits.SCAN_HEADER_BYTES:
            raise _TooLargeError(f"has a header of more than {limits.SCAN_HEADER_BYTES >> 20} MiB, which is the limit")
        file.seek(kind.sizeof_hdr)
        if file.read(1) not in (b"", b"\0"):  # It has extensions.
            file.seek(0)
            kind.from_fileobj(io.BytesIO(file.read(limits.SCAN_HEADER_BYTES)))


def _holds(path: Path, size: int) -> bool:
    if path.suffix.lower() != ".gz":
        return path.stat().st_size >= size
    most = size + limits.most_expanded(path.stat().st_size)
    with gzip.open(path) as file:  # gzip's checksum lies past the last voxel, where nibabel does not read.
        expanded = file.seek(most + 1)
    if expanded > most:
        raise _TooLargeError(f"has bytes after its voxels that expand to more than {(most - size) >> 20:,} MiB")
    return expanded >= size


def _turn(path: str, letters: str, target: Path) -> None:
    scan = orientation.library().load(path)
    _erase_text(scan.header)
    orientation.save(scan, letters, target)


def _copy_without_text(path: str, target: Path) -> None:
    """A header, its extensions, and gzip's record of the file's name can each hold a hidden column."""
    nibabel = orientation.library()
    scan = nibabel.load(path)
    with nibabel.openers.Opener(path) as source, nibabel.openers.Opener(target, "wb") as copy:
        header = type(scan.header)(source.read(scan.header.sizeof_hdr), check=False)
        _erase_text(header)
        copy.write(header.binaryblock.ljust(scan.dataobj.offset, b"\0"))
        source.seek(scan.dataobj.offset)
        shutil.copyfileobj(source, copy)


def _erase_text(header: Any) -> None:
    header.extensions.clear()
    for name in {"descrip", "aux_file", "db_name", "data_type", "intent_name"}.intersection(header.keys()):
        header[name] = b""
