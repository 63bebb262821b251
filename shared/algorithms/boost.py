"""Gradient-boosted trees (Friedman 2001), grown from summed histograms as in XGBoost (Chen and Guestrin 2016).

Each row's gradient and Hessian are rounded to integers, so a histogram has the same bits however the rows are dealt.
One sum grows a level of a tree: the nodes describe the smaller child of each split, and the other follows by
subtraction.

A node's margins are a cache. A step names the trees that it should have by their digest, and brings only the newer
ones. A node that lacks them says so, and is sent them all.
"""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit, logit, logsumexp, xlogy

from fedmq.shared.algorithms import built_in, forest
from fedmq.shared.algorithms.forest import MISSING, Forest, Leaves, Tree
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import ResumableNodes, Sums, TableStep
from fedmq.shared.algorithms.tree_inputs import (
    SUBTRACT,
    TreeOutline,
    features_of,
    objective_of,
    require_allowed,
    usable_rows,
)
from fedmq.shared.algorithms.tree_options import Options
from fedmq.shared.errors import DataError, PolicyError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.privacy.randomness import Stream
from fedmq.shared.serde.messages import Side
from fedmq.shared.serde.tensors import Array

_ONE, _MOST = 2.0**31, 2.0**35  # the largest usual gradient as an integer, and the largest of all
_PATIENT = 1 << 20  # what a patient's rows together count as
_GRADIENT, _HESSIAN, _ROWS, _PATIENTS = range(4)  # a histogram's channels. The last is there if patients repeat.
_POISSON_STEP = 0.7  # XGBoost's max_delta_step for counts
_BLOCK = 1 << 18  # values that go into a histogram at a time, and then stay in the processor's cache
_MOST_WORDS = 1 << 22  # in one sum of histograms
_LEAST_SPREAD = 1e-5  # of a target, beside its mean

# The nodes' half.


@dataclass(frozen=True)
class Task:
    """`model` is a forest without trees, in JSON. The `units` are about the largest gradient and Hessian."""

    model: str
    weights: str | None
    units: tuple[float, float]
    patients_repeat: bool


