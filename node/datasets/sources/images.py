"""Images, with a folder for each class. Each is decoded once here, so that none fails or misleads in a run."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, UnidentifiedImageError

from fedmq.node.datasets import limits
from fedmq.node.datasets.sources import folders, frames
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data import images
from fedmq.shared.data.table import IMAGES, Table
from fedmq.shared.errors import DataError
from fedmq.shared.text import counted

_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|jp2|bmp|tiff?|webp|gif|p[gp]m|avif|heic)", re.IGNORECASE)
_SPLIT = re.compile(r"(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval)([ _-]?(set|data))?", re.IGNORECASE)
_ORIENTATION = 0x0112  # the EXIF tag, in which 1 is upright
_BYTES_FOR_A_DEEP_PIXEL = 4
_THREADS, _AT_A_TIME = 4, 256


class _Outline(NamedTuple):
    channels: int
    size: tuple[int, int]  # height and width
    is_turned: bool
    is_clipped: bool


def is_image(path: Path) -> bool:
    return bool(_SUFFIX.fullmatch(path.suffix))


def is_turned(image: Image.Image) -> bool:
    return 1 < image.getexif().get(_ORIENTATION, 1) <= 8


def read(folder: Path, files: Sequence[Path], reading: Reading, notes: Notes) -> Table:
    pictures = [path for path in files if path.parent != folder and is_image(path)]
    folders.note_left_out(folder, set(files) - set(pictures), "no images in a class's folder", notes)
    places = [path.relative_to(folder).parts for path in pictures]
    if all(len(parts) > 2 and _SPLIT.fullmatch(parts[0]) for parts in places):
        raise DataError(
            f"Its folders are parts of a split, and not classes. Register one, such as {folder / places[0][0]}."
        )
    table = unlabelled(folder, pictures, reading, notes)
    labels = pd.DataFrame({images.LABEL: [parts[0] for parts in places]})
    classes = frames.read(labels, Reading(text=reading.text, upper=reading.upper), notes)
    return replace(table, columns=table.columns | classes.columns)


def unlabelled(folder: Path, pictures: Sequence[Path], reading: Reading, notes: Notes) -> Table:
    pixel_range = (reading.pixel_range[0], reading.pixel_range[1]) if reading.pixel_range else None
    with warnings.catch_warnings(), ThreadPoolExecutor(_THREADS) as pool:
        warnings.simplefilter("ignore")  # about metadata
        outlines = Counter[_Outline]()
        for start in range(0, len(pictures), _AT_A_TIME):
            some = pictures[start : start + _AT_A_TIME]
            outlines.update(pool.map(lambda path: _outline(folder, path, pixel_range), some))
    channels, sizes = max(one.channels for one in outlines), {one.size for one in outlines}
    shape: tuple[int, ...] = (channels, *sizes.pop()) if len(sizes) == 1 else (channels,)
    size = f"{shape[2]} × {shape[1]}" if shape[1:] else "of several sizes"
    notes.append(f"The images are {'grey' if channels == 1 else 'in colour'}, and {size}.")
    if turned := sum(count for one, count in outlines.items() if one.is_turned):
        notes.append(f"Turned upright, as their EXIF says: {counted(turned, 'image')}.")
    if clipped := sum(count for one, count in outlines.items() if one.is_clipped):
        notes.append(f"Cut off at the ends of --range: {counted(clipped, 'image')}.")
    columns = folders.verbatim({images.COLUMN: list(map(str, pictures))})
    return Table(columns, IMAGES, shape=shape, paths=(images.COLUMN,), pixel_range=pixel_range)


def _outline(folder: Path, path: Path, pixel_range: tuple[float, float] | None) -> _Outline:
    try:
        with images.opened(path) as image:
            pages = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # A camera adds a preview.
            is_deep = images.is_deep(image)
            is_grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"  # A palette may hold colours.
            channels = 1 if is_grey else 3
            bytes_for_a_pixel = _BYTES_FOR_A_DEEP_PIXEL if is_deep else channels
            limits.require_growth(image.width * image.height * bytes_for_a_pixel, path.stat().st_size)
            turned = is_turned(image)  # This decodes a PNG.
            pixels = images.scaled(image, channels, pixel_range)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    except Exception as error:  # Pillow's errors share no base class.
        said = "" if isinstance(error, UnidentifiedImageError) else f" ({error})"
        raise folders.unusable(folder, path, f"is cut short, or cannot be read as an image{said}") from None
    if pages > 1:
        raise folders.unusable(folder, path, f"has {pages} pages, and an image has one. Save a stack as NIfTI")
    if not np.isfinite(pixels).all():
        raise folders.unusable(folder, path, "has pixels that are no numbers")
    is_clipped = is_deep and not 0 <= pixels.min() <= pixels.max() <= 1
    if is_clipped and not pixel_range:
        raise DataError(
            f"{path} has values that its depth does not scale to between 0 and 1. "
            "Say which two values become 0 and 1, as in --range=-1000,3000."
        )
    return _Outline(len(pixels), (pixels.shape[1], pixels.shape[2]), turned, is_clipped)
