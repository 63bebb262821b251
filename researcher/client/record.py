"""A study's directory: its terms, each total that the nodes gave, and each call with its result.

    study.json   the terms, the datasets with their revisions, and the versions of all members
    totals/      a file for each step, named by a digest of the step, its rows and the datasets' revisions
    calls/       a file for each call, with its result as text and its figure

A step that is on record is not asked again. So a script replays with the nodes offline, until a dataset changes.
Outside a study, a long call has such a directory to itself while it is unfinished.
"""

import hashlib
import json
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from fedmq.researcher.client import stored, unfinished
from fedmq.shared import files
from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.errors import ConfigError, DataError, PolicyError, ProtocolError
from fedmq.shared.serde import bundle
from fedmq.shared.serde.checksums import Damaged
from fedmq.shared.serde.messages import Failure, Study
from fedmq.shared.text import listed

FORMAT = 1
_Total = TypeVar("_Total")


@dataclass(frozen=True)
class Outset:
    """What a study began with. `others` are the federation's nodes outside it, and `versions` are by member."""

    terms: Study
    datasets: Sequence[NodeDataset]
    others: Sequence[str]
    researcher: str
    simulated: bool
    versions: Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Shown:
    """A result as it is read. The first row of `table` is its header, and `figure` is SVG."""

    table: Sequence[Sequence[str]]
    remarks: Sequence[str]
    figure: str | None = None


@dataclass(frozen=True)
class Noted:
    """A `call` on the rows and columns that the `stages` made, with each node's dataset at its revision.

    It was the study's call of this `number`, and first made at this `time`.
    """

    call: str
    stages: Sequence[str]
    revisions: Mapping[str, int]
    shown: Shown
    time: float
    number: int


class Record:
    """The nodes that are `offline` did not answer the search, and are known from the record alone."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.offline = directory, frozenset[str]()

    @classmethod
    @contextmanager
    def unfinished(cls, home: Path, call: str, datasets: Sequence[NodeDataset]) -> Iterator[Self]:
        """One for this call alone, from which it goes on if it is killed."""
        digest = hashlib.sha256(bundle.serialize([call, _rows(datasets)])).hexdigest()
        with unfinished.folder(home, digest) as directory:
            (directory / "totals").mkdir(exist_ok=True)
            yield cls(directory)

    @property
    def exists(self) -> bool:
        return (self.directory / "study.json").exists()

    def outset(self) -> Outset:
        if not self.exists:
            raise ConfigError(f"{self.directory} holds no study. It is the directory that `cohort.study` was given.")
        found = stored.read_versioned(path := self.directory / "study.json", FORMAT)
        try:
            datasets = list(map(NodeDataset.restored, found.pop("datasets")))
            return Outset(terms=Study.restored(found.pop("terms")), datasets=datasets, **found)
        except (KeyError, TypeError, ValueError, ProtocolError) as error:
            raise ConfigError(f"{path} is damaged ({error!r}). Restore it from a backup.") from None

    def begin(self, outset: Outset, offline: Collection[str]) -> None:
        self.offline = frozenset(offline)
        for folder in ("totals", "calls"):
            (self.directory / folder).mkdir(parents=True, exist_ok=True)
        plain = {"terms": asdict(outset.terms), "datasets": [dataset.stored() for dataset in outset.datasets]}
        stored.write_versioned(self.directory / "study.json", FORMAT, vars(outset) | plain)

    def total(self, question: object, datasets: Sequence[NodeDataset], ask: Callable[[], _Total]) -> _Total:
        """A refusal is replayed only while its nodes are offline, since an owner may have changed their mind."""
        about = {"revisions": _revisions(datasets), "rows": _rows(datasets), "question": question}
        path = self.directory / "totals" / hashlib.sha256(bundle.serialize(about)).hexdigest()
        offline = [one.node for one in datasets if one.node in self.offline]
        try:
            found = bundle.load(path, allow_torch=False)
        except (FileNotFoundError, ProtocolError):  # One that is damaged is asked for again.
            found = {}
        if "parts" in found:
            return found["parts"]
        if offline and "refusal" in found:
            raise Failure(*found["refusal"]).error(found["node"])
        if offline:
            raise DataError(
                f"This is not in the study's record, and {listed(offline)} did not answer the search. Search again "
                "when they are online."
            )
        try:
            parts = ask()
        except (DataError, PolicyError) as error:
            if error.node:
                refusal = (type(error).__name__, str(error).removeprefix(f"{error.node}: "))
                bundle.save(path, about | {"node": error.node, "refusal": refusal})
            raise
        bundle.save(path, about | {"parts": parts})
        return parts

    def note(self, call: str, datasets: Sequence[NodeDataset], shown: Shown, figure: Callable[[], str | None]) -> None:
        """The same call on the same rows takes the place of the earlier one. Drawing is left out if nothing is new."""
        digest = hashlib.sha256(bundle.serialize([call, _rows(datasets)])).hexdigest()
        path, revisions = self.directory / "calls" / f"{digest}.json", _revisions(datasets)
        earlier = _noted(path)
        if earlier and earlier.revisions == revisions and earlier.shown.table == shown.table:
            return
        stages = datasets[0].preparation.described
        first = (earlier.time, earlier.number) if earlier else (time.time(), len(list(path.parent.glob("*.json"))))
        noted = Noted(call, stages, revisions, Shown(shown.table, shown.remarks, figure()), *first)
        files.write(path, stored.encode(asdict(noted), indent=1))

    def calls(self) -> list[Noted]:
        """In the order in which they were first made."""
        found = []
        for path in (self.directory / "calls").glob("*.json"):
            if not (noted := _noted(path)):
                raise ConfigError(f"{path} is damaged. Run the study's script again, or delete the file.")
            found.append(noted)
        return sorted(found, key=lambda noted: (noted.number, noted.time))


def _noted(path: Path) -> Noted | None:
    try:
        found = stored.decode(path.read_bytes())
        return Noted(shown=Shown(**found.pop("shown")), **found)
    except (FileNotFoundError, Damaged, KeyError, TypeError):
        return None


def _revisions(datasets: Sequence[NodeDataset]) -> dict[str, int]:
    return {one.node: one.revision for one in datasets}


def _rows(datasets: Sequence[NodeDataset]) -> dict[str, Any]:
    """Of a study's terms, only `exact_times` can change a total."""
    preparation = datasets[0].preparation
    return {
        "datasets": {one.node: one.dataset for one in datasets},
        "stages": json.dumps(preparation.stored()["stages"], sort_keys=True),
        "exact times": bool(preparation.study and preparation.study.exact_times),
    }
