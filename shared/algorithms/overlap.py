"""Dice of a segmentation, for each class and over the classes, as MONAI's DiceMetric has it.

It is worked out for each image and then averaged. An image counts for a class only if its true map has that class.
"""

from dataclasses import dataclass

import numpy as np

from fedmq.shared.algorithms.metrics import Figures
from fedmq.shared.algorithms.plan_step import PlanRows, PlanStep
from fedmq.shared.algorithms.step import Sums
from fedmq.shared.errors import DataError, PlanError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

DICE = "dice"


def of_images(scores: Array, targets: Array, threshold: float) -> Array:
    """For each image and channel its Dice, or NaN. Of a map of labels, the background is always NaN.

    With a mask for each channel, a voxel is in one where its score is above `threshold`.
    """
    as_labels = (len(scores), *scores.shape[2:])
    if scores.ndim < 4 or targets.shape not in (scores.shape, as_labels, (len(scores), 1, *scores.shape[2:])):
        raise PlanError(
            "Dice needs scores of the shape (batch, channel, height, width), perhaps with a depth, and as targets a "
            "label for each pixel or a mask for each channel. Reshape them in `predict`."
        )
    channels = scores.shape[1]
    if np.isnan(scores).any():
        raise PlanError("The model's scores include NaN.")
    if channels == 1 or targets.shape == scores.shape:
        return _of_masks(scores > threshold, targets.reshape(scores.shape))
    if not np.isin(targets, np.arange(channels)).all():
        raise DataError(f"The model has {channels} classes, so labels must be 0 to {channels - 1}.")
    found = np.full((len(scores), channels), np.nan)
    for row, (called, true) in enumerate(
        zip(scores.argmax(axis=1), targets.reshape(as_labels).astype(int), strict=True)
    ):
        both, *sizes = (np.bincount(part.ravel(), minlength=channels) for part in (true[true == called], true, called))
        found[row, 1:] = _dice(both, *sizes)[1:]
    return found


def _of_masks(called: Array, targets: Array) -> Array:
    if not np.isin(targets, (0, 1)).all():
        raise DataError("The model has a channel for each mask, so each mask must be 0 or 1.")
    true, space = targets == 1, tuple(range(2, called.ndim))
    return _dice(*(part.sum(axis=space) for part in (true & called, true, called)))


def _dice(both: Array, true: Array, called: Array) -> Array:
    return np.where(true > 0, 2 * both / np.maximum(true + called, 1), np.nan)


def checked(rows: PlanRows, metrics: list[str], channels: int, gate: Gate) -> tuple[Array, Array]:
    """Each image's Dice, and for each channel whether enough patients differ in it for its mean to show nobody."""
    found = rows.measured(metrics).overlaps
    found = np.zeros((0, channels)) if found is None else found
    if found.shape[1] != channels:
        raise PlanError(f"The model gives {found.shape[1]} channels here, and not {channels}.")
    gate.require_patients(rows.patients.count(), rows.side)
    patients, counted = rows.patients.spread_over(len(found)), ~np.isnan(found)
    images, classes = np.nonzero(counted)
    remedy = "Evaluate on more rows, or merge that class with another in `predict`"
    gate.require_cells(patients[images].by_cell(classes, channels), "A class", remedy)
    sides = [patients[has].rarer_side(values[has], gate) for values, has in zip(found.T, counted.T, strict=True)]
    return found, gate.passes(np.reshape(sides, (channels, 2)).T, gate.fit_for_means)


@dataclass(frozen=True)
class Overlap(PlanStep):
    name = "overlap"
    metrics: list[str]
    channels: int

    def sums(self, rows: PlanRows, gate: Gate) -> Sums:
        """For each channel, and then for each image's mean over its classes: images, their Dice, and its squares."""
        found, is_shown = checked(rows, self.metrics, self.channels, gate)
        counted, values = ~np.isnan(found), np.nan_to_num(found)
        means = values.sum(axis=1) / np.maximum(counted.sum(axis=1), 1)
        is_shown = np.append(is_shown, is_shown.all())
        counted, values = np.column_stack([counted, counted.any(axis=1)]), np.column_stack([values, means]) * is_shown
        return {
            DICE: np.array([counted.sum(axis=0), values.sum(axis=0), (values**2).sum(axis=0)]),
            "withheld": ~is_shown,
        }


def classes(total: Sums) -> list[int]:
    """The channels that have figures of their own: with several, each that some image has."""
    images = total[DICE][0, :-1]
    return np.flatnonzero(images).tolist() if len(images) > 1 else []


def figures(sums: Sums, channels: list[int]) -> Figures:
    found = Figures()
    for name, column in {DICE: -1, **{f"{DICE}_{channel}": channel for channel in channels}}.items():
        images, total, squares = sums[DICE][:, column]
        total = np.nan if sums["withheld"][column] else total
        with np.errstate(all="ignore"):
            variance = np.maximum(squares - total**2 / images, 0) / (images - 1) / images
            found.add_share(name, float(total / images), variance, error=0.0)
    return found
