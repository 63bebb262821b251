"""A node's unfinished work, as its owner sees it and stops it."""

import json
from typing import Any

from fedmq.node.jobs.replies import about
from fedmq.node.site import Site
from fedmq.node.state.journal import BY_OWNER, Job
from fedmq.shared.errors import ConfigError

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


def cancelled_jobs(site: Site) -> list[int]:
    return json.loads(site.database.setting(CANCELLED_JOBS) or "[]")
