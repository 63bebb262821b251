"""A researcher's mailboxes, and the waiting for replies in them.

Every call in progress has a channel to itself, so threads never take each other's replies and never wait for each
other. A run's rounds have a lasting channel, in which replies wait for a researcher who was killed.
"""

import atexit
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

from fedmq.broker.link import MAIN, Lane, Link, Mailbox
from fedmq.broker.parcels import Outgoing
from fedmq.researcher.client.attempts import FIRST_ATTEMPT
from fedmq.researcher.client.channel import CLOSED, Answer, Channel
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.client.dispatch import TTL, Call
from fedmq.researcher.client.notices import Notices
from fedmq.researcher.client.open_runs import OpenRuns
from fedmq.researcher.client.presence import Presence
from fedmq.shared.errors import ConfigError, PolicyError
from fedmq.shared.processes import scratch_folder
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Assignment, Command, Ping, Request, Role, Search, Setup, Ticket
from fedmq.shared.text import listed
from fedmq.shared.trust.home import Home

_CALL_LIFETIME, _RUN_LIFETIME = 3600, 7 * 86_400  # seconds that a mailbox outlives its last listener
_NEWS_SECONDS = 2.0  # for a roster that waits in our mailbox to reach us
_SEARCH_SECONDS = 10.0
_listeners: "weakref.WeakValueDictionary[tuple[str, str, str], Client]" = weakref.WeakValueDictionary()  # of runs


class Owners:
    """What only the nodes' owners can do. A simulation does it for them."""

    simulated = False

    def release(self, node: str, number: int) -> None:
        raise PolicyError(f"Only its owner can do that, with `fedmq node release approve {number}`.", node=node)

    def host(self, names: Sequence[str], directory: Path) -> None:
        """Real nodes keep their own state. A simulation's need a place that outlasts them, for a run of these names."""


