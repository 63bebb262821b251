"""Keeping the assets that arrive with a request, while its plan waits for the owner."""

import logging
from pathlib import Path

from fedmq.node.site import Site
from fedmq.node.state.approvals import PENDING
from fedmq.shared.errors import FedmqError
from fedmq.shared.serde.messages import Asset, Setup

log = logging.getLogger(__name__)


def wanted(site: Site, researcher: str, setup: Setup, dataset: str) -> list[Asset]:
    """Those that the owner is to decide on, and has no copy of."""
    request = site.approvals.find(setup.plan_hash, researcher, dataset) if setup.assets else None
    if not request or request.status != PENDING or not set(setup.assets) <= set(request.assets):
        return []
    return site.assets.missing(researcher, setup.assets)


def keep(site: Site, researcher: str, setup: Setup, dataset: str, parcel: Path | None) -> None:
    """If they do not fit, the request goes on all the same, and the owner is shown that they are not here."""
    if not parcel or not (assets := wanted(site, researcher, setup, dataset)):
        return
    try:
        coming = {site.assets.path(researcher, asset): asset.size for asset in assets}
        site.room.take(researcher, site.policy.read(), coming)
        site.assets.take(researcher, assets, parcel)
    except (FedmqError, OSError) as error:
        log.warning("The assets from %s are not kept for review: %s", researcher, error)
