"""The scores of a `TorchPlan`'s module, on the CPU, one batch at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

from fedmq.shared.data.source import Source
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.errors import PlanError
from fedmq.shared.models import scorer
from fedmq.shared.models.description import Description
from fedmq.shared.models.new_rows import NewReader, NewRows, NewSource
from fedmq.shared.plans import torch_meaning, torch_weights
from fedmq.shared.plans.plan import overrides
from fedmq.shared.plans.torch_plan import TorchPlan
from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import Weights

_BATCH = 32  # rows, for a run that took all of its rows at once
_TABLE_BATCH = 1024  # rows of plain numbers


def read(path: Path) -> Weights:
    return torch_weights.to_arrays(load_file(path))


class TorchScorer(scorer.Scorer):
    def __init__(self, plan: TorchPlan, description: Description, weights: Weights) -> None:
        self.model = torch_weights.assemble(plan, description.setup.seed, description.labels, weights)
        steps = [torch.finfo(one.dtype).eps for one in self.model.parameters() if one.is_floating_point()]
        self.precision, self._description = max([1e-4, *(4 * step for step in steps)]), description

    def outputs(self, plan: TorchPlan, source: Source) -> Array:
        return np.concatenate([_array(self._predicted(plan, batch)[0]) for batch in self._batches(plan, source)])

    def targets(self, plan: TorchPlan, source: Source) -> Array:
        return np.concatenate([_array(self._predicted(plan, batch)[1]) for batch in self._batches(plan, source)])

    def columns(self, plan: TorchPlan, outputs: Array, sample: NewRows) -> scorer.Columns:
        batch = next(self._batches(plan, NewSource(NewReader(sample.subset(np.zeros(2, np.int64))), 2)))
        with torch.no_grad():
            meaning = torch_meaning.meaning(plan, self.model, batch)
        scores, width = torch.from_numpy(outputs).double(), outputs.shape[1]
        if meaning.kind is None:
            return scorer.numbered("score", outputs)
        if meaning.kind == "values":
            mean, deviation = scorer.scale_of(self.outcome(plan, sample, 3), self._description)
            return scorer.numbered("prediction", mean + deviation * outputs)
        has_one_label = meaning.exclusive or _array(self._predicted(plan, batch)[1])[0].size == 1
        if meaning.logarithms:
            scores = scores.exp()
        elif meaning.kind == "logits":
            scores = scores.softmax(dim=1) if width > 1 and has_one_label else scores.sigmoid()
        if width > 1 and not has_one_label:
            return scorer.numbered("probability", scores.numpy())
        probabilities = (torch.hstack([1 - scores, scores]) if width == 1 else scores).numpy()
        classes = probabilities.shape[1]
        named = Spelled(self._description.labels.categories).get(self.outcome(plan, sample, classes), ())
        return scorer.of_classes(probabilities, named if len(named) == classes else range(classes))

    def _batches(self, plan: TorchPlan, source: Source) -> Iterator[Any]:
        """In the rows' order. Of the plan's own DataLoader, only its dataset and its way of collating count."""
        dataset, size = plan.data(source), self._description.setup.batch_size or _BATCH
        if overrides(plan, "loader"):
            own = plan.loader(dataset, size, False)
            is_plain = isinstance(own, DataLoader) and own.batch_sampler is not None
            yield from DataLoader(own.dataset, size, collate_fn=own.collate_fn) if is_plain else own  # type: ignore[attr-defined]
        elif type(dataset) is TensorDataset and dataset.tensors[0].ndim <= 2:
            yield from map(list, zip(*(tensor.split(_TABLE_BATCH) for tensor in dataset.tensors), strict=True))
        else:
            yield from DataLoader(dataset, size)

    @torch.no_grad()
    def _predicted(self, plan: TorchPlan, batch: Any) -> tuple[object, object]:
        pair = plan.predict(self.model, batch)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise PlanError("`predict` must return a pair, (scores, targets).")
        return pair[0], pair[1]


def _array(values: object) -> Array:
    tensor = torch.as_tensor(values).as_subclass(torch.Tensor).detach().to_dense()
    return np.atleast_1d(tensor.to(torch.promote_types(tensor.dtype, torch.float32)).numpy()).copy()
