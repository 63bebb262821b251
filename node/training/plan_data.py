"""The plan's datasets, one for each side of the holdout. Each is made once, and lasts as long as the worker."""

from collections import Counter
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmq.node.training import declared, hints
from fedmq.node.training.patients import PrivateData, PrivateRows
from fedmq.node.training.plan_memory import Memory
from fedmq.node.training.trainer import Trainer
from fedmq.shared import seeds
from fedmq.shared.algorithms.plan_step import PlanLabels
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.data import split
from fedmq.shared.data.reader import Reader
from fedmq.shared.data.source import Source
from fedmq.shared.data.spelling import Label
from fedmq.shared.data.table import TEXT, Table
from fedmq.shared.errors import DataError, ProtocolError
from fedmq.shared.optim.wrappers import BaseOptimizer, NativeTorchOptimizer
from fedmq.shared.plans.plan import Plan, set_context
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.messages import Labels, Setup, Side
from fedmq.shared.serde.tensors import Array

_SEED_NAMES = {Side.TRAINING: "training", Side.HELD_OUT: "held-out", Side.EVERY: "evaluation"}
_MAX_CLASSES = 10_000


@dataclass(frozen=True)
class _Made:
    """What `data` has made of one side, and the plan's variables as it left them."""

    reader: Reader
    dataset: Sized
    memory: Memory


