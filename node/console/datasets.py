"""The pages about datasets."""

from pathlib import Path
from typing import Any

import flask
from flask import request

from fedmq.node.console.guard import done, site
from fedmq.node.datasets import registration
from fedmq.node.datasets.reading import Reading, from_flags
from fedmq.node.ledger import Budget
from fedmq.shared.errors import ConfigError, FedmqError

pages = flask.Blueprint("datasets", __name__, url_prefix="/datasets")
_ONE_A_LINE = ("hide", "rename", "na", "columns", "skip", "text", "categories")


@pages.get("/")
def index() -> str:
    return flask.render_template("datasets.html", datasets=[site().about(one) for one in site().catalog.all()])


@pages.get("/named/<name>")
def show(name: str) -> str:
    dataset = site().catalog.get(name)
    columns = registration.preview(registration.stored(site(), dataset))
    return flask.render_template("dataset.html", dataset=site().about(dataset), columns=columns)


@pages.route("/add", methods=["GET", "POST"])
def add() -> Any:
    if request.method != "POST":
        return flask.render_template("add.html")
    form = request.form
    try:
        lines = {
            name: [line for line in map(str.strip, form.get(name, "").split("\n")) if line] for name in _ONE_A_LINE
        }
        reading = Reading(**from_flags({name: value.strip(" ") for name, value in form.items()} | lines))
        if not (path := form.get("path", "").strip().strip("\"'")):
            raise ConfigError("Give the path of a file or a folder on this machine.")
        if form.get("action") != "add":
            table, notes = registration.read(Path(path), reading)
            return flask.render_template("add.html", rows=table.rows, notes=notes, columns=registration.preview(table))
        access = {"allow": form.getlist("allow"), "researchers": _words("researchers")}
        if not all(access.values()):
            raise ConfigError("Say who may use the dataset, and for what.")
        budget, name = Budget.of(_number("epsilon"), _number("delta")), form.get("name", "").strip()
        registration.add(site(), Path(path), name, access, _words("tags"), reading, budget)
    except FedmqError as error:
        return flask.render_template("add.html", error=str(error)), 400
    return done(f"{name} is registered.", ".show", name=name)


@pages.post("/named/<name>/update")
def update(name: str) -> Any:
    return done(f"{name} is read anew: {registration.update(site(), name).rows:,} rows.", ".show", name=name)


@pages.post("/named/<name>/remove")
def remove(name: str) -> Any:
    registration.remove(site(), name)
    return done(f"{name} is no longer offered. Your file is where it was.", ".index")


def _words(field: str) -> list[str]:
    return [word for word in map(str.strip, request.form.get(field, "").split(",")) if word]


def _number(field: str) -> float | None:
    try:
        return float(text.replace(",", ".")) if (text := request.form.get(field, "").strip()) else None
    except ValueError:
        raise ConfigError(f"The budget's {field} must be a number.") from None
