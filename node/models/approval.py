"""Whether a delivered model's plan may run. Its approval for training here counts, and so does one of its own."""

import time

from fedmq.node.governance import review_copies
from fedmq.node.site import Site
from fedmq.node.state.approvals import APPROVED, PENDING, SHORT
from fedmq.node.state.models import NO_DATASET, Model


def status(site: Site, model: Model) -> str:
    if not model.setup.source:  # Boosted trees and estimators are data.
        return APPROVED
    policy, setup, now = site.policy.read(), model.setup, time.time()
    own, trained = (
        site.approvals.find(setup.plan_hash, model.researcher, on) for on in (NO_DATASET, model.dataset or "")
    )
    if own and own.is_refused:
        return own.status
    is_admitted = policy.objects or any(policy.uses(dataset, model.sender) for dataset in policy.datasets)
    if is_admitted and not policy.approval and not (trained and trained.is_refused):
        return APPROVED
    if any(one and one.status == APPROVED and one.stands(setup, now) for one in (own, trained)):
        return APPROVED
    return PENDING


def ask_owner(site: Site, model: Model) -> str:
    """Put the plan before the owner, if it is not there yet. Returns what they must do."""
    site.approvals.submit(model.setup, model.researcher, NO_DATASET, site.policy.read().max_queued)
    review_copies.keep(site, model.researcher, model.setup, NO_DATASET, site.models.file(model, "assets"))
    return f"`fedmq node plan show {model.setup.plan_hash[:SHORT]}`, then {how_to_approve(model)}"


def how_to_approve(model: Model) -> str:
    """For scoring alone. Without its options, the command would also approve a request to train."""
    short = model.setup.plan_hash[:SHORT]
    return f"`fedmq node plan approve {short} --researcher {model.sender} --dataset '{NO_DATASET}'`"
