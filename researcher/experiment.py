"""The researcher's handle on a run."""

import copy
import errno
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fedmq.researcher.client.client import Client
from fedmq.researcher.cohort import Cohort
from fedmq.researcher.display.progress import Display, display
from fedmq.researcher.federation import Federation
from fedmq.researcher.training import calls, reports, spending
from fedmq.researcher.training.aggregators import Aggregator, Mean
from fedmq.researcher.training.calls import Attempt, RunCalls
from fedmq.researcher.training.checks import check_plan, check_preprocessing, check_private, check_training
from fedmq.researcher.training.options import DP, Secure, TopK, as_secure, threshold_among
from fedmq.researcher.training.pairing import paired
from fedmq.researcher.training.reports import Report
from fedmq.researcher.training.rounds import Rounds
from fedmq.researcher.training.run import Run
from fedmq.researcher.training.run_directory import RunDirectory
from fedmq.researcher.training.schedules import Buffered, Schedule, Sync
from fedmq.researcher.training.settings import Settings, check_metrics
from fedmq.shared import checks
from fedmq.shared.algorithms.evaluation import Evaluation
from fedmq.shared.data.schema import require_none_absent
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import ConfigError, RoundError
from fedmq.shared.optim.wrappers import is_pipeline
from fedmq.shared.plans import assets as asset_files
from fedmq.shared.plans import loading
from fedmq.shared.plans.plan import Plan
from fedmq.shared.serde.messages import Labels, plan_hash
from fedmq.shared.text import listed
from fedmq.shared.trust.home import PathLike
from fedmq.shared.weights import Weights

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from fedmq.shared.algorithms.preprocessor import Preprocessor
    from fedmq.shared.optim.pipeline import Optimizer

Logger = Callable[[Report], object]
_METRICS = 'Metrics are given by name, as in "auc" or ["auc", "f1"]'


