"""A worker that has loaded a plan, and the commands that it carries out: a round, gradients, and steps."""

import dataclasses
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import threadpoolctl

from fedmq.node.steps import Files, built_in, run_step
from fedmq.node.training import randomness, updates
from fedmq.node.training.local_round import LocalRound
from fedmq.node.training.plan_data import PlanData
from fedmq.node.training.state import State
from fedmq.node.training.trainer import Trainer
from fedmq.shared import seeds, weights
from fedmq.shared.algorithms.plan_step import Measured, PlanLabels, PlanStep
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.data.split import require_sound_groups, split
from fedmq.shared.data.table import Table
from fedmq.shared.errors import PlanError, ProtocolError, RoundError, require
from fedmq.shared.layout import Layout
from fedmq.shared.plans import assets, loading
from fedmq.shared.plans.plan import Plan, set_context
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde import bundle, codec
from fedmq.shared.serde.messages import (
    AuxVariable,
    Compute,
    Computed,
    Finished,
    Gradients,
    Labels,
    Setup,
    Side,
    Train,
    WorkerConfig,
    WorkerJob,
)


@dataclass(frozen=True)
class _StepRows:
    """A step's `PlanRows`. The plan is called only for what the step asks."""

    data: PlanData
    side: Side
    measured: Callable[[Sequence[str]], Measured]
    labels: Callable[[], PlanLabels]

    @cached_property
    def patients(self) -> Patients:
        return self.data.patients(self.side)

    @property
    def text_targets(self) -> Sequence[str]:
        return self.data.text_targets(self.side)


