"""A throwaway federation on this machine, made of the real nodes, keys, journals and workers."""

import itertools
import os
import shutil
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedmq.broker import topology
from fedmq.broker.admin import Authority
from fedmq.broker.amqp import AmqpLink
from fedmq.broker.delay import delayed
from fedmq.broker.endpoint import Address, Endpoint, declare_routes
from fedmq.broker.link import Link
from fedmq.broker.memory import MemoryBroker
from fedmq.broker.server import private_broker
from fedmq.node import consumer, simulated
from fedmq.node.sandbox.forking import ForkServer
from fedmq.node.site import Site
from fedmq.node.state.approvals import APPROVED
from fedmq.node.state.journal import RunFolder
from fedmq.node.state.policy import USES, Policy
from fedmq.node.state.query import Query
from fedmq.researcher.client.client import Owners
from fedmq.researcher.federation import Federation
from fedmq.shared import checks
from fedmq.shared.data.schema import MOCK_IDENTIFIER
from fedmq.shared.errors import BrokerError, ConfigError, DataError
from fedmq.shared.processes import scratch_folder
from fedmq.shared.serde.messages import Role
from fedmq.shared.trust.home import Home

Nodes = Mapping[str, Any] | Sequence[str]
_RESEARCHER = "simulated-researcher"
_START_SECONDS = 300


def simulate(
    nodes: Nodes, *, id: str | None = None, broker: str = "memory", policy: Policy | None = None, latency: float = 0.0
) -> Federation:
    """A federation of throwaway nodes that approve every study and plan.

    `nodes` maps a name to a path, a DataFrame or a `Query`, which becomes a dataset named "data", or to a dict of
    those by dataset name. A list of names gives nodes without data. `id` is the column that identifies a patient, in
    every dataset. With `broker="rabbitmq"`, a private RabbitMQ starts, and a process for each node. `latency` is the
    seconds that each message takes. `policy` gives the nodes other rules than the default ones. The result's `homes`
    has each node's `--home`, in which an owner's commands can be tried.

        with fedmq.simulate({"lyon": "lyon.csv", "nice": table}, id="patient") as federation:
            cohort = federation.search("data")
    """
    if broker not in ("memory", "rabbitmq"):
        raise ConfigError(f'broker must be "memory" or "rabbitmq", not {broker!r}.')
    checks.number("latency", latency, lambda seconds: 0 <= seconds < 3600, "a number of seconds")
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        if broker == "rabbitmq":
            members = enrol(folder, nodes, policy, id)
            return over_rabbitmq(stack, *members, stack.enter_context(private_broker()), latency)
        forks = stack.enter_context(closing(ForkServer()))
        if "torch" in sys.modules:  # Probably the plan is a torch one, and this import can overlap with the rest.
            forks.preload(["torch"])
        return in_memory(stack, *enrol(folder, nodes, policy, id), forks, latency)


def enrol(folder: Path, nodes: Nodes, policy: Policy | None, identifier: str | None = None) -> tuple[Home, list[Home]]:
    """Make the federation and its members' homes, and register their data."""
    from fedmq.node.governance import registration
    from fedmq.node.state.reading import Reading

    if not isinstance(policy, Policy | None):
        raise ConfigError(f"policy must be a fedmq.Policy, not {type(policy).__name__}.")
    if not isinstance(identifier, str | None):
        raise ConfigError(f"id must be the name of a column, not {identifier!r}.")
    access = {"allow": USES, "researchers": [_RESEARCHER]}
    authority, homes = Authority.create(folder / "federation", [Address("localhost", 5671)]), list[Home]()
    for name, datasets in _datasets(nodes).items():
        homes.append(authority.add(folder / "nodes" / str(len(homes)), name, Role.NODE))
        with closing(Site(homes[-1])) as site:
            site.policy.write(replace(policy or Policy(), approval=False, objects=True, datasets={}))
            for dataset, data in datasets.items():
                named = getattr(data, "attrs", {}).get(MOCK_IDENTIFIER)
                reading = Reading(
                    identifier=identifier or (named if isinstance(named, str) and named in data else None)
                )
                try:
                    registration.add(site, data, dataset, access, reading=reading, simulated=True)
                except DataError as error:
                    raise DataError(str(error), node=name) from None
    researcher = authority.add(folder / "researcher", _RESEARCHER, Role.RESEARCHER)
    return researcher, homes


