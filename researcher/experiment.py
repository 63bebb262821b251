"""The researcher's handle on a run."""

import copy
import inspect
import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fedmq.researcher.client.client import Client
from fedmq.researcher.client.notices import Notices
from fedmq.researcher.cohort import Cohort, require_none_lost
from fedmq.researcher.display.progress import Display, display
from fedmq.researcher.federation import Federation
from fedmq.researcher.training import calls, ending, forking, reports, spending
from fedmq.researcher.training.aggregators import Aggregator, Mean
from fedmq.researcher.training.calls import Attempt, RunCalls
from fedmq.researcher.training.checks import (
    check_cohort_size,
    check_experiment,
    check_plan,
    check_preprocessing,
    check_private,
    check_training,
    require_own,
    require_whole_model,
)
from fedmq.researcher.training.given import Given, assigned
from fedmq.researcher.training.options import DP, Secure, TopK
from fedmq.researcher.training.pairing import paired
from fedmq.researcher.training.reports import Report
from fedmq.researcher.training.rounds import Rounds
from fedmq.researcher.training.run import Run
from fedmq.researcher.training.run_directory import RunDirectory, disk_errors
from fedmq.researcher.training.schedules import Schedule, Sync
from fedmq.researcher.training.settings import METRICS_BY_NAME, Settings, check_metrics, own_copy, plain_label
from fedmq.shared import checks
from fedmq.shared.algorithms.evaluation import Evaluation
from fedmq.shared.data.schema import EMPTY, Names, require_none_absent
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.plans import assets as asset_files
from fedmq.shared.plans.plan import Plan
from fedmq.shared.serde.messages import Labels
from fedmq.shared.text import listed
from fedmq.shared.trust.home import PathLike
from fedmq.shared.weights import Weights

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from fedmq.researcher.models.trained import Trained
    from fedmq.shared.algorithms.preprocessor import Preprocessor
    from fedmq.shared.optim.pipeline import Optimizer

Logger = Callable[[Report], object]


