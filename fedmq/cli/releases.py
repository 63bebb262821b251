"""`fedmq node release`."""

from typing import TYPE_CHECKING, Annotated

import typer

from fedmq.cli import common
from fedmq.cli.common import HomeOption, JsonOption, YesOption, open_site
from fedmq.shared.text import visible

if TYPE_CHECKING:
    from fedmq.node.state.releases import Release

app = common.group("The values, computed from your data through pointers, that researchers ask to have.")

Number = Annotated[int, typer.Argument(metavar="ID")]


@app.command("list")
def list_releases(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List the requests. Those that are pending come with their value, and the operations that made it."""
    releases = open_site(home).releases.all()
    columns = ["id", "status", "researcher", "asked", "reason"]
    common.show(list(map(_facts, releases)), as_json, "No researcher has asked for a value.", columns)
    for release in releases:
        if release.status == "pending" and not as_json:
            _print(release)


@app.command()
def approve(number: Number, home: HomeOption = None, yes: YesOption = False) -> None:
    """Let the researcher get this one value."""
    from fedmq.node.governance import review

    site = open_site(home)
    _print(release := site.releases.pending(number))
    common.confirm(f"Release this to {release.name}?", yes)
    print(f"Released to {review.decide_release(site, number, 'approved').name}.")


@app.command()
def reject(
    number: Number,
    reason: Annotated[str, typer.Option(help="Why. The researcher is told.")] = "",
    home: HomeOption = None,
) -> None:
    """Keep the value here."""
    from fedmq.node.governance import review

    print(f"Rejected the request of {review.decide_release(open_site(home), number, 'rejected', reason).name}.")


def _facts(release: "Release") -> dict[str, object]:
    keys = ("id", "status", "reason", "value", "cautions", "operations", "poisoned", "decided_by")
    own = {key: vars(release)[key] for key in keys}
    return own | {"datasets": release.datasets, "researcher": release.name, "asked": common.moment(release.asked)}


def _print(release: "Release") -> None:
    print("", visible(f"Release {release.id}, for {release.name}: {release.reason}"), "Made by:", sep="\n")
    print(*(f"  {visible(step)}" for step in release.operations), "Value:", sep="\n")
    for caution in release.cautions:
        print(f"  WARNING: {visible(caution)}")
    print(*(f"  {visible(line)}" for line in release.value.split("\n")), sep="\n")
