"""A formula as the researcher wrote it. Patsy parses it into terms, and each variable is read here, never evaluated."""

import ast
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import patsy
from patsy.parse_formula import parse_formula

from fedmq.shared import syntax
from fedmq.shared.algorithms.factors import MAX_OPERATIONS, Factor, Operator
from fedmq.shared.data.schema import Names, Schema, names
from fedmq.shared.data.spelling import name_key
from fedmq.shared.data.table import DATE, TEXT, no_such_column
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.text import listed, pointed, suggestion

MAX_LENGTH = 10_000  # characters
MAX_TERMS = 500
_HIGHEST_ORDER = 12  # at which any power has too many terms
_UNARY: dict[str, tuple[Operator, float]] = {
    "log": ("log", 0),
    "log2": ("log2", 0),
    "log10": ("log10", 0),
    "exp": ("exp", 0),
    "sqrt": ("**", 0.5),
}
_COMPARED: dict[type, Operator] = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
# The options of each function that may stand outermost, in their order.
_OPTIONS = {
    "C": ("reference", "levels"),
    "cr": ("df", "knots", "lower_bound", "upper_bound", "constraints"),
    "bs": ("df", "knots", "degree", "include_intercept", "lower_bound", "upper_bound"),
    "offset": (),
}
_FUNCTIONS = (*_OPTIONS, *_UNARY, "log1p", "I", "Q", "node")
_QUOTED = re.compile(r"""('''|"{3}|'(?!'')|"(?!""))(?:\\.|[^\\])*?\1""", re.DOTALL)
# What to write in place of something that R has.
_INSTEAD = {
    "`": 'Write an unusual name as Q("a name").',
    "|": 'For a random intercept, write `mixed("y ~ x", group="ward")`.',
    "strata": "Give `cox` the argument `strata`.",
    "cluster": "Give the argument `cluster`.",
    "Surv": 'Write `cox("months", "died", formula="arm + age")`.',
    "factor": "Write C(x).",
    "ns": "A natural spline is cr(x, df=4).",
    "rcs": "A natural spline is cr(x, df=4).",
}
_ONE_COLUMN = "A variable is made of one column and numbers. For a product write a:b, and `derive` anything else."


@dataclass(frozen=True)
class Variable:
    """`role` is the function around its `factor`, with these `options`. It stands at `place` in the formula."""

    factor: Factor
    role: Literal["", "C", "cr", "bs", "offset", "node"] = ""
    options: dict[str, Any] = field(default_factory=dict)
    place: int = 0


@dataclass(frozen=True)
class Formula:
    """A term is the names of its `variables`. One that was made from a list of features has no `text`."""

    text: str
    outcome: Variable | None
    variables: dict[str, Variable]
    terms: Sequence[tuple[str, ...]]
    has_intercept: bool = True

    @classmethod
    def of_features(cls, target: str | None, features: Names) -> Self:
        variables = {name: Variable(Factor(name, name)) for name in names(features)}
        outcome = None if target is None else Variable(Factor(target, target))
        return cls("", outcome, variables, [(name,) for name in variables])

    @classmethod
    def parsed(cls, text: str) -> Self:
        left, right = _described(text)
        if len(left) > 1 or any(len(term.factors) != 1 for term in left):
            raise ConfigError(pointed("A formula has one outcome, before its ~.", text, 0, text.index("~")))
        variables = {factor.name(): _variable(factor, text) for term in right for factor in term.factors}
        terms = [tuple(factor.name() for factor in term.factors) for term in right if term.factors]
        formula = cls(
            text, _variable(left[0].factors[0], text) if left else None, variables, terms, patsy.INTERCEPT in right
        )
        if formula.outcome and formula.outcome.role:
            raise ConfigError(
                formula.problem("An outcome is a column, or a function such as its log.", formula.outcome)
            )
        for variable in (variables[name] for term in terms if len(term) > 1 for name in term):
            if variable.role == "offset":
                raise ConfigError(formula.problem("An offset is a term of its own.", variable))
        return formula

    @property
    def columns(self) -> list[str]:
        return [one.factor.column for one in self._all if one.factor.column is not None]

    def problem(self, words: str, variable: Variable) -> str:
        return pointed(words, self.text, variable.place, len(variable.factor.name)) if self.text else words

    def require_fitting(self, schema: Schema, outcomes: Sequence[str]) -> None:
        """`outcomes` are further columns that cannot be features."""
        for variable in self._all:
            if (column := variable.factor.column) is None:
                continue
            for dataset in schema.datasets:
                if not isinstance(column, str) or column not in dataset.types:
                    raise DataError(
                        self.problem(no_such_column([column], dataset.columns), variable), node=dataset.node
                    )
            labelled = variable.role in ("", "C") and not variable.factor.operations
            if wrong := schema.types(column) & ({DATE} if labelled else {DATE, TEXT}):
                words = f"{column!r} is {wrong.pop()}, and numbers are needed. Make them with `derive`."
                raise DataError(self.problem(words, variable))
        taken = set(map(name_key, [*outcomes, *([self.outcome.factor.column] if self.outcome else [])]))
        if both := [one.factor.column for one in self.variables.values() if name_key(one.factor.column) in taken]:
            raise ConfigError(f"{listed(both)} cannot be both an outcome and a feature.")

    @property
    def _all(self) -> list[Variable]:
        return [*([self.outcome] if self.outcome else []), *self.variables.values()]


