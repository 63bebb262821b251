"""`fedmq node disclosures`."""

import sys
from typing import Annotated

import typer

from fedmq.cli import common
from fedmq.cli.common import HomeOption, JsonOption, open_site
from fedmq.shared.text import in_bytes, shortened

_NOTHING = "Nothing left within these limits."


def disclosures(
    first: Annotated[str, typer.Option("--from", metavar="DATE", help="The first day.")] = "",
    last: Annotated[str, typer.Option("--to", metavar="DATE", help="The last day, which is included.")] = "",
    zone: Annotated[str, typer.Option(metavar="NAME", help="Such as Europe/Paris. Default: this machine's.")] = "",
    study: Annotated[str, typer.Option(metavar="ID", help="Only this study's.")] = "",
    researcher: Annotated[str, typer.Option(metavar="NAME", help="Only this researcher's.")] = "",
    dataset: Annotated[str, typer.Option(metavar="NAME", help="Only this dataset's.")] = "",
    entries: Annotated[bool, typer.Option("--entries", help="List the single entries, the latest first.")] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Say what has left this node: for whom, how often, how it was protected, and under whose decision."""
    from fedmq.node.governance.disclosures import COLUMNS, ENTRY_COLUMNS, Account, Question
    from fedmq.node.state.spreadsheet import spreadsheet

    texts = {"from": first, "to": last, "zone": zone, "study": study, "researcher": researcher, "dataset": dataset}
    account = Account(open_site(home), Question.of(texts))
    if csv or as_json:
        columns, rows = (ENTRY_COLUMNS, account.entries()) if entries else (COLUMNS, iter(account.rows()))
        sys.stdout.writelines(spreadsheet(columns, rows)) if csv else common.print_json_list(rows)
        return
    print(f"{account.question.days_in_words}:\n")
    if entries:
        common.show([entry | {"plan": (entry["plan"] or "")[:12]} for entry in account.entries()], False, _NOTHING)
        return
    table = [
        {
            "study": f"{line.study} {shortened(line.title, 30)}".strip(),
            "researcher": line.researcher,
            "dataset": line.dataset,
            "kind": line.kind,
            "times": f"{line.times:,}",
            "size": None if line.bytes is None else in_bytes(line.bytes),
            "protection": line.protection,
            "privacy cost": line.privacy_cost,
            "decided by": line.decided_by,
        }
        for line in account.lines()
    ]
    common.show(table, False, _NOTHING)
