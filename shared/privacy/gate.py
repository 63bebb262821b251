"""The one gate: whether the counts of patients behind a result meet an owner's thresholds.

A step declares its counts by calling the gate. In the clear, a node's own counts decide. In a secure sum the pooled
counts do, which the nodes learn from each other and the researcher never sees:

- Every rule that holds at each node also holds for the total. So a node first goes on as if its counts passed, and
  notes whether they did. If they did everywhere, the sum took one trip.
- Otherwise the nodes add up what they declared, and the step runs again with the totals in `pooled`.
- A step that cannot go on without a total calls `pool`, which ends this run of it in the same way.

Counts are matched with their totals by their order. So every node must declare the same shapes in the same order,
whatever its rows are and whatever `passes` has returned.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from fedmq.shared.errors import ExtremeWeightsError, PolicyError, require
from fedmq.shared.privacy import nearness
from fedmq.shared.privacy.secure_sum import limbs
from fedmq.shared.serde.messages import Selection, SelectionCounts, Side, Thresholds
from fedmq.shared.serde.tensors import Array

Rule = Callable[[Array], ArrayLike]  # from counts, to whether they pass

_SIDES = {Side.EVERY: "rows", Side.TRAINING: "training rows", Side.HELD_OUT: "held-out rows"}
_MOST_CLASS = 160  # as a log weight. A secure sum cannot carry a weight beyond it.
_MAX_LOG_RATIO = np.log(1000)


class NeedsTotals(Exception):
    """The step stops here, until the nodes have added up their counts."""


@dataclass(frozen=True)
class Outcome:
    """Of one run of a step. `sums` is None if it stopped for totals. While `in_doubt`, they must not leave the node."""

    sums: dict[str, Array] | None
    declared: Array
    in_doubt: bool


def weight_classes(log_weights: Array) -> Array:
    """How many of the weights lie in each class. From one class to the next they grow by a factor of e."""
    classes = np.ceil(np.nan_to_num(log_weights, nan=np.inf).clip(-_MOST_CLASS, _MOST_CLASS)) + _MOST_CLASS
    return np.bincount(classes.astype(np.int64), minlength=2 * _MOST_CLASS + 1)


class Gate:
    """`pooled` is None in the clear. In a secure sum it has the totals so far, and `secret` is the nodes' own key.

    Of the nodes of a sum, exactly one `leads`. With `exact_times`, the owner lets a time have a single event. If
    the owner says that it `may_boost`, and counts are pooled, the sum `takes_trees`: their cells may be of one patient.
    """

    def __init__(
        self,
        thresholds: Thresholds,
        *,
        pooled: Array | None = None,
        secret: bytes = b"",
        leads: bool = True,
        exact_times: bool = False,
        may_boost: bool = False,
    ) -> None:
        self.thresholds, self.secret, self.leads, self.exact_times = thresholds, secret, leads, exact_times
        self.secure = pooled is not None
        self.pools = self.secure and not thresholds.local
        self.takes_trees = self.pools and may_boost
        self.passes_alone = True  # whether this node's own counts have met every rule
        self.in_doubt = False  # whether it has gone on past counts that only their total can clear
        self._pooled = np.zeros(0, np.int64) if pooled is None else pooled
        self._declared = [np.zeros(0, np.int64)]

    @property
    def declared(self) -> Array:
        """This node's counts whose totals are not known yet."""
        return np.concatenate(self._declared)

    def passes(self, counts: ArrayLike, rule: Rule) -> Array:
        """Where the counts meet the rule. In a secure sum, every node gets the same answer."""
        counts = np.asarray(counts, np.int64)
        own = np.asarray(rule(counts))
        self.passes_alone &= bool(own.all())
        if not self.secure:
            return own
        if not self.pools:  # The owners keep their counts to themselves, and share only their objections.
            counts, rule = (~own).astype(np.int64), np.logical_not
        if (total := self._total(counts)) is not None:
            return np.asarray(rule(total))
        self.in_doubt |= not own.all()
        return np.ones_like(own)

    def require(self, counts: ArrayLike, rule: Rule, refusal: str, error: type[PolicyError] = PolicyError) -> None:
        """A refusal names no cell and no count, since that would be the disclosure."""
        counts = np.asarray(counts, np.int64)
        if not np.all(self.passes(counts, rule) if self.pools else rule(counts)):
            raise error(f"Over all nodes together: {refusal}" if self.pools else refusal)

    def or_without_node(self, remedy: str) -> str:
        """Leaving a node out is a second remedy only where its own counts decide. It makes no total larger."""
        return remedy if self.pools else f"{remedy}, or leave this node out"

    def pool(self, counts: Array) -> Array:
        """The total over the nodes, or in the clear the counts themselves. It must not become part of the result."""
        if not self.secure:
            return counts
        if (total := self._total(counts)) is None:
            raise NeedsTotals
        return total

    def pool_floats(self, values: Array) -> Array:
        """Like `pool`, for a vector of floats."""
        return limbs.from_limbs(self.pool(limbs.as_limbs(values)).copy())

    def require_pooling(self, what: str, remedy: str) -> None:
        """For a step that only works if the nodes of a secure sum show each other their counts."""
        if self.secure and not self.pools:
            raise PolicyError(
                f"There is no secure {what}: an owner keeps their counts to themselves (secure_thresholds), or the "
                f"step treats the nodes differently. {remedy}."
            )

    def once(self, value: ArrayLike) -> Array:
        """This node's part of a result that every node has worked out alike."""
        return np.asarray(value) if self.leads else np.zeros_like(value)

    def _total(self, counts: Array) -> Array | None:
        if not self._pooled.size:
            self._declared.append(counts.ravel())
            return None
        require(counts.size <= self._pooled.size, "The pooled counts are not those of this step.")
        total, self._pooled = self._pooled[: counts.size], self._pooled[counts.size :]
        return total.reshape(counts.shape)

    # The rules.

    def fit_for_cells(self, patients: Array) -> Array:
        return (patients == 0) | (patients >= self.thresholds.min_cell)

    def fit_for_sums(self, patients: Array) -> Array:
        return (patients == 0) | (patients >= self.thresholds.min_rows)

    def fit_for_means(self, sides: Array) -> Array:
        """If few patients differ from the rest in a column, its mean counts them. `sides` is from `rarer_side`."""
        rarer, exposed = sides
        return (rarer >= self.thresholds.min_cell) | ((rarer == 0) & (exposed == 0))

    def fit_for_weights(self, classes: Array) -> Array:
        """Whether min_cell patients weigh about a thousandth of the heaviest, or more. See `weight_classes`."""
        places = np.arange(classes.shape[-1])
        top = np.where(classes > 0, places, 0).max(axis=-1, keepdims=True)
        heavy = (classes * (places >= top - int(_MAX_LOG_RATIO))).sum(axis=-1)
        in_range = (top[..., 0] > 0) & (top[..., 0] < places[-1])
        return (heavy == 0) | (in_range & (heavy >= self.thresholds.min_cell))

    def rarer_side(self, patients_by_value: Array, unusual: int) -> Array:
        """The patients who differ from the commonest value, and those who have it if they are few.

        The nodes' rarer sides add up to at most the pooled one. A few patients who agree with each other could still
        all differ from the other nodes' patients, which the second count guards against.
        """
        usual = patients_by_value.max(initial=0)
        return np.array([unusual, usual if usual < self.thresholds.min_cell else 0])

    def require_cells(self, patients: ArrayLike, what: str, remedy: str, *, unlisted: int = 0) -> None:
        """`unlisted` patients have a label that is too rare to be named, and so belong to no cell."""
        self.require(
            np.append(patients, unlisted),
            lambda counts: self.fit_for_cells(counts[:-1]).all() and not counts[-1],
            f"{what} has fewer patients than its min_cell, {self.thresholds.min_cell}. {remedy}.",
        )

    def require_complete(self, patients: int, columns: str) -> None:
        """These patients have a value in all the `columns`. There may be none, but not just a few."""
        refusal = f"Fewer patients than its min_rows, {self.thresholds.min_rows}, have a value in {columns}."
        self.require(patients, self.fit_for_sums, f"{refusal} {self.or_without_node('Use fewer columns')}.")

    def require_rarer_side(self, sides: Array, what: str, remedy: str) -> None:
        refusal = f"The rarer side of {what} has fewer patients than its min_cell, {self.thresholds.min_cell}."
        self.require(sides, self.fit_for_means, f"{refusal} {remedy}.")

    def require_spread(self, log_weights: Array, *, within_node: bool = False) -> None:
        """No patient may weigh 1,000 times as much as the min_cell-th heaviest. There is a weight for each patient.

        Weights that are scaled `within_node`, as those of a stratum are, cannot be hidden by another node's.
        """
        least = self.thresholds.min_cell
        refusal = (
            f"These coefficients are so extreme that they single out fewer patients than its min_cell, {least}. "
            "A feature may separate the outcome, or have an outlier. Leave it out or transform it."
        )
        if within_node or not self.pools:
            heaviest = np.sort(np.partition(log_weights, -least)[-least:] if len(log_weights) > least else log_weights)
            if len(heaviest) and not heaviest[-1] - heaviest[0] <= _MAX_LOG_RATIO:
                raise ExtremeWeightsError(refusal)
            return
        self.require(weight_classes(log_weights), self.fit_for_weights, refusal, ExtremeWeightsError)

    def require_even(self, classes: Array, what: str, remedy: str) -> None:
        """For values that a researcher has made, which could be negligible in all patients but one."""
        least = self.thresholds.min_cell
        refusal = f"In {what}, fewer patients than its min_cell, {least}, far outweigh all the rest. {remedy}."
        self.require(classes, self.fit_for_weights, refusal)

    def require_patients(self, patients: int, side: Side) -> None:
        least = self.thresholds.min_rows
        if side == Side.EVERY:
            remedy = "Use a cohort with more patients" if self.pools else "Leave it out"
        else:
            remedy = self.or_without_node("Change `holdout`")
        refusal = f"It has fewer {_SIDES[side]} than its min_rows, {least}, counting each patient once. {remedy}."
        self.require(patients, lambda count: count >= least, refusal)

    def require_update(self, patients: int) -> None:
        least = self.thresholds.min_update_rows
        refusal = (
            f"This update would rest on fewer than {least} distinct rows (min_update_rows), counting each patient "
            "once. Raise `steps` or `batch_size`."
        )
        self.require(patients, lambda count: count >= least, refusal)

    def require_selection(self, counts: SelectionCounts, selection: Selection) -> None:
        """The rows that a request is about must be many, and so must those that subtraction would show."""
        least, cell = self.thresholds.min_rows, self.thresholds.min_cell
        if counts.filtered:
            here = "" if self.pools else " here"
            self.require(
                counts.included,
                lambda count: count >= least,
                f"`where` must keep at least {least} patients{here} (min_rows). "
                f"{self.or_without_node('Check its labels and limits')}.",
            )
            self.require(
                counts.excluded,
                self.fit_for_sums,
                f"`where` must leave out none or at least {least} patients{here} (min_rows). "
                f"{self.or_without_node('Change the criterion')}. Under an approved study, it may leave out fewer.",
            )
        self.require_patients(counts.selected, selection.side)
        remedy = self.or_without_node("Change `holdout`")
        self.require_cells(counts.other_side, "The other side of the holdout", remedy)
        if selection.group:  # That side can be chosen, as the rows that `where` leaves out can.
            refusal = f"The other side of the holdout has fewer patients than its min_rows, {least}. {remedy}."
            self.require(counts.other_side, self.fit_for_sums, refusal)
        if selection.is_everyone:
            return
        self.require(
            nearness.as_counts(counts.slots, self.secret),
            partial(nearness.is_far, least=cell),
            f"These rows differ by fewer patients than its min_cell, {cell}, from a selection that you have "
            "asked about before, or from the opposite of one. Subtraction would show them. Use the earlier `where` and "
            "`holdout`, or ones that differ more, or ask the owners for a study.",
        )
