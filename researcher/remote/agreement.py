"""The one order of columns, and the one numbering of labels, in which a cohort's nodes are read through pointers."""

from collections.abc import Callable, Sequence

from fedmq.shared.algorithms.categories import categories
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.data.schema import NUMERIC, NodeDataset, Schema
from fedmq.shared.data.spelling import Label, label_key, name_key
from fedmq.shared.data.table import TABLE, TEXT
from fedmq.shared.errors import DataError, PolicyError

_GIVE_CLASSES = "List the labels yourself, with `classes=[...]`."


def features(datasets: Sequence[NodeDataset], target: str | None) -> list[str]:
    """Those of the first node. Another's would be left out in silence, so the nodes must have the same."""
    first, *others = (_features_of(dataset, target) for dataset in datasets)
    for dataset, own in zip(datasets[1:], others, strict=True):
        if differing := [name for key, name in (first | own).items() if key not in first or key not in own]:
            raise DataError(
                f"{differing[0]!r} is a feature on only one of {datasets[0].node} and {dataset.node}. Choose the "
                "columns, with `features=[...]`."
            )
    if not first:
        raise DataError("The datasets have no numeric column to make a row of.")
    return list(first.values())


def classes(datasets: Sequence[NodeDataset], target: str, nodes: Callable[[], Nodes]) -> list[Label] | None:
    """The labels of a text target. A numeric one needs none."""
    schema = Schema(datasets)
    schema.require_alike(target)
    if schema.types(target) != {TEXT}:
        return None
    try:
        found = categories(nodes(), [target])
    except PolicyError as error:
        error.advise(_GIVE_CLASSES)
        raise
    if found.keeping_back:
        raise PolicyError(f"A label of {target!r} is too rare for the nodes to name it. {_GIVE_CLASSES}")
    return sorted(found.levels[target], key=lambda label: str(label_key(label)))


def _features_of(dataset: NodeDataset, target: str | None) -> dict[object, str]:
    """Each by a key that all its spellings share."""
    left_out = (name_key(target), name_key(dataset.identifier))
    usable = [name for name, kind in dataset.columns.items() if dataset.data_type != TABLE or kind in NUMERIC]
    return {name_key(name): name for name in usable if name_key(name) not in left_out}
