"""`fedmq run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedmq.cli import common
from fedmq.cli.common import JsonOption
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import listed, visible

if TYPE_CHECKING:
    from fedmq.researcher.training.manifest import Manifest

app = common.group("For the researcher: compare runs, look at one, export its model, stop it, or remove it.")

Directory = Annotated[Path, typer.Argument(metavar="DIR", help="The run's directory.")]
OwnHome = Annotated[Path | None, typer.Option(help="The researcher's home. Default: the one that ran it.")]


@app.command("list")
def list_runs(
    directories: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Runs, or folders with runs in them.")],
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw their curves, as PNG, SVG or PDF.")
    ] = None,
    metric: Annotated[str | None, typer.Option(help="The one to draw. Default: the first that they validate.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List runs, with the settings in which they differ and their best and last metrics."""
    from fedmq.researcher.display.comparison import compare

    runs = compare(directories)
    common.show(common.records(runs.reset_index()), as_json, "")
    if plot:
        from matplotlib.figure import Figure

        figure = Figure((7, 4), layout="constrained")
        if plot.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise ConfigError(f"--plot takes a file that ends in .png, .svg or .pdf, not {plot}.")
        runs.plot(metric, figure.subplots())
        figure.savefig(plot)


@app.command()
def export(
    directory: Directory,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The folder to write.")],
    round: Annotated[str, typer.Option(help="last, best, or the number of one that is kept.")] = "last",
    intended_use: Annotated[str, typer.Option(metavar="TEXT", help="For the model's card.")] = "",
) -> None:
    """Write a run's model as a folder that loads without fedmq. It asks no node, and runs the directory's plan.py."""
    from fedmq.researcher.models.trained import Trained
    from fedmq.researcher.training.run import Run
    from fedmq.researcher.training.run_directory import RunDirectory
    from fedmq.researcher.training.settings import Settings

    run = Run.stored_in(RunDirectory(directory), Settings.without_plugins)
    run.reopen(None, None, ())
    with run.pinned(int(round) if round.isdecimal() else round) as number:
        Trained(run, number).export(out.expanduser(), intended_use)
    print(visible(f"Wrote the model of round {number} to {out}. Its MODEL_CARD.md says how to use it."))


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
        parents = [{"id": one.id, "directory": one.directory, "round": one.round} for one in manifest.lineage]
        facts = {"id": manifest.id, **experiment, "nodes": nodes, "forked_from": parents[-1] if parents else None}
        return common.print_json(facts | {"rounds": list(map(vars, reports))})
    print(f"Run {manifest.id} of the plan {experiment['plan'][:12]}, on {listed(nodes)}")
    for parent in manifest.lineage[-1:]:
        print(visible(f"Forked from {parent.directory} after round {parent.round}"))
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
    common.show(rows, False, "No round is done yet.")
    for last in reports[-1:]:
        for node, reason in last.reasons.items():
            print(visible(f"In round {last.round}, {node}: {reason}"))
    return None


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
def cancel(directory: Directory, home: OwnHome = None) -> None:
    """Stop a run's work, here and on every node. The run can be continued later."""
    from fedmq.researcher.federation import connect
    from fedmq.researcher.training import calls
    from fedmq.researcher.training.run_directory import RunDirectory

    stored = RunDirectory(directory)
    home = _home_of(manifest := stored.manifest(), home)
    stored.mark_cancelled()
    if manifest.simulated:
        return print("Cancelled. The simulation that runs it stops its own nodes.")
    with connect(home) as federation:
        offline = calls.cancel(federation.client, stored)
    return print(f"Cancelled. {listed(offline)} will drop the work when back online." if offline else "Cancelled.")


@app.command()
def remove(
    directory: Directory,
    home: OwnHome = None,
    despite_forks: Annotated[bool, typer.Option("--despite-forks", help="Also if it has been forked.")] = False,
) -> None:
    """Delete all that the nodes hold of a run, with their local layers. DIR keeps its history and models."""
    from fedmq.researcher.federation import connect
    from fedmq.researcher.training import ending
    from fedmq.researcher.training.run_directory import RunDirectory

    stored = RunDirectory(directory)
    home = _home_of(manifest := stored.manifest(), home)
    if manifest.simulated:
        ending.remove(None, stored, despite_forks)
        return print("Removed what its simulated nodes held.")
    with connect(home) as federation:
        ending.remove(federation.client, stored, despite_forks)
    return print(f"Told {listed(manifest.datasets)} to delete the run. A node that is offline does so when it is back.")


def _home_of(manifest: "Manifest", given: Path | None) -> Path:
    from fedmq.shared.serde.messages import Role
    from fedmq.shared.trust.home import Home

    home, owner = given or Path(manifest.home), manifest.researcher
    if owner and not manifest.simulated and (name := Home.open(home, Role.RESEARCHER).name) != owner:
        raise ConfigError(f"This run is {owner}'s, and {home} is the home of {name}.")
    return home
