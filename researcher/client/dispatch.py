"""Publishing one channel's requests: at once for the nodes that are listening, and for any other once it is."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedmq.broker import envelopes
from fedmq.broker.courier import Courier
from fedmq.broker.link import MAIN, Lane
from fedmq.broker.parcels import Outgoing
from fedmq.researcher.client.collection import LONGEST
from fedmq.researcher.client.presence import Presence
from fedmq.shared.serde.messages import Request, Ticket

TTL = 60.0  # seconds. A node that comes back later is sent the request again, if it is still wanted.
_GATHER_SECONDS = 0.3  # for the answers to first probes, so that the weights are published once for all


@dataclass(frozen=True, eq=False)
class Call:
    """A request on its way to some nodes.

    A reply's file goes to `spool`, and may have `max_reply` bytes. After `ttl` seconds the broker may drop the request,
    but it `waits_for` these nodes while they are away.
    """

    request: Request
    nodes: Sequence[str]
    attached: Sequence[Outgoing] = ()
    spool: Path | None = None
    max_reply: int = 0
    ttl: float = TTL
    waits_for: Collection[str] = ()


@dataclass
class _Probing:
    """Since the node was last heard."""

    began: float
    due: float
    gap: float


class Dispatch:
    """`note_sent` is told the run of each request, and the nodes that it was published for."""

    def __init__(
        self, courier: Courier, presence: Presence, interval: float, note_sent: Callable[[str, Sequence[str]], None]
    ) -> None:
        self._courier, self._presence, self._interval, self._note_sent = courier, presence, interval, note_sent
        self._held: dict[str, Call] = {}
        self._unheard: set[str] = set()  # since a request was last published for them
        self._probing: dict[str, _Probing] = {}

    def send(self, call: Call, now: float) -> None:
        self.give_up(call.nodes)
        self._publish(call, [node for node in call.nodes if node in call.waits_for], ttl=None)
        self.remind({node: call for node in call.nodes if node not in call.waits_for}, now)

    def remind(self, calls: Mapping[str, Call], now: float) -> None:
        """Send these again, and whichever have been held for a node that is now listening."""
        self.give_up(calls)
        self._held |= calls
        ready = [node for node, call in self._held.items() if _is_light(call) or self._presence.is_listening(node)]
        absent = [node for node in self._held if node not in ready]
        if not calls and any(now < self._probing[n].began + _GATHER_SECONDS for n in absent if n in self._probing):
            ready = []
        together: dict[Call, list[str]] = {}
        for node in ready:
            together.setdefault(self._held.pop(node), []).append(node)
        for call, nodes in together.items():
            self._publish(call, nodes, call.ttl)
        for node in (*absent, *self._unheard):
            self._probe_if_due(node, now)

    def give_up(self, nodes: Iterable[str]) -> None:
        """Their requests are over, or about to be sent again."""
        for node in nodes:
            self._held.pop(node, None)
            if node in self._unheard:
                self._unheard.remove(node)
                self._presence.missed(node)

    def heard(self, node: str, ticket: Ticket, is_awaited: bool) -> None:
        """A ping or a search overtakes the bulk, so its answer does not show that the node has caught up."""
        if self._presence.heard(node, ticket, is_latest=is_awaited and node in self._unheard):
            self._probing.pop(node, None)
        if is_awaited:
            self._unheard.discard(node)

    def reconnected(self) -> None:
        self._probing.clear()

    def _publish(self, call: Call, nodes: Sequence[str], ttl: float | None) -> None:
        if nodes:
            self._courier.send(nodes, MAIN, call.request, call.attached, ttl)
            self._note_sent(call.request.ticket.run, nodes)
            if not _is_light(call):
                self._unheard.update(nodes)

    def _probe_if_due(self, node: str, now: float) -> None:
        if not self._presence.is_in_doubt(node):
            self._probing.pop(node, None)
            return
        probing = self._probing.setdefault(node, _Probing(began=now, due=now, gap=self._interval))
        if now >= probing.due:
            probing.due, probing.gap = now + probing.gap, min(2 * probing.gap, LONGEST * self._interval)
            self._courier.send([node], MAIN, self._presence.probe(node), ttl=TTL, lane=Lane.BULK)


def _is_light(call: Call) -> bool:
    """It is no larger than a probe."""
    return envelopes.is_timeless(call.request)
