"""What boosted trees and estimators share once they are fitted: they are data, and give each row a few numbers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal

import numpy as np
import pydantic
from scipy.special import expit, softmax

from fedmq.shared.algorithms.factors import Factor
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.data.spelling import Label
from fedmq.shared.data.table import FLOAT, Series
from fedmq.shared.errors import ConfigError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.messages import Predict
from fedmq.shared.serde.tensors import Array

Family = Literal["binomial", "multinomial", "gaussian", "poisson", "components", "clusters"]


@dataclass(frozen=True)
class Learned(ABC):
    """A classifier's `outcome` has its classes as levels, of two the event last. Components and clusters have none."""

    __pydantic_config__ = pydantic.ConfigDict(extra="forbid")
    by_site: ClassVar[bool] = False
    time: ClassVar[None] = None

    family: Family
    outcome: Factor

    def __post_init__(self) -> None:
        classes = len(self.classes)
        fits = {"binomial": classes == 2, "multinomial": classes == self.outputs > 1}.get(self.family, not classes)
        is_single = self.outputs == 1 or self.family not in ("binomial", "gaussian", "poisson")
        require(fits and is_single and self.outcome.is_plain and self.outcome.column, "A model is malformed.")

    @property
    def classes(self) -> Sequence[Label]:
        return self.outcome.levels or ()

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @property
    @abstractmethod
    def columns(self) -> list[str]: ...

    @abstractmethod
    def margins(self, rows: Rows) -> Array:
        """By row and output, before the link. NaN where the model has no answer."""

    @abstractmethod
    def require_known(self, rows: Rows) -> None:
        """For a user's own rows: refuse those that `margins` would have no true answer for."""

    def unknown_labels(self, rows: Rows) -> dict[str, bool]:
        """For each column of labels, whether a row gets no answer because the model has not met its label."""
        return {}

    @abstractmethod
    def require_broad(self, rows: Rows, gate: Gate) -> None:
        """On a node, outside a study: the model may not single out a patient."""

    def linear(self, rows: Rows) -> Array:
        margins = self.margins(rows).astype(np.float64)
        return margins[:, 0] if self.outputs == 1 and self.family not in ("components", "clusters") else margins

    def response(self, linear: Array) -> Array:
        """Probabilities, a mean, components, or the number of a cluster."""
        match self.family:
            case "binomial":
                return expit(linear)
            case "multinomial":
                return softmax(linear, axis=1)
            case "poisson":
                return np.exp(linear)
            case "clusters":
                return np.where(np.isnan(linear).any(axis=1), np.nan, linear.argmax(axis=1))
        return linear

    def column(self, rows: Rows) -> Series:
        require(self.outputs == 1 or self.family == "clusters", "A model with several outputs makes no column.")
        with np.errstate(all="ignore"):
            values = self.response(self.linear(rows)).ravel()
        return Series(FLOAT, np.where(np.isfinite(values), values, np.nan))

    def as_change(self, name: str) -> Predict:
        if self.outputs > 1 and self.family != "clusters":
            raise ConfigError(f"This model gives {self.outputs} numbers for each row, and {name!r} can hold only one.")
        return Predict(name, self.as_json())

    def as_json(self) -> str:
        return json_of(self)


def json_of(model: object) -> str:
    """Of any built-in model."""
    kind: type = type(model)
    return _adapter(kind).dump_json(model).decode()


@cache
def _adapter(kind: type) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)
