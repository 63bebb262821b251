"""A node for remote objects, inside this process."""

import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from contextvars import Context
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmq.node.objects.rows import Rows
from fedmq.node.objects.workspace import Outcome, Workspace
from fedmq.node.state.policy import Policy
from fedmq.researcher.remote import hook
from fedmq.researcher.remote.node import Node
from fedmq.researcher.remote.pointer import Location, checked_id
from fedmq.researcher.remote.transport import Transport
from fedmq.shared import checks
from fedmq.shared.errors import ConfigError, PolicyError, ProtocolError, RoundError
from fedmq.shared.objects import trees
from fedmq.shared.serde import bundle
from fedmq.shared.serde.codec import Recordable
from fedmq.shared.serde.messages import (
    EVERYONE,
    Action,
    Column,
    Disclosure,
    Failure,
    Listing,
    ObjectCommand,
    ObjectMessage,
    ObjectRequestMessage,
    Operate,
    Pull,
    Remote,
)
from fedmq.shared.text import checked_name

if TYPE_CHECKING:
    import pandas as pd

_RESEARCHER = "me"


class VirtualNode(Node):
    """A node inside this process, for trying out remote objects without a broker.

    It serializes every message and handles it with a real node's code. You play both the researcher and the node's
    owner: `set_obj`, `get_obj`, `releases` and `release` are the owner's side.

    >>> lyon = fedmq.VirtualNode("lyon", datasets={"ward": pd.DataFrame({"age": [60.0, 70.0]})})
    >>> request = lyon.dataset("ward")["age"].mean().request("to choose the inclusion criteria")
    >>> lyon.release(request)
    >>> request.get()
    tensor(65.)

    Args:
        name: The node's name.
        objects: Objects that the node starts with. Anyone may get them.
        datasets: The node's private data: a path or a DataFrame for each name.
        latency: The seconds that each message takes.
        policy: The node's policy. Only its `max_objects_mib`, `object_seconds` and `device` apply.
    """

    _transport: "VirtualTransport"

    def __init__(
        self,
        name: str,
        objects: Iterable[object] = (),
        *,
        datasets: Mapping[str, "str | Path | pd.DataFrame"] | None = None,
        latency: float = 0.0,
        policy: Policy | None = None,
    ) -> None:
        checked_name(name, "node")
        checks.number("latency", latency, lambda seconds: 0 <= seconds < 3600, "a number of seconds")
        if not isinstance(datasets, Mapping | None):
            raise ConfigError('datasets must map each name to its data, as in {"ward": "ward.csv"}.')
        rows = {key: _rows(key, data) for key, data in (datasets or {}).items()}
        super().__init__(VirtualTransport(name, rows, latency, policy or Policy()))
        self._transport.add_peer(self)
        self.releases = self._transport.releases
        for obj in objects:
            self.set_obj(obj)

    @property
    def latency(self) -> float:
        """The seconds that each message takes. It can be changed."""
        return self._transport.latency

    @latency.setter
    def latency(self, seconds: float) -> None:
        self._transport.latency = seconds

    def set_obj(self, obj: object, id: int | None = None, private: bool = False) -> int:
        """As the node's owner, store `obj` itself and not a copy. Returns its id.

        Anyone may get the object, unless it is `private`: then it is guarded like the rows of a dataset. An
        `ObjectMessage` is stored as its object, with its id, tags and description.
        """
        if isinstance(obj, ObjectMessage):
            content, label = obj.object, obj
        else:
            content, label = obj, hook.label_of(obj)
        if id is not None:
            checked_id(id)
        else:
            id = trees.new_id() if label.id is None else label.id
        if trees.instances(content, Recordable):  # A pointer or a handle is stored as it would be serialized.
            content = trees.mapped(lambda leaf: leaf.as_record() if isinstance(leaf, Recordable) else leaf, content)
        self._transport.free_dropped()
        message = ObjectMessage(content, id, tags=label.tags, description=label.description, readers=(EVERYONE,))
        self._transport.workspace.put(message, private=private)
        return id

    def get_obj(self, id: int) -> Any:
        """As the node's owner, return the stored object itself and not a copy, even if it is private."""
        self._transport.flush()
        self._transport.free_dropped()
        stored = self._transport.workspace.store.get(id)
        return stored.value.numpy() if stored.is_array else self.commands.revive(stored.value)

    def release(self, number: int) -> None:
        """As the node's owner, approve the request whose number `pointer.request` returned.

        `releases[number]` is what a real owner would see first: the `value`, and the `operations` that made it.
        """
        if number not in self.releases or self.releases[number].poisoned:
            raise ConfigError(f"There is no release {number} that could be approved.")
        self._transport.approve(self.releases[number].token)

    def recv_msg(self, data: bytes) -> bytes:
        """Handle a serialized message, and return the serialized answer.

        An `ObjectMessage` has its object stored, and is answered with the id. An `ObjectRequestMessage` is answered
        with an `ObjectMessage`.
        """
        message = bundle.deserialize(data)
        if not isinstance(message, ObjectMessage | ObjectRequestMessage):
            raise ProtocolError(
                f"A node takes an ObjectMessage or an ObjectRequestMessage, not {type(message).__name__}."
            )
        self._transport.free_dropped()
        if isinstance(message, ObjectMessage):
            [reference] = self._transport.answer(Operate(), payload=[message], requesters=[_RESEARCHER])
            return bundle.serialize(reference.id_at_location)
        requester = message.requester or _RESEARCHER
        return bundle.serialize(self._transport.answer(message, payload=None, requesters=[requester]))

    def send_msg(self, message: ObjectMessage | ObjectRequestMessage, to: "VirtualNode") -> Any:
        """Send a message to another node in this node's name, and return its decoded answer."""
        if isinstance(message, ObjectRequestMessage):
            message = replace(message, requester=self.name)
        self._transport.add_peer(to)
        return bundle.deserialize(to.recv_msg(bundle.serialize(message)))