class PlanWorker:
    def __init__(self, config: WorkerConfig, job: WorkerJob, files: Files) -> None:
        assert job.request.setup
        self._setup = setup = job.request.setup
        self._seed, self._dataset = seeds.derive(setup.seed, config.node), job.assignment.dataset
        stored = Table.from_tree(bundle.read(files["dataset"]))
        self._split = split(stored, setup.holdout, setup.group)
        if setup.holdout and setup.group:
            require_sound_groups(stored, setup.group, self._split.keys, job.thresholds.min_rows)
        if not setup.private:  # There, whatever is random is secret.
            randomness.replace_entropy()
        randomness.seed(setup.seed)
        self._plan = loading.load(setup.source, setup.fields)
        folder = Path(config.scratch) / "assets"
        set_context(self._plan, assets=assets.unpack(_arrays(files, "assets", {}), setup.assets, folder))
        threadpoolctl.threadpool_limits(config.threads)
        self._trainer = _trainer(self._plan, setup, config)
        table = stored.located(config.folder_of(job.assignment.dataset))
        self._data = PlanData(
            self._plan, self._trainer, table, self._split, setup=setup, seed=self._seed, path=config.path
        )
        self._layout: Layout | None = None
        self._sent_once = ""
        self._measured: dict[object, Measured] = {}  # the latest, since an evaluation is several steps

    def run(self, job: WorkerJob, files: Files, progress: Callable[[int, int], None]) -> Finished:
        self._update(job.request.setup, has_trained="state" in files)
        command, gate = job.request.command, Gate(job.thresholds)
        if isinstance(command, Compute):
            measured, labels = partial(self._measure, job, files), partial(self._data.labels, gate, job.budgeted)
            rows = _StepRows(self._data, command.side, measured, labels)
            return run_step(built_in(PlanStep, job, files), rows, job, files)
        self._measured = {}
        if isinstance(command, Train):
            return self._train(job, files, progress)
        assert isinstance(command, Gradients)
        dataset = self._data.training(gate)
        gate.require_update(self._data.patients(Side.TRAINING).count())
        self._load(job, files, command.round + 1, Side.TRAINING)
        gradients, loss = self._trainer.gradients(dataset)
        bundle.write(files["result"], gradients)
        return Finished(Computed(len(dataset), loss=loss))

    def _measure(self, job: WorkerJob, files: Files, metrics: Sequence[str]) -> Measured:
        command = job.request.command
        assert isinstance(command, Compute)
        key = job.inputs, job.sent_once, repr(self._setup.labels), command.side, command.round, tuple(metrics)
        if key not in self._measured:
            self._measured = {key: Measured(None, {})}
            if len(dataset := self._data.dataset(command.side)):
                self._load(job, files, command.round, command.side)
                self._measured[key] = self._trainer.measure(dataset, metrics)
        return self._measured[key]

    def _train(self, job: WorkerJob, files: Files, progress: Callable[[int, int], None]) -> Finished:
        command = job.request.command
        assert isinstance(command, Train)
        dataset: Sized
        if job.mechanism:
            dataset, patients = self._data.by_patient(job.budgeted), None
        else:
            dataset, patients = self._data.training(Gate(job.thresholds)), self._data.patients(Side.TRAINING)
        state, old = self._load(job, files, job.request.ticket.round, Side.TRAINING)
        local = LocalRound(self._trainer, dataset, patients, job, seed=self._seed, state=state, send_progress=progress)
        self._data.connect(optimizers := self._trainer.optimizers())
        finished, aux = local.run(_aux(files), optimizers)
        state.memory, state.fields = self._data.kept(), self._setup.fields
        state.dataset, state.private = self._dataset, self._setup.private
        computed = finished.result
        assert isinstance(computed, Computed) and self._layout
        new, state.local = self._trainer.weights()
        if problem := weights.mismatch(new, old):
            raise PlanError(f"The weights no longer fit the model after training: {problem}.")
        trainable, statistics = self._trainer.trainable(), self._trainer.statistics()
        if job.mechanism and (moved := [name for name in statistics if new[name].tobytes() != old[name].tobytes()]):
            raise PlanError(f"With `dp`, only gradients may change the model, but the buffer {min(moved)} has changed.")
        packed = dict(self._layout.packed(new))
        if weights.poisoned(packed) and (name := weights.poisoned(new, old)):
            raise RoundError(f"Training made {name} NaN or infinite. Lower the rate, or scale the features.")
        if secrecy := job.request.secrecy:
            before = dict(self._layout.packed(old))
            result = vars(updates.as_summand(packed, before, self._layout, aux, computed, secrecy.weighted))
        elif command.compression:
            result = {"aux": updates.in_the_clear(aux)} | updates.compressed(
                new, old, command.compression, trainable, state.residual
            )
        else:
            result = {"aux": updates.in_the_clear(aux), "weights": packed}
        bundle.write(files["result"], result)
        bundle.write(files["next_state"], vars(state))
        return finished

    def _load(self, job: WorkerJob, files: Files, round: int, side: Side) -> tuple[State, weights.Weights]:
        """Make the model that of `round`. Returns the node's state, and the shared weights."""
        if self._layout is None:
            self._layout = Layout(**bundle.read(files["layout"])) if "layout" in files else Layout()
            self._sent_once = job.sent_once
        # They are loaded once, so nodes that were first sent different ones would not do the same for one request.
        require(job.sent_once == self._sent_once, "The layout or the fixed weights of this run have changed.")
        state, shared = self._state(files, side), self._layout.unpacked(_arrays(files, "weights"))
        self._data.turn_to(side, state.memory)
        self._trainer.load(self._setup.labels or Labels(), shared, _arrays(files, "fixed", {}), state.local)
        set_context(self._plan, round=round)
        self._trainer.seed(seeds.derive(self._seed, round))
        return state, shared

    def _state(self, files: Files, side: Side) -> State:
        state = State(**bundle.read(files["state"])) if "state" in files else State(self._setup.plan_hash)
        if state.plan != self._setup.plan_hash:  # Another plan could release the layers that this one keeps local.
            raise ProtocolError("This run began with another plan.")
        # A momentum holds exact gradients, which another dataset's rounds or private ones would carry out uncounted.
        is_of_other_data = side != Side.EVERY and state.dataset not in (None, self._dataset)
        if is_of_other_data or state.private not in (None, self._setup.private):
            raise ProtocolError("This run began with another dataset, or with another choice of `dp`.")
        if state.is_of_other_fields(self._setup):  # What the plan has kept may follow from those.
            state.memory = {}
        if self._setup.holdout and side != Side.EVERY and not self._split.has_most(state.landmarks):
            raise RoundError(
                "Its owner has updated the dataset, and most rows or identifiers are no longer the same. Rows that "
                "were trained on could now be held out. Go on without it (`cohort.without`), or start a new run."
            )
        state.landmarks = self._split.landmarks
        return state

    def _update(self, setup: Setup | None, has_trained: bool) -> None:
        """Nothing may change under a worker but the labels, and with them the size of the model."""
        known = self._setup
        if not setup or (setup is not known and _lasting_part(setup) != _lasting_part(known)):
            raise ProtocolError("The settings of this run have changed between its requests.")
        self._data.agree_on(setup, has_trained)
        self._setup = setup


def _lasting_part(setup: Setup) -> bytes:
    """Encoded, since 1, 1.0 and True are equal, and need not train alike."""
    return codec.encode(dataclasses.replace(setup, labels=None, model_bytes=0))


def _trainer(plan: Plan, setup: Setup, config: WorkerConfig) -> Trainer:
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


def _aux(files: Files) -> dict[str, object]:
    received = bundle.read(files["aux"], allow_torch=False) if "aux" in files else []
    if not all(isinstance(one, AuxVariable) and isinstance(one.value, dict) for one in received):
        raise ProtocolError("The request's aux variables are malformed.")
    return {one.module: one.value for one in received}
