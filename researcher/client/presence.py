"""Which nodes are listening, so that nothing piles up at the broker for one that is offline, hung or slow.

A request that a node has let pass without a word may still lie in its queue. After two of those, and before the node
has been heard at all, it is sent only probes. A probe is a ping that expires and travels behind all the bulk, so its
answer shows that the node has read everything before it.
"""

import secrets
import threading
from dataclasses import dataclass

from fedmq.shared.serde.messages import Ping, Request, Ticket

_MOST_UNREAD = 2


@dataclass
class _Node:
    """Of the requests that it has `missed`, it has since been seen to have `read` so many."""

    is_known: bool = False
    missed: int = 0
    read: int = 0


class Presence:
    """Shared by all the channels of a client."""

    def __init__(self) -> None:
        self._name, self._lock = f"probe-{secrets.token_hex(8)}", threading.Lock()
        self._nodes: dict[str, _Node] = {}

    def is_listening(self, name: str) -> bool:
        node = self._node(name)
        return node.is_known and node.missed - node.read < _MOST_UNREAD

    def is_in_doubt(self, name: str) -> bool:
        node = self._node(name)
        return not node.is_known or node.missed > node.read

    def probe(self, name: str) -> Request:
        return Request(Ticket(self._name, self._node(name).missed, "probe"), 0, Ping())

    def missed(self, name: str) -> None:
        with self._lock:
            self._node(name).missed += 1

    def heard(self, name: str, ticket: Ticket, is_latest: bool) -> bool:
        """The node has said something about `ticket`. Unless that `is_latest`, more may still be in its queue.

        Returns whether the node has been seen to get further.
        """
        with self._lock:
            node = self._node(name)
            before, node.is_known = (node.is_known, node.read), True
            if is_latest:
                node.read = node.missed
            elif ticket.run == self._name:
                node.read = max(node.read, min(ticket.round, node.missed))
            return before != (node.is_known, node.read)

    def _node(self, name: str) -> _Node:
        return self._nodes.setdefault(name, _Node())
