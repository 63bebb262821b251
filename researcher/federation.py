"""A researcher's connection to the nodes of one federation."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from fedmq.broker.amqp import AmqpLink
from fedmq.broker.endpoint import Endpoint
from fedmq.broker.link import Link
from fedmq.researcher.client.client import Client, Owners
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.cohort import Cohort
from fedmq.shared import checks
from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.errors import DataError
from fedmq.shared.serde.messages import Found, Ping, Pong, Role, Search
from fedmq.shared.text import Tabular, inert, listed
from fedmq.shared.trust.home import Home, PathLike

if TYPE_CHECKING:
    import pandas as pd

    from fedmq.researcher.remote.connection import RemoteNode
    from fedmq.researcher.remote.pointer import Pointer

_REMINDER_SECONDS = 3.0
_BY_NAME = "Search for the one by its name, which `federation.datasets()` lists."


@dataclass(frozen=True)
class NodeInfo:
    """A node as `Federation.nodes` found it. `running` and `queued` count its jobs, of all researchers."""

    name: str
    online: bool
    versions: Mapping[str, str]
    running: int = 0
    queued: int = 0
    paused: bool = False


class NodeList(Tabular, list[NodeInfo]):
    """A list that prints as a table."""

    _left = 2

    def _table(self) -> list[list[str]]:
        packages = sorted(
            {name for node in self for name in node.versions} - {"protocol"}, key=lambda n: (n != "fedmq", n)
        )
        rows = [["node", "status", "running", "queued", *packages]]
        for node in self:
            load = [str(node.running), str(node.queued)] if node.online else ["", ""]
            status = "paused" if node.paused else "online" if node.online else "offline"
            rows.append([node.name, status, *load, *(node.versions.get(name, "") for name in packages)])
        return rows


def connect(home: PathLike | None = None, wait: float = 0) -> "Federation":
    """Connect to a real federation, as the researcher whose home this is. It defaults to $FEDMQ_HOME.

    It keeps trying a broker that is down for `wait` seconds, and then raises `BrokerError`. For example:

        with fedmq.connect("~/ann") as federation:
            print(federation.search("heart"))
    """
    checks.number("wait", wait, lambda seconds: seconds >= 0, "a number of seconds, 0 or more")
    opened = Home.open(home, Role.RESEARCHER)
    link = AmqpLink(Endpoint.of(opened), opened.name)
    link.require_connection(wait)
    return Federation(opened, link)


class Federation:
    """A connection to the nodes, made by `connect` or `simulate`. Close it, or use it in a `with` block.

    `search` finds datasets for statistics and training, and `federation["lyon"]` is a node to keep objects on. Several
    threads may use one federation at a time.

        with fedmq.simulate({"lyon": "lyon.csv", "nice": "nice.csv"}) as federation:
            print(federation.search("data").describe())
    """

    def __init__(
        self, home: Home, link: Link, reminder_seconds: float = _REMINDER_SECONDS, owners: Owners | None = None
    ) -> None:
        self.client = Client(home, link, reminder_seconds, owners or Owners())
        self._handles: dict[str, RemoteNode] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Federation of {listed(self.client.membership.names(Role.NODE))}, as {self.client.home.name}>"

    def close(self) -> None:
        """Disconnect. An interrupted run can be continued later, and remote objects stay until their leases end."""
        for handle in () if self.client.closed else self._handles.values():
            handle.commands.transport.close()
        self.client.close()

    def search(
        self, *tags: str | Sequence[str], nodes: Sequence[str] | None = None, timeout: float | None = None
    ) -> Cohort:
        """The datasets that bear all the tags, one for each node. A dataset's name is also a tag.

        It returns when every node has answered, or after `timeout` seconds (default 10). A node that is silent may
        have such a dataset too, so the cohort lists it in `absent`, and gives no statistic and starts no run until
        `without` has left it out. Given `nodes`, it waits for exactly those, with no limit unless there is a `timeout`.

            cohort = federation.search("stroke", nodes=["leeds", "lyon"])
        """
        tags = checks.tags(tags)
        if nodes is None:
            answers, absent = self.client.ask_everyone(Search(tags), timeout)
        else:
            answers, absent = self.client.ask(Search(tags), self.client.known(nodes), WaitPolicy(timeout=timeout)), []
        datasets = []
        for node, answer in sorted(answers.items()):
            found, advice = answer.expect(Found).datasets, f"the tags {list(tags)}. {_BY_NAME}"
            if len(found) > 1:
                raise DataError(f"The datasets {listed(one.name for one in found)} all bear {advice}", node=node)
            if nodes is not None and not found:
                raise DataError(f"No dataset open to you bears {advice}", node=node)
            datasets += [NodeDataset.of(node, listing) for listing in found]
        if absent:
            warnings.warn(f"No answer from {listed(absent)}: the cohort lists them as absent.", stacklevel=2)
        return Cohort(self, datasets, absent, by_name=nodes is not None)

    def nodes(self, timeout: float | None = None) -> NodeList:
        """Every node, with its versions and load if it answers within `timeout` seconds (default 10).

        The list prints as a table. Each entry has `name`, `online`, `versions`, `running`, `queued` and `paused`.
        """
        answers, absent = self.client.ask_everyone(Ping(), timeout)
        online = [NodeInfo(node, True, **vars(answer.expect(Pong))) for node, answer in answers.items()]
        return NodeList(sorted([*online, *(NodeInfo(node, False, {}) for node in absent)], key=lambda info: info.name))

    def datasets(self, timeout: float | None = None) -> "pd.DataFrame":
        """A row for each dataset that is open to you: its node, name, tags, rows, columns, and the uses that it allows.

        A node that has not answered within `timeout` seconds (default 10) has a row with nothing but its name.
        """
        import pandas as pd

        answers, absent = self.client.ask_everyone(Search(), timeout)
        rows: list[dict[str, object]] = [{"node": node} for node in absent]
        for node, answer in answers.items():
            for one in answer.expect(Found).datasets:
                words = {"tags": one.tags, "columns": [column.name for column in one.columns], "uses": one.uses}
                lists = {key: list(map(inert, values)) for key, values in words.items()}
                rows.append({"node": node, "name": inert(one.name), "rows": one.rows, **lists})
        if absent:
            warnings.warn(f"No answer from {listed(absent)}, whose datasets are not listed.", stacklevel=2)
        frame = pd.DataFrame(rows, columns=["node", "name", "tags", "rows", "columns", "uses"])
        return frame.astype({"rows": "Int64"}).sort_values(["node", "name"], ignore_index=True)

    def __getitem__(self, name: str) -> "RemoteNode":
        """A node, to keep objects on."""
        from fedmq.researcher.remote.connection import RemoteNode  # It needs torch.

        if name not in self._handles:
            self.client.known([name])
            self._handles.setdefault(name, RemoteNode(self.client, name, peers=self.__getitem__))
        return self._handles[name]

    def search_objects(
        self, *tags: str | Sequence[str], nodes: Sequence[str] | None = None, timeout: float | None = None
    ) -> dict[str, list["Pointer"]]:
        """Pointers to the objects that bear all the tags, for each node that has any.

        A node that is paused, or silent for `timeout` seconds (default 10), may have some too, so that is refused.
        Given `nodes`, it asks only those.
        """
        if nodes is None:
            answers, absent = self.client.ask_everyone(Ping(), timeout)
        else:
            answers, absent = self.client.ask(Ping(), self.client.known(nodes), WaitPolicy(timeout=timeout)), []
        working = sorted(node for node, answer in answers.items() if not answer.expect(Pong).paused)
        if others := sorted({*absent, *answers} - {*working}):
            raise DataError(
                f"{listed(others)} is silent or paused, and may have such objects. To search without them, pass "
                f"nodes={working}."
            )
        found = {node: self[node].search(*tags) for node in working}
        return {node: pointers for node, pointers in found.items() if pointers}
