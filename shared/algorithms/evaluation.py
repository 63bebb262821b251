"""Measuring a model on a cohort: over all of its rows, and site by site where every site's thresholds allow that."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from fedmq.shared.algorithms import calibration, concordance, metrics, overlap, ranking
from fedmq.shared.algorithms.metrics import Family, Figures
from fedmq.shared.algorithms.plan_step import PlanRows, PlanStep
from fedmq.shared.algorithms.scoring import Scoring
from fedmq.shared.algorithms.step import Nodes, Sums, Vector, added
from fedmq.shared.data import spelling
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import ConfigError, DataError, PlanError, PolicyError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.messages import Labels
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import Tabular, counted, listed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

OVERALL = "overall"
_SUMMED = (Family.ERRORS, Family.CORRECT, Family.CONFUSION, Family.CHANCES)


@dataclass(frozen=True, repr=False)
class Evaluation(Tabular):
    """The result of `evaluate`. It prints as a table.

    `overall` has each metric over all rows together. `by_node` has them for each node, and `rows` each node's rows. In
    a secure total there are no figures by node, and `rows` has only the key "overall". `missing` is empty, since every
    node counts or the evaluation is refused. `dropped` rows lacked a value that the model needs.

    The overall metrics in `estimated` could not be pooled, as the printed result explains. Those in `errors` come from
    bins, and are off by at most that much. `intervals` and `calibration` are what `interval` and `plot` show.
    """

    overall: Mapping[str, float]
    by_node: Mapping[str, Mapping[str, float]]
    rows: Mapping[str, int]
    missing: Mapping[str, str] = field(default_factory=dict)
    estimated: Sequence[str] = ()
    errors: Mapping[str, float] = field(default_factory=dict)
    intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    calibration: Mapping[str, Sequence[float]] = field(default_factory=dict)
    dropped: int = 0

    def interval(self, name: str) -> tuple[float, float]:
        """The 95% interval of an overall metric. It takes the rows to be independent."""
        if name not in self.intervals:
            raise ConfigError(f"There is no interval of {name!r} here. Those that have one: {listed(self.intervals)}.")
        return self.intervals[name]

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The observed against the predicted risk, in about ten bins, on `ax` or in a new figure."""
        import pandas as pd  # which training does without

        from fedmq.shared.algorithms import plots

        if not self.calibration:
            raise ConfigError(
                "A calibration plot comes with the metrics brier, observed_expected and those of calibration. It needs "
                "two labels, and in the clear enough patients with each at every node."
            )
        return plots.calibration(pd.DataFrame(self.calibration), ax)

    def _table(self) -> list[list[str]]:
        lines = [(node, self.rows[node], values) for node, values in self.by_node.items()]
        lines.append((OVERALL, sum(self.rows.values()), self.overall))
        body = [[name, f"{rows:,}", *(f"{value:.4f}" for value in values.values())] for name, rows, values in lines]
        for side, label in enumerate(("95% from", "to") if self.intervals else ()):
            ends = (f"{self.intervals[name][side]:.4f}" if name in self.intervals else "" for name in self.overall)
            body.append([label, "", *ends])
        return [["node", "rows", *self.overall], *body]

    def _remarks(self) -> list[str]:
        remarks = [] if self.by_node else ["This is a secure total, with no figures by site."]
        if sketched := metrics.among(self.estimated, Family.RANKS):
            remarks.append(
                f"The overall {listed(sketched)} is estimated from sketches, since the sites cannot pool their "
                "scores. It may be off by a few hundredths with 60 rows, and by a few thousandths with 200."
            )
        if "c_index" in self.estimated:
            remarks.append("The overall c_index compares only patients of one site, since the sites cannot pool them.")
        remarks += [f"The {name} comes from bins, and is within {error:.1g}." for name, error in self.errors.items()]
        if np.isnan(self.overall.get(overlap.DICE, 0)):
            remarks.append("A Dice is NaN if no image has its class, or if it is the same in all but a few patients.")
        if self.dropped:
            remarks.append(f"Left out for a missing value: {counted(self.dropped, 'row')}.")
        return remarks


