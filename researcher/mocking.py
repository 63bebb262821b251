"""Made-up datasets with a cohort's schema, on which a plan or a study can be tried before any owner is asked."""

import atexit
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from fedmq.researcher.statistics import Statistics
from fedmq.shared import seeds
from fedmq.shared.data import images
from fedmq.shared.data.schema import MOCK_IDENTIFIER, NUMERIC, NodeDataset, Schema
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.table import BOOLEAN, DATE, FLOAT, IMAGES, SCANS, TEXT
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.extras import require_extra
from fedmq.shared.serde.tensors import Array

_SIDE = 32  # pixels, of an image or a scan whose size is not in the schema
_FEW_VALUES = 3  # A whole number with a smaller deviation may well be a code.


@dataclass(frozen=True)
class Profile:
    """What is known of a column: how many rows have each label, or else its mean and deviation."""

    labels: Mapping[object, int] = field(default_factory=dict)
    mean: float | None = None
    deviation: float = 1.0
    missing: float = 0.0


def profiles(cohort: Statistics, datasets: Sequence[NodeDataset]) -> dict[str, Profile]:
    """Of the columns that all nodes have. One whose figures the nodes withhold has none."""
    schema, found = Schema(datasets), {}
    numbers = [name for name in schema.numeric_columns() if not any(name in one.shapes for one in datasets)]
    for name, figures in cohort.describe(numbers).dropna(axis=1).items() if numbers else ():
        missing = figures["missing"] / (figures["missing"] + figures["count"])
        found[name] = Profile({}, figures["mean"], figures["std"], missing)
    for name in (column.name for column in schema.common_columns()):
        known = found.get(name, Profile())
        is_code = name in found and known.deviation < _FEW_VALUES and all(_is_whole(one, name) for one in datasets)
        if is_code or all(one.types.get(name) == TEXT for one in datasets):
            with suppress(PolicyError, DataError):
                counts = pd.Series(cohort.count(by=name))
                found[name] = Profile(counts[counts.index.notna()].to_dict(), missing=known.missing)
    return found


def made_up(dataset: NodeDataset, rows: int, seed: int, known: Mapping[str, Profile]) -> pd.DataFrame | Path:
    """A DataFrame, or for arrays, images and scans the path of a file or folder that lasts as long as this process."""
    rng, profile = np.random.default_rng(seeds.derive(seed, dataset.node)), Spelled(dict(known))
    columns = {
        name: _values(dataset, name, rows, profile.get(name, Profile()), rng)
        for name in dataset.columns
        if name not in dataset.files
    }
    if dataset.data_type == IMAGES:
        return _images(columns[images.LABEL], dataset.shapes[images.COLUMN], rng)
    if dataset.data_type == SCANS:
        return _scans(pd.DataFrame(columns), dataset, rng)
    if any(name in dataset.shapes for name in columns):
        arrays = {name: _storable(values) for name, values in columns.items() if name != dataset.identifier}
        np.savez(path := _new_folder() / "data.npz", **arrays)  # type: ignore[arg-type]
        return path
    frame = pd.DataFrame(columns)
    frame.attrs[MOCK_IDENTIFIER] = dataset.identifier
    return frame


def _values(dataset: NodeDataset, name: str, rows: int, profile: Profile, rng: np.random.Generator) -> Array:
    """Without a profile, they suit most uses: whole numbers can be classes, and other numbers times or weights."""
    kind, shape = dataset.columns[name], (rows, *dataset.shapes.get(name, ()))
    if name == dataset.identifier:
        numbers = np.arange(1, rows + 1)
        return numbers if kind in NUMERIC else np.char.mod("sub-%04d", numbers).astype(object)
    if kind == DATE:
        return np.datetime64("2020-01-01", "us") + rng.integers(0, 1826, rows).astype("timedelta64[D]")
    if profile.labels:
        counts = np.array(list(profile.labels.values()), float)
        values = np.array(list(profile.labels), object)[rng.choice(len(counts), rows, p=counts / counts.sum())]
    elif profile.mean is not None:
        values = _around(profile.mean, profile.deviation, rows, rng)
    elif kind == TEXT:
        values = np.array(["no", "yes"], object)[rng.integers(0, 2, rows)]
    else:
        values = rng.integers(0, 2, shape) if _is_whole(dataset, name) else rng.lognormal(0, 0.5, shape)
    if kind in NUMERIC:
        values = np.rint(values.astype(float)) if _is_whole(dataset, name) else values.astype(float)
        values = values.clip(0, 1).astype(bool) if kind == BOOLEAN else values if kind == FLOAT else values.astype(int)
    if profile.missing:
        values = values.astype(object)
        values[rng.random(rows) < profile.missing] = None
    return values


def _is_whole(dataset: NodeDataset, name: str) -> bool:
    return dataset.types[name] != FLOAT or dataset.types.own(name) in dataset.whole


def _around(mean: float, deviation: float, rows: int, rng: np.random.Generator) -> Array:
    """Positive, wherever a positive quantity could well have this mean and deviation."""
    if mean > 0 and 0 < deviation < 2 * mean:
        return rng.gamma((mean / deviation) ** 2, deviation**2 / mean, rows)
    return rng.normal(mean, deviation, rows)


def _storable(values: Array) -> Array:
    if values.dtype != object:
        return values
    return values.astype(str) if isinstance(next(filter(None, values), 0), str) else values.astype(float)


def _images(labels: Array, shape: Sequence[int], rng: np.random.Generator) -> Path:
    """Images that differ in size on the node differ here too."""
    folder, (channels, *size) = _new_folder(), shape
    classes = {label: str(label).replace("/", "_").lstrip(".") or "_" for label in labels}
    for number, label in enumerate(labels):
        pixels = rng.integers(0, 256, (*(size or rng.integers(_SIDE, 2 * _SIDE, 2)), channels), np.uint8)
        (folder / classes[label]).mkdir(exist_ok=True)
        Image.fromarray(pixels[..., 0] if channels == 1 else pixels).save(folder / classes[label] / f"{number}.png")
    return folder


def _scans(participants: pd.DataFrame, dataset: NodeDataset, rng: np.random.Generator) -> Path:
    """Each is a ball of ones among zeros, which can serve as an image and as a mask."""
    nibabel = require_extra("nibabel", "scans", "A mock of scans")
    folder = _new_folder()
    for subject in participants[dataset.identifier]:
        (folder / str(subject)).mkdir()
        centre, radius = rng.uniform(0.3, 0.7, 3), rng.uniform(0.15, 0.25)
        for name in dataset.files:
            shape = dataset.shapes.get(name, (_SIDE,) * 3)
            axes = np.indices(shape, sparse=True)
            distances = sum((axis / size - at) ** 2 for axis, size, at in zip(axes, shape, centre, strict=False))
            ball = np.broadcast_to(distances < radius**2, shape).astype(np.uint8)
            nibabel.save(
                nibabel.Nifti1Image(ball, np.eye(4)), folder / str(subject) / f"{name.replace('/', '_')}.nii.gz"
            )
    participants.to_csv(folder / "participants.tsv", sep="\t", index=False)
    return folder


def _new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=_all_mocks()))


@cache
def _all_mocks() -> str:
    folder = tempfile.mkdtemp(prefix="fedmq-mock-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
