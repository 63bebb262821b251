"""`fedmq node plan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedmq.cli import common
from fedmq.cli.common import HomeOption, JsonOption, YesOption, open_site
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
    from fedmq.node.governance.review import name_of

    site = open_site(home)
    rows = [
        {"hash": a.hash[: None if as_json else 12], "plan": name_of(site, a)} | _facts(a) for a in site.approvals.all()
    ]
    common.show(rows, as_json, "No researcher has asked to run a plan.", ["hash", "plan", *_COLUMNS])


@app.command()
def show(prefix: Hash, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show a plan's exact text, who asks, and what has changed since their last approved one."""
    from fedmq.node.governance.review import review

    site = open_site(home)
    plan = review(site, prefix)
    site.approvals.note_shown(plan.requests)
    if as_json:
        return common.print_json(vars(plan) | {"requests": list(map(_facts, plan.requests))})
    print(visible(f"Plan {plan.name[:80]}, SHA-256 {plan.hash}"), end="\n\n")
    for number, line in enumerate(plan.source.removesuffix("\n").split("\n"), 1):
        print(f"{number:>4} | {visible(line)}".rstrip())
    if plan.previous:
        print(f"\nChanges since the approved plan {plan.previous[:12]}:", *map(visible, plan.diff), sep="\n")
    print(f"\nFields that can vary without a new approval: {visible(plan.variable)}")
    print(f"Fields that are fixed: {visible(plan.fixed)}")
    print(f"What leaves: {plan.leaves}.")
    assets = sorted({(a.path, a.size, a.sha256) for request in plan.requests for a in request.assets})
    print("Assets:" if assets else "Assets: none")
    for path, size, digest in assets:
        print(visible(f"  {path}  {size:,} bytes  SHA-256 {digest}"))
    print()
    common.show(list(map(_facts, plan.requests)), False, "", _COLUMNS)
    if plan.caution:
        print(f"\n{plan.caution}")
    if plan.hidden:
        print(f"\nWARNING: {plan.hidden} hidden or direction-changing characters are shown above as <U+XXXX>.")
    elif plan.lookalikes:
        print("\nNote: the text has letters outside ASCII. In a name, one can pass for another.")
    return None


@app.command()
def approve(
    prefix: Hash,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="The last day on which it holds.")] = None,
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

    site = open_site(home)
    requests = review.select(site, prefix, decision, researcher, dataset, until)
    subject = f"{requests[0].hash[:12]} for {', '.join(f'{r.name} on {r.dataset}' for r in requests)}"
    if decision == "approved":
        review.require_shown(site, requests)
        if caution := review.caution(site, requests):
            print(caution)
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
