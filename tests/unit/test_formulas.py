"""A formula is read and never run, and a mistake in it is named with its place."""

import numpy as np
import patsy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fedmq import ConfigError
from fedmq.shared.algorithms.formula import Formula
from fedmq.shared.algorithms.splines import Spline

X = np.linspace(0.5, 9, 30)


@pytest.mark.parametrize(
    "variable", ["np.log(x + 1)", "I((x - 60) ** 2 / 10)", "I(1 / x)", "I(3 - 2 * -x)", "np.sqrt(x)", "I(x >= 4.5)"]
)
def test_a_variable_has_the_values_that_python_gives_it(variable):
    [found] = Formula.parsed(f"y ~ {variable}").variables.values()
    assert_allclose(found.factor.transformed(X), eval(variable, {"np": np, "x": X, "I": np.asarray}), rtol=1e-14)


def test_unusual_names():
    assert Formula.parsed("class ~ Q('blood pressure') + bmi.z + größe").columns == [
        "class",
        "blood pressure",
        "bmi.z",
        "größe",
    ]


@pytest.mark.parametrize(
    ("formula", "words", "marked"),
    [
        ("y ~ a + (b", "malformed", "("),
        ("y ~ a + * b", "malformed", "*"),
        ("y ~ a + lgo(b)", "no function 'lgo'. Did you mean 'log'?", "lgo(b)"),
        ("y ~ a + __import__('os').system('true')", "no function", "__import__('os').system('true')"),
        ("y ~ a + I(a * b)", "write a:b", "I(a * b)"),
        ("y ~ a + (1 | site)", "write `mixed(", "|"),
        ("y ~ blood pressure + a", 'Q("a name")', "blood pressure"),
        ("y ~ cr(a, dof=3)", "no option 'dof'", "cr(a, dof=3)"),
        ("y ~ C(a, Sum)", "Treatment(reference)", "C(a, Sum)"),
        ("y ~ b:offset(a)", "a term of its own", "offset(a)"),
        ("y ~ a ''' + b", "stray", "'"),
        ("y ~ a \\", "stray", "\\"),
        ("y + z ~ a", "one outcome", "y + z "),
    ],
)
def test_a_mistake_is_named_with_its_place(formula, words, marked):
    *problem, shown, marks = str(pytest.raises(ConfigError, Formula.parsed, formula).value).split("\n")
    assert words in problem[0] and shown[marks.index("^") : len(marks)] == marked


def test_a_formula_that_would_multiply_out_for_ever_is_refused():
    names = [f"x{number}" for number in range(40)]
    for terms in ("*".join(names), f"({'+'.join(names)}) ** 30"):
        pytest.raises(ConfigError, Formula.parsed, f"y ~ {terms}").match("too many terms")
    assert len(Formula.parsed(f"y ~ ({'+'.join(names[:12])}) ** 3").terms) == 12 + 66 + 220


@settings(max_examples=500)
@given(
    st.lists(
        st.sampled_from([*"y~+-*:/(),'01 \n=[.#\\", "**", "C(", "I(", "cr(", "node()", "df=", "Treatment("]), max_size=9
    )
)
def test_any_text_is_a_formula_or_a_mistake(tokens):
    try:
        assert all(isinstance(column, str) for column in Formula.parsed("".join(tokens)).columns)
    except ConfigError as error:
        assert len(str(error)) < 600


def test_splines_have_patsys_bases():
    given_knots = {"knots": [3, 4], "lower_bound": 0, "upper_bound": 10}
    assert_allclose(Spline("bs", [0, 3, 4, 10], 2).basis(X)[:, 1:], patsy.bs(X, degree=2, **given_knots), atol=1e-14)
    inner = given_knots | {"lower_bound": 2, "upper_bound": 7}
    assert_allclose(Spline("cr", [2, 3, 4, 7]).basis(X), patsy.cr(X, **inner), atol=1e-13)
