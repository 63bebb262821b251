"""An experiment's arguments: checked once, stored with the run, and compared when the run is continued."""

import copy
import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.training import aggregators, best, schedules
from fedmq.researcher.training.aggregators import Aggregator
from fedmq.researcher.training.options import DP, Secure, TopK, as_compression, as_privacy, as_secure
from fedmq.researcher.training.schedules import Schedule
from fedmq.shared import checks
from fedmq.shared.algorithms import metrics
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import ConfigError, OptimizerError
from fedmq.shared.optim.wrappers import is_pipeline
from fedmq.shared.plans import signatures
from fedmq.shared.plans.plan import Plan, overrides
from fedmq.shared.serde.messages import PRECISIONS, Train
from fedmq.shared.text import listed, plain

if TYPE_CHECKING:
    from fedmq.shared.algorithms.preprocessor import Preprocessor
    from fedmq.shared.optim.pipeline import Optimizer

_AGGREGATORS = {
    kind.__name__: kind
    for kind in (aggregators.Mean, aggregators.FedNova, aggregators.Median, aggregators.TrimmedMean, aggregators.Krum)
}
_SCHEDULES = {kind.__name__: kind for kind in (schedules.Sync, schedules.Cyclic, schedules.Buffered)}
_OPTIONS: dict[str, type] = {"secure": Secure, "dp": DP, "compression": TopK}
_GRACE_SECONDS = 10  # for which a validation waits for more nodes than its quorum
# How long to wait, and for how many, is no part of what an experiment is.
_MAY_CHANGE = ("schedule.quorum", "schedule.timeout", "secure.threshold")
_MAY_COME_LATE = (
    "positive",
    "keep_every",
    "server_optimizer.attributes",
)  # A run that was stored without one takes it.
METRICS_BY_NAME = 'Metrics are given by name, as in "auc" or ["auc", "f1"]'
_PASS_SERVER = "Pass this run's own to resume, as `server_optimizer=`."


