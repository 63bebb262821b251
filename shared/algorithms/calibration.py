"""Whether predicted risks come true: slope and intercept (Van Calster and others 2019), and the plot's bins."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from fedmq.shared.algorithms import metrics, newton
from fedmq.shared.algorithms.metrics import Family, Figures
from fedmq.shared.algorithms.newton import Derivatives
from fedmq.shared.algorithms.plan_step import PlanRows, PlanStep
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.algorithms.scoring import Scoring, require_chances
from fedmq.shared.algorithms.step import Nodes, Sums, Vector
from fedmq.shared.errors import CollinearityError, ConvergenceError, PolicyError, SeparationError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array

_CUTS = np.linspace(-10, 10, 501)  # of the logit, from which the bins' edges are chosen
_BINS = 10
_SUREST = -logit(1e-15)  # A logit beyond it stands for a probability that has been rounded to 0 or 1.


@dataclass(frozen=True)
class _OfChances(Scoring, PlanStep):
    def outcomes(self, rows: PlanRows, gate: Gate) -> tuple[Array, Array, Patients]:
        """Whether each row is a positive, its logit, and whose it is."""
        require(metrics.among(self.metrics, *metrics.OF_CHANCES), "A step of calibration lacks its metric.")
        classes = self.classes(self.predictions(rows, gate))
        logits = classes.logits[:, 0].clip(-_SUREST, _SUREST)
        return classes.truth[:, 0], logits, rows.patients.spread_over(len(logits))


@dataclass(frozen=True)
class Recalibration(_OfChances):
    """The derivatives of a logistic model of the label, at an intercept and a slope on the logit."""

    name = "recalibration"
    beta: Vector

    def sums(self, rows: PlanRows, gate: Gate) -> Sums:
        truth, logits, patients = self.outcomes(rows, gate)
        x = np.column_stack([np.ones(len(logits)), logits])
        require_chances(eta := x @ self.beta, patients, gate)
        gate.require_spread(patients.largest(-np.logaddexp(0, eta) - np.logaddexp(0, -eta)))
        return {
            "likelihood": -np.logaddexp(0, np.where(truth, -eta, eta)).sum(),
            "score": (truth - expit(eta)) @ x,
            "information": (x.T * expit(eta) * expit(-eta)) @ x,
        }


def recalibrated(nodes: Nodes, scoring: Scoring) -> Figures:
    """The intercept is that with the slope held at 1. A metric is NaN where the labels leave it without an estimate."""

    def with_slope(beta: Array) -> Derivatives:
        return Derivatives(**nodes.sum(Recalibration(**vars(scoring), beta=beta)))

    def without_slope(beta: Array) -> Derivatives:
        both = with_slope(np.append(beta, 1))
        return Derivatives(both.likelihood, both.score[:1], both.information[:1, :1])

    found = Figures()
    for name in metrics.among(scoring.metrics, Family.CALIBRATION):
        evaluate, start = (
            (with_slope, np.array([0.0, 1])) if name == "calibration_slope" else (without_slope, np.zeros(1))
        )
        try:
            beta, best = newton.maximised(evaluate, start, [name] * len(start), is_logistic=True)
        except (CollinearityError, ConvergenceError, SeparationError):
            found.add(name, np.nan, None)
            continue
        value, margin = float(beta[-1]), float(metrics.Z * np.sqrt(np.linalg.inv(best.information)[-1, -1]))
        found.add(name, value, (value - margin, value + margin))
    return found


@dataclass(frozen=True)
class _InBins(_OfChances):
    """`cuts` says which of the fixed ones are the edges of bins."""

    cuts: Vector

    def binned(self, rows: PlanRows, gate: Gate) -> tuple[Array, Array, Array, Array]:
        """Each row's label, logit and bin, and the patients by bin and label."""
        require(len(self.cuts) == len(_CUTS), "A step's bins are malformed.")
        truth, logits, patients = self.outcomes(rows, gate)
        bins, size = np.searchsorted(_CUTS[self.cuts > 0], logits), int((self.cuts > 0).sum()) + 1
        return truth, logits, bins, patients.by_cell(2 * bins + truth, 2 * size).reshape(size, 2)


class CalibrationBins(_InBins):
    """Which of the cuts stay, so that each bin has about a tenth of the patients, and no cell is small."""

    name = "calibration-bins"

    def sums(self, rows: PlanRows, gate: Gate) -> Sums:
        gate.require_pooling("calibration plot", "Pass secure=False")
        through, stays = gate.pool(self.binned(rows, gate)[-1]).cumsum(axis=0), np.zeros(len(_CUTS), bool)
        before, enough = np.zeros(2, np.int64), through[-1].sum() // _BINS if self.cuts.all() else 0
        for cut, below in zip(np.flatnonzero(self.cuts > 0), through, strict=False):
            own, rest = below - before, through[-1] - below
            if own.sum() >= enough and rest.sum() >= enough // 2 and gate.fit_for_cells(np.append(own, rest)).all():
                stays[cut], before = True, below
        return {"cuts": gate.once(stays)}


class CalibrationTable(_InBins):
    name = "calibration-table"

    def sums(self, rows: PlanRows, gate: Gate) -> Sums:
        truth, logits, bins, patients = self.binned(rows, gate)
        gate.require_cells(patients, "A bin of the calibration plot", "Evaluate on more rows")
        parts = (np.ones(len(bins)), truth, expit(logits))
        return {"bins": np.array([np.bincount(bins, part, len(patients)) for part in parts], np.float64)}


def table(nodes: Nodes, scoring: Scoring) -> dict[str, Sequence[float]]:
    """The columns of the plot's table. There are none if the thresholds allow none."""
    cuts = np.ones(len(_CUTS), bool)
    try:
        for some in nodes.separately():
            cuts = some.sum(CalibrationBins(**vars(scoring), cuts=cuts))["cuts"] > 0
        bins = nodes.sum(CalibrationTable(**vars(scoring), cuts=cuts))["bins"]
    except PolicyError:
        return {}
    rows, events, expected = bins[:, bins[0] > 0]
    lower, upper = metrics.wilson(events, rows)
    columns = {"rows": rows, "predicted": expected / rows, "observed": events / rows, "lower": lower, "upper": upper}
    return {name: column.tolist() for name, column in columns.items()}
