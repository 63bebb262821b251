"""From the images of one DICOM series to a volume: in order of position, in real units, with its geometry."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedmq.node.datasets import limits
from fedmq.node.datasets.sources import orientation
from fedmq.shared.errors import DataError
from fedmq.shared.extras import require_extra
from fedmq.shared.serde.tensors import Array

_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # DICOM's first two axes run to the left and the back.
_UNEVEN = 0.05  # of the distance between slices, which is more than rounding explains
_IN_UNITS = ("CT", "PT", "NM")
_AXIAL = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)


def library() -> Any:
    return require_extra("pydicom", "dicom", "A folder of DICOM files")


@dataclass(frozen=True)
class Frame:
    """One slice of a file. A radiograph or an ultrasound image has no `position`."""

    path: Path
    index: int
    shape: tuple[int, int, int]  # rows, columns and channels
    position: tuple[float, ...] | None
    directions: tuple[float, ...]  # along a row, and then down a column
    spacing: tuple[float, ...]  # between rows, and then between columns
    thickness: float
    slope: float
    intercept: float
    is_inverted: bool


def frames_of(path: Path, header: Any) -> list[Frame]:
    count, is_palette = int(header.get("NumberOfFrames") or 1), header.PhotometricInterpretation == "PALETTE COLOR"
    shape = int(header.Rows), int(header.Columns), 3 if is_palette else int(header.SamplesPerPixel)
    limits.require_growth(count * max(math.prod(shape), 1024) * 4, path.stat().st_size)
    frames = []
    for index in range(count):
        places = _places(header, index)
        directions = _numbers(places, "ImageOrientationPatient", 6)
        has_own_position = count == 1 or "PerFrameFunctionalGroupsSequence" in header
        [slope], [intercept] = (
            _numbers(places, "RescaleSlope", 1) or [1],
            _numbers(places, "RescaleIntercept", 1) or [0],
        )
        frames.append(
            Frame(
                path=path,
                index=index,
                shape=shape,
                position=_numbers(places, "ImagePositionPatient", 3) if directions and has_own_position else None,
                directions=directions or _AXIAL,
                spacing=_numbers(places, "PixelSpacing", 2) or _numbers(places, "ImagerPixelSpacing", 2) or (1, 1),
                thickness=(_numbers(places, "SliceThickness", 1) or [1])[0] or 1,
                slope=slope,
                intercept=intercept,
                is_inverted=header.PhotometricInterpretation == "MONOCHROME1"
                and header.get("Modality") not in _IN_UNITS,
            )
        )
    return frames


@dataclass(frozen=True)
class Volume:
    """Its axes are the columns of an image, its rows, and the slices. `affine` takes them to millimetres in RAS."""

    frames: Sequence[Frame]
    affine: Array

    @classmethod
    def of(cls, frames: Sequence[Frame]) -> "Volume":
        """Raises ValueError, with the reason, if the frames are no evenly spaced stack."""
        first = frames[0]
        if any(frame.shape != first.shape or not np.allclose(frame.spacing, first.spacing, 1e-3) for frame in frames):
            raise ValueError("its images differ in size")
        if any(not np.allclose(frame.directions, first.directions, atol=1e-3) for frame in frames):
            raise ValueError("its images differ in orientation")
        if not all(
            frame.slope and np.isfinite([frame.slope, frame.intercept, *(frame.position or ())]).all()
            for frame in frames
        ):
            raise ValueError("a position or a rescaling in it is impossible")
        along_row, down_column = np.reshape(first.directions, (2, 3))
        normal = np.cross(along_row, down_column)
        if not np.isclose(np.linalg.norm(normal), 1, atol=0.01) or min(first.spacing) <= 0:
            raise ValueError("its geometry is impossible")
        step, origin = normal * first.thickness, np.zeros(3)
        if first.position:
            frames = sorted(frames, key=lambda frame: float(normal @ frame.position))
            positions = np.array([frame.position for frame in frames])
            step, origin = _even_step(positions, normal) if len(frames) > 1 else step, positions[0]
        affine = np.eye(4)
        affine[:3] = np.column_stack([along_row * first.spacing[1], down_column * first.spacing[0], step, origin])
        return cls(frames, _TO_RAS @ affine)

    @property
    def has_place(self) -> bool:
        return self.frames[0].position is not None

    def write(self, letters: str, target: Path) -> None:
        """As NIfTI, with nothing in its header but the geometry."""
        rows, columns, channels = self.frames[0].shape
        voxels = np.empty((columns, rows, len(self.frames), channels), np.float32)
        path = pixels = None
        for at, frame in sorted(enumerate(self.frames), key=lambda pair: pair[1].path):
            if frame.path != path or pixels is None:
                path, pixels = frame.path, _pixels(frame)
            voxels[:, :, at] = (pixels[frame.index] * frame.slope + frame.intercept).swapaxes(0, 1)
        voxels = voxels[..., 0] if channels == 1 else voxels
        fits_integers = np.abs(voxels).max() < 2**15 and (np.rint(voxels) == voxels).all()
        scan = orientation.library().Nifti1Image(voxels.astype(np.int16) if fits_integers else voxels, self.affine)
        scan.header.set_xyzt_units("mm")
        orientation.save(scan, letters if self.has_place else "", target)


def _places(header: Any, index: int) -> list[Any]:
    """Where a frame's attributes may be: a file of several frames has groups for each, and groups for all."""
    own = header.get("PerFrameFunctionalGroupsSequence")
    groups = [*([own[index]] if own else []), *(header.get("SharedFunctionalGroupsSequence") or [])]
    items = [element.value[0] for group in groups for element in group if element.VR == "SQ" and element.value]
    return [*items, header]


def _numbers(places: Sequence[Any], keyword: str, count: int) -> tuple[float, ...] | None:
    found = next((place[keyword] for place in places if keyword in place and count == place[keyword].VM), None)
    return None if found is None else tuple(map(float, found.value if count > 1 else [found.value]))


def _even_step(positions: Array, normal: Array) -> Array:
    """From one slice to the next. With a tilted gantry, that is not along the normal."""
    steps = np.diff(positions, axis=0)
    distances = steps @ normal
    if distances.min() < 1e-3:
        raise ValueError("several of its images are at one position, as with several echoes or phases")
    if np.abs(steps - steps.mean(axis=0)).max() > _UNEVEN * distances.mean():
        raise ValueError(
            f"its slices are from {distances.min():.3g} to {distances.max():.3g} mm apart, so some are missing"
        )
    return steps.mean(axis=0)


def _pixels(frame: Frame) -> Array:
    """Those of the frame's whole file, by frame, row, column and channel, and not yet rescaled."""
    pydicom = library()
    try:
        dataset = pydicom.dcmread(frame.path, force=True)
        pixels = dataset.pixel_array
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            pixels = pydicom.pixels.apply_color_lut(pixels, dataset)
        elif dataset.get("ModalityLUTSequence"):
            pixels = pydicom.pixels.apply_modality_lut(pixels, dataset)
        pixels = pixels.reshape(-1, *frame.shape).astype(np.float64)
    except Exception as error:  # pydicom's errors share no base class.
        raise DataError(
            f"The pixels of {frame.path} cannot be read: it is cut short, or its compression needs one of pydicom's "
            f"plugins ({' '.join(str(error).split())[:300]}). See also --leave-out."
        ) from None
    if frame.is_inverted:
        return (-1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1) - pixels
    return pixels
