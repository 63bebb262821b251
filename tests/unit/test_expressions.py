"""Expressions against pandas, and what they may not do."""

import json
import operator

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmq import ConfigError, DataError, FedmqError, PolicyError
from fedmq.node.governance import registration
from fedmq.node.state.reading import Reading
from fedmq.shared.data.expressions import syntax, writing
from fedmq.shared.data.expressions.evaluation import evaluated, meets
from fedmq.shared.data.table import Series, Table

FRAME = pd.DataFrame(
    {
        "mrn": [11, 12, 13, 14],
        "age": pd.array([10, 20, None, 40], "Int64"),
        "dose": np.array([0.1, 0.2, np.nan, 0], np.float32),
        "arm": ["Drug", "placebo", None, "Drug"],
        "given": ["drug", "drug", "drug", "drug"],
        "frail": [True, False, True, True],
        "day": pd.to_datetime(["2021-12-31", "2022-01-01", None, "2022-03-01"]),
        "icd": ["I21.0", "1.5", "o'x", "E11"],
        "systolic bp": [120.0, 140, 160, 180],
    }
)
TABLE = registration.read(FRAME, Reading(identifier="mrn"))[0]


def values(expression, table=TABLE):
    return [None if pd.isna(value) else value for value in evaluated(expression, table).plain().tolist()]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("age >= 18", [0, 1, None, 1]),
        ("dose != 0.1", [0, 1, None, 1]),
        ("dose <= 0.1", [1, 0, None, 1]),
        ("arm = 'drug'", [1, 0, None, 1]),
        ("ARM NOT IN ('DRUG', 'other')", [0, 1, None, 0]),
        ("CASE arm WHEN 'drug' THEN 'treated' WHEN 'PLACEBO' THEN 'not' END", ["treated", "not", None, "treated"]),
        ("day >= '20220101'", [0, 1, None, 1]),
        ("day BETWEEN '2022' AND DATE '2022-02-01'", [0, 1, None, 0]),
        ("day - DATE '2021-01-01'", [364, 365, None, 424]),
        ("day - '2021-01-01' > INTERVAL 365 DAY", [0, 0, None, 1]),
        ("year(day + INTERVAL 1 DAY)", [2022, 2022, None, 2022]),
        ("date_sub('year', day, DATE '2030-01-01')", [8, 8, None, 7]),
        ("frail + (age > 15)", [1, 1, None, 2]),
        ("frail = 1 AND NOT age < 20", [0, 0, None, 1]),
        ('"Systolic_BP" // 50 + age % 3', [3, 4, None, 4]),
        ("coalesce(age, 7) / 2", [5, 10, 3.5, 20]),
        ("nullif(age, 10)", [None, 20, None, 40]),
        ("upper(left(icd, 1)) || '{0}'", ["I{0}", "1{0}", "O{0}", "E{0}"]),
        ("icd LIKE 'I2%' OR icd = 'o''x'", [1, 0, 1, 0]),
        ("replace(icd, '.', '')", ["I210", "15", "o'x", "E11"]),
        ("replace(arm, 'RU', '-')", ["D-g", "placebo", None, "D-g"]),
        # A label that was chosen from columns still matches in any spelling.
        ("coalesce(arm, 'unknown') = 'drug'", [1, 0, 0, 1]),
        ("CASE WHEN age > 15 THEN arm ELSE 'none' END IN ('DRUG')", [0, 0, 0, 1]),
        ("CAST(arm AS VARCHAR) = 'drug'", [1, 0, None, 1]),
        ("arm = given", [1, 0, None, 1]),
        ("coalesce(arm, given) = 'DRUG'", [1, 0, 1, 1]),
        ("given = coalesce(arm, 'DRUG')", [1, 0, 1, 1]),
        ("coalesce(given, arm) = if(age < 15, arm, 'Drug')", [1, 1, 1, 1]),
        ("arm = 'drug' AND given LIKE 'd%' AND lower(arm) = 'drug'", [1, 0, None, 1]),
        # A number is written alike, however a site stores it.
        ("'p' || \"systolic bp\" || frail", ["p1201", "p1400", "p1601", "p1801"]),
        ("concat(dose, '/', -0.0 * age)", ["0.1/0", "0.2/0", "/", "0/0"]),
        ("CAST(age / 4 AS VARCHAR)", ["2.5", "5", None, "10"]),
        # What fails for a row is NULL there.
        ("age / dose", [100, 100, None, None]),
        ("round(ln(dose), 1)", [-2.3, -1.6, None, None]),
        ("CAST(icd AS DOUBLE)", [None, 1.5, None, None]),
        ("age * 461168601842738790 > 0", [1, 1, None, None]),
        ("pow(15 - age, 0.5) > 1", [1, None, None, None]),
        ("exp(age * 30) > 0", [1, 1, None, None]),
        ("month(make_date(2020, age, 1))", [10, None, None, None]),
    ],
)
def test_values(expression, expected):
    assert values(expression) == expected