def chosen(formula: str | None, target: str | None, features: Names | None) -> Formula:
    """Whichever of the two ways a model was described in."""
    if formula is None and features is None and isinstance(target, str) and "~" in target:
        return Formula.parsed(target)
    if (formula is None) == (features is None) or (formula is not None and target is not None):
        raise ConfigError('Describe the model either by formula="died ~ age + sex", or by a list of features.')
    return Formula.of_features(target, features or ()) if formula is None else Formula.parsed(formula)


def _described(text: str) -> tuple[list[patsy.Term], list[patsy.Term]]:
    if not isinstance(text, str) or not 0 < len(text.strip()) <= len(text) <= MAX_LENGTH:
        raise ConfigError(f'A formula is a text of at most {MAX_LENGTH:,} characters, such as "died ~ age + sex".')
    unquoted = _QUOTED.sub(lambda quoted: " " * len(quoted[0]), text)
    # From Python 3.12 on, patsy would drop all that follows.
    if unclosed := re.search(r"""['"]|\\(?!\n\s*\S)""", unquoted):
        raise ConfigError(pointed(f"The formula is malformed: it has a stray {unclosed[0]}.", text, unclosed.start()))
    if stray := re.search(r"[`|]", unquoted):
        raise ConfigError(pointed(f"A formula cannot have {stray[0]}. {_INSTEAD[stray[0]]}", text, stray.start()))
    try:
        if _most_terms(tree := parse_formula(text)) > 2 * MAX_TERMS:
            raise RecursionError
        described = patsy.ModelDesc.from_formula(tree)
    except patsy.PatsyError as error:
        start, end = (error.origin.start, error.origin.end) if error.origin else (0, len(text))
        words = f"The formula is malformed: {error.message[:200]}."
        raise ConfigError(pointed(words, text, start, end - start)) from None
    except RecursionError:
        raise ConfigError("The formula has too many terms. Give a long list of columns as `features`.") from None
    except (SyntaxError, ValueError, AssertionError) as error:  # from Python's own tokenizer
        raise ConfigError(pointed(f"The formula is malformed: {error}.", text, 0, len(text))) from None
    return described.lhs_termlist, described.rhs_termlist


def _most_terms(node: Any) -> int:
    """Before they are multiplied out, which for a few dozen stars would never end."""
    sizes = list(map(_most_terms, node.args))
    if node.type == "**":
        power = node.args[1].token.extra if node.args[1].type == "NUMBER" else "1"
        most = min(int(power) if power.isdigit() else 1, sizes[0], _HIGHEST_ORDER)
        return sum(math.comb(sizes[0], order) for order in range(1, most + 1))
    return {"*": sum(sizes) + math.prod(sizes), ":": math.prod(sizes)}.get(node.type, max(1, sum(sizes)))


def _variable(written: patsy.EvalFactor, text: str) -> Variable:
    name, place = written.name(), written.origin.start
    source = text[place : written.origin.end]
    if re.fullmatch(r"\w[\w.]*", source):  # also a word of Python's, such as class
        return Variable(Factor(source, source), place=place)
    try:
        return replace(_read(syntax.parse_expression(name), name), place=place)
    except (SyntaxError, RecursionError):
        words = 'This is no variable. Join terms with +, and write an unusual name as Q("a name").'
    except ConfigError as error:
        words = str(error)
    raise ConfigError(pointed(words, text, place, len(source)))


