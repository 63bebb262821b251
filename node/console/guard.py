"""Who may use the console. Other accounts share this machine's loopback, and other sites share the owner's browser."""

import secrets
from typing import Any
from urllib.parse import urlsplit

import flask
from flask import request, session
from flask.typing import ResponseReturnValue

from fedmq.node.site import Site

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


def site() -> Site:
    return flask.current_app.config["SITE"]


def protect(app: flask.Flask, token: str) -> None:
    app.secret_key = secrets.token_bytes(32)  # so that a login ends with the console
    # Browsers keep cookies by host and not by port, so two consoles need two names.
    app.config.update(SESSION_COOKIE_NAME=f"fedmq-{secrets.token_hex(4)}", SESSION_COOKIE_SAMESITE="Lax")

    @app.before_request
    def check() -> ResponseReturnValue | None:
        # Any port will do, for an SSH tunnel. Another name is a site that has pointed its own at this machine.
        if urlsplit(f"//{request.host}").hostname not in ("127.0.0.1", "localhost", "::1"):
            return "The console answers only at 127.0.0.1 and localhost.\n", 400
        if request.headers.get("Origin", f"http://{request.host}") != f"http://{request.host}":
            return "This request comes from another site.\n", 403
        if request.endpoint in ("login", "static"):
            return None
        if "csrf" not in session:
            return flask.render_template("login.html"), 401
        if request.method not in ("GET", "HEAD") and not _same(request.form.get("csrf", ""), session["csrf"]):
            flask.abort(403, "This form is from an earlier login. Go back, reload the page, and try again.")
        return None

    @app.route("/login", methods=["GET", "POST"])
    def login() -> ResponseReturnValue:
        if not _same(request.values.get("token", "").strip(), token):
            return flask.render_template("login.html", wrong="token" in request.values), 401
        session["csrf"] = secrets.token_urlsafe(24)
        return flask.redirect(flask.url_for("overview.show"), 303)

    @app.after_request
    def harden(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response


def done(message: str, page: str, **values: Any) -> ResponseReturnValue:
    """The end of a form that changed something."""
    flask.flash(message)
    return flask.redirect(flask.url_for(page, **values), 303)


def _same(given: str, expected: str) -> bool:
    return secrets.compare_digest(given.encode(), expected.encode())
