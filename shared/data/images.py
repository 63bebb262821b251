"""The images of a dataset that is a folder for each class. Each is read from its file when it is needed."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedmq.shared.data.table import Table
from fedmq.shared.errors import DataError
from fedmq.shared.serde.tensors import Array

COLUMN, LABEL = "image", "label"
_ORIENTATION = 0x0112  # the EXIF tag; a value above 4 swaps width and height


def outline(path: Path) -> tuple[int, int, int]:
    """Channels, height and width, from the file's header."""
    with Image.open(path) as image:
        turned = image.format == "JPEG" and image.getexif().get(_ORIENTATION, 1) > 4
        width, height = image.size[::-1] if turned else image.size
        is_grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"  # A palette may hold colours.
        return (1 if is_grey else 3), height, width


def load(table: Table, row: int, channels: int | None = None) -> Array:
    """The image of one row, as float32 from 0 to 1, channels first. A 16-bit image keeps its depth."""
    series = table.columns[COLUMN]
    channels = channels or table.shape[0]
    with Image.open(series.categories[series.values[row]]) as opened:
        image = ImageOps.exif_transpose(opened) if opened.format == "JPEG" else opened
        if image.mode.startswith(("I", "F")):
            deep = np.asarray(image, np.float32) / (1 if image.mode == "F" else 65535)
            return np.repeat(deep[None], channels, axis=0)
        pixels = np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB"), np.float32))
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)) / np.float32(255)


def stacked(table: Table, rows: Array) -> Array:
    if len(table.shape) < 3:
        raise DataError("The images differ in size, so they cannot be stacked. A plan can resize them.")
    return np.array([load(table, row) for row in np.ravel(rows)], np.float32).reshape(*np.shape(rows), *table.shape)
