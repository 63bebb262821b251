"""Sending each round's report to TensorBoard or MLflow. Give one to `Experiment.run(log=...)`."""

import math
import re
import time
from pathlib import Path

from fedmq.researcher.training.reports import Report
from fedmq.shared.extras import require_extra
from fedmq.shared.trust.home import PathLike


def _scalars(report: Report) -> dict[str, float]:
    figures = {key: vars(report)[key] for key in ("loss", "seconds", "bytes_up", "bytes_down")}
    figures |= {f"validation/{name}": value for name, value in report.metrics.items()}
    figures |= {f"node_loss/{node}": value for node, value in report.node_losses.items()}
    return {name: float(value) for name, value in figures.items() if math.isfinite(value)} | {
        "nodes": len(report.nodes)
    }


class TensorBoard:
    def __init__(self, directory: PathLike) -> None:
        self._summary = require_extra("tensorboard.summary", "tensorboard", "TensorBoard logging")
        self._writer = self._summary.Writer(str(Path(directory).expanduser()))

    def __call__(self, report: Report) -> None:
        for name, value in _scalars(report).items():
            self._writer.add_scalar(name, value, report.round)
        self._writer.flush()


class MLflow:
    """A run of this `name` in the `experiment` is continued, so that a script which is run again makes no second."""

    def __init__(self, name: str, experiment: str = "fedmq", tracking_uri: str | None = None) -> None:
        self._mlflow = require_extra("mlflow", "mlflow", "MLflow logging")
        self._client = client = self._mlflow.MlflowClient(tracking_uri)
        found = client.get_experiment_by_name(experiment)
        parent = found.experiment_id if found else client.create_experiment(experiment)
        namesakes = [run for run in client.search_runs([parent]) if run.info.run_name == name]
        self._run = (namesakes[0] if namesakes else client.create_run(parent, run_name=name)).info.run_id

    def __call__(self, report: Report) -> None:
        now = int(1000 * time.time())
        scalars = {re.sub(r"[^\w\-. /]", "_", key): value for key, value in _scalars(report).items()}
        metrics = [self._mlflow.entities.Metric(key, value, now, report.round) for key, value in scalars.items()]
        self._client.log_batch(self._run, metrics)
        self._client.set_terminated(self._run)  # Any round may be the last, as the script may be killed.
