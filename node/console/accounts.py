"""The page on which stewards manage accounts, and anyone changes their own password."""

import flask
from flask.typing import ResponseReturnValue

from fedmq.node.console import forms, login
from fedmq.node.console.context import is_steward, session, site
from fedmq.node.console.guard import for_viewers
from fedmq.node.governance import accounts
from fedmq.node.state.users import STEWARD, VIEWER
from fedmq.shared.errors import ConfigError

pages = flask.Blueprint("accounts", __name__, url_prefix="/accounts")


@pages.get("/")
@for_viewers
def show() -> str:
    return flask.render_template("accounts.html", users=site().users.all() if is_steward() else [])


@pages.post("/add")
@forms.shown_again_by(show)
def add() -> ResponseReturnValue:
    role = forms.choice("role", (STEWARD, VIEWER))
    with forms.about("name"):
        site().users.require_free(name := forms.text("name"))
    with forms.about("password"):
        accounts.add(site(), name, role, login.new_password())
    return forms.done(f"{name} can now log in, as a {role}. Ask them to choose a password of their own.", ".show")


@pages.post("/remove")
@forms.shown_again_by(show)
def remove() -> ResponseReturnValue:
    if (user := site().users.get(forms.text("name"))) == session().user:
        raise ConfigError("Your own account can only be removed by another steward.")
    accounts.remove(site(), user.name)
    return forms.done(f"The account {user.name} is removed, and logged out. Its decisions stand.", ".show")


@pages.post("/password")
@for_viewers
@forms.shown_again_by(show)
def change_password() -> ResponseReturnValue:
    user = login.verified(session().user.name, "current")
    with forms.about("password"):
        accounts.set_password(site(), user.name, login.new_password())
    login.begin(site().users.get(user.name))
    return forms.done("You have a new password, and are logged out everywhere else.", ".show")
