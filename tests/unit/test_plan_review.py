"""What is said of a plan's text, and how a message reads in the console."""

import ast
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmq.node.console import code, wording
from fedmq.node.plans import characters, likeness
from fedmq.node.plans.summary import summarised
from support import ROOT
from support.plans import Linear, Logistic, Net

COLUMNS = ["a", "b", "c", "y", "value", "weight", "age"]


def test_a_summary_says_what_is_trained_and_which_columns_are_named():
    torch, sklearn = (summarised(plan.source(), COLUMNS, size) for plan, size in ((Net(), 3 << 20), (Logistic(), 0)))
    assert "a neural network" in torch.does and "3.0 MiB" in torch.leaves and torch.variable == ["lr", "hidden"]
    assert "SGDClassifier" in sklearn.does and sklearn.fixed == {"target": "y"}
    for summary in (torch, sklearn):
        assert (summary.columns, summary.reads_other_columns, summary.concerns) == (["a", "b", "c", "y"], False, [])
    whole = summarised("x = source.frame().age + model.weight", COLUMNS, 0)
    assert whole.columns == ["age"] and whole.reads_other_columns


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("import base64, math", "package base64"),
        ("from os.path import join", "package os"),
        ("eval(text)", "runs or looks up code"),
        ("torch.load(self.assets['x'])", "reads or writes a file"),
        ("model.weight.data[0] = x", "sets weights"),
        ("model.bias.copy_(x)", "sets weights"),
        ("frame.iloc[3]", "single out"),
        (f"x = '{'QUJD' * 200}'", "in disguise"),
        ("def train_round(self): ...", "loop of its own"),
        ("model.eval()", None),
    ],
)
def test_what_deserves_a_closer_look(line, words):
    found = summarised(f"import torch\n{line}\n", [], 0).concerns
    assert [(one.line, words in one.text) for one in found] == ([(2, True)] if words else [])


def test_a_concern_is_on_the_line_that_is_shown_and_no_text_breaks_the_summary():
    assert [one.line for one in summarised("# a" + "\r" * 5 + "x = 1\r\nimport os", [], 0).concerns] == [2]
    assert summarised(f"FIXED = {{'a': 1{'0' * 400} + 1j}}", [], 0).fixed == {}


_LINES = st.lists(st.sampled_from(["a", "b", "c", "", "-a", "@@"]), min_size=1, max_size=30)


@given(_LINES, _LINES)
def test_a_diff_leads_from_the_old_text_to_the_new(old, new):
    made, rest = [], list(old)
    for line in likeness.diff("\n".join(old), "\n".join(new)):
        if line.startswith("@@"):
            made += [rest.pop(0) for _ in range(int(line.split()[3]) - 1 - len(made))]
        assert line[0] in "@+" or rest.pop(0) == line[1:]
        made += [line[1:]] if line[0] in " +" else []
    assert made + rest == new


def test_a_copy_is_near_whatever_it_is_called_or_padded_with():
    source = Net().source()
    renamed = re.sub(r"\b(Net|layers|batch|FEATURES)\b", r"\1_2", source) + "\n# A remark.\n" + Linear().source()
    assert likeness.share_kept(source, renamed) > 0.95
    assert likeness.share_kept(source, Linear().source()) < 0.7 > likeness.share_kept(Linear().source(), source)


def test_marks_are_by_line_and_leave_accents_alone():
    found = characters.marks("# café\nx = 'pаss\u202e'\n\t\u212a = 1\r\n")
    assert [(one.line, one.kind, ord(one.character)) for one in found] == [
        *((2, "lookalike", 0x430), (2, "hidden", 0x202E)),
        *((3, "hidden", 9), (3, "lookalike", 0x212A), (3, "hidden", 13)),
    ]


@given(st.text(st.sampled_from("a1 \n\r\x0c'\"#\\{}f\ufeff\u202e\u2028а"), max_size=40), st.booleans())
def test_the_page_has_every_character_on_its_own_line_and_marks_the_doubtful(text, is_python):
    lines = code.lines(text, is_python)
    assert ["".join(piece.text for piece in line) for line in lines] == text.removesuffix("\n").split("\n")
    marked = {
        (number, one) for number, line in enumerate(lines, 1) for piece in line if piece.doubt for one in piece.text
    }
    assert marked == {(mark.line, mark.character) for mark in characters.marks(text)}


@pytest.mark.parametrize(
    ("message", "expected", "fields"),
    [
        ("Say --skip 3 or --keep 3.", "Use “Lines to leave out: 3” or “Lines that are patients: 3”.", ["skip", "keep"]),
        ("'--text' is odd. Say which with --decimal.", "'--text' is odd. Say which with “Decimal mark”.", ["decimal"]),
        ("Correct them, or --hide it.", "Correct them, or name it in “Columns to hide”.", ["hide"]),
        ("It is held. Its owner runs `fedmq node dataset spent a.b E`. More.", "It is held. More.", []),
    ],
)
def test_a_flag_becomes_its_field(message, expected, fields):
    assert (wording.reworded(message), wording.fields_in(message)) == (expected, fields)


def test_every_flag_that_a_reader_speaks_of_has_a_field():
    sources = [*(ROOT / "node/datasets").rglob("*.py"), *(ROOT / "node/state").glob("[lqrd]*.py")]
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_text())))
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    flags = {flag for text in texts for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]+", text)}
    assert len(flags) > 25 and {flag for flag in flags if "--" in wording.reworded(f"Use {flag}.")} == {"--lift"}


def test_a_fixed_list_is_shown_whole_and_only_a_long_text_is_cut():
    features = [f"laboratory_value_{number}" for number in range(40)]
    fixed = summarised(f"FIXED = { {'features': features, 'remarks': ['x' * 400, 'last']} }", [], 0).fixed
    assert fixed == {"features": ", ".join(features), "remarks": f"{'x' * 300}..., last"}
