"""Definitions written out row by row, for what no library at hand computes as R does."""

import numpy as np
import pandas as pd
from scipy import optimize, stats

Z = stats.norm.ppf(0.975)


class Cox:
    """The score residuals and each event's information at `beta`, with a loop over the risk sets."""

    def __init__(self, times, died, x, weights, strata, ties, beta):
        times, died, weights, strata = (np.asarray(part) for part in (times, died, weights, strata))
        risks, self.residuals, self.events = weights * np.exp(x @ np.asarray(beta)), np.zeros(x.shape), []
        for stratum, time in set(zip(strata[died == 1], times[died == 1], strict=True)):
            at_risk = (strata == stratum) & (times >= time)
            dying = at_risk & (times == time) & (died == 1)
            for number in range(count := dying.sum()):
                shares = risks * (at_risk - dying * (number / count if ties == "efron" else 0))
                shares, weight = shares / shares.sum(), weights[dying].mean()
                centred = x - shares @ x
                self.residuals += (dying * weights / count - weight * shares)[:, None] * centred
                self.events.append((time, dying * weights / count @ centred, weight * (centred.T * shares) @ centred))

    def robust_errors(self, clusters):
        totals = pd.DataFrame(self.residuals).groupby(np.asarray(clusters)).sum().to_numpy()
        return np.sqrt(((totals @ np.linalg.inv(sum(event[2] for event in self.events))) ** 2).sum(axis=0))

    def trend_test(self, function, columns):
        """The score test of further terms, which are these columns times a function of time."""
        score, information = 0, 0
        for time, own_score, own_information in self.events:
            spread = np.hstack([eye := np.eye(len(own_score)), function(time) * eye[:, columns]])
            score, information = score + own_score @ spread, information + spread.T @ own_information @ spread
        return score @ np.linalg.solve(information, score)


def incidence(times, kinds, weights, cause, by):
    """The Aalen-Johansen estimate at one time, and its error from the derivative by each row's weight."""
    times, kinds, weights = (np.asarray(part, float) for part in (times, kinds, weights))

    def estimate(weights):
        total, survival = 0.0, 1.0
        for time in np.unique(times[(kinds > 0) & (times <= by)]):
            hazards = (times == time) * weights / weights[times >= time].sum()
            total, survival = (
                total + survival * hazards[kinds == cause].sum(),
                survival * (1 - hazards[kinds > 0].sum()),
            )
        return total

    cells = pd.Series(weights**2).groupby([times, kinds])
    slopes = [
        estimate(weights + 1e-20j * (np.arange(len(times)) == rows[0])).imag / 1e-20 for rows in cells.indices.values()
    ]
    return estimate(weights), np.sqrt(np.square(slopes) @ cells.sum())


def reml(y, x, groups):
    """The coefficients, their errors, both variances and the restricted log-likelihood, by each group's own matrix."""
    z = np.column_stack([x, y])
    parts, freedom = (
        [z[rows] for rows in pd.Series(y).groupby(np.asarray(groups)).indices.values()],
        len(z) - x.shape[1],
    )

    def fitted(log_ratio):
        matrices = [np.eye(len(part)) + np.exp(log_ratio) for part in parts]
        gram = sum(part.T @ np.linalg.solve(matrix, part) for part, matrix in zip(parts, matrices, strict=True))
        beta = np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
        variance = (gram[-1, -1] - beta @ gram[:-1, -1]) / freedom
        determinants = sum(np.linalg.slogdet(matrix)[1] for matrix in (*matrices, gram[:-1, :-1]))
        likelihood = -(determinants + freedom * (1 + np.log(2 * np.pi * variance))) / 2
        errors = np.sqrt(variance * np.diag(np.linalg.inv(gram[:-1, :-1])))
        return [*beta, *errors, variance * np.exp(log_ratio), variance, likelihood]

    return fitted(optimize.brentq(lambda at: fitted(at + 1e-3)[-1] - fitted(at - 1e-3)[-1], -4, 2, xtol=1e-7))


def delong(truth, scores):
    truth, scores = np.asarray(truth) == 1, np.asarray(scores)
    wins = (np.sign(scores[truth][:, None] - scores[~truth]) + 1) / 2
    margin = Z * np.sqrt(sum(wins.mean(axis=axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1)))
    return wins.mean() - margin, wins.mean() + margin


def concordance(times, died, risks, strata):
    """Harrell's C over the pairs within a stratum, and the margin of its interval."""
    times, died, risks = (np.asarray(part) for part in (times, died, risks))
    strata = np.broadcast_to(np.asarray(strata), len(times))
    later = (times[:, None] < times) | ((times[:, None] == times) & (died == 0))
    pairs = (died == 1)[:, None] & later & (strata[:, None] == strata)
    wins = pairs * (np.sign(risks[:, None] - risks) + 1) / 2
    value = wins.sum() / pairs.sum()
    excess = wins - value * pairs
    return value, Z * np.sqrt((((excess.sum(axis=0) + excess.sum(axis=1)) / pairs.sum()) ** 2).sum())
