"""The first page: the connection, the work under way, and what awaits a decision."""

from typing import Any

import flask

from fedmq.node import monitoring
from fedmq.node.console.guard import done, site
from fedmq.node.jobs import oversight
from fedmq.node.site import Site
from fedmq.node.state.approvals import PENDING

pages = flask.Blueprint("overview", __name__)


def awaiting(of: Site) -> dict[str, list[Any]]:
    everything: dict[str, list[Any]] = {"plans": of.approvals.all(), "releases": of.releases.all()}
    return {kind: [one for one in found if one.status == PENDING] for kind, found in everything.items()}


@pages.get("/")
def show() -> str:
    status = site().status()
    return flask.render_template(
        "overview.html",
        running=bool(status),
        problem=monitoring.problem(status),
        paused=site().paused,
        jobs=oversight.listing(site(), status),
        datasets=[site().about(dataset) for dataset in site().catalog.all()],
    )


@pages.post("/jobs/<int:number>/cancel")
def cancel(number: int) -> Any:
    oversight.cancel(site(), number)
    return done(f"Job {number} is cancelled, and its researcher is told.", ".show")


@pages.post("/pause")
def pause() -> Any:
    site().set_paused(paused := flask.request.form["paused"] == "yes")
    return done("All work is paused." if paused else "The node takes its work up again.", ".show")
