"""Copies of the files that come with plans, for the owner to read.

    assets/RESEARCHER.SHA256

All of a plan's are kept while it waits for a decision. After that only the small ones are, to compare later ones with.
"""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from fedmq.node.state.approvals import PENDING, Approval
from fedmq.shared import files
from fedmq.shared.errors import ProtocolError
from fedmq.shared.serde.messages import Asset

log = logging.getLogger(__name__)

_KEPT_BYTES = 8 << 20  # of a request that has been decided


class Assets:
    def __init__(self, home: Path) -> None:
        self._folder = home / "assets"

    def path(self, researcher: str, asset: Asset) -> Path:
        return self._folder / f"{researcher}.{asset.sha256}"

    def missing(self, researcher: str, assets: Sequence[Asset]) -> list[Asset]:
        return [asset for asset in assets if not self.path(researcher, asset).exists()]

    def take(self, researcher: str, wanted: Sequence[Asset], parcel: Path) -> None:
        """Copy them out of a researcher's bundle. What is not as it was listed stays out, and no worker takes it."""
        import numpy as np  # A consumer otherwise does without.

        from fedmq.shared.serde import bundle

        try:
            sent = bundle.load(parcel, allow_torch=False)
        except ProtocolError as error:
            log.warning("The assets from %s cannot be read: %s", researcher, error)
            return
        self._folder.mkdir(exist_ok=True)
        for asset in wanted if isinstance(sent, dict) else ():
            content = sent.get(asset.path)
            is_bytes = isinstance(content, np.ndarray) and (content.dtype, content.shape) == (np.uint8, (asset.size,))
            if is_bytes and hashlib.sha256(content.data).hexdigest() == asset.sha256:
                with files.replacing(self.path(researcher, asset), durable=False) as copy:
                    copy.write(content.data)

    def trim(self, requests: Iterable[Approval]) -> None:
        """`requests` are all that the node has."""
        stored = list(self._folder.glob("[!.]*"))
        kept = {self.path(one.researcher, asset) for one in requests if stored for asset in _worth_keeping(one)}
        for path in set(stored) - kept:
            path.unlink(missing_ok=True)


def _worth_keeping(request: Approval) -> Sequence[Asset]:
    if request.status == PENDING:
        return request.assets
    kept, room = [], _KEPT_BYTES
    for asset in sorted(request.assets, key=lambda asset: asset.size):
        if (room := room - asset.size) >= 0:
            kept.append(asset)
    return kept
