"""Adding a dataset, or reading one again: choose its source, settle how it is read, see the result, and apply it."""

from dataclasses import replace
from typing import Any

import flask
from flask import request
from flask.typing import ResponseReturnValue

from fedmq.node.console import access_form, folders, forms, outcome, reading_form
from fedmq.node.console.context import site
from fedmq.node.console.draft import Draft
from fedmq.node.datasets import pseudonyms
from fedmq.node.datasets.preview import classes
from fedmq.node.datasets.pseudonyms import Pseudonyms
from fedmq.node.governance import registration
from fedmq.node.state.catalog import Dataset
from fedmq.node.state.reading import Reading
from fedmq.node.state.stale import OutOfDate, fingerprint
from fedmq.shared.errors import FedmqError
from fedmq.shared.text import checked_name, counted, visible

pages = flask.Blueprint("sources", __name__, url_prefix="/datasets")
_COLUMN, _NO_COLUMN = "column:", "none"  # what a choice among the columns sends: the first, and a name, or the second


@pages.get("/add")
@pages.get("/named/<name>/choose")
def choose(name: str | None = None) -> str:
    target = flask.url_for(".begin", name=name)
    return flask.render_template("choose.html", name=name, target=target, listing=folders.listing(forms.path("at")))


@pages.get("/read")
@pages.get("/named/<name>/read")
def begin(name: str | None = None) -> ResponseReturnValue:
    """A link from another site leads here too, so no database is reached but the dataset's own."""
    old = site().catalog.get(name) if name else None
    texts = reading_form.texts_of(old.reading if old else Reading())
    if "database" in request.args:
        return _reading_page(None, old, dict.fromkeys(reading_form.OF_A_DATABASE, ""), texts)
    where = reading_form.texts_of_source(old) if old and "path" not in request.args else {"path": forms.path("path")}
    if of_a_file := reading_form.as_a_database(where):
        return _reading_page(None, old, of_a_file, texts)
    return _reading_page(_draft(old, where, texts), old, where, texts)


@pages.post("/read")
@pages.post("/named/<name>/read")
def go_on(name: str | None = None) -> ResponseReturnValue:
    old = site().catalog.get(name) if name else None
    step = forms.choice("step", ("preview", "continue", "either", "apply"))
    if old and request.form.get("shown") != old.version:
        flask.flash(str(OutOfDate(f"The dataset {old.name}")), "error")  # Nothing of this form may carry over.
        return flask.redirect(flask.url_for(".begin", name=name), 303)
    where = reading_form.typed(["path"] if "path" in request.form else reading_form.OF_A_DATABASE)
    texts = reading_form.typed(reading_form.OF_READING)
    if of_a_file := reading_form.as_a_database(where):
        return _reading_page(None, old, of_a_file, texts)
    if step == "either":
        step = "continue" if forms.text("previewed") == _version(where, texts) else "preview"
    draft = _draft(old, where, texts)
    if step != "preview" and draft and "problem" not in flask.g:
        _require_settled(draft)
    if step == "preview" or not draft or "problem" in flask.g:
        return _reading_page(draft, old, where, texts)
    if step == "apply":
        try:
            return _apply(draft)
        except (FedmqError, OSError) as error:
            forms.note(error)
    return _result_page(draft, where)


def _draft(old: Dataset | None, where: dict[str, str], texts: dict[str, str]) -> Draft | None:
    """An error is noted for the page, and the draft then has as much as could be read."""
    draft = None
    try:
        reading = _answered(Reading(**reading_form.flags(texts)))
        draft = Draft(reading_form.source(where, old), reading, old)
        names = Pseudonyms.of(site().database, old.name) if old else pseudonyms.PUBLIC
        draft.read(forms.texts("listed"), forms.texts("doubtful"), names)
    except (FedmqError, OSError) as error:
        is_opened = draft and where.get("url", "").startswith("sqlite")  # Then the fault is in what is asked of it.
        forms.note(error, field=("sql" if where["sql"] else "table") if is_opened else next(iter(where)))
    return draft


