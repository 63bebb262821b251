"""The scores of a `TorchPlan`'s module, on the CPU, one batch at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

from fedmq.shared.data.source import Source
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import PlanError
from fedmq.shared.models import naming, scorer
from fedmq.shared.models.description import Description
from fedmq.shared.models.new_rows import NewRows
from fedmq.shared.plans import torch_batches, torch_meaning, torch_weights
from fedmq.shared.plans.plan import overrides
from fedmq.shared.plans.torch_plan import TorchPlan
from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import Weights

_BATCH = 32  # rows, for a run that took all of its rows at once
_MOST_CLASSES = 32  # that are followed through the plan's `data`
_TABLE_BATCH = 1024  # rows of plain numbers


def read(path: Path) -> Weights:
    return torch_weights.to_arrays(load_file(path))


class TorchScorer(scorer.Scorer):
    def __init__(self, plan: TorchPlan, description: Description, weights: Weights) -> None:
        self.model = torch_weights.assemble(plan, description.setup.seed, description.labels, weights)
        steps = [torch.finfo(one.dtype).eps for one in self.model.parameters() if one.is_floating_point()]
        self.precision, self._description = max([1e-4, *(4 * step for step in steps)]), description

    def outputs(self, plan: TorchPlan, source: Source, witness: scorer.Witness) -> Array:
        def show(part: object) -> None:
            witness(_array(part).tobytes() if isinstance(part, torch.Tensor) else repr(part).encode())

        outputs = []
        for batch in self._batches(plan, source):
            torch_batches.mapped(show, batch)
            outputs.append(_array(self._predicted(plan, batch)[0]))
        return np.concatenate(outputs) if outputs else np.zeros(0)

    def targets(self, plan: TorchPlan, source: Source) -> Array:
        return np.concatenate([_array(self._predicted(plan, batch)[1]) for batch in self._batches(plan, source)])

    def columns(self, plan: TorchPlan, outputs: Array, sample: NewRows) -> scorer.Columns:
        batch = next(self._batches(plan, scorer.planted_source(sample, {})))
        with torch.no_grad():
            meaning = torch_meaning.meaning(plan, self.model, batch)
        scores, width = torch.from_numpy(outputs).double(), outputs.shape[1]
        if meaning.kind is None:
            return scorer.named("score", outputs)
        if meaning.kind == "values":
            return self.values(plan, outputs, sample)
        has_one_label = meaning.exclusive or _array(self._predicted(plan, batch)[1])[0].size == 1
        if meaning.logarithms:
            scores = scores.exp()
        elif meaning.kind == "logits":
            scores = scores.softmax(dim=1) if width > 1 and has_one_label else scores.sigmoid()
        if width > 1 and not has_one_label:
            return scorer.named("probability", scores.numpy(), self.outcomes(plan, sample, width))
        probabilities = (torch.hstack([1 - scores, scores]) if width == 1 else scores).numpy()
        return scorer.of_classes(probabilities, self._labels(plan, sample, probabilities.shape[1]))

    def _labels(self, plan: TorchPlan, sample: NewRows, classes: int) -> Sequence[Label]:
        """The outcome's own, if they are seen to become the model's classes. Otherwise names that mislead nobody."""
        targets_of = partial(self.planted_targets, plan, sample)
        for planted, labels in naming.guesses(sample.description, classes, targets_of):
            planted = {name: values[:_MOST_CLASSES] for name, values in planted.items()}
            if naming.decides(planted, sample.description, targets_of):
                if self._is_learnt_in_order(plan, sample, planted):
                    return labels
                break
        return [f"class_{number}" for number in range(classes)]

    def _is_learnt_in_order(self, plan: TorchPlan, sample: NewRows, planted: Mapping[str, Array]) -> bool:
        """A loss may recode the classes too. Learning the second in place of the first must not lower its score."""
        parameters = [one for one in self.model.parameters() if one.requires_grad]

        def gradient(value: torch.Tensor) -> torch.Tensor:
            parts = torch.autograd.grad(value, parameters, allow_unused=True, materialize_grads=True)
            return torch.cat([part.double().flatten() for part in parts])

        with suppress(Exception), torch.enable_grad():
            of_each = ({name: values[[at, at]] for name, values in planted.items()} for at in (0, 1))
            first, second = (next(self._batches(plan, scorer.planted_source(sample, one))) for one in of_each)
            scores = plan.predict(self.model, first)[0].reshape(2, -1)[0]
            margin = scores[0] if len(scores) == 1 else scores[1] - scores[0]
            return bool(gradient(plan.loss(self.model, second) - plan.loss(self.model, first)) @ gradient(margin) <= 0)
        return not overrides(plan, "loss")  # One with its own step need have none. Any other has refused these classes.

    def _batches(self, plan: TorchPlan, source: Source) -> Iterator[Any]:
        """In the rows' order. Of the plan's own DataLoader, only its dataset and its way of collating count."""
        dataset, size, collate = plan.data(source), self._description.setup.batch_size or _BATCH, None
        if overrides(plan, "loader"):
            own = plan.loader(dataset, size, False)
            if not isinstance(own, DataLoader) or own.batch_sampler is None:
                yield from own
                return
            dataset, collate = own.dataset, own.collate_fn
        if type(dataset) is TensorDataset and dataset.tensors[0].ndim <= 2 and not collate:
            for rows in _spans(len(dataset), _TABLE_BATCH):
                yield [tensor[rows.start : rows.stop] for tensor in dataset.tensors]
        else:
            yield from DataLoader(dataset, batch_sampler=map(list, _spans(len(dataset), size)), collate_fn=collate)  # type: ignore[arg-type]

    @torch.no_grad()
    def _predicted(self, plan: TorchPlan, batch: Any) -> tuple[object, object]:
        pair = plan.predict(self.model, batch)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise PlanError("`predict` must return a pair, (scores, targets).")
        return pair[0], pair[1]


def _spans(rows: int, size: int) -> list[range]:
    """A lone last row joins the batch before it, as in training."""
    starts = list(range(0, rows - (rows > 1 and rows % size == 1), size))
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], rows], strict=False)]


def _array(values: object) -> Array:
    tensor = torch.as_tensor(values).as_subclass(torch.Tensor).detach().to_dense()
    return np.atleast_1d(tensor.to(torch.promote_types(tensor.dtype, torch.float32)).numpy()).copy()
