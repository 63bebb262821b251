"""`fedmq node dataset`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedmq.cli import common
from fedmq.cli.common import HomeOption, JsonOption, YesOption, open_site
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import listed, visible

if TYPE_CHECKING:
    from fedmq.node.site import Site
    from fedmq.node.state.catalog import Dataset

app = common.group("The data that this node offers.")


Id = Annotated[
    str | None,
    typer.Option("--id", metavar="COLUMN", help="The patient's identifier. Rows that share one are one patient."),
]
Hide = Annotated[
    list[str] | None, typer.Option("--hide", metavar="COLUMN", help="Keep a column from every researcher.")
]
Open = Annotated[
    list[str] | None,
    typer.Option("--open", metavar="COLUMN", help="Offer a column although it looks as if it identifies patients."),
]
Rename = Annotated[
    list[str] | None, typer.Option("--rename", metavar="OLD=NEW", help="Offer a column by another name.")
]
Sep = Annotated[
    str | None, typer.Option("--sep", metavar="CHAR", help="What separates the cells: a character, tab or space.")
]
Decimal = Annotated[str | None, typer.Option("--decimal", metavar=".|,", help="The decimal mark.")]
Encoding = Annotated[str | None, typer.Option("--encoding", metavar="NAME", help="Such as utf-8, cp1252 or cp1250.")]
Na = Annotated[
    list[str] | None, typer.Option("--na", metavar="TEXT", help="Another way in which a missing value is written.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--columns", metavar="A,B,...", help="The names of the columns, or which arrays to take."),
]
Header = Annotated[int | None, typer.Option("--header", metavar="LINE", help="The line with the names of the columns.")]
Skip = Annotated[
    list[str] | None, typer.Option("--skip", metavar="LINE,...", help="Lines that are no part of the table.")
]
Sheet = Annotated[str | None, typer.Option("--sheet", metavar="NAME", help="The sheet of a workbook.")]
Dates = Annotated[
    str | None, typer.Option("--dates", metavar="dmy|mdy", help="Whether 01/02/2024 has the day or the month first.")
]
Text = Annotated[
    list[str] | None, typer.Option("--text", metavar="COLUMN", help="Keep a column as the text that it is written as.")
]
Categories = Annotated[
    list[str] | None,
    typer.Option("--categories", metavar="COLUMN=A,B", help="Declare a column's classes, as a privacy budget needs."),
]
Epsilon = Annotated[
    float | None,
    typer.Option("--epsilon", metavar="E", help="A privacy budget, for all researchers together and for good."),
]
Delta = Annotated[
    float | None, typer.Option("--delta", metavar="D", help="The budget's delta, well below 1 / patients.")
]


@app.command()
def add(
    path: Annotated[Path, typer.Argument(help="A table, a file of arrays, or a folder of images or scans.")],
    name: Annotated[str, typer.Option(help="What researchers know it by. It is also a tag.")],
    allow: Annotated[list[str], typer.Option(metavar="USE,...", help="train, evaluate, stats or pointers.")],
    researcher: Annotated[list[str], typer.Option(metavar="NAME|all", help="Who may use it.")],
    tag: Annotated[list[str] | None, typer.Option(help="A word that finds it. Repeatable.")] = None,
    identifier: Id = None,
    hide: Hide = None,
    open: Open = None,
    rename: Rename = None,
    sep: Sep = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    na: Na = None,
    columns: Columns = None,
    header: Header = None,
    skip: Skip = None,
    sheet: Sheet = None,
    dates: Dates = None,
    text: Text = None,
    categories: Categories = None,
    epsilon: Epsilon = None,
    delta: Delta = None,
    home: HomeOption = None,
    yes: YesOption = False,
) -> None:
    """Register data, say who may do what with it, and see how it was read."""
    given = locals()
    from fedmq.node.governance import registration
    from fedmq.node.state.ledger import Budget
    from fedmq.node.state.reading import Reading, from_flags

    site, access = open_site(home), {"allow": common.split(allow), "researchers": common.split(researcher)}
    if not all(access.values()):
        raise ConfigError("Say who may use the dataset, with --researcher, and for what, with --allow.")
    reading, budget = Reading(**from_flags(given)), Budget.of(epsilon, delta)
    if not yes and common.at_terminal():
        from fedmq.cli import settling

        reading = reading.plus(settling.ask(site, name, path, reading, is_new=True))
    _print(site, registration.add(site, path, name, access, common.split(tag), reading, budget))


@app.command()
def update(
    name: str,
    identifier: Id = None,
    hide: Hide = None,
    open: Open = None,
    rename: Rename = None,
    sep: Sep = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    na: Na = None,
    columns: Columns = None,
    header: Header = None,
    skip: Skip = None,
    sheet: Sheet = None,
    dates: Dates = None,
    text: Text = None,
    categories: Categories = None,
    epsilon: Epsilon = None,
    delta: Delta = None,
    home: HomeOption = None,
    yes: YesOption = False,
) -> None:
    """Accept that the file has changed, and drop every copy of what it held. Earlier flags still apply."""
    given = locals()
    from fedmq.node.governance import registration
    from fedmq.node.state.ledger import Budget
    from fedmq.node.state.reading import from_flags

    site = open_site(home)
    old = site.catalog.get(name)
    if epsilon is not None and delta is None and (balance := site.ledger.balance(old)):
        delta = balance.delta
    reading = old.reading.plus(from_flags(given))
    if not yes and common.at_terminal():
        from fedmq.cli import settling

        reading = reading.plus(settling.ask(site, name, registration.file_behind(old), reading, is_new=False))
    _print(site, registration.update(site, name, reading, Budget.of(epsilon, delta)))


@app.command("list")
def list_datasets(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List the datasets."""
    site = open_site(home)
    datasets = site.catalog.all()
    rows = [site.about(dataset) for dataset in datasets]
    columns = ["name", "data_type", "rows", "tags", "allow", "researchers", "file"]
    common.show(rows, as_json, "No datasets. Add one with `fedmq node dataset add`.", columns)
    for dataset in datasets:
        if dataset.unsettled and not as_json:
            print(visible(_waiting(dataset)))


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


def _waiting(dataset: "Dataset") -> str:
    return (
        f"{dataset.name} waits for you: {listed(map(repr, dataset.unsettled))} may identify patients. "
        f"Settle that with `fedmq node dataset update {dataset.name}`."
    )


def _print(site: "Site", dataset: "Dataset") -> None:
    from fedmq.node.governance import registration
    from fedmq.shared.serde.messages import EVERYONE, Role

    facts = site.about(dataset)
    print(visible(f"{dataset.name}: {dataset.rows:,} rows from {facts['path']} ({facts['file']})"))
    print(f"patients: {dataset.patients:,}")
    for key in ("tags", "allow", "researchers", "hidden"):
        print(visible(f"{key}: {listed(facts[key], 100)}"))
    if dataset.unsettled:
        print(visible(_waiting(dataset)))
    known = {EVERYONE, *site.home.membership().names(Role.RESEARCHER)} if site.home.joined else facts["researchers"]
    if strangers := [name for name in facts["researchers"] if name not in known]:
        print(f"This node knows no researcher named {listed(strangers)} yet. Names are case-sensitive.")
    if budget := facts["budget"]:
        print(f"budget: epsilon {budget['spent']:.4g} of {budget['epsilon']:g} is spent, at delta {budget['delta']:g}")
    print("", *map(visible, dataset.notes), *[""] * bool(dataset.notes), sep="\n")
    common.show(registration.preview(registration.stored(site, dataset)), False, "It has no columns.")
