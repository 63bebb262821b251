"""Aux variables at the researcher: one way down to the nodes and one way up, for any optimizer module that has some."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from fedmq.researcher.training.aggregation import checked
from fedmq.researcher.training.run import Run
from fedmq.researcher.training.secure_rounds import Total
from fedmq.shared.errors import RoundError
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import AuxVariable
from fedmq.shared.serde.tensors import Array, Blocks
from fedmq.shared.weights import OneAtATime, Weights


class AuxServer(Protocol):
    """The server's half of a module. What it stores for a round counts only once that round is committed."""

    def outgoing(self) -> Mapping[str, Array | Blocks]:
        """What every node is told in the next round."""

    def accept(self, node: str, round: int, sent: Weights) -> None: ...

    def accept_mean(self, round: int, rows: Mapping[str, int], mean: Mapping[str, Array]) -> None:
        """Under secure aggregation: the flat, weighted mean of what the nodes with these `rows` sent."""

    def files(self) -> set[Path]:
        """Those that it still needs."""


class Aux:
    """`servers` has a run's modules by name. Each of their variables has an array for each trainable weight."""

    def __init__(self, run: Run, servers: Mapping[str, AuxServer]) -> None:
        self._run, self._servers = run, servers

    def outgoing(self, round: int) -> Path | None:
        """Once written it stands, so that a restart makes the same request."""
        path = self._run.directory.file(round, "aux")
        if self._servers and not path.exists():
            bundle.save(path, [AuxVariable(name, "state", server.outgoing()) for name, server in self._servers.items()])
        return path if self._servers else None

    def accept(self, node: str, round: int, sent: object) -> None:
        for name, server in self._servers.items():
            if not isinstance(sent, dict) or name not in sent:
                raise RoundError(f"Its reply lacks its aux variables for {name}.", node=node)
            server.accept(node, round, checked(node, f"{name} variables", sent[name], self._run.zero_gradients()))

    def accept_total(self, round: int, total: Total) -> None:
        for name, server in self._servers.items():
            mean = OneAtATime(self._run.trainable, lambda key, name=name: total.sums[f"aux/{name}/{key}"])  # type: ignore[misc]
            server.accept_mean(round, total.rows, mean)

    def files(self) -> set[Path]:
        return {path for server in self._servers.values() for path in server.files()}
