"""The pages about the datasets that a node offers."""

from typing import Any

import flask
from flask.typing import ResponseReturnValue

from fedmq.node.console import access_form, forms
from fedmq.node.console.context import is_steward, site
from fedmq.node.console.guard import for_viewers
from fedmq.node.datasets.preview import classes, preview
from fedmq.node.governance import access, registration
from fedmq.node.state.catalog import Dataset
from fedmq.node.state.stale import fingerprint
from fedmq.shared.errors import ProtocolError

pages = flask.Blueprint("datasets", __name__, url_prefix="/datasets")


@pages.get("/")
@for_viewers
def index() -> str:
    return flask.render_template("datasets.html", datasets=[site().about(one) for one in site().catalog.all()])


@pages.get("/named/<name>")
@for_viewers
def show(name: str) -> str:
    facts = site().about(dataset := site().catalog.get(name))
    return flask.render_template(
        "dataset.html",
        dataset=facts,
        reading=dataset.reading,
        shown=_version(dataset, facts),
        remarks=access.remarks(site(), dataset),
        researchers=access_form.researchers(facts["researchers"]),
        **_contents(dataset) if is_steward() else {},
    )


@pages.post("/named/<name>/edit")
@forms.shown_again_by(show)
def edit(name: str) -> ResponseReturnValue:
    facts = _as_shown(name)
    chosen, budget = access_form.access(facts["researchers"]), access_form.budget(has_one=bool(facts["budget"]))
    if facts["budget"] and not budget:
        raise forms.Mend("epsilon", "A budget cannot be taken away again. Its limit can be changed.")
    is_new = budget and not (facts["budget"] and vars(budget).items() <= facts["budget"].items())
    access.edit(site(), name, chosen, forms.words("tags"), budget if is_new else None)
    return forms.done("The changes apply now, also to work that is under way.", ".show", name=name)


@pages.post("/named/<name>/spent")
@forms.shown_again_by(show)
def state_spent(name: str) -> ResponseReturnValue:
    _as_shown(name)
    if (epsilon := forms.number("spent")) is None:
        raise forms.Mend("spent", "Give the epsilon that was spent in all.")
    with forms.about("spent"):
        access.state_spent(site(), site().catalog.get(name), epsilon)
    return forms.done(f"Of the budget of {name}, epsilon {epsilon:g} is spent.", ".show", name=name)


@pages.post("/named/<name>/remove")
@forms.shown_again_by(show)
def remove(name: str) -> ResponseReturnValue:
    _as_shown(name)
    registration.remove(site(), name)
    return forms.done(f"{name} is no longer offered. Your file is where it was.", ".index")


def _contents(dataset: Dataset) -> dict[str, Any]:
    try:
        table = registration.stored(site(), dataset)
    except (OSError, ProtocolError):
        return {"is_damaged": True}
    return {"columns": preview(table), "classes": classes(table)}


def _as_shown(name: str) -> dict[str, Any]:
    facts = site().about(dataset := site().catalog.get(name))
    forms.require_as_shown(_version(dataset, facts), f"The dataset {name}")
    return facts


def _version(dataset: Dataset, facts: dict[str, Any]) -> str:
    """Without what is spent, which changes while a run goes on."""
    limit = facts["budget"] and (facts["budget"]["epsilon"], facts["budget"]["delta"], facts["budget_held"])
    return fingerprint(dataset.version, facts["allow"], facts["researchers"], facts["tags"], limit)
