"""The owner's console: the `fedmq node` commands as web pages, on loopback, with no script and no outside resource."""

import secrets
from collections.abc import Callable
from datetime import datetime

import flask
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from fedmq.node.console import audit, datasets, decisions, guard, overview
from fedmq.node.site import Site
from fedmq.shared.errors import ConfigError, FedmqError
from fedmq.shared.text import visible


def application(site: Site, token: str) -> flask.Flask:
    app = flask.Flask(__name__)
    app.config.update(SITE=site, MAX_CONTENT_LENGTH=1 << 20)
    guard.protect(app, token)
    for module in (overview, datasets, decisions, audit):
        app.register_blueprint(module.pages)
    # Whatever a template prints is escaped, and also has its hidden characters spelled out.
    app.jinja_env.finalize = lambda value: (
        visible(value, keep="\n") if type(value) is str else "" if value is None else value
    )
    app.jinja_env.filters["moment"] = lambda at: f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M}" if at else ""
    app.context_processor(lambda: {"node": site.home.name, "awaiting": overview.awaiting(site)})

    @app.errorhandler(FedmqError)
    @app.errorhandler(HTTPException)
    def explain(error: Exception) -> tuple[str, int]:
        words, code = (error.description, error.code) if isinstance(error, HTTPException) else (str(error), 400)
        return flask.render_template("error.html", words=words), code or 400

    return app


def serve(site: Site, port: int, ready: Callable[[str], None]) -> None:
    """Until interrupted. `ready` gets the address to open, which holds the login token."""
    token = secrets.token_urlsafe(24)
    try:
        server = create_server(application(site, token), host="127.0.0.1", port=port, ident="fedmq")
    except OSError as error:
        raise ConfigError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None
    ready(f"http://127.0.0.1:{server.effective_port}/login?token={token}")  # type: ignore[union-attr]
    server.run()
