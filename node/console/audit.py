"""The audit log's page."""

import flask
from flask import request
from flask.typing import ResponseReturnValue

from fedmq.node.console import downloads, forms
from fedmq.node.console.context import site
from fedmq.node.console.guard import for_viewers
from fedmq.node.state.audit import as_csv

pages = flask.Blueprint("audit", __name__, url_prefix="/audit")
_PAGE = 100
_SEARCHED = 200_000  # entries that one page looks through for a text


@pages.get("/")
@for_viewers
def show() -> str:
    log, event, text = site().audit, forms.text("event"), forms.text("text")
    stop = min(max(0, request.args.get("before", 2**62, type=int)), log.last_number() + 1)
    among = range(max(0, stop - _SEARCHED) if text else 0, stop)
    entries = log.latest(_PAGE + 1, event, text, among)[::-1]
    older = entries[_PAGE - 1]["number"] if len(entries) > _PAGE else among.start if among.start > 1 else None
    return flask.render_template("audit.html", entries=entries[:_PAGE], among=among, older=older, events=log.events())


@pages.post("/verify")
@for_viewers
@forms.shown_again_by(show)
def verify() -> ResponseReturnValue:
    return forms.done(site().verify_audit(), ".show")


@pages.get("/export.csv")
@for_viewers
def export() -> flask.Response:
    return downloads.csv(as_csv(site().audit.entries(forms.text("event"), forms.text("text"))), "audit")
