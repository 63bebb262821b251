"""A researcher's connection to the nodes of one federation."""

import itertools
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fedmq.broker.amqp import AmqpLink
from fedmq.broker.endpoint import Endpoint
from fedmq.broker.link import Link, Mailbox
from fedmq.researcher import summing
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.client.inbox import Answer, Asker, Question
from fedmq.researcher.cohort import Cohort, Entry
from fedmq.researcher.display.progress import Notices
from fedmq.researcher.training.options import Secure
from fedmq.shared import checks
from fedmq.shared.errors import ConfigError, DataError, PolicyError
from fedmq.shared.processes import scratch_folder
from fedmq.shared.serde.messages import (
    BUILT_IN,
    Assignment,
    Command,
    Found,
    Ping,
    Pong,
    Request,
    Role,
    Search,
    Setup,
    Statistic,
    Ticket,
)
from fedmq.shared.text import listed
from fedmq.shared.trust.home import Home, PathLike

if TYPE_CHECKING:
    from fedmq.researcher.remote.connection import RemoteNode
    from fedmq.researcher.remote.pointer import Pointer

_CLIENT_LIFETIME, _RUN_LIFETIME = 3600, 7 * 86_400  # seconds that a mailbox outlives its last listener
_NEWS_SECONDS = 2.0  # for a roster that waits in our mailbox to reach us
_ENQUIRY_SECONDS = 10.0
_REMINDER_SECONDS = 3.0
_MAX_SUMS = 1 << 30  # bytes of one node's answer to a statistic
_OPEN_RUNS = 64  # whose mailboxes stay open; each takes two channels, and a parameter search makes thousands


@dataclass(frozen=True)
class NodeInfo:
    name: str
    online: bool
    versions: Mapping[str, str]
    running: int = 0
    queued: int = 0
    paused: bool = False


def connect(home: PathLike | None = None) -> "Federation":
    """Connect as the researcher whose home this is. It defaults to $FEDMQ_HOME."""
    opened = Home.open(home, Role.RESEARCHER)
    link = AmqpLink(Endpoint.of(opened), opened.name)
    link.require_connection()
    return Federation(opened, link)


