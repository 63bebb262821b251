"""An owner's decisions on plans and releases. The commands and the console share them."""

import time
from collections.abc import Sequence

from fedmq.node.site import Site
from fedmq.node.state import days
from fedmq.node.state.approvals import APPROVED, EXPIRED, PENDING, REJECTED, REVOKED, SHORT, Approval
from fedmq.node.state.models import NO_DATASET
from fedmq.node.state.operator import operator
from fedmq.node.state.releases import Release
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import listed, visible

NEVER = "never"  # in the place of an approval's last day

# Which requests a decision is about: those in the first group of states that has any.
_APPLIES_TO: dict[str, list[tuple[str, ...]]] = {
    APPROVED: [(PENDING,), (EXPIRED, APPROVED), (REJECTED, REVOKED)],
    REJECTED: [(PENDING, EXPIRED)],
    REVOKED: [(APPROVED,)],
}


def require_shown(site: Site, requests: Sequence[Approval]) -> None:
    """A researcher can add assets to a pending request, after its owner has read it."""
    shown = site.approvals.shown(requests[0].hash)
    assets = {asset for request in requests for asset in request.assets}
    if shown is not None and (new := sorted(asset.path for asset in assets - shown)):
        raise ConfigError(
            f"Since the plan was shown, it has come with new assets: {visible(listed(new))}. "
            f"Look at it again, with `fedmq node plan show {requests[0].hash[:SHORT]}`."
        )


def select(
    site: Site, prefix: str, decision: str, researcher: str | None, dataset: str | None, until: str | None = None
) -> list[Approval]:
    requests = [
        request
        for request in site.approvals.of(prefix)
        if researcher in (None, request.name) and dataset in (None, request.dataset)
    ]
    found = listed(f"{request.status} for {request.name} on {request.dataset}" for request in requests)
    for states in _APPLIES_TO[decision]:
        chosen = [request for request in requests if request.status in states]
        if decision == APPROVED and APPROVED in states and not until and 0 < len(chosen) < len(requests):
            raise ConfigError(f"This plan is {found}. Say whom you mean, with --researcher or --dataset.")
        if chosen:
            return chosen
    raise ConfigError(f"No request for this plan can be {decision}. Those that match: {found}.")


def decide(site: Site, requests: Sequence[Approval], decision: str, reason: str = "", until: str | None = None) -> None:
    """`requests` are as the owner saw them. `until` is a day, a moment or `NEVER`."""
    with site.database.transaction():
        for request in requests:
            if not any(request.status in states for states in _APPLIES_TO[decision]):
                raise ConfigError(f"This plan is {request.status}, so it cannot be {decision}.")
            if decision == APPROVED and request.dataset != NO_DATASET:
                site.catalog.get(request.dataset)  # Or it would cover whatever data gets that name later.
            ends = _end(site, request, until) if decision == APPROVED else None
            site.approvals.decide([request], decision, operator(), reason, ends)
        site.assets.trim(site.approvals.all())
    site.ring()


def decide_release(site: Site, number: int, decision: str, reason: str = "") -> Release:
    release = site.releases.decide(number, decision, operator(), reason)
    site.releases.erase_ended()
    site.ring()
    return release


def usual_end(site: Site, request: Approval) -> float | None:
    """An end that it has stays, unless the owner gives another."""
    if request.until and request.status != EXPIRED:
        return request.until
    length = site.policy.read().approval_days
    return time.time() + length * 86_400 if length and request.status != APPROVED else None


def _end(site: Site, request: Approval, until: str | None) -> float | None:
    if until == NEVER:
        return None
    has_that_day = request.until and request.status != EXPIRED and until == days.last_day(request.until).isoformat()
    # It may end in the middle of that day, if it was given in another zone.
    return days.end_of(until) if until and not has_that_day else usual_end(site, request)
