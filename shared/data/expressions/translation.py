"""From a parse tree to the SQL that is run. Only what has a method here gets through, and it is written anew.

The translation keeps fedmq's rules where SQL has others: a label matches in any spelling and a part of one in any case,
kinds of values are not mixed, a difference of dates is a number of days, and whatever fails for one row is NULL there.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from fedmq.shared.data.expressions import vocabulary
from fedmq.shared.data.expressions.parts import NULL, Kind, Part, combined, sources_of
from fedmq.shared.data.expressions.syntax import Expression, Node, operands
from fedmq.shared.data.expressions.times import Clock
from fedmq.shared.data.expressions.writing import quoted
from fedmq.shared.data.spelling import Places, keeps_case, like
from fedmq.shared.data.table import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, Series, Table
from fedmq.shared.errors import ConfigError, DataError, FedmqError
from fedmq.shared.text import listed, suggestion

_SQL_TYPES = {INTEGER: "BIGINT", FLOAT: "DOUBLE", BOOLEAN: "BOOLEAN", TEXT: "VARCHAR", DATE: "TIMESTAMP"}
_RUN_AS = {"strptime": "try_strptime", "position": "strpos"}
_DAY = 86_400_000_000  # microseconds
_MAY_BE_NAN = ("**", "^", "pow", "power", "exp")  # DuckDB takes NaN for the largest of all numbers.
_CALL_KEYS = {"class", "type", "query_location", "query_location_length", "function_name", "is_operator", "arguments"}
_CALL_KEYS |= {"qualified_name", "is_legacy_function_call"}
_NOT_ALLOWED = "An expression may not use this. The manual's page on expressions lists what it may use."


class Translation:
    """`result` is the whole expression. It reads the `inputs`, and the `helpers` of each level before its own."""

    def __init__(self, expression: Expression, table: Table) -> None:
        self._expression, self._table = expression, table
        self.clock = Clock.of(table.columns[name].zone for name in expression.columns if name in table.columns)
        self.inputs: dict[str, Series] = {}
        self.helpers = defaultdict[int, list[str]](list)
        self._columns: dict[str, Part] = {}
        self._labels: dict[str, Part] = {}  # the respelt form of each column of text
        self._cased: dict[frozenset[str], Part | None] = {}
        self.result = self._part(expression.root)

    def _part(self, node: Node) -> Part:
        methods: dict[str, Callable[[Node, list[Part]], Part]] = {
            "CONSTANT": self._constant,
            "COLUMN_REF": self._column,
            "COMPARISON": self._comparison,
            "BETWEEN": self._comparison,
            "CONJUNCTION": self._conjunction,
            "OPERATOR": self._operator,
            "CASE": self._case,
            "CAST": self._cast,
            "FUNCTION": self._function,
        }
        if node["class"] not in methods:
            raise ConfigError(self._expression.problem(_NOT_ALLOWED, node))
        if node["class"] == "FUNCTION" and (refusal := _refusal_of_call(node)):
            raise ConfigError(self._expression.problem(refusal, node))
        parts = [self._part(operand) for operand in operands(node)]
        try:
            return methods[node["class"]](node, parts)
        except FedmqError as error:
            raise type(error)(self._expression.problem(str(error), node)) from None

    def _constant(self, node: Node, _: list[Part]) -> Part:
        kind, text = node["literal"]["kind"], node["literal"].get("text", "")
        if kind == "STRING" and len(text) > vocabulary.MAX_TEXT:
            raise ConfigError(f"A text in an expression has at most {vocabulary.MAX_TEXT:,} characters.")
        if kind == "STRING":
            return _text(text)
        if kind == "BOOLEAN":
            return Part("true" if text.lower() == "true" else "false", "BOOLEAN", constant=True)
        if kind == "INTEGER" and len(text) < 21 and abs(int(text)) < 2**63:
            return Part(f"({int(text)})", "BIGINT", constant=True)
        if kind in ("INTEGER", "NUMERIC") and math.isfinite(float(text)):
            return Part(f"({float(text):.17e})", "DOUBLE", constant=True)  # Without an exponent it would be a DECIMAL.
        if kind == "NULL_LITERAL":
            return NULL
        raise ConfigError("This is no number, text, true, false or NULL that fedmq can hold.")

    def _column(self, node: Node, _: list[Part]) -> Part:
        name, columns = ".".join(node["column_names"]), self._table.columns
        if name not in columns:
            hint = suggestion(name, columns) or f" Its columns: {listed(columns, 30)}. A text goes in single quotes."
            raise DataError(f"The dataset has no column {name[:200]!r}.{hint}")
        if (own := columns.own(name)) not in self._columns:
            self._table.require_impersonal(name, "no expression can read it")
            if (series := columns[own]).values.ndim > 1:
                raise DataError(f"{name!r} has several values for each row.")
            self._columns[own] = self._input(series)
        return self._columns[own]

    def _input(self, series: Series) -> Part:
        self.inputs[alias := f"c{len(self.inputs)}"] = series
        type = "TIMESTAMPTZ" if series.zone else _SQL_TYPES[series.type]
        is_label = series.type == TEXT
        return Part(alias, type, series=series, is_label=is_label, sources=frozenset([alias] if is_label else []))

    def _comparison(self, node: Node, parts: list[Part]) -> Part:
        if NULL in parts and "DISTINCT" not in node["type"]:
            raise DataError("A comparison with NULL is never true. Write IS NULL or IS NOT NULL.")
        if node["class"] == "BETWEEN":
            return self._in_any_case(self._between, self._alike(parts))
        operator, parts = vocabulary.COMPARISONS[node["type"]], self._alike(parts)
        compare = partial(combined, f"{{}} {operator} {{}}", type="BOOLEAN")
        is_order = operator[0] in "<>"
        return compare(parts) if _are_whole_labels(parts) and not is_order else self._in_any_case(compare, parts)

    def _between(self, parts: Sequence[Part]) -> Part:
        return combined("{} BETWEEN {} AND {}", [self._helper(parts[0]), *parts[1:]], "BOOLEAN")

    def _among(self, parts: Sequence[Part]) -> Part:
        subject, *choices = parts
        test = combined(f"{{}} IN ({_places(choices)})", [self._helper(subject), *choices], "BOOLEAN")
        return self._helper(test)  # Inside a TRY, DuckDB would compare each row with each choice.

    def _conjunction(self, node: Node, parts: list[Part]) -> Part:
        word = " AND " if node["type"] == "CONJUNCTION_AND" else " OR "
        return combined(word.join(["{}"] * len(parts)), list(map(_truth, parts)), "BOOLEAN")

    def _operator(self, node: Node, parts: list[Part]) -> Part:
        match node["type"]:
            case "OPERATOR_NOT":
                return combined("NOT {}", [_truth(parts[0])], "BOOLEAN")
            case "OPERATOR_IS_NULL":
                return combined("{} IS NULL", parts, "BOOLEAN")
            case "OPERATOR_IS_NOT_NULL":
                return combined("{} IS NOT NULL", parts, "BOOLEAN")
            case "OPERATOR_COALESCE":
                return self._call("coalesce", parts)
            case "OPERATOR_TRY":
                return parts[0]
            case "COMPARE_IN":
                if NULL in parts:
                    raise DataError("NULL is in no list. Write IS NULL beside it.")
                parts = self._alike(parts)
                return self._among(parts) if _are_whole_labels(parts) else self._in_any_case(self._among, parts)
        raise ConfigError(_NOT_ALLOWED)

    def _case(self, _: Node, parts: list[Part]) -> Part:
        conditions, (*values, otherwise) = map(_truth, parts[:-1:2]), self._alike([*parts[1::2], parts[-1]])
        pairs = [part for pair in zip(conditions, values, strict=True) for part in pair]
        chosen = combined(f"CASE {'WHEN {} THEN {} ' * len(values)}ELSE {{}} END", [*pairs, otherwise])
        return replace(chosen, is_label=any(part.is_label for part in [*values, otherwise]))

    def _cast(self, node: Node, parts: list[Part]) -> Part:
        [part], wanted = parts, node["type_expr"]
        if "children" in wanted or not (type := vocabulary.TYPES.get(wanted.get("type_name", "").upper())):
            raise ConfigError(f"A value can be cast to {listed(dict.fromkeys(vocabulary.TYPES.values()))}.")
        if part.text is not None and type in ("DATE", "TIMESTAMP", "TIMESTAMPTZ"):
            return self._date(part)
        if type == "VARCHAR" and part.kind in (Kind.TEXT, Kind.NUMBER, Kind.TRUTH):
            return _written(part)
        if type == "BIGINT" and part.constant and part.kind is Kind.NUMBER:  # as in INTERVAL 3 DAY, which takes no more
            type = "INTEGER"
        if part.constant:
            return combined(f"CAST({{}} AS {type})", parts)
        cast = combined(f"TRY_CAST({{}} AS {type})", parts)
        return self._finite(cast) if part.kind is Kind.TEXT and type == "DOUBLE" else cast

    def _function(self, node: Node, parts: list[Part]) -> Part:
        name = node["function_name"].lower()
        if name in vocabulary.TEXT_OPERATORS:
            operator, parts = vocabulary.TEXT_OPERATORS[name], list(map(_written, parts))
            apply = partial(combined, f"{{}} {operator} {{}}")
            return self._in_any_case(apply, parts) if operator in ("LIKE", "NOT LIKE") else apply(parts)
        call = partial(self._call, name)
        if name in vocabulary.SEARCHES:
            return self._in_any_case(call, parts)
        if name in vocabulary.OF_PATTERNS and len(parts) == 2:
            return self._in_any_case(call, parts, loosened=lambda parts: [*parts, _text("i")])
        if name == "regexp_extract" and len(parts) in (2, 3):
            with_group = parts if len(parts) == 3 else [*parts, Part("0", "BIGINT", constant=True)]
            return self._in_any_case(call, with_group, loosened=lambda parts: [*parts, _text("i")])
        if [part.kind for part in parts[:2]] == [Kind.TEXT, Kind.TEXT]:
            if name in vocabulary.CUTS:
                return self._in_any_case(call, parts, loosened=self._in_case_of_sought)
            if name in vocabulary.TRIMS:
                return self._in_any_case(call, parts, loosened=self._with_both_cases)
        found = self._arithmetic(name, parts) if name in vocabulary.ARITHMETIC else self._call(name, parts)
        return self._finite(found) if name in _MAY_BE_NAN else found

    def _arithmetic(self, operator: str, parts: list[Part]) -> Part:
        kinds = {part.kind for part in parts}
        if operator == "-" and len(parts) == 2 and kinds in ({Kind.DATE}, {Kind.DATE, Kind.TEXT}):
            return combined(f"date_sub('microsecond', {{1}}, {{0}}) / {_DAY}", self._alike(parts))
        if Kind.DATE in kinds and Kind.NUMBER in kinds:
            raise DataError("A date and a number cannot be added or subtracted. Write the number as INTERVAL 30 DAY.")
        if Kind.INTERVAL not in kinds:
            parts = list(map(_number, parts))
        if operator == "//":  # DuckDB would give another answer at a site that stores whole numbers as floats.
            return combined("trunc({} / {})", parts)
        return combined(f"{{}} {operator} {{}}" if len(parts) == 2 else f"{operator} {{}}", parts)

    def _call(self, name: str, parts: list[Part]) -> Part:
        if name == "if" and len(parts) == 3:
            return self._case({}, parts)
        if name in vocabulary.OF_NUMBERS:
            parts = list(map(_number, parts))
        elif name in vocabulary.OF_ALIKE:
            parts = self._alike(parts)
        elif name == "concat":
            parts = list(map(_written, parts))
        elif name in vocabulary.OF_INTERVALS and parts:
            parts = [combined("TRY_CAST({} AS INTEGER)", parts[:1])]
        elif name == "replace" and len(parts) == 3:
            old, new = (part.text for part in parts[1:])
            if old is None or new is None or len(new) > len(old):
                raise ConfigError("replace takes two constants, and the second may not be the longer. Use CASE.")
        if name == "nullif":  # DuckDB writes its first argument twice.
            parts = list(map(self._helper, parts))
        called = combined(f"{_RUN_AS.get(name, name)}({_places(parts)})", parts)
        return replace(called, is_label=name in vocabulary.OF_ALIKE and any(part.is_label for part in parts))

    def _alike(self, parts: Sequence[Part]) -> list[Part]:
        """Values that are compared, or that stand in for each other. SQL would cast a text, and get NULL."""
        kinds = {part.kind for part in parts} - {Kind.NULL}
        if Kind.DATE in kinds:
            parts = [part if part.text is None else self._date(part) for part in parts]
        elif Kind.NUMBER in kinds:
            parts = [_as_days(part) if part.kind is Kind.INTERVAL else _counted(part) for part in parts]
        elif any(part.is_label for part in parts):
            parts = list(map(self._respelt, parts))
        first, *others = dict.fromkeys(part.kind for part in parts if part is not NULL) or [Kind.NULL]
        if others:
            raise DataError(f"Here {first.value} cannot be compared or combined with {others[0].value}.")
        return list(parts)

    def _in_any_case(
        self,
        test: Callable[[list[Part]], Part],
        parts: list[Part],
        loosened: Callable[[list[Part]], list[Part]] = lambda parts: list(map(_upper, parts)),
    ) -> Part:
        """A search in texts that are made from labels. Case counts only in a row whose label has a meaning in it."""
        if not (sources := sources_of(parts)):
            return test(parts)
        if not (is_exact := self._keeps_case(sources)):
            return test(loosened(parts))
        parts = [part if part.constant else self._helper(part) for part in parts]
        exact = test(parts)
        return combined("CASE WHEN {} THEN {} ELSE {} END", [is_exact, exact, test(loosened(parts))], exact.type)

    def _in_case_of_sought(self, parts: list[Part]) -> list[Part]:
        """Wherever the text has what is sought, it is written as that is. The rest keeps its case."""
        text, sought, *others = parts
        sought = sought if sought.constant else self._helper(sought)
        template = r"regexp_replace({0}, regexp_escape({1}), replace({1}, '\', '\\'), 'gi')"
        return [combined(template, [text, sought]), sought, *others]

    def _with_both_cases(self, parts: list[Part]) -> list[Part]:
        text, letters, *others = parts
        return [text, combined("{0} || upper({0}) || lower({0})", [self._helper(letters)]), *others]

    def _keeps_case(self, sources: frozenset[str]) -> Part | None:
        """Whether a row has such a label in one of these columns. None if no row has."""
        if sources not in self._cased:
            rows = np.zeros(self._table.rows, bool)
            for series in (self.inputs[alias] for alias in sources):
                rows |= np.array([*map(keeps_case, series.categories), False])[series.values]
            self._cased[sources] = self._input(Series(BOOLEAN, rows)) if rows.any() else None
        return self._cased[sources]

    @cached_property
    def _spellings(self) -> Places:
        """Each label as the first of the expression's columns that has it writes it."""
        columns, known = self._table.columns, dict[str, None]()
        for name in self._expression.columns:
            if name in columns and columns[name].type == TEXT:
                known |= dict.fromkeys(like(columns[name].categories, known))
        return Places(known)

    def _respelt(self, part: Part) -> Part:
        if part.text is not None:
            return _text(self._spellings.own(part.text))
        if not part.series or not part.is_label:
            return part
        if part.sql not in self._labels:
            labels = list(map(self._spellings.own, part.series.categories))
            is_same = labels == part.series.categories
            self._labels[part.sql] = part if is_same else self._input(replace(part.series, labels=json.dumps(labels)))
        return self._labels[part.sql]

    def _date(self, written: Part) -> Part:
        assert written.text is not None
        return Part(*self.clock.constant(written.text), constant=True)

    def _finite(self, part: Part) -> Part:
        return combined("CASE WHEN isfinite({0}) THEN {0} END", [self._helper(part)], part.type)

    def _helper(self, part: Part) -> Part:
        """The part as a column of its own, which is worked out once however often it is used."""
        if part.series or (part.constant and len(part.sql) < 100):
            return part
        name = f"h{part.level}_{len(self.helpers[part.level])}"
        self.helpers[part.level].append(f"{part.sql} AS {name}")
        return replace(part, sql=name, constant=False, text=None, level=part.level + 1)


