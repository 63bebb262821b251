"""A node's unfinished work, as its owner sees it and stops it."""

from typing import Any

from fedmq.node.jobs.replies import about
from fedmq.node.site import Site
from fedmq.node.state.journal import BY_OWNER
from fedmq.shared.errors import ConfigError


def listing(site: Site, status: dict[str, Any] | None) -> list[dict[str, Any]]:
    """`status` is that of the running node, if there is one."""
    live = status["jobs"] if status else {}
    return [
        {"id": entry.id, "status": "running" if status and entry.id in status["running"] else "waiting"}
        | about(entry)
        | {"researcher": entry.name, "received": entry.received}
        | live.get(str(entry.id), {"detail": "", "done": 0, "total": 0})
        for entry in site.journal.unanswered()
    ]


def cancel(site: Site, number: int) -> None:
    entry = next((entry for entry in site.journal.unanswered() if entry.id == number), None)
    if entry is None:
        raise ConfigError(f"There is no unfinished job {number}. `fedmq node job list` shows those there are.")
    with site.change("job cancelled", **about(entry)):
        site.journal.answer(entry, BY_OWNER)
