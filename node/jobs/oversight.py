"""A node's unfinished work, as its owner sees it and stops it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedmq.node.jobs.replies import about
from fedmq.node.site import Site
from fedmq.node.state.journal import BY_OWNER, Job
from fedmq.node.state.runs import Run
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
    active = {job.run for job in site.journal.unanswered()}
    return [
        {
            "id": run.run,
            "researcher": run.researcher,
            "dataset": run.dataset,
            "plan": run.plan,
            "status": "cancelled" if run.stopped else "active" if run.key in active else "quiet",
            "round": None if run.is_forgotten else run.mark,
            "last_used": run.seen,
        }
        for run in site.runs.all()
    ]


def kept_of(site: Site, researcher: str, run: str) -> dict[str, Any]:
    """What a run holds in the home."""
    folder = site.journal.folder(researcher, run)
    parts = {"state": folder.states, "weights": folder.blobs, "replies": folder.replies}
    sizes = {f"{name}_mib": _size(path) / 2**20 for name, path in parts.items()}
    return sizes | {"local_layers": folder.has_local_layers()}


def find_run(site: Site, id: str) -> Run:
    """By the start of its id, or by RESEARCHER.ID. That also finds one which its researcher has just removed."""
    researcher, _, run = id.rpartition(".")
    if exact := site.runs.find(researcher, run):
        return exact
    found = [one for one in site.runs.all() if id and one.run.startswith(id)]
    if len(found) > 1:
        raise ConfigError(f"Several runs start with {id!r}. Give one of {listed('.'.join(one.key) for one in found)}.")
    if not found:
        raise ConfigError(f"There is no run {id!r}. `fedmq node run list` shows those there are.")
    return found[0]


def set_cancelled(site: Site, run: Run, cancelled: bool) -> None:
    with site.change("run cancelled" if cancelled else "run allowed", **_about(run)):
        site.runs.set_stopped(*run.key, cancelled)


def remove_run(site: Site, run: Run) -> None:
    """If it is cancelled, that still holds."""
    with site.change("run removed", **_about(run)):
        site.journal.forget(*run.key)
    site.journal.folder(*run.key).delete()


def _about(run: Run) -> dict[str, str]:
    return {"researcher": run.researcher, "run": run.run, "dataset": run.dataset, "plan": run.plan}


def _size(folder: Path) -> int:
    size = 0
    for path in folder.glob("*"):
        with suppress(FileNotFoundError):  # The run has gone on meanwhile.
            size += path.stat().st_size
    return size


def cancelled_jobs(site: Site) -> list[int]:
    return json.loads(site.database.setting(CANCELLED_JOBS) or "[]")
