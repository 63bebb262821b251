"""Waiting for nodes' replies, as a state machine with no I/O and no clock of its own.

While a node works it says so every few seconds, and nothing is sent to it. Only silence brings a reminder, at
growing intervals. A reminder is the request itself, so it makes good whatever was lost: the request, some of its
chunks, the reply, or the node's memory of all three.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from fedmq.shared.errors import RoundError
from fedmq.shared.serde.messages import TRAIN_STEP, Failure, Phase, Reply, Status, Ticket
from fedmq.shared.text import listed, visible

SENT, OFFLINE, DONE = "sent", "offline", "done"
_PHASES = {
    Phase.QUEUED: "queued",
    Phase.WORKING: "working",
    Phase.APPROVAL: "approval pending",
    Phase.PAUSED: "paused",
    Phase.BLOCKED: "blocked",
}
NEEDS_A_PERSON = (OFFLINE, _PHASES[Phase.APPROVAL], _PHASES[Phase.PAUSED], _PHASES[Phase.BLOCKED])
_LONGEST = 5  # times the first interval


@dataclass
class Awaited:
    """One node's open call."""

    ticket: Ticket
    attempt: int
    interval: float
    quiet_since: float
    state: str = SENT
    detail: str = ""
    reminded: bool = False
    reply: Reply | None = None

    @property
    def doing(self) -> str:
        """Its state, for the user."""
        if self.state != _PHASES[Phase.WORKING]:
            return self.state
        return "training" if self.ticket.step == TRAIN_STEP else "computing"


@dataclass(frozen=True)
class WaitPolicy:
    """Go on when all have answered, or `quorum` of them: at once if `eager` or without a `timeout`, else after it.

    Without a `timeout`, the others still get `grace` seconds.
    """

    quorum: int | None = None
    timeout: float | None = None
    eager: bool = False
    grace: float = 0.0


class Collection:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self.nodes: dict[str, Awaited] = {}
        self.answered: list[str] = []  # in order of arrival

    def expect(self, nodes: Iterable[str], ticket: Ticket, attempt: int, now: float) -> None:
        for node in nodes:
            self.forget(node)
            self.nodes[node] = Awaited(ticket, attempt, self._interval, now)

    def forget(self, node: str) -> None:
        if self.nodes.pop(node, None) and node in self.answered:
            self.answered.remove(node)

    def wants(self, node: str, message: Reply | Status) -> bool:
        """Not if it is late, repeated, unasked, or the failure of an attempt that has been given up."""
        awaited = self.nodes.get(node)
        if not awaited or awaited.reply or awaited.ticket != message.ticket:
            return False
        return not (
            isinstance(message, Reply) and isinstance(message.result, Failure) and message.attempt < awaited.attempt
        )

    def receive(self, node: str, message: Reply | Status, now: float) -> None:
        if not self.wants(node, message):
            return
        awaited = self.nodes[node]
        awaited.quiet_since, awaited.reminded = now, False
        if isinstance(message, Reply):
            awaited.reply, awaited.state, awaited.detail = message, DONE, ""
            self.answered.append(node)
        elif message.phase == Phase.ASK_AGAIN:
            awaited.state, awaited.detail, awaited.quiet_since = SENT, "", -math.inf
        else:
            awaited.state, awaited.detail = _PHASES[message.phase], visible(message.detail[:300])
            if message.phase == Phase.WORKING:
                awaited.interval = 2 * self._interval

    def receiving(self, node: str, when: float) -> None:
        """Part of the node's reply arrived at `when`."""
        awaited = self.nodes.get(node)
        if awaited and not awaited.reply and when > awaited.quiet_since:
            awaited.quiet_since, awaited.reminded, awaited.interval = when, False, self._interval
            awaited.state, awaited.detail = "replying", ""

    def sending(self, now: float) -> None:
        """Our own messages are still leaving, so nobody's silence means anything yet."""
        for awaited in self.nodes.values():
            awaited.quiet_since = now

    def reconnected(self, now: float) -> None:
        for awaited in self.nodes.values():
            awaited.interval, awaited.quiet_since, awaited.reminded = self._interval, now - self._interval, False

    def to_remind(self, now: float) -> list[str]:
        """The nodes to send their request again now."""
        due = [node for node, a in self.nodes.items() if not a.reply and now >= a.quiet_since + a.interval]
        for awaited in map(self.nodes.__getitem__, due):
            if awaited.reminded:
                awaited.state, awaited.detail = OFFLINE, "It gets the request when it is back."
            awaited.quiet_since, awaited.reminded = now, True
            awaited.interval = min(awaited.interval * (2 if awaited.state != SENT else 1), _LONGEST * self._interval)
        return due

    def failure(self) -> tuple[str, Failure] | None:
        for node in self.answered:
            reply = self.nodes[node].reply
            if reply and isinstance(reply.result, Failure):
                return node, reply.result
        return None

    def complete(self, wait: WaitPolicy, waited: float) -> bool:
        """Raises once the time is up without a quorum."""
        count, asked = len(self.answered), len(self.nodes)
        quorum = asked if wait.quorum is None else min(wait.quorum, asked)
        if count == asked or wait.timeout is None or (wait.eager and count >= quorum):
            return count >= quorum and (count == asked or waited >= wait.grace)
        if waited >= wait.timeout and count < quorum:
            silent = listed(f"{node} ({_why(a)})" for node, a in self.nodes.items() if not a.reply)
            raise RoundError(
                f"After {wait.timeout:g} s, {count} of {asked} nodes have answered and {quorum} are needed. "
                f"Missing: {silent}. Nothing is lost: run it again to go on waiting."
            )
        return waited >= wait.timeout


def _why(awaited: Awaited) -> str:
    return OFFLINE if awaited.state == SENT else f"{awaited.state}. {awaited.detail}".strip(" .")
