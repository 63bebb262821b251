"""`fedmq federation` and `fedmq broker`."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedmq.cli import common
from fedmq.cli.common import HomeOption, JsonOption, NodeOption, ResearcherOption, YesOption
from fedmq.shared import systemd
from fedmq.shared.errors import BrokerError

if TYPE_CHECKING:
    from fedmq.broker.address import Address
    from fedmq.broker.admin import Authority

federation = common.group("For the administrator: make a federation, and decide who is in it.")
broker = common.group("For the administrator: run the federation's RabbitMQ.")

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The federation's folder.")]
Days = Annotated[float, typer.Option(min=0.00001, max=7300, help="How long the certificate lasts.")]
Addresses = Annotated[str, typer.Option(metavar="HOST:PORT[,...]", help="Where members reach the broker.")]


def _authority(folder: Path) -> "Authority":
    from fedmq.broker.admin import Authority

    authority = Authority(folder)
    try:
        authority.keep_witness()
    except OSError as error:  # Neither a revocation nor the broker may wait for this.
        print(
            f"warning: No copy of the roster can be kept outside {folder} ({error}), so restoring that folder would "
            "undo revocations. Set XDG_STATE_HOME to a lasting folder that this account can write to.",
            file=sys.stderr,
        )
    return authority


def _addresses(text: str) -> list["Address"]:
    from fedmq.broker.address import Address

    return [Address.parse(part) for part in common.split([text]) or [""]]


@federation.command()
def init(folder: Folder, broker: Addresses) -> None:
    """Make the authority, the broker's certificate and its configuration."""
    from fedmq.broker import hosting
    from fedmq.broker.admin import Authority

    authority = _authority(Authority.create(folder, _addresses(broker)).folder)
    hosting.configure(authority, hosting.default_listener(authority))
    print(f"Made a federation in {authority.folder}. Back that folder up, and keep it private.")
    print(f"Its fingerprint, which members compare as they join: {authority.fingerprint}")


@federation.command()
def admit(
    folder: Folder,
    request: Annotated[Path, typer.Argument(help="The request.json that the member sent.")],
    out: Annotated[Path, typer.Option(metavar="GRANT", help="Where to write the grant.")],
    days: Days = 730,
    yes: YesOption = False,
) -> None:
    """Admit a member, or renew its certificate."""
    from fedmq.shared.trust.enrolment import Application

    authority, application = _authority(folder), Application.read(request)
    print(f"The {application.role} {application.name} has the fingerprint {application.fingerprint}")
    common.confirm("Is that the one that they told you, by phone or in person?", yes)
    authority.admit(application, out, days)
    print(f"Admitted. Send them {out}, and tell them the federation's fingerprint: {authority.fingerprint}")
    _take_effect(authority)


@federation.command()
def add(folder: Folder, node: NodeOption = None, researcher: ResearcherOption = None, home: HomeOption = None) -> None:
    """Make a member's home and admit it at once. For pilots: its keys are made on this machine."""
    authority = _authority(folder)
    made = authority.add(home, *common.name_and_role(node, researcher))
    if node:
        common.open_site(made.path)
    print(f"Added the {made.role.name.lower()} {made.name}, with its home in {made.path}.")
    _take_effect(authority)


@federation.command("list")
def list_members(folder: Folder, as_json: JsonOption = False) -> None:
    """List the members, and those who were revoked."""
    from fedmq.shared.trust.keys import fingerprint

    roster = _authority(folder).roster()
    rows = [
        {
            "name": card.name,
            "role": card.role.name.lower(),
            "status": "member" if card in roster.members else "revoked",
            "generation": card.generation,
            "fingerprint": fingerprint(card.signing_key, card.sealing_key),
        }
        for card in (*roster.members, *roster.revoked)
    ]
    common.show(rows, as_json, "No members yet.")


@federation.command()
def revoke(folder: Folder, name: str, yes: YesOption = False) -> None:
    """Shut a member out for good: the broker drops it, and the others refuse its key."""
    authority = _authority(folder)
    common.confirm(f"Revoke {name}? It could only come back with new keys.", yes)
    print(f"Revoked {authority.revoke(name).name}.")
    _take_effect(authority)


@federation.command()
def renew(folder: Folder, days: Days = 730) -> None:
    """Give the broker a new certificate. Members need do nothing."""
    _authority(folder).renew(days)
    print("Renewed. Restart the broker to use the new certificate.")


@federation.command()
def move(folder: Folder, broker: Addresses) -> None:
    """Change the broker's address. Run it while the broker is still at the old one, if you can."""
    from fedmq.broker import hosting

    authority = _authority(folder)
    notice = authority.move(_addresses(broker))
    if len(authority.addresses) > 1 and not authority.quorum:
        print("This federation was made for one server, so these addresses must all lead to the same one.")
    try:
        hosting.announce(authority)
    except BrokerError:
        print(f"No broker answers, so no member was told. Send each one {notice}, to run `fedmq join` on.")
    else:
        print(f"Members who are online were told. Send the others {notice}, to run `fedmq join` on.")
    print("Now stop the broker, and start it at the new address. It has a new certificate.")


@federation.command()
def recover(
    folder: Folder,
    rosters: Annotated[list[Path] | None, typer.Argument(metavar="FILE...", help="Members' roster.bin files.")] = None,
) -> None:
    """Take a folder into use on another machine, with what members' rosters know and it does not."""
    from fedmq.broker.admin import Authority

    authority = Authority.recover(folder, rosters or [])
    print(f"The members are: {', '.join(card.name for card in authority.roster().members) or 'none'}.")
    print("Before you start the broker, revoke any who should not be there, and admit any who are missing.")
    _take_effect(authority)


@federation.command()
def announce(folder: Folder) -> None:
    """Send the roster to every member. Needed only with a RabbitMQ that you run yourself."""
    from fedmq.broker import hosting

    hosting.announce(_authority(folder))
    print("Every member has the roster in its mailbox.")


@broker.command()
def start(
    folder: Folder,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Default: the members' port.")] = None,
) -> None:
    """Run the broker in the foreground, until Ctrl-C or SIGTERM."""
    from fedmq.broker import hosting
    from fedmq.broker.address import Address

    authority = _authority(folder)
    listener = Address.parse(listen) if listen else hosting.default_listener(authority)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log = authority.broker_folder / "rabbitmq.log"
    try:
        with hosting.running(authority, listener) as process:
            _announce(authority)
            print(f"The broker is listening on {listener}. Its log is {log}.", flush=True)
            systemd.notify("READY=1")
            process.wait()
    except KeyboardInterrupt:
        print("The broker has stopped.")
    else:
        raise BrokerError(f"RabbitMQ has stopped by itself. See {log}.")


def _take_effect(authority: "Authority") -> None:
    from fedmq.broker import hosting

    if hosting.synchronise(authority):
        _announce(authority)
    else:
        print("The broker learns of it at `fedmq broker start`. For a RabbitMQ of your own, import the definitions.")


def _announce(authority: "Authority") -> None:
    from fedmq.broker import hosting

    try:
        hosting.announce(authority)
    except BrokerError as error:
        print(f"warning: The members were not told. {error} Then run `fedmq federation announce`.", file=sys.stderr)
