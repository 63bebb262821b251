"""A researcher's own algorithm: a plan whose methods are steps."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from fedmq.shared.errors import PlanError
from fedmq.shared.plans import loading, signatures
from fedmq.shared.plans.capture.assembly import capture
from fedmq.shared.plans.plan import Plan
from fedmq.shared.serde.messages import ANALYSIS
from fedmq.shared.text import is_name

_Method = TypeVar("_Method", bound=Callable[..., Any])
_KIND = "fedmq_step"


def summed(method: _Method) -> _Method:
    """Mark a method of an `Analysis` that runs on each node, and of which only the total over the nodes comes back.

    It returns a NumPy array, a number or a `Counter`, or a dict or a tuple of those, with the same keys and shapes at
    every node. That may be at most a million numbers. Each count of a Counter must meet the owners' min_cell.
    """
    return _marked(method, loading.SUMMED)


def column(method: _Method) -> _Method:
    """Mark a method of an `Analysis` that returns a number for each row. Those stay on the node, as a derived column.

    cohort = cohort.derive(error=nodes.residual(beta=beta))
    """
    return _marked(method, loading.COLUMN)


def _marked(method: _Method, kind: str) -> _Method:
    if not inspect.isfunction(method) or hasattr(method, _KIND):
        raise PlanError("A step is a plain method, with either @fedmq.summed or @fedmq.column right above it.")
    setattr(method, _KIND, kind)
    return method


class Analysis(Plan):
    """Your own algorithm: steps marked `@fedmq.summed` or `@fedmq.column`, which you call from plain Python.

    A step takes a `source`, as a plan's `data` does, and then its own arguments. It keeps nothing from call to call.
    Annotated class attributes are fields, as in any plan.

    Example:
        class Ridge(fedmq.Analysis):
            @fedmq.summed
            def gram(self, source, centre):
                x, y = source.arrays("y")
                x = x - centre
                return {"xx": x.T @ x, "xy": x.T @ y}

        nodes = cohort.analyse(Ridge())
        total = nodes.gram(centre=means)
    """

    framework: ClassVar[str] = ANALYSIS

    def source(self) -> str:
        return capture(self, steps_of(type(self)))


def steps_of(analysis: type[Analysis]) -> dict[str, str]:
    """The kind of each step, by its name."""
    members = inspect.getmembers_static(analysis, inspect.isfunction)
    steps = {name: getattr(member, _KIND) for name, member in members if hasattr(member, _KIND)}
    if not steps:
        raise PlanError(f"{analysis.__name__} has no step. Mark a method with @fedmq.summed or @fedmq.column.")
    for name in steps:
        if hasattr(Analysis, name) or not is_name(name):
            raise PlanError(f"A step cannot be named {name}. Give it another name, which begins with an ASCII letter.")
        kinds = [one.kind for one in signatures.of(getattr(analysis, name)).parameters.values()]
        if len(kinds) < 2 or inspect.Parameter.VAR_POSITIONAL in kinds:
            raise PlanError(f"The step {name} takes the rows and then named arguments, as in `(self, source, beta)`.")
    return steps
