"""The account of what has left a node, for a range of days. The command and the console share it."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import date, timedelta
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

from fedmq.node.site import Site
from fedmq.node.state import days
from fedmq.node.state.approvals import SHORT
from fedmq.node.state.disclosed import NO_RESULTS, Subject
from fedmq.node.state.stale import fingerprint
from fedmq.node.state.tallies import Span, Total
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import listed

_MOST_DAYS, _MOST_MONTHS = 62, 60  # that a chart has a bar each for
_YEARS = range(1971, 9999)


@dataclass(frozen=True)
class Question:
    """The days from `first` to `last`, both included, in a `zone`. What is left empty restricts nothing.

    `study` is the start of an ID, and `line` the key of one line of the account.
    """

    first: date | None = None
    last: date | None = None
    zone: ZoneInfo | None = None
    study: str = ""
    researcher: str = ""
    dataset: str = ""
    line: str = ""

    @classmethod
    def of(cls, texts: Mapping[str, str]) -> "Question":
        """From a command's flags or a form's fields, which have the same names."""
        first, last = (_day(texts.get(name, "").strip(), f"--{name}") for name in ("from", "to"))
        if first and last and last < first:
            raise ConfigError(f"--to must not lie before --from, and {last} lies before {first}.")
        restrictions = {name: texts.get(name, "").strip() for name in ("study", "researcher", "dataset", "line")}
        return cls(first, last, days.zone_named(texts.get("zone", "").strip()), **restrictions)

    @property
    def span(self) -> Span:
        start = days.start_of(self.first, self.zone) if self.first else 0
        return Span(start, days.start_of(self.last + timedelta(days=1), self.zone) if self.last else 2**40)

    @property
    def days_in_words(self) -> str:
        start = f"From {self.first}" if self.first else "From the beginning"
        return f"{start} to {self.last or 'now'}, in the time zone {days.name_of(self.zone)}"

    def is_about(self, subject: Subject) -> bool:
        return (
            subject.study.startswith(self.study.lower())
            and self.researcher in ("", subject.researcher)
            and self.dataset in ("", *subject.datasets)
            and (not self.line or self.line == _key(subject))
        )


@dataclass(frozen=True)
class Line:
    """`epsilon` is the cost of its own steps taken together, at `delta`. `key` finds its entries."""

    study: str
    title: str
    researcher: str
    dataset: str
    kind: str
    times: int
    bytes: int | None
    protection: str
    epsilon: float | None
    delta: float | None
    decided_by: str
    first_day: str
    last_day: str
    key: str

    @property
    def is_result(self) -> bool:
        return self.kind not in NO_RESULTS

    @property
    def privacy_cost(self) -> str:
        if self.epsilon is not None:
            return f"ε {self.epsilon:.4g} at δ {Decimal(repr(self.delta)):f}"
        if not self.protection or self.delta:
            return ""
        return "no bound" if self.is_result else "not charged"


COLUMNS = [*(one.name for one in fields(Line) if one.name != "key"), "privacy_cost", "time_zone"]
ENTRY_COLUMNS = [
    *("number", "time", "study", "researcher", "dataset", "kind", "command", "plan", "run", "round", "release"),
    *("bytes", "protection", "decided_by", "reason"),
]


@dataclass(frozen=True)
class Period:
    name: str
    first: date
    last: date
    times: int
    bytes: int


class Account:
    def __init__(self, site: Site, question: Question) -> None:
        self._site, self.question = site, question
        known, terms = site.tallies.subjects(), {one.id[:SHORT]: one.terms for one in site.studies.all()}
        self.studies = {id: study.title for id, study in terms.items()}
        self.references = {id: study.reference for id, study in terms.items()}
        self.researchers = sorted({one.researcher for one in known.values()} | set(site.researchers() or ()))
        self.datasets = sorted({*(name for one in known.values() for name in one.datasets), *site.catalog.names()})
        self._require_known()
        self._subjects = {number: subject for number, subject in known.items() if question.is_about(subject)}

    def lines(self) -> list[Line]:
        groups: dict[str, list[tuple[Subject, Total]]] = {}
        for number, total in self._site.tallies.totals(self._subjects, self.question.span).items():
            groups.setdefault(_key(self._subjects[number]), []).append((self._subjects[number], total))
        lines = [self._line(key, group) for key, group in groups.items()]
        return sorted(
            lines, key=lambda one: (not one.study, one.title, one.study, one.researcher, one.dataset, one.kind)
        )

    def rows(self) -> list[dict[str, Any]]:
        """The lines, with the `COLUMNS`."""
        zone = days.name_of(self.question.zone)
        rows = (vars(line) | {"privacy_cost": line.privacy_cost, "time_zone": zone} for line in self.lines())
        return [{name: row[name] for name in COLUMNS} for row in rows]

    def periods(self, lines: Sequence[Line]) -> list[Period]:
        """The days, months or years from the first of these lines to the last."""
        if not lines:
            return []
        first = date.fromisoformat(min(line.first_day for line in lines))
        last = date.fromisoformat(max(line.last_day for line in lines))
        asked, zone = self.question, self.question.zone
        if asked.first and asked.last and (asked.last - asked.first).days < _MOST_DAYS:
            first, last = asked.first, asked.last
        found = []
        for name, start, end in _periods(first, last):
            span = Question(start, end, zone).span
            totals = self._site.tallies.totals(self._subjects, span).values()
            times, size = sum(one.times for one in totals), sum(one.bytes or 0 for one in totals)
            found.append(Period(name, start, end, times, size))
        return found

    def entries(self, before: int | None = None) -> Iterator[dict[str, Any]]:
        """The single entries, with the `ENTRY_COLUMNS`, the latest first."""
        for entry, what in self._site.tallies.entries(self._subjects, self.question.span, before or sys.maxsize):
            facts = entry | {
                "time": days.stamped(what.moment, self.question.zone),
                "researcher": what.subject.researcher,
                "dataset": ", ".join(what.subject.datasets),
                "kind": what.subject.kind,
                "study": what.subject.study,
                "decided_by": what.subject.by,
                "reason": entry.get("message") or entry.get("failure") or entry.get("reason"),
            }
            yield {name: facts.get(name) for name in ENTRY_COLUMNS}

    def _require_known(self) -> None:
        """Or a misspelt name would read as if nothing had left."""
        asked = self.question
        if asked.study and not any(id.startswith(asked.study.lower()) for id in self.studies):
            raise ConfigError(f"--study takes the ID of a study, and this node has had: {listed(self.studies)}.")
        for name, known in (("researcher", self.researchers), ("dataset", self.datasets)):
            if vars(asked)[name] not in ("", *known):
                raise ConfigError(f"--{name} takes the name of a {name}, and this node has had: {listed(known)}.")

    def _line(self, key: str, group: Sequence[tuple[Subject, Total]]) -> Line:
        subject, totals = group[0][0], [total for _, total in group]
        sizes = [total.bytes for total in totals if total.bytes is not None]
        return Line(
            study=subject.study,
            title=subject.title,
            researcher=subject.researcher,
            dataset=", ".join(subject.datasets),
            kind=subject.kind,
            times=sum(total.times for total in totals),
            bytes=sum(sizes) if sizes else None,
            protection=subject.protection,
            epsilon=self._epsilon(group),
            delta=subject.delta,
            decided_by=subject.by,
            first_day=days.day_of(min(total.first for total in totals), self.question.zone).isoformat(),
            last_day=days.day_of(max(total.last for total in totals), self.question.zone).isoformat(),
            key=key,
        )

    def _epsilon(self, group: Sequence[tuple[Subject, Total]]) -> float | None:
        costs = [
            total.steps * self._site.tallies.step_cost(one.noise, one.rate)
            for one, total in group
            if one.noise and one.rate
        ]
        if not (delta := group[0][0].delta) or not costs:
            return None
        from fedmq.shared.privacy.dp import accounting

        return accounting.epsilon(sum(costs[1:], costs[0]), delta)


def _key(subject: Subject) -> str:
    """Steps with any noise share a line."""
    return fingerprint(*(value for name, value in vars(subject).items() if name not in ("noise", "rate")))[:16]


def _day(text: str, flag: str) -> date | None:
    try:
        if not text or (day := date.fromisoformat(text)).year in _YEARS:
            return day if text else None
    except ValueError:
        pass
    raise ConfigError(f"{flag} takes a date as YYYY-MM-DD, not {text[:40]!r}.")


def _periods(first: date, last: date) -> Iterator[tuple[str, date, date]]:
    """The name, the first day and the last day of each."""
    length, start = (last - first).days, first
    while start <= last:
        if length < _MOST_DAYS:
            name, following = start.isoformat(), start + timedelta(days=1)
        elif length < _MOST_MONTHS * 30:
            name, following = f"{start:%Y-%m}", (start.replace(day=1) + timedelta(days=31)).replace(day=1)
        else:
            name, following = str(start.year), date(start.year + 1, 1, 1)
        yield name, start, min(following - timedelta(days=1), last)
        start = following
