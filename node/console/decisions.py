"""The pages on which the owner reviews studies, plans and releases."""

import hashlib
import time

import flask
import pygments
from flask import request
from flask.typing import ResponseReturnValue
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from fedmq.node.console.guard import done, site
from fedmq.node.governance import review, study_review
from fedmq.node.site import operator
from fedmq.node.state.approvals import APPROVED, PENDING, REJECTED, REVOKED, Approval
from fedmq.node.state.studies import ENDED
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import visible

pages = flask.Blueprint("decisions", __name__)


@pages.get("/studies")
def studies() -> str:
    shown = [
        (one, one.status_at(time.time()), study_review.columns(site(), one), study_review.consequences(one))
        for one in sorted(site().studies.all(), key=lambda one: (one.status != PENDING, -one.asked))
    ]
    return flask.render_template("studies.html", studies=shown)


@pages.post("/studies/<id>")
def decide_study(id: str) -> ResponseReturnValue:
    form, decision, proposal = request.form, _decision(APPROVED, REJECTED, ENDED), site().studies.get(id)
    study_review.decide(site(), proposal, decision, form.get("reason", "").strip(), form.get("until") or None)
    return done(f"The study of {proposal.name} on {proposal.dataset} is {decision}.", ".studies")


@pages.get("/plans")
def plans() -> str:
    requests = sorted(site().approvals.all(), key=lambda one: (one.status != PENDING, -one.asked))
    return flask.render_template("plans.html", requests=[(one, review.name_of(site(), one)) for one in requests])


@pages.get("/plans/<prefix>")
def plan(prefix: str) -> str:
    found = review.review(site(), prefix)
    site().approvals.note_shown(found.requests)
    marked = pygments.highlight(
        visible(found.source, keep="\n"), PythonLexer(stripnl=False), HtmlFormatter(nowrap=True)
    )
    return flask.render_template("plan.html", plan=found, lines=map(Markup, marked.splitlines()), shown=_shown)


@pages.post("/plans/<prefix>")
def decide_plan(prefix: str) -> ResponseReturnValue:
    form, decision = request.form, _decision(APPROVED, REJECTED, REVOKED)
    chosen = review.select(site(), prefix, decision, form["researcher"], form["dataset"])
    if decision == APPROVED and any(_shown(one) != form["shown"] for one in chosen):
        raise ConfigError("The request has changed since this page was shown. Go back, reload it, and look again.")
    reason = "" if decision == APPROVED else form["reason"].strip()
    review.decide(site(), chosen, decision, reason, form.get("until") or None)
    return done(f"The plan is {decision} for {chosen[0].name} on {chosen[0].dataset}.", ".plan", prefix=prefix)


@pages.get("/releases")
def releases() -> str:
    return flask.render_template("releases.html", releases=site().releases.all()[::-1])


@pages.post("/releases/<int:number>")
def decide_release(number: int) -> ResponseReturnValue:
    decision = _decision(APPROVED, REJECTED)
    release = site().releases.decide(number, decision, operator(), request.form.get("reason", "").strip())
    return done(f"Release {number} for {release.name} is {decision}.", ".releases")


def _decision(*allowed: str) -> str:
    if (decision := request.form["decision"]) not in allowed:
        flask.abort(400)
    if decision != APPROVED and not request.form.get("reason", "").strip():
        raise ConfigError("Give a reason. The researcher is told it.")
    return decision


def _shown(approval: Approval) -> str:
    """A researcher can add assets to a request that is pending."""
    return hashlib.sha256(repr((approval.researcher, approval.assets)).encode()).hexdigest()
