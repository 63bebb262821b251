"""`fedmq node dataset`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedmq.cli import common
from fedmq.cli.common import HomeOption, JsonOption, YesOption, open_site
from fedmq.cli.dataset_flags import with_flags
from fedmq.node.state import options
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import listed, visible

if TYPE_CHECKING:
    from fedmq.node.site import Site
    from fedmq.node.state.catalog import Dataset
    from fedmq.node.state.ledger import Budget

app = common.group("The data that this node offers.")
_NOTES_SHOWN = 200


@app.command()
@with_flags(options.ALL)
def add(
    name: Annotated[str, typer.Option(help="What researchers know it by. It is also a tag.")],
    allow: Annotated[list[str], typer.Option(metavar="USE,...", help="train, evaluate, stats, boost or pointers.")],
    researcher: Annotated[list[str], typer.Option(metavar="NAME|all", help="Who may use it.")],
    path: Annotated[
        Path | None, typer.Argument(help="A table, a file of arrays, or a folder of images, scans or Parquet files.")
    ] = None,
    tag: Annotated[list[str] | None, typer.Option(help="A word that finds it. Repeatable.")] = None,
    home: HomeOption = None,
    yes: YesOption = False,
    **flags: Any,
) -> None:
    """Register data, say who may do what with it, and see how it was read."""
    from fedmq.node.governance import registration
    from fedmq.node.state.ledger import Budget
    from fedmq.node.state.query import Query
    from fedmq.node.state.reading import Reading, from_flags

    site, access = open_site(home), {"allow": common.split(allow), "researchers": common.split(researcher)}
    if not all(access.values()):
        raise ConfigError("Say who may use the dataset, with --researcher, and for what, with --allow.")
    of_database = _of_database(flags)
    if (path and of_database) or not (path or flags["url"]):
        raise ConfigError("Give either the path of a file or a folder, or --database URL with --table or --query.")
    data = path or Query(**of_database)
    reading, budget = Reading(**from_flags(flags)), Budget.of(flags["epsilon"], flags["delta"])
    if not yes and common.at_terminal():
        from fedmq.cli import settling

        reading = reading.plus(settling.ask(site, name, data, reading, is_new=True))
    _print(site, registration.add(site, data, name, access, common.split(tag), reading, budget))


@app.command()
@with_flags(options.ALL)
def update(
    name: str,
    path: Annotated[Path | None, typer.Argument(help="Where its file or folder is now, if that has moved.")] = None,
    now: Annotated[list[str] | None, typer.Option(metavar="OLD=NEW", help="The file's new name for a column.")] = None,
    forget: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Drop what earlier flags said of it, --hide too.")
    ] = None,
    home: HomeOption = None,
    yes: YesOption = False,
    **flags: Any,
) -> None:
    """Read the file or the database again, and drop every copy of what it held. Earlier flags still apply."""
    from fedmq.node.governance import registration
    from fedmq.node.state.reading import from_flags, pairs

    site = open_site(home)
    old = site.catalog.get(name)
    if path and _of_database(flags):
        raise ConfigError("Give either the path of a file or a folder, or the flags of a database.")
    data, reading = path or registration.source_of(old, _of_database(flags)), old.reading
    if unknown := [column for column in forget or () if column not in (*reading.named_columns, *reading.open)]:
        raise ConfigError(f"No flag speaks of {unknown[0]!r}. They speak of: {listed(reading.named_columns, 60)}.")
    for column, new in [*pairs(now or [], "--now takes OLD=NEW.").items(), *dict.fromkeys(forget or []).items()]:
        reading = reading.with_column_as(column, new)
    reading = reading.plus(from_flags(flags))
    if not yes and common.at_terminal():
        from fedmq.cli import settling

        reading = reading.plus(settling.ask(site, name, data, reading, is_new=False))
    _print(site, registration.update(site, old, data, reading, _budget(site, old, flags)))


@app.command()
@with_flags(options.OF_A_BUDGET)
def edit(
    name: str,
    allow: Annotated[list[str] | None, typer.Option(metavar="USE,...", help="All its uses. '' closes it.")] = None,
    researcher: Annotated[list[str] | None, typer.Option(metavar="NAME|all", help="All who may use it.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="All its tags. Repeatable.")] = None,
    home: HomeOption = None,
    **flags: Any,
) -> None:
    """Change who may do what with a dataset, its tags or its budget. Work that is no longer allowed stops."""
    from fedmq.node.governance import access

    site = open_site(home)
    facts = site.about(dataset := site.catalog.get(name))
    given = {"allow": allow, "researchers": researcher, "tags": tag}
    chosen = {key: common.split(values) if values else facts[key] for key, values in given.items()}
    tags = chosen.pop("tags")
    access.edit(site, name, chosen, tags, _budget(site, dataset, flags))
    _print_access(site, site.catalog.get(name))


@app.command("list")
def list_datasets(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List the datasets."""
    site = open_site(home)
    datasets = site.catalog.all()
    rows = [site.about(dataset) for dataset in datasets]
    columns = ["name", "data_type", "rows", "tags", "allow", "researchers", "file"]
    common.show(rows, as_json, "No datasets. Add one with `fedmq node dataset add`.", columns)
    for dataset in () if as_json else datasets:
        _print_waiting(dataset)


