"""The pages on which a steward reads, downloads and uses the models that researchers have delivered."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import flask
from flask.typing import ResponseReturnValue
from markdown_it import MarkdownIt
from markupsafe import Markup

from fedmq.node.console import downloads, folders, forms, reading_form
from fedmq.node.console.context import session, site
from fedmq.node.console.guard import for_viewers
from fedmq.node.datasets import readers
from fedmq.node.models import approval, predicting, unpacking
from fedmq.node.models.predicting import Scored
from fedmq.node.state import options
from fedmq.node.state.approvals import PENDING
from fedmq.node.state.models import Model
from fedmq.shared.errors import ConfigError, FedmqError
from fedmq.shared.text import visible

pages = flask.Blueprint("models", __name__, url_prefix="/models")
_A_DOWNLOAD = "a download from the console"


@dataclass(frozen=True)
class Scores:
    """They stay in the session's memory, and on no disk."""

    model: str
    path: str
    scored: Scored
    content: bytes


@pages.get("/")
@for_viewers
def index() -> str:
    return flask.render_template(
        "models.html", models=[(one, approval.status(site(), one)) for one in site().models.all()]
    )


@pages.get("/<name>")
@for_viewers
def show(name: str) -> str:
    model = site().models.get(name)
    return flask.render_template(
        "model.html",
        model=model,
        status=approval.status(site(), model),
        card=_card(model),
        has_own_rules=bool(unpacking.own_rules(model)),
    )


@pages.post("/<name>/review")
@forms.shown_again_by(show)
def review(name: str) -> ResponseReturnValue:
    """Its approval for training may have ended, and then nobody has asked for another."""
    if approval.status(site(), model := site().models.get(name)) == PENDING:
        approval.ask_owner(site(), model)
    return flask.redirect(flask.url_for("plans.show", prefix=model.setup.plan_hash), 303)


@pages.post("/<name>/download")
@forms.shown_again_by(show)
def download(name: str) -> ResponseReturnValue:
    with _scratch() as folder:
        unpacking.export(site(), _as_shown(name), folder / "export" / name, to=_A_DOWNLOAD)
        archive = Path(shutil.make_archive(str(folder / name), "zip", folder / "export")).open("rb")  # noqa: SIM115
    return flask.send_file(archive, "application/zip", as_attachment=True, download_name=f"{name}.zip")


@pages.post("/<name>/remove")
@forms.shown_again_by(show)
def remove(name: str) -> ResponseReturnValue:
    site().remove_model(_as_shown(name).name)
    return forms.done(f"The model {name} is deleted from this node.", ".index")


@pages.get("/<name>/choose")
def choose(name: str) -> str:
    target, listing = flask.url_for(".scoring", name=site().models.get(name).name), folders.listing(forms.path("at"))
    return flask.render_template("choose.html", model=name, target=target, listing=listing)


@pages.get("/<name>/score")
def scoring(name: str) -> str:
    try:
        sheets = readers.sheets(folders.chosen(forms.path("path")))
    except FedmqError:  # Scoring it says why.
        sheets = []
    return flask.render_template(
        "scoring.html",
        model=site().models.get(name),
        sheets=sheets,
        texts=reading_form.typed(["path", *options.OF_READING]),
        options=options.OF_READING,
        choices=reading_form.CHOICES,
    )


@pages.post("/<name>/score")
@forms.shown_again_by(scoring)
def score(name: str) -> ResponseReturnValue:
    model = _as_shown(name)
    with forms.about("path"), _scratch() as folder:
        path, flags = folders.chosen(forms.path("path")), reading_form.flags(reading_form.typed(options.OF_READING))
        scored = predicting.predict(site(), model, path, folder / "scores.csv", flags, to=_A_DOWNLOAD)
        session().scores = Scores(name, str(path), scored, (folder / "scores.csv").read_bytes())
    return flask.redirect(flask.url_for(".scores", name=name), 303)


@pages.get("/<name>/scores")
def scores(name: str) -> str:
    return flask.render_template("scores.html", scores=_scores(name))


@pages.get("/<name>/scores.csv")
def download_scores(name: str) -> flask.Response:
    return downloads.csv(_scores(name).content, f"scores-{name}")


def _scores(name: str) -> Scores:
    if not (scores := session().scores) or scores.model != name:
        raise ConfigError("These scores are no longer kept. Score the file again.")
    return scores


def _as_shown(name: str) -> Model:
    forms.require_as_shown((model := site().models.get(name)).digest, f"The model {name}")
    return model


@contextmanager
def _scratch() -> Iterator[Path]:
    site().scratch.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=site().scratch) as folder:
        yield Path(folder)


def _card(model: Model) -> Markup:
    """The researcher's Markdown, without their HTML, links or pictures, and with its headings below the page's."""
    markdown = MarkdownIt("zero").enable(
        ["heading", "table", "list", "fence", "code", "backticks", "emphasis", "escape"]
    )
    tokens = markdown.parse(visible(model.command.card, keep="\n"))
    for token in tokens:
        token.attrs = {"tabindex": "0"} if token.type == "table_open" else {}
        if token.type.startswith("heading"):
            token.tag = "h3"
    return Markup(markdown.renderer.render(tokens, markdown.options, {}))
