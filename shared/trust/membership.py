"""One member's view of the roster, and the letters that it seals and opens with it.

A letter is encrypted once, under a fresh key that is wrapped for each recipient (HPKE, RFC 9180), and then signed.
Its header names federation, sender, recipients and mailbox, and is bound into all three steps. So nobody can
redirect a letter, and a member who swaps the signature for its own gets a letter that no longer decrypts.
"""

import re
import secrets
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedmq.shared import files
from fedmq.shared.errors import ConfigError, ProtocolError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Card, Header, Letter, Role, Roster, Signed
from fedmq.shared.trust.keys import Keys, sign, verify

_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_NONCE = bytes(12)  # A letter's key encrypts one plaintext only.
NEW_COPY = "Ask the administrator for the roster.bin in the federation's folder, and put it there."


def signed_roster(roster: Roster, authority: Ed25519PrivateKey) -> Signed:
    body = codec.encode(roster)
    return Signed(body, sign(authority, "roster", body))


def verified_roster(signed: Signed, authority: bytes) -> Roster:
    verify(authority, "roster", signed.body, signed.signature)
    return codec.decode(Roster, signed.body)


def stored_roster(path: Path, authority: bytes, advice: str) -> tuple[Signed, Roster]:
    """The roster in a file. Raises `ConfigError`, with `advice`, unless it is there as the authority signed it."""
    try:
        signed = codec.decode(Signed, path.read_bytes())
        return signed, verified_roster(signed, authority)
    except ProtocolError:
        raise ConfigError(f"The roster {path} is damaged, or is not this federation's. {advice}") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError(f"The roster {path} cannot be read ({reason}). {advice}") from None