@app.command()
def show(name: str, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show how a dataset was read, and who may use it."""
    site = open_site(home)
    dataset = site.catalog.get(name)
    common.print_json(site.about(dataset)) if as_json else _print(site, dataset)


@app.command()
def remove(name: str, home: HomeOption = None, yes: YesOption = False) -> None:
    """Stop offering a dataset. Your file stays where it is."""
    from fedmq.node.governance import registration

    site = open_site(home)
    common.confirm(f"Remove {site.catalog.get(name).name}, and the approvals for it?", yes)
    registration.remove(site, name)
    print(f"Removed {name}.")


@app.command()
def spent(name: str, epsilon: float, home: HomeOption = None, yes: YesOption = False) -> None:
    """Say how much of a budget was spent in all, after the home was restored or copied. That cannot be undone."""
    from fedmq.node.governance import access

    site = open_site(home)
    dataset = site.catalog.get(name)
    common.confirm(
        f"Record that epsilon {epsilon:g} of the budget of {name} is spent? It cannot be lowered again.", yes
    )
    access.state_spent(site, dataset, epsilon)
    print(f"Of the budget of {name}, epsilon {epsilon:g} is spent.")


def _budget(site: "Site", dataset: "Dataset", flags: Mapping[str, Any]) -> "Budget | None":
    """A new limit keeps the delta, unless that is given too."""
    from fedmq.node.state.ledger import Budget

    epsilon, delta = flags["epsilon"], flags["delta"]
    return Budget.of(epsilon, site.ledger.delta(dataset) if delta is None and epsilon is not None else delta)


def _of_database(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Query` that were given. Each clears its alternative, so that an update can change over."""
    from fedmq.node.state.query import text_of

    given = {"url": flags["url"]} if flags["url"] else {}
    if flags["table"] or flags["sql_file"]:
        sql = flags["sql_file"] and text_of(flags["sql_file"])
        given |= {"table": flags["table"], "sql_file": flags["sql_file"], "sql": sql}
    if flags["password_env"] or flags["password_file"]:
        given |= {"password_env": flags["password_env"], "password_file": flags["password_file"]}
    return given


def _print_waiting(dataset: "Dataset") -> None:
    update = f"`fedmq node dataset update {dataset.name}`"
    if dataset.unsettled:
        columns = listed(map(repr, dataset.unsettled))
        print(visible(f"{dataset.name} waits for you: {columns} may identify patients. Settle that with {update}."))
    if dataset.changes:
        print(f"{dataset.name} waits for you: this fedmq reads it differently. Accept that with {update}.")
        _print_notes(dataset.changes, indent="  ")


def _print_notes(notes: Sequence[str], indent: str = "") -> None:
    for note in notes[:_NOTES_SHOWN]:
        print(indent + visible(note))
    if len(notes) > _NOTES_SHOWN:
        print(f"{indent}`fedmq node dataset show NAME --json` has {len(notes) - _NOTES_SHOWN:,} more.")


def _print_access(site: "Site", dataset: "Dataset") -> None:
    from fedmq.node.governance import access
    from fedmq.node.state.ledger import why_held

    facts = site.about(dataset)
    for key in ("tags", "allow", "researchers", "hidden"):
        print(visible(f"{key}: {listed(facts[key], 100)}"))
    _print_waiting(dataset)
    if budget := facts["budget"]:
        print(f"budget: epsilon {budget['spent']:.4g} of {budget['epsilon']:g} is spent, at delta {budget['delta']:g}")
    if facts["budget_shared_with"]:
        print(f"It shares that budget with {listed(facts['budget_shared_with'])}.")
    if facts["budget_held"]:
        print(why_held(facts["name"]))
    _print_notes(access.remarks(site, dataset))


def _print(site: "Site", dataset: "Dataset") -> None:
    from fedmq.node.datasets.preview import classes, preview
    from fedmq.node.governance import registration

    state = site.about(dataset)["file"]
    remark = "" if state == "unchanged" else f" ({state})"
    print(visible(f"{dataset.name}: {dataset.rows:,} rows from {dataset.source}{remark}"))
    print(f"patients: {dataset.patients:,}")
    _print_access(site, dataset)
    print()
    if dataset.notes:
        _print_notes(dataset.notes)
        print()
    common.show(preview(table := registration.stored(site, dataset)), False, "It has no columns.")
    if counts := classes(table):
        print(f"\nclasses: {listed((f'{label} ({count:,})' for label, count in counts.items()), 100)}")
