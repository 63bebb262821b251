"""`fedmq run`."""

from pathlib import Path
from typing import Annotated

import typer

from fedmq.cli import common
from fedmq.cli.common import JsonOption
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import listed, visible

app = common.group("For the researcher: look at a run, report on it, or stop it.")

Directory = Annotated[Path, typer.Argument(metavar="DIR", help="The run's directory.")]


@app.command()
def show(directory: Directory, as_json: JsonOption = False) -> None:
    """Show a run's settings and rounds. It may be running."""
    from fedmq.researcher.training.reports import validation_metrics
    from fedmq.researcher.training.run_directory import RunDirectory

    stored = RunDirectory(directory)
    manifest = stored.manifest()
    stored.refresh()
    experiment, nodes = vars(manifest.experiment), [one.node for one in manifest.cohort]
    reports = [record.report for record in stored.records]
    if as_json:
        return common.print_json({"id": manifest.id, **experiment, "nodes": nodes, "rounds": list(map(vars, reports))})
    print(f"Run {manifest.id} of the plan {experiment['plan'][:12]}, on {listed(nodes)}")
    for key, value in (experiment["fields"] | experiment["settings"]).items():
        if value:
            print(visible(f"  {key} = {value}"))
    rows = [
        {
            "round": r.round,
            **({} if experiment["settings"]["dp"] else {"loss": r.loss}),
            **validation_metrics(r),
            "nodes": len(r.nodes),
            "missing": r.missing,
            "seconds": r.seconds,
        }
        for r in reports
    ]
    print()
    return common.show(rows, False, "No round is done yet.")


@app.command()
def report(
    directory: Directory, out: Annotated[Path | None, typer.Option(help="Default: report.html in DIR.")] = None
) -> None:
    """Write a run's curves, evaluation, privacy and settings as one HTML page."""
    from fedmq.researcher.display.report import render
    from fedmq.researcher.training.run_directory import RunDirectory

    html, out = render(stored := RunDirectory(directory)), out or stored.path / "report.html"
    out.write_text(html, encoding="utf-8")
    print(f"Wrote {out}")


@app.command()
def cancel(
    directory: Directory,
    home: Annotated[Path | None, typer.Option(help="The researcher's home. Default: the one that ran it.")] = None,
) -> None:
    """Stop a run's work, here and on every node. The run can be continued later."""
    from fedmq.researcher.federation import connect
    from fedmq.researcher.training import calls
    from fedmq.researcher.training.run_directory import RunDirectory
    from fedmq.shared.serde.messages import Role
    from fedmq.shared.trust.home import Home

    stored = RunDirectory(directory)
    manifest = stored.manifest()
    home, owner = home or Path(manifest.home), manifest.researcher
    if owner and not manifest.simulated and (name := Home.open(home, Role.RESEARCHER).name) != owner:
        raise ConfigError(f"This run is {owner}'s, and {home} is the home of {name}.")
    stored.mark_cancelled()
    if manifest.simulated:
        return print("Cancelled. The simulation that runs it stops its own nodes.")
    with connect(home) as federation:
        offline = calls.cancel(federation.client, stored)
    return print(f"Cancelled. {listed(offline)} will drop the work when back online." if offline else "Cancelled.")
