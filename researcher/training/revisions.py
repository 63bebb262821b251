"""Whether a dataset is still the one that a run has trained on. Its revision changes whenever its data does."""

from collections.abc import Mapping

from fedmq.researcher.training import lineage
from fedmq.researcher.training.manifest import UNKNOWN_REVISION, Manifest
from fedmq.researcher.training.run_directory import RunDirectory
from fedmq.shared.errors import NEW_DATA, DataError
from fedmq.shared.text import listed


def known(manifest: Manifest, directory: RunDirectory, node: str) -> tuple[int, ...]:
    """Those of a node's dataset that the run may go on with. Where it is empty, any will do."""
    record, told = directory.last_counted(node), manifest.accepted.get(node)
    if not record or told == UNKNOWN_REVISION:
        return ()
    ancestor = lineage.trained_by(manifest.lineage, record.report.round)
    if ancestor and ancestor.datasets.get(node) != manifest.datasets.get(node):
        return ()
    return tuple(sorted({record.revisions[node], told or record.revisions[node]}))


def accepted(manifest: Manifest, directory: RunDirectory, now: Mapping[str, int], may_change: bool) -> dict[str, int]:
    """The manifest's, once the run has seen these. Raises for a new one, unless the data `may_change`."""
    before = {node: known(manifest, directory, node) for node in now}
    changed = [node for node, revision in now.items() if before[node] and revision not in before[node]]
    if changed and not may_change:
        raise DataError(f"The data of {listed(changed)} has changed since this run trained on it. {NEW_DATA}")
    unknown = [node for node in now if manifest.accepted.get(node) == UNKNOWN_REVISION]
    return {**manifest.accepted, **{node: now[node] for node in (*changed, *unknown)}}