@pytest.mark.parametrize(
    "criterion",
    [
        "icd LIKE 'I21%'",
        "NOT (icd NOT LIKE 'i21%')",
        "starts_with(icd, 'I2') AND NOT ends_with(icd, 'X')",
        "contains(icd, 'I21')",
        "left(icd, 3) = 'I21'",
        "split_part(icd, '.', 1) IN ('I21', 'É1')",
        "CASE substr(icd, 1, 1) WHEN 'I' THEN true WHEN 'E' THEN false END",
        "replace(icd, 'I2', '') = '1.0'",
        "replace(icd, 'I2', '\\1') = '\\11.0' AND replace(icd, '', '') = icd",
        "strpos(icd, 'I2') = 1",
        "position('I2' IN icd) = 1",
        "split_part(icd, 'I', 2) = '21.0'",
        "split_part(icd || 'x', upper(left(icd, 1)), 2) = '21.0x'",
        "regexp_extract(icd, 'I(\\d+)', 1) = '21'",
        "length(regexp_extract(icd, 'I\\d+')) = 3",
        "ltrim(icd, 'IE') = '21.0'",
        "icd BETWEEN 'I20' AND 'I25'",
        "icd >= 'I20' AND icd < 'I26'",
        "regexp_matches(icd, '^I2[0-5]\\D')",
    ],
)
def test_a_part_of_a_label_matches_however_a_site_writes_it(criterion):
    for codes in (["I21.0", "E11.9", None], ["i21.0", "e11.9", None]):
        table = registration.read(pd.DataFrame({"icd": codes}), Reading())[0]
        assert values(criterion, table) == [1, 0, None]


@pytest.mark.parametrize(
    "criterion",
    [
        "g LIKE 'A%'",
        "left(g, 1) IN ('A')",
        "regexp_matches(g || '', '^A')",
        "strpos(g, 'A') = 1",
        "length(replace(g, 'A', '')) < length(g)",
        "regexp_extract(g, '^A') != ''",
    ],
)
def test_case_counts_where_it_is_the_meaning(criterion):
    table = registration.read(pd.DataFrame({"g": ["AA", "Aa", "aa", "absent"]}), Reading())[0]
    assert values(criterion, table) == [1, 1, 0, 1]


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "+05:30", "-03:00", "Europe/Paris"])
def test_times_are_read_by_the_clock_of_their_zone(zone):
    times = pd.Series(pd.date_range("2024-10-26 20:00", periods=12, freq="h", tz=zone))
    table = registration.read(pd.DataFrame({"seen": times, "first": times[0]}), Reading())[0]
    assert values("hour(seen)", table) == times.dt.hour.tolist()
    assert values('round(24 * (seen - "first"))', table) == list(range(12))
    assert values("seen >= '2024-10-27'", table) == (times.dt.day == 27).tolist()
    for limit in (times[7], times[7].tz_convert("America/New_York")):
        assert meets(writing.criterion("seen", ">=", limit), table).tolist() == (times >= limit).tolist()
    pytest.raises(DataError, meets, "day < '2022-01-01T00:00+01:00'", TABLE).match("has no time zone")


@pytest.mark.parametrize(
    ("expression", "kind", "words", "marked"),
    [
        ("frail AND agee > 1", DataError, "no column 'agee'. Did you mean 'age'?", "agee"),
        ("'é' = icd OR lenght(icd) > 1", ConfigError, "Did you mean 'length'?", "lenght(icd)"),
        ("age > 1 AND AND frail", ConfigError, "no SQL expression", "A"),
        ("1 + log(age)", ConfigError, "ln or log10", "log(age)"),
        ("-age ** 2", ConfigError, "pow", "-age ** 2"),
        ("frail OR age > 'old'", DataError, "a number cannot be compared", "age > 'old'"),
        ("icd = 5", DataError, "text cannot be compared", "icd = 5"),
        ("day > '01/02/2021'", DataError, "Write one as 2024-12-31", "day > '01/02/2021'"),
        ("age = NULL", DataError, "IS NULL", "age = NULL"),
        ("date_diff('dayz', day, day)", DataError, "dayz", "date_diff('dayz', day, day)"),
        ("regexp_matches(icd, '(')", DataError, "missing )", "regexp_matches(icd, '(')"),
        ("frail AND mrn = 11", PolicyError, "identifies patients", "mrn"),
    ],
)
def test_a_mistake_is_named_with_its_place(expression, kind, words, marked):
    with pytest.raises(kind) as raised:
        evaluated(expression, TABLE)
    *problem, shown, marks = str(raised.value).split("\n")
    assert words in problem[0] and shown[marks.index("^") : len(marks)] == marked


