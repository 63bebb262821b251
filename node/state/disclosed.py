"""What left the node, according to one entry of the audit log. What an older entry does not say stays blank."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

CLEAR, SECURE = "clear", "secure"
MADE_UP = "made_up"  # marks an entry that names a dataset or a study which this node does not have
EVENTS = ("release", "failure", "refusal", "answer", "objects")  # No other entry is of something that left.

_UPDATES, _REFUSALS, _DESCRIPTIONS = "Model updates", "Refusals and errors", "Descriptions of datasets"
_BY_COMMAND = {
    "train": _UPDATES,
    "gradients": "Gradients",
    "evaluate": "Metrics of a model",
    "inspect": "Names of classes",
    "statistic": "Statistics",
    "boost": "Sums for boosted trees",
    "analysis": "Sums of an analysis",
}
_OWN_OBJECTS, _SHAPES = "Researchers' own objects", "Shapes of remote objects"
# These are no figures about patients, and no budget is charged for them.
NO_RESULTS = (_DESCRIPTIONS, _REFUSALS, _BY_COMMAND["inspect"], _OWN_OBJECTS, _SHAPES)


@dataclass(frozen=True)
class Subject:
    """All that entries must share to be counted together. `researcher` is a name.

    With differential privacy it has a `delta`, and the `noise` and the `rate` of its steps.
    """

    kind: str
    researcher: str
    datasets: tuple[str, ...]
    study: str
    title: str
    protection: str
    by: str
    delta: float | None
    noise: float | None
    rate: float | None


@dataclass(frozen=True)
class Disclosed:
    """The later stages of a secure round add their bytes to it, and no `times`."""

    subject: Subject
    moment: float
    times: int
    bytes: int | None
    steps: int


def disclosed(entry: Mapping[str, Any]) -> Disclosed | None:
    """An entry whose time or size cannot be read counts as nothing. Like any edit, verifying the log finds it."""
    try:
        return _read(entry)
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _read(entry: Mapping[str, Any]) -> Disclosed | None:
    if not (kind := _kind(entry)):
        return None
    if entry.get(MADE_UP):
        entry = {key: value for key, value in entry.items() if key not in ("dataset", "datasets", "study", "title")}
    subject = Subject(
        kind=kind,
        researcher=entry.get("researcher", "").partition(".")[0],
        datasets=(entry["dataset"],) if entry.get("dataset") else tuple(entry.get("datasets", ())),
        study=entry.get("study", ""),
        title=entry.get("title", ""),
        protection=entry.get("protection", ""),
        by=entry.get("by", ""),
        delta=entry.get("delta"),
        noise=entry.get("noise"),
        rate=entry.get("rate"),
    )
    is_later_stage = kind == _UPDATES and _command(entry) == "masking"
    return Disclosed(
        subject,
        moment=datetime.fromisoformat(entry["time"]).timestamp(),
        times=0 if is_later_stage else 1,
        bytes=None if entry.get("bytes") is None else int(entry["bytes"]),
        steps=int(entry.get("steps", 0)),
    )


def _command(entry: Mapping[str, Any]) -> str:
    return entry.get("command", "").partition(" ")[0]


def _kind(entry: Mapping[str, Any]) -> str | None:
    command = _command(entry)
    match entry.get("event"):
        case "release" if command == "masking":  # In format 1, a statistic had these stages too.
            return _UPDATES if "protection" in entry else "Parts of secure sums"
        case "release":
            return _BY_COMMAND.get(command, command.capitalize() or "Results")
        case "failure" | "refusal":
            return _REFUSALS
        case "answer" if command == "search" and entry.get("datasets") != []:
            return _DESCRIPTIONS
        case "objects" if "failure" in entry:
            return _REFUSALS
        case "objects" if command == "get":
            is_public = "protection" in entry and "release" not in entry
            return _OWN_OBJECTS if is_public else "Values through pointers"
        case "objects" if entry.get("datasets"):
            return _SHAPES
    return None
