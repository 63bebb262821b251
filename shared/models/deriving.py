"""A cohort's derived columns, made for new patients."""

from collections.abc import Sequence
from dataclasses import replace

from fedmq.shared.algorithms.preparation import Prepared, at_node, reads
from fedmq.shared.data.spelling import Spelled, name_key
from fedmq.shared.data.table import Table
from fedmq.shared.models.description import Description
from fedmq.shared.serde.messages import Apply


def sources(description: Description, columns: Sequence[str]) -> list[str]:
    """The columns that these are made from."""
    found = list(columns)
    for change in reversed(description.derivations):
        if name_key(change.name) in map(name_key, found):
            found += reads(change)
    return found[len(columns) :]


def derived(table: Table, description: Description) -> tuple[Table, dict[str, list[str]]]:
    """The table with them. Those that cannot be made, such as an outcome, come apart, each with what it lacks."""
    lacking: dict[str, list[str]] = {}
    for change in at_node(description.site, description.derivations):
        is_applied = isinstance(change, Apply)  # A model that needs such a column is neither exported nor delivered.
        if absent := [change.name] if is_applied else [name for name in reads(change) if name not in table.columns]:
            known = Spelled(lacking)
            lacking[change.name] = [source for name in absent for source in known.get(name, [name])]
            stale = table.columns.own(change.name)
            table = replace(table, columns={name: one for name, one in table.columns.items() if name != stale})
        else:
            table = Prepared.of(description.site, table, None).after(change, any_expression=True).table
    return table, lacking
