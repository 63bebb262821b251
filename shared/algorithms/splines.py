"""The bases of patsy's `cr` and `bs`, for knots that are given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.interpolate import BSpline, CubicSpline

from fedmq.shared.errors import require
from fedmq.shared.serde.tensors import Array

MAX_KNOTS = 50
MAX_DEGREE = 5


@dataclass(frozen=True)
class Spline:
    """`knots` include the two bounds. Beyond them a "cr" goes on straight, and a "bs" as its outer polynomials do.

    The columns add up to 1. With the `means` of those, there is one column fewer, and each has the mean 0.
    """

    kind: Literal["cr", "bs"]
    knots: Sequence[float]
    degree: int = 3
    means: Sequence[float] | None = None

    def __post_init__(self) -> None:
        rising = np.isfinite(self.knots).all() and (np.diff(self.knots) > 0).all()
        require(
            rising and 2 <= len(self.knots) <= MAX_KNOTS and 0 <= self.degree <= MAX_DEGREE, "A spline is malformed."
        )

    @property
    def width(self) -> int:
        return len(self.knots) + (self.degree - 1 if self.kind == "bs" else 0) - (self.means is not None)

    def basis(self, values: Array) -> Array:
        knots = np.array(self.knots)
        if self.kind == "cr":
            curve, inside = CubicSpline(knots, np.eye(len(knots)), bc_type="natural"), values.clip(knots[0], knots[-1])
            columns = curve(inside) + curve(inside, 1) * (values - inside)[:, None]
        else:
            padded = np.pad(knots, self.degree, mode="edge")
            columns = BSpline(padded, np.eye(len(knots) + self.degree - 1), self.degree)(values)
        if self.means is None:
            return columns
        return columns @ np.linalg.qr(np.array(self.means)[:, None], mode="complete")[0][:, 1:]
