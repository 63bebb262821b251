"""A worker's plan and data, which last from job to job, and the commands that it carries out on them."""

import dataclasses
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import threadpoolctl

from fedmq.node.training import declared, hints, updates
from fedmq.node.training.local_round import LocalRound, State
from fedmq.node.training.patients import Patients, PrivateData
from fedmq.node.training.trainer import Trainer
from fedmq.shared import metrics, seeds, weights
from fedmq.shared.data.source import Source
from fedmq.shared.data.split import split
from fedmq.shared.data.table import TEXT, Table
from fedmq.shared.errors import DataError, PlanError, PolicyError, ProtocolError, RoundError
from fedmq.shared.optim import scaffold
from fedmq.shared.plans import assets, loading
from fedmq.shared.plans.plan import Plan, set_context
from fedmq.shared.privacy.secure_sum import summands
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import (
    AuxVariable,
    Computed,
    Evaluate,
    Gradients,
    Inspect,
    Job,
    Labels,
    Result,
    Setup,
    Train,
    Withheld,
    WorkerConfig,
)

Files = Mapping[str, BinaryIO]
TRAINING, HELD_OUT, EVERY = "training", "held-out", "evaluation"


class Session:
    def __init__(self, config: WorkerConfig, job: Job, files: Files) -> None:
        assert job.request.setup
        self._config, self._setup = config, job.request.setup
        self._seed = seeds.derive(self._setup.seed, config.node)
        stored = Table.from_tree(bundle.read(files["dataset"]))
        self._split = split(stored, self._setup.holdout, self._setup.group, job.min_rows)
        self._table = stored.located(config.folder_of(job.assignment.dataset))
        self._rows = {TRAINING: self._split.training, HELD_OUT: self._split.held_out, EVERY: np.arange(stored.rows)}
        self._patients: Patients | None = None
        self._datasets: dict[str, tuple[Source, Sized]] = {}
        self._plan = loading.load(self._setup.source, self._setup.fields)
        folder = Path(config.scratch) / "assets"
        set_context(self._plan, assets=assets.unpack(_arrays(files, "assets", {}), self._setup.assets, folder))
        threadpoolctl.threadpool_limits(config.threads)
        self._trainer = _trainer(self._plan, self._setup, config)
        self._side, self._attributes = TRAINING, dict[str, dict[str, Any]]()

    def run(self, job: Job, files: Files, progress: Callable[[int, int], None]) -> Result:
        request = job.request
        assert request.setup
        self._update(request.setup)
        if isinstance(command := request.command, Inspect):
            if self._setup.private:
                return declared.labels(self._table, self._setup, self._trainer, job.budgeted)
            return self._inspect(job)
        side = (HELD_OUT if command.held_out else EVERY) if isinstance(command, Evaluate) else TRAINING
        private = self._setup.private and side == TRAINING
        try:
            dataset = self._by_patient(job) if private else self._dataset(side, job.min_rows)
        except PolicyError as error:
            if side == HELD_OUT:
                return Withheld(str(error))
            raise
        state, shared = self._state(files), _arrays(files, "weights")
        self._trainer.load(self._setup.labels or Labels(), shared, _arrays(files, "fixed", {}), state.local)
        round = command.round if isinstance(command, Evaluate) else request.ticket.round
        set_context(self._plan, round=round)
        self._trainer.seed(seeds.derive(self._seed, round))
        result: Mapping[str, Any]
        if isinstance(command, Train):
            computed, result = self._train(
                job, files, LocalRound(self._trainer, dataset, job, self._seed, state), shared, progress
            )
        elif isinstance(command, Gradients):
            if len(dataset) < job.min_update_rows:
                raise PolicyError(f"A gradient needs at least {job.min_update_rows} rows here (min_update_rows).")
            result, loss = self._trainer.gradients(dataset)
            computed = Computed(len(dataset), loss=loss)
        else:
            assert isinstance(command, Evaluate)
            tally, computed = dict(self._trainer.tally(dataset, command.metrics)), Computed(len(dataset))
            result = summands.exact(metrics.as_sums(tally)) if request.secrecy else tally
        bundle.write(files["result"], result)
        return computed

    def _train(
        self, job: Job, files: Files, local: LocalRound, old: weights.Weights, progress: Callable[[int, int], None]
    ) -> tuple[Computed, Mapping[str, Any]]:
        assert isinstance(job.request.command, Train)
        computed, variate = local.run(_control(files), progress)
        new, local.state.local = self._trainer.weights()
        _require_sound(new, old)
        if job.mechanism and (
            moved := [n for n in old.keys() - self._trainer.trainable() if new[n].tobytes() != old[n].tobytes()]
        ):
            raise PlanError(f"With `dp`, only gradients may change the model, but the buffer {min(moved)} has changed.")
        if job.request.secrecy:
            result = updates.as_summand(
                new, old, variate, computed.loss, 1 if job.request.secrecy.weighted else computed.rows
            )
        else:
            lossy = job.request.command.compression
            result = updates.in_clear(new, old, variate, lossy, self._trainer.trainable(), local.state.residual)
        bundle.write(files["next_state"], vars(local.state))
        return computed, result

    def _state(self, files: Files) -> State:
        state = State(**bundle.read(files["state"])) if "state" in files else State(self._setup.plan_hash)
        if state.plan != self._setup.plan_hash:  # Another plan could release the layers that this one keeps local.
            raise ProtocolError("This run began with another plan.")
        if not self._split.has_most(state.landmarks):
            raise RoundError(
                "Its owner has updated the dataset, and most rows or identifiers are no longer the same. Rows that "
                "were trained on could now be held out. Go on without it (`cohort.without`), or start a new run."
            )
        state.landmarks = self._split.landmarks
        return state

    def _update(self, setup: Setup) -> None:
        """The labels are agreed after a run's first job. Nothing else may change under a worker."""
        if dataclasses.replace(setup, labels=self._setup.labels) != self._setup:
            raise ProtocolError("The settings of this run have changed between its requests.")
        if setup.labels != self._setup.labels:
            if self._patients is not None:
                raise ProtocolError("The labels of this run have changed between its requests.")
            named = setup.labels and (setup.labels.categories or any(isinstance(c, str) for c in setup.labels.classes))
            self._datasets = {} if named else self._datasets
        self._setup = setup

    def _by_patient(self, job: Job) -> Patients:
        """This comes before the weights are loaded, since chosen weights could make a trial fail on chosen values."""
        self._turn_to(TRAINING)
        if self._patients is None:
            set_context(self._plan, round=0)
            private = PrivateData(self._table, self._setup, self._plan, self._trainer, job.budgeted)
            with hints.hinting(hints.ALONE):
                private.examine()
                self._patients = private.of(self._rows[TRAINING])
        return self._patients

    def _dataset(self, side: str, min_rows: int) -> Sized:
        too_few = PolicyError(
            f"It has fewer {side} rows than its min_rows, {min_rows}. Change `holdout`, or leave it out."
        )
        if len(self._rows[side]) < min_rows:
            raise too_few
        after_training = side == HELD_OUT and not self._setup.private and len(self._rows[TRAINING]) >= min_rows
        if after_training and TRAINING not in self._datasets:
            self._dataset(TRAINING, min_rows)  # as it would have been, had this worker not restarted
        self._turn_to(side)
        if side not in self._datasets:
            source = Source(self._table, self._rows[side], side == TRAINING, self._setup, self._config.path)
            set_context(self._plan, round=0)  # When it is called depends on restarts, and what it gives must not.
            self._trainer.seed(seeds.derive(self._seed, side))
            self._datasets[side] = source, self._trainer.dataset(source)
        dataset = self._datasets[side][1]
        if not len(dataset) and side != HELD_OUT:
            raise DataError(f"The plan's `data` returned no {side} rows. Leave this node out, with `cohort.without`.")
        if len(dataset) < min_rows:
            raise too_few
        return dataset

    def _turn_to(self, side: str) -> None:
        """An evaluation sees what training has put on the plan's `self`, but training never sees what it adds."""
        own, kept = vars(self._plan), self._attributes
        inherited = {} if self._side == TRAINING else kept[TRAINING]
        kept[self._side] = {name: v for name, v in own.items() if name not in inherited or inherited[name] is not v}
        self._side = side
        own.clear()
        own.update(kept[TRAINING] | kept.get(side, {}))

    def _inspect(self, job: Job) -> Labels:
        datasets = [self._dataset(TRAINING, job.min_rows)]
        if self._setup.framework == "sklearn" and len(self._rows[HELD_OUT]) >= job.min_rows:
            datasets.append(self._dataset(HELD_OUT, 1))
        targets = self._datasets[TRAINING][0]._targets
        texts = sorted(name for name, kind in targets.items() if kind == TEXT)
        categories = {}
        for name in texts:
            series = self._table.columns[name]
            counts = np.bincount(series.values[self._rows[EVERY]] + 1, minlength=len(series.categories) + 1)[1:]
            categories[name] = tuple(
                c for c, count in zip(series.categories, counts, strict=True) if count >= job.min_cell
            )
        classes = self._trainer.classes(datasets, job.min_cell) if self._trainer.has_classes else ()
        return Labels(categories, classes, self._trainer.features(datasets[0]))


