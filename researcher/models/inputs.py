"""What a model takes of a cohort's datasets, and whether that can be had for new patients."""

from collections.abc import Sequence

from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.errors import ConfigError
from fedmq.shared.models.description import Description
from fedmq.shared.serde.messages import Inputs, Preparation


def of_cohort(datasets: Sequence[NodeDataset], features: tuple[str, ...]) -> Inputs:
    return Inputs(
        data_type=datasets[0].data_type,
        identifier=next((one.identifier for one in datasets if one.identifier), None),
        features=features,
        files=tuple(datasets[0].files),
        orientation=datasets[0].orientation if len({one.orientation for one in datasets}) == 1 else "",
        preparation=Preparation().with_changes(datasets[0].preparation.changes),
        sites=tuple(one.node for one in datasets),
    )


def require_reproducible(description: Description) -> None:
    """The column of an analysis may depend on all of a site's rows, so it would differ in a file of new patients."""
    if not description.inputs.preparation.applied:
        return
    from fedmq.shared.algorithms.preparation import needed  # It loads DuckDB.

    columns = description.inputs.features or [column.name for column in description.setup.columns]
    if applied := needed(Preparation().with_changes(description.derivations), columns).applied:
        raise ConfigError(
            f"The model needs {applied[0].name!r}, which the step {applied[0].step} of an analysis makes from a site's "
            "rows, so it cannot score new patients. Fit it without that column, or derive that by an expression."
        )
