"""The images of a dataset that is a folder for each class. Each is read from its file when it is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedmq.shared.data.table import Table
from fedmq.shared.errors import DataError
from fedmq.shared.serde.tensors import Array

COLUMN, LABEL = "image", "label"
_BITS_PER_SAMPLE, PHOTOMETRIC = 258, 262  # tags of TIFF
WHITE_IS_ZERO = 0


def load(table: Table, row: int, channels: int | None = None) -> Array:
    """The image of one row: upright, as float32 from 0 to 1, channels first."""
    series = table.columns[COLUMN]
    with opened(series.categories[series.values[row]]) as image:
        pixels = scaled(image, channels or table.shape[0], table.pixel_range)
        return pixels.clip(0, 1) if is_deep(image) else pixels


@contextmanager
def opened(path: str | Path) -> Iterator[Image.Image]:
    # Given a path, Pillow maps the file, and then garbles a TIFF that must be turned.
    with open(path, "rb") as file, Image.open(file) as image:
        yield image


def is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits. Pillow keeps that depth in grey images only."""
    return image.mode.startswith(("I", "F"))


def depth(image: Image.Image) -> int:
    """The bits of a deep image's pixel."""
    [bits, *_] = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, [16])
    return int(bits)


def is_inverted(image: Image.Image) -> bool:
    return bool(getattr(image, "tag_v2", {}).get(PHOTOMETRIC) == WHITE_IS_ZERO)


def scaled(image: Image.Image, channels: int, pixel_range: tuple[float, float] | None) -> Array:
    """Upright, with black as 0 and white as 1. In a deep image, other values than those are possible."""
    upright = ImageOps.exif_transpose(image)
    if not is_deep(image):
        pixels = np.atleast_3d(np.asarray(upright.convert("L" if channels == 1 else "RGB"), np.float32))
        return np.ascontiguousarray(pixels.transpose(2, 0, 1)) / np.float32(255)
    black, white = pixel_range or (0, 1 if image.mode == "F" else 2 ** min(depth(image), 16) - 1)
    if is_inverted(image):
        black, white = white, black
    deep = (np.asarray(upright, np.float32) - np.float32(black)) / np.float32(white - black)
    return np.repeat(deep[None], channels, axis=0)


def stacked(table: Table, rows: Array) -> Array:
    if len(table.shape) < 3:
        raise DataError("The images differ in size, so they cannot be stacked. A plan can resize them.")
    return np.array([load(table, row) for row in np.ravel(rows)], np.float32).reshape(*np.shape(rows), *table.shape)