class PlanData:
    """`path` is what `source.path` gives."""

    def __init__(
        self,
        plan: Plan,
        trainer: Trainer,
        table: Table,
        sides: split.Split,
        *,
        setup: Setup,
        seed: int,
        path: str | None,
    ) -> None:
        self._plan, self._trainer, self._table, self._setup = plan, trainer, table, setup
        self._seed, self._path = seed, path
        self._rows = {Side.TRAINING: sides.training, Side.HELD_OUT: sides.held_out, Side.EVERY: np.arange(table.rows)}
        self._patients = Patients.of(split.patients(table))
        self._private: PrivateRows | None = None
        self._made: dict[Side, _Made] = {}
        self._built = Memory(plan, trainer, None if setup.private else seeds.derive(seed, "model"))
        self._has_trained = False

    def agree_on(self, setup: Setup, has_trained: bool) -> None:
        """The labels are agreed after a run's first job. A job may be about a node that `has_trained`, or not yet."""
        if repr(setup.labels) != repr(self._setup.labels):
            if self._private is not None:
                raise ProtocolError("The labels of this run have changed between its requests.")
            # A node must not train on an earlier request's numbering, which its peers may never have been sent.
            if self._setup.labels or self._numbers_text(setup.labels):
                self._made = {}
        if has_trained != self._has_trained:
            self._made.pop(Side.EVERY, None)
        self._setup, self._has_trained = setup, has_trained

    def _numbers_text(self, labels: Labels | None) -> bool:
        """Whether the first labels of a run make any difference to the datasets that were made without them."""
        are_text = bool(labels and (labels.categories or any(isinstance(label, str) for label in labels.classes)))
        return are_text or any(map(self.text_targets, self._made))

    def turn_to(self, side: Side, kept: Mapping[str, Any]) -> None:
        """Give the plan's variables the values that `data` left for this side, and then those that rounds have `kept`.

        So an evaluation sees what training has put there, but training never sees what an evaluation adds.
        """
        (self._made[side].memory if side in self._made else self._built).reset()
        if kept:
            self._training_memory().recall(kept if side == Side.TRAINING else {**kept, "generators": ()})

    def connect(self, optimizers: Mapping[str, BaseOptimizer]) -> None:
        native = {name: one.optimizer for name, one in optimizers.items() if isinstance(one, NativeTorchOptimizer)}
        self._training_memory().connect(native)

    def kept(self) -> dict[str, object]:
        """What the round has done to the plan's variables."""
        return self._training_memory().kept()

    def patients(self, side: Side) -> Patients:
        """Whose each row of the plan's dataset is."""
        return self._patients[self._rows[side]].spread_over(len(self.dataset(side)))

    def training(self, gate: Gate) -> Sized:
        gate.require_patients(self._patients[self._rows[Side.TRAINING]].count(), Side.TRAINING)
        dataset = self.dataset(Side.TRAINING)
        gate.require_patients(self.patients(Side.TRAINING).count(), Side.TRAINING)
        return dataset

    def dataset(self, side: Side) -> Sized:
        """The plan is not called for a side without rows."""
        if not len(self._rows[side]):
            return ()
        if side not in self._made:
            self._made[side] = self._make(side)
        dataset = self._made[side].dataset
        if not len(dataset) and side == Side.TRAINING:
            raise DataError("The plan's `data` returned no training rows. Leave this node out, with `cohort.without`.")
        return dataset

    def by_patient(self, budgeted: bool) -> PrivateRows:
        """This comes before the weights are loaded, since chosen weights could make a trial fail on chosen values."""
        if self._private is None:
            self._built.reset()
            set_context(self._plan, round=0)
            private = PrivateData(self._table, self._setup, self._plan, self._trainer, budgeted)
            with hints.hinting(hints.ALONE):
                private.examine()
                self._private = private.of(self._rows[Side.TRAINING])
        return self._private

    def text_targets(self, side: Side) -> list[str]:
        targets = self._made[side].reader.targets if side in self._made else {}
        return sorted(name for name, kind in targets.items() if kind == TEXT)

    def labels(self, gate: Gate, budgeted: bool) -> PlanLabels:
        if self._setup.private:  # The owner has declared these, so they pass whoever has them.
            own, enough = declared.labels(self._table, self._setup, self._trainer, budgeted), gate.thresholds.min_cell
            categories = {name: dict.fromkeys(labels, enough) for name, labels in own.categories.items()}
            return PlanLabels(categories, dict.fromkeys(own.classes, enough), own.features)
        features = self._trainer.features(self.training(gate))
        found = {}
        for name in self.text_targets(Side.TRAINING):
            series = self._table.columns[name]
            found[name] = _by_label(series.plain(series.present), self._patients[series.present])
        return PlanLabels(found, self._classes() if self._trainer.has_classes else {}, features)

    def _classes(self) -> dict[Label, int]:
        classes = Counter[Label]()
        for side in (Side.TRAINING, Side.HELD_OUT):
            if len(dataset := self.dataset(side)):
                classes.update(_by_label(self._trainer.targets(dataset), self.patients(side)))
        if len(classes) > _MAX_CLASSES or any(isinstance(label, float) and label % 1 for label in classes):
            raise DataError("The target looks continuous, but the model is a classifier. Use an SGDRegressor.")
        return classes

    def _make(self, side: Side) -> _Made:
        """When `data` is called depends on restarts, and what it gives must not."""
        follows_training = side == Side.HELD_OUT or (side == Side.EVERY and self._has_trained)
        (self._training_memory() if follows_training else self._built).reset()
        reader = Reader(self._table, self._setup)
        source = Source(reader, self._rows[side], training=side == Side.TRAINING, path=self._path)
        set_context(self._plan, round=0)
        self._trainer.seed(seed := seeds.derive(self._seed, _SEED_NAMES[side]))
        dataset = self._trainer.dataset(source, self._setup.labels)
        memory = Memory(self._plan, self._trainer, None if self._setup.private else seed, source, dataset)
        return _Made(reader, dataset, memory)

    def _training_memory(self) -> Memory:
        if self._setup.private or not len(self._rows[Side.TRAINING]):  # There, `data` cannot keep anything.
            return self._built
        self.dataset(Side.TRAINING)
        return self._made[Side.TRAINING].memory


def _by_label(values: Array, patients: Patients) -> dict[Label, int]:
    labels, codes = np.unique(values, return_inverse=True)
    return dict(zip(labels.tolist(), patients.by_cell(codes, len(labels)).tolist(), strict=True))
