"""Sending each round's report to TensorBoard or MLflow. Give one to `Experiment.run(log=...)`."""

import hashlib
import math
import re
import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections import deque
from pathlib import Path
from typing import Any

from fedmq.researcher.training.reports import Report
from fedmq.shared.extras import require_extra
from fedmq.shared.trust.home import PathLike

_WAIT_SECONDS = 20  # for one attempt. While that lasts longer, the run goes on without waiting.
_LONGEST_NAME = 200


class _Tracker(ABC):
    """Reports are sent from a thread, since a client may retry for minutes. Those that fail go with the next."""

    def __init__(self) -> None:
        self._unsent: deque[Report] = deque()
        self._sender: threading.Thread | None = None
        self._lock, self._trouble, self._is_behind = threading.Lock(), "", False

    def __call__(self, report: Report) -> None:
        """Log one round. If that fails, it warns once, and tries again with the next."""
        with self._lock:
            self._unsent.append(report)
            if is_idle := self._sender is None:
                self._sender = threading.Thread(target=self._send_all, name="fedmq-tracker", daemon=True)
                self._sender.start()
            sender = self._sender
        if is_idle:
            sender.join(_WAIT_SECONDS)
        if self._unsent and not self._is_behind:
            cause = self._trouble or "it does not answer"
            message = (
                f"{type(self).__name__} lacks round {report.round} ({cause}). The run goes on, and will try again."
            )
            warnings.warn(message, stacklevel=2)
        self._is_behind = bool(self._unsent)

    def _send_all(self) -> None:
        self._trouble = ""
        while True:
            with self._lock:
                if self._trouble or not self._unsent:
                    self._sender = None
                    return
            try:
                self._send(self._unsent[0])
                self._unsent.popleft()
            except Exception as error:
                self._trouble = f"{type(error).__name__}: {error}"[:300]

    @abstractmethod
    def _send(self, report: Report) -> None: ...


def _accepted(name: str) -> str:
    """A name that every tracker takes. One that had to change ends in its hash, so that it meets no other."""
    parts = [re.sub(r"[^\w\-. ]|^\.*$", "_", part) for part in name.split("/")]
    safe = "/".join(parts)[:_LONGEST_NAME]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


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
    finite = {_accepted(name): float(value) for name, value in figures.items() if math.isfinite(value)}
    return finite | {"nodes": len(report.nodes)}


class TensorBoard(_Tracker):
    """Writes each round's report as TensorBoard scalars, into `directory`. It needs the `tensorboard` extra.

    The scalars are `loss`, `seconds`, `bytes_up`, `bytes_down`, `nodes`, `validation/METRIC` and `node_loss/NODE`.

    Example:
        experiment.run(rounds=20, log=[fedmq.TensorBoard("logs/heart")])
    """

    def __init__(self, directory: PathLike) -> None:
        super().__init__()
        self._summary = require_extra("tensorboard.summary", "tensorboard", "TensorBoard logging")
        self._directory = Path(directory).expanduser().absolute()
        self._writer: Any = None

    def _send(self, report: Report) -> None:
        self._writer = self._writer or self._summary.Writer(str(self._directory))
        for name, value in _scalars(report).items():
            self._writer.add_scalar(name, value, report.round)
        self._writer.flush()


class MLflow(_Tracker):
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
        super().__init__()
        self._mlflow = require_extra("mlflow", "mlflow", "MLflow logging")
        self._name, self._experiment = name, experiment
        self._uri = tracking_uri or self._mlflow.get_tracking_uri()
        self._client: Any = None
        self._run: str | None = None

    def _send(self, report: Report) -> None:
        self._client = self._client or self._mlflow.MlflowClient(self._uri)
        self._run = self._run or self._own_run()
        now = int(1000 * time.time())
        metrics = [self._mlflow.entities.Metric(*scalar, now, report.round) for scalar in _scalars(report).items()]
        self._client.log_batch(self._run, metrics)
        self._client.set_terminated(self._run)  # Any round may be the last, as the script may be killed.

    def _own_run(self) -> str:
        found = self._client.get_experiment_by_name(self._experiment)
        experiment_id = found.experiment_id if found else self._client.create_experiment(self._experiment)
        namesakes = [run for run in self._client.search_runs([experiment_id]) if run.info.run_name == self._name]
        run = namesakes[0] if namesakes else self._client.create_run(experiment_id, run_name=self._name)
        return run.info.run_id
