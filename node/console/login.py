"""Logging in and out, and the link that makes the first account."""

import logging
import re

import flask
from flask import request
from flask.typing import ResponseReturnValue

from fedmq.node.console import forms
from fedmq.node.console.context import session, sessions, site
from fedmq.node.console.guard import for_anyone, for_viewers, same
from fedmq.node.console.sessions import TooManyTries
from fedmq.node.governance import accounts
from fedmq.node.state.operator import logged_in
from fedmq.node.state.users import STEWARD, User
from fedmq.shared.text import visible

log = logging.getLogger(__name__)
pages = flask.Blueprint("login", __name__)


@pages.get("/login")
@for_anyone
def page() -> str:
    return flask.render_template("login.html")


@pages.post("/login")
@for_anyone
def log_in() -> ResponseReturnValue:
    try:
        user = verified(forms.text("name"), "password")
    except (forms.Mend, TooManyTries) as error:
        forms.note(error)
        return page(), 429 if isinstance(error, TooManyTries) else 401
    begin(user)
    wanted = request.form.get("next", "")
    is_own_page = re.fullmatch(r"(/\w[\w.%~-]*)*/?(\?[\w.%~+=&/:,-]*)?", wanted, re.ASCII) and wanted.startswith("/")
    return flask.redirect(request.script_root + wanted if is_own_page else flask.url_for("overview.show"), 303)


@pages.post("/logout")
@for_viewers
def log_out() -> ResponseReturnValue:
    sessions().end(session())
    flask.session.clear()
    return forms.done("You are logged out.", ".page")


@pages.get("/first")
@for_anyone
def first() -> str:
    _require_first_link()
    return flask.render_template("first.html")


@pages.post("/first")
@for_anyone
@forms.shown_again_by(first)
def make_first() -> ResponseReturnValue:
    _require_first_link()
    with forms.about("name"):
        site().users.require_free(name := forms.text("name"))
    logged_in.set(name)
    with forms.about("password"):
        accounts.add(site(), name, STEWARD, new_password(), only_as_first=True)
    begin(site().users.get(name))
    return forms.done(f"Your account {name} is made. You can add others under Accounts.", "overview.show")


def verified(name: str, field: str) -> User:
    """The account whose password is in this field."""
    address = request.remote_addr or ""
    if not (user := sessions().verified(visible(name), request.form.get(field, ""), address)):
        known = site().users.find(visible(name))  # A name that is none could be a password, typed in the wrong field.
        log.warning("A wrong password for %s, from %s.", known.name if known else "an unknown name", visible(address))
        raise forms.Mend(field, "The name or the password is wrong.")
    return user


def new_password() -> str:
    if (password := request.form.get("password", "")) != request.form.get("again"):
        raise forms.Mend("password", "The two passwords differ. Type both again.")
    return password


def begin(user: User) -> None:
    flask.session.clear()
    flask.session["token"] = sessions().begin(user).token


def _require_first_link() -> None:
    if site().users.has_had_any or not same(request.values.get("token", ""), sessions().first_token):
        flask.abort(
            403, "This link has been used, or is from an earlier start. Log in, or ask a steward for an account."
        )
