"""The pages on which a steward decides on studies, and sees what each has done."""

import time

import flask
from flask.typing import ResponseReturnValue

from fedmq.node.console import downloads, forms
from fedmq.node.console.context import site
from fedmq.node.console.guard import for_viewers
from fedmq.node.governance import study_review
from fedmq.node.governance.disclosures import Account, Question
from fedmq.node.plans.dossier import name_of
from fedmq.node.state import days
from fedmq.node.state.approvals import APPROVED, PENDING, REJECTED, SHORT
from fedmq.node.state.spreadsheet import spreadsheet
from fedmq.node.state.studies import ENDED, EXPRESSION

pages = flask.Blueprint("studies", __name__, url_prefix="/studies")


@pages.get("/")
@for_viewers
def index() -> str:
    studies = sorted(site().studies.all(), key=lambda one: (one.status != PENDING, -one.asked))
    return flask.render_template("studies.html", studies=studies)


@pages.get("/<id>")
@for_viewers
def show(id: str) -> str:
    study = site().studies.get(id)
    return flask.render_template(
        "study.html",
        study=study,
        status=study.status_at(time.time()),
        has_dataset=bool(site().catalog.find(study.dataset)),
        is_over=days.end_of_day(study.terms.until) <= time.time(),
        absent=study_review.absent_columns(site(), study),
        consequences=study_review.consequences(study),
        expressions=site().studies.uses(study.id, EXPRESSION),
        plans=[(one, name_of(site(), one.hash)) for one in study_review.plans(site(), study)],
        lines=Account(site(), Question(study=study.id[:SHORT])).lines(),
        decisions=study_review.decisions(site(), study),
    )


@pages.get("/<id>/expressions.csv")
@for_viewers
def download_expressions(id: str) -> flask.Response:
    expressions = site().studies.uses(site().studies.get(id).id, EXPRESSION)
    return downloads.csv(spreadsheet(["expression"], ({"expression": one} for one in expressions)), "expressions")


@pages.post("/<id>")
@forms.shown_again_by(show)
def decide(id: str) -> ResponseReturnValue:
    decision, study = forms.choice("decision", (APPROVED, REJECTED, ENDED)), site().studies.get(id)
    forms.require_as_shown(study.version, "The study")
    if decision == APPROVED:
        if not (until := forms.text("until")):
            raise forms.Mend("until", "Give the last day.")
        study_review.decide(site(), study, decision, until=until)
        decision = f"{APPROVED} until {site().studies.get(id).last_day}"  # which is never later than it asks for
    else:
        study_review.decide(site(), study, decision, forms.reason() if decision == REJECTED else forms.text("reason"))
    return forms.done(f"The study of {study.name} on {study.dataset} is {decision}.", ".show", id=id)
