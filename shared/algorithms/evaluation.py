"""Measuring a model on a cohort: over all of its rows, and site by site where every site's thresholds allow that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedmq.shared.algorithms import metrics, ranking
from fedmq.shared.algorithms.metrics import Family
from fedmq.shared.algorithms.plan_step import PlanRows, PlanStep
from fedmq.shared.algorithms.scoring import Scoring
from fedmq.shared.algorithms.step import Nodes, Sums, Vector, added
from fedmq.shared.data import spelling
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import ConfigError, DataError, PlanError, PolicyError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.messages import Labels
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import Tabular, listed

OVERALL = "overall"
_NO_AND_YES = {("no", "yes"), ("n", "y"), ("false", "true"), ("negative", "positive"), ("0", "1")}


@dataclass(frozen=True, repr=False)
class Evaluation(Tabular):
    """The result of `Experiment.evaluate`. It prints as a table.

    `overall` has each metric over all rows together. `by_node` has them for each node, and `rows` each node's rows. In
    a secure total there are no figures by node, and `rows` has only the key "overall". `missing` is empty, since every
    node counts or the evaluation is refused. The overall metrics in `estimated` come from sketches of the scores.
    """

    overall: Mapping[str, float]
    by_node: Mapping[str, Mapping[str, float]]
    rows: Mapping[str, int]
    missing: Mapping[str, str] = field(default_factory=dict)
    estimated: Sequence[str] = ()

    def _table(self) -> list[list[str]]:
        lines = [(node, self.rows[node], values) for node, values in self.by_node.items()]
        lines.append((OVERALL, sum(self.rows.values()), self.overall))
        body = [[name, f"{rows:,}", *(f"{value:.4f}" for value in values.values())] for name, rows, values in lines]
        return [["node", "rows", *self.overall], *body]

    def _remarks(self) -> list[str]:
        remarks = [] if self.by_node else ["This is a secure total, with no figures by site."]
        if self.estimated:
            remarks.append(
                f"The overall {listed(self.estimated)} is estimated from sketches, since the sites cannot pool their "
                "scores. It may be off by a few hundredths with 60 rows, and by a few thousandths with 200."
            )
        return remarks


@dataclass(frozen=True)
class Outline(PlanStep):
    """What the other steps need to know first. `texts` are the columns that could be a text target."""

    name = "outline"
    metrics: Sequence[str]
    texts: Sequence[str]

    def sums(self, rows: PlanRows, gate: Gate) -> Sums:
        gate.require_patients(rows.patients.count(), rows.side)
        found = rows.measured(self.metrics).predictions
        outputs = found.outputs if found else 0
        binary = found and outputs == 1 and metrics.among(self.metrics, *metrics.OF_CLASSES)
        labels = np.unique(found.labels()) if found and binary else np.zeros(0)
        try:
            Scoring(self.metrics, outputs, 0.0, False).predictions(rows, Gate(gate.thresholds))
            small = not gate.passes_alone
        except PolicyError:
            small = True
        return {
            "outputs": np.array([bool(found), outputs, outputs**2]),
            "labels": (labels[:, None] ** np.arange(5)).sum(axis=0),
            "target": np.array([name in rows.text_targets for name in self.texts], bool),
            "small": np.array(small),
        }


@dataclass(frozen=True)
class Measure(Scoring, PlanStep):
    """The sums of every metric but those of ranks. A regression's targets are taken around `centres`."""

    name = "evaluate"
    centres: Vector

    def sums(self, rows: PlanRows, gate: Gate) -> Sums:
        found, means = self.predictions(rows, gate), rows.measured(self.metrics).means
        sums = {"rows": np.array(len(rows.patients.numbers))}
        for name in metrics.among(self.metrics, Family.MEAN):
            pair = np.array(means.get(name, (0, 0)), np.float64)
            sums[f"mean {name}"] = np.append(pair, 0) if np.isfinite(pair).all() else np.array([0.0, 0, 1])
        if metrics.among(self.metrics, Family.ERRORS):
            sums[Family.ERRORS.name] = found.errors(self.centres)
        if metrics.among(self.metrics, Family.CORRECT):
            sums[Family.CORRECT.name] = self.classes(found).correct()
        if metrics.among(self.metrics, Family.CONFUSION):
            sums[Family.CONFUSION.name] = self.classes(found).confusion()
        return sums


