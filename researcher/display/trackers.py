"""Sending each round's report to TensorBoard or MLflow. Give one to `Experiment.run(log=...)`."""

import math
import re
import time
from pathlib import Path

from fedmq.researcher.training.reports import Report
from fedmq.shared.extras import require_extra
from fedmq.shared.trust.home import PathLike


def _scalars(report: Report) -> dict[str, float]:
    """A report's finite numbers, by the names under which they are logged."""
    figures = {
        "loss": report.loss,
        "seconds": report.seconds,
        "bytes_up": report.bytes_up,
        "bytes_down": report.bytes_down,
    }
    figures |= {f"validation/{name}": value for name, value in report.metrics.items()}
    figures |= {f"node_loss/{node}": value for node, value in report.node_losses.items()}
    finite = {name: float(value) for name, value in figures.items() if math.isfinite(value)}
    return finite | {"nodes": len(report.nodes)}


class TensorBoard:
    """Writes each round's report as TensorBoard scalars, into `directory`. It needs the `tensorboard` extra.

    The scalars are `loss`, `seconds`, `bytes_up`, `bytes_down`, `nodes`, `validation/METRIC` and `node_loss/NODE`.

    Example:
        experiment.run(rounds=20, log=[fedmq.TensorBoard("logs/heart")])
    """

    def __init__(self, directory: PathLike) -> None:
        self._summary = require_extra("tensorboard.summary", "tensorboard", "TensorBoard logging")
        self._writer = self._summary.Writer(str(Path(directory).expanduser()))

    def __call__(self, report: Report) -> None:
        """Log one round."""
        for name, value in _scalars(report).items():
            self._writer.add_scalar(name, value, report.round)
        self._writer.flush()


class MLflow:
    """Logs each round's report as the metrics of an MLflow run. It needs the `mlflow` extra.

    The metrics are `loss`, `seconds`, `bytes_up`, `bytes_down`, `nodes`, `validation/METRIC` and `node_loss/NODE`.

    Args:
        name: The MLflow run's name. If a run has it already, that run is continued.
        experiment: The MLflow experiment that holds the run. It is made if it does not exist.
        tracking_uri: Where MLflow keeps its runs. The default is MLflow's own.

    Example:
        experiment.run(rounds=20, log=[fedmq.MLflow("heart")])
    """

    def __init__(self, name: str, experiment: str = "fedmq", tracking_uri: str | None = None) -> None:
        self._mlflow = require_extra("mlflow", "mlflow", "MLflow logging")
        self._client = client = self._mlflow.MlflowClient(tracking_uri)
        found = client.get_experiment_by_name(experiment)
        experiment_id = found.experiment_id if found else client.create_experiment(experiment)
        namesakes = [run for run in client.search_runs([experiment_id]) if run.info.run_name == name]
        run = namesakes[0] if namesakes else client.create_run(experiment_id, run_name=name)
        self._run = run.info.run_id

    def __call__(self, report: Report) -> None:
        """Log one round."""
        now = int(1000 * time.time())
        scalars = {re.sub(r"[^\w\-. /]", "_", key): value for key, value in _scalars(report).items()}
        metrics = [self._mlflow.entities.Metric(key, value, now, report.round) for key, value in scalars.items()]
        self._client.log_batch(self._run, metrics)
        self._client.set_terminated(self._run)  # Any round may be the last, as the script may be killed.
