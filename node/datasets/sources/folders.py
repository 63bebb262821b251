"""Datasets that are folders: images with a folder for each class, and scans with one for each subject.

The table holds the paths. Registering reads only each file's header, and a plan reads a file when it needs it.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedmq.node.datasets.sources.frames import from_frame
from fedmq.node.state.catalog import visible_files
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data import images, spelling
from fedmq.shared.data.table import IMAGES, SCANS, Table
from fedmq.shared.errors import DataError
from fedmq.shared.extras import require_extra
from fedmq.shared.text import listed

_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".pgm", ".ppm")
_NIFTI = (".nii", ".nii.gz")
_TABLES = (".tsv", ".csv", ".xlsx", ".xls", ".parquet")
_BIDS = ("anat", "func", "dwi", "perf", "pet", "fmap")
_SPLIT = re.compile(r"(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval)([ _-]?(set|data))?", re.IGNORECASE)
ReadTable = Callable[[Path, Reading, Notes], Table]


def read_folder(folder: Path, reading: Reading, notes: Notes, read_table: ReadTable) -> Table:
    found = visible_files(folder)
    inside = [path for path in found if path.parent != folder]
    if linked := [path for path in folder.iterdir() if path.is_symlink() and path.is_dir()]:
        raise DataError(f"{linked[0]} is a link to a folder, which a plan could not read. Copy it in.")
    if escaping := [path for path in inside if not path.resolve().is_relative_to(folder.resolve())]:
        raise DataError(f"{escaping[0]} is a link to outside the folder, which a plan could not read. Copy it in.")
    if scans := [path for path in inside if path.name.lower().endswith(_NIFTI)]:
        tables = [path for path in found if path.parent == folder and path.suffix.lower() in _TABLES]
        return _scans(folder, scans, tables, reading, notes, read_table)
    if not (pictures := [path for path in inside if path.suffix.lower() in _PICTURES]):
        raise DataError(
            "A dataset's folder needs a folder of images for each class, or one of NIfTI files for each subject."
        )
    if others := sorted(set(found) - set(pictures)):
        names = [path.relative_to(folder) for path in others]
        notes.append(f"These files are not images in a class's folder, and are left out: {listed(names, 5)}.")
    return _images(folder, pictures, notes)


def _images(folder: Path, pictures: list[Path], notes: Notes) -> Table:
    places = [path.relative_to(folder).parts for path in pictures]
    if all(len(parts) > 2 and _SPLIT.fullmatch(parts[0]) for parts in places):
        raise DataError(
            f"Its folders are parts of a split, and not classes. Register one, such as {folder / places[0][0]}."
        )
    outlines = set()
    for path in pictures:
        try:
            outlines.add(images.outline(path))
        except Exception as error:  # Pillow's errors share no base class.
            raise DataError(f"{path} cannot be read as an image ({type(error).__name__}).") from None
    channels = max(outline[0] for outline in outlines)
    sizes = {outline[1:] for outline in outlines}
    shape: tuple[int, ...] = (channels, *sizes.pop()) if len(sizes) == 1 else (channels,)
    size = f"{shape[2]} × {shape[1]}" if shape[1:] else "of several sizes"
    notes.append(f"The images are {'grey' if channels == 1 else 'in colour'}, and {size}.")
    labels = [parts[0] for parts in places]
    frame = pd.DataFrame({images.COLUMN: list(map(str, pictures)), images.LABEL: labels})
    columns = from_frame(frame, Reading(text=[images.COLUMN]), notes).columns
    return Table(columns, IMAGES, shape=shape, paths=(images.COLUMN,))


def _scans(
    folder: Path, scans: list[Path], tables: list[Path], reading: Reading, notes: Notes, read_table: ReadTable
) -> Table:
    nibabel = require_extra("nibabel", "scans", "A folder of scans")
    paths: dict[str, dict[str, str]] = {}  # by modality, and then by subject
    for path in scans:
        scans_in_its_folder = len(list(path.parent.glob("*.nii*")))
        subject, modality = _subject_and_modality(path.relative_to(folder), scans_in_its_folder)
        if paths.setdefault(modality, {}).setdefault(subject, str(path)) != str(path):
            raise DataError(f"{subject} has two scans that are both {modality!r}: {path} is the second.")
        try:
            nibabel.load(path)
        except Exception as error:  # nibabel's errors share no base class.
            raise DataError(f"{path} cannot be read as NIfTI ({type(error).__name__}).") from None
    subjects = sorted({subject for by_subject in paths.values() for subject in by_subject})
    table, column, order = _participants(tables, subjects, reading, notes, read_table)
    frame = pd.DataFrame(
        {modality: [by_subject.get(one) for one in order] for modality, by_subject in sorted(paths.items())},
        dtype=object,
    )
    if clash := [name for name in frame if name in table.columns]:
        raise DataError(f"{listed(clash)} names both a kind of scan and a column of the participants.")
    notes.append(f"The subjects are in {column!r}, and their scans are {listed(frame)}.")
    notes += [f"{count} of them have no {name} scan." for name, count in frame.isna().sum().items() if count]
    columns = {**table.columns, **from_frame(frame, Reading(text=list(frame)), notes).columns}
    return Table(columns, SCANS, paths=tuple(frame), identifier=column)


def _subject_and_modality(path: Path, scans_in_its_folder: int) -> tuple[str, str]:
    """Reads SUBJECT/T1.nii.gz, SUBJECT/T1/anything.nii.gz, or as BIDS has it, SUBJECT/anat/SUBJECT_T1.nii.gz."""
    subject, *between, name = path.parts
    if between and between[-1] not in _BIDS and scans_in_its_folder == 1:
        return subject, "_".join(between)
    return subject, re.sub(r"(?i)\.nii(\.gz)?$", "", name).removeprefix(subject).strip("_-. ") or "scan"


def _participants(
    tables: list[Path], subjects: list[str], reading: Reading, notes: Notes, read_table: ReadTable
) -> tuple[Table, str, list[str]]:
    """The table, its column of subjects, and for each of its rows the subject's folder."""
    named = [path for path in tables if path.stem.lower() == "participants"] or tables
    if len(named) > 1:
        raise DataError(
            f"Any of {listed(path.name for path in named)} could list the subjects. "
            "Name the right one `participants`, as in participants.tsv."
        )
    if not named:
        return from_frame(pd.DataFrame({"subject": subjects}), Reading("subject"), notes), "subject", subjects
    folders = {_bare(subject): subject for subject in subjects}

    def matched(table: Table, name: str) -> list[str]:
        return [folders.get(_bare(str(value)), "") for value in table.columns[name].plain(np.arange(table.rows))]

    table = read_table(named[0], reading, [])
    column = max(table.columns, key=lambda name: len(set(matched(table, name))))
    table = read_table(named[0], replace(reading, text=[*reading.text, column]), notes)
    order = matched(table, column)
    if unlisted := sorted(set(subjects) - set(order)):
        raise DataError(f"{named[0].name} has no row for the folders {listed(unlisted, 5)}.")
    return table, column, order


def _bare(subject: str) -> object:
    """What the spellings of one subject have in common, such as sub-007 and 7."""
    return spelling.key(subject.removeprefix("sub-").lstrip("0"))
