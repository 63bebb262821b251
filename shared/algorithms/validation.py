"""Measuring a built-in model, by the same steps that measure a plan's."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from scipy.special import log_softmax

from fedmq.shared import checks
from fedmq.shared.algorithms import built_in, evaluation, metrics, running
from fedmq.shared.algorithms.built_in import BuiltIn
from fedmq.shared.algorithms.evaluation import Evaluation
from fedmq.shared.algorithms.factors import columns_of, plain, require_not_few, with_values
from fedmq.shared.algorithms.forest import Forest
from fedmq.shared.algorithms.groups import ONE_GROUP, CountRows
from fedmq.shared.algorithms.metrics import Family, Predictions
from fedmq.shared.algorithms.plan_step import Measured, PlanLabels, PlanStep
from fedmq.shared.algorithms.predictions import Predictor
from fedmq.shared.algorithms.rows import Patients, Rows
from fedmq.shared.algorithms.step import Nodes, Step, Summable, Sums, TableStep
from fedmq.shared.algorithms.timeline import kinds_of, times_of
from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.data.spelling import Label, Spelled
from fedmq.shared.errors import ConfigError, DataError, ProtocolError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.messages import Change, Derivation, Labels, Preparation, Side
from fedmq.shared.text import listed, shortened, suggestion

NOT_CONNECTED = "This copy of the model is not connected to the nodes. Fit it again, or pass `on`."
_USUAL = {
    "binomial": ("auc", "brier"),
    "gaussian": ("mse",),
    "poisson": ("mse",),
    "cox": ("c_index",),
    "multinomial": ("accuracy", "auc"),
}
_FAMILIES = {
    "binomial": (Family.MEAN, *metrics.OF_CLASSES),
    "multinomial": (Family.MEAN, Family.CORRECT, Family.CONFUSION, Family.RANKS, Family.CHANCES),
    "gaussian": (Family.ERRORS,),
    "poisson": (Family.ERRORS,),
    "cox": (Family.PAIRS,),
}


@dataclass(frozen=True)
class _Scores:
    """A model's `PlanRows`."""

    patients: Patients
    found: Measured
    side = Side.EVERY
    text_targets = ()

    def measured(self, metrics: Sequence[str]) -> Measured:
        return self.found

    def labels(self) -> PlanLabels:
        raise ProtocolError("A built-in model has no labels to tell.")


@dataclass(frozen=True)
class Scored(TableStep):
    """A `step` that would measure a plan's model, on the predictions of this `model`, which is in JSON."""

    name = "validation"
    model: str
    step: str
    arguments: Mapping[str, Any]

    @property
    def by_site(self) -> bool:
        return built_in.restored(self.model).by_site

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        model, step = built_in.restored(self.model), running.rebuilt(PlanStep, self.step, self.arguments)
        has_two = model.family == "multinomial" or len(model.outcome.levels or (0, 1)) == 2
        is_sound = has_two and bool(model.time) == (model.family == "cox")
        require(is_sound and {*getattr(step, "metrics", ["none"])} <= {*_suitable(model)}, "A validation is malformed.")
        rows = rows.remembered(
            "outcomes", self.model, lambda: rows.present(*columns_of([model.outcome, *plain(model.time)]))
        )
        _require_known_labels(model, rows, gate)
        model.require_broad(rows, gate)
        kept, undefined = rows.remembered("defined", "", lambda: with_values(rows, [model.outcome]))
        require_not_few(undefined, rows, gate)
        scores = rows.remembered("scores", "", lambda: _scores(model, kept))
        if found := scores.found.predictions:  # The researcher chose the coefficients, and may have made the outcome.
            made = [
                *found.matrix.T,
                *([found.targets] if found.targets.ndim == 1 and model.outcome.is_made(rows) else []),
            ]
            classes = np.array([scores.patients.magnitudes(values) for values in made])
            gate.require_even(classes, "the model's predictions or its outcome", "Leave out an extreme feature")
            if not rows.any_expression and not isinstance(model, Forest):
                _require_no_sharp_edge(getattr(step, "metrics", ()), found, scores.patients, gate)
        return step.sums(scores, gate)


def _require_known_labels(model: BuiltIn, rows: Rows, gate: Gate) -> None:
    """Or the metrics would be of only some of the patients."""
    for column, has_unknown in rows.remembered("unknown labels", "", lambda: model.unknown_labels(rows)).items():
        gate.require(
            has_unknown,
            np.logical_not,
            f"Some rows have a label of {column!r} that the model has not met, so it cannot be measured on them. "
            "Leave them out with `where`.",
        )


def _require_no_sharp_edge(names: Sequence[str], found: Predictions, patients: Patients, gate: Gate) -> None:
    """A loss and an absolute error bend where the coefficients say, and so add up the values of those beyond."""
    if "mae" in names:
        sides = patients.by_cell((found.scores > found.targets).astype(np.int64), 2)
        gate.require_cells(sides, "The set of rows above or below their prediction", "Leave out mae")
    if "loss" in names:
        margins = found.matrix if found.outputs > 1 else np.column_stack([np.zeros(len(found.scores)), found.scores])
        log_chances = list(log_softmax(margins, axis=1).T)
        for log_weights in (*log_chances, *map(sum, itertools.combinations(log_chances, 2))):
            gate.require_spread(patients.largest(np.asarray(log_weights)))