@dataclass(frozen=True)
class Outline(PlanStep):
    """What the other steps need to know first. `texts` are the columns that could be a text target."""

    name = "outline"
    metrics: Sequence[str]
    texts: Sequence[str]

    def sums(self, rows: PlanRows, gate: Gate) -> Sums:
        gate.require_patients(rows.patients.count(), rows.side)
        found, overlaps = (measured := rows.measured(self.metrics)).predictions, measured.overlaps
        channels = 0 if overlaps is None else overlaps.shape[1]
        outputs = found.outputs if found else 0
        binary = found and outputs == 1 and metrics.among(self.metrics, *metrics.OF_CLASSES)
        labels = np.unique(found.labels()) if found and binary else np.zeros(0)
        multilabel = bool(found and found.is_multilabel)
        try:
            between = float(labels.mean()) if len(labels) > 1 else 0.0
            Scoring(self.metrics, outputs, between, False).predictions(rows, alone := Gate(gate.thresholds))
            if channels:
                overlap.checked(rows, list(self.metrics), channels, alone)
            small = not (gate.passes_alone and alone.passes_alone)
        except PolicyError:
            small = True
        return {
            "outputs": np.array([bool(found), outputs, outputs**2]),
            "channels": np.array([bool(channels), channels]),
            "multilabel": np.array([multilabel, bool(found and multilabel and (found.targets.sum(axis=1) != 1).any())]),
            "labels": (labels[:, None] ** np.arange(5)).sum(axis=0),
            "target": np.array([name in rows.text_targets for name in self.texts], bool),
            "small": np.array(small),
        }


@dataclass(frozen=True)
class Measure(Scoring, PlanStep):
    """The sums of the metrics that need no more than one pass. A regression's targets are taken around `centres`."""

    name = "evaluate"
    centres: Vector

    def sums(self, rows: PlanRows, gate: Gate) -> Sums:
        found, means = self.predictions(rows, gate), rows.measured(self.metrics).means
        sums = {"rows": np.array(len(rows.patients.numbers))}
        for name in metrics.among(self.metrics, Family.MEAN):
            pair = np.array(means.get(name, (0, 0)), np.float64)
            sums[f"mean {name}"] = np.append(pair, 0) if np.isfinite(pair).all() else np.array([0.0, 0, 1])
        if metrics.among(self.metrics, Family.ERRORS):
            sums[Family.ERRORS.name] = found.errors(self.centres, absolute="mae" in self.metrics)
        if metrics.among(self.metrics, Family.CORRECT):
            sums[Family.CORRECT.name] = self.classes(found).correct()
        if metrics.among(self.metrics, Family.CONFUSION):
            sums[Family.CONFUSION.name] = self.classes(found).confusion()
        if metrics.among(self.metrics, Family.CHANCES):
            sums[Family.CHANCES.name] = self.classes(found).chances()
        return sums


