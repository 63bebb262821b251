"""Beginning a study: its terms, the owners' decisions, and the comparison of the sites."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Self

from fedmq.researcher.client.client import Client
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.client.record import Outset, Record
from fedmq.researcher.client.totals import Context, Totals
from fedmq.shared.data.schema import EMPTY, Names, NodeDataset, names, require_none_absent
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.table import no_such_column
from fedmq.shared.errors import ConfigError, DataError, PolicyError, ProtocolError
from fedmq.shared.serde.messages import (
    BUILT_IN,
    MAX_PURPOSE,
    MAX_TITLE,
    Assignment,
    Ping,
    Pong,
    Preparation,
    Propose,
    Role,
    Study,
    Submitted,
)
from fedmq.shared.text import counted, listed, visible
from fedmq.shared.versions import versions

_USUAL_LENGTH = timedelta(days=365)
_ANSWER_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """The arguments of `Cohort.study`."""

    title: str
    purpose: str
    reference: str
    until: str | date | None
    exact_times: bool
    columns: Names | None

    def terms(self, datasets: Sequence[NodeDataset], earlier: Study | None) -> Study:
        """What is left open stays as it was when the study began, so that a rerun needs no new decision."""
        every = list(dict.fromkeys(name for one in datasets for name in one.columns))
        usual = (earlier.columns if earlier else every) if self.columns is None else names(self.columns)
        if self.columns is not None and (
            absent := [name for name in usual if name not in Spelled(dict.fromkeys(every))]
        ):
            raise DataError(no_such_column(absent, every))
        texts = (self.title, self.purpose, self.reference)
        if not all(isinstance(text, str) for text in texts) or not isinstance(self.exact_times, bool) or not usual:
            raise ConfigError("A study has texts as its title, purpose and reference, and at least one column.")
        try:
            title, purpose, reference = (text.strip() for text in texts)
            return Study(title, purpose, reference, tuple(usual), self._last_day(earlier), self.exact_times)
        except ProtocolError:
            raise ConfigError(
                f"A study needs a title. It and the reference have at most {MAX_TITLE} characters, and the purpose "
                f"{MAX_PURPOSE:,}. Its last day lies between the years 2000 and 9998."
            ) from None

    def _last_day(self, earlier: Study | None) -> str:
        if self.until is None:
            return earlier.until if earlier else (date.today() + _USUAL_LENGTH).isoformat()
        try:
            day = date.fromisoformat(self.until) if isinstance(self.until, str) else self.until
            return (day.date() if isinstance(day, datetime) else day).isoformat()
        except (ValueError, AttributeError):
            raise ConfigError(f"`until` is the study's last day, as in 2030-12-31, not {self.until!r}.") from None


class Underway:
    """A study that has been put before its owners. `found` has its datasets as the search found them."""

    def __init__(self, client: Client, record: Record, terms: Study, found: Sequence[NodeDataset]) -> None:
        self._client, self.record, self.terms, self.found, self._is_compared = client, record, terms, found, False

    @classmethod
    def begun(
        cls, client: Client, directory: Path, wanted: Wanted, online: Sequence[NodeDataset], absent: Sequence[str]
    ) -> Self:
        """Nodes that are `absent` are taken from the record, and so are all of them if the search found none."""
        record = Record(directory.expanduser().absolute())
        earlier = record.outset() if record.exists else None
        recorded = {one.node: one for one in earlier.datasets} if earlier else {}
        offline = [node for node in recorded if node in absent or not (online or absent)]
        require_none_absent([node for node in absent if not earlier or node not in (*recorded, *earlier.others)])
        if not (found := sorted([*online, *map(recorded.__getitem__, offline)], key=lambda one: one.node)):
            raise DataError(EMPTY)
        study = cls(client, record, wanted.terms(found, earlier.terms if earlier else None), found)
        is_approved = study._proposed(online, may_replay=bool(earlier and earlier.terms == study.terms))
        pongs = client.ask(Ping(), [one.node for one in online], WaitPolicy(0, _ANSWER_SECONDS)) if online else {}
        members = {client.home.name: versions()} | {node: one.expect(Pong).versions for node, one in pongs.items()}
        outset = Outset(
            terms=study.terms,
            datasets=found,
            others=sorted(set(client.membership.names(Role.NODE)) - {one.node for one in found}),
            researcher=client.home.name,
            simulated=client.owners.simulated,
            versions={**(earlier.versions if earlier else {}), **members},
        )
        record.begin(outset, offline)
        if offline:
            _say(f"The study's record stands in for {listed(offline)}.")
        if is_approved:
            study.compare_sites(timeout=None)
        return study

    @property
    def datasets(self) -> list[NodeDataset]:
        """With only the study's columns."""
        named, preparation = Spelled(dict.fromkeys(self.terms.columns)), Preparation(study=self.terms)
        return [
            replace(
                one,
                columns={name: kind for name, kind in one.columns.items() if name in named or name == one.identifier},
                unsettled=tuple(name for name in one.unsettled if name in named),
                preparation=preparation,
            )
            for one in self.found
        ]

    def compare_sites(self, timeout: float | None) -> None:
        """Once, as soon as the owners have approved."""
        if self._is_compared or len(self.found) < 2:
            return
        from fedmq.shared.algorithms.compare_sites import compare_sites

        nodes = Totals(
            self._client, self.datasets, False, Context(record=self.record, wait=WaitPolicy(timeout=timeout))
        )
        try:
            findings = compare_sites(nodes, None)
        except DataError as error:
            _say(f"The sites cannot be compared. {error}")
        else:
            nodes.note("compare_sites()", findings)
            if len(findings):
                _say(f"The sites' data differ, in {counted(len(findings), 'way')} that case mix would not explain:")
            for column, node, finding in findings.itertuples(index=False):
                _say(f"  {column} at {node}: {finding}")
            if silent := findings.attrs["not compared"]:
                _say(f"Only types were compared at {listed(silent)}, which give no figures of their own.")
        self._is_compared = True

    def _proposed(self, online: Sequence[NodeDataset], may_replay: bool) -> bool:
        """Whether nothing awaits a decision. A study that has ended can still be replayed."""
        assignments = {one.node: Assignment(one.dataset, preparation=Preparation(study=self.terms)) for one in online}
        try:
            wait = WaitPolicy(0, _ANSWER_SECONDS)
            answers = self._client.ask(Propose(), list(assignments), wait, BUILT_IN, assignments) if online else {}
        except PolicyError as error:
            if not may_replay:
                raise
            _say(f"{error} What is on record can still be replayed.")
            return False
        pending = {node: one.expect(Submitted).detail for node, one in answers.items() if one.expect(Submitted).detail}
        for node, detail in pending.items():
            _say(f"The study awaits a decision at {node}. {detail[:300]}")
        return not pending and len(answers) == len(assignments)


def _say(line: str) -> None:
    print(visible(line), file=sys.stderr, flush=True)
