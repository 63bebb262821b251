"""Aux variables at the researcher: one way down to the nodes and one way up, for any optimizer module that has some."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from fedmq.researcher.training.run_directory import RunDirectory
from fedmq.researcher.training.secure_rounds import Total
from fedmq.shared.errors import RoundError
from fedmq.shared.optim.aux_variables import SCAFFOLD
from fedmq.shared.serde import bundle, checksums
from fedmq.shared.serde.messages import AuxVariable
from fedmq.shared.serde.tensors import whole


class AuxServer(Protocol):
    """The server's half of a module. What it stores for a round counts only once that round is committed."""

    def outgoing(self) -> Mapping[str, Any]:
        """What every node is told in the next round."""

    def check(self, node: str, sent: Any) -> None:
        """Raises if what the node has sent is unsound."""

    def accept(self, round: int, sent: Mapping[str, Any]) -> None:
        """What each node has `sent`."""

    def accept_total(self, round: int, total: Total) -> None:
        """The same under secure aggregation."""

    def replied(self) -> Mapping[str, Mapping[str, object]]:
        """What each node has said last, by its module. Under secure aggregation there is one "overall"."""

    def files(self, round: int) -> set[Path]:
        """Those with its state after that round."""


class Aux:
    """`servers` are by the names that the nodes know them by."""

    def __init__(self, directory: RunDirectory, servers: Mapping[str, AuxServer]) -> None:
        self._directory, self._servers = directory, servers

    def outgoing(self, round: int) -> Path | None:
        """Once written it stands, so that a restart makes the same request. One that is damaged is made again."""
        path = self._directory.file(round, "aux")
        if self._servers and not checksums.is_whole(path):
            bundle.save(path, [AuxVariable(name, "state", server.outgoing()) for name, server in self._servers.items()])
        return path if self._servers else None

    def check(self, node: str, sent: object) -> None:
        for name, server in self._servers.items():
            if not isinstance(sent, dict) or name not in sent:
                raise RoundError(f"Its reply lacks its aux variables for {name}.", node=node)
            server.check(node, sent[name])

    def accept(self, round: int, sent: Mapping[str, Any]) -> None:
        for name, server in self._servers.items():
            server.accept(round, {node: own[name] for node, own in sent.items()})

    def accept_total(self, round: int, total: Total) -> None:
        for server in self._servers.values():
            server.accept_total(round, total)

    def replied(self) -> dict[str, dict[str, object]]:
        found: dict[str, dict[str, object]] = {}
        for server in self._servers.values():
            for node, own in server.replied().items():
                found.setdefault(node, {}).update(own)
        return found

    def kept(self) -> dict[str, object]:
        """What a server keeps beside its optimizer's state: Scaffold's global variate."""
        scaffold = self._servers.get(SCAFFOLD)
        return {SCAFFOLD: {name: whole(part) for name, part in scaffold.outgoing().items()}} if scaffold else {}

    def files(self, round: int) -> set[Path]:
        return {path for server in self._servers.values() for path in server.files(round)}
