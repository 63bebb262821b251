"""Which labels a torch model's classes could stand for. The plan's `data` may number an outcome in any way."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from fedmq.shared.data.spelling import Label
from fedmq.shared.data.table import BOOLEAN, TEXT
from fedmq.shared.models.description import Description
from fedmq.shared.models.new_rows import labels_in, named_in
from fedmq.shared.models.scorer import numeric_columns
from fedmq.shared.serde.tensors import Array

Planted = Mapping[str, Array]  # by column, a value for each class
Targets = Callable[[Planted], Array | None]  # what the plan makes of them
_EXTREMES = (0, 1, 10**6, -(10**6))
_MOST_LABELS = 32  # of the texts in a plan


def guesses(description: Description, classes: int, targets_of: Targets) -> Iterator[tuple[Planted, Sequence[Label]]]:
    """Values that might become the classes 0, 1 and so on, each with the names that the classes would then have."""
    for name, labels in description.labels.categories.items():
        if len(labels) == classes:
            yield {name: np.array(labels)}, labels
    truths, numbers = _truths_and_numbers(description)
    if truths and classes == 2:
        yield dict.fromkeys(truths, np.arange(2)), range(2)
    for codes in (range(classes), range(1, classes + 1), (-1, 1)):
        if numbers and len(codes) == classes and not _takes_other_codes(description, codes, targets_of):
            yield dict.fromkeys(numbers, np.array(codes)), codes
    for name in _texts(description):
        found = _labels_by_class(name, description, targets_of)
        if sorted(found) == list(range(classes)) and (names := _names([found[one] for one in range(classes)])):
            yield {name: np.array([found[one][0] for one in range(classes)])}, names


def decides(planted: Planted, description: Description, targets_of: Targets) -> bool:
    """Whether these values become the classes in their order, whatever the other columns hold."""
    classes = np.arange(len(next(iter(planted.values()))))
    if (targets := targets_of(planted)) is None or not np.array_equal(targets.ravel(), classes):
        return False
    written = _written(description.setup.source)
    for columns, values in ((numeric_columns(description), _EXTREMES), (_texts(description), written)):
        others = [name for name in columns if name not in planted]
        for value in values if others else ():
            targets = targets_of({**dict.fromkeys(others, np.full(len(classes), value)), **planted})
            if targets is None or targets.size != len(classes) or not np.isfinite(targets).all():
                continue
            if not np.array_equal(targets.ravel(), classes):
                return False
    return True


def _takes_other_codes(description: Description, codes: Sequence[int], targets_of: Targets) -> bool:
    """With `grade >= 2`, the second class is more than grade 2."""
    _, numbers = _truths_and_numbers(description)
    written = [label for label in labels_in(description.setup.source) if isinstance(label, int)][:_MOST_LABELS]
    for other in {codes[0] - 1, codes[-1] + 1, 0, *written} - set(codes):
        targets = targets_of(dict.fromkeys(numbers, np.full(2, other)))
        if targets is not None and np.isin(targets, range(len(codes))).any():
            return True
    return False


def _truths_and_numbers(description: Description) -> tuple[list[str], list[str]]:
    truths, numeric = (
        {one.name for one in description.setup.columns if one.type == BOOLEAN},
        numeric_columns(description),
    )
    return [name for name in numeric if name in truths], [name for name in numeric if name not in truths]


def _texts(description: Description) -> list[str]:
    """The columns of text that the plan names."""
    columns = (one for one in description.setup.columns if one.name not in description.inputs.files)
    return named_in(description.setup.source, (one.name for one in columns if one.type == TEXT))


def _written(source: str) -> list[str]:
    """The texts in a plan, and one that it cannot know."""
    return [*[label for label in labels_in(source) if isinstance(label, str)][:_MOST_LABELS], "\0"]


def _labels_by_class(column: str, description: Description, targets_of: Targets) -> dict[float, list[str]]:
    """What the plan makes of each text as a value of this column."""
    found = defaultdict[float, list[str]](list)
    for label in _written(description.setup.source):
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
