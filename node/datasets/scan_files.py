"""Bringing the images or scans of a folder into a snapshot, under the names that plans get."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

from fedmq.node.datasets import bare_images, foreign, snapshots
from fedmq.node.datasets.pseudonyms import Pseudonyms
from fedmq.node.datasets.sources import nifti
from fedmq.node.datasets.sources.folders import Converted
from fedmq.node.state.catalog import files_of
from fedmq.shared.data.table import IMAGES, Table


def with_files(
    snapshot: Path,
    table: Table,
    origin: Path,
    pseudonyms: Pseudonyms,
    hiding: bool,
    *,
    copy_image: Callable[[Path, tuple[float, float] | None, Path], None] | None = bare_images.copy,
) -> Table:
    """Bring in the files of the folder `origin` that `table` names, and return it with their new names.

    Of an image only the pixels are brought in. Without `copy_image` it is linked, which no researcher may get.
    """
    columns = dict(table.columns)
    writers = table.writers if isinstance(table, Converted) else {}
    for column in table.paths:
        names = []
        for path in columns[column].categories:
            within = Path(path).relative_to(origin)
            names.append(_offered_name(within, table.data_type, pseudonyms, hiding))
            target = files_of(snapshot) / names[-1]
            target.parent.mkdir(parents=True, exist_ok=True)
            with foreign.explained(Path(path)):
                if path in writers:
                    writers[path](target)
                elif table.data_type == IMAGES and copy_image:
                    copy_image(Path(path), table.pixel_range, target)
                else:
                    snapshots.link(Path(path), target)
        columns[column] = dataclasses.replace(columns[column], labels=json.dumps(names))
    return dataclasses.replace(table, columns=columns)


def _offered_name(path: Path, data_type: str, pseudonyms: Pseudonyms, hiding: bool) -> str:
    """An image keeps the folder of its class. A scan keeps its whole name, unless a hidden column could be in it.

    A scan that is made from several files has no name of its own.
    """
    pseudonym = f"{pseudonyms.number(path.as_posix()):014x}"
    if data_type == IMAGES:
        return f"{path.parts[0]}/{pseudonym}{path.suffix}"
    if hiding or not nifti.is_scan(path):
        return pseudonym + (".nii.gz" if path.suffix.lower() == ".gz" else ".nii")
    return path.as_posix()
