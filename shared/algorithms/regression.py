"""What the researcher's side of every regression shares: standardising its design, and turning back from that."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from fedmq.shared.algorithms.coding import Coded
from fedmq.shared.algorithms.design import DesignMoments
from fedmq.shared.algorithms.predictions import Family, Predictor
from fedmq.shared.algorithms.preparation import reads
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.data.spelling import name_key
from fedmq.shared.errors import CollinearityError, DataError, PolicyError
from fedmq.shared.serde.messages import Derivation, Derive, Preparation
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed


@dataclass(frozen=True)
class Standardised:
    """A regression that is ready to be fitted. The two means are weighted."""

    coded: Coded
    centres: Array
    scales: Array
    rows: int
    dropped: int
    outcome_mean: float
    offset_mean: float
    preparation: Preparation
    node_names: tuple[str, ...]

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that each of its steps begins with."""
        return {"model": self.coded.model, "centres": self.centres, "scales": self.scales}

    @property
    def is_intercept(self) -> Array:
        return np.array([not column for column in self.coded.model.design.columns], bool)

    def recentred(self, beta: Array, information: Array) -> tuple[Self, Array]:
        """The same model and coefficients, standardised by the weights in `information`. It needs an intercept.

        Where a skewed feature's largest values carry no weight, its plain mean and spread would cost many digits.
        """
        [intercept] = np.flatnonzero(self.is_intercept)
        means, second = information[intercept] / information[intercept, intercept], np.diag(information)
        means[intercept] = 0
        spreads = np.sqrt(np.maximum(second / second[intercept] - means**2, 1e-16 * second / second[intercept]))
        model = replace(self, centres=self.centres + self.scales * means, scales=self.scales * spreads)
        return model, beta * spreads + self.is_intercept * (beta @ means)

    def estimates(self, family: Family, beta: Array, covariance: Array, time: str | None = None) -> dict[str, Any]:
        """The fields of a `Fit` that follow from standardised coefficients."""
        model, labels = self.coded.model, self.coded.labels
        back = np.diag(1 / self.scales)
        back[self.is_intercept] -= self.centres / self.scales
        coefficients = (beta / self.scales).tolist()
        return {
            "family": family,
            "params": pd.Series(back @ beta, labels),
            "covariance": pd.DataFrame(back @ covariance @ back.T, labels, labels),
            "preparation": self.preparation,
            "node_names": self.node_names,
            "rows": self.rows,
            "dropped": self.dropped,
            "terms": {term: [labels[at] for at in places] for term, places in self.coded.terms.items()},
            "predictor": Predictor(family, model.design, self.centres.tolist(), coefficients, model.outcome, time),
        }


def standardised(nodes: Nodes, coded: Coded, *, is_relative: bool = False) -> Standardised:
    """Columns are centred only where that changes nothing: beside an intercept, or in a model that `is_relative`."""
    varies = np.array([bool(column) for column in coded.model.design.columns], bool)
    if not len(varies):
        raise DataError("The model has no term.")
    is_centred, means = varies & (is_relative or not varies.all()), np.zeros(len(varies))
    for _ in range(2):
        try:
            sums = nodes.sum(DesignMoments(coded.model, centres=means, scales=np.ones(len(varies))))
        except PolicyError as error:
            if coded.model.design.by_site:
                error.advise("With node(), each node must pass alone. A small site can take part in `mixed`.")
            raise
        rows, dropped = sums["sizes"].tolist()
        if rows <= len(varies) + is_relative:
            raise DataError(f"Only {rows} rows have a value in every column of the model.")
        shift = np.where(is_centred, sums["sum"] / rows, 0)
        means, variances = means + shift, np.maximum(sums["squares"] - rows * shift**2, 0) / (rows - 1)
        if (shift**2 < 1e4 * variances).all():  # Otherwise the subtraction has lost digits.
            break
    scales = np.where(varies, np.sqrt(variances), 1)
    if constant := [coded.labels[at] for at in np.flatnonzero(scales <= 1e-14 * abs(means))]:
        raise CollinearityError(
            f"{listed(constant)} has one value in all rows, so it is collinear with the baseline. Leave it out."
        )
    weight, outcome, offset = sums["weighted"].tolist()
    preparation = nodes.schema.datasets[0].preparation
    names = tuple(dataset.node for dataset in nodes.schema.datasets)
    return Standardised(coded, means, scales, rows, dropped, outcome / weight, offset / weight, preparation, names)


def are_estimated(nodes: Nodes, weights: str | None) -> bool:
    """Whether a model or an analysis made the weights. Those count no patients, so only robust errors are right."""
    sources = {name_key(weights)}
    for change in reversed(nodes.schema.datasets[0].preparation.changes):
        if isinstance(change, Derivation) and name_key(change.name) in sources:
            if not isinstance(change, Derive):
                return True
            sources = sources - {name_key(change.name)} | set(map(name_key, reads(change)))
    return False