class Membership:
    """A member's copy of the roster, with which it seals and opens letters. Thread-safe.

    The roster is only ever replaced by a newer one, also when several processes share its file. A revocation
    holds whichever roster brought it, since an authority that was restored from a backup may use a version again.
    """

    def __init__(self, name: str, keys: Keys, authority: bytes, roster_path: Path) -> None:
        self.name = name
        self._keys = keys
        self._authority = authority  # its public key
        self._path = roster_path
        self._forgotten_path = roster_path.with_suffix(".revoked")
        self._lock = threading.Lock()
        self._agreed = cache(lambda public: keys.sealing.exchange(X25519PublicKey.from_public_bytes(public)))
        self._load()
        if not (card := self._own_card(self.roster)):
            raise ConfigError(
                f"The keys in {roster_path.with_name('keys')} are not in the roster. If they were changed or damaged, "
                f"restore them from a backup. Otherwise {roster_path} is not current. {NEW_COPY}"
            )
        self.card = card

    def _own_card(self, roster: Roster) -> Card | None:
        own = self._keys.public
        return next((c for c in (*roster.members, *roster.revoked) if (c.signing_key, c.sealing_key) == own), None)

    def _load(self) -> None:
        signed, roster = stored_roster(self._path, self._authority, NEW_COPY)
        forgotten = self._forgotten()
        self._cards = {card.name: card for card in roster.members if card.signing_key.hex() not in forgotten}
        self.signed, self.roster = signed, roster

    def _forgotten(self) -> set[str]:
        """Revoked keys that our roster does not list as such, since its authority was restored from a backup."""
        if not self._forgotten_path.exists():
            return set()
        text = self._forgotten_path.read_text(errors="replace")
        if not re.fullmatch(r"([0-9a-f]{64}\n?)+", text):
            raise ConfigError(f"{self._forgotten_path}, a list of revoked keys, is damaged. Restore it from a backup.")
        return set(text.split())

    def refresh(self) -> None:
        """Read the roster's file again, since another process of this member may have stored a newer one."""
        with self._lock:
            self._load()

    def adopt(self, signed: Signed) -> bool:
        """Take up what is new in this roster, and return whether anything was. Raises if its signature is wrong."""
        if signed == self.signed:
            return False
        roster = verified_roster(signed, self._authority)
        revokes = _revoked_keys(roster) - _revoked_keys(self.roster) - self._forgotten()
        if not (revokes or self._supersedes(roster)):
            return False
        with self._lock, files.locked(self._path.with_suffix(".lock")):
            self._load()
            kept, dropped = (roster, self.roster) if self._supersedes(roster) else (self.roster, roster)
            if lost := _revoked_keys(dropped) - _revoked_keys(kept):
                files.write(self._forgotten_path, "\n".join(sorted(self._forgotten() | lost)))
            if kept is roster:
                files.write(self._path, codec.encode(signed))
            self._load()
        return True

    def _supersedes(self, roster: Roster) -> bool:
        """A roster that has never heard of us comes from an old copy of the federation's folder."""
        return roster.version > self.roster.version and self._own_card(roster) is not None

    def member(self, name: str) -> Card | None:
        return self._cards.get(name)

    def names(self, role: Role) -> list[str]:
        return sorted(card.name for card in self._cards.values() if card.role == role)

    def seal(self, content: bytes, to: Sequence[str], mailbox: str, reply_to: str, sent: int) -> Letter:
        """Encrypt and sign `content` for those of `to` who are still members."""
        key = secrets.token_bytes(32)
        context = self._context(self.card)
        wrapped = {
            card.name: _HPKE.encrypt(key, X25519PublicKey.from_public_bytes(card.sealing_key), info=context)
            for card in filter(None, map(self.member, to))
        }
        roster = self.roster
        header = codec.encode(
            Header(
                federation=roster.federation,
                roster_version=roster.version,
                sender=self.name,
                generation=self.card.generation,
                reply_to=reply_to,
                mailbox=mailbox,
                keys=wrapped,
                sent=sent,
            )
        )
        ciphertext = AESGCM(key).encrypt(_NONCE, content, header)
        signature = sign(self._keys.signing, "letter", _signed_part(header, ciphertext))
        return Letter(header, ciphertext, signature)

    def open(self, letter: Letter, mailbox: str) -> tuple[Header, Card, bytes]:
        """Check and decrypt a letter that arrived in our `mailbox`. Returns its header, sender and content."""
        header = codec.decode(Header, letter.header)
        if header.federation != self.roster.federation:
            raise ProtocolError("A letter is from another federation.")
        sender = self._sender(header)
        verify(sender.signing_key, "letter", _signed_part(letter.header, letter.ciphertext), letter.signature)
        if self.name not in header.keys or header.mailbox != mailbox:
            raise ProtocolError(f"A letter from {sender.name} is addressed to someone else.")
        try:
            key = _HPKE.decrypt(header.keys[self.name], self._keys.sealing, info=self._context(sender))
            return header, sender, AESGCM(key).decrypt(_NONCE, letter.ciphertext, letter.header)
        except (InvalidTag, ValueError):
            raise ProtocolError(f"A letter from {sender.name} was not sealed for our key.") from None

    def sign(self, purpose: str, body: bytes) -> Signed:
        return Signed(body, sign(self._keys.signing, purpose, body))

    def seal_for(self, name: str, context: bytes, secret: bytes) -> bytes:
        """Encrypt a secret for the member `name`, so that another member can pass it on without reading it."""
        if not (card := self.member(name)):
            raise ProtocolError(f"{name} is not a member.")
        return _HPKE.encrypt(
            secret, X25519PublicKey.from_public_bytes(card.sealing_key), info=b"fedmq secret" + context
        )

    def secret_with(self, name: str, context: bytes) -> bytes:
        """32 bytes for this `context` that only we and the member `name` can derive. They take no message."""
        if not (card := self.member(name)):
            raise ProtocolError(f"{name} is not a member.")
        return HKDF(SHA256(), 32, None, b"fedmq secret of a pair" + context).derive(self._agreed(card.sealing_key))

    def unseal(self, context: bytes, sealed: bytes) -> bytes:
        """Decrypt what `seal_for` encrypted for us, with the same `context`."""
        try:
            return _HPKE.decrypt(sealed, self._keys.sealing, info=b"fedmq secret" + context)
        except (InvalidTag, ValueError):
            raise ProtocolError("A secret was not sealed for our key, or not for this purpose.") from None

    def _sender(self, header: Header) -> Card:
        if header.roster_version > self.roster.version:
            self.refresh()
        card = self.member(header.sender)
        if card and card.generation == header.generation:
            return card
        if any((old.name, old.generation) == (header.sender, header.generation) for old in self.roster.revoked):
            raise ProtocolError(f"A letter claims to be from {header.sender}, whose key is revoked.")
        raise ProtocolError(f"A letter claims to be from {header.sender}, who is not a member.")

    def _context(self, sender: Card) -> bytes:
        return f"fedmq letter {self.roster.federation} {sender.name} {sender.generation}".encode()


def _revoked_keys(roster: Roster) -> set[str]:
    return {card.signing_key.hex() for card in roster.revoked}


def _signed_part(header: bytes, ciphertext: bytes) -> bytes:
    return b"".join((len(header).to_bytes(4, "little"), header, ciphertext))