def evaluate(
    nodes: Nodes, by_site: Nodes | None, names: Sequence[str], labels: Labels, positive: Label | None
) -> Evaluation:
    """`by_site` are the same nodes in the clear, if their own figures are wanted.

    If one site is too small for figures of its own, no site gives any: the total less theirs would be that site's.
    """
    if metrics.among(names, *metrics.OF_SCORES) or (by_site and nodes.is_secure):
        outline = nodes.sum(Outline(list(names), list(labels.categories)))
        scoring = _scoring(names, outline, labels, positive)
        by_site = None if outline["small"] else by_site
    else:
        scoring = Scoring(list(names), 0, 0.0, False)
    parts = _measured(by_site or nodes, scoring)
    total = added(parts)
    overall, ranks = _values(names, total), metrics.among(names, Family.RANKS)
    estimated = ranks if ranking.needs_sketches(nodes) else []
    if ranks:
        overall |= ranking.ranking(nodes, scoring)
    if not by_site:
        return Evaluation(
            {name: overall[name] for name in names}, {}, {OVERALL: int(total["rows"])}, estimated=estimated
        )
    by_node = {node: _values(names, sums) for [node], sums in parts.items()}
    if ranks:
        for [node], sums in by_site.parts(ranking.Ranking(**vars(scoring), sketches=None)).items():
            by_node[node] |= ranking.read(scoring, sums)
    return Evaluation(
        overall={name: overall[name] for name in names},
        by_node={node: {name: values[name] for name in names} for node, values in by_node.items()},
        rows={node: int(sums["rows"]) for [node], sums in parts.items()},
        estimated=estimated,
    )


def _measured(nodes: Nodes, scoring: Scoring) -> Mapping[tuple[str, ...], Sums]:
    step = Measure(**vars(scoring), centres=np.zeros(scoring.outputs))
    parts = nodes.parts(step)
    if "r2" not in scoring.metrics:
        return parts
    rows, total, *_ = added(parts)[Family.ERRORS.name]  # Around their mean, large targets lose no precision.
    return nodes.parts(replace(step, centres=total / rows))


def _values(names: Sequence[str], sums: Sums) -> dict[str, float]:
    values = {}
    for name in names:
        family = metrics.metric(name).family
        if family is Family.MEAN:
            *pair, not_finite = sums[f"mean {name}"]
            values[name] = np.nan if not_finite else metrics.value(name, pair)
        elif family is not Family.RANKS:
            values[name] = metrics.value(name, sums[family.name])
    return values


def _scoring(names: Sequence[str], outline: Sums, labels: Labels, positive: Label | None) -> Scoring:
    sites, total, squares = outline["outputs"].tolist()
    if sites * squares != total**2:
        raise PlanError("The model does not give the same number of scores for each row at every node.")
    outputs = total // sites if sites else 0
    if outputs > 2 or not metrics.among(names, *metrics.OF_CLASSES):
        return Scoring(list(names), outputs, 0.0, False)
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
    meanings = tuple(map(spelling.label_key, pair))
    if not isinstance(pair[0], str) or meanings in _NO_AND_YES:
        return False
    if meanings[::-1] in _NO_AND_YES:  # Upper case sorts first.
        return True
    if lopsided := [name for name in names if not metrics.metric(name).symmetric]:
        raise ConfigError(
            f"{listed(lopsided)} depends on which label is the positive one. "
            f"Pass positive={pair[0]!r} or positive={pair[1]!r}."
        )
    return False
