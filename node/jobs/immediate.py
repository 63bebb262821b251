"""The requests that a node answers at once, with no worker and no plan code."""

import dataclasses
import importlib.util
import platform
from collections.abc import Sequence

from fedmq.node.governance.authorize import Clearance
from fedmq.node.jobs.worker_terms import imported
from fedmq.node.site import Site
from fedmq.node.state import approvals
from fedmq.node.state.openings import BY_HAND
from fedmq.node.state.policy import USES
from fedmq.shared.errors import PlanError
from fedmq.shared.privacy.secure_sum import collusion
from fedmq.shared.serde.messages import ANALYSIS, Found, Phase, Pong, Setup, Submitted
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


def grounds(site: Site, researcher: str, found: Found) -> dict[str, object]:
    """For the audit log: the datasets that a search has described, and who opened them."""
    names = [listing.name for listing in found.datasets]
    persons = {one for name in names for one in site.openings.by_use(name, researcher).values() or [BY_HAND]}
    return {"datasets": names, "by": ", ".join(sorted(persons))}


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