def evaluate(
    nodes: Nodes,
    by_site: Nodes | None,
    names: Sequence[str],
    labels: Labels,
    positive: Label | None,
    *,
    own: Collection[object] = (),
    with_plot: bool = True,
) -> Evaluation:
    """`by_site` are the same nodes in the clear, if their own figures are wanted. `own` are the plan's own metrics.

    If one site is too small for figures of its own, no site gives any: the total less theirs would be that site's.
    """
    asked = {name: metrics.as_own(name) if name in own else name for name in names}
    names = list(asked.values())
    if metrics.among(names, Family.OVERLAP, *metrics.OF_SCORES) or (by_site and nodes.is_secure):
        outline = nodes.sum(Outline(list(names), list(labels.categories)))
        scoring = _scoring(names, outline, labels, positive)
        by_site = None if outline["small"] else by_site
    else:
        scoring = Scoring(list(names), 0, 0.0, False)
    parts = _measured(by_site or nodes, scoring)
    overall = _summed(names, total := added(parts)) | _searched(nodes, scoring)
    by_node = {node: _summed(names, sums) for (node, *_), sums in parts.items() if by_site}
    for node, alone in by_site.each().items() if by_site else ():
        by_node[node] |= overall if len(parts) == 1 else _searched(alone, scoring)
    if metrics.among(names, Family.OVERLAP):
        sites, channels = outline["channels"].tolist()
        overlaps = (by_site or nodes).parts(overlap.Overlap(names, channels // max(sites, 1)))
        classes = overlap.classes(added(overlaps))
        overall |= (dice := overlap.figures(added(overlaps), classes))
        by_node = {node: own | overlap.figures(overlaps[node,], classes) for node, own in by_node.items()}
        asked |= {name: name for name in dice.values if name not in asked}
    is_plotted = with_plot and metrics.among(names, *metrics.OF_CHANCES) and scoring.is_binary
    return Evaluation(
        overall={name: overall.values[sent] for name, sent in asked.items()},
        by_node={node: {name: one.values[sent] for name, sent in asked.items()} for node, one in by_node.items()},
        rows={node: int(parts[node,]["rows"]) for node in by_node} or {OVERALL: int(total["rows"])},
        estimated=metrics.among(names, Family.RANKS, Family.PAIRS) if ranking.needs_sketches(nodes) else [],
        errors=overall.errors,
        intervals=overall.intervals,
        calibration=calibration.table(nodes, scoring) if is_plotted else {},
    )


def _searched(nodes: Nodes, scoring: Scoring) -> Figures:
    """The metrics that need steps of their own."""
    ways = {
        Family.RANKS: ranking.ranking,
        Family.CALIBRATION: calibration.recalibrated,
        Family.PAIRS: concordance.concordance,
    }
    found = Figures()
    for family, way in ways.items():
        if metrics.among(scoring.metrics, family):
            found |= way(nodes, scoring)
    return found


def _measured(nodes: Nodes, scoring: Scoring) -> Mapping[tuple[str, ...], Sums]:
    step = Measure(**vars(scoring), centres=np.zeros(scoring.outputs))
    parts = nodes.parts(step)
    if "r2" not in scoring.metrics:
        return parts
    rows, total, *_ = added(parts)[Family.ERRORS.name]  # Around their mean, large targets lose no precision.
    return nodes.parts(replace(step, centres=total / rows))


def _summed(names: Sequence[str], sums: Sums) -> Figures:
    found = Figures()
    for name in names:
        family = metrics.metric(name).family
        if family is Family.MEAN:
            *pair, not_finite = sums[f"mean {name}"]
            found.add(name, np.nan if not_finite else metrics.value(name, pair), None)
        elif family in _SUMMED:
            found.add(name, metrics.value(name, sums[family.name]), metrics.interval(name, sums[family.name]))
    return found


def _scoring(names: Sequence[str], outline: Sums, labels: Labels, positive: Label | None) -> Scoring:
    sites, total, squares = outline["outputs"].tolist()
    if sites * squares != total**2:
        raise PlanError("The model does not give the same number of scores for each row at every node.")
    outputs = total // sites if sites else 0
    multilabel, overlapping = outline["multilabel"].tolist()
    if multilabel and not overlapping and metrics.among(names, *metrics.OF_CLASSES):
        raise PlanError("Each row has exactly one of the labels. Have `predict` give `targets.argmax(1)`.")
    if (outputs > 2 or multilabel) and (of_one := metrics.among(names, Family.CALIBRATION)):
        raise ConfigError(f"{of_one[0]} is of one outcome with two labels, and this model has {outputs} scores.")
    if outputs > 2 or multilabel or not metrics.among(names, *metrics.OF_CLASSES):
        return Scoring(list(names), outputs, 0.0, False, multilabel=bool(multilabel))
    texts = [name for name, sites in zip(labels.categories, outline["target"], strict=True) if sites]
    named = labels.classes or (labels.categories[texts[0]] if len(texts) == 1 else ())
    numbers = (0.0, 1.0) if outputs == 2 or labels.classes else _two_labels(outline["labels"])
    pair = named if len(named) == 2 and numbers == (0, 1) else numbers
    return Scoring(list(names), outputs, sum(numbers) / 2, _smaller_is_positive(names, pair, positive))


def _two_labels(powers: Array) -> tuple[float, float]:
    """From the powers 0 to 4 of each site's distinct labels, added up. One label alone is positive if it is above 0."""
    mean, second, third, fourth = (powers[1:] / powers[0]).tolist()
    variance = second - mean**2
    if variance <= 1e-12 * second:
        return (mean - 1, mean) if mean > 0 else (mean, mean + 1)
    skew = (third - 3 * mean * second + 2 * mean**3) / variance
    kurtosis = (fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4) / variance
    if kurtosis - skew**2 - variance > 1e-4 * variance:  # Pearson's inequality is an equality for two values only.
        raise DataError(metrics.TWO_LABELS)
    gap = (skew**2 + 4 * variance) ** 0.5
    return round(mean + (skew - gap) / 2, 6), round(mean + (skew + gap) / 2, 6)


def _smaller_is_positive(names: Sequence[str], pair: Sequence[Label], positive: Label | None) -> bool:
    if positive is not None:
        if positive not in (places := spelling.Places(pair)):
            raise ConfigError(f"positive must be one of the labels, {pair[0]!r} or {pair[1]!r}, not {positive!r}.")
        return places[positive] == 0
    if not isinstance(pair[0], str):
        return False
    if (yes := spelling.affirmative(pair)) is not None:
        return yes == 0
    if lopsided := [name for name in names if not metrics.metric(name).symmetric]:
        raise ConfigError(
            f"{listed(lopsided)} depends on which label is the positive one. "
            f"Pass positive={pair[0]!r} or positive={pair[1]!r}."
        )
    return False
