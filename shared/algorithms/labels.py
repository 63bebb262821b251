"""What the nodes of a run must agree on before they train: the labels of its targets, and its number of features."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fedmq.shared.algorithms.categories import Levels, gather_labels, name_labels, read_labels
from fedmq.shared.algorithms.plan_step import PlanRows, PlanStep
from fedmq.shared.algorithms.step import Nodes, Sums
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import DataError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde.messages import Labels
from fedmq.shared.text import listed

_CLASSES = ""  # in the place of a column's name


@dataclass(frozen=True)
class Inspect(PlanStep):
    name = "inspect"
    known: Levels

    def sums(self, rows: PlanRows, gate: Gate) -> Sums:
        own = rows.labels()
        found = {**own.categories, _CLASSES: _numbering(own.classes, gate.thresholds.min_cell)}
        return {**name_labels(found, self.known, gate, gate.thresholds.min_cell), "features": gate.once(own.features)}


def _numbering(classes: Mapping[Label, int], least: int) -> Mapping[Label, int]:
    """Many small classes that are numbered from 0 without a gap say nothing but how many there are."""
    rare = sum(patients < least for patients in classes.values())
    if set(classes) == set(range(len(classes))) and rare >= max(least, len(classes) / 2):
        return dict.fromkeys(classes, least)
    return classes


def agreed_labels(clear: Nodes, pooled: Nodes | None) -> Labels:
    """Each node names its common labels. If that leaves some out, and counts can be `pooled`, those are added."""
    features, textual = dict[str, int](), list[str]()

    def ask(known: Levels) -> Iterable[Sums]:
        parts = clear.parts(Inspect(known))
        for [node], part in parts.items():
            features[node] = int(part["features"])
            classes = read_labels([part]).levels.get(_CLASSES, ())
            if any(map(_is_text, classes)) and node not in textual:
                textual.append(node)
        return parts.values()

    found = gather_labels(ask, pooled=False)
    first = min(features)
    for node, count in features.items():
        if count != features[first]:
            raise DataError(f"X has {count} features here, and {features[first]} on {first}.", node=node)
    if found.keeping_back and pooled:
        found = gather_labels(lambda known: pooled.parts(Inspect(known)).values(), pooled=True)
    classes = found.levels.pop(_CLASSES, [])
    if any(map(_is_text, classes)) and not all(map(_is_text, classes)):
        raise DataError(f"The classes are text on {listed(textual)}, and numbers on other nodes.")
    categories = {name: tuple(labels) for name, labels in sorted(found.levels.items())}
    return Labels(categories, tuple(classes), features[first])


def _is_text(label: Label) -> bool:
    return isinstance(label, str)
