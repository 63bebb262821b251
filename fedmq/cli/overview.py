"""What a researcher can see of the federation: `nodes` and `datasets`."""

import warnings
from typing import Annotated

import typer

from fedmq.cli import common
from fedmq.cli.common import HomeOption, JsonOption
from fedmq.shared.text import listed

app = typer.Typer()

Timeout = Annotated[float, typer.Option(min=0.1, help="Seconds to wait for a node that is silent.")]


@app.command()
def nodes(home: HomeOption = None, timeout: Timeout = 10, as_json: JsonOption = False) -> None:
    """For the researcher: list the nodes, with their load and their versions."""
    from fedmq.researcher.federation import connect

    with connect(home) as federation:
        found = federation.nodes(timeout)
    common.print_json(list(map(vars, found))) if as_json else print(found or "The federation has no nodes yet.")


@app.command()
def datasets(home: HomeOption = None, timeout: Timeout = 10, as_json: JsonOption = False) -> None:
    """For the researcher: list the datasets that are open to you."""
    from fedmq.researcher.federation import connect

    with connect(home) as federation, warnings.catch_warnings(action="ignore"):
        rows = common.records(federation.datasets(timeout))
    for row in () if as_json else rows:
        row["columns"] = row["columns"] and listed(row["columns"], 6)
        row["name"] = row["name"] or "(no answer)"
    common.show(rows, as_json, "No dataset is open to you. Its owner opens one with `--researcher`.")
