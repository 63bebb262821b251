"""Records as files to save."""

from collections.abc import Iterable

import flask

from fedmq.node.console.context import site


def csv(lines: Iterable[str] | bytes, what: str) -> flask.Response:
    """`what` is part of the file's name, and nobody's free text."""
    headers = {"Content-Disposition": f'attachment; filename="{what}-{site().home.name}.csv"'}
    return flask.Response(lines, headers=headers, mimetype="text/csv")
