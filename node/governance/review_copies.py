"""Keeping the assets that arrive with a request or a model, while its plan waits for the owner."""

import logging
from pathlib import Path

from fedmq.broker import topology
from fedmq.broker.courier import Mail
from fedmq.node.site import Site
from fedmq.node.state.approvals import PENDING
from fedmq.node.state.room import require_payload_fits
from fedmq.shared.errors import FedmqError
from fedmq.shared.serde.messages import Asset, Request, Setup

log = logging.getLogger(__name__)


def _wanted(site: Site, researcher: str, setup: Setup, dataset: str) -> list[Asset]:
    """Those that the owner is to decide on, and has no copy of."""
    request = site.approvals.find(setup.plan_hash, researcher, dataset) if setup.assets else None
    if not request or request.status != PENDING or not set(setup.assets) <= set(request.assets):
        return []
    return site.assets.missing(researcher, setup.assets)


def places(site: Site, mail: Mail, submission: Request) -> dict[str, Path] | None:
    """Where the assets of a submitted plan are to arrive, if the owner still lacks any."""
    assert submission.setup
    researcher, dataset = topology.login(mail.sender), submission.assignments[site.home.name].dataset
    if len(mail.parcels) != 1 or not _wanted(site, researcher, submission.setup, dataset):
        return None
    [parcel], policy = mail.parcels, site.policy.read()
    require_payload_fits(policy, parcel.size)
    site.scratch.mkdir(exist_ok=True)
    place = site.scratch / f"{researcher}.submitted.{parcel.id.hex()}"
    site.room.take(researcher, policy, {place: parcel.size})
    return {parcel.label: place}


def keep(site: Site, researcher: str, setup: Setup, dataset: str, parcel: Path | None) -> None:
    """If they do not fit, the request goes on all the same, and the owner is shown that they are not here."""
    if not parcel or not (assets := _wanted(site, researcher, setup, dataset)):
        return
    try:
        coming = {site.assets.path(researcher, asset): asset.size for asset in assets}
        site.room.take(researcher, site.policy.read(), coming)
        site.assets.take(researcher, assets, parcel)
    except (FedmqError, OSError) as error:
        log.warning("The assets from %s are not kept for review: %s", researcher, error)
