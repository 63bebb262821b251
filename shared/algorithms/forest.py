"""Boosted trees as data, and the leaves that rows fall into: on a node, at home and in an export.

Features and leaves are single-precision, and are added in the order of the trees, as in XGBoost.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedmq.shared.algorithms.factors import UNLISTED, Factor
from fedmq.shared.algorithms.learned import Learned
from fedmq.shared.algorithms.rows import Patients, Rows
from fedmq.shared.data.spelling import Label
from fedmq.shared.data.table import TEXT
from fedmq.shared.errors import DataError, PolicyError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

MAX_BINS, MAX_FEATURES, MAX_DEPTH, MAX_CLASSES = 256, 2_000, 12, 100
MISSING = 0  # the bin of a row without a value
LARGEST = 3e38  # in single precision. Any value beyond it counts as this.

Leaves = Mapping[int, Array]  # the rows in each leaf, by the number of its node


@dataclass(frozen=True)
class Feature:
    """After the bin for missing values come those between its `cuts`, or one for each of its `labels`.

    A value at a cut lies above it. If it `has_rare` labels, too rare to be named, any other label counts as missing.
    """

    column: str
    cuts: Sequence[float] = ()
    labels: Sequence[Label] | None = None
    has_rare: bool = False

    def __post_init__(self) -> None:
        require(self.size <= 1 + MAX_BINS and sorted(self.cuts) == list(self.cuts), "A tree's feature is malformed.")

    @property
    def size(self) -> int:
        return 2 + len(self.cuts) if self.labels is None else 1 + len(self.labels)

    def bins(self, rows: Rows) -> Array:
        if self.labels is not None:
            return np.nan_to_num(self._places(rows), nan=UNLISTED) + 1
        values = rows.floats(self.column).clip(-LARGEST, LARGEST).astype(np.float32)
        above = np.searchsorted(np.array(self.cuts, np.float32), values, side="right")
        return np.where(np.isnan(values), MISSING, 1 + above)

    def is_unknown(self, rows: Rows) -> Array:
        """Whether a row has a label that cannot be one which the model has met."""
        if self.labels is None:
            return np.zeros(len(rows), bool)
        is_text = rows.table.columns[self.column].type == TEXT
        may_be_rare = self.has_rare and all(isinstance(label, str) == is_text for label in self.labels)
        return (self._places(rows) == UNLISTED) & (not may_be_rare)

    def require_known(self, rows: Rows) -> None:
        if self.labels is not None and (unknown := rows[self.is_unknown(rows)].labels(self.column)[1]):
            raise DataError(
                f"The model knows no label {listed(map(repr, unknown))} of {self.column!r}. Its labels: "
                f"{listed(map(repr, self.labels))}. Leave the value empty, and it counts as missing."
            )

    def _places(self, rows: Rows) -> Array:
        return Factor(self.column, self.column, levels=self.labels).values(rows)


Split = tuple[int, int, str]  # a node, a feature, and the bins that go to the right as bits in hexadecimal


def as_bits(goes_right: Array) -> str:
    return np.packbits(goes_right).tobytes().rstrip(b"\0").hex()


def from_bits(bits: str) -> Array:
    return np.unpackbits(np.frombuffer(bytes.fromhex(bits) + b"\0", np.uint8), count=1 + MAX_BINS).view(bool)


@dataclass(frozen=True)
class Tree:
    """The root is node 0, and split k makes the nodes 2k + 1 and 2k + 2. A finished tree has `values` for its nodes."""

    splits: Sequence[Split] = ()
    values: Sequence[float] = ()

    def __post_init__(self) -> None:
        depths = {0: 0}
        for number, (node, _, _) in enumerate(self.splits):
            require(depths.get(node, MAX_DEPTH) < MAX_DEPTH, "A tree is malformed, or too deep.")
            depths |= dict.fromkeys(children(number), depths.pop(node) + 1)
        require(len(self.values) in (0, 1 + 2 * len(self.splits)), "A tree is malformed.")

    def leaves(self, bins: Array, begun: tuple["Tree", Leaves] | None = None) -> Leaves:
        """`bins` has a row for each row. If this tree has grown from the one `begun`, only the rest is done."""
        done, leaves = 0, {0: np.arange(len(bins))}
        if begun and list(self.splits[: len(begun[0].splits)]) == list(begun[0].splits):
            done, leaves = len(begun[0].splits), dict(begun[1])
        for number, (node, feature, bits) in enumerate(self.splits[done:], done):
            rows = leaves.pop(node)
            goes_right = from_bits(bits).take(bins[:, feature][rows])
            left, right = children(number)
            leaves[left], leaves[right] = rows.compress(~goes_right), rows.compress(goes_right)
        return leaves

    def add_to(self, margins: Array, leaves: Leaves) -> None:
        for node, rows in leaves.items():
            margins[rows] += np.float32(self.values[node])


def children(split: int) -> tuple[int, int]:
    return 2 * split + 1, 2 * split + 2


def patients_in(leaves: Leaves, patients: Patients) -> list[int]:
    if not patients.repeat:  # only for speed
        return [len(leaves[node]) for node in sorted(leaves)]
    return [patients[leaves[node]].count() for node in sorted(leaves)]


@dataclass(frozen=True)
class Forest(Learned):
    """With several classes, the `trees` take them in turn."""

    features: Sequence[Feature]
    trees: Sequence[Tree] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < len(self.features) <= MAX_FEATURES and self.outputs <= MAX_CLASSES, "A forest is too large.")

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.family == "multinomial" else 1

    @property
    def columns(self) -> list[str]:
        return [feature.column for feature in self.features]

    def bins(self, rows: Rows) -> Array:
        bins = np.empty((len(rows), len(self.features)), np.uint16)
        for at, feature in enumerate(self.features):
            bins[:, at] = feature.bins(rows)
        return bins

    def margins(self, rows: Rows) -> Array:
        bins, margins = self.bins(rows), np.zeros((self.outputs, len(rows)), np.float32)
        for number, tree in enumerate(self.trees):
            tree.add_to(margins[number % self.outputs], tree.leaves(bins))
        for feature in self.features:
            margins[:, feature.is_unknown(rows)] = np.nan
        return margins.T

    def require_known(self, rows: Rows) -> None:
        for feature in self.features:
            feature.require_known(rows)

    def unknown_labels(self, rows: Rows) -> dict[str, bool]:
        return {one.column: bool(one.is_unknown(rows).any()) for one in self.features if one.labels is not None}

    def require_broad(self, rows: Rows, gate: Gate) -> None:
        """Trees can single out anyone, also with broad leaves. A sum that takes trees shows as much in histograms."""
        if rows.any_expression:
            return
        if not gate.takes_trees:
            raise PolicyError(
                "The predictions of trees could single out a patient. So they need a secure sum of datasets that allow "
                "'boost', or else a study. Begin one with `cohort.study(directory, title=...)`."
            )
        gate.passes_alone = False  # So no site is asked for figures of its own.
