"""The page of the node's rules."""

from dataclasses import Field
from typing import Any

import flask
from flask.typing import ResponseReturnValue

from fedmq.node.console import forms
from fedmq.node.console.context import site
from fedmq.node.console.guard import for_viewers
from fedmq.node.governance import access
from fedmq.node.state.policy import RULES, Policy, rule_from
from fedmq.node.state.stale import fingerprint

pages = flask.Blueprint("policy", __name__, url_prefix="/policy")
# It guards the machine and the node's keys, which an account of the console must not be able to open.
_NOT_HERE = ("confine",)
_SECTIONS = {"min_rows": "What may leave", "approval": "Plans", "threads": "Time, memory and disk"}  # by first rules


@pages.get("/")
@for_viewers
def show() -> str:
    policy = site().policy.read()
    return flask.render_template(
        "policy.html", policy=policy, sections=_sections(), not_here=_NOT_HERE, shown=_version(policy)
    )


@pages.post("/")
@forms.shown_again_by(show)
def change() -> ResponseReturnValue:
    forms.require_as_shown(_version(site().policy.read()), "The policy")
    rules: dict[str, object] = {}
    for rule in RULES:
        with forms.about(rule.name):
            text = forms.text(rule.name)
            rules[rule.name] = bool(text) if rule.metadata["kind"] is bool else rule_from(rule.name, text)
    access.set_rules(site(), {name: value for name, value in rules.items() if name not in _NOT_HERE})
    return forms.done("The rules apply now, also to work that is under way.", ".show")


def _sections() -> dict[str, list[Field[Any]]]:
    sections: dict[str, list[Field[Any]]] = {}
    for rule in RULES:
        if rule.name in _SECTIONS:
            rules = sections[_SECTIONS[rule.name]] = []
        rules.append(rule)
    return sections


def _version(policy: Policy) -> str:
    return fingerprint([getattr(policy, rule.name) for rule in RULES])
