"""The worker that scores an owner's file with a delivered model. It can read that model and those rows."""

from collections.abc import Callable
from pathlib import Path

from fedmq.node.steps import Files
from fedmq.shared.data.table import Table
from fedmq.shared.models.loading import load
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Computed, Finished, Score, WorkerConfig


class ModelWorker:
    def __init__(self, config: WorkerConfig) -> None:
        assert config.path
        self._model, self._files = load(Path(config.path)), config.folders[0].path

    def run(self, job: Score, files: Files, progress: Callable[[int, int], None]) -> Finished:
        table = Table.from_tree(bundle.read(files["dataset"])).located(self._files)
        scores = self._model.scores(table)
        bundle.write(
            files["result"], {name: one.tolist() if one.dtype.kind == "U" else one for name, one in scores.items()}
        )
        return Finished(Computed(table.rows))
