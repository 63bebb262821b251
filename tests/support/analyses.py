"""Researchers' own algorithms."""

from collections import Counter

import numpy as np

import fedmq


class Least(fedmq.Analysis):
    target: str = "value"
    features: tuple[str, ...] = ("a", "b", "c")

    @fedmq.summed
    def gram(self, source, centre=0.0):
        x, y = source.arrays(self.target, self.features)
        x = x - centre
        return {"xx": x.T @ x, "xy": x.T @ y, "rows": len(y)}

    @fedmq.summed
    def tally(self, source, columns):
        frame = source.frame()
        return Counter(frame[columns] if isinstance(columns, str) else map(tuple, frame[columns].to_numpy()))

    @fedmq.column
    def residual(self, source, beta):
        x, y = source.arrays(self.target, self.features)
        return y - x @ beta


def solved(total):
    return np.linalg.solve(total["xx"], total["xy"])
