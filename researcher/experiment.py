"""The researcher's handle on a run."""

import errno
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fedmq.researcher.cohort import Cohort
from fedmq.researcher.display import progress as displays
from fedmq.researcher.display.progress import Notices
from fedmq.researcher.federation import Federation
from fedmq.researcher.training import calls, reports, spending
from fedmq.researcher.training.aggregators import Aggregator, Mean
from fedmq.researcher.training.options import DP, Secure, TopK, as_secure
from fedmq.researcher.training.reports import Evaluation, Report
from fedmq.researcher.training.rounds import Rounds
from fedmq.researcher.training.run import Run
from fedmq.researcher.training.run_directory import RunDirectory
from fedmq.researcher.training.scaffold import uses_scaffold
from fedmq.researcher.training.schedules import Buffered, Schedule, Sync
from fedmq.researcher.training.settings import Settings, check_metrics
from fedmq.shared import checks
from fedmq.shared.errors import ConfigError, PlanError, RoundError
from fedmq.shared.optim.wrappers import is_pipeline
from fedmq.shared.plans import assets as asset_files
from fedmq.shared.plans import loading
from fedmq.shared.plans.plan import Plan, overrides
from fedmq.shared.serde.messages import Labels, plan_hash
from fedmq.shared.text import listed
from fedmq.shared.trust.home import PathLike
from fedmq.shared.weights import Weights

if TYPE_CHECKING:
    import pandas as pd

    from fedmq.researcher.analytics.preprocessor import Preprocessor

Logger = Callable[[Report], object]
_METRICS = 'Metrics are given by name, as in "auc" or ["auc", "f1"]'


