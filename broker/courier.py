"""Sealed letters between members, with files of any size attached.

A small file rides inside its letter. A large one follows it in chunks on the bulk lane, published once for all
recipients. A recipient is sent each file only once; later letters just describe it.

Everything that goes missing is recovered in one way: the sender sends the letter again, and the recipient answers
with a `Want` for whichever chunks it still lacks. The repeated letter travels behind all chunks sent so far, so what
is lacking when it arrives is lost, not merely late. The courier has no timers: when to send again is for whoever
waits for an answer to decide.

A letter's `sent` orders it among the letters of one process. Its upper bits are drawn when the process starts, so no
clock is involved, and of the letters before and after a restart the one that arrives later counts.
"""

import dataclasses
import itertools
import logging
import secrets
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from fedmq.broker import envelopes
from fedmq.broker.link import MAIN, Lane, Link, Mailbox, Post
from fedmq.broker.outbox import Outbox
from fedmq.broker.parcels import CHUNK, Incoming, Outgoing
from fedmq.shared.errors import ProtocolError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Card, Chunk, Content, Frame, Letter, Message, Parcel, Signed, Want
from fedmq.shared.trust.membership import Membership

log = logging.getLogger(__name__)

_INLINE = 256 << 10  # bytes of a file that ride inside the letter
_REMEMBERED = 10_000  # letters, to recognise one that comes twice
_MAX_TRANSFERS = 16  # unfinished, from one member
_MISMATCH_TTL = 60  # seconds
_SLOW_LINK = 256 << 10  # bytes a second. A letter with a ttl lasts as much longer as its files take at this speed.
_COUNTER_BITS = 32
# One for all couriers, since a file that one has offered may be asked for through another.
_numbers = itertools.count((secrets.randbits(30) << _COUNTER_BITS) + 1)


@dataclass(frozen=True)
class Mail:
    """A letter, opened and authentic."""

    sender: Card
    reply_to: str
    sent: int
    message: Message
    parcels: tuple[Parcel, ...]


class Addressee(Protocol):
    """Whom a courier works for. Calls come one at a time, and a message is acknowledged after them."""

    def admit(self, mail: Mail) -> dict[str, Path] | None:
        """Where each parcel belongs, by label; a file that is there already is not fetched. None ends the matter.

        An addressee that gives no places at all takes what it needs from the parcels inside the letter.
        """

    def deliver(self, mail: Mail, files: dict[str, Path]) -> None:
        """All of the mail's files are in place."""

    def cannot_store(self, mail: Mail, error: OSError) -> None: ...

    def dropped(self, reason: str) -> None:
        """A message was malformed, forged, misaddressed or replayed."""

    def roster_changed(self) -> None: ...


@dataclass
class _Transfer:
    mail: Mail
    files: dict[str, Path]
    incoming: dict[bytes, Incoming]


def roster_post(roster: Signed, to: Iterable[str]) -> Post:
    """A roster needs no letter around it: the authority has signed it."""
    return Post(tuple(to), MAIN, Lane.COMMAND, codec.encode(Frame(codec.VERSION, roster=roster)))


