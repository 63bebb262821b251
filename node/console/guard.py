"""Who may use the console. Other accounts share this machine's loopback, and other sites share the owner's browser.

A page is for stewards, unless it is marked as being for more.
"""

import secrets
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

import flask
from flask import request
from flask.typing import ResponseReturnValue

from fedmq.node.console.context import is_steward, session, sessions, settings
from fedmq.node.state.operator import logged_in

_View = TypeVar("_View", bound=Callable[..., ResponseReturnValue])
_FOR_VIEWERS: set[object] = set()
_FOR_ANYONE: set[object] = set()
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; frame-ancestors 'none'; "
        "base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def for_viewers(view: _View) -> _View:
    """It decides nothing, and shows a patient's values only if `is_steward`."""
    _FOR_VIEWERS.add(view)
    return view


def for_anyone(view: _View) -> _View:
    _FOR_ANYONE.add(view)
    return view


def protect(app: flask.Flask) -> None:
    app.secret_key = secrets.token_bytes(32)
    # Browsers keep cookies by host and not by port, so two consoles need two names.
    app.config.update(SESSION_COOKIE_NAME=f"fedmq-{secrets.token_hex(4)}", SESSION_COOKIE_SAMESITE="Lax")
    if url := app.config["SETTINGS"].url:
        app.config.update(SESSION_COOKIE_SECURE=True, SESSION_COOKIE_PATH=urlsplit(url).path or "/")
    app.before_request(_check_address)
    app.before_request(_check_login)

    @app.teardown_request
    def forget_user(error: BaseException | None) -> None:
        logged_in.set(None)

    @app.after_request
    def harden(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response


def same(given: str, expected: str) -> bool:
    return secrets.compare_digest(given.encode(), expected.encode())


def _check_address() -> ResponseReturnValue | None:
    """Any port will do, for an SSH tunnel. Another name is a site that has pointed its own at this machine."""
    public, host = urlsplit(settings().url or ""), request.host.lower()
    origins = [f"https://{public.netloc}"] if public.netloc else []
    if urlsplit(f"//{host}").hostname in _LOOPBACK:
        origins.append(f"http://{host}")
    elif not public.netloc or host not in (public.netloc, public.hostname):
        return "The console answers only at localhost, and at the address that it was started for.\n", 400
    if request.headers.get("Origin", origins[0]) not in origins:
        return "This request comes from another site.\n", 403
    return None


def _check_login() -> ResponseReturnValue | None:
    view = flask.current_app.view_functions.get(request.endpoint or "")
    if view in _FOR_ANYONE or request.endpoint == "static":
        return None
    if not (found := sessions().find(flask.session.get("token", ""))):
        return flask.render_template("login.html", has_ended="token" in flask.session or request.method == "POST"), 401
    flask.g.login = found
    logged_in.set(found.user.name)
    if request.method not in ("GET", "HEAD") and not same(request.form.get("csrf", ""), session().csrf):
        flask.abort(403, "This form is from an earlier login. Go back, reload the page, and try again.")
    if view and not is_steward() and view not in _FOR_VIEWERS:
        flask.abort(403, "Your account is a viewer's. Only a steward can do this.")
    return None