class Client:
    """Thread-safe."""

    def __init__(self, home: Home, link: Link, reminder_seconds: float, owners: Owners) -> None:
        self.home, self.owners, self._link, self._reminder_seconds = home, owners, link, reminder_seconds
        self._cleanup, self._lock = ExitStack(), threading.RLock()
        self._cleanup.callback(link.close)
        self.membership = home.membership()
        self.channels: dict[str, Channel] = {}  # by their mailboxes' names
        self._idle: list[Channel] = []
        self._scratch: Path | None = None
        self.closed, self._process = False, os.getpid()
        self._presence = Presence()
        self.runs = OpenRuns(self._tell, lambda run: self._close_channel(f"run-{run}"))
        self._main = self._open(Mailbox())
        self._main.listen()  # Rosters arrive here.
        atexit.register(self._close_at_exit)

    def close(self) -> None:
        atexit.unregister(self._close_at_exit)
        self.runs.close()
        with self._lock:
            self.closed = True
            channels, self.channels = self.channels, {}
        with self._cleanup:
            for channel in channels.values():
                channel.close(delete_mailbox=channel is not self._main)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._process:  # A forked child must leave its parent's connection alone.
            self.close()

    @property
    def scratch(self) -> Path:
        """A private folder for the files of calls that belong to no run."""
        with self._lock:
            self._require_open()
            self._scratch = self._scratch or self._cleanup.enter_context(scratch_folder())
            return self._scratch

    @contextmanager
    def channel(self) -> Iterator[Channel]:
        """One that no other call uses for the length of the block."""
        with self._lock:
            self._require_open()
            channel = self._idle.pop() if self._idle else self.new_channel()
        try:
            yield channel
        finally:
            with self._lock:
                self._idle.append(channel)

    @contextmanager
    def own_channel(self) -> Iterator[Channel]:
        """One that no call has before or after the block. A node gives up a transfer for a later one on its channel."""
        channel = self.new_channel()
        try:
            yield channel
        finally:
            self._close_channel(channel.mailbox.name)

    def parcel(self, label: str, tree: object) -> Outgoing:
        """A tree to attach to a call."""
        path = self.scratch / secrets.token_hex(16)
        try:
            with path.open("wb") as file:
                bundle.write(file, tree)
            return Outgoing(label, path, shared=True)
        finally:
            path.unlink(missing_ok=True)

    def new_channel(self) -> Channel:
        return self._open(Mailbox(f"client-{secrets.token_hex(8)}", _CALL_LIFETIME))

    def run_channel(self, run: str) -> Channel:
        """It stays open until the run is settled, or goes on through another client of this process."""
        mailbox = Mailbox(f"run-{run}", _RUN_LIFETIME)
        key = self._key(mailbox.name)
        if (earlier := _listeners.get(key)) and earlier is not self:
            earlier.hand_over(mailbox)
        _listeners[key] = self
        return self._open(mailbox)

    def hand_over(self, mailbox: Mailbox) -> None:
        """Stop listening, so as neither to take the other client's replies nor to delete the mailbox under it."""
        with self._lock:
            channel = self.channels.pop(mailbox.name, None)
        if channel:
            channel.close(delete_mailbox=False)

    def ask(
        self,
        command: Command,
        nodes: Sequence[str],
        wait: WaitPolicy,
        setup: Setup | None = None,
        assignments: Mapping[str, Assignment] | None = None,
        attached: Sequence[Outgoing] = (),
    ) -> dict[str, Answer]:
        """Ask for something that a node answers at once."""
        with self.channel() as channel:
            ticket = Ticket(channel.mailbox.name, 0, secrets.token_hex(8))
            request = Request(ticket, FIRST_ATTEMPT, command, setup, dict(assignments or {}))
            if isinstance(command, Search | Ping):
                return channel.ask(Call(request, nodes, ttl=min(wait.timeout or TTL, TTL)), wait, Notices().watch)
            # A node that is away must still hear of a plan or a cancellation when it is back.
            return channel.ask(Call(request, nodes, attached, waits_for=nodes), wait, Notices().watch)

    def ask_everyone(self, command: Command, timeout: float | None) -> tuple[dict[str, Answer], list[str]]:
        """The answers, and the nodes that gave none in time."""
        answers: dict[str, Answer] = {}
        asked: set[str] = set()
        wait = WaitPolicy(quorum=0, timeout=_SEARCH_SECONDS if timeout is None else timeout)
        # A reply can bring a newer roster, and with it nodes that have not been asked yet.
        while new := [name for name in self._node_names(lambda known: bool(known or asked)) if name not in asked]:
            asked.update(new)
            answers |= self.ask(command, new, wait)
        return answers, sorted(asked - answers.keys())

    def known(self, nodes: Sequence[str]) -> list[str]:
        names = [nodes] if isinstance(nodes, str) else list(dict.fromkeys(nodes))
        known = self._node_names(until=lambda known: set(names) <= set(known))
        if unknown := [name for name in names if name not in known]:
            raise ConfigError(f"{listed(unknown)} is no node of this federation. Its nodes: {listed(known)}.")
        return names

    def _node_names(self, until: Callable[[list[str]], bool]) -> list[str]:
        deadline = time.monotonic() + _NEWS_SECONDS
        self.membership.refresh()
        while not until(self.membership.names(Role.NODE)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return self.membership.names(Role.NODE)

    def _open(self, mailbox: Mailbox) -> Channel:
        with self._lock:
            self._require_open()
            channel = self.channels.pop(mailbox.name, None)
            self.channels[mailbox.name] = channel or Channel(
                self._link, self.membership, mailbox, self._reminder_seconds, self._presence, self.runs.held_by
            )
            return self.channels[mailbox.name]

    def _close_channel(self, mailbox: str) -> None:
        with self._lock:
            channel = self.channels.pop(mailbox, None)
        if channel:
            _listeners.pop(self._key(mailbox), None)
            channel.close(delete_mailbox=True)

    def _key(self, mailbox: str) -> tuple[str, str, str]:
        return self.membership.roster.federation, self.home.name, mailbox

    def _tell(self, request: Request, nodes: Collection[str], ttl: float | None) -> None:
        """It has no answer. Without a `ttl`, it waits at the broker for a node that is away."""
        if members := sorted(filter(self.membership.member, nodes)):
            # A message expires only at the head of its queue, and among the commands one that waits may stand there.
            self._main.courier.send(members, MAIN, request, ttl=ttl, lane=Lane.BULK if ttl else Lane.COMMAND)

    def _require_open(self) -> None:
        if self.closed:
            raise ConfigError(CLOSED)


class Connected(Protocol):
    """A federation, as what it has made knows it."""

    @property
    def client(self) -> Client: ...

    def __getitem__(self, name: str) -> Any:
        """A node, to keep objects on."""