def _refusal_of_call(node: Node) -> str | None:
    name = node["function_name"].lower()
    if name not in (*vocabulary.FUNCTIONS, *vocabulary.ARITHMETIC, *vocabulary.TEXT_OPERATORS):
        if name in ("&", "|", "&&", "~"):
            return f"An expression may not use {name}. Write AND, OR or NOT."
        hint = f" {vocabulary.INSTEAD[name]}" if name in vocabulary.INSTEAD else suggestion(name, vocabulary.FUNCTIONS)
        return f"An expression may not use the function {name[:100]!r}.{hint}"
    is_infix = name in (*vocabulary.ARITHMETIC, *vocabulary.TEXT_OPERATORS)
    if is_infix and len(operands(node)) not in ((1, 2) if name in "+-" else (2,)):
        return f"{vocabulary.TEXT_OPERATORS.get(name, name)} stands between two values."
    if name in ("**", "^") and _is_negated(operands(node)[0]):
        return "In SQL, -x ** 2 is the square of -x. Write -pow(x, 2) or pow(-x, 2)."
    extras = [
        key for key, value in node.items() if value and key not in _CALL_KEYS and value != {"type": "ORDER_MODIFIER"}
    ]
    named = any(len(argument) > 1 for argument in node.get("arguments", ()))
    return _NOT_ALLOWED if extras or named else None


