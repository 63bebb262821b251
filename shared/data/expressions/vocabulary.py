"""All that an expression may use. Nothing here reads another row, a clock, a random number or a file.

Nor can any of it make a text much longer, as `repeat` and `lpad` could.
"""

MAX_TEXT = 1_000  # characters of a constant. A derived text that is longer is missing.

COMPARISONS = {
    "COMPARE_EQUAL": "=",
    "COMPARE_NOTEQUAL": "!=",
    "COMPARE_LESSTHAN": "<",
    "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHAN": ">",
    "COMPARE_GREATERTHANOREQUALTO": ">=",
    "COMPARE_DISTINCT_FROM": "IS DISTINCT FROM",
    "COMPARE_NOT_DISTINCT_FROM": "IS NOT DISTINCT FROM",
}

ARITHMETIC = ("+", "-", "*", "/", "//", "%", "**", "^")
# By their names in the parse tree.
TEXT_OPERATORS = {"||": "||", "~~": "LIKE", "!~~": "NOT LIKE", "~~*": "ILIKE", "!~~*": "NOT ILIKE"}

OF_NUMBERS = (
    *("abs", "ceil", "ceiling", "exp", "floor", "ln", "log10", "log2", "mod", "pow", "power", "round", "sign", "sqrt"),
    "trunc",
)
OF_ALIKE = ("coalesce", "greatest", "ifnull", "least", "nullif")  # Their arguments are all of one kind.
OF_TEXT = (
    *("concat", "contains", "ends_with", "left", "length", "lower", "ltrim", "position", "regexp_extract"),
    *("regexp_full_match", "regexp_matches", "replace", "right", "rtrim", "split_part", "starts_with"),
    *("strip_accents", "strpos", "substr", "substring", "trim", "upper"),
)
# These look for their second argument in their first. Some cut the text where they find it, or at its ends.
SEARCHES = ("contains", "ends_with", "position", "starts_with", "strpos")
CUTS = ("replace", "split_part")
TRIMS = ("ltrim", "rtrim", "trim")
OF_PATTERNS = ("regexp_full_match", "regexp_matches")
OF_DATES = (
    *("date_diff", "date_part", "date_sub", "date_trunc", "datediff", "day", "hour", "isodow", "make_date", "minute"),
    *("month", "quarter", "strptime", "week", "year"),
)
# INTERVAL 3 DAY and its like are parsed as these.
OF_INTERVALS = ("to_days", "to_hours", "to_minutes", "to_months", "to_seconds", "to_weeks", "to_years")
FUNCTIONS = (*OF_NUMBERS, *OF_ALIKE, *OF_TEXT, *OF_DATES, *OF_INTERVALS, "if")

# What to write in place of a function that is often tried.
INSTEAD = {
    "log": "Write ln or log10, since log means either.",
    "age": "For whole years, write date_sub('year', born, admitted).",
    "isnan": "A missing number IS NULL.",
    "random": "For a random share of the patients, use `folds`.",
    "node": "For an expression of one node's own, give `derive` a dict by node.",
    **dict.fromkeys(("avg", "max", "mean", "min", "sum"), "An expression sees one row. Use greatest, least or +."),
}

# What each type that may be cast to is evaluated as.
TYPES = {
    **dict.fromkeys(("TINYINT", "SMALLINT", "INTEGER", "BIGINT"), "BIGINT"),
    **dict.fromkeys(("FLOAT", "DOUBLE"), "DOUBLE"),
    **dict.fromkeys(("VARCHAR", "TEXT"), "VARCHAR"),
    **dict.fromkeys(("TIMESTAMPTZ", "TIMESTAMP WITH TIME ZONE"), "TIMESTAMPTZ"),
    **{name: name for name in ("BOOLEAN", "DATE", "TIMESTAMP", "INTERVAL")},
}
