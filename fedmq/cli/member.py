"""What nodes and researchers both do: `init`, `join`, `renew` and `doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from fedmq.cli import common
from fedmq.cli.common import HomeOption, JsonOption, NodeOption, ResearcherOption, YesOption
from fedmq.shared.text import visible

app = typer.Typer()


@app.command()
def init(node: NodeOption = None, researcher: ResearcherOption = None, home: HomeOption = None) -> None:
    """Make a member's home and keys, and a request to be admitted."""
    from fedmq.shared.trust.home import Home

    made = Home.create(home, *common.name_and_role(node, researcher))
    if node:
        common.open_site(made.path)
    print(f"Made a home for the {made.role.name.lower()} {made.name}. Its private keys never leave {made.path}.")
    renew(made.path)


@app.command()
def join(
    grant: Annotated[Path, typer.Argument(help="The file from the administrator: a grant, or moved.json.")],
    home: HomeOption = None,
    yes: YesOption = False,
) -> None:
    """Join a federation, or take up a renewed certificate or the broker's new address."""
    from fedmq.shared.trust.enrolment import Grant, is_notice
    from fedmq.shared.trust.home import Home

    opened = Home.open(home)
    if is_notice(grant):
        opened.follow(grant)
        brokers = ", ".join(opened.roster().brokers or opened.grant().brokers)
        print(f"{opened.name} now looks for the broker at {visible(brokers)}. `fedmq doctor` checks the connection.")
        return
    paper = Grant.read(grant)
    print(f"The federation at {visible(', '.join(paper.brokers))} has the fingerprint {paper.fingerprint}")
    if not opened.joined:
        common.confirm("Is that the one that its administrator told you, by phone or in person?", yes)
    opened.join(grant)
    print(f"{opened.name} has joined. `fedmq doctor` checks the connection.")


@app.command()
def renew(home: HomeOption = None) -> None:
    """Ask for a new certificate. The home, its keys and its data stay as they are."""
    from fedmq.shared.trust.home import Home

    opened = Home.open(home)
    application = opened.apply()
    print(f"Send {opened.request_path} to the administrator, and run `fedmq join` on the grant that comes back.")
    print(f"Tell them your fingerprint, by phone or in person: {application.fingerprint}")


@app.command()
def doctor(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Check the home, the way to the broker, the clock, the disk and the sandbox."""
    from fedmq import doctor
    from fedmq.shared.trust.home import Home

    findings = []
    for finding in doctor.examine(Home.open(home)):
        findings.append(finding)
        if not as_json:
            print(f"{finding.status:<8} {finding.check:<16} {visible(finding.detail)}", flush=True)
    if as_json:
        common.print_json([vars(finding) for finding in findings])
    raise typer.Exit(any(finding.status == doctor.FAILED for finding in findings))
