"""What is settled before the first tree grows: the objective, and each feature's cuts or labels.

The cuts come from the pooled quantiles.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedmq.shared.algorithms import forest
from fedmq.shared.algorithms.categories import Categories, few_labels
from fedmq.shared.algorithms.factors import Factor, plain
from fedmq.shared.algorithms.forest import Feature
from fedmq.shared.algorithms.groups import ONE_GROUP, has_weight
from fedmq.shared.algorithms.learned import Family
from fedmq.shared.algorithms.quantiles import Quantiles
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep
from fedmq.shared.algorithms.tree_options import Options, outcome_of
from fedmq.shared.errors import DataError, PolicyError
from fedmq.shared.privacy.gate import Gate, weight_classes
from fedmq.shared.serde.tensors import Array

_MOST_QUANTILES = 256  # in one step, whose columns a node holds sorted
_FEW_VALUES = 10  # With no more, whole numbers could be classes.
SUBTRACT = "so single precision cannot hold it. Subtract a constant from it, with `derive`."

# The nodes' half.


def require_allowed(gate: Gate) -> None:
    if not gate.takes_trees:
        raise PolicyError("Trees are grown only in a secure sum with pooled counts, on datasets that allow 'boost'.")


class TreeLabels(Categories):
    name = "tree-labels"

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        require_allowed(gate)
        return super().sums(rows, gate)


class TreeQuantiles(Quantiles):
    """Also of derived columns, whose values the histograms would show anyway."""

    name = "tree-quantiles"

    def groups(self, rows: Rows, gate: Gate) -> list[Rows]:
        require_allowed(gate)
        return [rows.present(*(factor.name for factor in self.needs))]


def usable_rows(rows: Rows, target: str, weights: str | None, gate: Gate) -> Rows:
    require_allowed(gate)
    needed = [target, weights] if weights else [target]
    present = rows.remembered("with an outcome", (target, weights), lambda: rows.present(*needed))
    return present[present.numbers(weights) > 0] if weights else present


@dataclass(frozen=True)
class TreeOutline(TableStep):
    """What the researcher must know before the first tree. A target of text has no sizes."""

    name = "tree-outline"
    target: str
    is_text: bool
    weights: str | None

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        used = usable_rows(rows, self.target, self.weights, gate)
        gate.require_complete(used.patients.count(), repr(self.target))
        if self.weights:
            has_weight(rows.complete(gate, self.target, self.weights), self.weights, gate)
        values = np.zeros(0) if self.is_text else used.numbers(self.target)
        weights = used.numbers(self.weights) if self.weights else np.ones(1)
        return {
            "rows": np.array([len(used), len(rows) - len(used)]),
            "repeat": np.array(used.patients.count() < len(used)),
            "negative": np.array((values < 0).any()),
            "fractional": np.array((values % 1 != 0).any()),
            "values": weight_classes(np.log(abs(values[values != 0]))),
            "weights": weight_classes(np.log(weights)),
            "min_cell": gate.once(gate.thresholds.min_cell),
        }


# The researcher's half.


def objective_of(nodes: Nodes, options: Options, is_text: bool, outline: Sums) -> tuple[Family, Factor]:
    family, target = options.family, options.target
    if family in ("gaussian", "poisson") or (not family and outline["fractional"]):
        if is_text or (family == "poisson" and outline["negative"]):
            raise DataError(f"{target!r} is text or has a negative value, so {options.objective!r} cannot model it.")
        return outcome_of(options, family or "gaussian", None)
    most = forest.MAX_CLASSES if family or is_text else _FEW_VALUES
    if not (found := few_labels(nodes, target, options.needs, most, TreeLabels)):
        if family or is_text:
            raise DataError(f"{target!r} has more than {most} classes. Merge some, with `derive`.")
        return outcome_of(options, "gaussian", None)
    if found.keeping_back:
        if_a_number = "" if family or is_text else ' If it is a number, pass objective="regression" or "poisson".'
        raise PolicyError(f"A class of {target!r} has fewer patients than min_cell. Merge it by `derive`.{if_a_number}")
    return outcome_of(options, family, found.levels[target])


def features_of(nodes: Nodes, training: Nodes, options: Options) -> list[Feature]:
    labelled = [name for name in options.features if options.is_categorical(name, nodes.schema)]
    numeric, bins = [name for name in options.features if name not in labelled], options.bins
    cuts = _cuts(training, numeric, np.arange(1, bins) / bins, options)
    # A column with many ties has bins to spare, for values that are too rare to be among those quantiles.
    tails = 0.5 ** np.arange(2, 12) / bins
    finer = np.concatenate([tails, np.arange(1, 2 * bins) / (2 * bins), 1 - tails])
    cuts |= _cuts(training, [name for name in numeric if len(cuts[name]) < bins / 2], finer, options)
    features = {name: Feature(name, cuts[name]) for name in numeric}
    for name in labelled:
        if not (found := few_labels(nodes, name, [name, *options.needs], forest.MAX_BINS, TreeLabels)):
            raise DataError(f"{name!r} has more than {forest.MAX_BINS} labels. Derive broader ones, or leave it out.")
        features[name] = Feature(name, labels=found.levels[name], has_rare=bool(found.keeping_back))
    return [features[name] for name in options.features]


def _cuts(nodes: Nodes, columns: Sequence[str], q: Array, options: Options) -> dict[str, list[float]]:
    """Just above each quantile, and also just below one that many rows have."""
    found, size = {}, max(1, _MOST_QUANTILES // len(q))
    for some in (columns[start : start + size] for start in range(0, len(columns), size)):
        sums = nodes.sum(TreeQuantiles(some, ONE_GROUP, plain(*options.needs), q, overall=False, usual_weight=1.0))
        for name, [values], [given] in zip(some, sums["values"], sums["given"], strict=True):
            single = values[given > 0].clip(-forest.LARGEST, forest.LARGEST).astype(np.float32)
            distinct, times = np.unique(single, return_counts=True)
            if 2 * len(distinct) < len(np.unique(values[given > 0])) > _FEW_VALUES:
                raise DataError(f"{name!r} hardly varies beside its size, {SUBTRACT}")
            above = np.maximum(np.nextafter(distinct, np.float32(np.inf)), distinct + np.float32(1e-30))
            cuts = np.unique(np.concatenate([above, distinct[times > 1]]))
            kept = np.linspace(0, len(cuts) - 1, min(len(cuts), options.bins - 1)).round().astype(np.int64)
            found[name] = cuts[kept].tolist()
    return found
