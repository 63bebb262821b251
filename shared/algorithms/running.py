"""A node's side of any step: finding it by its name, and running it behind the gate."""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

import numpy as np
import pydantic

from fedmq.shared import algorithms
from fedmq.shared.algorithms.step import Step
from fedmq.shared.errors import ProtocolError
from fedmq.shared.privacy.gate import Gate, NeedsTotals, Outcome
from fedmq.shared.serde.tensors import Array

_Input = TypeVar("_Input")


def rebuilt(kind: type[Step[_Input]], name: str, arguments: object) -> Step[_Input]:
    """The step of that name, which must be of the `kind` that this worker runs. Its arguments have their types."""
    step, builder = known_steps().get(name, (object, None))
    if not builder or not issubclass(step, kind):
        raise ProtocolError("This node does not know that step. Its owner must upgrade fedmq.")
    try:
        return builder.validate_python(arguments)
    except pydantic.ValidationError:
        raise ProtocolError(f"The step {name} has malformed arguments.") from None


def run(step: Step[_Input], rows: _Input, gate: Gate) -> Outcome:
    try:
        with np.errstate(all="ignore"):
            sums = {name: _as_summand(value) for name, value in step.sums(rows, gate).items()}
    except NeedsTotals:
        return Outcome(None, gate.declared, in_doubt=True)
    return Outcome(sums, gate.declared, gate.in_doubt)


def _as_summand(value: Array) -> Array:
    array = np.asarray(value)
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)


@cache
def known_steps() -> dict[str, tuple[type, pydantic.TypeAdapter[Any]]]:
    """Those in every file of this folder, so that a new one needs no entry anywhere else."""
    for module in pkgutil.iter_modules(algorithms.__path__):
        importlib.import_module(f"{algorithms.__name__}.{module.name}")
    return {
        vars(step)["name"]: (step, pydantic.TypeAdapter(step)) for step in _subclasses(Step) if "name" in vars(step)
    }


def _subclasses(parent: type[object]) -> Iterator[type]:
    for child in parent.__subclasses__():
        yield child
        yield from _subclasses(child)
