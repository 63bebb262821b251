"""Reading a form, and showing it again after an error, with what was typed and the focus on the field to mend."""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import flask
from flask import request
from flask.typing import ResponseReturnValue

from fedmq.node.console import wording
from fedmq.node.state.stale import OutOfDate
from fedmq.shared.errors import ConfigError, FedmqError
from fedmq.shared.text import is_hidden

_View = Callable[..., ResponseReturnValue]


class Mend(ConfigError):
    """An error in one field. Its message may offer `others` to fill in instead."""

    def __init__(self, field: str, message: str, others: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.fields = [field, *others]


@dataclass
class Problem:
    """The first of its `fields` is to be mended. Unless that has shown it, it stands at the top of the page."""

    words: str
    fields: Sequence[str]
    is_stale: bool
    is_placed: bool = False


class Form:
    """One of a page's forms, for its template. The one that was sent has what was typed into it.

    If it `is_the_only`, it goes on from whichever form led to its page.
    """

    def __init__(self, id: str, is_the_only: bool = False) -> None:
        self.id, self._problem = id, flask.g.get("problem")
        self._is_the_only = is_the_only
        self._was_sent = request.values.get("form") == id or is_the_only

    def value(self, name: str, default: object = "") -> object:
        return text(name, strip=False) if self._keeps(name) else default

    def values(self, name: str, default: Collection[str] = ()) -> Collection[str]:
        return texts(name) if self._keeps(name) else default

    def take_problem(self, name: str) -> str | None:
        """Its words, if they are about this field."""
        problem = self._problem
        if not (problem and self._was_sent) or problem.is_placed or name not in problem.fields[:1]:
            return None
        problem.is_placed = True
        return problem.words

    def _keeps(self, name: str) -> bool:
        """A form that was out of date shows how things now stand, or sending it again would undo another's decision."""
        return self._was_sent and (
            name == "reason" or self._is_the_only or not (self._problem and self._problem.is_stale)
        )


def note(error: Exception, field: str | None = None) -> None:
    """Have the page show an error. `field` is the one to mend, unless the error names another."""
    named = error.fields if isinstance(error, Mend) else wording.fields_in(str(error)) or [field or ""]
    is_stale = isinstance(error, OutOfDate)
    flask.g.problem = Problem(wording.of_error(error), [] if is_stale else named, is_stale)


def shown_again_by(page: _View) -> Callable[[_View], _View]:
    """After an error, `page` is given the view's arguments."""

    def decorate(view: _View) -> _View:
        @functools.wraps(view)
        def attempt(**arguments: Any) -> ResponseReturnValue:
            try:
                return view(**arguments)
            except (FedmqError, OSError) as error:
                note(error)
                return flask.make_response(page(**arguments), 409 if isinstance(error, OutOfDate) else 400)

        return attempt

    return decorate


@contextmanager
def about(field: str) -> Iterator[None]:
    """An error that names no field is about this one."""
    try:
        yield
    except (Mend, OutOfDate):
        raise
    except (FedmqError, OSError) as error:
        first, *others = wording.fields_in(str(error)) or [field]
        raise Mend(first, wording.of_error(error), others) from None


def done(message: str, page: str, **values: Any) -> ResponseReturnValue:
    """The end of a form that changed something."""
    flask.flash(message)
    return flask.redirect(flask.url_for(page, **values), 303)


def require_as_shown(version: str, what: str) -> None:
    if request.form.get("shown") != version:
        raise OutOfDate(what)


def choice(name: str, allowed: Collection[str]) -> str:
    if (chosen := request.form.get(name, "")) not in allowed:
        flask.abort(400, "This form is incomplete. Go back, reload the page, and try again.")
    return chosen


def reason() -> str:
    if not (given := text("reason")):
        raise Mend("reason", "Give a reason. The researcher is told it.")
    return given


def text(name: str, strip: bool = True) -> str:
    return respelled(written(name, strip))


def written(name: str, strip: bool = True) -> str:
    """With its hidden characters still spelled out."""
    given = (request.form if request.method == "POST" else request.args).get(name, "").replace("\r\n", "\n")
    return given.strip(" \n") if strip else given


def path(name: str) -> str:
    """It may have been pasted with quotes around it. A file's name may have bytes that are no text."""
    unquoted = re.sub(r"""^(["'])(.*)\1$""", r"\2", text(name))
    return re.sub(r"<U\+(DC[89A-F][0-9A-F])>", lambda found: chr(int(found[1], 16)), unquoted)


def texts(name: str) -> list[str]:
    """Never from the address, which a link from another site could fill in."""
    return list(map(respelled, request.form.getlist(name)))


def words(name: str) -> list[str]:
    return list(dict.fromkeys(word for word in map(str.strip, text(name).split(",")) if word))


def number(name: str) -> float | None:
    try:
        return float(given.replace(",", ".")) if (given := text(name)) else None
    except ValueError:
        raise Mend(name, "This takes a number, such as 3 or 0.00001.") from None


def respelled(shown: str) -> str:
    """A page spells hidden characters out, also in its forms, and so an = that is part of a name."""

    def character(found: re.Match[str]) -> str:
        code = int(found[1], 16)
        is_character = 0 < code < 0xD800 or 0xE000 <= code <= 0x10FFFF
        return chr(code) if is_character and (is_hidden(chr(code)) or chr(code) == "=") else found[0]

    return re.sub(r"<U\+([0-9A-F]{4,6})>", character, shown)