class VirtualTransport(Transport):
    """Hands each message to a workspace in this process. It has no roster, so it remembers the nodes that it meets."""

    def __init__(self, name: str, datasets: Mapping[str, Rows], latency: float, policy: Policy) -> None:
        super().__init__(name, _RESEARCHER)
        self.latency = latency
        self.workspace = Workspace(name, _RESEARCHER, policy.device)
        self.releases: dict[int, Disclosure] = {}
        self._released: list[str] = []
        self._decided = threading.Condition()
        self._datasets = datasets
        self._policy = policy
        self._peers: weakref.WeakValueDictionary[str, Location] = weakref.WeakValueDictionary()

    def peer(self, name: str) -> Location | str:
        return self._peers.get(name, name)

    def add_peer(self, other: Location) -> None:
        self._peers[other.name] = other

    def close(self) -> None:
        self.free_dropped()

    def free_dropped(self) -> None:
        """Free the objects whose last pointer was dropped, without waiting for the researcher's next command."""
        while self._dropped:
            self.workspace.store.remove(self._dropped.popleft())

    def approve(self, token: str) -> None:
        with self._decided:
            if token not in self.workspace.disclosed and token not in self._released:
                raise ConfigError("That release has lapsed. Its object has been changed or deleted.")
            self._released.append(token)
            self._decided.notify_all()

    def ask(self, action: Action, timeout: float | None = None) -> Any:
        if isinstance(action, ObjectRequestMessage) and timeout:
            self.flush(timeout)
            with self._decided:  # Another thread may play the owner.
                self._decided.wait_for(lambda: not self._is_undecided(action.id), timeout)
        return super().ask(action, timeout)

    def _is_undecided(self, id: int) -> bool:
        with self._lock:
            return any(token not in self._released for token, one in self.workspace.disclosed.items() if one == id)

    def answer(self, action: Action, payload: object, requesters: list[str]) -> Any:
        """Handle an action, and return its result or raise its failure."""
        outcome = self._handle(Remote(action), payload, requesters)
        if outcome.failure:
            raise outcome.failure.error(self.name)
        return outcome.tree

    def _handle(self, remote: Remote, payload: object, requesters: list[str]) -> Outcome:
        time.sleep(min(self.latency, remote.timeout or self.latency))
        if remote.timeout and remote.timeout < self.latency:
            raise RoundError(f"It has not answered within {remote.timeout:g} s.", node=self.name)
        if unknown := [name for name in remote.datasets if name not in self._datasets]:
            raise PolicyError(f"This node has no dataset {unknown[0]!r}.", node=self.name)
        command = ObjectCommand(
            remote,
            requesters=tuple(requesters),
            released=tuple(self._released) if requesters == [_RESEARCHER] else (),
            quota=self._policy.max_objects_mib << 20,
            lease=self._policy.object_seconds,
        )
        with self._lock:
            # An empty context, because a real node knows nothing of the caller's scope.
            return Context().run(self.workspace.handle, command, payload, self._datasets)

    def _exchange(self, remote: Remote, payload: object) -> tuple[object, Failure | None]:
        if isinstance(remote.action, Pull):
            payload = [self._pull(remote.action)]
        outcome = self._handle(remote, _through_the_wire(payload), requesters=[_RESEARCHER])
        if outcome.disclosure:
            number = len(self.releases) + 1
            self.releases[number] = outcome.disclosure
            return number, None
        return _through_the_wire(outcome.tree), outcome.failure

    def _pull(self, pull: Pull) -> ObjectMessage:
        """Request an object from another node. Both this node and the researcher must be allowed to get it."""
        peer = self.peer(pull.source)
        source = peer.commands.transport if isinstance(peer, Node) else None
        if not isinstance(source, VirtualTransport):
            raise ConfigError("A VirtualNode exchanges objects with other VirtualNodes only.")
        return source.answer(ObjectRequestMessage(pull.id), payload=None, requesters=[self.name, _RESEARCHER])


def _through_the_wire(tree: object) -> object:
    return bundle.deserialize(bundle.serialize(tree))


def _rows(name: str, data: "str | Path | pd.DataFrame") -> Rows:
    from fedmq.node.datasets import readers  # It imports pandas, which a node without datasets does not need.

    table = readers.read(Path(data) if isinstance(data, str) else data)
    columns = tuple(Column(key, series.type, series.description) for key, series in table.columns.items())
    return Rows(Listing(name, table.rows, columns, data_type=table.data_type), table)
