"""The card of boosted trees or a fitted estimator, with the sections of a run's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedmq.researcher.models import card
from fedmq.researcher.models.markdown import code, table
from fedmq.shared.algorithms.evaluation import Evaluation
from fedmq.shared.algorithms.forest import Forest
from fedmq.shared.algorithms.learned import Learned
from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.models.description import Description
from fedmq.shared.text import listed

_Evaluations = Sequence[tuple[str, Evaluation]]  # each with the rows that it was on
_GIVES = {"components": "each row's principal components", "clusters": "the number of each row's cluster"}


@dataclass(frozen=True, kw_only=True)
class Training:
    """How a model came about. It was fitted on `rows`, and `dropped` lacked a value."""

    method: str
    settings: Mapping[str, object]
    datasets: Sequence[NodeDataset]
    rows: int
    dropped: int
    researcher: str
    secure: bool
    versions: Mapping[str, str]

    def describe(self, datasets: Sequence[NodeDataset]) -> str:
        """The rows of a cohort, beside those that the model was fitted on."""

        def rows_of(some: Sequence[NodeDataset]) -> list[object]:
            return [(one.node, one.dataset, one.preparation.criteria) for one in some]

        if rows_of(datasets) == rows_of(self.datasets):
            return "the rows that it was fitted on, which is optimistic"
        sites = listed((f"{one.dataset} at {one.node}" for one in datasets), 100)
        return ", ".join([sites, *(f"where {criterion}" for criterion in datasets[0].where)])


def text(model: Learned, training: Training, description: Description, evaluations: _Evaluations, use: str) -> str:
    sections = {
        "Training data": [
            table(["Site", "Dataset"], ([code(one.node), code(one.dataset)] for one in training.datasets)),
            f"Together they had {training.rows:,} rows. Another {training.dropped:,} were left out, for a gap.",
            *card.preparation(training.datasets[0].preparation),
        ],
        "Performance": _performance(evaluations),
        "Inputs": [*card.inputs(description), *_labels(model)],
        "Outputs": [
            f"It gives {_GIVES[model.family]}."
            if model.family in _GIVES
            else f"It predicts {code(model.outcome.name)}.",
            f"Its classes are {listed(map(code, model.classes), 100)}, in this order." if model.classes else "",
        ],
        "Privacy": [
            "It was fitted without differential privacy, so it may reveal training rows.",
            "The sites' sums were added up in a secure sum." if training.secure else "",
        ],
        "Settings": [card.pairs("Setting", training.settings)],
        "Versions": [card.pairs("Package", training.versions)],
    }
    return card.assembled(training.method, f"Fitted by {code(training.researcher)}.", use, sections)


def _performance(evaluations: _Evaluations) -> list[str]:
    rows = dict[tuple[str, str], list[str]]()
    for on, found in evaluations:
        rows |= card.measured(on, vars(found))
    if not rows:
        return ["**This model has not been measured.** Call its `evaluate`, and export or deliver it again."]
    return [table(card.MEASURES, rows.values())]


def _labels(model: Learned) -> list[str]:
    if not isinstance(model, Forest):
        return []
    lines = [
        f"- {code(one.column)} is one of {listed(map(code, one.labels), 50)}."
        + (" Any other label counts as missing." if one.has_rare else "")
        for one in model.features
        if one.labels is not None
    ]
    return ["Any value may be missing.", "\n".join(lines)]