@pytest.mark.parametrize(
    "expression",
    [
        *(
            "read_text('/etc/passwd')",
            "getenv('HOME')",
            "random()",
            "now()",
            "current_setting('threads')",
            "error(icd)",
        ),
        *("(SELECT max(age) FROM t)", "sum(age)", "lag(age) OVER ()", "row_number() OVER ()", "age IN (SELECT 1)"),
        *("age FROM t", "age WHERE frail", "age, dose", "age; DROP TABLE t", "age AS b", "1 UNION SELECT 2", "*", "#1"),
        *("COLUMNS('m.*')", "$1", "[age]", "icd[1]", "icd.lower()", "system.abs(age)", "abs(DISTINCT age)", "x -> x"),
        *("repeat(icd, 1000000000)", "replace(icd, 'a', 'aaaa')", "age::UNION(a INT)", "icd COLLATE nocase", "", "\0"),
    ],
)
def test_only_what_is_on_the_list_is_allowed(expression):
    pytest.raises(ConfigError, evaluated, expression, TABLE)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("'" + "x" * syntax.MAX_LENGTH + "'", "at most 1,000,000 characters"),
        ("abs(" * 101 + "age" + ")" * 101, "nests at most 100"),
        ("+".join(["age"] * 102), "nests at most 100"),
        (" OR ".join(["frail"] * 3000), "at most 5,000 names"),
        ("CASE " * 40 + "age" + " WHEN 1 THEN 2 WHEN 2 THEN 1 END" * 40, "between CASE and its WHEN"),
    ],
    ids=["length", "brackets", "chain", "words", "copies"],
)
def test_limits(expression, words):
    message = str(pytest.raises(ConfigError, evaluated, expression, TABLE).value)
    assert words in message and len(message) < 500


@pytest.mark.parametrize(
    "expression",
    ["age >= 18", "18 < age AND arm IN ('a', 'b')", "NOT frail", "age NOT BETWEEN -1 AND 2", "day > DATE '2020-01-01'"],
)
def test_comparisons_of_one_column_with_constants_need_no_study(expression):
    assert syntax.parsed(expression).is_plain and syntax.parsed(f"{expression} AND dose IS NOT NULL").is_plain


@pytest.mark.parametrize(
    "expression",
    ["age > dose", "age + 1 > 2", "frail OR age > 1", "NOT (frail AND age > 1)", "icd LIKE 'I%'", "1 IN (age, dose)"],
)
def test_any_other_does(expression):
    assert not syntax.parsed(expression).is_plain and not syntax.parsed(f"({expression}) = true").is_plain


OPERATORS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}


@given(st.lists(st.floats(allow_infinity=False), min_size=1, max_size=5), st.sampled_from(list(OPERATORS)), st.data())
def test_a_criterion_on_numbers_is_that_of_numpy(numbers, op, data):
    limit = data.draw(st.sampled_from([0.0, np.inf, *(number for number in numbers if number == number)]))
    table = Table({"x": Series("float", np.array(numbers))})
    expected = OPERATORS[op](np.array(numbers), limit) & ~np.isnan(numbers)
    assert meets(writing.criterion("x", op, limit), table).tolist() == expected.tolist()


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1) | st.text("'\"\\-;{}() ", min_size=1))
def test_a_name_and_a_value_stay_data(text):
    table = Table({text: Series("text", np.array([0, 1, -1]), json.dumps([text, f"not {text}"]))})
    assert meets(writing.criterion(text, "==", text), table).tolist() == [True, False, False]


TOKENS = ["age", "dose", "arm", "day", "frail", "1", "0.5", "'a'", "NULL", "(", ")", ",", "+", "-", "/", "=", "<", "||"]
TOKENS += ["AND", "NOT", "IN (", "IS", "CASE", "WHEN", "THEN", "END", "abs(", "year(", "left(", "coalesce(", "::INT"]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(TOKENS), max_size=7))
def test_whatever_passes_without_rows_passes_with_them(tokens):
    expression = " ".join(tokens)
    try:
        expected = evaluated(expression, TABLE.subset(np.arange(0))).type
    except FedmqError:
        pytest.raises(FedmqError, evaluated, expression, TABLE)
    else:
        assert evaluated(expression, TABLE).type == expected