@dataclass(frozen=True)
class Settings:
    epochs: int | None
    steps: int | None
    batch_size: int | None
    aggregator: Aggregator
    server_optimizer: "Optimizer | None"
    scaffold: bool
    schedule: Schedule
    holdout: float
    group: str | None
    validate: tuple[str, ...]
    keep_best: str | None
    seed: int
    preprocess: "Preprocessor | None" = None
    secure: Secure | None = None
    dp: DP | None = None
    compression: str | TopK | None = None
    positive: Label | None = None
    accumulate: int = 1
    clip_norm: float | None = None
    precision: str | None = None
    keep_every: int | None = None

    @classmethod
    def of(cls, **given: Any) -> "Settings":
        """From the arguments as a user writes them. It has its own copy of each that could change."""
        plain = {
            "epochs": 1 if given["epochs"] is None and given["steps"] is None else given["epochs"],
            "aggregator": copy.deepcopy(given["aggregator"]),
            "server_optimizer": own_copy(given["server_optimizer"]),
            "validate": checks.words(given["validate"] or (), METRICS_BY_NAME),
            "preprocess": copy.deepcopy(given["preprocess"]),
            "secure": as_secure(given["secure"]),
            "positive": plain_label(given["positive"]),
        }
        return cls(**given | plain)

    def __post_init__(self) -> None:
        for name in ("epochs", "steps", "batch_size", "keep_every"):
            checks.count(name, getattr(self, name), optional=True)
        checks.count("accumulate", self.accumulate)
        checks.number("clip_norm", self.clip_norm, lambda norm: 0 < norm < math.inf, "above 0", optional=True)
        if self.precision not in (None, *PRECISIONS):
            raise ConfigError(f'precision must be "bf16", "fp16" or None, not {self.precision!r}.')
        checks.count("seed", self.seed, least=0)
        object.__setattr__(self, "seed", int(self.seed))
        checks.number("holdout", self.holdout, lambda share: 0 <= share < 1, "a share: at least 0 and below 1")
        if self.epochs and self.steps:
            raise ConfigError("Give epochs or steps, not both.")
        for name, kind, example in (
            ("aggregator", Aggregator, "fedmq.Mean()"),
            ("schedule", Schedule, "fedmq.Sync()"),
            ("group", str | None, "the name of a column"),
            ("keep_best", str | None, '"auc"'),
            ("positive", Label | None, '"case"'),
            ("scaffold", bool, "True"),
            ("dp", DP | None, "fedmq.DP(epsilon=3, delta=1e-5, rounds=20)"),
        ):
            if not isinstance(getattr(self, name), kind):
                raise ConfigError(f"{name} must be something like {example}, not {getattr(self, name)!r}.")
        if self.server_optimizer is not None and not is_pipeline(self.server_optimizer):
            raise OptimizerError(f"server_optimizer must be a fedmq.optim.Optimizer, not {self.server_optimizer!r}.")
        if (self.validate or self.keep_best) and not self.holdout:
            raise ConfigError("validate and keep_best measure the held-out rows, so they need a holdout, such as 0.2.")
        object.__setattr__(self, "keep_best", self.keep_best and best.spelled(self.keep_best))
        if self.preprocess is not None:
            _check_preprocessor(self.preprocess)
        as_compression(self.compression)
        options = {
            type(self.aggregator).__name__: type(self.aggregator) is not aggregators.Mean,
            type(self.schedule).__name__: not isinstance(self.schedule, schedules.Sync),
            "TopK": isinstance(self.compression, TopK),
        }
        if self.secure and (needy := [name for name, needs_updates in options.items() if needs_updates]):
            raise ConfigError(f"{needy[0]} needs each node's own update, which secure aggregation hides.")

    @property
    def command(self) -> Train:
        return Train(
            epochs=None if self.steps else int(self.epochs or 1),
            steps=int(self.steps) if self.steps else None,
            privacy=as_privacy(self.dp) if self.dp else None,
            compression=as_compression(self.compression),
            accumulate=None if self.dp or self.accumulate == 1 else int(self.accumulate),
            clip_norm=self.clip_norm and float(self.clip_norm),
            precision=self.precision,
        )

    @property
    def batch_rows(self) -> int | None:
        """DP-SGD works row by row anyway, so for it the batches that are accumulated are one."""
        return self.batch_size and int(self.batch_size * (self.accumulate if self.dp else 1))

    @property
    def wait(self) -> WaitPolicy:
        """In a round. Whoever names a threshold and a timeout means to go on with that many."""
        own, threshold = self.schedule.wait, self.secure.threshold if self.secure else None
        return dataclasses.replace(own, quorum=own.quorum or threshold) if own.timeout else own

    @property
    def has_quorum(self) -> bool:
        return self.wait.quorum is not None

    @property
    def validation_wait(self) -> WaitPolicy:
        return self.wait if self.wait.timeout else dataclasses.replace(self.wait, grace=_GRACE_SECONDS)

    @property
    def wait_for_all(self) -> WaitPolicy:
        """Outside a round, a result without some node would be wrong. A timeout holds only where it means to raise."""
        return self.wait if self.wait.quorum is None else WaitPolicy()

    @property
    def best_by(self) -> tuple[str, int] | None:
        """The metric that picks the best round, and 1 if more of it is better, else -1."""
        return best.direction(self.keep_best) if self.keep_best else None

    @property
    def validated(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.validate, *(self.best_by or ())[:1]]))

    def describe(self) -> dict[str, Any]:
        """As JSON would give it back."""
        described = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        described |= {name: described_rule(described[name]) for name in ("aggregator", "schedule")}
        described["server_optimizer"] = self.server_optimizer and described_optimizer(self.server_optimizer)
        described["preprocess"] = self.preprocess and self.preprocess.__getstate__()
        described |= {name: vars(described[name]) for name in _OPTIONS if dataclasses.is_dataclass(described[name])}
        return as_json(described)

    @classmethod
    def restore(
        cls, described: Mapping[str, Any], aggregator: Aggregator | None, server: "Optimizer | None"
    ) -> "Settings":
        settings: dict[str, Any] = dict(described, validate=tuple(described["validate"]))
        kind, own = _split(settings["aggregator"])
        if aggregator is None and kind not in _AGGREGATORS:
            raise ConfigError(f"This run uses your {kind} aggregator. Pass one to resume as `aggregator=`.")
        settings["aggregator"] = aggregator or _AGGREGATORS[kind](**own)
        kind, own = _split(settings["schedule"])
        settings["schedule"] = _SCHEDULES[kind](**own)
        settings["server_optimizer"] = server or _server_optimizer(described["server_optimizer"])
        if settings["preprocess"]:
            settings["preprocess"] = restored_preprocessor(settings["preprocess"])
        settings |= {
            name: kind(**settings[name]) for name, kind in _OPTIONS.items() if isinstance(settings[name], dict)
        }
        restored = cls(**settings)
        if changes := differences(described["aggregator"], restored.describe()["aggregator"], "aggregator."):
            raise ConfigError(f"That is not this run's aggregator: {'; '.join(changes)}.")
        stored, given = ({"server_optimizer": one["server_optimizer"]} for one in (described, restored.describe()))
        if changes := differences(stored, given):
            raise ConfigError(f"{'; '.join(changes)}. {_PASS_SERVER}")
        return restored

    @classmethod
    def without_plugins(cls, described: Mapping[str, Any]) -> "Settings":
        """For a run that will not train, and so needs neither its aggregator nor its server's optimizer."""
        plain = {"aggregator": described_rule(aggregators.Mean()), "server_optimizer": None}
        return cls.restore({**described, **plain}, None, None)