def _is_negated(node: Node) -> bool:
    is_minus = node.get("function_name") == "-" and len(operands(node)) == 1
    return is_minus or node.get("literal", {}).get("text", "").startswith("-")


def _are_whole_labels(parts: Sequence[Part]) -> bool:
    """Whether none is computed from a label, so that `_alike` has matched their spellings."""
    return all(part.is_label or not part.sources for part in parts)


def _upper(part: Part) -> Part:
    if part.text is not None and part.text.isascii():  # A list may have thousands.
        return _text(part.text.upper())
    return combined("upper({})", [part], "VARCHAR") if part.kind is Kind.TEXT else part


def _places(parts: Sequence[Part]) -> str:
    return ", ".join(["{}"] * len(parts))


def _text(text: str) -> Part:
    return Part(quoted(text), "VARCHAR", constant=True, text=text)


def _written(part: Part) -> Part:
    """A number or a truth as text, alike at a site that stores it as 1, as 1.0 and as true."""
    if part.kind not in (Kind.NUMBER, Kind.TRUTH):
        return part
    return combined(r"regexp_replace(CAST({} + 0 AS VARCHAR), '\.0$', '')", [_counted(part)], "VARCHAR")


def _counted(part: Part) -> Part:
    """True as 1, since one site's true is another's 1."""
    return combined("CAST({} AS BIGINT)", [part], "BIGINT") if part.kind is Kind.TRUTH else part


def _as_days(interval: Part) -> Part:
    return combined("epoch({}) / 86400", [interval])


def _number(part: Part) -> Part:
    if part.kind not in (Kind.NUMBER, Kind.TRUTH, Kind.NULL):
        hint = " Join texts with ||, or read a number with CAST(x AS DOUBLE)." if part.kind is Kind.TEXT else ""
        raise DataError(f"A number is needed here, and this is {part.kind.value}.{hint}")
    return _counted(part)


def _truth(part: Part) -> Part:
    if part.kind is Kind.NUMBER:
        return combined("{} != 0", [part], "BOOLEAN")
    if part.kind not in (Kind.TRUTH, Kind.NULL):
        raise DataError(f"A condition is needed here, and this is {part.kind.value}.")
    return part
