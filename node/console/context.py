"""What every page can ask for."""

import flask

from fedmq.node.console.sessions import Session, Sessions
from fedmq.node.console.settings import Settings
from fedmq.node.site import Site
from fedmq.node.state.users import STEWARD


def site() -> Site:
    return flask.current_app.config["SITE"]


def settings() -> Settings:
    return flask.current_app.config["SETTINGS"]


def sessions() -> Sessions:
    return flask.current_app.config["SESSIONS"]


def session() -> Session:
    return flask.g.login


def is_steward() -> bool:
    return "login" in flask.g and session().user.role == STEWARD