class Federation:
    """Made by `connect` or `simulate`. Close it, or use it in a `with` block."""

    _simulated = False

    def __init__(self, home: Home, link: Link, reminder_seconds: float = _REMINDER_SECONDS) -> None:
        self._home, self._link, self._reminder_seconds = home, link, reminder_seconds
        self._cleanup = ExitStack()
        self._cleanup.callback(link.close)
        self._membership = home.membership()
        self._askers: dict[str, Asker] = {}
        self._handles: dict[str, RemoteNode] = {}
        self._summing, self._sums = threading.Lock(), itertools.count(1)
        self._spool: Path | None = None
        self._lock, self._enquiring = threading.Lock(), threading.Lock()
        self._client = f"client-{secrets.token_hex(8)}"
        self._closed = False
        self._asker(Mailbox()).listen()  # Rosters arrive here.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Federation of {listed(self._membership.names(Role.NODE))}, as {self._home.name}>"

    def close(self) -> None:
        for handle in () if self._closed else self._handles.values():
            handle._close()
        with self._lock:
            self._closed = True
            requesters, self._askers = self._askers, {}
        with self._cleanup:
            for name, asker in requesters.items():
                # The mailbox of an interrupted run stays, to collect the replies that are still to come.
                asker.close(
                    delete_mailbox=name.startswith("client-") or (name != Mailbox().name and not asker.interrupted)
                )

    def search(
        self, *tags: str | Sequence[str], nodes: Sequence[str] | None = None, timeout: float | None = None
    ) -> Cohort:
        """The datasets that bear all the tags, one for each node.

        It returns when every node has answered, or after `timeout` seconds (default 10) with the silent ones in
        `absent`. Given `nodes`, it waits for exactly those, with no limit unless there is a `timeout`.
        """
        tags = checks.tags(tags)
        if nodes is None:
            answers, absent = self._ask_everyone(Search(tags), timeout)
        else:
            answers, absent = self._enquire(Search(tags), self._known(nodes), WaitPolicy(timeout=timeout)), []
        entries = []
        for node, answer in sorted(answers.items()):
            found = answer.expect(Found).datasets
            if len(found) > 1 or (nodes is not None and not found):
                names = (
                    f"The datasets {listed(d.name for d in found)} all bear"
                    if found
                    else "No dataset open to you bears"
                )
                raise DataError(f"{names} the tags {list(tags)}. Search for the one by its name.", node=node)
            entries += [Entry._of(node, listing) for listing in found]
        if absent:
            warnings.warn(f"No answer from {listed(absent)}: the cohort is without their data.", stacklevel=2)
        return Cohort(self, entries, absent)

    def nodes(self, timeout: float | None = None) -> list[NodeInfo]:
        """Every node, with its versions and load if it answers within `timeout` seconds (default 10)."""
        answers, absent = self._ask_everyone(Ping(), timeout)
        online = [NodeInfo(node, True, **vars(answer.expect(Pong))) for node, answer in answers.items()]
        return sorted([*online, *(NodeInfo(node, False, {}) for node in absent)], key=lambda info: info.name)

    def __getitem__(self, name: str) -> "RemoteNode":
        """A node, to keep objects on."""
        from fedmq.researcher.remote.connection import RemoteNode

        if name not in self._handles:
            self._known([name])
            self._handles.setdefault(name, RemoteNode(self, name))
        return self._handles[name]

    def search_objects(self, *tags: str | Sequence[str], timeout: float | None = None) -> dict[str, list["Pointer"]]:
        """Pointers to the objects that bear all the tags, for each node that is online and has any."""
        found = {
            node.name: self[node.name].search(*tags) for node in self.nodes(timeout) if node.online and not node.paused
        }
        return {node: pointers for node, pointers in found.items() if pointers}

    def _known(self, nodes: Sequence[str]) -> list[str]:
        names = [nodes] if isinstance(nodes, str) else list(dict.fromkeys(nodes))
        known = self._node_names(until=lambda known: set(names) <= set(known))
        if unknown := [name for name in names if name not in known]:
            raise ConfigError(f"{listed(unknown)} is no node of this federation. Its nodes: {listed(known)}.")
        return names

    def _node_names(self, until: Callable[[list[str]], bool] = bool) -> list[str]:
        deadline = time.monotonic() + _NEWS_SECONDS
        self._membership.refresh()
        while not until(self._membership.names(Role.NODE)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return self._membership.names(Role.NODE)

    def _ask_everyone(self, command: Command, timeout: float | None) -> tuple[dict[str, Answer], list[str]]:
        answers: dict[str, Answer] = {}
        asked: set[str] = set()
        wait = WaitPolicy(0, _ENQUIRY_SECONDS if timeout is None else timeout)
        # A reply can bring a newer roster, and with it nodes that have not been asked yet.
        while new := [name for name in self._node_names(lambda known: bool(known or asked)) if name not in asked]:
            asked.update(new)
            answers |= self._enquire(command, new, wait)
        return answers, sorted(asked - answers.keys())

    def _enquire(
        self,
        command: Command,
        nodes: Sequence[str],
        wait: WaitPolicy,
        setup: Setup | None = None,
        assignments: Mapping[str, Assignment] | None = None,
    ) -> dict[str, Answer]:
        """Ask something that belongs to no run."""
        ticket = Ticket(self._client, 0, secrets.token_hex(8))
        request = Request(ticket, time.time_ns(), command, setup, dict(assignments or {}))
        # A node that is away must still hear of a plan or a cancellation when it is back.
        question = Question(request, nodes, ttl=wait.timeout if isinstance(command, Search | Ping) else None)
        with self._enquiring:
            return self._asker_for(self._client).ask(question, wait, Notices().watch)

    def _sum(self, entries: Sequence[Entry], secure: Secure | None, statistic: Statistic) -> Mapping[str, Any]:
        """Each question is a round of one run, so that nodes keep only the latest answer."""
        with self._summing:
            self._spool = self._spool or self._cleanup.enter_context(scratch_folder())
            ticket, nodes = Ticket(f"{self._client}-sums", next(self._sums), "sums"), [entry.node for entry in entries]
            assignments = {entry.node: entry._assignment() for entry in entries}
            request = Request(ticket, time.time_ns(), statistic, BUILT_IN, assignments, summing.secrecy(secure, nodes))
            ask = partial(self._asker_for(ticket.run).ask, watcher=Notices().watch)
            return summing.sums_of(
                ask, self._membership, Question(request, nodes, (), self._spool, _MAX_SUMS), WaitPolicy()
            )

    def _asker(self, mailbox: Mailbox) -> Asker:
        with self._lock:
            if self._closed:
                raise ConfigError("This federation is closed. Do this inside its `with` block.")
            asker = self._askers.pop(mailbox.name, None)
            self._askers[mailbox.name] = asker or Asker(self._link, self._membership, mailbox, self._reminder_seconds)
            for name in [name for name in self._askers if name.startswith("run-")][:-_OPEN_RUNS]:
                if not self._askers[name].open_questions:
                    self._askers.pop(name).close(delete_mailbox=True)
            return self._askers[mailbox.name]

    def _asker_for(self, client: str) -> Asker:
        return self._asker(Mailbox(client, _CLIENT_LIFETIME))

    def _asker_of(self, run: str) -> Asker:
        return self._asker(Mailbox(f"run-{run}", _RUN_LIFETIME))

    def _release(self, node: str, number: int) -> None:
        raise PolicyError(f"Only its owner can do that, with `fedmq node release approve {number}`.", node=node)

    def _host(self, run: str, directory: Path) -> None:
        """Real nodes keep their own state. A simulation's need a place that outlasts them."""
