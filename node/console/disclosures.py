"""The pages that say what has left the node."""

import itertools
import time
from datetime import date, timedelta
from functools import cache
from zoneinfo import available_timezones

import flask
from flask import request
from flask.typing import ResponseReturnValue

from fedmq.node.console import downloads, forms
from fedmq.node.console.context import site
from fedmq.node.console.guard import for_viewers
from fedmq.node.governance.disclosures import COLUMNS, ENTRY_COLUMNS, Account, Question
from fedmq.node.state import days
from fedmq.node.state.spreadsheet import spreadsheet
from fedmq.shared.errors import ConfigError

pages = flask.Blueprint("disclosures", __name__, url_prefix="/disclosures")
_FIELDS = ("from", "to", "zone", "study", "researcher", "dataset", "line")
_PAGE = 100


@pages.get("/")
@for_viewers
def show() -> ResponseReturnValue:
    try:
        account = _account()
    except ConfigError as error:
        forms.note(error)
        return _page("disclosures.html", Account(site(), Question()), lines=None), 400
    lines = account.lines()
    return _page("disclosures.html", account, lines=lines, periods=account.periods(lines))


@pages.get("/print")
@for_viewers
def printable() -> str:
    lines = (account := _account()).lines()
    return _page(
        "disclosures_print.html",
        account,
        last_entry=site().audit.last_number(),
        lines=lines,
        periods=account.periods(lines),
    )


@pages.get("/entries")
@for_viewers
def entries() -> str:
    before = min(max(0, request.args.get("before", 0, type=int)), 2**62)
    found = list(itertools.islice((account := _account()).entries(before), _PAGE + 1))
    older = found[_PAGE - 1]["number"] if len(found) > _PAGE else None
    return _page("disclosed_entries.html", account, entries=found[:_PAGE], older=older)


@pages.get("/summary.csv")
@for_viewers
def export() -> flask.Response:
    return downloads.csv(spreadsheet(COLUMNS, _account().rows()), "disclosures")


@pages.get("/entries.csv")
@for_viewers
def export_entries() -> flask.Response:
    return downloads.csv(spreadsheet(ENTRY_COLUMNS, _account().entries()), "disclosed-entries")


def _asked() -> dict[str, str]:
    return {name: forms.text(name) for name in _FIELDS if forms.text(name)}


def _account() -> Account:
    return Account(site(), Question.of(_asked()))


def _page(template: str, account: Account, **values: object) -> str:
    zone = account.question.zone
    return flask.render_template(
        template,
        account=account,
        asked=_asked(),
        ranges=_ranges(days.day_of(time.time(), zone)),
        zones=_zones(),
        made=days.written(time.time(), zone),
        **values,
    )


def _ranges(today: date) -> dict[str, dict[str, date | None]]:
    end_of_last_month, new_year = today.replace(day=1) - timedelta(days=1), today.replace(month=1, day=1)
    ranges = {
        "This month": (today.replace(day=1), today),
        "Last month": (end_of_last_month.replace(day=1), end_of_last_month),
        "This year": (new_year, today),
        "Last year": (new_year.replace(year=today.year - 1), new_year - timedelta(days=1)),
        "All time": (None, None),
    }
    return {name: {"from": first, "to": last} for name, (first, last) in ranges.items()}


@cache
def _zones() -> list[str]:
    return ["UTC", *sorted(name for name in available_timezones() if "/" in name and not name.startswith("Etc"))]
