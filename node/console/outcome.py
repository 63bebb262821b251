"""What a draft comes to, for the page before it is applied."""

from pathlib import Path
from typing import Any

from fedmq.node.console.context import site
from fedmq.node.console.draft import Draft
from fedmq.node.datasets import differences
from fedmq.node.datasets.preview import preview
from fedmq.node.governance import registration
from fedmq.node.state.catalog import Dataset, Origin
from fedmq.node.state.ledger import Balance
from fedmq.shared.errors import ProtocolError
from fedmq.shared.text import plain

_CHOICES = {"left_out": "Hidden columns", "rename": "Renamed columns", "categories": "Declared classes"}


def columns(draft: Draft) -> list[dict[str, Any]]:
    """Pseudonyms, also those of files, are made only once the dataset has its name."""
    assert draft.offered
    replaced = [*draft.offered.paths, *([draft.offered.identifier] if draft.reading.hides_identifier else [])]
    return [
        row | {"first values": ["a pseudonym"]} if row["column"] in replaced else row for row in preview(draft.offered)
    ]


def inherited_budget(draft: Draft, name: str) -> Balance | None:
    if draft.old:
        return None
    if isinstance(draft.data, Path):
        return site().ledger.balance_of(name, Origin.of(draft.data), None)
    return site().ledger.balance_of(name, None, draft.data)


def changes(draft: Draft, old: Dataset) -> list[str]:
    assert draft.offered
    found = []
    if str(draft.data) != old.source:
        found.append(f"It was read from {old.source}, and is now read from {draft.data}.")
    for name, label in _CHOICES.items():
        before, now = (getattr(reading, name) for reading in (old.reading, draft.reading))
        if sorted(before) != sorted(now) or (isinstance(now, dict) and before != now):
            found.append(f"{label} were: {plain(before)}. They are now: {plain(now)}.")
    if old.identifier != draft.offered.identifier:
        found.append(f"The identifier was {old.identifier or 'none'}, and is now {draft.offered.identifier or 'none'}.")
    try:
        stored = registration.stored(site(), old)
    except (OSError, ProtocolError):
        return [*found, "The node's copy of it is damaged, so its values cannot be compared."]
    found += differences.in_outline(stored, draft.offered)
    return found + differences.in_values(stored, draft.offered, without=draft.offered.paths)
