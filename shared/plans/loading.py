"""From a plan's text back to a plan. The text ends with three assignments:

PLAN = Heart                     the class
FIXED = {'target': 'disease'}    the fields whose values are part of what is approved
VARIABLE = ('lr', 'hidden')      the fields that a request may set

That of an analysis has a fourth. It is read without running the text, by the owner's review and by the worker alike:

ANALYSIS_STEPS = {'gram': 'summed', 'residual': 'column'}
"""

import ast
import linecache
import sys
import types
from collections.abc import Mapping
from functools import lru_cache

from fedmq.shared import syntax
from fedmq.shared.errors import PlanError
from fedmq.shared.optim import registry
from fedmq.shared.plans.plan import Plan, variable_values
from fedmq.shared.serde.messages import plan_hash
from fedmq.shared.text import is_name

FILE_PREFIX = "<plan "
STEPS = "ANALYSIS_STEPS"
TRAILER = ("PLAN", "FIXED", "VARIABLE", STEPS)
SUMMED, COLUMN = "summed", "column"


def load(source: str, fields: Mapping[str, object]) -> Plan:
    """Run a plan's text, and make the plan with these variable `fields`.

    On a node, only a confined worker calls this, and only after approval.
    """
    filename = f"{FILE_PREFIX}{plan_hash(source)[:12]}>"
    module = types.ModuleType(module_name(source))
    # So that a traceback shows the plan's lines.
    linecache.cache[filename] = (len(source), None, [f"{line}\n" for line in source.split("\n")], filename)
    sys.modules[module.__name__] = module  # Dataclasses and type hints look their module up by name.
    with registry.keeping_first():
        exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    if not fields.keys() <= set(module.VARIABLE):
        raise PlanError("The request sets a field whose value is part of the plan's text.")
    plan = module.PLAN(**module.FIXED, **fields)
    if not isinstance(plan, Plan) or not fields.keys() <= variable_values(plan).keys():
        raise PlanError("The request sets a field to something other than numbers and listed choices.")
    return plan


def module_name(source: str) -> str:
    return f"{registry.PLAN_MODULES}{plan_hash(source)[:12]}"


@lru_cache(256)
def summary(source: str) -> Mapping[str, str]:
    """The values of the last assignments as text, read without running anything. Empty if it cannot be parsed."""
    try:
        return {
            statement.targets[0].id: ast.unparse(statement.value)
            for statement in syntax.parse(source).body
            if isinstance(statement, ast.Assign)
            and isinstance(statement.targets[0], ast.Name)
            and statement.targets[0].id in TRAILER
        }
    except syntax.UNREADABLE:
        return {}


@lru_cache(32)
def steps(source: str) -> Mapping[str, str] | None:
    """The kind of each step of an analysis, by its name. None for any other plan."""
    if STEPS not in source or not (written := summary(source).get(STEPS)):
        return None
    try:
        listed = ast.literal_eval(syntax.parse_expression(written)).items()
        return {name: kind for name, kind in listed if is_name(name) and kind in (SUMMED, COLUMN)}
    except (*syntax.UNREADABLE, TypeError, AttributeError):
        return {}
