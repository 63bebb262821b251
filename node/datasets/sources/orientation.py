"""Which way the axes of scans run: in RAS, towards the patient's right, front (anterior) and head (superior)."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.errors import DataError
from fedmq.shared.extras import require_extra
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import counted, listed

UNKNOWN = "no stated orientation"


def library() -> Any:
    return require_extra("nibabel", "scans", "A folder of scans")


def of(affine: Array) -> str:
    letters = library().aff2axcodes(affine)
    return "".join(letters) if all(letters) else UNKNOWN


def settled(found: Mapping[str, str], reading: Reading, notes: Notes) -> str:
    """The orientation that all scans have or are turned to, or "" if they keep several. `found` has that of each."""
    counts = Counter(found.values())
    if reading.orient not in (None, "keep"):
        if unknown := [name for name, letters in found.items() if letters == UNKNOWN]:
            raise DataError(f"{unknown[0]} states no orientation, so it cannot be turned. See --leave-out.")
        turned = counts.total() - counts[reading.orient]
        notes.append(f"The orientation is {reading.orient}. Turned to it: {counted(turned, 'scan')}.")
        return reading.orient
    summary = listed(f"{count:,} in {letters}" for letters, count in counts.most_common())
    if len(counts) > 1 and not reading.orient:
        rarest = next(name for name, letters in found.items() if letters == counts.most_common()[-1][0])
        raise DataError(
            f"The scans differ in orientation: {summary}, such as {rarest}. Turn them alike with --orient RAS, which "
            "only flips and swaps axes. If plans do that themselves, say --orient keep."
        )
    notes += [f"The orientation of the scans: {summary}."] if counts else []
    return next(iter(counts)) if len(counts) == 1 and not reading.orient and UNKNOWN not in counts else ""


def save(scan: Any, letters: str, target: Path) -> None:
    """Write a NIfTI image, turned to this orientation if one is given. Each voxel keeps its value and its place."""
    nibabel = library()
    if letters and of(scan.affine) != letters:
        now, wanted = nibabel.io_orientation(scan.affine), nibabel.orientations.axcodes2ornt(letters)
        voxels = np.atleast_3d(np.asanyarray(scan.dataobj))
        scan = type(scan)(voxels, scan.affine, scan.header, dtype=voxels.dtype)
        scan = scan.as_reoriented(nibabel.orientations.ornt_transform(now, wanted))
    nibabel.save(scan, target)
