"""How a live class, function or plan differs from the one that its text makes.

The text has a definition as it was written. An attribute that was assigned later, or a name in its body that has since
been bound to something else, would make the nodes run one thing and the researcher expect another.
"""

import inspect
from collections.abc import Iterator, Mapping, Set
from types import FunctionType
from typing import Any

from fedmq.shared.plans import fields, signatures
from fedmq.shared.plans.plan import Plan

_ABSENT = object()


def of_definition(live: object, loaded: object, state: Set[str]) -> Iterator[str]:
    """The names of what differs between a live class or function and the one that was loaded from its text.

    `state` names the attributes that the text itself assigns as it runs. Those may differ.
    """
    if isinstance(live, type) and isinstance(loaded, type):
        plan_fields = fields.declared(live) if issubclass(live, Plan) else {}
        for name, member in vars(live).items():
            if name not in plan_fields and name not in state:
                yield from _of_member(live, name, member, loaded, state)
        return
    ours, theirs = _function(live), _function(loaded)
    if ours and theirs and any(_differs(value, _defaults(theirs).get(key)) for key, value in _defaults(ours).items()):
        yield f"A default argument of {ours.__name__}"


def of_instance(plan: Plan, state: Set[str]) -> Iterator[str]:
    """The names of the attributes that were set on the plan itself, and hide a method or a value of its class."""
    kind = type(plan)
    exempt = {*fields.declared(kind), *state, "round", "assets"}
    for name, value in vars(plan).items():
        original = inspect.getattr_static(kind, name, _ABSENT)
        replaced = isinstance(original, FunctionType) or (_is_plain(original) and _differs(value, original))
        if replaced and name not in exempt:
            yield f"The attribute {name} of this {kind.__name__}"


def _of_member(live: type, name: str, member: object, loaded: type, state: Set[str]) -> Iterator[str]:
    other = vars(loaded).get(name, _ABSENT)
    if _is_written_in(loaded, other) and _is_written_in(live, member):
        yield from of_definition(member, other, state)
        return
    added = other is _ABSENT and getattr(_function(member), "__module__", None) == live.__module__
    if not name.startswith("_") and (added or _is_written_in(loaded, other) or _differs(member, other)):
        yield f"{live.__name__}.{name}"


def _is_written_in(cls: type, member: object) -> bool:
    inner = member if isinstance(member, type) else _function(member)
    return bool(inner and inner.__qualname__.startswith(f"{cls.__qualname__}."))


def _function(member: object) -> FunctionType | None:
    inner = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    inner = inspect.unwrap(inner) if isinstance(inner, FunctionType) else None
    return inner if isinstance(inner, FunctionType) else None


def _defaults(function: FunctionType) -> Mapping[str, object]:
    return {name: parameter.default for name, parameter in signatures.of(function).parameters.items()}


def _differs(live: object, loaded: object) -> bool:
    if type(loaded) in (dict, list, set) and not loaded and type(live) is type(loaded):
        return False  # a cache or a registry
    return _is_plain(live) and not (_is_plain(loaded) and (live == loaded or repr(live) == repr(loaded)))


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, frozenset, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, complex, str, bytes)
