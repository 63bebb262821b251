"""`fedmq node user`."""

import sys
from typing import Annotated

import typer

from fedmq.cli import common
from fedmq.cli.common import HomeOption, JsonOption, YesOption, open_site

app = common.group("The accounts with which people log in to the console.")


@app.command()
def add(
    name: str,
    viewer: Annotated[bool, typer.Option("--viewer", help="It only reads, and sees no patient's values.")] = False,
    home: HomeOption = None,
) -> None:
    """Make an account. Without a terminal, its password is the first line of standard input."""
    from fedmq.node.governance import accounts
    from fedmq.node.state.users import STEWARD, VIEWER

    site, role = open_site(home), VIEWER if viewer else STEWARD
    site.users.require_free(name)
    accounts.add(site, name, role, _password())
    print(f"Added the {role} {name}.")


@app.command("list")
def list_users(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List the accounts."""
    rows = [
        {"name": one.name, "role": one.role, "added": common.moment(one.added)} for one in open_site(home).users.all()
    ]
    common.show(rows, as_json, "No accounts. Add one with `fedmq node user add NAME`.")


@app.command()
def password(name: str, home: HomeOption = None) -> None:
    """Give an account a new password, which logs it out."""
    from fedmq.node.governance import accounts

    site = open_site(home)
    accounts.set_password(site, site.users.get(name).name, _password())
    print(f"{name} has a new password.")


@app.command()
def remove(name: str, home: HomeOption = None, yes: YesOption = False) -> None:
    """Delete an account, which logs it out. Its decisions stand."""
    from fedmq.node.governance import accounts

    site = open_site(home)
    common.confirm(f"Remove the account {site.users.get(name).name}?", yes)
    accounts.remove(site, name)
    print(f"Removed {name}.")


def _password() -> str:
    """Never a flag, which every user of the machine could see."""
    if sys.stdin.isatty():
        return typer.prompt("Password", hide_input=True, confirmation_prompt=True)
    return sys.stdin.readline().rstrip("\r\n")
