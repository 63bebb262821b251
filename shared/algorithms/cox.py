"""Cox regression (Cox 1972) with each node as a stratum, and Efron's (1977) handling of ties."""

from dataclasses import dataclass

import numpy as np

from fedmq.shared import checks
from fedmq.shared.algorithms.regression import Derivatives, Design, Fit, maximised, standardised
from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep, Vector
from fedmq.shared.data.schema import Names
from fedmq.shared.errors import DataError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.tensors import Array


@dataclass(frozen=True)
class CoxStep(Design, TableStep):
    """The partial log-likelihood, score and information of this node's stratum at `beta`."""

    name = "cox"
    beta: Vector

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        rows, x = self.matrix(rows, gate)
        time, event = self.outcomes
        times, died = rows.numbers(time), rows.flags(event) == 1
        gate.require_cells(rows.patients[died].count(), "Its number of events", "Leave this node out")
        eta = x @ self.beta
        gate.require_spread(rows.patients.largest(eta), within_node=True)
        eta = np.maximum(eta - eta.max(initial=-np.inf), -600)
        distinct, when = np.unique(times, return_inverse=True)
        weighted = np.column_stack([np.ones(len(rows)), x]) * np.exp(eta)[:, None]
        at_time, dying = np.zeros((2, len(distinct), weighted.shape[1]))
        np.add.at(at_time, when, weighted)
        np.add.at(dying, when[died], weighted[died])
        # One term for each event: those at risk, less a growing share of those who have it at the same time.
        terms = np.sort(when[died])
        share = (np.arange(len(terms)) - np.searchsorted(terms, terms)) / np.bincount(terms)[terms]
        sums = at_time[::-1].cumsum(axis=0)[::-1][terms] - share[:, None] * dying[terms]
        means, inverse = sums[:, 1:] / sums[:, :1], 1 / sums[:, 0]
        exposure = np.bincount(terms, inverse, len(distinct)).cumsum()[when]
        exposure = exposure - died * np.bincount(terms, share * inverse, len(distinct))[when]
        return {
            "likelihood": np.array(eta[died].sum() - np.log(sums[:, 0]).sum()),
            "score": x[died].sum(axis=0) - means.sum(axis=0),
            "information": (x.T * (weighted[:, 0] * exposure)) @ x - means.T @ means,
        }


def cox(nodes: Nodes, time: str, event: str, features: Names, penalizer: float) -> Fit:
    checks.number("penalizer", penalizer, lambda value: 0 <= value < np.inf, "a number, 0 or more")
    model = standardised(nodes, [time, event], features, reserved={})
    if not model.terms or not model.outcome_mean:
        raise DataError("A Cox model needs at least one feature, and at least one event.")
    ridge = penalizer * model.rows  # on the standardised coefficients, as lifelines has it

    def evaluate(beta: Array) -> Derivatives:
        sums = nodes.sum(CoxStep(**vars(model.design), beta=beta))
        return Derivatives(
            likelihood=sums["likelihood"] - ridge * beta @ beta / 2,
            score=sums["score"] - ridge * beta,
            information=sums["information"] + ridge * np.eye(len(beta)),
        )

    beta, best = maximised(evaluate, np.zeros(len(model.terms)), model.terms, linear=False)
    return model.fit("cox", model.terms, np.diag(1 / model.design.scales), beta, np.linalg.inv(best.information))
