"""The pages on which a steward decides on values that were computed through pointers."""

import flask
from flask.typing import ResponseReturnValue

from fedmq.node.console import forms
from fedmq.node.console.context import site
from fedmq.node.console.guard import for_viewers
from fedmq.node.governance import review
from fedmq.node.state.approvals import APPROVED, PENDING, REJECTED

pages = flask.Blueprint("releases", __name__, url_prefix="/releases")


@pages.get("/")
@for_viewers
def index() -> str:
    releases = sorted(site().releases.all(), key=lambda one: (one.status != PENDING, -one.id))
    return flask.render_template("releases.html", releases=releases)


@pages.get("/<int:number>")
@for_viewers
def show(number: int) -> str:
    return flask.render_template("release.html", release=site().releases.get(number))


@pages.post("/<int:number>")
@forms.shown_again_by(show)
def decide(number: int) -> ResponseReturnValue:
    decision = forms.choice("decision", (APPROVED, REJECTED))
    forms.require_as_shown(site().releases.get(number).status, "The request")
    release = review.decide_release(site(), number, decision, "" if decision == APPROVED else forms.reason())
    return forms.done(f"Release {number} for {release.name} is {decision}.", ".show", number=number)