def _trainer(plan: Any, setup: Setup, config: WorkerConfig) -> Trainer:
    assert isinstance(plan, Plan)
    if plan.framework == "torch":
        from fedmq.node.training.torch_trainer import TorchTrainer

        return TorchTrainer(plan, setup, config)  # type: ignore[arg-type]
    from fedmq.node.training.sklearn_trainer import SklearnTrainer

    return SklearnTrainer(plan, setup)  # type: ignore[arg-type]


def _arrays(files: Files, label: str, default: weights.Weights | None = None) -> weights.Weights:
    arrays = bundle.read(files[label], allow_torch=False) if label in files else default
    if not isinstance(arrays, dict) or weights.mismatch(arrays, arrays):
        raise ProtocolError(f"The request's {label} are missing or malformed.")
    return arrays


def _control(files: Files) -> weights.Weights | None:
    match bundle.read(files["aux"], allow_torch=False) if "aux" in files else []:
        case []:
            return None
        case [AuxVariable(scaffold.NAME, "state", dict() as control)]:
            return control
    raise ProtocolError("The request has aux variables that this node does not know. Upgrade fedmq.")


def _require_sound(updated: weights.Weights, before: weights.Weights) -> None:
    if problem := weights.mismatch(updated, before):
        raise PlanError(f"The weights no longer fit the model after training: {problem}.")
    if name := weights.poisoned(updated, before):
        raise RoundError(f"Training made {name} NaN or infinite. Lower the rate, or scale the features.")
