"""A dataset's copy in the home is looked at before it is used, and again before anything made from it leaves."""

import logging
from contextlib import suppress

from fedmq.node.site import Site
from fedmq.node.state.catalog import Dataset
from fedmq.shared.errors import DataError, FedmqError

log = logging.getLogger(__name__)


def mend(site: Site, dataset: Dataset) -> bool:
    """Make it again if it is damaged, or raise if that cannot be done. Returns whether there is another copy now."""
    try:
        site.catalog.require_whole(dataset)
    except DataError:
        from fedmq.node.governance import registration  # It needs the readers, which a consumer otherwise does without.

        with suppress(FedmqError):
            if registration.copy_again(site, dataset):
                log.warning("The copy of the dataset %s was damaged, and has been made again.", dataset.name)
                return True
        raise
    return False