class Experiment:
    """A run that trains `plan` on `cohort`. A `directory` that holds the same experiment is continued.

        experiment = fedmq.Experiment(Screening(), cohort, "runs/screening", holdout=0.2, keep_best="auc")
        experiment.run(rounds=20)
        print(experiment.evaluate("accuracy", "auc", round="best"))

    Without a `directory`, a simulated run goes when this object does, and any other is kept under `runs/` in your home.
    Only you can read a run's files.

    Args:
        epochs: A node's passes over its rows in a round. The default is one.
        steps: A node's steps in a round, in place of `epochs`. The loader carries on in the next round.
        batch_size: The rows in a batch. None is the whole dataset.
        aggregator: How the updates become one: `Mean`, `FedNova`, `Median`, `TrimmedMean`, `Krum`, or your own.
        server_optimizer: A `fedmq.optim.Optimizer` that steps from the aggregate, such as `FedAdam`.
        scaffold: Whether to correct the nodes' drift with Scaffold.
        schedule: Which nodes a round asks and waits for: `Sync`, `Buffered` or `Cyclic`. The `quorum` and `timeout` of
            `Sync` may change when a run is continued.
        holdout: The expected share of the patients that is kept for evaluation.
        group: The column whose groups stay on one side of the holdout. The default is the identifier.
        validate: The metrics to measure on the holdout after each round.
        keep_best: The metric that picks the best round. Less is better for loss, mse, mae, brier and "-name", and more
            for "+name". A metric of the plan's own needs its sign.
        weights: What to start from: a module, an estimator, a state dict, or the path of one.
        assets: `{name: path}` of files or folders that the plan reads. They are sent once.
        preprocess: A `Preprocessor`. Unless it is fitted already, it is fitted on the training rows.
        secure: True or `Secure(threshold)` hides each node's update in a secure sum. The threshold may change when a
            run is continued.
        dp: A `DP`, for differential privacy.
        compression: "bf16", "int8" or `TopK(fraction)`, to shrink what nodes send.
        seed: The seed of every random draw but those of `dp`.
        positive: Which of two labels is positive, for precision, recall, specificity, f1 and the ranks. The default is
            the larger number, or "yes".
        accumulate: The batches in one step of a `TorchPlan`.
        clip_norm: The largest norm of a step's gradient, in a `TorchPlan`.
        precision: "bf16" or "fp16", to train a `TorchPlan` under autocast.
        keep_every: Keeps every nth round, for the `round` of `model`, `evaluate`, `export`, `fork` and the like.
        accept_new_data: Whether the run goes on after a dataset has changed.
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
        keep_every: int | None = None,
        accept_new_data: bool = False,
    ) -> None:
        check_plan(plan)
        _check_cohort(cohort)
        settings = Settings.of(
            epochs=epochs,
            steps=steps,
            batch_size=batch_size,
            aggregator=aggregator,
            server_optimizer=server_optimizer,
            scaffold=scaffold,
            schedule=schedule,
            holdout=holdout,
            group=group,
            validate=validate,
            keep_best=keep_best,
            seed=seed,
            preprocess=preprocess,
            secure=secure,
            dp=dp,
            compression=compression,
            positive=positive,
            accumulate=accumulate,
            clip_norm=clip_norm,
            precision=precision,
            keep_every=keep_every,
        )
        check_experiment(plan, source := plan.source(), settings)
        client = cohort.client
        lasting = None if directory is not None or client.owners.simulated else _lasting_directory(plan, client)
        run = Run(RunDirectory(lasting or directory), plan, source, settings)
        run.accepts_new_data = accept_new_data
        with disk_errors(run.directory.path):
            _require_same_nodes(run.directory, cohort)
            run.open(client, cohort, cohort.absent, weights, asset_files.gather(assets or {}))
            self._attach(run, client, Given(plan=plan, aggregator=aggregator, server_optimizer=server_optimizer))
        if lasting:
            print(f"This run is kept in {lasting}. `fedmq.Experiment.resume` continues it.", file=sys.stderr)

    @classmethod
    def resume(
        cls,
        directory: PathLike,
        federation: Federation,
        *,
        cohort: Cohort | None = None,
        aggregator: Aggregator | None = None,
        server_optimizer: "Optimizer | None" = None,
        accept_new_data: bool = False,
    ) -> Self:
        """Continue a run without its script, on its own cohort or on another. This runs the directory's plan.py.

        A run with an aggregator of your own must be given it again, and so must one whose `server_optimizer` has a
        plug-in that declearn cannot make from its name and its `get_config`.
        """
        if cohort is not None:
            _check_cohort(cohort)
        own = partial(Settings.restore, aggregator=copy.deepcopy(aggregator), server=own_copy(server_optimizer))
        run = Run.stored_in(RunDirectory(directory), own)
        run.accepts_new_data = accept_new_data
        return cls._reopened(
            run, federation.client, cohort, Given(aggregator=aggregator, server_optimizer=server_optimizer)
        )

    def fork(
        self,
        directory: PathLike,
        round: int | str = "last",
        cohort: Cohort | None = None,
        *,
        plan: Plan | None = None,
        afresh: bool = False,
        accept_new_data: bool = False,
        **changes: Any,
    ) -> Self:
        """A new run in `directory` that goes on from `round`, with this one's history, preprocessor and server state.

            slower = experiment.fork("runs/slower", round="best", lr=0.001, epochs=2)
            slower.run(rounds=30)  # in all, with those before the fork

        `changes` are settings or the plan's fields. A `plan` takes the place of this one, and must have the same model.
        Each node keeps its optimizer's state and its local layers, or you are told why not. With `afresh`, none does.
        """
        if cohort is not None:
            _check_cohort(cohort, ready=True)
        if plan is not None:
            check_plan(plan)
        parent, client = self._run, self._client if cohort is None else cohort.client
        if not parent.setup.labels:
            self._prepare(self._attempt())
        parent.refresh()
        fork = forking.changed(parent, RunDirectory(directory), plan, changes)
        fork.accepts_new_data = accept_new_data or parent.accepts_new_data
        datasets = parent.datasets if cohort is None else cohort
        check_cohort_size(fork.settings, datasets)
        with disk_errors(fork.directory.path), parent.pinned(round) as number:
            forking.Forking(parent, number, fork, datasets, client, afresh).store()
        self._calls.keep_for_fork()
        given = Given(plan=plan, **{name: changes.get(name) for name in ("aggregator", "server_optimizer")})
        return self._reopened(fork, client, cohort, given)

    @classmethod
    def _reopened(cls, run: Run, client: Client, cohort: Cohort | None, given: Given) -> Self:
        experiment: Self = cls.__new__(cls)
        with disk_errors(run.directory.path):
            if cohort is not None:
                _require_same_nodes(run.directory, cohort)
            run.reopen(client, cohort, cohort.absent if cohort is not None else ())
            experiment._attach(run, client, given)
        return experiment

    def _attach(self, run: Run, client: Client, given: Given) -> None:
        check_cohort_size(run.settings, run.datasets)
        if run.settings.dp:
            check_private(run)
        self._run, self._client, self._calls = run, client, RunCalls(client, run)
        self._given, (self._aux, self._server) = given, paired(run)
        self._rounds = Rounds(run, self._calls, self._aux, self._server)
        self._preparing, self._training = threading.Lock(), threading.Lock()
        if not run.setup.labels and not run.needs_labels:
            run.begin(Labels())
        elif not run.setup.labels:
            run.measure_model()

    def __setattr__(self, name: str, value: object) -> None:
        is_setting = type(self) is Experiment or name in inspect.signature(Experiment).parameters
        if is_setting and not name.startswith("_"):
            raise assigned(f"{name} cannot be assigned", name)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<Experiment of {self._run.plan!r} on {len(self._run.datasets)} nodes, after {self._run.done} rounds>"

    @property
    def directory(self) -> Path:
        """Where the run is stored."""
        return self._run.directory.path

    @property
    def history(self) -> "pd.DataFrame":
        """A DataFrame of the rounds, with a column for each metric of `validate`. Its loss is `validation_loss`."""
        self._run.directory.refresh()
        return reports.as_frame([record.report for record in self._run.directory.records])

    @property
    def preprocess(self) -> "Preprocessor | None":
        """The run's preprocessor, fitted on the training rows unless it was given fitted."""
        if self._run.needs_preprocessor:
            self._prepare(self._attempt())
        return self._run.preprocess

    def privacy_spent(self) -> dict[str, float]:
        """Each node's epsilon at the delta of `dp`, for this run's updates, also those that came too late to count.

        It covers the training rows. Metrics of held-out rows are exact, and outside it.
        """
        if not self._run.settings.dp:
            raise ConfigError("This experiment has no `dp`, so its updates have no bound on what they reveal.")
        self._run.directory.refresh()
        return spending.epsilons(self._run.manifest, self._run.directory.records)

    def run(self, rounds: int, *, progress: bool = True, log: Logger | Sequence[Logger] = ()) -> None:
        """Train until `rounds` are done in total, so running a script again is safe.

        `progress` shows a live table. `log` gets each new report: a function, `TensorBoard`, `MLflow`, or a list.
        """
        checks.count("rounds", rounds, least=0)
        loggers: list[Any] = list(log) if isinstance(log, list | tuple) else [log]
        if not all(callable(logger) and not isinstance(logger, type) for logger in loggers):
            raise ConfigError(f"log takes fedmq.TensorBoard(...), fedmq.MLflow(...) or a function, not {log!r}.")
        self._run.refresh()
        with self._calls.in_use():
            if self._run.done >= rounds:
                return
            with closing(display(self._run.done, rounds) if progress else Display()) as shown:
                for report in self._train(rounds, shown, self._run.done):
                    for logger in loggers:
                        logger(report)

    def rounds(self, n: int) -> Iterator[Report]:
        """Like `run`, with a report after each round. Those already done come first, so a rerun breaks where it did.

        A report has `round`, `loss`, `node_losses`, `update_norms` (not with `secure`), `metrics`, `nodes`, `missing`,
        `reasons` (why each is missing), `seconds`, `bytes_up` and `bytes_down`.

            for report in experiment.rounds(50):
                if report.loss < 0.08:
                    break
        """
        checks.count("n", n, least=0)
        return self._train(n, Display(), 0)

    def model(self, round: int | str = "last") -> Any:
        """A plain torch module in evaluation mode, or a fitted estimator. It takes what the plan's `data` makes.

        `round` may also be "best", or the number of one that is kept.
        """
        with self._kept(round) as number:
            require_whole_model(self._run)
            return self._run.model(number)

    def shared_weights(self, round: int | str = "last") -> dict[str, Any]:
        """The model's state dict without its `local_parameters`, for `weights=` or `load_state_dict(strict=False)`."""
        with self._kept(round) as number:
            return self._run.framework.shared_state(self._run.plan, self._run.model(number))

    def save(self, path: PathLike, round: int | str = "last") -> None:
        """Write one file that loads without fedmq: a module's weights as safetensors or .pt, or an estimator by joblib.

        A path that ends in .pt or .pth is written by `torch.save`. With `preprocess`, the estimator is in a
        scikit-learn `Pipeline`, which takes raw rows. See also `export`.
        """
        if (file := Path(path).expanduser()).is_dir():
            raise ConfigError(f"{file} is a folder. Give the path of the file to write.")
        with self._kept(round) as number:
            model = self.model(number)
            if self._run.plan.framework == "sklearn" and number:
                from fedmq.researcher.models.pipeline import for_raw_rows

                model = for_raw_rows(self._trained(number))
        file.parent.mkdir(parents=True, exist_ok=True)
        self._run.framework.export(model, file)

    def export(self, directory: PathLike, round: int | str = "last", *, intended_use: str = "") -> None:
        """Write a folder that scores raw rows where fedmq is not installed, with a model card that says how.

        The card has what `validate` and `evaluate` have measured of this round, so evaluate first. In the folder,
        `predict.py` has `load(site=None)`, whose result has `predict(rows)`, `outputs(rows)` and `model`.

            experiment.export("risk", round="best", intended_use="Planning a trial in adults.")
        """
        with self._kept(round) as number:
            self._trained(number).export(Path(directory).expanduser(), intended_use)

    def deliver(
        self,
        name: str,
        round: int | str = "last",
        to: Cohort | Names | None = None,
        *,
        intended_use: str = "",
        timeout: float = 10,
    ) -> dict[str, str]:
        """Offer the model to the cohort's nodes, or `to` others, whose owners can then score their own patients.

            print(experiment.deliver("heart", round="best", intended_use="Triage of adults with chest pain."))

        It gives each node's status: "delivered", "pending" until its owner approves the plan, or "offline" if it has
        not answered within `timeout` seconds, and gets the model later. Delivering the same model again is safe.
        """
        from fedmq.researcher.models import delivery

        nodes = delivery.recipients(self._client, to, self._run.datasets)
        with self._kept(round) as number:
            self._calls.host()
            call = delivery.of_run(self._client, self._trained(number), name, intended_use, nodes)
            return delivery.deliver(self._client, call, timeout)

    def aux(self) -> dict[str, dict[str, Any]]:
        """Each node's latest aux variables, as `{node: {module: arrays}}`. A secure sum has only "overall".

        Scaffold's are each node's variate, by the names of the parameters.
        """
        with self._kept("last"), self._run.lock:
            return self._aux.replied()

    def server_state(self) -> dict[str, Any]:
        """What the server keeps, as `{module: arrays}`: its optimizer's moments, and Scaffold's global variate."""
        with self._kept("last"), self._run.lock:
            return (self._server.kept() if self._server else {}) | self._aux.kept()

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

        The `metrics` are built-in ones, such as accuracy, auc, brier, r2, dice and c_index, or the plan's own. `round`
        may also be "best". `positive` is the label that counts as positive, if it is not that of the experiment. Where
        a site has too few patients for figures of its own, the result is a secure total.

            experiment.evaluate("recall", "auc", on=federation.search("test"), positive="case")
        """
        run = self._run
        check_metrics(names := checks.words(metrics or "loss", METRICS_BY_NAME), run.plan)
        if on is not None:
            self._check_other_cohort(on)
        elif not run.settings.holdout:
            raise ConfigError("There are no rows to evaluate on. Give the experiment a `holdout`, or pass `on=cohort`.")
        self._prepare(attempt := self._attempt())
        with disk_errors(self.directory), self._calls.in_use(), run.pinned(round) as number:
            label = run.settings.positive if positive is None else plain_label(positive)
            result = self._calls.evaluation(attempt, names, on, number, label)
            about = {"round": number, "on": "the held-out rows" if on is None else self._described(on)}
            run.directory.note_evaluation(about | vars(result))
            return result

    def gradients(self) -> dict[str, Weights]:
        """Each node's gradient at the current model, as `{node: {parameter: array}}`. Not with `secure` or `dp`.

        It is over the training rows, in evaluation mode, and takes no step.
        """
        if self._run.settings.dp:
            raise ConfigError("gradients() are exact, so they would be outside the epsilon of a run with `dp`.")
        self._prepare(attempt := self._attempt())
        with disk_errors(self.directory), self._calls.in_use(), self._run.pinned("last") as number:
            return self._calls.gradients(attempt, number)

    def cancel(self) -> None:
        """Stop the work on every node. One that is offline drops it when it is back. The run can be continued."""
        calls.cancel(self._client, self._run.directory)

    def remove(self, *, despite_forks: bool = False) -> None:
        """Delete all that the nodes hold of this run, with their local layers. One that is offline does so later.

        The directory keeps its history and models, and can be forked. The run itself cannot be continued. A run that
        has been forked is removed only `despite_forks`, since a fork starts from the state that the nodes hold of it.
        """
        with disk_errors(self.directory):
            ending.remove(self._client, self._run.directory, despite_forks)

    @contextmanager
    def _kept(self, round: int | str) -> Iterator[int]:
        if not self._run.setup.labels:
            self._prepare(self._attempt())
        self._run.directory.refresh()
        with self._run.pinned(round) as number:
            yield number

    def _trained(self, round: int) -> "Trained":
        from fedmq.researcher.models.trained import Trained  # It needs pandas, which a run otherwise does without.

        return Trained(self._run, round)

    def _described(self, on: Cohort) -> str:
        data = f"{listed(sorted({one.described for one in on}))} at {listed(one.node for one in on)}"
        seen = any((one.node, one.dataset) in self._run.trained_on for one in on)
        return f"{data}, which training has drawn on" if seen else data

    def _check_other_cohort(self, on: Cohort) -> None:
        if not (isinstance(on, Cohort) and (on or on.absent) and on.client is self._client):
            raise ConfigError("`on` must be a cohort of this experiment's federation, with at least one dataset.")
        require_none_absent(on.absent)
        trained = self._run.trained_on
        if self._run.settings.dp and any((one.node, one.dataset) in trained for one in on):
            raise ConfigError(
                "With `dp`, exact metrics of the training rows would be outside the run's epsilon. "
                "Give the experiment a `holdout` and leave out `on`, or evaluate on another dataset."
            )

    def _train(self, total: int, shown: Display, start: int) -> Iterator[Report]:
        attempt, is_first = None, True
        for number in range(start + 1, total + 1):
            if number > self._run.done:
                attempt = attempt or self._attempt(shown)
                self._given.require_unchanged()
                self._run.directory.require_not_cancelled(attempt.number)
                self._prepare(attempt)
                with self._training, disk_errors(self.directory), self._calls.in_use():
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
        with disk_errors(self.directory), self._preparing:
            run.refresh()
            require_own(run)
            self._calls.host()
            if run.needs_preprocessor:
                with self._calls.in_use():
                    run.fit_preprocessor(self._calls.training_rows(attempt))
            if not run.setup.labels:
                with self._calls.in_use():
                    run.begin(self._calls.labels(attempt))

    def _attempt(self, shown: Display | None = None) -> Attempt:
        with disk_errors(self.directory):
            return Attempt(shown or Notices(), self._run.directory.next_attempt())


def _check_cohort(cohort: Cohort, ready: bool = False) -> None:
    if not isinstance(cohort, Cohort):
        raise ConfigError(f"The cohort must be the result of federation.search(), not {type(cohort).__name__}.")
    if ready:
        require_none_absent(cohort.absent)
        if not cohort:
            raise DataError(EMPTY)


def _require_same_nodes(directory: RunDirectory, cohort: Cohort) -> None:
    directory.lock()
    directory.refresh()
    if directory.exists and directory.records:
        require_none_lost(cohort, [dataset.node for dataset in directory.manifest().cohort])


def _lasting_directory(plan: Plan, client: Client) -> Path:
    name = f"{type(plan).__name__}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    return client.home.path.absolute() / "runs" / name
