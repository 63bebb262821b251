"""The pages about datasets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flask
from flask import request
from flask.typing import ResponseReturnValue

from fedmq.node.console.guard import done, site
from fedmq.node.datasets.preview import preview
from fedmq.node.governance import registration
from fedmq.node.state.ledger import Budget
from fedmq.node.state.reading import Reading, from_flags
from fedmq.shared.data.table import IMAGES
from fedmq.shared.errors import ConfigError, FedmqError

pages = flask.Blueprint("datasets", __name__, url_prefix="/datasets")
_ANSWER = "column:"  # and its name
_ONE_A_LINE = (
    "hide",
    "open",
    "rename",
    "derive",
    "na",
    "columns",
    "skip",
    "keep",
    "text",
    "number",
    "upper",
    "shares",
    "years_from",
    "leave_out",
    "categories",
)


@pages.get("/")
def index() -> str:
    return flask.render_template("datasets.html", datasets=[site().about(one) for one in site().catalog.all()])


@pages.get("/named/<name>")
def show(name: str, questions: Mapping[str, str] | None = None) -> str:
    dataset = site().catalog.get(name)
    table = registration.stored(site(), dataset)
    return flask.render_template(
        "dataset.html",
        dataset=site().about(dataset),
        columns=preview(table),
        questions=questions or registration.unsettled(table, dataset.reading),
    )


@pages.route("/add", methods=["GET", "POST"])
def add() -> ResponseReturnValue:
    if request.method != "POST":
        return flask.render_template("add.html")
    form, shown = request.form, dict[str, object]()
    try:
        reading = _answered(Reading(**_flags()))
        if not (path := form.get("path", "").strip().strip("\"'")):
            raise ConfigError("Give the path of a file or a folder on this machine.")
        table, notes = registration.read(Path(path), reading)
        shown = {"rows": table.rows, "notes": notes, "columns": preview(table)}
        shown["questions"] = registration.unsettled(table, reading)
        if form.get("action") != "add":
            return flask.render_template("add.html", **shown)
        if not (table.identifier or table.data_type == IMAGES or form.get("no_identifier")):
            raise ConfigError("Say which column identifies a patient, or tick that each row is another patient.")
        if table.unsettled:
            raise ConfigError("Some columns may identify patients. Say below what becomes of each.")
        access = {"allow": form.getlist("allow"), "researchers": _words("researchers")}
        if not all(access.values()):
            raise ConfigError("Say who may use the dataset, and for what.")
        budget, name = Budget.of(_number("epsilon"), _number("delta")), form.get("name", "").strip()
        registration.add(site(), Path(path), name, access, _words("tags"), reading, budget)
    except FedmqError as error:
        return flask.render_template("add.html", error=str(error), **shown), 400
    return done(f"{name} is registered.", ".show", name=name)


@pages.post("/named/<name>/update")
def update(name: str) -> ResponseReturnValue:
    try:
        old = site().catalog.get(name)
        reading = _answered(old.reading.plus(_flags()))
        dataset = registration.update(site(), name, registration.source_of(old, {}), reading)
    except registration.UnsettledColumns as unsettled:
        return show(name, unsettled.columns), 400
    return done(f"{name} is read anew: {dataset.rows:,} rows.", ".show", name=name)


@pages.post("/named/<name>/remove")
def remove(name: str) -> ResponseReturnValue:
    registration.remove(site(), name)
    return done(f"{name} is no longer offered. Your file is where it was.", ".index")


def _flags() -> dict[str, Any]:
    """What the form says of how the file is read."""
    form = request.form
    lines = {name: [line for line in map(str.strip, form.get(name, "").split("\n")) if line] for name in _ONE_A_LINE}
    return from_flags({name: value.strip(" ") for name, value in form.items()} | lines)


def _answered(reading: Reading) -> Reading:
    """With what the form says of the columns that may identify patients."""
    answers = {
        field.removeprefix(_ANSWER): answer for field, answer in request.form.items() if field.startswith(_ANSWER)
    }
    identifiers = [column for column, answer in answers.items() if answer == "identifier"]
    if len({*identifiers, *filter(None, [reading.identifier])}) > 1:
        raise ConfigError("Only one column can be the identifier. Hide the others.")
    hidden = [column for column, answer in answers.items() if answer in ("identifier", "hide")]
    opened = [column for column, answer in answers.items() if answer == "open"]
    return reading.plus({"hide": hidden, "open": opened, "identifier": next(iter(identifiers), reading.identifier)})


def _words(field: str) -> list[str]:
    return [word for word in map(str.strip, request.form.get(field, "").split(",")) if word]


def _number(field: str) -> float | None:
    try:
        return float(text.replace(",", ".")) if (text := request.form.get(field, "").strip()) else None
    except ValueError:
        raise ConfigError(f"The budget's {field} must be a number.") from None
