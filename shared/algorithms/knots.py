"""Where a formula's splines have their knots: as given, or at quantiles of the rows that the model is fitted on."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from fedmq.shared.algorithms import splines
from fedmq.shared.algorithms.design import DesignMoments, Model
from fedmq.shared.algorithms.factors import Design, Factor
from fedmq.shared.algorithms.formula import Formula, Variable
from fedmq.shared.algorithms.groups import ONE_GROUP
from fedmq.shared.algorithms.quantiles import found_quantiles
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.errors import ConfigError, DataError, PolicyError
from fedmq.shared.text import listed


def with_spline(variable: Variable, formula: Formula, nodes: Nodes, needs: Sequence[Factor], model: Model) -> Factor:
    """`model` has the factors that decide which rows count."""
    try:
        spline = _spline(variable, nodes, needs)
    except (ConfigError, DataError, PolicyError) as error:
        raise error if error.node else type(error)(formula.problem(str(error), variable)) from None
    factor = replace(variable.factor, spline=spline)
    if not variable.options.get("constraints"):
        return factor
    design = Design([factor, *model.design.factors], [[(0, number)] for number in range(spline.width)])
    sums = nodes.sum(DesignMoments(replace(model, design=design), np.zeros(spline.width), np.ones(spline.width)))
    return replace(factor, spline=replace(spline, means=(sums["sum"] / max(1, sums["sizes"][0])).tolist()))


def _spline(variable: Variable, nodes: Nodes, needs: Sequence[Factor]) -> splines.Spline:
    """Patsy would put the bounds at the extremes, which are single patients' values."""
    options, is_natural = variable.options, variable.role == "cr"
    degree, inner = options.get("degree", 3), options.get("knots")
    bounds: list[Any] = [options.get("lower_bound"), options.get("upper_bound")]
    count = _inner_knots(variable)
    if inner is None or None in bounds:
        usual = _usual_knots(variable.factor, count, is_natural, nodes, needs)
        inner = usual[1:-1] if inner is None else inner
        outer = [usual[0], usual[-1]]
        if not is_natural:  # Where its bounds lie changes nothing in the fit, so they make room for any knots.
            width = (usual[-1] - usual[0]) / (count + 1)
            outer = [min(usual[0], *inner, np.inf) - width, max(usual[-1], *inner, -np.inf) + width]
        bounds = [other if own is None else own for own, other in zip(bounds, outer, strict=True)]
    knots = [float(knot) for knot in (bounds[0], *sorted(inner), bounds[1])]
    if not np.isfinite(knots).all() or not (np.diff(knots) > 0).all():
        raise DataError(
            f"Its knots would be {listed(f'{knot:g}' for knot in knots)}, and they must rise. Lower `df`, or give "
            "`knots`, `lower_bound` and `upper_bound`."
        )
    return splines.Spline("cr" if is_natural else "bs", knots, degree)


def _inner_knots(variable: Variable) -> int:
    """Their number, once the options have been checked."""
    options = variable.options
    df, knots, degree = options.get("df"), options.get("knots"), options.get("degree", 3)
    if type(degree) is not int or not 0 <= degree <= splines.MAX_DEGREE:
        raise ConfigError(f"A spline's degree is a whole number up to {splines.MAX_DEGREE}.")
    if options.get("constraints") not in (None, "center"):
        raise ConfigError("The only constraint is 'center'.")
    bounds = [bound for name in ("lower_bound", "upper_bound") if (bound := options.get(name)) is not None]
    if not isinstance(knots, list | tuple | None) or not all(
        isinstance(one, Real) for one in (*(knots or ()), *bounds)
    ):
        raise ConfigError("A spline's `knots` are a list of numbers, and its bounds are numbers.")
    if variable.role == "cr":
        without_knots = 2 - bool(options.get("constraints"))
    else:
        without_knots = degree + bool(options.get("include_intercept"))
    count = len(knots) if knots is not None else df - without_knots if type(df) is int else -1
    if not 0 <= count <= splines.MAX_KNOTS - 2 or df not in (None, count + without_knots):
        most = splines.MAX_KNOTS - 2 + without_knots
        raise ConfigError(f"Give this spline either a `df` from {without_knots} to {most}, or its `knots`.")
    return count


def _usual_knots(factor: Factor, inner: int, is_natural: bool, nodes: Nodes, needs: Sequence[Factor]) -> list[float]:
    """With the bounds. A natural spline's are Harrell's (2015, section 2.4.6), or further in for a small cohort."""
    assert factor.column
    if is_natural:
        harrells = 0.1 if inner < 2 else 0.05 if inner < 5 else 0.025
        choices = [np.linspace(end, 1 - end, inner + 2) for end in (0.025, 0.05, 0.1, 0.2) if end >= harrells]
    else:
        end = min(0.25, 1 / (inner + 1))
        choices = [np.linspace(0, 1, inner + 2).clip(end, 1 - end)]
    for q in choices:
        found = found_quantiles(nodes, [factor.column], q.tolist(), ONE_GROUP, needs=needs)
        if not found.withheld.any():
            return np.sort(factor.transformed(found.values[0, 0])).tolist()
    raise PolicyError(
        "Its knots would lie within min_cell patients of an end. Lower `df`, or give `knots`, `lower_bound` and "
        "`upper_bound`."
    )
