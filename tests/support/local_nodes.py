"""Nodes in this process, with the real gate and no masks, for testing many cases of an algorithm quickly."""

import dataclasses

import numpy as np

from fedmq import Policy
from fedmq.shared.algorithms import running
from fedmq.shared.algorithms.step import Nodes, added
from fedmq.shared.data.schema import NodeDataset, Schema
from fedmq.shared.privacy.gate import Gate


class LocalNodes(Nodes):
    """`sites` are what each node gives to a step. They are named "0", "1" and so on."""

    def __init__(self, sites, secure, **rules):
        self._sites, self._thresholds = sites, dataclasses.replace(Policy(), **rules).thresholds
        self.schema = Schema([NodeDataset(str(number), "data", 0, {}) for number in range(len(sites))])
        self.is_secure = self.pools_counts = secure

    def in_the_clear(self):
        return None if self.is_secure else self

    def each(self):
        rules = {"min_rows": self._thresholds.min_rows, "min_cell": self._thresholds.min_cell}
        return {str(number): LocalNodes([site], False, **rules) for number, site in enumerate(self._sites)}

    def note(self, call, result):
        """They belong to no study."""

    def parts(self, step):
        pooled = np.zeros(0, np.int64) if self.is_secure else None
        while True:
            outcomes = {
                (str(number),): running.run(
                    step, site, Gate(self._thresholds, pooled=pooled, leads=not (self.is_secure and number))
                )
                for number, site in enumerate(self._sites)
            }
            if not any(outcome.in_doubt for outcome in outcomes.values()):
                parts = {nodes: outcome.sums for nodes, outcome in outcomes.items()}
                return {sum(parts, ()): added(parts)} if self.is_secure else parts
            pooled = np.append(pooled, sum(outcome.declared for outcome in outcomes.values()))
