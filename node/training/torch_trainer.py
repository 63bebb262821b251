"""Training a `TorchPlan`."""

import os
import secrets
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import torch
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from fedmq.node.training import torch_datasets, torch_loaders, torch_steps
from fedmq.node.training.batches import Batch, Pass, RoundBatches, index_batches
from fedmq.node.training.torch_checkpoints import Checkpoint, refusing_counters, version
from fedmq.node.training.torch_datasets import MapStyle
from fedmq.node.training.torch_examining import require_learning
from fedmq.node.training.torch_measuring import Measuring, number
from fedmq.node.training.torch_own_loops import SOLE, OwnLoop
from fedmq.node.training.trainer import MERSENNE_WORDS, Trainer, fingerprint
from fedmq.shared import weights
from fedmq.shared.algorithms.plan_step import Measured
from fedmq.shared.data import literals
from fedmq.shared.data.source import Source
from fedmq.shared.errors import OnError, PlanError, PolicyError, require
from fedmq.shared.optim.model import Value
from fedmq.shared.optim.torch_model import TorchModel
from fedmq.shared.optim.wrappers import BaseOptimizer, NativeTorchOptimizer, build_optimizer
from fedmq.shared.plans import torch_batches, torch_weights
from fedmq.shared.plans.plan import overrides, own_loop, set_context
from fedmq.shared.plans.torch_plan import TorchPlan
from fedmq.shared.privacy.dp import clipping, layers
from fedmq.shared.privacy.dp.isolation import isolated
from fedmq.shared.privacy.dp.per_row import PerRow
from fedmq.shared.serde.messages import Labels, Setup, Train, WorkerConfig
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed
from fedmq.shared.weights import Weights

_STATE_OFFSET = 24  # bytes in the state of torch's generator before its words, each of which is stored in 64 bits


