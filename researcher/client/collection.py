"""Waiting for nodes' replies, as a state machine with no I/O and no clock of its own.

While a node works it says so every few seconds, and nothing is sent to it. Only silence brings a reminder, at
growing intervals. A reminder is the request itself, so it makes good whatever was lost: the request, some of its
chunks, the reply, or the node's memory of all three.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from fedmq.shared.errors import FedmqError, RoundError, SessionLostError
from fedmq.shared.serde.messages import TRAIN_STEP, Failure, Phase, Reply, Status, Ticket
from fedmq.shared.text import listed, visible

SENT, OFFLINE, DONE, FAILED = "sent", "offline", "done", "failed"
APPROVAL_PENDING = "approval pending"
_PHASES = {
    Phase.QUEUED: "queued",
    Phase.WORKING: "working",
    Phase.APPROVAL: APPROVAL_PENDING,
    Phase.PAUSED: "paused",
    Phase.BLOCKED: "blocked",
}
_SILENCES = {SENT: "no answer in time", OFFLINE: OFFLINE, DONE: "answered too late"}
NEEDS_A_PERSON = (OFFLINE, APPROVAL_PENDING, _PHASES[Phase.PAUSED], _PHASES[Phase.BLOCKED])
LONGEST = 5  # times the first interval
_MAX_DETAIL = 300  # characters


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
    error: FedmqError | None = None

    @property
    def is_over(self) -> bool:
        return bool(self.reply or self.error)

    @property
    def why(self) -> str:
        """Why it has given no result."""
        if self.error:
            return self.detail
        return _SILENCES.get(self.state) or f"{self.state}. {self.detail}".strip(" .")

    @property
    def doing(self) -> str:
        """Its state, for the user."""
        if self.state != _PHASES[Phase.WORKING]:
            return self.state
        return "training" if self.ticket.step == TRAIN_STEP else "computing"


@dataclass(frozen=True)
class WaitPolicy:
    """Go on when all have answered, or `quorum` of them: at once if `eager` or without a `timeout`, else after it.

    Without a `timeout`, the others still get `grace` seconds. If it `bears_failures`, a node that fails is like one
    that is silent, as long as the quorum can still be met.
    """

    quorum: int | None = None
    timeout: float | None = None
    eager: bool = False
    grace: float = 0.0
    bears_failures: bool = False


class Collection:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self.nodes: dict[str, Awaited] = {}
        self.answered: list[str] = []  # those with a result, in order of arrival
        self.failed: list[str] = []

    def expect(self, nodes: Iterable[str], ticket: Ticket, attempt: int, now: float) -> None:
        for node in nodes:
            self.forget(node)
            self.nodes[node] = Awaited(ticket, attempt, self._interval, now)

    def forget(self, node: str) -> None:
        self.nodes.pop(node, None)
        for outcome in (self.answered, self.failed):
            if node in outcome:
                outcome.remove(node)

    def fail(self, node: str, error: FedmqError) -> None:
        """Also after it has answered, if its result turns out to be unsound."""
        awaited = self.nodes[node]
        cause = str(error).removeprefix(f"{node}: ").partition("\n\n")[0]
        awaited.error, awaited.state, awaited.detail = error, FAILED, visible(" ".join(cause.split())[:_MAX_DETAIL])
        if node in self.answered:
            self.answered.remove(node)
        self.failed.append(node)

    def wants(self, node: str, message: Reply | Status) -> bool:
        """Not if it is late, repeated, unasked, or the failure of an attempt that has been given up."""
        awaited = self.nodes.get(node)
        if not awaited or awaited.is_over or awaited.ticket != message.ticket:
            return False
        return not (
            isinstance(message, Reply) and isinstance(message.result, Failure) and message.attempt < awaited.attempt
        )

    def receive(self, node: str, message: Reply | Status, now: float) -> None:
        if not self.wants(node, message):
            return
        awaited = self.nodes[node]
        awaited.quiet_since, awaited.reminded = now, False
        if isinstance(message, Reply) and isinstance(message.result, Failure):
            self.fail(node, message.result.error(node))
        elif isinstance(message, Reply):
            awaited.reply, awaited.state, awaited.detail = message, DONE, ""
            self.answered.append(node)
        elif message.phase == Phase.ASK_AGAIN:
            awaited.state, awaited.detail, awaited.quiet_since = SENT, "", -math.inf
        else:
            awaited.state, awaited.detail = _PHASES[message.phase], visible(message.detail[:_MAX_DETAIL])
            if message.phase == Phase.WORKING:
                awaited.interval = 2 * self._interval

    def receiving(self, node: str, when: float) -> None:
        """Part of the node's reply arrived at `when`."""
        awaited = self.nodes.get(node)
        if awaited and not awaited.is_over and when > awaited.quiet_since:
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
        due = [node for node, a in self.nodes.items() if not a.is_over and now >= a.quiet_since + a.interval]
        for awaited in map(self.nodes.__getitem__, due):
            if awaited.reminded:
                awaited.state, awaited.detail = OFFLINE, "It gets the request when it is back."
            awaited.quiet_since, awaited.reminded = now, True
            awaited.interval = min(awaited.interval * (2 if awaited.state != SENT else 1), LONGEST * self._interval)
        return due

    def complete(self, wait: WaitPolicy, waited: float) -> bool:
        """Raises a failure that cannot be borne, and once the time is up without a quorum."""
        count, asked = len(self.answered), len(self.nodes)
        quorum = asked if wait.quorum is None else min(wait.quorum, asked)
        self._require_quorum_in_reach(quorum if wait.bears_failures else asked)
        are_all_in = count + len(self.failed) == asked
        if are_all_in or wait.timeout is None or (wait.eager and count >= quorum):
            return count >= quorum and (are_all_in or waited >= wait.grace)
        if waited >= wait.timeout and count < quorum:
            lacking = {node: one for node, one in self.nodes.items() if node not in self.answered}
            causes = (f"{node} ({OFFLINE if one.state == SENT else one.why})" for node, one in lacking.items())
            raise RoundError(
                f"After {wait.timeout:g} s, {count} of {asked} nodes have answered and {quorum} are needed. "
                f"Missing: {listed(causes)}. Nothing is lost: run it again to go on waiting."
            )
        return waited >= wait.timeout

    def _require_quorum_in_reach(self, quorum: int) -> None:
        errors = [error for node in self.failed if (error := self.nodes[node].error)]
        for error in errors:
            if isinstance(error, SessionLostError):  # Whoever asked can make that good for all the nodes.
                raise error
        left = len(self.nodes) - len(errors)
        if left >= quorum:
            return
        if quorum < len(self.nodes):
            others = "".join(f"\n{node}: {self.nodes[node].why}" for node in self.failed[1:])
            errors[0].advise(f"\nThat leaves {left} of {len(self.nodes)} nodes, and {quorum} are needed.{others}")
        raise errors[0]