class Experiment:
    """A run that trains `plan` on `cohort`. A `directory` that holds the same experiment is continued.

        experiment = fedmq.Experiment(Screening(), cohort, "runs/screening", holdout=0.2, keep_best="auc")
        experiment.run(rounds=20)
        print(experiment.evaluate("accuracy", "auc", round="best"))

    - In a round, each node trains for `epochs` (default 1) or `steps`, in batches of `batch_size`. A step may
      `accumulate` several batches, have its gradient cut to `clip_norm`, and run in the `precision` "bf16" or "fp16".
    - `aggregator`, `server_optimizer` and `scaffold` say how the updates become the next model, and `schedule` which
      nodes a round waits for.
    - `holdout` is the share of patients, or of the values of `group`, that is kept for evaluation. `validate` names
      metrics to measure on it after each round, and `keep_best` the one that picks the best round, with + or - before
      one of the plan's own. `positive` is the label that counts as positive in recall and its like.
    - `weights` is a model to start from, `assets` are files for the plan, and `preprocess` is a `Preprocessor`.
    - `secure` hides each node's update in a secure sum, `dp` adds differential privacy, and `compression` shrinks
      what nodes send.
    """

    def __init__(
        self,
        plan: Plan,
        cohort: Cohort,
        directory: PathLike | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int | None = 32,
        aggregator: Aggregator = Mean(),  # noqa: B008
        server_optimizer: "Optimizer | None" = None,
        scaffold: bool = False,
        schedule: Schedule = Sync(),  # noqa: B008
        holdout: float = 0.0,
        group: str | None = None,
        validate: str | Sequence[str] = (),
        keep_best: str | None = None,
        weights: object = None,
        assets: Mapping[str, PathLike] | None = None,
        preprocess: "Preprocessor | None" = None,
        secure: bool | Secure = False,
        dp: DP | None = None,
        compression: str | TopK | None = None,
        seed: int = 0,
        positive: Label | None = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        precision: str | None = None,
    ) -> None:
        check_plan(plan)
        _check_cohort(cohort)
        settings = Settings(
            epochs=1 if epochs is None and steps is None else epochs,
            steps=steps,
            batch_size=batch_size,
            aggregator=copy.deepcopy(aggregator),
            server_optimizer=_own_copy(server_optimizer),
            scaffold=scaffold,
            schedule=schedule,
            holdout=holdout,
            group=group,
            validate=checks.words(validate or (), _METRICS),
            keep_best=keep_best,
            seed=seed,
            preprocess=copy.deepcopy(preprocess),
            secure=as_secure(secure),
            dp=dp,
            compression=compression,
            positive=_plain(positive),
            accumulate=accumulate,
            clip_norm=clip_norm,
            precision=precision,
        )
        check_metrics(settings.validated, plan)
        if isinstance(schedule, Buffered) and getattr(plan, "local_parameters", None):
            raise ConfigError(
                "Buffered cannot be combined with local_parameters. Use Sync(quorum=...), or share all the layers."
            )
        check_training(plan, settings)
        check_preprocessing(settings, source := plan.source())
        run = Run(RunDirectory(directory), plan, source, settings)
        with _disk_errors(run.directory.path):
            run.open(cohort.client, cohort, cohort.absent, weights, asset_files.gather(assets or {}))
            self._attach(run, cohort.client)

    @classmethod
    def resume(
        cls,
        directory: PathLike,
        federation: Federation,
        *,
        cohort: Cohort | None = None,
        aggregator: Aggregator | None = None,
        server_optimizer: "Optimizer | None" = None,
    ) -> Self:
        """Continue a run without its script, on its own cohort or on another. This runs the directory's plan.py.

        A run with an aggregator of your own must be given it again, and so must one whose `server_optimizer` has a
        plug-in that declearn cannot make from its name and its `get_config`.
        """
        if cohort is not None:
            _check_cohort(cohort)
        stored = RunDirectory(directory)
        manifest = stored.manifest()
        if not manifest.complete:
            raise ConfigError(f"The run in {stored.path} was interrupted while it was created. Run its script again.")
        source, experiment = (stored.path / "plan.py").read_bytes().decode(), manifest.experiment
        if plan_hash(source) != experiment.plan:
            raise ConfigError(f"{stored.path / 'plan.py'} was changed, so it is no longer the plan of this run.")
        plan = loading.load(source, experiment.fields)
        settings = Settings.restore(experiment.settings, copy.deepcopy(aggregator), _own_copy(server_optimizer))
        run = Run(stored, plan, source, settings)
        resumed: Self = cls.__new__(cls)
        with _disk_errors(stored.path):
            run.reopen(cohort, cohort.absent if cohort is not None else ())
            resumed._attach(run, federation.client)
        return resumed

    def _attach(self, run: Run, client: Client) -> None:
        asked = run.settings.schedule.asks([one.node for one in run.datasets], 1, 0)
        if run.settings.secure:
            threshold_among(run.settings.secure, len(asked))
        if run.settings.dp:
            check_private(run)
        self._run, self._client, self._calls = run, client, RunCalls(client, run)
        self._rounds = Rounds(run, self._calls, *paired(run))
        self._preparing, self._training = threading.Lock(), threading.Lock()
        if not run.setup.labels and not run.needs_labels:
            run.begin(Labels())

    def __repr__(self) -> str:
        return f"<Experiment of {self._run.plan!r} on {len(self._run.datasets)} nodes, after {self._run.done} rounds>"

    @property
    def directory(self) -> Path:
        """Where the run is stored. Without one of your choice, it goes when this object does."""
        return self._run.directory.path

    @property
    def history(self) -> "pd.DataFrame":
        """A row for each round, with a column for each metric of `validate`."""
        self._run.directory.refresh()
        return reports.as_frame([record.report for record in self._run.directory.records])

    @property
    def preprocess(self) -> "Preprocessor | None":
        """The run's own, fitted on the training rows unless it was given fitted."""
        if self._run.needs_preprocessor:
            self._prepare(Attempt())
        return self._run.preprocess

    def privacy_spent(self) -> dict[str, float]:
        """Each node's epsilon at the delta of `dp`, for this run's updates, also those that came too late to count.

        It covers the training rows. Metrics of held-out rows are exact, and outside it.
        """
        if not self._run.settings.dp:
            raise ConfigError("This experiment has no `dp`, so its updates have no bound on what they reveal.")
        self._run.directory.refresh()
        return spending.epsilons(self._run.settings.describe(), self._run.datasets, self._run.directory.records)

    def run(self, rounds: int, *, progress: bool = True, log: Logger | Sequence[Logger] = ()) -> None:
        """Train until `rounds` are done in total, so running a script again is safe.

        `progress` shows a live table. `log` gets each new report: a function, `TensorBoard`, `MLflow`, or a list.
        """
        checks.count("rounds", rounds, least=0)
        loggers: list[Any] = list(log) if isinstance(log, list | tuple) else [log]
        if not all(callable(logger) and not isinstance(logger, type) for logger in loggers):
            raise ConfigError(f"log takes fedmq.TensorBoard(...), fedmq.MLflow(...) or a function, not {log!r}.")
        self._run.refresh()
        if self._run.done < rounds:
            with closing(display(self._run.done, rounds) if progress else Display()) as shown:
                for report in self._train(rounds, shown, self._run.done):
                    for logger in loggers:
                        logger(report)

    def rounds(self, n: int) -> Iterator[Report]:
        """Like `run`, with a report after each round. Those already done come first, so a rerun breaks where it did."""
        checks.count("n", n, least=0)
        return self._train(n, Display(), 0)

    def model(self, round: int | str = "last") -> Any:
        """A plain torch module in evaluation mode, or a fitted estimator. `round` may also be "best"."""
        if not self._run.setup.labels:
            self._prepare(Attempt())
        self._run.directory.refresh()
        with self._run.pinned(round) as number:
            return self._run.model(number)

    def save(self, path: PathLike, round: int | str = "last") -> None:
        """Write the model in a form that loads without fedmq: safetensors or .pt, or for an estimator joblib."""
        if (file := Path(path).expanduser()).is_dir():
            raise ConfigError(f"{file} is a folder. Give the path of the file to write.")
        model = self.model(round)
        file.parent.mkdir(parents=True, exist_ok=True)
        self._run.framework.export(model, file)

    def plot(self) -> "Figure":
        """A matplotlib figure of the history: each node's loss, and the metrics of `validate`."""
        from fedmq.researcher.display import plots

        self._run.directory.refresh()
        return plots.progress([record.report for record in self._run.directory.records])

    def evaluate(
        self,
        *metrics: str | Sequence[str],
        on: Cohort | None = None,
        round: int | str = "last",
        positive: Label | None = None,
    ) -> Evaluation:
        """Measure the model on the held-out rows, or on every row of the cohort `on`. By default, its loss.

        The metrics are loss, accuracy, precision, recall, specificity, f1, auc, average_precision, mse, mae, r2 and the
        plan's own. `round` may also be "best". `positive` is the label that counts as positive, if it is not that of
        the experiment. Where a site has too few patients for figures of its own, the result is a secure total.

            experiment.evaluate("recall", "auc", on=federation.search("test"), positive="case")
        """
        run = self._run
        check_metrics(names := checks.words(metrics or "loss", _METRICS), run.plan)
        if on is not None:
            self._check_other_cohort(on)
        elif not run.settings.holdout:
            raise ConfigError("There are no rows to evaluate on. Give the experiment a `holdout`, or pass `on=cohort`.")
        self._prepare(attempt := Attempt())
        with _disk_errors(self.directory), run.pinned(round) as number:
            label = run.settings.positive if positive is None else _plain(positive)
            result = self._calls.evaluation(attempt, names, on, number, label)
            rows = {one.described for one in on or ()}
            about = {"round": number, "on": listed(sorted(rows)) if rows else "the held-out rows"}
            run.directory.note_evaluation(about | vars(result))
            return result

    def gradients(self) -> dict[str, Weights]:
        """Each node's gradient at the current model, over its training rows, without a step."""
        if self._run.settings.dp:
            raise ConfigError("gradients() are exact, so they would be outside the epsilon of a run with `dp`.")
        self._prepare(attempt := Attempt())
        with _disk_errors(self.directory), self._run.pinned("last") as number:
            return self._calls.gradients(attempt, number)

    def cancel(self) -> None:
        """Stop the work on every node. One that is offline drops it when it is back. The run can be continued."""
        calls.cancel(self._client, self._run.directory)

    def _check_other_cohort(self, on: Cohort) -> None:
        if not (isinstance(on, Cohort) and (on or on.absent) and on.client is self._client):
            raise ConfigError("`on` must be a cohort of this experiment's federation, with at least one dataset.")
        require_none_absent(on.absent)
        trained = {(one.node, one.dataset) for one in self._run.datasets}
        if self._run.settings.dp and any((one.node, one.dataset) in trained for one in on):
            raise ConfigError(
                "With `dp`, exact metrics of the training rows would be outside the run's epsilon. "
                "Give the experiment a `holdout` and leave out `on`, or evaluate on another dataset."
            )

    def _train(self, total: int, shown: Display, start: int) -> Iterator[Report]:
        attempt, is_first = Attempt(shown), True
        for number in range(start + 1, total + 1):
            if number > self._run.done:
                self._run.directory.require_not_cancelled(attempt.number)
                self._prepare(attempt)
                with self._training, _disk_errors(self.directory):
                    if is_first:
                        check_training(self._run.plan, self._run.settings)
                        self._calls.channel.forget()
                    if number > self._run.done:
                        shown.finished(self._rounds.next(attempt))
                is_first = False
            yield self._run.directory.records[number - 1].report

    def _prepare(self, attempt: Attempt) -> None:
        """Catch up with the directory, and have the nodes agree on all that round 0 depends on."""
        run = self._run
        check_preprocessing(run.settings, run.setup.source)
        with _disk_errors(self.directory), self._preparing:
            run.refresh()
            if not run.directory.temporary:
                self._client.owners.host(run.id, run.directory.path)
            if run.needs_preprocessor:
                run.fit_preprocessor(self._calls.training_rows(attempt))
            if not run.setup.labels:
                run.begin(self._calls.labels(attempt))


def _check_cohort(cohort: Cohort) -> None:
    if not isinstance(cohort, Cohort):
        raise ConfigError(f"The cohort must be the result of federation.search(), not {type(cohort).__name__}.")


def _own_copy(optimizer: "Optimizer | None") -> "Optimizer | None":
    if not is_pipeline(optimizer):
        return optimizer
    from fedmq.shared.optim.pipeline import as_optimizer, copied

    return copied(as_optimizer(optimizer))


def _plain(label: Label | None) -> Label | None:
    """A label from a NumPy array, such as `model.classes_`, as a plain one."""
    return label.item() if label is not None and hasattr(label, "item") else label


@contextmanager
def _disk_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"Cannot write to {directory}: {os.strerror(error.errno)}."
            raise RoundError(f"{message} Nothing is lost: make room, and run it again.") from error
        if error.filename and (
            Path(error.filename).is_relative_to(directory) or directory.is_relative_to(error.filename)
        ):
            raise ConfigError(f"Cannot use the run directory: {error}.") from error
        raise
