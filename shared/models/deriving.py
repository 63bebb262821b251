"""A cohort's derived columns, made for new patients."""

from dataclasses import replace

from fedmq.shared.algorithms.preparation import Prepared, reads
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.table import Table
from fedmq.shared.models.description import Description
from fedmq.shared.serde.messages import Derive


def sources(description: Description) -> list[str]:
    """The columns that they are made from."""
    return [name for change in description.derivations for name in reads(change)]


def derived(table: Table, description: Description) -> tuple[Table, dict[str, list[str]]]:
    """The table with them. Those that cannot be made, such as an outcome, come apart, each with what it lacks."""
    lacking: dict[str, list[str]] = {}
    for change in description.derivations:
        if isinstance(change, Derive) and change.by_node:
            if not (own := change.expression_at(description.site)):
                continue
            change = Derive(change.name, own)
        if absent := [name for name in reads(change) if name not in table.columns]:
            known = Spelled(lacking)
            lacking[change.name] = [source for name in absent for source in known.get(name, [name])]
            stale = table.columns.own(change.name)
            table = replace(table, columns={name: one for name, one in table.columns.items() if name != stale})
        else:
            table = Prepared.of(description.site, table, None).after(change, any_expression=True).table
    return table, lacking