def _read(node: ast.expr, name: str) -> Variable:
    function = _function(node)
    if function == "node" and ast.unparse(node) == "node()":
        return Variable(Factor(name, None), "node")
    if function not in _OPTIONS:
        return Variable(_factor(node, name))
    assert isinstance(node, ast.Call)
    if not node.args or len(node.args) > 1 + len(_OPTIONS[function]):
        raise ConfigError(f"{function} takes a column, and then the options {listed(_OPTIONS[function])}.")
    given = dict(zip(_OPTIONS[function], node.args[1:], strict=False)) | {
        str(one.arg): one.value for one in node.keywords
    }
    if unknown := [option for option in given if option not in _OPTIONS[function]]:
        raise ConfigError(f"{function} has no option {unknown[0]!r}. Its options: {listed(_OPTIONS[function])}.")
    options = {option: _literal(value) for option, value in given.items()}
    variable = Variable(_factor(node.args[0], name), function, options)  # type: ignore[arg-type]
    if function == "C" and variable.factor.operations and not variable.factor.is_comparison:
        raise ConfigError("C takes a column as it is. Make other categories with `derive`.")
    return variable


def _literal(node: ast.expr) -> Any:
    if ast.unparse(node) in ("Treatment", "Treatment()"):
        return None
    if isinstance(node, ast.Call) and _function(node) == "Treatment":
        node = [*node.args, *(keyword.value for keyword in node.keywords)][0]
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise ConfigError("An option is a number, a text, a list of those, or Treatment(reference).") from None


def _function(node: ast.expr) -> str:
    return re.sub(r"^(np|numpy)\.", "", ast.unparse(node.func)) if isinstance(node, ast.Call) else ""


def _factor(node: ast.expr, name: str) -> Factor:
    column, operations = _chain(node)
    if len(operations) > MAX_OPERATIONS:
        raise ConfigError(f"A variable has at most {MAX_OPERATIONS} operations. Make it with `derive`.")
    return Factor(name, column, operations)


def _chain(node: ast.expr) -> tuple[str, list[tuple[Operator, float]]]:
    """The one column in it, and what is done to that, from the inside out."""
    match node:
        case ast.Name(column) | ast.Call(ast.Name("Q"), [ast.Constant(str(column))], []):
            return column, []
        case ast.Call(_, [inner], []) if _function(node) in (*_UNARY, "I", "log1p"):
            named = {"I": [], "log1p": [("+", 1), _UNARY["log"]]} | {key: [one] for key, one in _UNARY.items()}
            operations = named[_function(node)]
        case ast.Call() if (function := _function(node)) not in _FUNCTIONS:
            usual = suggestion(function, _FUNCTIONS) or f" It has {listed(_FUNCTIONS, 20)}."
            hint = f" {_INSTEAD[function]}" if function in _INSTEAD else usual
            raise ConfigError(f"A formula has no function {function[:100]!r}.{hint}")
        case ast.UnaryOp(ast.USub(), inner):
            operations = [("*", -1)]
        case ast.Compare(inner, [operator], [other]) if type(operator) in _COMPARED:
            operations = [(_COMPARED[type(operator)], _number(other))]
        case ast.BinOp(left, operator, right):
            inner, operations = _arithmetic(left, operator, right)
        case _:
            raise ConfigError(_ONE_COLUMN)
    column, before = _chain(inner)
    return column, [*before, *operations]


def _arithmetic(left: ast.expr, operator: ast.operator, right: ast.expr) -> tuple[ast.expr, list[Any]]:
    column_first = any(isinstance(part, ast.Name) for part in ast.walk(left))
    inner, constant = (left, _number(right)) if column_first else (right, _number(left))
    match operator:
        case ast.Add():
            return inner, [("+", constant)]
        case ast.Mult():
            return inner, [("*", constant)]
        case ast.Sub():
            return inner, [("+", -constant)] if column_first else [("*", -1), ("+", constant)]
        case ast.Div():
            return inner, [("/", constant)] if column_first else [("**", -1), ("*", constant)]
        case ast.Pow() if column_first:
            return inner, [("**", constant)]
    raise ConfigError("A variable may use +, -, *, / and **, as in I(age ** 2).")


def _number(node: ast.expr) -> float:
    try:
        if isinstance(value := ast.literal_eval(node), int | float) and math.isfinite(value):
            return float(value)
    except (ValueError, TypeError, OverflowError):
        pass
    raise ConfigError(_ONE_COLUMN)
