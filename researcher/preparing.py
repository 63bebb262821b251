"""What a criterion or a derived column does to a cohort's schema. A mistake is named here, before any node is asked."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedmq.researcher.models.fitted import FittedModel
from fedmq.shared.algorithms.analysis import OwnColumn
from fedmq.shared.algorithms.fit import Fit
from fedmq.shared.algorithms.preparation import Prepared, reads
from fedmq.shared.algorithms.validation import require_derived_alike, require_known_nodes
from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.data.table import DATE, TEXT, Series, Table
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.serde.messages import Change, Derivation, Derive
from fedmq.shared.text import listed


def derivation(name: str, value: object, nodes: Sequence[str], datasets: Sequence[NodeDataset]) -> Change:
    if isinstance(value, str):
        return Derive(name, value)
    if isinstance(value, OwnColumn):
        require_derived_alike(value.columns, value.preparation, datasets)
        return value.as_change(name)
    if isinstance(value, FittedModel):
        require_derived_alike(value.learned.columns, value.preparation, datasets)
        return value.learned.as_change(name)
    if isinstance(value, Fit):
        require_derived_alike(value.predictor.columns, value.preparation, datasets)
        require_known_nodes(value.predictor, nodes)
        return value.predictor.as_change(name)
    if not isinstance(value, Mapping) or not value or not all(isinstance(one, str) for one in value.values()):
        raise ConfigError(
            f'{name} must be an expression such as "age >= 65", a dict of those by node, a fitted model, or what a '
            "`@fedmq.column` step gives."
        )
    if unknown := [node for node in value if node not in nodes]:
        raise ConfigError(f"{listed(unknown)} is not in this cohort. Its nodes: {listed(nodes)}.")
    return Derive(name, by_node=dict(value))


def changed(datasets: Iterable[NodeDataset], change: Change) -> list[NodeDataset]:
    reads(change)  # It parses the expressions, also where there is no dataset.
    found, known = [], dict[object, dict[str, str]]()
    for dataset in datasets:
        own = change.expression_at(dataset.node) if isinstance(change, Derive) else None
        key = (own, *dataset.columns.items(), dataset.identifier, *dataset.unsettled)
        if key not in known:
            try:
                table = Prepared.of(dataset.node, _without_rows(dataset), None).after(change, any_expression=True).table
            except DataError as error:
                raise DataError(str(error), node=dataset.node) from None
            known[key] = {name: series.type for name, series in table.columns.items()}
        replaced = dataset.types.own(change.name) if isinstance(change, Derivation) else None
        preparation = dataset.preparation.with_changes([*dataset.preparation.changes, change])
        whole = tuple(name for name in dataset.whole if name != replaced)
        found.append(replace(dataset, columns=known[key], whole=whole, preparation=preparation))
    return found


def _without_rows(dataset: NodeDataset) -> Table:
    """Only its node knows whether a date has a zone. One that has can be compared with any time."""
    columns = {
        name: Series(
            kind, np.zeros(0, np.int64 if kind in (TEXT, DATE) else np.float64), zone="UTC" if kind == DATE else None
        )
        for name, kind in dataset.columns.items()
    }
    unsettled = dict.fromkeys(dataset.unsettled, "something that identifies patients")
    return Table(columns, identifier=dataset.identifier, unsettled=unsettled)