class Experiment:
    """Train `plan` on `cohort`. A `directory` that holds the same experiment is continued.

    docs/reference.md describes each argument.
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
        server_optimizer: Any = None,
        scaffold: bool = False,
        schedule: Schedule = Sync(),  # noqa: B008
        holdout: float = 0.0,
        group: str | None = None,
        validate: str | Sequence[str] = (),
        keep_best: str | None = None,
        weights: Any = None,
        assets: Mapping[str, PathLike] | None = None,
        preprocess: "Preprocessor | None" = None,
        secure: bool | Secure = False,
        dp: DP | None = None,
        compression: str | TopK | None = None,
        seed: int = 0,
    ) -> None:
        _check_plan(plan)
        _check_cohort(cohort)
        if is_pipeline(server_optimizer):
            from fedmq.shared.optim.pipeline import as_optimizer

            server_optimizer = as_optimizer(server_optimizer)
        settings = Settings(
            epochs=1 if epochs is None and steps is None else epochs,
            steps=steps,
            batch_size=batch_size,
            aggregator=aggregator,
            server_optimizer=server_optimizer,
            scaffold=scaffold,
            schedule=schedule,
            holdout=holdout,
            group=group,
            validate=checks.words(validate or (), _METRICS),
            keep_best=keep_best,
            seed=seed,
            preprocess=preprocess,
            secure=as_secure(secure),
            dp=dp,
            compression=compression,
        )
        check_metrics(settings.validated, plan)
        if isinstance(schedule, Buffered) and getattr(plan, "local_parameters", None):
            raise ConfigError(
                "Buffered cannot be used with local_parameters: a node's layers have no one round to be of."
            )
        _warn_of_preprocessing(settings, source := plan.source())
        run = Run(RunDirectory(directory), plan, source, settings)
        with _disk_errors(run.directory.path):
            run.open(cohort, weights, asset_files.gather(assets or {}))
            self._attach(run, cohort._federation)

    @classmethod
    def resume(
        cls,
        directory: PathLike,
        federation: Federation,
        *,
        cohort: Cohort | None = None,
        aggregator: Aggregator | None = None,
    ) -> Self:
        """Continue a run without its script, on its own cohort or on another. This runs the directory's plan.py."""
        if cohort is not None:
            _check_cohort(cohort)
        stored = RunDirectory(directory)
        manifest = stored.manifest()
        if not manifest.get("complete"):
            raise ConfigError(f"The run in {stored.path} was interrupted while it was created. Run its script again.")
        source, experiment = (stored.path / "plan.py").read_bytes().decode(), manifest["experiment"]
        if plan_hash(source) != experiment["plan"]:
            raise ConfigError(f"{stored.path / 'plan.py'} was changed, so it is no longer the plan of this run.")
        plan = loading.load(source, experiment["fields"])
        run, resumed = Run(stored, plan, source, Settings.restore(experiment["settings"], aggregator)), cls.__new__(cls)
        with _disk_errors(stored.path):
            run.reopen(cohort)
            resumed._attach(run, federation)
        return resumed

    def _attach(self, run: Run, federation: Federation) -> None:
        asked = run.settings.schedule._asks([entry.node for entry in run.entries], 1, 0)
        if run.settings.secure:
            run.settings.secure._among(len(asked))
        if run.settings.dp:
            _check_private(run)
        self._run, self._federation = run, federation
        self._requests = calls.Requests(federation, run)
        self._rounds = Rounds(run, self._requests, uses_scaffold(run))
        if not run.setup.labels and not run.needs_labels:
            run.begin(Labels())

    def __repr__(self) -> str:
        return f"<Experiment of {self._run.plan!r} on {len(self._run.entries)} nodes, after {self._run.done} rounds>"

    @property
    def directory(self) -> Path:
        return self._run.directory.path

    @property
    def history(self) -> "pd.DataFrame":
        """A row for each round, with a column for each metric of `validate`."""
        self._run.directory.refresh()
        return reports.as_frame([record.report for record in self._run.directory.records])

    @property
    def preprocess(self) -> "Preprocessor | None":
        """The run's own, fitted on the training rows unless it was given fitted."""
        if self._run.settings.preprocess and not self._run.preprocess:
            with self._working(Notices()):
                pass
        return self._run.preprocess

    def privacy_spent(self) -> dict[str, float]:
        """Each node's epsilon at the delta of `dp`, for this run's updates, also those that came too late to count.

        It covers the training rows. Metrics of held-out rows are exact, and outside it.
        """
        if not self._run.settings.dp:
            raise ConfigError("This experiment has no `dp`, so its updates have no bound on what they reveal.")
        self._run.directory.refresh()
        return spending.epsilons(self._run.settings.describe(), self._run.entries, self._run.directory.records)

    def run(self, rounds: int, *, progress: bool = True, log: Logger | Sequence[Logger] = ()) -> None:
        """Train until `rounds` are done in total, so running a script again is safe. `log` gets each new report."""
        checks.count("rounds", rounds, least=0)
        loggers: list[Any] = list(log) if isinstance(log, list | tuple) else [log]
        if not all(callable(logger) and not isinstance(logger, type) for logger in loggers):
            raise ConfigError(f"log takes fedmq.TensorBoard(...), fedmq.MLflow(...) or a function, not {log!r}.")
        self._run.refresh()
        if self._run.done < rounds:
            with closing(displays.display(self._run.done, rounds) if progress else Notices()) as display:
                for report in self._train(rounds, display, self._run.done):
                    for logger in loggers:
                        logger(report)

    def rounds(self, n: int) -> Iterator[Report]:
        """Like `run`, with a report after each round. Those already done come first, so a rerun breaks where it did."""
        checks.count("n", n, least=0)
        return self._train(n, Notices(), 0)

    def model(self, round: int | str = "last") -> Any:
        """A plain torch module in evaluation mode, or a fitted estimator. `round` may also be "best"."""
        if not self._run.setup.labels:
            with self._working(Notices()):
                pass
        self._run.directory.refresh()
        return self._run.model(self._run.resolve(round))

    def save(self, path: PathLike, round: int | str = "last") -> None:
        """Write the model in a form that loads without fedmq: safetensors or .pt, or for an estimator joblib."""
        if (file := Path(path).expanduser()).is_dir():
            raise ConfigError(f"{file} is a folder. Give the path of the file to write.")
        model = self.model(round)
        file.parent.mkdir(parents=True, exist_ok=True)
        self._run.framework.export(model, file)

    def plot(self) -> Any:
        """A matplotlib figure of the history: each node's loss, and the metrics of `validate`."""
        from fedmq.researcher.display import plots

        self._run.directory.refresh()
        return plots.progress([record.report for record in self._run.directory.records])

    def evaluate(
        self, *metrics: str | Sequence[str], on: Cohort | None = None, round: int | str = "last"
    ) -> Evaluation:
        """Measure the model on every row of the cohort `on`, else on the held-out rows. By default, its loss."""
        check_metrics(names := checks.words(metrics or "loss", _METRICS), self._run.plan)
        if on is None and not self._run.settings.holdout:
            raise ConfigError("There are no rows to evaluate on. Give the experiment a `holdout`, or pass `on=cohort`.")
        if on is not None and not (isinstance(on, Cohort) and on and on._federation is self._federation):
            raise ConfigError("`on` must be a cohort of this experiment's federation, with at least one dataset.")
        trained = {(entry.node, entry.dataset) for entry in self._run.entries}
        if self._run.settings.dp and any((entry.node, entry.dataset) in trained for entry in on or ()):
            raise ConfigError(
                "With `dp`, exact metrics of the training rows would be outside the run's epsilon. "
                "Give the experiment a `holdout` and leave out `on`, or evaluate on another dataset."
            )
        with self._working(Notices()):
            entries = self._run.entries if on is None else on
            result = self._requests.evaluation(names, entries, number := self._run.resolve(round), held_out=on is None)
            rows = {" where ".join([entry.dataset, *map(str, entry.where)]) for entry in on or ()}
            about = {"round": number, "on": listed(sorted(rows)) if rows else "the held-out rows"}
            self._run.directory.note_evaluation(about | vars(result))
            return result

    def gradients(self) -> dict[str, Weights]:
        """Each node's gradient at the current model, over its training rows, without a step."""
        if self._run.settings.dp:
            raise ConfigError("gradients() are exact, so they would be outside the epsilon of a run with `dp`.")
        with self._working(Notices()):
            return self._requests.gradients()

    def cancel(self) -> None:
        """Stop the work on every node. One that is offline drops it when it is back. The run can be continued."""
        calls.cancel(self._federation, self._run.directory)

    def _train(self, total: int, display: Notices, start: int) -> Iterator[Report]:
        new_attempt, began = True, time.time_ns()
        for number in range(start + 1, total + 1):
            if number > self._run.done:
                self._run.directory.require_not_cancelled(began)  # An `evaluate` in between is an attempt of its own.
                with self._working(display, new_attempt):
                    if new_attempt:
                        self._requests.asker().forget()
                    if number > self._run.done:
                        display.finished(self._rounds.next())
                new_attempt = False
            yield self._run.directory.records[number - 1].report

    @contextmanager
    def _working(self, display: Notices, new_attempt: bool = True) -> Iterator[None]:
        with _disk_errors(self.directory):
            self._run.refresh()
            self._requests.begin(display, new_attempt)
            if self._run.settings.preprocess and not self._run.preprocess:
                from fedmq.researcher.analytics.pool import Pool

                self._run.fit_preprocessor(Pool(self._run.entries, self._requests.statistic))
            if not self._run.setup.labels:
                self._run.begin(self._requests.labels())
            yield


