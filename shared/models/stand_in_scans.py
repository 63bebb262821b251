"""What takes the place of a scan that new patients lack, such as the mask that a plan opens as its outcome."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmq.shared.data.table import Series

ANOTHER, BLANK = "another of the patient's scans", "a blank scan"


def blank(scans: Series, folder: Path) -> Series:
    """Volumes of zeros, in `folder`, each on the grid of a row's scan."""
    import nibabel

    paths = [folder / f"{number}.nii.gz" for number in range(len(scans.categories))]
    for number in np.unique(scans.values[scans.present]):
        if not paths[number].exists():
            scan = nibabel.load(scans.categories[number])
            nibabel.save(nibabel.Nifti1Image(np.zeros(scan.shape, np.uint8), scan.affine), paths[number])
    return replace(scans, labels=json.dumps(list(map(str, paths))))
