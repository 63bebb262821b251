"""One member's view of the roster, and the letters that it seals and opens with it.

A letter is encrypted once, under a fresh key that is wrapped for each recipient (HPKE, RFC 9180), and then signed.
Its header names federation, sender, recipients and mailbox, and is bound into all three steps. So nobody can
redirect a letter, and a member who swaps the signature for its own gets a letter that no longer decrypts.
"""

import secrets
import threading
from collections.abc import Sequence
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedmq.shared import files
from fedmq.shared.errors import ProtocolError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Card, Header, Letter, Role, Roster, Signed
from fedmq.shared.trust.keys import Keys, sign, verify

_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_NONCE = bytes(12)  # A letter's key encrypts one plaintext only.


def signed_roster(roster: Roster, authority: Ed25519PrivateKey) -> Signed:
    body = codec.encode(roster)
    return Signed(body, sign(authority, "roster", body))


def verified_roster(signed: Signed, authority: bytes) -> Roster:
    verify(authority, "roster", signed.body, signed.signature)
    return codec.decode(Roster, signed.body)


class Membership:
    """A member's copy of the roster, with which it seals and opens letters. Thread-safe.

    The roster is only ever replaced by a newer one, also when several processes share its file.
    """

    def __init__(self, name: str, keys: Keys, authority: bytes, roster_path: Path) -> None:
        self.name = name
        self._keys = keys
        self._authority = authority  # its public key
        self._path = roster_path
        self._forgotten_path = roster_path.with_suffix(".revoked")
        self._lock = threading.Lock()
        self._load()
        everyone = (*self.roster.members, *self.roster.revoked)
        self.card = next(card for card in everyone if card.signing_key == keys.public[0])

    def _load(self) -> None:
        signed = codec.decode(Signed, self._path.read_bytes())
        roster = verified_roster(signed, self._authority)
        forgotten = self._forgotten()
        self._cards = {card.name: card for card in roster.members if card.signing_key.hex() not in forgotten}
        self.signed, self.roster = signed, roster

    def _forgotten(self) -> list[str]:
        """Revoked keys that a later roster no longer lists as such, since its authority was restored from a backup."""
        return self._forgotten_path.read_text().split() if self._forgotten_path.exists() else []

    def refresh(self) -> None:
        """Read the roster's file again, since another process of this member may have stored a newer one."""
        with self._lock:
            self._load()

    def adopt(self, signed: Signed) -> bool:
        """Store this roster if it is newer than ours, and return whether it was. Raises if its signature is wrong."""
        if signed == self.signed:
            return False
        roster = verified_roster(signed, self._authority)
        if roster.version <= self.roster.version:
            return False
        with self._lock, files.locked(self._path.with_suffix(".lock")):
            self._load()
            if roster.version > self.roster.version:
                if lost := [card.signing_key.hex() for card in set(self.roster.revoked) - set(roster.revoked)]:
                    files.write(self._forgotten_path, "\n".join([*self._forgotten(), *sorted(lost)]))
                files.write(self._path, codec.encode(signed))
                self._load()
        return True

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


def _signed_part(header: bytes, ciphertext: bytes) -> bytes:
    return b"".join((len(header).to_bytes(4, "little"), header, ciphertext))
