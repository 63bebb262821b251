"""The owner's console: the `fedmq node` commands as web pages, with no script and no outside resource."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import flask
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from fedmq.node.console import (
    accounts,
    audit,
    datasets,
    disclosures,
    display,
    guard,
    inbox,
    login,
    models,
    overview,
    plans,
    policy,
    releases,
    sources,
    studies,
    wording,
)
from fedmq.node.console.sessions import Sessions
from fedmq.node.console.settings import Settings
from fedmq.node.site import Site
from fedmq.shared.errors import ConfigError, FedmqError

_PAGES = (
    login,
    overview,
    inbox,
    datasets,
    sources,
    studies,
    plans,
    releases,
    models,
    disclosures,
    audit,
    policy,
    accounts,
)
_LARGEST_FORM = 8 << 20  # bytes, which leaves room for a switch for each of 100,000 columns


def application(site: Site, settings: Settings) -> flask.Flask:
    app = flask.Flask(__name__)
    app.config.update(SITE=site, SETTINGS=settings, SESSIONS=Sessions(site.users, settings))
    app.config.update(MAX_CONTENT_LENGTH=_LARGEST_FORM, MAX_FORM_MEMORY_SIZE=_LARGEST_FORM)
    guard.protect(app)
    display.equip(app)
    for module in _PAGES:
        app.register_blueprint(module.pages)

    @app.errorhandler(FedmqError)
    @app.errorhandler(OSError)
    @app.errorhandler(HTTPException)
    def explain(error: Exception) -> tuple[str, int]:
        if isinstance(error, HTTPException):
            return flask.render_template("error.html", words=error.description), error.code or 400
        return flask.render_template("error.html", words=wording.of_error(error)), 400

    return app


def serve(site: Site, settings: Settings, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Until interrupted. `announce` gets what to tell the person who started it."""
    app = application(site, settings)
    site.tallies.catch_up()
    behind_a_proxy: dict[str, Any] = {}
    if settings.url:
        behind_a_proxy = {"url_prefix": urlsplit(settings.url).path, "trusted_proxy": "*"}
        behind_a_proxy["trusted_proxy_headers"] = {"x-forwarded-for"}
    try:
        server: Any = create_server(
            app, host=host, port=port, ident="fedmq", threads=8, max_request_body_size=_LARGEST_FORM, **behind_a_proxy
        )
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "there is no such address here"
        raise ConfigError(f"Cannot listen on {host}, port {port}: {cause}. Change --host or --port.") from None
    address = settings.url or f"http://127.0.0.1:{getattr(server, 'effective_port', port)}"
    if not site.users.has_had_any:
        announce(f"Open {address}/first?token={app.config['SESSIONS'].first_token}\nThat link makes the first account.")
    elif site.users.all():
        announce(f"Open {address}/")
    else:
        announce(f"Open {address}/\nIt has no account left. Add one with `fedmq node user add NAME`.")
    server.run()
