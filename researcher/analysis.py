"""The researcher's handle on an `Analysis`: each of its steps is a method that runs it on the nodes."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fedmq.shared.algorithms import analysis
from fedmq.shared.algorithms.analysis import Call, OwnColumn, OwnStep
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.errors import ConfigError, ProtocolError
from fedmq.shared.plans import loading, signatures
from fedmq.shared.plans.analysis import Analysis, steps_of
from fedmq.shared.plans.plan import variable_values
from fedmq.shared.serde.messages import Setup
from fedmq.shared.text import listed, suggestion

_MAX_MIB = {loading.SUMMED: 64, loading.COLUMN: 1}  # of a call's arguments. A column's travel with every later request.


class Steps:
    """What `cohort.analyse` gives. A `@summed` step returns its total, and a `@column` step a value for `derive`."""

    def __init__(self, own: Analysis, setup: Setup, nodes: Nodes) -> None:
        self._class, self._setup, self._nodes = type(own), setup, nodes
        self._fields, self._kinds = variable_values(own), steps_of(type(own))
        self._columns = nodes.schema.common_columns()

    def __repr__(self) -> str:
        nodes = listed(dataset.node for dataset in self._nodes.schema.datasets)
        return f"<{self._class.__name__} on {nodes}, with the steps {listed(self._kinds)}>"

    def __dir__(self) -> list[str]:
        return list(self._kinds)

    def __getattr__(self, step: str) -> Callable[..., Any]:
        if step.startswith("_"):
            raise AttributeError(step)
        if step not in self._kinds:
            hint = suggestion(step, self._kinds)
            raise AttributeError(
                f"{self._class.__name__} has no step {step!r}.{hint} Its steps: {listed(self._kinds)}."
            )
        return partial(self._run, step)

    def _run(self, step: str, /, *arguments: object, **keywords: object) -> Any:
        call = self._call(step, self._by_name(step, arguments, keywords))
        if self._kinds[step] == loading.COLUMN:
            columns, preparation = tuple(one.name for one in self._columns), self._nodes.schema.datasets[0].preparation
            return OwnColumn(self._setup.source, step, columns, call, preparation)
        total = analysis.total(self._nodes, OwnStep(step, call))
        subject = f"{self._class.__name__}.{step}, of the analysis {self._setup.plan_hash[:12]}"
        self._nodes.note(subject, f"Its latest total: {_outline(total)}")
        return total

    def _by_name(self, step: str, arguments: tuple[object, ...], keywords: Mapping[str, object]) -> dict[str, object]:
        signature = signatures.of(getattr(self._class, step))
        names = [one.name for one in signature.parameters.values() if one.kind is one.POSITIONAL_OR_KEYWORD][2:]
        try:
            signature.bind(None, None, *arguments, **keywords)
            return dict(zip(names[: len(arguments)], arguments, strict=True)) | dict(keywords)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The step {step} takes {listed(names)} after its source: {error}.") from None

    def _call(self, step: str, arguments: Mapping[str, object]) -> bytes:
        try:
            call = Call(self._fields, self._columns, _plain(arguments)).encoded()
        except (ProtocolError, RecursionError) as error:
            raise ConfigError(
                f"The arguments of the step {step} must be arrays, numbers or text, also in lists and dicts. {error}"
            ) from None
        if len(call) > (most := _MAX_MIB[self._kinds[step]]) << 20:
            raise ConfigError(f"The arguments of the step {step} may take at most {most} MiB.")
        return call


def _plain(value: Any) -> Any:
    """pandas objects become their values, and an array of text a list."""
    if isinstance(value, pd.Series | pd.DataFrame | pd.Index):
        value = value.to_numpy()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OU":
        return value.tolist()
    if isinstance(value, dict) and not isinstance(value, Counter):
        return {key: _plain(inner) for key, inner in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _outline(total: object) -> str:
    with np.printoptions(threshold=20, precision=5):
        return f"{total!r:.2000}"
