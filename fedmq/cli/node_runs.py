"""`fedmq node run`."""

from typing import Annotated

import typer

from fedmq.cli import common
from fedmq.cli.common import HomeOption, JsonOption, YesOption, open_site

app = common.group("The training runs that this node takes part in, and what it keeps of them.")
_Id = Annotated[str, typer.Argument(metavar="ID", help="A run's id, or its start.")]


@app.command("list")
def list_runs(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List the runs, with the disk that each takes."""
    from fedmq.node.jobs import oversight

    site = open_site(home)
    rows = [
        run | {"last_used": common.moment(run["last_used"])} | oversight.kept_of(site, run["researcher"], run["id"])
        for run in oversight.runs(site)
    ]
    if not as_json:
        rows = [row | {"plan": str(row["plan"])[:12]} for row in rows]
        rows = [row | {key: f"{row[key]:,.1f}" for key in row if key.endswith("_mib")} for row in rows]
    common.show(rows, as_json, "No runs.")


@app.command()
def cancel(
    id: _Id,
    lift: Annotated[bool, typer.Option("--lift", help="Allow the run again.")] = False,
    home: HomeOption = None,
) -> None:
    """Stop a run, and refuse it and any new run of its plan on its dataset. Its state stays."""
    from fedmq.node.jobs import oversight

    site = open_site(home)
    oversight.set_cancelled(site, run := oversight.find_run(site, id), not lift)
    print(f"The run {run.run} may go on." if lift else f"Cancelled the run {run.run}.")


@app.command()
def remove(id: _Id, home: HomeOption = None, yes: YesOption = False) -> None:
    """Delete all that this node keeps of a run, its local layers too. It cannot go on here afterwards."""
    from fedmq.node.jobs import oversight

    site = open_site(home)
    run = oversight.find_run(site, id)
    common.confirm(f"Delete the run {run.run} for good, with any local layers?", yes)
    oversight.remove_run(site, run)
    print(f"Removed the run {run.run}.")