class _Sample:
    """A node's rows in bins, and their `margins` under the trees with this `digest`."""

    def __init__(self, task: Task, rows: Rows) -> None:
        model = built_in.restored(task.model)
        assert isinstance(model, Forest)
        self.task, self.model, self.patients, self.bins = task, model, rows.patients, model.bins(rows)
        self.y = model.outcome.values(rows)
        if model.classes and not (self.y >= 0).all():
            raise PolicyError(
                f"A class of {model.outcome.name!r} has fewer patients than min_cell. Merge it, by `derive`."
            )
        self.weights = rows.numbers(task.weights) if task.weights else np.ones(len(rows))
        self.margins, self.digest = np.zeros((model.outputs, len(rows)), np.float32), b""
        self.begun: dict[int, tuple[Tree, Leaves]] = {}  # for each output, the latest tree and its leaves
        self._totals: tuple[bytes | None, Array] = None, np.zeros(0)
        self._summands: tuple[tuple[bytes, int], Array] = (b"", -1), np.zeros(0)

    def leaves(self, output: int, tree: Tree) -> Leaves:
        self.begun[output] = tree, tree.leaves(self.bins, self.begun.get(output))
        return self.begun[output][1]

    def targets(self, output: int) -> Array:
        return self.y == output if self.model.family == "multinomial" else self.y

    def loss(self) -> Array:
        """Each row's: the negative log-likelihood of its class, its squared error, or its Poisson deviance."""
        margins, y = self.margins.astype(np.float64), self.y
        match self.model.family:
            case "binomial":
                return np.logaddexp(0, np.where(y == 1, -margins[0], margins[0]))
            case "multinomial":
                return self._log_totals() - margins[y.astype(np.int64), np.arange(len(y))]
            case "poisson":
                return 2 * (xlogy(y, y) - y * margins[0] - y + np.exp(margins[0]))
        return (margins[0] - y) ** 2

    def summands(self, output: int) -> Array:
        """What each row adds to the channels of a histogram."""
        if self._summands[0] != (self.digest, output):
            mean, hessian = self._mean_and_hessian(output)
            parts = zip((mean - self.targets(output), hessian), self.task.units, strict=True)
            channels = [*(self.whole(part, unit) for part, unit in parts), np.ones(len(mean), np.int64)]
            if self.task.patients_repeat:  # The shares of a leaf add up to no more than its patients.
                channels.append(_PATIENT // np.bincount(self.patients.numbers)[self.patients.numbers])
            self._summands = (self.digest, output), np.column_stack(channels)
        return self._summands[1]

    def whole(self, values: Array, unit: float) -> Array:
        return np.rint(np.nan_to_num(values * self.weights * (_ONE / unit)).clip(-_MOST, _MOST)).astype(np.int64)

    def histogram(self, rows: Array, summands: Array, width: int) -> Array:
        """By feature, bin and channel. It is a product with the rows' indicators, which SciPy has compiled."""
        features = self.bins.shape[1]
        size, offsets = max(1, _BLOCK // features), np.arange(features, dtype=np.int32) * width
        ones = np.ones(min(size, len(rows)) * features, np.int64)
        starts = np.arange(size + 1, dtype=np.int32) * features
        total = np.zeros((features * width, summands.shape[1]), np.int64)
        for block in (rows[start : start + size] for start in range(0, len(rows), size)):
            cells = np.add(self.bins.take(block, axis=0), offsets, dtype=np.int32).ravel()
            by_row = ones[: cells.size], cells, starts[: len(block) + 1]
            total += sparse.csc_array(by_row, shape=(len(total), len(block))) @ summands.take(block, axis=0)
        return total.reshape(features, width, -1)

    def _mean_and_hessian(self, output: int) -> tuple[Array, Array]:
        margins = self.margins[output].astype(np.float64)
        match self.model.family:
            case "binomial":
                return (chance := expit(margins)), chance * (1 - chance)
            case "multinomial":
                return (chance := np.exp(margins - self._log_totals())), 2 * chance * (1 - chance)
            case "poisson":
                return np.exp(margins), np.exp(margins + _POISSON_STEP)
        return margins, np.ones(len(margins))

    def _log_totals(self) -> Array:
        if self._totals[0] != self.digest:
            self._totals = self.digest, logsumexp(self.margins.astype(np.float64), axis=0)
        return self._totals[1]


def _digest(earlier: bytes, trees: Sequence[Tree]) -> bytes:
    for tree in trees:
        earlier = hashlib.sha256(earlier + repr((list(tree.splits), list(tree.values))).encode()).digest()
    return earlier


@dataclass(frozen=True)
class _UnderTrees(TableStep):
    """The sums under the trees that have the digest `earlier`, and then these `trees`, in whole rounds."""

    task: Task
    earlier: bytes
    trees: Sequence[Tree]

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        model = built_in.restored(self.task.model)
        require(isinstance(model, Forest) and not len(self.trees) % model.outputs, "A step of boosting is malformed.")
        assert model.outcome.column
        require_allowed(gate)
        usable = partial(usable_rows, rows, model.outcome.column, self.task.weights, gate)
        sample = rows.remembered("trees", self.task, lambda: _Sample(self.task, usable()))
        # Margins hold only for the nodes whose pooled counts their leaves have passed with, and for this kind of step.
        scope = gate.secret + self.name.encode()
        before, after = scope + self.earlier, scope + _digest(self.earlier, self.trees)
        is_lacking = bool(self.earlier) and sample.digest not in (before, after)
        margins = None  # unless they change
        if not is_lacking and sample.digest != after:
            margins = sample.margins.copy() if self.earlier else np.zeros_like(sample.margins)
        patients = []
        for number, tree in enumerate(self.trees):
            leaves = sample.leaves(output := number % sample.model.outputs, tree)
            patients += forest.patients_in(leaves, sample.patients)
            if margins is not None:
                tree.add_to(margins[output], leaves)
        self.check(sample, patients, gate)
        if margins is not None and not gate.in_doubt:
            sample.margins, sample.digest = margins, after
        found = self.summed(sample, is_wanted=not (is_lacking or gate.in_doubt))
        if is_lacking:  # Without its part, the total would be that of fewer nodes.
            found = Stream().words(found.size, np.int64).reshape(found.shape)
        return {"found": found, "lacking": np.array(is_lacking)}

    def check(self, sample: _Sample, patients: list[int], gate: Gate) -> None:
        """`patients` are those in each leaf of the `trees`."""

    @abstractmethod
    def summed(self, sample: _Sample, is_wanted: bool) -> Array:
        """Integers. Unless they are wanted, only their shape matters."""


@dataclass(frozen=True)
class TreeHistograms(_UnderTrees):
    """A histogram for each of the `wanted` leaves, given as (output, node), of the trees that are `growing`."""

    name = "tree-histograms"
    growing: Sequence[Tree]
    wanted: Sequence[tuple[int, int]]

    def check(self, sample: _Sample, patients: list[int], gate: Gate) -> None:
        require(len(self.growing) == sample.model.outputs, "A step of boosting is malformed.")
        for output, tree in enumerate(self.growing):
            patients += forest.patients_in(sample.leaves(output, tree), sample.patients)
        gate.require_cells(patients, "A leaf", "Raise `min_leaf`")

    def summed(self, sample: _Sample, is_wanted: bool) -> Array:
        shape = _shape(sample.model, self.task)
        are_leaves = all(node in sample.begun.get(output, (None, ()))[1] for output, node in self.wanted)
        require(are_leaves and (len(self.wanted) - 1) * math.prod(shape) < _MOST_WORDS, "A step wants no leaves.")
        found = np.zeros((len(self.wanted), *shape), np.int64)
        for at, (output, node) in enumerate(self.wanted if is_wanted else ()):
            found[at] = sample.histogram(sample.begun[output][1][node], sample.summands(output), width=shape[1])
        return found


class TreeLoss(_UnderTrees):
    """The weighted sums of 1, of the loss and of each output's target.

    A squared error can be tiny beside the square of the largest target, so the loss has a second, finer word.
    """

    name = "tree-loss"

    def summed(self, sample: _Sample, is_wanted: bool) -> Array:
        gradient_unit, hessian_unit = self.task.units
        weight = sample.whole(np.ones(len(sample.y)), hessian_unit)
        loss, unit = sample.loss(), _loss_unit(self.task)
        coarse = sample.whole(loss, unit)
        fine = sample.whole(loss - coarse * (unit / _ONE) / sample.weights, unit / _ONE)
        targets = (sample.whole(sample.targets(output), gradient_unit) for output in range(sample.model.outputs))
        return np.array([one.sum() for one in (weight, coarse, fine, *targets)])


def _shape(model: Forest, task: Task) -> tuple[int, int, int]:
    return len(model.features), max(feature.size for feature in model.features), 3 + task.patients_repeat


def _loss_unit(task: Task) -> float:
    return 4 * task.units[0] ** 2 / task.units[1]


# The researcher's half.


@dataclass
class Grown:
    """A tree as it grows, with the `gains` of its splits, and the sum of the Hessians in each node as its `covers`."""

    splits: list[forest.Split] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)
    covers: list[float] = field(default_factory=list)

    @property
    def tree(self) -> Tree:
        return Tree(tuple(self.splits), tuple(self.values))


@dataclass(frozen=True)
class Boosted:
    """`losses` are those of the held-out rows after each round, also beyond the best one."""

    forest: Forest
    grown: Sequence[Grown]
    rows: int
    dropped: int
    losses: Sequence[float]


def boost(nodes: ResumableNodes, options: Options) -> Boosted:
    target, is_text = options.target, not nodes.schema.is_numeric(options.target)
    outline = nodes.sum(TreeOutline(target, is_text, options.weights))
    rows, dropped = outline["rows"].tolist()
    if options.min_leaf < (min_cell := int(outline["min_cell"])):
        raise PolicyError(f"The owners allow no leaf of fewer than {min_cell} patients (min_cell). Raise `min_leaf`.")
    if not rows:
        raise DataError(f"No row has a value in {target!r}.")
    family, outcome = objective_of(nodes, options, is_text, outline)
    training = nodes.side(Side.TRAINING, options.holdout)
    model = Forest(family, outcome, features_of(nodes, training, options))
    heaviest = _largest(outline["weights"])
    largest = 1.0 if model.classes else _largest(outline["values"])
    units = heaviest * largest, heaviest * (2 * largest if family == "poisson" else 1.0)
    growth = _Growth(model, Task(model.as_json(), options.weights, units, bool(outline["repeat"])), options, min_cell)
    grown, losses = growth.run(nodes)
    return Boosted(replace(model, trees=[one.tree for one in grown]), grown, rows, dropped, losses)


def _largest(classes: Array) -> float:
    """From `weight_classes`."""
    return math.exp(np.flatnonzero(classes)[-1] - len(classes) // 2) if classes.any() else 1.0


class _Growth:
    """The rounds of one model. Its first `trees` are a constant for each output, the best model without features."""

    def __init__(self, model: Forest, task: Task, options: Options, min_cell: int) -> None:
        self._model, self._task, self._options, self._min_cell = model, task, options, min_cell
        self._trees, self._digests = list[Tree](), {0: b""}  # by the number of trees
        self._sent: dict[Side, int] = {}  # how many of them the nodes should have
        self._is_labelled = np.array([feature.labels is not None for feature in model.features])

    def run(self, nodes: ResumableNodes) -> tuple[list[Grown], list[float]]:
        options, outputs = self._options, self._model.outputs
        base = self._begin(nodes)
        task = hashlib.sha256(repr(self._task).encode()).digest()
        grown, losses, best = list[Grown](), list[float](), 0
        for number in range(options.trees):
            question = [task, self._digests[len(self._trees)], options.of_a_tree]
            stored, loss = nodes.checkpointed(question, self._round)
            new = [Grown(**one) for one in stored]
            self._add([one.tree for one in new])
            grown += new
            if options.holdout:
                losses.append(loss)
            if not options.holdout or loss < losses[best]:
                best = number
            if number - best >= options.patience:
                break
        for first, constant in zip(grown, base, strict=False):  # so that the model needs no intercept
            first.values = (np.array(first.values, np.float32) + constant).tolist()
        return grown[: (best + 1) * outputs], losses

    def _begin(self, nodes: ResumableNodes) -> Array:
        """Add the constant trees, and return their values."""
        family, target = self._model.family, self._options.target
        means = self._means(nodes, Side.TRAINING, [])[1]
        if family != "gaussian" and not ((means > 0) & ((means < 1) | (family == "poisson"))).all():
            raise DataError(f"{target!r} lacks a class or has one value, in the rows that are trained on.")
        base = means if family == "gaussian" else logit(means) if family == "binomial" else np.log(means)
        self._add([Tree((), (float(one),)) for one in base.astype(np.float32)])
        if family == "gaussian" and self._means(nodes, Side.TRAINING, self._trees)[0] < (_LEAST_SPREAD * base[0]) ** 2:
            raise DataError(f"{target!r} hardly varies beside its size, {SUBTRACT}")
        self._sent.clear()  # Histograms have margins of their own.
        return base.astype(np.float32)

    def _means(self, nodes: ResumableNodes, side: Side, trees: Sequence[Tree]) -> tuple[float, Array]:
        """Of the loss, and of each output's target."""
        weight, coarse, fine, *targets = self._asked(nodes, side, trees, TreeLoss).tolist()
        gradient_unit, hessian_unit = self._task.units
        loss = (coarse + fine / _ONE) * _loss_unit(self._task)
        return loss / (weight * hessian_unit), np.array(targets) * gradient_unit / (weight * hessian_unit)

    def _add(self, trees: Sequence[Tree]) -> None:
        self._digests[len(self._trees) + len(trees)] = _digest(self._digests[len(self._trees)], trees)
        self._trees += trees

    def _asked(
        self, nodes: ResumableNodes, side: Side, trees: Sequence[Tree], step: Callable[..., _UnderTrees]
    ) -> Array:
        nodes = nodes.side(side, self._options.holdout)
        sent, self._sent[side] = self._sent.get(side, 0), len(trees)
        sums = nodes.sum(step(self._task, self._digests[sent], trees[sent:]))
        if sums["lacking"]:
            sums = nodes.sum(step(self._task, b"", trees))
        return sums["found"]

    def _round(self, nodes: ResumableNodes) -> tuple[list[dict[str, Any]], float]:
        """A tree for each output, and then the loss of the held-out rows."""
        growing = [Grown() for _ in range(self._model.outputs)]
        roots = [(output, 0) for output in range(len(growing))]
        level = dict(zip(roots, self._histograms(nodes, growing, roots), strict=True))
        for (output, _), histogram in level.items():
            self._add_node(growing[output], histogram[0].sum(axis=0))
        for levels_left in reversed(range(self._options.depth)):
            pairs = {}  # from the smaller child of each split, to the larger one and to their parent's histogram
            for (output, node), histogram in level.items():
                if (children := self._split(growing[output], node, histogram)) and levels_left:
                    pairs[output, children[0]] = (output, children[1]), histogram
            level = {}
            for smaller, histogram in zip(pairs, self._histograms(nodes, growing, list(pairs)), strict=True):
                larger, parent = pairs[smaller]
                level |= {smaller: histogram, larger: parent - histogram}
        trees = [*self._trees, *(one.tree for one in growing)]
        loss = self._means(nodes, Side.HELD_OUT, trees)[0] if self._options.holdout else math.nan
        return list(map(asdict, growing)), loss

    def _histograms(
        self, nodes: ResumableNodes, growing: Sequence[Grown], wanted: Sequence[tuple[int, int]]
    ) -> Iterator[Array]:
        size = math.ceil(_MOST_WORDS / math.prod(_shape(self._model, self._task)))
        trees = [Tree(tuple(one.splits)) for one in growing]
        for start in range(0, len(wanted), size):
            step = partial(TreeHistograms, growing=trees, wanted=wanted[start : start + size])
            yield from self._asked(nodes, Side.TRAINING, self._trees, step)

    def _split(self, grown: Grown, node: int, histogram: Array) -> tuple[int, int] | None:
        """Split the node where that gains most. Returns its children, the smaller first, if either could be split."""
        total, present = histogram[0].sum(axis=0), histogram[:, 1 + MISSING :]
        # Labels are taken in the order of their own leaves' values (Fisher 1958), and numbers in their own.
        ranks = np.where(self._is_labelled[:, None], self._value(present), 0)
        order = np.argsort(ranks, axis=1, kind="stable")
        below = np.take_along_axis(present, order[..., None], axis=1).cumsum(axis=1)
        lefts = np.stack([below, below + histogram[:, None, MISSING]])
        gains = self._score(lefts) + self._score(total - lefts) - self._score(total)
        gains[~(self._is_enough(lefts) & self._is_enough(total - lefts))] = 0
        missing_is_left, feature, last = best = np.unravel_index(gains.argmax(), gains.shape)
        if not gains[best] > 1e-10 * self._score(total):
            return None
        left, right = lefts[best], total - lefts[best]
        goes_right = np.zeros(histogram.shape[1], bool)
        goes_right[MISSING], goes_right[1 + order[feature, last + 1 :]] = not missing_is_left, True
        # What no row here has, a missing value or a label, goes with most of the rows.
        unseen = histogram[feature, :, _ROWS] == 0
        unseen[1 + MISSING :] &= self._is_labelled[feature]
        goes_right[unseen] = right[_ROWS] > left[_ROWS]
        children = forest.children(len(grown.splits))
        grown.splits.append((node, int(feature), forest.as_bits(goes_right[: self._model.features[feature].size])))
        grown.gains.append(float(gains[best]))
        self._add_node(grown, left)
        self._add_node(grown, right)
        if max(left[_ROWS], right[_ROWS]) < 2 * self._options.min_leaf:
            return None
        return children if left[_ROWS] <= right[_ROWS] else children[::-1]

    def _add_node(self, grown: Grown, sums: Array) -> None:
        grown.values.append(float(np.float32(self._options.rate * self._value(sums))))
        grown.covers.append(float(sums[_HESSIAN] * self._task.units[1] / _ONE))

    def _is_enough(self, sums: Array) -> Array:
        enough = sums[..., _ROWS] >= self._options.min_leaf
        return enough & (sums[..., _PATIENTS] >= self._min_cell * _PATIENT) if self._task.patients_repeat else enough

    def _derivatives(self, sums: Array) -> tuple[Array, Array]:
        gradient, hessian = (sums[..., at] * (self._task.units[at] / _ONE) for at in (_GRADIENT, _HESSIAN))
        return gradient, np.maximum(hessian + self._options.l2, self._task.units[1] / _ONE)

    def _value(self, sums: Array) -> Array:
        """Newton's step for a leaf with these sums."""
        gradient, hessian = self._derivatives(sums)
        most = _POISSON_STEP if self._model.family == "poisson" else np.inf
        return np.clip(-gradient / hessian, -most, most)

    def _score(self, sums: Array) -> Array:
        """Twice the loss that this step saves."""
        (gradient, hessian), value = self._derivatives(sums), self._value(sums)
        return -(2 * gradient + hessian * value) * value
