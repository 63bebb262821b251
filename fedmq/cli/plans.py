"""`fedmq node plan`."""

import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedmq.cli import common
from fedmq.cli.common import HomeOption, JsonOption, YesOption, open_site
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import visible

if TYPE_CHECKING:
    from fedmq.node.state.approvals import Approval

app = common.group("The code that researchers ask to run here.")

Hash = Annotated[str, typer.Argument(metavar="HASH", help="The plan's hash, or its first characters.")]
Reason = Annotated[str, typer.Option(help="Why. The researcher is told.")]
OnlyResearcher = Annotated[str | None, typer.Option("--researcher", help="Only this researcher's request.")]
OnlyDataset = Annotated[str | None, typer.Option("--dataset", help="Only the request for this dataset.")]
_COLUMNS = ["status", "researcher", "dataset", "asked", "until", "reason"]


@app.command("list")
def list_plans(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List every request to run a plan, and where it stands."""
    from fedmq.node.plans.dossier import name_of

    site = open_site(home)
    rows = [
        {"hash": a.hash[: None if as_json else 12], "plan": name_of(site, a.hash)} | _facts(a)
        for a in site.approvals.all()
    ]
    common.show(rows, as_json, "No researcher has asked to run a plan.", ["hash", "plan", *_COLUMNS])


@app.command()
def show(prefix: Hash, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show a plan in plain words, its exact text, who asks, and what has changed since their earlier ones."""
    from fedmq.cli import plan_pages
    from fedmq.node.plans.dossier import dossier

    site = open_site(home)
    plan = dossier(site, prefix)
    site.approvals.note_shown(plan.requests)
    requests = list(map(_facts, plan.requests))
    if as_json:
        return common.print_json(plan_pages.facts(plan) | {"requests": requests})
    plan_pages.print_text(plan)
    common.show(requests, False, "", _COLUMNS)
    return plan_pages.print_warnings(plan)


@app.command()
def asset(
    prefix: Hash,
    sha256: Annotated[str, typer.Argument(metavar="FILE_HASH", help="The file's SHA-256, or its first characters.")],
    home: HomeOption = None,
) -> None:
    """Write a file that comes with a plan to standard output."""
    from fedmq.node.plans import assets

    site = open_site(home)
    _, path = assets.located(site, site.approvals.of(prefix), sha256)
    if not sys.stdout.isatty():
        with path.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
    elif (text := assets.text_of(path)) is None:
        raise ConfigError("It is no short text. Send it to a file, with > FILE.")
    else:
        print(visible(text, keep="\n"))


@app.command()
def approve(
    prefix: Hash,
    until: Annotated[str | None, typer.Option(metavar="DATE|never", help="The last day on which it holds.")] = None,
    researcher: OnlyResearcher = None,
    dataset: OnlyDataset = None,
    home: HomeOption = None,
    yes: YesOption = False,
) -> None:
    """Let this exact text run, for the researchers and datasets that asked."""
    _decide(home, prefix, "approved", researcher, dataset, yes, until=until)


@app.command()
def reject(
    prefix: Hash,
    reason: Reason = "",
    researcher: OnlyResearcher = None,
    dataset: OnlyDataset = None,
    home: HomeOption = None,
) -> None:
    """Refuse a pending plan."""
    if not reason and common.at_terminal():
        reason = typer.prompt("The reason, which the researcher is told")
    _decide(home, prefix, "rejected", researcher, dataset, yes=True, reason=reason)


@app.command()
def revoke(
    prefix: Hash,
    reason: Reason = "",
    researcher: OnlyResearcher = None,
    dataset: OnlyDataset = None,
    home: HomeOption = None,
) -> None:
    """Withdraw an approval. A job that is running stops, and releases nothing."""
    _decide(home, prefix, "revoked", researcher, dataset, yes=True, reason=reason)


def _decide(
    home: Path | None,
    prefix: str,
    decision: str,
    researcher: str | None,
    dataset: str | None,
    yes: bool,
    *,
    reason: str = "",
    until: str | None = None,
) -> None:
    from fedmq.node.governance import review
    from fedmq.node.plans import dossier

    site = open_site(home)
    requests = review.select(site, prefix, decision, researcher, dataset, until)
    subject = f"{requests[0].hash[:12]} for {', '.join(f'{r.name} on {r.dataset}' for r in requests)}"
    if decision == "approved":
        review.require_shown(site, requests)
        plan = dossier.dossier(site, requests[0].hash)
        for warning in filter(None, [dossier.caution(site, requests), *map(dossier.warning, plan.refusals)]):
            print(visible(warning))
    common.confirm(f"Approve {subject}?", yes)
    review.decide(site, requests, decision, reason, until)
    print(f"{decision.capitalize()} {subject}.")


def _facts(approval: "Approval") -> dict[str, object]:
    return {
        "status": approval.status,
        "researcher": approval.name,
        "dataset": approval.dataset,
        "asked": common.moment(approval.asked),
        "until": common.moment(approval.until),
        "reason": approval.reason,
        "decided_by": approval.decided_by,
        "assets": [vars(asset) for asset in approval.assets],
    }