def in_memory(
    stack: ExitStack, researcher: Home, homes: Sequence[Home], forks: ForkServer, latency: float
) -> Federation:
    """Run the nodes on threads. The federation takes over `stack`."""
    broker = MemoryBroker()
    for home in homes:
        site = stack.enter_context(closing(Site(home)))
        connect = partial(delayed, broker.link(home.name), latency)
        stack.enter_context(consumer.serving(site, connect, forks, simulated=True))
    return Simulation(researcher, delayed(broker.link(researcher.name), latency), homes, stack)


def over_rabbitmq(stack: ExitStack, researcher: Home, homes: Sequence[Home], url: str, latency: float) -> Federation:
    """Run each node in a process of its own. The federation takes over `stack`."""
    endpoint = Endpoint.from_url(url)
    declare_routes(endpoint, [home.name for home in (researcher, *homes)])
    processes = {home.name: simulated.start(home, url, latency) for home in homes}
    for process in processes.values():
        stack.callback(process.stop)
    for process in processes.values():
        stack.callback(process.ask_to_stop)  # All at once, before waiting for each.
    link = AmqpLink(endpoint, researcher.name)
    link.require_connection()
    federation = Simulation(researcher, delayed(link, latency), homes, stack)
    with ExitStack() as on_failure:
        on_failure.callback(federation.close)
        for _ in range(_START_SECONDS):
            if dead := [name for name, process in processes.items() if not process.running]:
                raise BrokerError("Its process ended as it started. Its own words are above.", node=dead[0])
            if all(node.online for node in federation.nodes(timeout=1 + 4 * latency)):
                on_failure.pop_all()
                return federation
    raise BrokerError("The simulated nodes did not come online.")


class _SimulatedOwners(Owners):
    simulated = True

    def __init__(self, researcher: Home, homes: Sequence[Home]) -> None:
        self._login, self._homes = topology.login(researcher.membership().card), homes

    def release(self, node: str, number: int) -> None:
        with closing(Site(next(home for home in self._homes if home.name == node))) as site:
            site.releases.decide(number, APPROVED, "the simulation")
            site.ring()

    def host(self, names: Sequence[str], directory: Path) -> None:
        for home, name in itertools.product(self._homes, reversed(names)):
            folder = RunFolder(home.path, self._login, name)
            if not folder.states.is_symlink():
                (directory / "simulated").mkdir(0o700, exist_ok=True)
                (kept := directory / "simulated" / home.name).mkdir(0o700, exist_ok=True)
                for state in folder.states.glob("*"):  # A run without a directory is hosted only when it is forked.
                    if not (kept / state.name).exists():  # A round that was given up has one under an earlier name too.
                        shutil.move(state, kept)
                shutil.rmtree(folder.states, ignore_errors=True)
                folder.path.mkdir(parents=True, exist_ok=True)
                folder.states.symlink_to(kept)


class Simulation(Federation):
    """`homes` has each node's home, in which an owner's commands can be tried."""

    def __init__(self, researcher: Home, link: Link, homes: Sequence[Home], stack: ExitStack) -> None:
        super().__init__(researcher, link, owners=_SimulatedOwners(researcher, homes))
        self.homes = {home.name: home.path for home in homes}
        self._stop_nodes = weakref.finalize(self, stack.pop_all().close)  # also when a script ends without closing

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._stop_nodes()


def _datasets(nodes: Nodes) -> dict[str, dict[str, Any]]:
    import pandas as pd

    if isinstance(nodes, str) or not isinstance(nodes, Mapping | Sequence) or not nodes:
        raise ConfigError('nodes must map each name to its data, as in {"lyon": "lyon.csv"}, or be a list of names.')
    found = {}
    for name in nodes:
        given = nodes[name] if isinstance(nodes, Mapping) else {}
        named = given if isinstance(given, Mapping) else {"data": given}
        if not all(isinstance(data, str | os.PathLike | pd.DataFrame | Query) for data in named.values()):
            raise ConfigError(f"The data of {name} must be a path, a DataFrame or a Query, or a dict of those.")
        found[name] = {key: Path(data) if isinstance(data, str | os.PathLike) else data for key, data in named.items()}
    return found
