"""The questions that a node answers at once, with no worker and no plan code."""

import ast
import dataclasses
import importlib.util
import platform
from collections.abc import Sequence

from fedmq.node.governance.authorize import Clearance
from fedmq.node.site import Site
from fedmq.node.state import approvals
from fedmq.shared.errors import PlanError
from fedmq.shared.serde.messages import Found, Phase, Pong, Setup, Submitted
from fedmq.shared.versions import versions


def search(site: Site, researcher: str, tags: Sequence[str]) -> Found:
    policy = site.policy.read()
    listings = (
        dataclasses.replace(dataset.listing, budgeted=site.ledger.covers(dataset))
        for dataset in site.catalog.all()
        if policy._uses(dataset.name, researcher) and set(tags) <= {dataset.name, *dataset.tags}
    )
    return Found(tuple(listings))


def ping(site: Site, running: int) -> Pong:
    jobs = len(site.journal.unanswered())
    return Pong(versions(), min(running, jobs), max(0, jobs - running), site.paused)


def submit(setup: Setup, clearance: Clearance) -> Submitted:
    pending = clearance.hold and clearance.hold.phase == Phase.APPROVAL
    return Submitted(approvals.PENDING if pending else approvals.APPROVED, missing_imports(setup))


def missing_imports(setup: Setup) -> tuple[str, ...]:
    """The packages that a plan names and this machine lacks. Looking for a top-level package imports nothing."""
    try:
        tree = ast.parse(setup.source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise PlanError(f"This node's Python {platform.python_version()} cannot parse the plan.") from None
    modules = {setup.framework}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules} - {"__main__"}
    return tuple(sorted(package for package in packages if not importlib.util.find_spec(package)))
