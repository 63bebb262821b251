"""A node for remote objects, inside this process."""

import time
import weakref
from collections.abc import Iterable, Mapping
from contextvars import Context
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedmq.node.objects.rows import Rows
from fedmq.node.objects.workspace import Outcome, Workspace
from fedmq.node.state.policy import Policy
from fedmq.researcher.remote import hook
from fedmq.researcher.remote.node import Node
from fedmq.researcher.remote.pointer import checked_id
from fedmq.shared import checks
from fedmq.shared.errors import ConfigError, PolicyError, ProtocolError
from fedmq.shared.objects import trees
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import (
    EVERYONE,
    Action,
    Column,
    Disclose,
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

_RESEARCHER = "me"


class VirtualNode(Node):
    """The handlers of a real node, behind real serialization, with no broker and no worker.

    It starts with `objects`, which anyone may get, and with `datasets`: paths or DataFrames by name. `latency` is the
    seconds that each message takes. Of `policy`, the quota and the lease apply.
    """

    def __init__(
        self,
        name: str,
        objects: Iterable[Any] = (),
        *,
        datasets: Mapping[str, Any] | None = None,
        latency: float = 0.0,
        policy: Policy | None = None,
    ) -> None:
        super().__init__(checked_name(name, "node"), _RESEARCHER)
        checks.number("latency", latency, lambda seconds: 0 <= seconds < 3600, "a number of seconds")
        if not isinstance(datasets, Mapping | None):
            raise ConfigError('datasets must map each name to its data, as in {"ward": "ward.csv"}.')
        self.latency, self._policy = latency, policy or Policy()
        self._workspace = Workspace(name, _RESEARCHER, self._policy.device)
        self._datasets = {key: _rows(key, data) for key, data in (datasets or {}).items()}
        self._peers: weakref.WeakValueDictionary[str, Node] = weakref.WeakValueDictionary({name: self})
        self.releases: dict[int, Disclosure] = {}
        self._released: list[str] = []
        for obj in objects:
            self.set_obj(obj)

    def set_obj(self, obj: Any, id: int | None = None, private: bool = False) -> int:
        """Keep `obj` itself, as the node's owner would. Returns its id."""
        label = obj if isinstance(obj, ObjectMessage) else hook.label_of(obj)
        id = checked_id(id) if id is not None else trees.new_id() if label.id is None else label.id
        content = label.object if label is obj else obj
        content = content._record() if hasattr(type(content), "_record") else content
        self._free()
        self._workspace.keep(ObjectMessage(content, id, label.tags, label.description, (EVERYONE,)), private)
        return id

    def get_obj(self, id: int) -> Any:
        """The object itself, as the node's owner sees it: private ones too."""
        self._flush()
        self._free()
        entry = self._workspace.shelf.get(id)
        return entry.value.numpy() if entry.array else self._revive(entry.value)

    def release(self, number: int) -> None:
        """As the owner, approve what `pointer.request` asked for. `releases[number]` shows it."""
        if number not in self.releases or self.releases[number].poisoned:
            raise ConfigError(f"There is no release {number} that could be approved.")
        self._released.append(self.releases[number].token)

    def recv_msg(self, data: bytes) -> bytes:
        """Keep the object of an `ObjectMessage` and return its id, or answer an `ObjectRequestMessage` with one."""
        message = bundle.deserialize(data)
        if not isinstance(message, ObjectMessage | ObjectRequestMessage):
            raise ProtocolError(
                f"A node takes an ObjectMessage or an ObjectRequestMessage, not {type(message).__name__}."
            )
        self._free()
        if isinstance(message, ObjectMessage):
            return bundle.serialize(self._answer(Operate(), [message], [_RESEARCHER])[0].id_at_location)
        return bundle.serialize(self._answer(message, None, [message.requester or _RESEARCHER]))

    def send_msg(self, message: ObjectMessage | ObjectRequestMessage, to: "VirtualNode") -> Any:
        """Send a message to another node in this node's name, and return its decoded answer."""
        if isinstance(message, ObjectRequestMessage):
            message = replace(message, requester=self.name)
        elif isinstance(message, ObjectMessage) and message.id is None:
            message = replace(message, id=hook.label_of(message.object).id)
        self._add_peer(to)
        return bundle.deserialize(to.recv_msg(bundle.serialize(message)))

    def _peer(self, name: str) -> Node | str:
        return self._peers.get(name, name)

    def _add_peer(self, other: Node) -> None:
        self._peers[other.name] = other

    def _free(self) -> None:
        while self._dropped:
            self._workspace.shelf.remove(self._dropped.popleft())

    def _answer(self, action: Action, payload: Any, requesters: list[str]) -> Any:
        outcome = self._handle(Remote(action), payload, requesters)
        if outcome.failure:
            raise outcome.failure.error(self.name)
        return outcome.tree

    def _handle(self, remote: Remote, payload: Any, requesters: list[str]) -> Outcome:
        time.sleep(self.latency)
        if unknown := [name for name in remote.datasets if name not in self._datasets]:
            raise PolicyError(f"This node has no dataset {unknown[0]!r}.", node=self.name)
        released = tuple(self._released) if requesters == [_RESEARCHER] else ()
        limits = self._policy.max_objects_mib << 20, self._policy.object_seconds
        visit = ObjectCommand(remote, tuple(requesters), (), (), released, *limits)
        with self._lock:  # in a context of its own, as a real node knows nothing of the caller's scope
            return Context().run(self._workspace.handle, visit, payload, self._datasets)

    def _exchange(self, remote: Remote, payload: Any) -> tuple[Any, Failure | None]:
        if isinstance(pull := remote.action, Pull):
            if not isinstance(source := self._peer(pull.source), VirtualNode):
                raise ConfigError("A VirtualNode exchanges objects with other VirtualNodes only.")
            payload = [source._answer(ObjectRequestMessage(pull.id), None, [self.name, _RESEARCHER])]
        outcome = self._handle(remote, bundle.deserialize(bundle.serialize(payload)), [_RESEARCHER])
        if isinstance(remote.action, Disclose) and outcome.disclosure:
            self.releases[number := len(self.releases) + 1] = outcome.disclosure
            return number, None
        return bundle.deserialize(bundle.serialize(outcome.tree)), outcome.failure


def _rows(name: str, data: Any) -> Rows:
    from fedmq.node.datasets import readers

    read = readers.read(Path(data) if isinstance(data, str) else data)
    columns = tuple(Column(key, series.type) for key, series in read.columns.items())
    return Rows(Listing(name, read.rows, columns, None, read.data_type), read)
