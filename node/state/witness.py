"""What a node has spent of its privacy budgets, kept outside its home, so that a restored or copied home is noticed.

It is kept twice: in a file of this machine's, and in a note at the broker, which outlasts a restored machine. Both are
sealed with a key that only the node has. A home that has spent less than either says takes that over, and holds those
budgets. If both are gone, it holds them all.
"""

import hashlib
import hmac
import json
import logging
import secrets
import threading
from contextlib import suppress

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


class Witness:
    """Its methods raise `BrokerError` while the broker cannot be asked."""

    def __init__(self, database: Database, audit: AuditLog, keys: Keys, link: Link) -> None:
        self._database, self._audit, self._ledger, self._link = database, audit, Ledger(database), link
        key = hmac.digest(keys.signing.private_bytes_raw(), b"fedmq witness", "sha256")
        self._cipher = AESGCM(key)
        self._path = platformdirs.user_state_path("fedmq") / "nodes" / hashlib.sha256(key).hexdigest()[:32]
        self._lock = threading.Lock()
        self._connection: int | None = None
        self._written: list[Account] | None = None

    def compare(self) -> None:
        """Before anything is charged. Another copy may have served whenever the link was down."""
        with self._lock:
            if (connection := self._link.connections) == self._connection:
                return
            found = [self._opened(self._link.note())]
            with suppress(OSError):
                found.append(self._opened(self._path.read_bytes()))
            with self._database.transaction():
                behind = [self._ledger.catch_up(account) for accounts in found for account in accounts or ()]
                is_alone = self._database.setting(_WITNESSED) and all(accounts is None for accounts in found)
                if any(behind) or (is_alone and self._ledger.hold_all()):
                    log.warning("This home was restored or copied. `fedmq node status` shows which budgets are held.")
                    self._audit.record("budgets held")
                    self._database.raise_version()
            self._connection, self._written = connection, None

    def record(self) -> None:
        """After a charge, and before its plan runs."""
        with self._lock:
            if (accounts := self._ledger.accounts()) == self._written:
                return
            nonce = secrets.token_bytes(_NONCE)
            sealed = nonce + self._cipher.encrypt(nonce, json.dumps(list(map(vars, accounts))).encode(), None)
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                files.write(self._path, sealed)
            except OSError as error:
                log.warning("Only the broker witnesses the ledger: %s. Set XDG_STATE_HOME to a lasting folder.", error)
            self._link.keep_note(sealed)
            self._database.set(_WITNESSED, True)
            self._written = accounts

    def _opened(self, sealed: bytes | None) -> list[Account] | None:
        """None also if it is damaged, or of an earlier holder of the node's name."""
        if sealed:
            with suppress(InvalidTag, ValueError):
                plain = self._cipher.decrypt(sealed[:_NONCE], sealed[_NONCE:], None)
                return [Account(**fields) for fields in json.loads(plain)]
        return None