def _scores(model: BuiltIn, rows: Rows) -> _Scores:
    linear = model.linear(rows)
    known = np.isfinite(linear if linear.ndim == 1 else linear.sum(axis=1))
    rows, linear = rows[known], linear[known]
    if model.family in ("gaussian", "poisson"):
        return _Scores(rows.patients, Measured(Predictions(model.response(linear), model.outcome.values(rows)), {}))
    events = kinds_of(rows, model.outcome)
    if (events < 0).any():
        raise DataError(f"{model.outcome.name!r} has a label here that the model does not know.")
    if model.time:
        targets = np.column_stack([times_of(rows, model.time), events])
        return _Scores(rows.patients, Measured(Predictions(linear, targets), {}))
    if model.family == "multinomial":
        loss = -log_softmax(linear, axis=1)[np.arange(len(rows)), events].sum()
    else:
        loss = np.logaddexp(0, np.where(events, -linear, linear)).sum()
    return _Scores(rows.patients, Measured(Predictions(linear, events), {"loss": (loss, len(rows))}))


class _Scoring(Nodes):
    """The same nodes, for the steps that measure a model."""

    def __init__(self, nodes: Nodes, model: str) -> None:
        self._nodes, self._model = nodes, model
        self.schema, self.is_secure, self.pools_counts = nodes.schema, nodes.is_secure, nodes.pools_counts

    def parts(self, step: Step[Any]) -> Mapping[tuple[str, ...], Sums]:
        return self._nodes.parts(Scored(self._model, step.name, asdict(step)))  # type: ignore[call-overload]

    def in_the_clear(self) -> Nodes | None:
        clear = self._nodes.in_the_clear()
        return clear and _Scoring(clear, self._model)

    def each(self) -> Mapping[str, Nodes]:
        return {node: _Scoring(alone, self._model) for node, alone in self._nodes.each().items()}

    def note(self, call: str, result: object) -> None:
        self._nodes.note(call, result)


def _suitable(model: BuiltIn) -> list[str]:
    return metrics.among(metrics.BUILT_IN, *_FAMILIES.get(model.family, ()))


def columns(model: BuiltIn) -> list[str]:
    return list(dict.fromkeys([*model.columns, *columns_of([model.outcome, *plain(model.time)])]))


def nodes_for(
    model: BuiltIn, fitted_on: Preparation, own: Nodes | None, on: object, secure: bool | None, timeout: float | None
) -> Nodes:
    """Those of the cohort `on`, or else the model's `own`, if it is still connected to them."""
    if isinstance(on, Summable):
        nodes = on.summing(secure, timeout, columns(model))
    elif on is not None or secure is not None or timeout is not None:
        raise ConfigError("`on` must be a cohort. With `secure` or `timeout`, it must be given.")
    elif own:
        nodes = own
    else:
        raise ConfigError(NOT_CONNECTED)
    require_derived_alike(columns(model), fitted_on, nodes.schema.datasets)
    return nodes


def evaluate(nodes: Nodes, model: BuiltIn, given: object, positive: Label | None) -> Evaluation:
    """`given` are the names of the metrics."""
    names = checks.words(given, 'Metrics are given by name, as in "auc"')
    if not (suitable := _suitable(model)):
        raise ConfigError(f"A model of {model.family} has no outcome, so there is nothing to measure it by.")
    if unsuitable := [name for name in names if name not in suitable]:
        hint = suggestion(unsuitable[0], suitable)
        raise ConfigError(
            f"{unsuitable[0]!r} is no metric of a {model.family} model.{hint} Choose from {listed(suitable, 20)}."
        )
    nodes.schema.require(*columns(model))
    require_known_nodes(model, [dataset.node for dataset in nodes.schema.datasets])
    everyone = int(nodes.sum(CountRows(ONE_GROUP))["rows"][0])
    scoring = _Scoring((nodes.in_the_clear() or nodes) if model.by_site else nodes, model.as_json())
    labels = Labels(classes=tuple(model.outcome.levels or (0, 1)))
    event = labels.classes[1] if positive is None else positive
    found = evaluation.evaluate(scoring, scoring.in_the_clear(), names or _USUAL[model.family], labels, event)
    return replace(found, dropped=everyone - sum(found.rows.values()))


def require_derived_alike(needed: Sequence[str], fitted_on: Preparation, used_on: Sequence[NodeDataset]) -> None:
    """A column that was derived for the fit may have a namesake in the datasets, in another unit."""

    def derived(preparation: Preparation) -> Spelled[Change]:
        return Spelled({one.name: one for one in preparation.changes if isinstance(one, Derivation)})

    then = derived(fitted_on)
    for dataset, name in itertools.product(used_on[:1], needed):
        if name in then and name not in derived(dataset.preparation):
            as_it_is = f" If it is right as it is, say so: `derive({name}={name!r})`." if name in dataset.types else ""
            raise DataError(
                f"This was made on a cohort with {shortened(str(then[name]))}, and this one does not derive that "
                f"column. Derive it here in the same way.{as_it_is}"
            )


def require_known_nodes(model: BuiltIn, nodes: Sequence[str]) -> None:
    for factor in model.design.factors if isinstance(model, Predictor) else ():
        if factor.column is None and (unknown := [node for node in nodes if node not in (factor.levels or ())]):
            raise DataError(
                f"The model has a term for each of its own nodes, and none for {listed(unknown)}. Use `mixed`."
            )
