"""The arguments of `cohort.boost`, checked before any node is asked, and the objective that they mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fedmq.shared import checks
from fedmq.shared.algorithms import forest
from fedmq.shared.algorithms.coding import event_last
from fedmq.shared.algorithms.factors import Factor
from fedmq.shared.algorithms.formula import Formula
from fedmq.shared.algorithms.learned import Family
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.data.schema import Schema
from fedmq.shared.data.spelling import Label, Spelled, name_key
from fedmq.shared.data.table import BOOLEAN
from fedmq.shared.errors import ConfigError, DataError, PolicyError
from fedmq.shared.text import listed

MAX_TREES = 10_000
OBJECTIVES: dict[Family, tuple[str, str]] = {  # its name here, and in XGBoost
    "binomial": ("binary", "binary:logistic"),
    "multinomial": ("multiclass", "multi:softprob"),
    "gaussian": ("regression", "reg:squarederror"),
    "poisson": ("poisson", "count:poisson"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    target: str
    features: Sequence[str]
    trees: int
    depth: int
    rate: float
    bins: int
    min_leaf: int
    objective: str | None
    weights: str | None
    categorical: Sequence[str]
    holdout: float
    patience: int
    l2: float
    positive: Label | None

    def __post_init__(self) -> None:
        limits = {"trees": (1, MAX_TREES), "depth": (1, forest.MAX_DEPTH), "bins": (2, forest.MAX_BINS)}
        for name, (least, most) in (limits | {"min_leaf": (1, 10**9), "patience": (1, MAX_TREES)}).items():
            allowed = range(least, most + 1)
            checks.number(name, vars(self)[name], allowed.__contains__, f"a whole number from {least} to {most:,}")
            object.__setattr__(self, name, int(vars(self)[name]))
        checks.number("rate", self.rate, lambda rate: 0 < rate <= 1, "above 0, and at most 1")
        checks.number("holdout", self.holdout, lambda share: 0 <= share < 1, "a share from 0 to below 1")
        checks.number("l2", self.l2, lambda l2: 0 <= l2 < math.inf, "0 or more")
        if self.objective is not None and not self.family:
            known = listed(repr(own) for own, _ in OBJECTIVES.values())
            raise ConfigError(f"objective must be one of {known}, not {self.objective!r}.")
        if not 0 < len(self.features) <= forest.MAX_FEATURES:
            raise ConfigError(f"Trees take from 1 to {forest.MAX_FEATURES:,} features.")
        if others := [name for name in self.categorical if name_key(name) not in map(name_key, self.features)]:
            raise ConfigError(f"`categorical` has {listed(map(repr, others))}, which is not among the features.")

    @property
    def family(self) -> Family | None:
        return next((family for family, names in OBJECTIVES.items() if self.objective in (family, *names)), None)

    @property
    def needs(self) -> list[str]:
        """The columns in which a row must have a value."""
        return [name for name in (self.target, self.weights) if name is not None]

    @property
    def of_a_tree(self) -> list[float]:
        """Those that decide the next tree, given the earlier ones."""
        return list(map(float, (self.depth, self.rate, self.min_leaf, self.l2, self.holdout)))

    def is_categorical(self, name: str, schema: Schema) -> bool:
        is_named = name in Spelled(dict.fromkeys(self.categorical)) and schema.types(name) != {BOOLEAN}
        return is_named or not schema.is_numeric(name)

    def require_fitting(self, nodes: Nodes) -> None:
        nodes.schema.require(self.target, *self.needs)
        nodes.schema.require_numeric(*self.needs[1:])
        Formula.of_features(self.target, self.features).require_fitting(nodes.schema, ())
        if not nodes.is_secure:
            least = max(2, *(dataset.min_secure_nodes for dataset in nodes.schema.datasets))
            is_enough = len(nodes.schema.datasets) >= least
            remedy = "Leave out secure=False" if is_enough else f"That takes at least {least} nodes (min_secure_nodes)"
            raise PolicyError(
                f"A tree's histograms have cells of single patients, so they leave only in a secure sum. {remedy}."
            )
        if not nodes.pools_counts:
            raise PolicyError(
                "A leaf must have enough patients over all nodes together, and these nodes do not pool their counts. "
                "Leave out those whose owners set secure_thresholds, and have owners derive what differs by node, with "
                "`fedmq node dataset update NAME --derive`."
            )


def outcome_of(options: Options, family: Family | None, classes: Sequence[Label] | None) -> tuple[Family, Factor]:
    """Without a `family`, it follows from the target's `classes`."""
    target, positive = options.target, options.positive
    if classes is not None and len(classes) < 2:
        raise DataError(f"{target!r} has one value in all rows, so there is nothing to model.")
    if not family:
        assert classes
        if len(classes) > 2 and not isinstance(classes[0], str):
            raise ConfigError(
                f"{target!r} has the values {listed(classes)}, which could be classes, counts or amounts. Say which, "
                'with objective="multiclass", "poisson" or "regression".'
            )
        family = "binomial" if len(classes) == 2 else "multinomial"
    if family == "binomial":
        assert classes
        if len(classes) > 2:
            raise DataError(f'{target!r} has {len(classes)} values. Pass objective="multiclass", or `derive` two.')
        is_ordered = positive is None and not isinstance(classes[0], str)
        classes = classes if is_ordered else event_last(target, classes, positive)
    elif positive is not None:
        raise ConfigError("`positive` names the event of a binary target. Leave it out.")
    return family, Factor(target, target, levels=classes)
