"""What the nodes keep of a run that has stopped: the states to continue it from, or nothing once it is removed."""

import shutil
from collections.abc import Collection

from fedmq.researcher.client.channel import CLOSED
from fedmq.researcher.client.client import Client
from fedmq.researcher.client.open_runs import Settlement
from fedmq.researcher.training.run import Run
from fedmq.researcher.training.run_directory import RunDirectory
from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde.messages import Assignment, Request, Settle, Ticket

_IDLE_SECONDS = 5
_BYTES_A_SECOND = 1 << 20  # A run also stays open for as long as it would take to send its assets again.


def settlement(run: Run, others: Collection[NodeDataset], sent_once: int) -> Settlement:
    """`others` have only measured its models. `sent_once` is the size of its assets."""
    with run.lock:
        run.directory.refresh()
        return Settlement(settling(run, run.done, others), _IDLE_SECONDS + sent_once / _BYTES_A_SECOND)


def settling(run: Run, round: int, others: Collection[NodeDataset] = ()) -> Request:
    """Nothing more is wanted up to `round`. A node that is at work for a later `Buffered` round is left alone."""
    with run.lock:
        keep, working = run.rounds_to_keep(), run.directory.records[-1].open if run.done else {}
        datasets = {one.node: one for one in (*others, *run.datasets) if one.node not in working}
        assignments = {}
        for node, dataset in datasets.items():
            full = run.assignment(dataset, run.state_of(node), keep)
            assignments[node] = Assignment(full.dataset, base=full.base, keep=full.keep, base_run=full.base_run)
        return Request(Ticket(run.name, round, "settle"), 0, Settle(run.name, round), assignments=assignments)


def remove(client: Client | None, directory: RunDirectory, despite_forks: bool) -> None:
    """A simulation that has ended needs no `client`: what is left of its nodes is in the directory."""
    manifest = directory.manifest()
    if client and not manifest.is_of(client):
        raise ConfigError(f"This run is {manifest.researcher}'s, who alone can remove it from its nodes.")
    if directory.forked() and not despite_forks and not manifest.simulated:
        raise ConfigError(
            "This run has been forked, and a fork takes the nodes' state from it until each node has trained in the "
            "fork. If no fork needs that any more, pass despite_forks=True, or --despite-forks."
        )
    if client and client.closed:
        raise ConfigError(CLOSED)
    directory.lock()
    directory.mark_removed()
    shutil.rmtree(directory.path / "simulated", ignore_errors=True)
    if client:
        directory.refresh()
        counted = {node for record in directory.records for node in record.asked}
        client.runs.remove(manifest.names, manifest.datasets.keys(), counted)
