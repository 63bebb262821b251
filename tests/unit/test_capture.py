"""Capturing plans from modules that are written for each test, and running the text without those modules."""

import importlib
import sys
import textwrap
from typing import Literal

import pytest

import fedmq
from fedmq import PlanError
from fedmq.shared.plans import loading


@pytest.fixture
def captured(tmp_path, monkeypatch):
    """Write `study.py` and other modules, and return the text of `study.Plan` and the plan that it loads."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name, module in list(sys.modules.items()):
            if str(tmp_path) in str(vars(module).get("__file__") or vars(module).get("__path__")):
                del sys.modules[name]

    def capture(study, **modules):
        files = {"study": "import fedmq\n" + textwrap.dedent(study), **modules}
        for name, text in files.items():
            path = tmp_path / f"{name.replace('__', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        source = importlib.import_module("study").Plan().source()
        forget()
        for path in tmp_path.rglob("*.py"):
            path.unlink()
        return source, loading.load(source, {})

    yield capture
    forget()


def test_only_what_the_plan_uses_is_captured_with_its_comments(captured):
    source, plan = captured("""
        import os, math
        import numpy as np
        from collections import Counter as Tally
        SECRET = "unused"
        WIDTH = 4 * 8
        TABLE = {"a": (1, 2.5), "b": [None, float("inf")], "c": {3}, "f": math.sqrt}

        def unused(): return os.environ

        def doubled(x, factor=WIDTH):  # why it doubles
            return np.float64(x) * factor

        class Plan(fedmq.SklearnPlan):
            def model(self):
                return doubled(2), Tally("aa")["a"], TABLE
    """)
    assert plan.model() == (64, 2, {"a": (1, 2.5), "b": [None, float("inf")], "c": {3}, "f": __import__("math").sqrt})
    assert "WIDTH = 32" in source and "# why it doubles" in source
    assert "unused" not in source and "import os" not in source


def test_local_modules_and_packages_even_with_clashing_names(captured):
    _, plan = captured(
        """
        import helpers
        import tools.deep
        from other import shifted as moved
        SCALE = 1000

        class Plan(fedmq.SklearnPlan):
            def model(self):
                scaled = helpers.scaled(1)
                return scaled, moved(1), tools.deep.NAME, f"{helpers.SCALE}", SCALE, max(1, 2), helpers.max()
        """,
        helpers="SCALE = 10\ndef scaled(x): return x * SCALE\ndef max(): return 'mine'",
        other="import helpers\nSCALE = 100\ndef shifted(x): return helpers.scaled(x) + SCALE",
        tools__deep="NAME = 'deep'",
    )
    assert plan.model() == (10, 110, "deep", "10", 1000, 2, "mine")


def test_decorators_bases_and_cycles(captured):
    _, plan = captured(
        """
        import dataclasses, enum, functools, logging
        import torch
        from base import Base
        log = logging.getLogger(__name__)
        DTYPE = torch.float64
        square = lambda x: x * x

        def negated(function):
            def wrapper(*arguments): return -function(*arguments)
            return wrapper

        @negated
        def three(): return 3

        @functools.lru_cache(maxsize=None)
        def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        class Side(enum.Enum):
            LEFT = 1
        FAVOURITE = Side.LEFT

        @dataclasses.dataclass(frozen=True)
        class Size:
            width: int = 5

        class Parent:
            def child(self): return Child()
        class Child(Parent): pass

        class Plan(Base):
            @property
            def size(self): return Size().width
            @staticmethod
            @torch.no_grad()
            def grad(): return torch.is_grad_enabled()
            def model(self):
                log.debug("built")
                kinds = isinstance(Parent().child(), Parent), FAVOURITE is Side.LEFT, DTYPE is torch.float64
                return super().model(), three(), fibonacci(10), square(4), self.size, self.grad(), kinds
        """,
        base="import fedmq\nclass Base(fedmq.TorchPlan):\n    depth: int = 2\n    def model(self): return self.depth",
    )
    assert plan.model() == (2, -3, 55, 16, 5, False, (True, True, True))


def test_submodules_star_imports_and_annotations_that_exist_only_for_type_checkers(captured):
    source, plan = captured(
        "from typed import Plan",
        typed="""
        from __future__ import annotations
        import xml.dom.minidom
        from math import *
        from typing import TYPE_CHECKING, Literal
        import fedmq
        if TYPE_CHECKING:
            from nowhere import Frame
        Mode = Literal["a", "b"]

        class Plan(fedmq.SklearnPlan):
            mode: Mode = "a"
            def model(self) -> Frame:
                return xml.dom.minidom.parseString("<a/>").firstChild.tagName, floor(tau)
        """,
    )
    assert plan.model() == ("a", 6)
    assert "import xml.dom.minidom" in source and source.endswith("VARIABLE = ('mode',)\n")


def test_a_plan_made_inside_a_function_keeps_its_closure_and_its_strings():
    def make(factor):
        class Inner(fedmq.SklearnPlan):
            def model(self):
                return (
                    factor,
                    """two
                lines""",
                )

        return Inner()

    assert loading.load(make(7).source(), {}).model() == make(7).model()


@pytest.mark.parametrize(
    ("setup", "use", "advice"),
    [
        ("import numpy; MEANS = numpy.ones(3)", "MEANS", r"MEANS is or holds a ndarray.*\.tolist\(\)"),
        ("import pandas; FRAMES = [pandas.DataFrame()]", "FRAMES", "FRAMES is or holds a DataFrame"),
        ("", "undefined", "uses undefined, which is not defined"),
        ("", "__file__", "Send them as `assets`"),
        ("import helpers", "vars(helpers)", "uses your module helpers itself"),
        ("def late():\n    import helpers", "late", "Move that import to the top"),
        ("exec('def hidden(): pass')", "hidden", "source of hidden cannot be found"),
        ("import functools\ndef slow(): pass\nfast = functools.cache(slow)", "fast", "as a @decorator"),
        ("WORDS = list(range(10**5))", "WORDS", "too long for anyone to review"),
        ("class Config: decay = 0\nConfig.decay = 5", "Config", "Config.decay is not what the text"),
        ("W = 1\nclass Config: width = W\nW = 2", "Config", "Config.width is not"),
        ("W = 1\ndef scaled(x, w=W): pass\nW = 5", "scaled", "A default argument of scaled"),
        ("class Net:\n    def run(self): pass\nNet.run = lambda self: 1", "Net", "Net.run is not"),
        ("LOOP = []; LOOP.append(LOOP)", "LOOP", "contains itself"),
    ],
)
def test_what_cannot_be_captured_says_what_to_change(captured, setup, use, advice):
    with pytest.raises(PlanError, match=advice):
        captured(f"{setup}\nclass Plan(fedmq.SklearnPlan):\n    def model(self): return {use}", helpers="")


def test_code_that_has_been_tried_here_is_still_captured(captured):
    _, plan = captured("""
        import torch
        class Own(torch.optim.SGD):
            made, cache = 0, {}
            def __init__(self, parameters, memo={}):
                super().__init__(parameters, 0.1)
                Own.made += 1
                self.cache["a"] = memo["a"] = 1

        class Plan(fedmq.SklearnPlan):
            def model(self):
                return Own([torch.ones(1, requires_grad=True)]).made
        Plan().model()
    """)
    assert plan.model() == 1


def test_types_that_expressions_make(captured):
    _, plan = captured("""
        import collections, enum, typing
        T, Batch = typing.TypeVar("T"), tuple[list[int] | None, ...]
        Pair = collections.namedtuple("Pair", "x y", defaults=[2])
        class Side(enum.Flag):
            LEFT, RIGHT = 1, 2
        BOTH = Side.LEFT | Side.RIGHT

        class Plan(fedmq.SklearnPlan):
            def model(self, unused: T = None):
                return Batch, Pair(1)._asdict(), BOTH.value
    """)
    assert plan.model() == (tuple[list[int] | None, ...], {"x": 1, "y": 2}, 3)


class Fields(fedmq.TorchPlan):
    hidden: tuple[int, ...] = (8, 8)
    activation: Literal["relu", "tanh"] = "relu"
    dropout: float | None = None
    bias: bool = True
    target: str = "disease"
    features: tuple[str, ...] = ()


def test_numbers_and_choices_vary_under_one_text_and_free_strings_do_not():
    text = Fields().source()
    assert Fields(hidden=[4], activation="tanh", dropout=0.5, bias=False, lr=1).source() == text
    assert "'target': 'age'" in Fields(target="age").source()
    assert "'features': ('age',)" in Fields(features=("age",)).source()
    assert vars(loading.load(text, {"hidden": (3,), "lr": 1}))["hidden"] == (3,)


@pytest.mark.parametrize(
    "fields", [{"target": "name"}, {"activation": "os.system"}, {"hidden": ("x",)}, {"features": ("name",)}, {"x": 1}]
)
def test_a_request_cannot_smuggle_text_into_an_approved_plan(fields):
    with pytest.raises(PlanError):
        loading.load(Fields().source(), fields)


def test_mistakes_with_fields():
    with pytest.raises(PlanError, match="no field hiden. Its fields: lr, hidden"):
        Fields(hiden=3)
    with pytest.raises(PlanError, match="Fields.lr must be float, not '0.1'"):
        Fields(lr="0.1")
    with pytest.raises(PlanError, match="would hide the method"):
        type("Named", (fedmq.TorchPlan,), {"__annotations__": {"optimizer": str}, "optimizer": "adam"})()
    (plan := Fields()).local_parameters = ["2.*"]
    with pytest.raises(PlanError, match="attribute local_parameters of this Fields"):
        plan.source()
    with pytest.raises(PlanError, match="Declare them as fields"):
        type("Stateful", (fedmq.TorchPlan,), {"__init__": lambda self: None})
