"""What the templates can call. Whatever they print is escaped, and has its hidden characters spelled out."""

import time
from datetime import datetime

import flask

from fedmq.node.console import code, wording
from fedmq.node.console.context import is_steward, site
from fedmq.node.console.forms import Form
from fedmq.node.governance.waiting import waiting
from fedmq.node.state import days
from fedmq.shared.text import counted, in_bytes, plain, visible

USES = {
    "train": "Train and evaluate models, with plans that you approve",
    "evaluate": "Only evaluate models, with plans that you approve",
    "stats": "Built-in statistics, within your policy's thresholds",
    "boost": "Boosted trees, whose secure sums can show a patient's coarsened record, without a name or a site",
    "pointers": "Compute on it here, with each result released by you",
}


def equip(app: flask.Flask) -> None:
    app.jinja_env.finalize = _printed
    app.jinja_env.filters.update(
        moment=lambda at: days.written(at) if at else "",
        size=lambda size: "" if size is None else in_bytes(size),
        number=lambda number: "" if number is None else f"{number:,}",
        counted=counted,
        plain=plain,
        stamp=_stamp,
        combined=lambda first, second: {**first, **second},
        as_choices=lambda values, prefix="": {f"{prefix}{value}": value for value in values},
        reworded=wording.reworded,
        login_name=lambda login: login.partition(".")[0],
    )
    app.jinja_env.globals.update(
        Form=Form,
        USES=USES,
        is_steward=is_steward,
        marked=code.marked,
        node=lambda: site().home.name,
        count_waiting=lambda: len(waiting(site())),
        own_zone=lambda: days.name_of(None),
        now=time.time,
    )


def _stamp(written: str) -> str:
    """A time from the audit log. That of an older or a damaged entry may be in no form that tells its zone."""
    try:
        return days.written(datetime.fromisoformat(written).timestamp())
    except (ValueError, TypeError):
        return str(written)


def _printed(value: object) -> object:
    return visible(value, keep="\n") if type(value) is str else "" if value is None else value