def _check_plan(plan: Plan) -> None:
    if not isinstance(plan, Plan):
        hint = f" Call it: {plan.__name__}()." if isinstance(plan, type) else ""
        raise PlanError(f"The plan must be an instance of a TorchPlan or a SklearnPlan, not {plan!r}.{hint}")
    needed = ["model", "data", *["loss"] * (plan.framework == "torch" and not overrides(plan, "step"))]
    if lacking := [hook for hook in needed if not overrides(plan, hook)]:
        raise PlanError(f"{type(plan).__name__} must define {' and '.join(lacking)}.")
    if callable(getattr(plan, "optimiser", None)) and not overrides(plan, "optimizer"):
        raise PlanError(f"{type(plan).__name__}.optimiser would never be called. The hook is spelled `optimizer`.")


def _check_cohort(cohort: Cohort) -> None:
    if not isinstance(cohort, Cohort):
        raise ConfigError(f"The cohort must be the result of federation.search(), not {type(cohort).__name__}.")


def _check_private(run: Run) -> None:
    """Nodes refuse these too, but perhaps only after a round has been charged."""
    settings = run.settings
    if any(entry.where for entry in run.entries):
        raise ConfigError("`dp` needs a public number of rows, which `where` would make depend on the data.")
    if settings.validated and (budgeted := [entry.node for entry in run.entries if entry._budgeted]):
        raise ConfigError(
            f"The dataset of {listed(budgeted)} has a privacy budget, so it gives no metrics. Leave out `validate` "
            "and `keep_best`, and evaluate on another dataset, with `evaluate(on=...)`."
        )
    if settings.preprocess and not run.preprocess and settings.preprocess._needs_rows:
        raise ConfigError(
            "With `dp`, a Preprocessor cannot be fitted on the training rows: their exact means would be outside "
            "the run's epsilon. Fit it beforehand, with `fit(cohort)` on a simulation or other data that may be "
            "public, or scale by constants in the plan's `data`."
        )
    if run.plan.framework == "torch":
        from fedmq.shared.privacy.dp.layers import require_suitable

        require_suitable(run.plan, run.framework.build(run.plan, settings.seed))  # type: ignore[arg-type]


def _warn_of_preprocessing(settings: Settings, source: str) -> None:
    if not (preprocess := settings.preprocess):
        return
    if preprocess.impute == "mean" and ".frame(" in source:
        advice = 'Name the features, as in impute={"age": "mean"}.'
        warnings.warn(f'impute="mean" also fills an outcome that the plan takes from frame(). {advice}', stacklevel=3)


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