def described_rule(rule: Aggregator | Schedule) -> dict[str, object]:
    arguments = signatures.of(type(rule).__init__).parameters  # and not what it keeps count of
    own = {key: value for key, value in vars(rule).items() if key.lstrip("_") in arguments and _is_plain(value)}
    builtin = type(rule) in (*_AGGREGATORS.values(), *_SCHEDULES.values())
    return {"kind": ("" if builtin else "own ") + type(rule).__name__} | own


def described_optimizer(given: Any) -> dict[str, object]:
    from fedmq.shared.optim.pipeline import as_optimizer, configuration, own_settings

    optimizer = as_optimizer(given)
    return as_json(configuration(optimizer) | {"attributes": own_settings(optimizer)})


def own_copy(optimizer: "Optimizer | None") -> "Optimizer | None":
    if not is_pipeline(optimizer):
        return optimizer
    from fedmq.shared.optim.pipeline import as_optimizer, copied

    return copied(as_optimizer(optimizer))


def plain_label(label: Label | None) -> Label | None:
    """A label from a NumPy array, such as `model.classes_`, as a plain one."""
    return label.item() if label is not None and hasattr(label, "item") else label


def spelled(value: object) -> str:
    """A stored setting, for people to read."""
    if not isinstance(value, dict):
        return plain(value)
    shown = {key: item for key, item in value.items() if key not in ("kind", "order") and item not in (None, [])}
    if kind := value.get("kind"):
        return f"{kind} ({plain(shown)})" if shown else str(kind)
    return plain(shown) if shown else "yes"


def _server_optimizer(config: Mapping[str, Any] | None) -> "Optimizer | None":
    if not config:
        return None
    from fedmq.shared.optim.pipeline import from_state

    try:
        return from_state({"config": config})
    except OptimizerError as error:
        raise ConfigError(f"{error} {_PASS_SERVER}") from None


def restored_preprocessor(state: Mapping[str, object]) -> "Preprocessor":
    from fedmq.shared.algorithms import preprocessor  # It needs pandas, which a run otherwise does without.

    return preprocessor.restored(state)


def _check_preprocessor(given: object) -> None:
    from fedmq.shared.algorithms.preprocessor import Preprocessor

    if not isinstance(given, Preprocessor):
        raise ConfigError(f"preprocess must be a fedmq.Preprocessor, not {given!r}.")


def check_metrics(names: tuple[str, ...], plan: Plan) -> None:
    own = [name for name in names if name not in metrics.BUILT_IN]
    if own and not (plan.framework == "torch" and overrides(plan, "metrics")):
        raise ConfigError(
            f"{listed(own)} is not a metric, and the plan has none of its own. Choose from {listed(metrics.BUILT_IN)}."
        )


def as_json(tree: object) -> Any:
    return json.loads(json.dumps(tree, default=lambda value: value.item() if hasattr(value, "item") else repr(value)))


def differences(stored: Mapping[str, object], given: Mapping[str, object], prefix: str = "") -> list[str]:
    found = []
    for key in dict.fromkeys([*stored, *given]):
        old, new = stored.get(key), given.get(key)
        if isinstance(old, dict) and isinstance(new, dict) and old.get("kind") == new.get("kind"):
            found += differences(old, new, "" if key == "settings" else f"{prefix}{key}.")
        elif prefix + key in _MAY_CHANGE or (prefix + key in _MAY_COME_LATE and old is None):
            continue
        elif repr(old) != repr(new) and old != new:
            found.append(f"{prefix}{key} was {old!r} and is now {new!r}")
    return found


def _split(described: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    return described["kind"], {key: value for key, value in described.items() if key != "kind"}


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str) or getattr(value, "shape", None) == ()
