"""`fedmq node study` for the owner, and `fedmq study` for the researcher."""

import textwrap
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedmq.cli import common
from fedmq.cli.common import HomeOption, JsonOption, YesOption, open_site
from fedmq.cli.plans import Reason
from fedmq.shared.text import visible

if TYPE_CHECKING:
    from fedmq.node.site import Site
    from fedmq.node.state.studies import Proposal

owner = common.group("The studies that researchers ask to do on your data.")
researcher = common.group("For the researcher: report on a study.")

Id = Annotated[str, typer.Argument(metavar="ID", help="The study's ID, or its first characters.")]


@researcher.command()
def report(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The study's directory.")],
    out: Annotated[Path | None, typer.Option(help="Default: report.html in DIR.")] = None,
) -> None:
    """Write a study's flow, tables, figures and versions as one HTML page."""
    from fedmq.researcher.client.record import Record
    from fedmq.researcher.display.study_report import render

    html, out = render(Record(directory)), out or directory / "report.html"
    out.write_text(html, encoding="utf-8")
    print(f"Wrote {out}")


@owner.command("list")
def list_studies(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List every study, and where it stands."""
    site = open_site(home)
    rows = [_facts(site, proposal) for proposal in site.studies.all()]
    columns = ["id", "status", "researcher", "dataset", "until", "title"]
    common.show(rows, as_json, "No researcher has asked to do a study.", columns)


@owner.command()
def show(id: Id, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show what a study is for, which columns it uses, and what approving it allows."""
    site = open_site(home)
    facts = _facts(site, site.studies.get(id))
    return common.print_json(facts) if as_json else _print(facts)


@owner.command()
def approve(
    id: Id,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="An earlier last day than the study's.")] = None,
    home: HomeOption = None,
    yes: YesOption = False,
) -> None:
    """Allow a study's expressions and selections, until it ends."""
    from fedmq.node.governance import study_review

    site = open_site(home)
    _print(_facts(site, proposal := site.studies.get(id)))
    common.confirm("Approve this study?", yes)
    study_review.decide(site, proposal, "approved", until=until)
    print(f"Approved for {proposal.name} on {proposal.dataset}, until {_facts(site, site.studies.get(id))['until']}.")


@owner.command()
def reject(id: Id, reason: Reason = "", home: HomeOption = None) -> None:
    """Refuse a pending study."""
    _stop(home, id, "rejected", reason)


@owner.command()
def end(id: Id, reason: Reason = "", home: HomeOption = None) -> None:
    """End an approved study now. Work that is under way stops, and releases nothing."""
    _stop(home, id, "ended", reason)


def _stop(home: Path | None, id: str, decision: str, reason: str) -> None:
    from fedmq.node.governance import study_review

    site = open_site(home)
    study_review.decide(site, proposal := site.studies.get(id), decision, reason)
    print(f"{decision.capitalize()} the study of {proposal.name} on {proposal.dataset}.")


def _facts(site: "Site", proposal: "Proposal") -> dict[str, Any]:
    from fedmq.node.governance import study_review
    from fedmq.node.state.approvals import SHORT
    from fedmq.node.state.studies import EXPRESSION

    return asdict(proposal.terms) | {
        "id": proposal.id[:SHORT],
        "status": proposal.status_at(time.time()),
        "researcher": proposal.name,
        "dataset": proposal.dataset,
        "columns": list(proposal.terms.columns),
        "absent": study_review.absent_columns(site, proposal),
        "expressions": site.studies.uses(proposal.id, EXPRESSION),
        "plans": [plan.hash[:SHORT] for plan in study_review.plans(site, proposal)],
        "asked": common.moment(proposal.asked),
        "until": proposal.last_day,
        "reason": proposal.reason,
        "decided_by": proposal.decided_by,
        "allows": study_review.consequences(proposal),
    }


def _print(facts: dict[str, Any]) -> None:
    """Each value is indented, so that the researcher's words cannot pass for ours."""
    labels = {"reference": "Ethics reference", "id": "ID", "until": "Last day", "absent": "Not here now"}
    for key in (
        "id",
        "status",
        "researcher",
        "dataset",
        "title",
        "purpose",
        "reference",
        "columns",
        "absent",
        "until",
        "plans",
    ):
        value = facts[key]
        lines = textwrap.wrap(visible(", ".join(value) if isinstance(value, list) else str(value)), 90) or ["none"]
        print(f"{labels.get(key, key.capitalize()) + ':':<18}" + f"\n{'':<18}".join(lines))
    if expressions := facts["expressions"]:
        print("\nAsked for so far:", *(f"  {visible(one)}" for one in expressions), sep="\n")
    print("\nWhile it is approved:")
    for sentence in facts["allows"]:
        print(textwrap.fill(sentence, 108, initial_indent="- ", subsequent_indent="  "))
