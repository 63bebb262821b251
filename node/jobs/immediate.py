"""The requests that a node answers at once, with no worker and no plan code."""

import dataclasses
import importlib.util
import platform
from collections.abc import Sequence

from fedmq.node.governance.authorize import Clearance
from fedmq.node.governance.commands import described
from fedmq.node.jobs.replies import IN_CLEAR, reply_size, study_of
from fedmq.node.jobs.worker_terms import imported
from fedmq.node.site import Site
from fedmq.node.state import approvals
from fedmq.node.state.disclosed import MADE_UP
from fedmq.node.state.policy import USES
from fedmq.shared.errors import PlanError
from fedmq.shared.privacy.secure_sum import collusion
from fedmq.shared.serde.messages import (
    ANALYSIS,
    Failure,
    Found,
    Phase,
    Planless,
    Pong,
    Reply,
    Request,
    Setup,
    Submitted,
)
from fedmq.shared.versions import versions


def search(site: Site, researcher: str, tags: Sequence[str]) -> Found:
    policy = site.policy.read()
    listings = (
        dataclasses.replace(
            dataset.listing,
            budgeted=site.ledger.covers(dataset),
            min_secure_nodes=max(policy.min_secure_nodes, collusion.least_nodes(policy.secure_colluders)),
            local_thresholds=policy.secure_thresholds,
            require_secure=policy.require_secure,
            uses=tuple(use for use in USES if use in policy.uses(dataset.name, researcher)),
        )
        for dataset in site.catalog.tagged(tags)
        if policy.uses(dataset.name, researcher)
    )
    return Found(tuple(listings))


def ping(jobs: int, running: int, paused: bool) -> Pong:
    return Pong(versions(), min(running, jobs), max(0, jobs - running), paused)


def propose(clearance: Clearance) -> Submitted:
    if clearance.hold and clearance.hold.phase == Phase.APPROVAL:
        return Submitted(approvals.PENDING, detail=clearance.hold.detail)
    return Submitted(approvals.APPROVED)


def submit(setup: Setup, clearance: Clearance) -> Submitted:
    return dataclasses.replace(propose(clearance), missing_imports=missing_imports(setup))


def missing_imports(setup: Setup) -> tuple[str, ...]:
    """The packages that a plan names and this machine lacks. Looking for a top-level package imports nothing."""
    if (names := imported(setup.source)) is None:
        raise PlanError(f"This node's Python {platform.python_version()} cannot parse the plan.")
    packages = {setup.framework, *names} - {"__main__", "fedmq.optim", ANALYSIS}
    return tuple(sorted(package for package in packages if not importlib.util.find_spec(package)))


def record(site: Site, researcher: str, request: Request, reply: Reply) -> None:
    """Audit a reply that has no job. Nothing need have checked the dataset and the study that its request names."""
    result = reply.result
    details: dict[str, object] = {"researcher": researcher, "command": described(request)}
    if request.setup and request.assignments and not isinstance(request.command, Planless):
        own = next(iter(request.assignments.values()))
        details |= {"dataset": own.dataset, **study_of(researcher, own), "plan": request.setup.plan_hash}
        study = own.preparation.study and own.preparation.study.id(researcher, own.dataset)
        is_made_up = own.dataset not in site.catalog.names() or (study and not site.studies.find(study))
        details |= {MADE_UP: True} if is_made_up else {}
    if isinstance(result, Found):
        names = [listing.name for listing in result.datasets]
        details |= {"datasets": names, "by": site.openings.persons(names, researcher.partition(".")[0])}
    details |= {"reason": result.message} if isinstance(result, Failure) else {}
    event = "refusal" if isinstance(result, Failure) else "answer"
    site.audit.record(event, **details, bytes=reply_size(reply), **IN_CLEAR)
