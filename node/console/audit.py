"""The audit log's page."""

from typing import Any

import flask
from flask import request
from flask.typing import ResponseReturnValue

from fedmq.node.console.guard import done, site
from fedmq.node.state.audit import as_csv

pages = flask.Blueprint("audit", __name__, url_prefix="/audit")
_PAGE = 100


def _filter() -> dict[str, Any]:
    return {name: request.args.get(name, "") for name in ("event", "text")}


@pages.get("/")
def show() -> str:
    entries = site().audit.latest(_PAGE + 1, before=request.args.get("before", type=int), **_filter())
    more = len(entries) > _PAGE
    return flask.render_template("audit.html", entries=entries[more:][::-1], more=more, events=site().audit.events())


@pages.post("/verify")
def verify() -> ResponseReturnValue:
    count, link = site().audit.verify()
    return done(f"The audit log is whole: {count:,} entries, ending in {link}", ".show")


@pages.get("/export.csv")
def export() -> flask.Response:
    headers = {"Content-Disposition": f'attachment; filename="audit-{site().home.name}.csv"'}
    return flask.Response(as_csv(site().audit.entries(**_filter())), headers=headers, mimetype="text/csv")
