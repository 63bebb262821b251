"""From a formula to a design that the nodes can build: the cohort's levels and knots, and each column with its name."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import patsy

from fedmq.shared.algorithms import knots
from fedmq.shared.algorithms.categories import Levels, TooManyLabels, categories
from fedmq.shared.algorithms.design import Model
from fedmq.shared.algorithms.factors import MAX_PARAMETERS, Design, Factor, columns_of, plain
from fedmq.shared.algorithms.formula import Formula, Variable
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.data import spelling
from fedmq.shared.data.recipe import dummy_name, require_distinct
from fedmq.shared.data.spelling import Label, Places
from fedmq.shared.data.table import BOOLEAN, TEXT
from fedmq.shared.errors import CollinearityError, ConfigError, DataError, PolicyError
from fedmq.shared.text import inert, listed

EITHER = ""  # as the positive label, where either will do. No label is empty.
_FALSE_AND_TRUE = (False, True)


@dataclass(frozen=True)
class Coded:
    """`labels` names the design's columns, and `terms` has the places of each term's."""

    model: Model
    labels: list[str]
    terms: dict[str, list[int]]


def coded(
    nodes: Nodes,
    formula: Formula,
    *,
    weights: str | None = None,
    others: Sequence[str] = (),
    positive: Label | None = None,
    with_intercept: bool = True,
    order: Levels | None = None,
) -> Coded:
    """Without an intercept, categories still have a reference. `order` has those of a larger cohort, to be kept to."""
    assert formula.outcome
    nodes.schema.require(*columns_of(plain(weights, *others)))
    variables = list(formula.variables.values())
    needs = [*(one.factor for one in [formula.outcome, *variables]), *plain(weights, *others)]
    is_text = TEXT in nodes.schema.types(outcome := formula.outcome.factor.column or "")
    labelled = [one.factor for one in variables if _has_labels(one, nodes)] + plain(outcome if is_text else None)
    try:
        found = categories(nodes, columns_of(labelled), complete=columns_of(needs), most=MAX_PARAMETERS)
    except TooManyLabels:
        raise DataError(f"A model has at most {MAX_PARAMETERS} parameters, and a column has more labels.") from None
    levels = {column: _in_order(own, (order or {}).get(column, own)) for column, own in found.levels.items()}
    if found.keeping_back and any(len(own) < 2 for own in levels.values()):
        raise PolicyError(
            f"A category of {listed(repr(column) for column, own in levels.items() if len(own) < 2)} has fewer "
            "patients than min_cell. Merge categories with `derive`, or leave it out."
        )
    model = Model(
        Design((), ()), _outcome(formula, levels.get(outcome) if is_text else None, positive), weights, others
    )
    factors = [_factor(variable, formula, levels, nodes, order) for variable in variables]
    for at, variable in enumerate(variables):
        if variable.role in ("cr", "bs"):
            factors[at] = knots.with_spline(variable, formula, nodes, needs, replace(model, design=Design(factors, ())))
    return _laid_out(formula, model, factors, with_intercept)


def _has_labels(variable: Variable, nodes: Nodes) -> bool:
    if variable.factor.column is None or variable.factor.operations:
        return False
    return variable.role == "C" or TEXT in nodes.schema.types(variable.factor.column)


def _in_order(own: Sequence[Label], order: Sequence[Label]) -> list[Label]:
    present, known = Places(own), Places(order)
    return [*(label for label in order if label in present), *(label for label in own if label not in known)]


def _outcome(formula: Formula, labels: Sequence[Label] | None, positive: Label | None) -> Factor:
    """A text has its two labels, the event last."""
    assert formula.outcome
    factor = formula.outcome.factor
    if labels is None:
        if positive not in (None, EITHER, 1):
            raise ConfigError(f"{factor.name!r} holds numbers, so its event is 1. `derive` a column for any other.")
        return factor
    if len(labels) != 2:
        words = f"An outcome of text has two labels, and this has {len(labels)}: {listed(map(repr, labels))}."
        raise DataError(formula.problem(f"{words} Make one of two with `derive`.", formula.outcome))
    return replace(factor, levels=event_last(factor.name, labels, positive))


def event_last(name: str, labels: Sequence[Label], positive: Label | None) -> list[Label]:
    """The two labels of an outcome."""
    event = spelling.affirmative(labels) if positive in (None, EITHER) else Places(labels).get(positive)
    event = 1 if event is None and positive == EITHER else event
    if event is None:
        raise ConfigError(f"Say which label of {name!r} is the event: positive={labels[0]!r} or {labels[1]!r}.")
    return [labels[1 - event], labels[event]]


def _factor(variable: Variable, formula: Formula, found: Levels, nodes: Nodes, order: Levels | None) -> Factor:
    factor = variable.factor
    if factor.column is None:
        levels: Sequence[Label] = [dataset.node for dataset in nodes.schema.datasets]
    elif _has_labels(variable, nodes):
        levels = _chosen_levels(variable, formula, found[factor.column])
    elif variable.role in ("", "C") and (factor.is_comparison or _is_boolean(factor, formula, nodes, order)):
        levels = _FALSE_AND_TRUE
    else:
        return factor
    if len(levels) < 2:
        raise CollinearityError(f"{factor.name} has one value in all rows, so it is collinear with the baseline.")
    return replace(factor, levels=levels)


def _is_boolean(factor: Factor, formula: Formula, nodes: Nodes, order: Levels | None) -> bool:
    """In a list of features, it is a number and keeps its name. So it is if it is 0 and 1 at other nodes."""
    if not formula.text or not factor.is_plain:
        return False
    return nodes.schema.types(factor.column or "") == {BOOLEAN} if order is None else factor.column in order


def _chosen_levels(variable: Variable, formula: Formula, found: Sequence[Label]) -> Sequence[Label]:
    """The reference comes first."""
    given, reference, places = variable.options.get("levels"), variable.options.get("reference"), Places(found)
    wanted = [] if reference is None else [reference]
    wanted += [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if unknown := [label for label in wanted if label not in places]:
        words = f"There is no level {unknown[0]!r}. The levels: {listed(map(repr, found))}."
        raise DataError(formula.problem(words, variable))
    return [found[place] for place in dict.fromkeys([*(places[label] for label in wanted), *range(len(found))])]


@dataclass(frozen=True)
class _StandIn:
    """A factor for patsy, which decides the columns that a term needs. It has so many `levels`, or 0 for numbers."""

    at: int
    levels: int
    origin = None

    def name(self) -> str:
        return str(self.at)

    def memorize_passes_needed(self, *_: object) -> int:
        return 0

    def eval(self, *_: object) -> Any:
        return pd.Categorical([0], range(self.levels)) if self.levels else np.zeros(1)


def _laid_out(formula: Formula, model: Model, factors: Sequence[Factor], with_intercept: bool) -> Coded:
    variables = list(formula.variables.values())
    places = {name: at for at, name in enumerate(formula.variables)}
    offsets = [at for at, variable in enumerate(variables) if variable.role == "offset"]
    terms = [tuple(places[name] for name in term) for term in formula.terms if places[term[0]] not in offsets]
    terms = [(), *terms] if formula.has_intercept or not with_intercept else terms
    columns, labels, spans = list[list[tuple[int, int]]](), list[str](), dict[str, list[int]]()
    for term, products in _codings(terms, variables, factors, in_order=not formula.text).items():
        if term or with_intercept:
            name = ":".join(factors[at].name for at in term) or ("Intercept" if formula.text else "const")
            spans[name] = list(range(len(columns), len(columns) + len(products)))
            columns += [[(at, number) for at, number, _ in product] for product in products]
            labels += [":".join(label for _, _, label in product) or name for product in products]
    if not formula.text:
        origins = (f"the column {factors[column[0][0]].name!r}" if column else "the intercept" for column in columns)
        require_distinct(zip(labels, origins, strict=True))
    return Coded(replace(model, design=Design(factors, columns, offsets)), list(map(inert, labels)), spans)


def _codings(
    terms: Sequence[tuple[int, ...]], variables: Sequence[Variable], factors: Sequence[Factor], in_order: bool
) -> Mapping[tuple[int, ...], list[tuple[tuple[int, int, str], ...]]]:
    """For each term its columns, each a product of (factor, number, label). Unless `in_order`, in patsy's order."""

    def own_columns(at: int, is_full: bool) -> list[tuple[int, int, str]]:
        factor, is_reduced = factors[at], not is_full and _adds_up_to_one(variables[at], factors[at])
        if factor.spline:
            first = variables[at].role == "bs" and not variables[at].options.get("include_intercept")
            numbers = range(first + is_reduced, factor.spline.width)
            return [(at, number, f"{factor.name}[{number - first}]") for number in numbers]
        if factor.levels is None:
            return [(at, 0, factor.name)]
        levels = list(enumerate(factor.levels))[is_reduced:]
        if in_order:
            return [(at, number, dummy_name(factor.name, level)) for number, level in levels]
        return [(at, number, f"{factor.name}[{'T.' if is_reduced else ''}{level}]") for number, level in levels]

    if in_order:
        return {term: list(itertools.product(*(own_columns(at, False) for at in term))) for term in terms}
    stand_ins = [
        _StandIn(at, 2 * _adds_up_to_one(*pair)) for at, pair in enumerate(zip(variables, factors, strict=True))
    ]
    for_patsy = [patsy.Term([stand_ins[at] for at in term]) for term in terms]
    [layout] = patsy.design_matrix_builders([for_patsy], lambda: iter([{}]), patsy.EvalEnvironment([{}]))
    found: dict[tuple[int, ...], list[tuple[tuple[int, int, str], ...]]] = {}
    for term, parts in layout.term_codings.items():
        products = found[tuple(one.at for one in term.factors)] = []
        for part in parts:
            full = {one.at for one, contrast in part.contrast_matrices.items() if contrast.matrix.shape[1] == 2}
            choices = [own_columns(one.at, one.at in full) for one in reversed(part.factors)]
            every = itertools.islice(itertools.product(*choices), MAX_PARAMETERS + 1)
            products += [product[::-1] for product in every]  # The first factor changes fastest.
    return found


def _adds_up_to_one(variable: Variable, factor: Factor) -> bool:
    """Then one of its columns must go wherever the model has their sum already, as a reference level does."""
    if variable.role == "bs":
        return bool(variable.options.get("include_intercept"))
    return factor.levels is not None or (variable.role == "cr" and not variable.options.get("constraints"))
