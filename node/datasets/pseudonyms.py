"""Stand-ins for hidden identifiers and for the names of files.

A pseudonym follows from the value and a secret of the node's, and from no other row. So a patient keeps it, and with
it their side of a holdout, from one export to the next.
"""

import hmac
import secrets

import numpy as np

from fedmq.node.state.database import Database
from fedmq.shared.data.table import INTEGER, Series

_BITS = 53  # so that a column with gaps, which is stored as floats, holds each exactly


class Pseudonyms:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    @classmethod
    def of(cls, store: Database, dataset: str) -> "Pseudonyms":
        with store.transaction():
            if store.setting("pseudonym secret") is None:
                store.set("pseudonym secret", secrets.token_bytes(32))
            return cls(hmac.digest(store.setting("pseudonym secret"), dataset.encode(), "sha256"))

    def number(self, text: str) -> int:
        digest = hmac.digest(self._secret, text.encode(errors="surrogateescape"), "sha256")
        return int.from_bytes(digest[:8]) >> (64 - _BITS)

    def column(self, series: Series) -> Series:
        texts, codes = series.as_texts()
        numbers = np.array([self.number(text) for text in texts], np.int64)[codes]
        missing = series.missing()
        return Series(INTEGER, np.where(missing, np.nan, numbers) if missing.any() else numbers)


# For what is never offered, and for simulations, whose results must not change from one to the next.
PUBLIC = Pseudonyms(b"")
