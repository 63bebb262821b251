"""An owner's decision on a study, and what they are told before it. The commands and the console share both."""

import time
from typing import Any

from fedmq.node.site import Site
from fedmq.node.state import days
from fedmq.node.state.approvals import APPROVED, LAPSED, PENDING, REJECTED, SHORT, Approval
from fedmq.node.state.operator import operator
from fedmq.node.state.studies import ENDED, PLAN, Proposal
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.errors import ConfigError

_APPLIES_TO = {APPROVED: (PENDING, APPROVED, REJECTED, ENDED), REJECTED: (PENDING,), ENDED: (APPROVED,)}


def absent_columns(site: Site, proposal: Proposal) -> list[str]:
    """Those of the study's columns that this dataset does not have now. The study covers them once it does."""
    dataset = site.catalog.find(proposal.dataset)
    own = Spelled(dataset.columns if dataset else {})
    return [name for name in proposal.terms.columns if name not in own]


def plans(site: Site, proposal: Proposal) -> list[Approval]:
    """Those that have been asked for under it."""
    hashes = site.studies.uses(proposal.id, PLAN)
    return list(filter(None, (site.approvals.find(one, proposal.researcher, proposal.dataset) for one in hashes)))


def decisions(site: Site, proposal: Proposal) -> list[dict[str, Any]]:
    """Their entries in the audit log."""
    events = [f"study {status}" for status in (APPROVED, REJECTED, ENDED, LAPSED)]
    return site.audit.of_rare(events, study=proposal.id[:SHORT])


def consequences(proposal: Proposal) -> list[str]:
    name = proposal.name
    told = [
        f"{name} may select patients and derive columns by any expression over these columns. An expression can be "
        "written to describe one patient.",
        f"{name} may ask about selections that differ by a few patients, as exclusion criteria do. Subtracting two "
        "such answers can show those patients.",
    ]
    if proposal.terms.exact_times:
        told.append(
            f"{name} may have exact times of events. A survival curve or a Cox model then shows single patients' "
            "times, with their values. It can be made to show every patient's values in these columns."
        )
    return [*told, "Your other thresholds stand, and each plan still needs its own approval."]


def decide(site: Site, proposal: Proposal, decision: str, reason: str = "", until: str | None = None) -> None:
    """An approval holds to the study's last day, or to an earlier one that the owner gives."""
    if (status := proposal.status_at(time.time())) not in _APPLIES_TO[decision]:
        advice = " To stop it, end it." if status == APPROVED else ""
        raise ConfigError(f"This study is {status}, so it cannot be {decision}.{advice}")
    ends = None
    if decision == APPROVED:
        if (ends := days.end_of_day(proposal.terms.until)) <= time.time():
            raise ConfigError(f"This study's last day was {proposal.terms.until}. Its researcher must ask anew.")
        if status == APPROVED and proposal.until and until in (None, proposal.last_day):
            ends = proposal.until  # It stays, unless the owner gives another.
        elif until:
            ends = min(ends, days.end_of(until))
    with site.database.transaction():
        if decision == APPROVED:
            site.catalog.get(proposal.dataset)  # Or it would cover whatever data gets that name later.
        site.studies.decide(proposal, decision, operator(), reason, ends)
    site.ring()