class TorchTrainer(Trainer):
    def __init__(self, plan: TorchPlan, setup: Setup, config: WorkerConfig) -> None:
        self._plan, self._batch_size, self._device = plan, setup.batch_size, _available(config.device)
        self._source = setup.source
        torch_loaders.share_by_copying()
        torch.set_num_threads(config.threads)
        self._model = torch_weights.build(plan, setup.seed).to(self._device)
        self._frozen_versions: dict[str, int] | None = None
        if setup.private:
            layers.require_suitable(plan, self._model)
        self._per_row = PerRow(plan, self._model)
        self._outline: Weights = {}

    def seed(self, seed: int) -> None:
        torch_weights.seed_torch(seed, self._device.type)
        super().seed(seed)

    def checkpoint(self) -> tuple[Callable[[], None], Sequence[object]]:
        model = self._model
        return Checkpoint(model).restore, [*model.modules(), *model.parameters(), *model.buffers()]

    def seed_secretly(self) -> None:
        torch_weights.seed_torch(secrets.randbits(63), self._device.type)
        super().seed_secretly()
        state = torch.get_rng_state()
        words = state.numpy()[_STATE_OFFSET:].view(np.uint64)[:MERSENNE_WORDS]
        words[:] = np.frombuffer(os.urandom(4 * MERSENNE_WORDS), np.uint32)
        torch.set_rng_state(state)

    def to_array(self, value: Value) -> Array:
        return torch_weights.to_array(torch.as_tensor(value))

    def dataset(self, source: Source, labels: Labels | None) -> Sized:
        dataset = self._plan.data(source)
        if isinstance(dataset, IterableDataset | tuple) or not (
            isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        ):
            raise PlanError(f"`data` must return a map-style Dataset, with a length, not {type(dataset).__name__}.")
        return dataset

    def joined(self, datasets: Sequence[MapStyle]) -> Sized:
        return torch_datasets.joined(datasets)

    def fingerprints(self, dataset: MapStyle) -> Array:
        rows = (torch_datasets.numbers_in(dataset[row]) for row in range(len(dataset)))
        return np.array([sum(map(fingerprint, parts)) for parts in rows], np.float64)

    def load(self, labels: Labels, shared: Weights, fixed: Weights, local: Weights) -> None:
        parts = torch_weights.partition(self._model, self._plan)
        self._outline = self._outline or torch_weights.outline(parts.all)
        # What is `fixed` is assigned only once, so a shared tensor among it would keep an earlier request's values.
        expected = {name: self._outline[name] for name in parts.shared if name in self._outline}
        if problem := weights.mismatch(shared | fixed, self._outline) or weights.mismatch(shared, expected):
            raise PlanError(f"The weights that were sent do not fit the model that the plan builds here: {problem}.")
        if self._frozen_versions is None:
            torch_weights.assign(parts.all, fixed)
            self._frozen_versions = {name: version(tensor) for name, tensor in parts.frozen.items()}
        torch_weights.assign(parts.all, shared | {name: fixed[name] for name in parts.local} | local)
        self._parts, self._loaded = parts, shared

    def weights(self) -> tuple[Weights, Weights]:
        # A plan may have put new tensors in the place of buffers, so they are looked up again.
        now, versions = self._model.state_dict(keep_vars=True), self._frozen_versions or {}
        if thawed := [name for name, first in versions.items() if version(now[name]) != first]:
            raise PlanError(f"{listed(thawed, 3)} changed in training, but was frozen when `model` built it.")
        shared, local = ({name: now[name] for name in part} for part in (self._parts.shared, self._parts.local))
        return torch_weights.to_arrays(shared), torch_weights.to_arrays(local)

    def batches(self, dataset: MapStyle, seed: int | None, skip: int = 0) -> Pass:
        size = self._batch_size or len(dataset)
        if not overrides(self._plan, "loader"):
            for indices in index_batches(len(dataset), size, seed)[skip:]:
                yield Batch(self._collated(dataset, indices), len(indices), indices)
            return
        if seed is None:
            own = torch_loaders.for_measuring(self._plan, dataset, size)
        else:
            own = torch_loaders.for_training(self._plan, dataset, size, seed, skip)
        with closing(own):
            for batch in own:
                yield Batch(self._moved(batch.content), batch.rows, batch.indices)

    def _collated(self, dataset: MapStyle, indices: Array) -> object:
        if type(dataset) is TensorDataset:  # One gather for each tensor is many times faster than collating rows.
            return self._moved([tensor.index_select(0, torch.from_numpy(indices)) for tensor in dataset.tensors])
        return self._moved(default_collate([dataset[index] for index in indices.tolist()]))

    def optimizers(self) -> dict[str, BaseOptimizer]:
        made = self._plan.optimizer(self._model)
        named = made if isinstance(made, dict) else {SOLE: made}
        built = {name: build_optimizer(TorchModel(self._model), optimizer) for name, optimizer in named.items()}
        own = set(map(id, self._model.parameters()))
        for one in built.values():
            groups = one.optimizer.param_groups if isinstance(one, NativeTorchOptimizer) else ()
            if groups and own.isdisjoint(id(tensor) for group in groups for tensor in group["params"]):
                raise PlanError("`optimizer` must optimize the parameters of the model that it is given.")
        return built

    @contextmanager
    def training(self, optimizers: dict[str, BaseOptimizer]) -> Iterator[None]:
        self._model.train()
        for layer in torch_weights.frozen_layers(self._model):
            if next(layer.buffers(recurse=False), None) is not None:
                layer.training = False
        with refusing_counters(self._model, literals.counters(self._source)):
            yield
        self._model.zero_grad()

    def train(
        self, dataset: MapStyle, batches: RoundBatches, optimizers: dict[str, BaseOptimizer]
    ) -> tuple[float, int]:
        command, size = batches.command, self._batch_size or len(dataset)
        if not own_loop(self._plan):
            steps = torch_steps.Steps(self._plan, self._model, optimizers[SOLE], command, batches.state.scaler)
            loss = batches.mean_loss(steps.take)
            if len(steps.skipped) < batches.steps:  # Otherwise only statistics have moved, and by every row.
                batches.leave_out(steps.skipped)
            return loss, batches.steps
        require(not (command.accumulate or command.clip_norm or command.precision), "This plan takes its own steps.")
        loop = OwnLoop(self._plan, self._source, self._model, optimizers, self._has_moved)
        return loop.train(dataset, batches, size, partial(self._pass_length, dataset, size))

    def _pass_length(self, dataset: MapStyle, size: int) -> int:
        if overrides(self._plan, "loader"):
            return torch_loaders.length(self._plan, dataset, size)
        return len(index_batches(len(dataset), size, None))

    def _has_moved(self) -> bool:
        now = self.weights()[0]
        return any(now[name].tobytes() != self._loaded[name].tobytes() for name in self.trainable())

    def trainable(self) -> set[str]:
        return {name for name, tensor in self._parts.shared.items() if tensor.requires_grad}

    def statistics(self) -> set[str]:
        return self._parts.shared.keys() - self.trainable()

    def examine(self, dataset: MapStyle, rows: Array) -> None:
        with isolated([self._plan], shared=(*self._model.modules(), *self._model.parameters(), *self._model.buffers())):
            set_context(self._plan, round=1)
            with self.training(self.optimizers()):  # `loss` may use what the `optimizer` hook puts on the plan.
                require_learning(self._per_row, partial(self._collated, dataset), rows)

    def clipped_gradients(
        self,
        dataset: MapStyle,
        rows: Array,
        patients: Array,
        clip: float,
        on_error: OnError,
        precision: str | None = None,
    ) -> Weights:
        def gradients_of(some: Array) -> dict[str, torch.Tensor]:
            with torch_steps.autocast(self._model, precision):
                return self._per_row.gradients(partial(self._collated, dataset), some, on_error)

        return torch_weights.to_arrays(
            clipping.clipped_sum(self._per_row.parameters, gradients_of, rows, patients, clip)
        )

    def step_by(self, gradients: Weights, rows: int, optimizer: BaseOptimizer, command: Train) -> None:
        optimizer.model.set_gradients(gradients)
        torch_steps.clip(self._model, command.clip_norm)
        optimizer.step()

    def gradients(self, dataset: MapStyle) -> tuple[Weights, float]:
        self._model.eval()
        wanted = {name: tensor for name, tensor in self._parts.shared.items() if tensor.requires_grad}
        sums = {n: torch.zeros_like(t, dtype=torch.promote_types(t.dtype, torch.float32)) for n, t in wanted.items()}
        total, rows = 0.0, 0
        for batch in self.batches(dataset, None):
            loss = self._plan.loss(self._model, batch.content)
            total, rows = total + number(loss, "loss") * batch.rows, rows + batch.rows
            for name, gradient in zip(
                wanted, torch.autograd.grad(loss, list(wanted.values()), allow_unused=True), strict=True
            ):
                if gradient is not None:
                    sums[name].add_(gradient, alpha=batch.rows)
        return torch_weights.to_arrays({name: summed.div_(rows) for name, summed in sums.items()}), total / rows

    def measure(self, dataset: MapStyle, names: Sequence[str]) -> Measured:
        return Measuring(self._plan, self._model.eval(), lambda: self.batches(dataset, None)).measure(names)

    def _moved(self, content: object) -> object:
        return content if self._device.type == "cpu" else moved(content, self._device)


def moved(content: object, device: torch.device) -> object:
    return torch_batches.mapped(lambda part: part.to(device) if hasattr(part, "to") else part, content)


def _available(name: str) -> torch.device:
    device = torch.device(name)
    found = torch.cuda.device_count() if device.type == "cuda" else name == "cpu" or torch.backends.mps.is_available()
    if (device.index or 0) >= found:
        raise PolicyError(f"This node's policy names the device {name!r}, but its torch finds no such device.")
    return device
