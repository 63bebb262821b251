"""The audit log's page."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import flask
from flask import request
from flask.typing import ResponseReturnValue

from fedmq.node.console.guard import done, site
from fedmq.node.state.audit import as_csv, matching

pages = flask.Blueprint("audit", __name__, url_prefix="/audit")
_PAGE = 100


def _filtered() -> Iterator[dict[str, Any]]:
    return matching(site().audit.entries(), request.args.get("event", ""), request.args.get("text", ""))


@pages.get("/")
def show() -> str:
    before = request.args.get("before", type=int) or 2**63
    entries = list(deque((entry for entry in _filtered() if entry["number"] < before), _PAGE + 1))
    more = len(entries) > _PAGE
    return flask.render_template("audit.html", entries=entries[more:][::-1], more=more, events=site().audit.events())


@pages.post("/verify")
def verify() -> ResponseReturnValue:
    count, link = site().audit.verify()
    return done(f"The audit log is whole: {count:,} entries, ending in {link}", ".show")


@pages.get("/export.csv")
def export() -> flask.Response:
    headers = {"Content-Disposition": f'attachment; filename="audit-{site().home.name}.csv"'}
    return flask.Response(as_csv(_filtered()), headers=headers, mimetype="text/csv")
