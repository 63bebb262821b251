"""Which labels a torch model's classes could stand for. The plan's `data` may number an outcome in any way."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from fedmq.shared.data.spelling import Label
from fedmq.shared.data.table import TEXT
from fedmq.shared.models.description import Description
from fedmq.shared.models.new_rows import labels_in, named_in
from fedmq.shared.models.scorer import numeric_columns
from fedmq.shared.serde.tensors import Array

Planted = Mapping[str, Array]  # by column, a value for each class
_MOST_LABELS = 32  # of the texts in a plan


def guesses(
    description: Description, classes: int, targets_of: Callable[[Planted], Array | None]
) -> Iterator[tuple[Planted, Sequence[Label]]]:
    """Values that might become the classes 0, 1 and so on, each with the names that the classes would then have."""
    for name, labels in description.labels.categories.items():
        if len(labels) == classes:
            yield {name: np.array(labels)}, labels
    for codes in (range(classes), range(1, classes + 1), (-1, 1)):
        if len(codes) == classes:
            yield dict.fromkeys(numeric_columns(description), np.array(codes)), codes
    inputs = description.inputs
    texts = (one.name for one in description.setup.columns if one.type == TEXT and one.name not in inputs.files)
    for name in named_in(description.setup.source, texts):
        found = _labels_by_class(name, description, targets_of)
        if sorted(found) == list(range(classes)) and (names := _names([found[one] for one in range(classes)])):
            yield {name: np.array([found[one][0] for one in range(classes)])}, names


def _labels_by_class(
    column: str, description: Description, targets_of: Callable[[Planted], Array | None]
) -> dict[float, list[str]]:
    """What the plan makes of each text in it, and of one that it cannot know, as a value of this column."""
    found = defaultdict[float, list[str]](list)
    written = [label for label in labels_in(description.setup.source) if isinstance(label, str)]
    for label in [*written[:_MOST_LABELS], "\0"]:
        targets = targets_of({column: np.array([label, label], object)})
        if targets is not None and targets.size == 2 and np.isfinite(targets).all():
            found[targets.ravel()[0].item()].append(label)
    return found


def _names(labels: Sequence[Sequence[str]]) -> list[str] | None:
    """A class with one label has its name. Of two classes, the other may be all the rest."""
    names = [own[0] if len(own) == 1 and own[0] != "\0" else "" for own in labels]
    if len(names) == 2 and any(names):
        return [name or f"not {''.join(names)}" for name in names]
    return names if all(names) else None
