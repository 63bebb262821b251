"""NIfTI scans, with a folder for each subject. That includes BIDS, with the results of pipelines in derivatives/."""

import gzip
import io
import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fedmq.node.datasets import limits
from fedmq.node.datasets.sources import folders, orientation
from fedmq.node.datasets.sources.folders import Converted, ReadTable
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.table import SCANS, Table
from fedmq.shared.errors import DataError
from fedmq.shared.text import listed

_SUFFIX = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
_BIDS_KINDS = ("anat", "func", "dwi", "perf", "pet", "fmap")
_NO_SUBJECTS = ("derivatives", "sourcedata", "code", "stimuli")


def is_scan(path: Path) -> bool:
    return bool(_SUFFIX.search(path.name))


def read(folder: Path, files: Sequence[Path], reading: Reading, notes: Notes, read_table: ReadTable) -> Table:
    paths = _by_modality_and_subject(folder, list(filter(is_scan, files)), notes)
    found = {path: _orientation(folder, Path(path)) for by_subject in paths.values() for path in by_subject.values()}
    letters = orientation.settled(found, reading, notes)
    subjects = sorted({subject for by_subject in paths.values() for subject in by_subject})
    if listing := folders.table_in(folder, files, "participants"):
        table, column, _, order = folders.joined(listing, {"folder": subjects}, reading, notes, read_table)
        if unlisted := sorted(set(subjects) - set(order)):
            raise DataError(f"{listing.name} has no row for the folders {listed(unlisted, 5)}. See --leave-out.")
    else:
        table, column, order = Table(folders.verbatim({"subject": subjects})), "subject", [*subjects]
    scans = folders.verbatim({name: [paths[name].get(one or "") for one in order] for name in sorted(paths)})
    if clash := [name for name in scans if name in table.columns]:
        raise DataError(f"{listed(clash)} names both a kind of scan and a column of the participants.")
    notes.append(f"The subjects are in {column!r}, and their scans are {listed(scans)}.")
    notes += [f"{count} of them have no {name} scan." for name, one in scans.items() if (count := one.missing().sum())]
    writers = {path: partial(_turn, path, letters) for path, own in found.items() if letters and own != letters}
    columns = {**table.columns, **scans}
    return Converted(columns, SCANS, paths=tuple(scans), identifier=column, orientation=letters, writers=writers)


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
        scan = nibabel.load(path)
        voxels = math.prod(scan.shape)
        is_whole = voxels > limits.CELLS or _holds(path, scan.dataobj.offset + voxels * scan.dataobj.dtype.itemsize)
        letters = orientation.of(scan.affine)
    except Exception as error:  # nibabel's errors share no base class.
        raise folders.unusable(folder, path, f"is cut short, or is no NIfTI file ({type(error).__name__})") from None
    if voxels > limits.CELLS:
        raise folders.unusable(folder, path, f"has {voxels:,} voxels, and the limit is {limits.CELLS:,}")
    if not is_whole:
        raise folders.unusable(folder, path, "is cut short")
    return letters


def _holds(path: Path, size: int) -> bool:
    if path.suffix.lower() != ".gz":
        return path.stat().st_size >= size
    with path.open("rb") as file:  # gzip ends with the size of its content, so a whole file need not be unpacked.
        file.seek(-4, io.SEEK_END)
        if int.from_bytes(file.read(), "little") == size % 2**32:
            return True
    with gzip.open(path) as file:
        return file.seek(size) == size


def _turn(path: str, letters: str, target: Path) -> None:
    orientation.save(orientation.library().load(path), letters, target)
