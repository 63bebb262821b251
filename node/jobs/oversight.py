"""A node's unfinished work, as its owner sees it and stops it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedmq.node.jobs.replies import about
from fedmq.node.site import Site
from fedmq.node.state.journal import BY_OWNER, Job
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import listed

CANCELLED_JOBS = "cancelled jobs"  # the setting through which a running node hears of those that are not journaled


def row(job: Job) -> dict[str, Any]:
    waiting = {"status": "waiting", "detail": "", "done": 0, "total": 0}
    return {"id": job.id, **about(job), "researcher": job.name, "received": job.received, **waiting}


def listing(site: Site, status: dict[str, Any] | None) -> list[dict[str, Any]]:
    """`status` is that of the running node, if there is one."""
    return status["jobs"] if status else list(map(row, site.journal.unanswered()))


def cancel(site: Site, number: int) -> None:
    if job := next((job for job in site.journal.unanswered() if job.id == number), None):
        with site.change("job cancelled", **about(job)):
            site.journal.answer(job, BY_OWNER, cancelled=True)
    elif shown := next((one for one in listing(site, site.status()) if one["id"] == number), None):
        with site.change("job cancelled", **{key: shown[key] for key in ("researcher", "command", "dataset", "plan")}):
            site.database.set(CANCELLED_JOBS, json.dumps([*cancelled_jobs(site), number]))
    else:
        raise ConfigError(f"There is no unfinished job {number}. `fedmq node job list` shows those there are.")


def runs(site: Site) -> list[dict[str, Any]]:
    """What each run holds in the home."""
    active, found = {job.run for job in site.journal.unanswered()}, []
    for run in site.journal.runs():
        folder = site.journal.folder(*(key := (run["researcher"], run["run"])))
        parts = {"state": folder.states, "weights": folder.blobs, "replies": folder.replies}
        found.append(
            {
                "id": run["run"],
                "researcher": run["researcher"],
                "status": "cancelled" if run["stopped"] else "active" if key in active else "quiet",
                "round": run["mark"],
                "last_used": run["seen"],
                **{f"{name}_mib": _size(path) / 2**20 for name, path in parts.items()},
                "local_layers": folder.has_local_layers(),
            }
        )
    return found


def find_run(site: Site, id: str) -> tuple[str, str]:
    """By the start of its id, or by RESEARCHER.ID."""
    known = [(run["researcher"], run["run"]) for run in site.journal.runs()]
    found = [run for run in known if id == ".".join(run)] or [run for run in known if id and run[1].startswith(id)]
    if len(found) > 1:
        raise ConfigError(f"Several runs start with {id!r}. Give one of {listed(map('.'.join, found))}.")
    if not found:
        raise ConfigError(f"There is no run {id!r}. `fedmq node run list` shows those there are.")
    return found[0]


def set_cancelled(site: Site, run: tuple[str, str], cancelled: bool) -> None:
    with site.change("run cancelled" if cancelled else "run allowed", researcher=run[0], run=run[1]):
        site.journal.set_stopped(*run, cancelled)


def remove_run(site: Site, run: tuple[str, str]) -> None:
    with site.change("run removed", researcher=run[0], run=run[1]):
        site.journal.forget(*run)
    site.journal.folder(*run).delete()


def _size(folder: Path) -> int:
    size = 0
    for path in folder.glob("*"):
        with suppress(FileNotFoundError):  # The run has gone on meanwhile.
            size += path.stat().st_size
    return size


def cancelled_jobs(site: Site) -> list[int]:
    return json.loads(site.database.setting(CANCELLED_JOBS) or "[]")
