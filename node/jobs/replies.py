"""Everything that a node says to researchers leaves through here."""

import dataclasses
import secrets
import threading
import time

from fedmq.broker.courier import Courier
from fedmq.broker.link import MAIN, Link
from fedmq.broker.parcels import Outgoing
from fedmq.node.site import Site
from fedmq.node.state.journal import Entry
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Computed, Failure, Phase, Reply, Result, Status, Ticket

_OFFERS = 64  # stored replies whose chunks can be asked for without asking the question again
_STATUS_TTL = 60
_MARKER_SECONDS = 0.2


def about(entry: Entry) -> dict[str, object]:
    """A job, for the audit log."""
    ticket = entry.request.ticket
    return {
        "researcher": entry.researcher,
        "command": entry.kind,
        "dataset": entry.assignment.dataset,
        "plan": entry.setup.plan_hash,
        "run": ticket.run,
        "round": ticket.round,
    }


def conclude(site: Site, entry: Entry, result: Result) -> Entry | None:
    """Store a job's one reply, and audit it in the same transaction. None if the job is over already."""
    with site.store.transaction():
        reply = site.journal.answer(entry, result)
        if reply and isinstance(result, Failure):
            site.audit.record("failure", **about(entry), kind=result.kind, message=result.message)
        elif reply:
            size = site.journal.reply_file(entry).stat().st_size if isinstance(result, Computed) else 0
            site.audit.record("release", **about(entry), bytes=size + reply_size(reply))
    return dataclasses.replace(entry, reply=reply) if reply else None


def reply_size(reply: Reply) -> int:
    return len(codec.encode(reply))


class Sender:
    def __init__(self, site: Site, link: Link, courier: Courier) -> None:
        self._site, self._link, self._courier = site, link, courier
        self._life, self._caught_up, self._marker_sent = secrets.token_hex(8), -1, (-1, 0.0)
        self._offers: dict[tuple[str, str], tuple[int, Outgoing]] = {}  # the latest of each run
        self._lock = threading.Lock()

    def caught_up(self) -> bool:
        """Whether we have read all the commands that waited while we were away, any cancellation among them.

        A letter to ourselves joins the end of that queue, once for each connection, and `echoed` hears it.
        """
        connection, now = self._link.connections, time.monotonic()
        due = self._marker_sent[0] != connection or now - self._marker_sent[1] > _MARKER_SECONDS
        if self._caught_up != connection and due and not self._link.trouble:
            self._marker_sent = connection, now
            marker = Status(Ticket(self._life, connection, "marker"), Phase.QUEUED)
            self._courier.send([self._site.home.name], MAIN, marker, ttl=_STATUS_TTL)
        return self._caught_up == connection

    def connection(self) -> dict[str, object]:
        traffic = {"sent": self._courier.sent_bytes, "received": self._courier.received_bytes}
        return {"trouble": self._link.trouble, "bytes": traffic}

    def echoed(self, marker: Status) -> None:
        if marker.ticket.run == self._life:
            self._caught_up = max(self._caught_up, marker.ticket.round)

    def status(self, entry: Entry, status: Status) -> None:
        self._courier.send([entry.name], entry.reply_to, status, ttl=_STATUS_TTL)

    def reply(self, entry: Entry, again: bool = False) -> None:
        """Send a stored reply. When it goes `again`, the researcher asks for whichever chunks it lacks."""
        assert entry.reply
        attached = [self._offer(entry)] if isinstance(entry.reply.result, Computed) else []
        for outgoing in attached if again else ():
            outgoing.assume_sent(entry.name)
        self._courier.send([entry.name], entry.reply_to, entry.reply, attached)

    def _offer(self, entry: Entry) -> Outgoing:
        with self._lock:
            offer = self._offers.pop(entry.run, None)
            if not offer or offer[0] != entry.id:
                offer = entry.id, Outgoing("result", self._site.journal.reply_file(entry), shared=False)
            self._offers[entry.run] = offer
            if len(self._offers) > _OFFERS:
                del self._offers[next(iter(self._offers))]
            return offer[1]
