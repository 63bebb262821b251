"""The first page: the connection, the work under way, and what awaits a decision."""

from collections.abc import Sequence

import flask
from flask.typing import ResponseReturnValue

from fedmq.node import health
from fedmq.node.console.guard import done, site
from fedmq.node.jobs import oversight
from fedmq.node.site import Site
from fedmq.node.state.approvals import PENDING, Approval
from fedmq.node.state.releases import Release
from fedmq.node.state.studies import Proposal

pages = flask.Blueprint("overview", __name__)


def awaiting(of: Site) -> dict[str, list[Proposal | Approval | Release]]:
    everything: dict[str, Sequence[Proposal | Approval | Release]] = {
        "studies": of.studies.all(),
        "plans": of.approvals.all(),
        "releases": of.releases.all(),
    }
    return {kind: [one for one in found if one.status == PENDING] for kind, found in everything.items()}


@pages.get("/")
def show() -> str:
    status = site().status()
    return flask.render_template(
        "overview.html",
        running=bool(status),
        problem=health.problem(site(), status),
        paused=site().paused,
        jobs=oversight.listing(site(), status),
        datasets=[site().about(dataset) for dataset in site().catalog.all()],
    )


@pages.post("/jobs/<int:number>/cancel")
def cancel(number: int) -> ResponseReturnValue:
    oversight.cancel(site(), number)
    return done(f"Job {number} is cancelled, and its researcher is told.", ".show")


@pages.post("/pause")
def pause() -> ResponseReturnValue:
    site().set_paused(paused := flask.request.form["paused"] == "yes")
    return done("All work is paused." if paused else "The node takes its work up again.", ".show")
