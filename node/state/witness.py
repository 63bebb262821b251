"""What a node has spent of its privacy budgets, kept outside its home, so that a restored or copied home is noticed.

It is kept twice: in a file of this machine's, and in a note at the broker, which outlasts a restored machine. Both are
sealed with a key that only the node has. A home that has spent less than either says takes that over, and holds those
budgets. If both are gone, it holds them all.

They also count the private rounds that were released. In a home that has missed one, a round that was paid for may have
been released already, and so it pays again.
"""

import hashlib
import hmac
import json
import logging
import secrets
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass

import platformdirs
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedmq.broker.link import Link
from fedmq.node.state.audit import AuditLog
from fedmq.node.state.database import Database
from fedmq.node.state.ledger import Account, Ledger
from fedmq.shared import files
from fedmq.shared.trust.keys import Keys

log = logging.getLogger(__name__)

_NONCE = 12
_WITNESSED = "witnessed"  # the setting that says that this home has had a witness


@dataclass(frozen=True)
class _Record:
    accounts: list[Account]
    releases: int


class Witness:
    def __init__(self, database: Database, audit: AuditLog, keys: Keys, link: Link) -> None:
        self._database, self._audit, self._ledger, self._link = database, audit, Ledger(database), link
        key = hmac.digest(keys.signing.private_bytes_raw(), b"fedmq witness", "sha256")
        self._cipher = AESGCM(key)
        self._path = platformdirs.user_state_path("fedmq") / "nodes" / hashlib.sha256(key).hexdigest()[:32]
        self._lock = threading.Lock()
        self._connection: int | None = None
        self._written: _Record | None = None
        self._seen: tuple[int, int] | None = None  # the database's version and the releases, when it last agreed

    @property
    def is_behind(self) -> bool:
        return self._connection != self._link.connections or self._seen != self._now()

    def agree(self) -> None:
        """Before a charge, after it, and after its release. Raises `BrokerError` while the broker cannot be asked."""
        with self._lock:
            if (connection := self._link.connections) != self._connection:
                self._compare()  # Another copy may have served while the link was down.
                self._connection, self._written = connection, None
            self._seen, now = None, self._now()
            record = _Record(self._ledger.accounts(), self._ledger.releases())
            if record.accounts and record != self._written:
                self._write(record)
            self._seen = now

    def _now(self) -> tuple[int, int]:
        return self._database.version(), self._ledger.releases()

    def _compare(self) -> None:
        found = [self._opened(self._link.note())]
        with suppress(OSError):
            found.append(self._opened(self._path.read_bytes()))
        records = [record for record in found if record]
        with self._database.transaction():
            behind = [self._ledger.catch_up(account) for record in records for account in record.accounts]
            is_alone = not records and self._database.setting(_WITNESSED) and self._ledger.hold_all()
            releases = max((record.releases for record in records), default=0)
            if is_alone or releases > self._ledger.releases():
                self._ledger.charge_again(releases)
            if any(behind) or is_alone:
                log.warning("This home was restored or copied. `fedmq node status` shows which budgets are held.")
                self._audit.record("budgets held")
        if records or is_alone:
            self._database.raise_version()

    def _write(self, record: _Record) -> None:
        nonce = secrets.token_bytes(_NONCE)
        sealed = nonce + self._cipher.encrypt(nonce, json.dumps(asdict(record)).encode(), None)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            files.write(self._path, sealed)
        except OSError as error:
            log.warning("Only the broker witnesses the ledger: %s. Set XDG_STATE_HOME to a lasting folder.", error)
        self._link.keep_note(sealed)
        if not self._database.setting(_WITNESSED):
            self._database.set(_WITNESSED, True)
        self._written = record

    def _opened(self, sealed: bytes | None) -> _Record | None:
        """None also if it is damaged, or of an earlier holder of the node's name."""
        if sealed:
            with suppress(InvalidTag, ValueError):
                fields = json.loads(self._cipher.decrypt(sealed[:_NONCE], sealed[_NONCE:], None))
                return _Record([Account(**account) for account in fields["accounts"]], fields["releases"])
        return None
