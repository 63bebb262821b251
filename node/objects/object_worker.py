"""A worker that keeps one researcher's objects: from files and bytes to the workspace, and back."""

import dataclasses
import secrets
from collections.abc import Callable, Mapping
from typing import BinaryIO

import torch

from fedmq.node.objects.rows import Rows
from fedmq.node.objects.workspace import Workspace
from fedmq.shared.data.table import Table
from fedmq.shared.errors import ProtocolError, require
from fedmq.shared.objects import trees
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import (
    Finished,
    ObjectCommand,
    ObjectMessage,
    Pull,
    Reference,
    Returned,
    Search,
    WorkerConfig,
)


class ObjectWorker:
    def __init__(self, config: WorkerConfig) -> None:
        torch.set_num_threads(config.threads)
        torch.manual_seed(secrets.randbits(63))  # Forked workers all start with the same generator.
        self._config = config
        self._workspace = Workspace(config.node, config.researcher, config.device)
        self._datasets: dict[str, Rows] = {}

    def run(
        self, command: ObjectCommand, files: Mapping[str, BinaryIO], progress: Callable[[int, int], None]
    ) -> Finished:
        for listing in command.datasets:
            if listing.name not in self._datasets:
                table = Table.from_tree(bundle.read(files[f"dataset {listing.name}"]))
                self._datasets[listing.name] = Rows(listing, table.located(self._config.folder_of(listing.name)))
        inline = command.remote.payload
        payload = bundle.read(files["payload"]) if "payload" in files else inline and bundle.deserialize(inline)
        if isinstance(command.remote.action, Pull):  # It is another node's reply, which must not get to say more.
            if not isinstance(payload, ObjectMessage):
                raise ProtocolError("The other node sent something other than an object.")
            payload = [
                dataclasses.replace(
                    payload, id=command.remote.action.id, object=trees.mapped(self._foreign, payload.object)
                )
            ]
        outcome = self._workspace.handle(
            command, payload, {one.name: self._datasets[one.name] for one in command.datasets}
        )
        listing_only = isinstance(command.remote.action, Search)  # The consumer joins several workers' findings.
        if (reply := bundle.serialize(outcome.tree) if listing_only else trees.inline(outcome.tree)) is None:
            bundle.write(files["result"], outcome.tree)
        if outcome.withheld:
            bundle.write(files["result"], outcome.withheld)
        return Finished(Returned(reply, outcome.failure, outcome.disclosure, outcome.outdated))

    def _foreign(self, leaf: object) -> object:
        ours = isinstance(leaf, Reference) and leaf.location == self._workspace.node
        require(not ours, "An object from another node points to one of this node's.")
        return leaf