def _answered(reading: Reading) -> Reading:
    """With what the form says of each column: its switch, whether it identifies patients, and its new name."""
    if patients := _patients():
        reading = replace(reading, identifier=_column(patients))
    offered = set(forms.texts("offered"))
    opened = [name for name in forms.texts("doubtful") if name in offered and name != reading.identifier]
    hidden = [name for name in forms.texts("listed") if name not in offered]
    reading = reading.plus({"hide": hidden, "open": opened})
    for index, lost in enumerate(forms.texts("lost")):
        if answer := forms.text(f"now-{index}", strip=False):
            now = _column(answer)  # It takes over all that was said of the lost one, and so its switch too.
            reading = (reading.with_column_as(now, None) if now else reading).with_column_as(lost, now)
            if now and now not in reading.hide and now in forms.texts("doubtful"):
                reading = reading.plus({"open": [now]})
    return reading


def _version(where: dict[str, str], texts: dict[str, str]) -> str:
    """Of the form's first section."""
    return fingerprint(where, sorted(texts.items()))


def _patients() -> str:
    return next(iter(forms.texts("patients")), "")


def _column(answer: str) -> str | None:
    return None if answer == _NO_COLUMN else answer.removeprefix(_COLUMN)


def _require_settled(draft: Draft) -> None:
    """Notes what the steward has yet to say or see."""
    assert draft.table
    has_identifier = draft.reading.identifier or draft.table.identifier or _patients() == _NO_COLUMN
    if unanswered := [index for index, matters in enumerate(draft.lost.values()) if matters]:
        forms.note(forms.Mend(f"now-{unanswered[0]}", "Say what has become of this column."))
    elif draft.has_news or not draft.offered:
        forms.note(FedmqError("The columns have changed. Look at their switches again, and then continue."))
    elif draft.has_switches and not has_identifier:
        forms.note(forms.Mend("patients", "Say which column identifies a patient, or that none does."))


def _reading_page(
    draft: Draft | None, old: Dataset | None, where: dict[str, str], texts: dict[str, str]
) -> ResponseReturnValue:
    page = flask.render_template("reading.html", **_state(draft, old, where, texts), tables=reading_form.tables(where))
    return page, 400 if "problem" in flask.g else 200


def _state(draft: Draft | None, old: Dataset | None, where: dict[str, str], texts: dict[str, str]) -> dict[str, Any]:
    """What both pages send on. If the form could not even be understood, it goes on as it was sent."""
    patients = _patients() or (_NO_COLUMN if old else "")
    if draft:
        texts = reading_form.texts_of(draft.reading)
        if draft.table and (identifier := draft.reading.identifier or draft.table.identifier):
            patients = _COLUMN + draft.table.columns.own(identifier)
        if draft.table and draft.has_switches:
            absent = [name for name in draft.reading.hide if name not in draft.table.columns]
            texts["hide"] = "\n".join(map(visible, [*absent, *draft.hidden_elsewhere]))
    return {
        "draft": draft,
        "old": old,
        "where": where,
        "texts": texts,
        "patients": patients,
        "previewed": _version(where, texts) if draft and draft.table else "",
        "new_columns": set(draft.new_columns() if draft else ()),
        "options": reading_form.OF_READING,
        "choices": reading_form.CHOICES,
    }


def _result_page(draft: Draft, where: dict[str, str]) -> ResponseReturnValue:
    assert draft.offered
    page = flask.render_template(
        "result.html",
        **_state(draft, draft.old, where, {}),
        columns=outcome.columns(draft),
        classes=classes(draft.offered),
        outline=registration.outline(draft.offered),
        changes=outcome.changes(draft, draft.old) if draft.old else None,
        inherited=outcome.inherited_budget(draft, forms.text("name")),
        researchers=access_form.researchers(),
    )
    return page, 400 if "problem" in flask.g else 200


def _apply(draft: Draft) -> ResponseReturnValue:
    shown = forms.text("outline")
    if draft.old:
        dataset = registration.update(site(), draft.old, draft.data, draft.reading, shown=shown)
        return forms.done(
            f"{dataset.name} is read anew: {counted(dataset.rows, 'row')}.", "datasets.show", name=dataset.name
        )
    with forms.about("name"):
        registration.require_free(site(), name := checked_name(forms.text("name"), "dataset"))
    access = access_form.access()
    if empty := [field for field, chosen in access.items() if not chosen]:
        raise forms.Mend(empty[0], "Say who may use the dataset, and for what.")
    tags, budget = forms.words("tags"), access_form.budget()
    dataset = registration.add(site(), draft.data, name, access, tags, draft.reading, budget, shown=shown)
    message = f"{name} is now offered."
    if not budget and site().ledger.covers(dataset):
        message += " It draws on the privacy budget that its data or its name already had."
    return forms.done(message, "datasets.show", name=name)
