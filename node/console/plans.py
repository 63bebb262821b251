"""The pages on which a steward reviews plans."""

import time

import flask
from flask.typing import ResponseReturnValue
from werkzeug.utils import secure_filename

from fedmq.node.console import code, forms
from fedmq.node.console.context import site
from fedmq.node.console.guard import for_viewers
from fedmq.node.governance import review
from fedmq.node.plans import assets, characters, summary
from fedmq.node.plans.dossier import dossier, name_of, warning
from fedmq.node.state import days
from fedmq.node.state.approvals import APPROVED, PENDING, REJECTED, REVOKED, Approval
from fedmq.node.state.stale import OutOfDate
from fedmq.shared.errors import ConfigError

pages = flask.Blueprint("plans", __name__, url_prefix="/plans")
_A_YEAR = 365 * 86_400


@pages.get("/")
@for_viewers
def index() -> str:
    requests = sorted(site().approvals.all(), key=lambda one: (one.status != PENDING, -one.asked))
    return flask.render_template("plans.html", requests=[(one, name_of(site(), one.hash)) for one in requests])


@pages.get("/<prefix>")
@for_viewers
def show(prefix: str) -> str:
    plan = dossier(site(), prefix)
    return flask.render_template(
        "plan.html",
        plan=plan,
        lines=code.lines(plan.source, is_python=True),
        no_proof=summary.NO_PROOF,
        warning=warning,
        suggested_day=_suggested_day,
        datasets=site().catalog.names(),
    )


@pages.post("/<prefix>")
@forms.shown_again_by(show)
def decide(prefix: str) -> ResponseReturnValue:
    decision, whose = (
        forms.choice("decision", (APPROVED, REJECTED, REVOKED)),
        (forms.text("login"), forms.text("dataset")),
    )
    chosen = next((one for one in site().approvals.of(prefix) if (one.researcher, one.dataset) == whose), None)
    if not chosen:
        raise OutOfDate("The request")
    forms.require_as_shown(chosen.version(decision), "The request")
    if decision == APPROVED:
        review.decide(site(), [chosen], decision, until=_until())
    else:
        review.decide(site(), [chosen], decision, forms.reason())
    return forms.done(f"The plan is {decision} for {chosen.name} on {chosen.dataset}.", ".show", prefix=prefix)


@pages.get("/<prefix>/files/<sha256>")
@for_viewers
def read_asset(prefix: str, sha256: str) -> str:
    asset, path = assets.located(site(), site().approvals.of(prefix), sha256)
    text = assets.text_of(path)
    lines, marks = (None, []) if text is None else (code.lines(text, is_python=False), characters.marks(text))
    return flask.render_template("asset.html", prefix=prefix, asset=asset, lines=lines, marks=marks)


@pages.get("/<prefix>/files/<sha256>/download")
@for_viewers
def download_asset(prefix: str, sha256: str) -> flask.Response:
    asset, path = assets.located(site(), site().approvals.of(prefix), sha256)
    name = secure_filename(asset.path.rpartition("/")[2]) or "file"
    return flask.send_file(path, "application/octet-stream", as_attachment=True, download_name=name)


def _until() -> str:
    if forms.text("ends") == review.NEVER:
        return review.NEVER
    if not (day := forms.text("until")) or day == review.NEVER:
        raise forms.Mend("until", "Give the last day, or press “Approve with no end”.")
    return day


def _suggested_day(request: Approval) -> str:
    """Its own last day if it has one, else the policy's, else a year from now."""
    try:
        end = review.usual_end(site(), request)
    except ConfigError:  # The policy is broken.
        end = None
    return days.last_day(end or time.time() + _A_YEAR).isoformat()