class Courier:
    def __init__(self, link: Link, membership: Membership, mailbox: Mailbox, addressee: Addressee) -> None:
        self._link, self._membership, self._mailbox, self._addressee = link, membership, mailbox, addressee
        self._outbox = Outbox(link)
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._offered: weakref.WeakValueDictionary[bytes, Outgoing] = weakref.WeakValueDictionary()
        self._transfers: dict[tuple[str, str], _Transfer] = {}  # the latest from each sender's mailbox
        self._seen: dict[bytes, None] = {}
        self._roster_versions: dict[str, int] = {}
        self._closed = False
        self.received_bytes = 0
        self.last_chunk: dict[str, float] = {}  # when one came from each member, on the monotonic clock

    @property
    def sent_bytes(self) -> int:
        return self._outbox.sent_bytes

    @property
    def busy(self) -> bool:
        """Whether anything is still waiting to be published."""
        return not self._outbox.idle

    def open(self) -> None:
        self._link.listen(self._mailbox, self._receive)

    def close(self, delete_mailbox: bool = False) -> None:
        self._link.leave(self._mailbox, delete_mailbox)
        self._outbox.close()
        with self._receiving:
            self._closed = True
            for origin in list(self._transfers):
                self._abandon(origin)

    def send(
        self,
        to: Sequence[str],
        mailbox: str,
        message: Message,
        attached: Sequence[Outgoing] = (),
        ttl: float | None = None,
        lane: Lane = Lane.COMMAND,
    ) -> None:
        """Queue one letter for all of `to`, and the attached files for those who were not sent them before.

        A letter whose files are not all inside it takes the bulk lane in any case. Its chunks expire with it.
        """
        with self._sending:
            now, parcels, chunks = next(_numbers), [], []
            unsent = sum(one.parcel.size for one in attached if not one.queued.keys() >= set(to))
            lifetime = _lifetime(ttl, unsent)
            for outgoing in attached:
                self._offered[outgoing.parcel.id], outgoing.ttl = outgoing, ttl
                fresh = [name for name in to if name not in outgoing.queued]
                outgoing.queued.update(dict.fromkeys(fresh, now))
                inline = outgoing.read(0) if fresh and outgoing.parcel.size <= _INLINE else None
                parcels.append(dataclasses.replace(outgoing.parcel, follows=bool(fresh), inline=inline))
                if fresh and inline is None:
                    chunks.append(_chunks(outgoing, range(outgoing.chunks), fresh, mailbox, lifetime))
            content = codec.encode(Content(envelopes.wrap(message), tuple(parcels)))
            letter = self._membership.seal(content, to, mailbox, self._mailbox.name, now)
            behind = any(self._roster_versions.get(name, 0) < self._membership.roster.version for name in to)
            body = codec.encode(Frame(codec.VERSION, letter, self._membership.signed if behind else None))
            lane = lane if all(parcel.inline is not None for parcel in parcels) else Lane.BULK
            self._outbox.post(Post(tuple(to), mailbox, lane, body, lifetime))
            for posts in chunks:
                self._outbox.add(lane, posts)

    def announce(self) -> None:
        """Pass our roster on to every other member."""
        others = [card.name for card in self._membership.roster.members if card.name != self._membership.name]
        self._outbox.post(roster_post(self._membership.signed, others))

    def _receive(self, body: bytes) -> None:
        with self._receiving:
            if self._closed:
                return
            self.received_bytes += len(body)
            try:
                frame = codec.decode(Frame, body)
                if frame.roster and self._membership.adopt(frame.roster):
                    self._addressee.roster_changed()
                if isinstance(frame.body, Letter):
                    self._on_sealed(frame.body)
                elif frame.body:
                    self._on_chunk(frame.body)
            except ProtocolError as error:
                self._addressee.dropped(str(error))

    def _on_sealed(self, letter: Letter) -> None:
        header, sender, plain = self._membership.open(letter, self._mailbox.name)
        if letter.signature in self._seen:
            raise ProtocolError(f"A letter from {sender.name} came a second time: it was replayed or redelivered.")
        self._seen[letter.signature] = None
        if len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        self._roster_versions[sender.name] = header.roster_version
        content = codec.decode(Content, plain)
        if mismatch := envelopes.mismatch(content.message):
            log.warning("A request from %s waits, since one of us must upgrade fedmq.", sender.name)
            self.send([sender.name], header.reply_to, mismatch, ttl=_MISMATCH_TTL)
        else:
            self._on_letter(
                Mail(sender, header.reply_to, header.sent, envelopes.unwrap(content.message), content.parcels)
            )

    def _on_letter(self, mail: Mail) -> None:
        if isinstance(mail.message, Want):
            return self._on_want(mail, mail.message)
        origin = (mail.sender.name, mail.reply_to)
        if mail.parcels and origin in self._transfers and _is_later(self._transfers[origin].mail, mail):
            return None
        try:
            files = self._addressee.admit(mail)
            if files:
                self._begin(origin, _Transfer(mail, files, {}))
            elif files is not None:
                if mail.parcels:
                    self._abandon(origin)
                self._addressee.deliver(mail, files)
        except OSError as error:
            self._abandon(origin)
            self._addressee.cannot_store(mail, error)
        return None

    def _begin(self, origin: tuple[str, str], transfer: _Transfer) -> None:
        previous = self._transfers.pop(origin, None)
        under_way = {incoming.path: incoming for incoming in previous.incoming.values()} if previous else {}
        self._transfers[origin] = transfer
        try:
            for parcel in transfer.mail.parcels:
                path = transfer.files[parcel.label]
                if path.exists():
                    continue
                begun = under_way[path].parcel if path in under_way else None
                if begun and (begun.fingerprint, begun.size) == (parcel.fingerprint, parcel.size):
                    incoming = under_way.pop(path)
                    incoming.parcel = parcel  # A sender that restarted offers the same content under a new key.
                else:
                    incoming = Incoming(parcel, path)
                transfer.incoming[parcel.id] = incoming
                if parcel.inline is not None:
                    incoming.write(0, parcel.inline)
                elif not parcel.follows:
                    want = Want(parcel.id, tuple(sorted(incoming.missing)), transfer.mail.sent)
                    self.send(origin[:1], origin[1], want)
        finally:
            for incoming in under_way.values():
                incoming.discard()
        for oldest in [other for other in self._transfers if other[0] == origin[0]][:-_MAX_TRANSFERS]:
            self._abandon(oldest)
        self._finish_if_whole(origin)

    def _on_chunk(self, chunk: Chunk) -> None:
        # A chunk that nobody expects is a repeat, or has overtaken its letter and will be asked for again.
        for origin, transfer in self._transfers.items():
            if incoming := transfer.incoming.get(chunk.parcel):
                try:
                    incoming.accept(chunk)
                    self.last_chunk[origin[0]] = time.monotonic()
                    self._finish_if_whole(origin)
                except OSError as error:
                    self._abandon(origin)
                    self._addressee.cannot_store(transfer.mail, error)
                return

    def _finish_if_whole(self, origin: tuple[str, str]) -> None:
        transfer = self._transfers[origin]
        if not any(incoming.missing for incoming in transfer.incoming.values()):
            del self._transfers[origin]
            self._addressee.deliver(transfer.mail, transfer.files)

    def _abandon(self, origin: tuple[str, str]) -> None:
        if transfer := self._transfers.pop(origin, None):
            for incoming in transfer.incoming.values():
                incoming.discard()

    def _on_want(self, mail: Mail, want: Want) -> None:
        name = mail.sender.name
        with self._sending:
            outgoing = self._offered.get(want.parcel)
            # Chunks that were queued after the letter which prompted this may well have arrived since.
            if outgoing and want.prompted > outgoing.queued.get(name, want.prompted):
                outgoing.queued[name] = next(_numbers)
                indices = sorted(index for index in set(want.indices) if index < outgoing.chunks)
                lifetime = _lifetime(outgoing.ttl, len(indices) * CHUNK)
                self._outbox.add(Lane.BULK, _chunks(outgoing, indices, [name], mail.reply_to, lifetime))


def _is_later(one: Mail, other: Mail) -> bool:
    return one.sent >> _COUNTER_BITS == other.sent >> _COUNTER_BITS and one.sent > other.sent


def _lifetime(ttl: float | None, size: int) -> float | None:
    return ttl and ttl + size // _SLOW_LINK


def _chunks(
    outgoing: Outgoing, indices: Iterable[int], to: Sequence[str], mailbox: str, ttl: float | None
) -> Iterator[Post]:
    for index in indices:
        yield Post(tuple(to), mailbox, Lane.BULK, codec.encode(Frame(codec.VERSION, outgoing.seal(index))), ttl)
