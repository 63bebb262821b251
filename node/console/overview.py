"""The first page: how the node is, and the work under way, which can be stopped here. It needs no policy."""

from typing import Any

import flask
from flask import request
from flask.typing import ResponseReturnValue

from fedmq.node import health
from fedmq.node.console import forms, inbox
from fedmq.node.console.context import site
from fedmq.node.console.guard import for_viewers
from fedmq.node.jobs import oversight
from fedmq.node.notifying import FAILURE
from fedmq.node.plans.dossier import name_of
from fedmq.node.state.stale import fingerprint
from fedmq.shared.errors import ConfigError

pages = flask.Blueprint("overview", __name__)
_QUIET_RUNS = 5  # on the overview, beside all that are active or cancelled
_RUNS_A_PAGE = 50


@pages.get("/")
@for_viewers
def show() -> str:
    status = site().status()
    jobs = oversight.listing(site(), status)
    everything = _runs(jobs)
    # One that is between two rounds has just been heard of, so it is among them.
    quiet = sorted((run for run in everything if run["status"] == "quiet"), key=lambda run: -run["last_used"])
    known = {run["id"] for run in everything}
    return flask.render_template(
        "overview.html",
        running=bool(status),
        is_connected=bool(status and not status["trouble"]),
        problem=health.problem(site(), status),
        paused=site().paused,
        pause_shown=_pause_version(),
        runs_unasked=_runs_unasked(),
        notifying_failure=site().database.setting(FAILURE),
        inbox=inbox.contents(),
        datasets=site().catalog.all(),
        runs=[_named(run) for run in everything if run["status"] != "quiet" or run in quiet[:_QUIET_RUNS]],
        jobs=[job for job in jobs if job["run"] not in known],
    )


@pages.get("/runs")
@for_viewers
def runs() -> str:
    everything, start = _runs(oversight.listing(site(), site().status())), request.args.get("start", 0, type=int)
    shown = [
        _named(run) | oversight.kept_of(site(), run["researcher"], run["id"])
        for run in everything[start:][:_RUNS_A_PAGE]
    ]
    following = start + _RUNS_A_PAGE
    return flask.render_template("runs.html", runs=shown, following=following if following < len(everything) else None)


@pages.post("/pause")
@forms.shown_again_by(show)
def pause() -> ResponseReturnValue:
    """Stopping is never out of date. Letting work go on is, if someone has stopped it anew."""
    if not (paused := forms.choice("paused", ("yes", "no")) == "yes"):
        forms.require_as_shown(_pause_version(), "The pause")
    site().set_paused(paused)
    return forms.done("All work is paused." if paused else "The node takes its work up again.", ".show")


@pages.post("/runs/cancel")
@forms.shown_again_by(show)
def cancel_run() -> ResponseReturnValue:
    oversight.set_cancelled(site(), oversight.find_run(site(), forms.text("run")), True)
    return forms.done("The run is cancelled. It cannot go on or be begun anew until you lift that.", ".show")


@pages.post("/runs/lift")
@forms.shown_again_by(show)
def lift() -> ResponseReturnValue:
    run = oversight.find_run(site(), forms.text("run"))
    forms.require_as_shown(_cancel_version(run.run), "The run")
    oversight.set_cancelled(site(), run, False)
    return forms.done("The run may go on.", ".show")


@pages.post("/runs/remove")
@forms.shown_again_by(runs)
def remove_run() -> ResponseReturnValue:
    oversight.remove_run(site(), oversight.find_run(site(), forms.text("run")))
    return forms.done("All that this node kept of the run is deleted.", ".runs")


@pages.post("/jobs/cancel")
@forms.shown_again_by(show)
def cancel_job() -> ResponseReturnValue:
    oversight.cancel(site(), request.form.get("job", 0, type=int))
    return forms.done("The job is cancelled, and its researcher is told. They may ask again.", ".show")


def _runs(jobs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The latest first, each with its job of the moment."""
    by_run, found = {(job["researcher"], job["run"]): job for job in jobs}, []
    for run in reversed(oversight.runs(site())):
        job = by_run.get((run["researcher"].partition(".")[0], run["id"]))
        found.append(run | {"job": job, "status": "active" if job and run["status"] == "quiet" else run["status"]})
    # By the hour, so that runs which go on side by side keep their places while someone aims at one.
    return sorted(found, key=lambda run: -(run["last_used"] // 3600))


def _named(run: dict[str, Any]) -> dict[str, Any]:
    shown = _cancel_version(run["id"]) if run["status"] == "cancelled" else ""
    return run | {
        "plan_name": name_of(site(), run["plan"]),
        "has_page": bool(site().approvals.source(run["plan"])),
        "shown": shown,
    }


def _runs_unasked() -> bool:
    try:
        return not site().policy.read().approval
    except ConfigError:  # Then nothing runs.
        return False


def _pause_version() -> str:
    return fingerprint(site().audit.of_rare(["paused", "unpaused"])[-1:])


def _cancel_version(run: str) -> str:
    return fingerprint(site().audit.of_rare(["run cancelled", "run allowed"], run=run)[-1:])
