"""Adding and removing the console's accounts, on record. The commands and the console share it."""

from fedmq.node.site import Site
from fedmq.node.state import users
from fedmq.shared.errors import ConfigError


def add(site: Site, name: str, role: str, password: str, only_as_first: bool = False) -> None:
    password_hash = users.hashed(password, name)
    with site.change("user added", user=name, role=role):
        if only_as_first and site.users.has_had_any:
            raise ConfigError("This link has been used. Log in, or ask a steward for an account.")
        site.users.add(name, role, password_hash)


def set_password(site: Site, name: str, password: str) -> None:
    """It ends the user's sessions."""
    user = site.users.get(name)
    password_hash = users.hashed(password, name)
    with site.change("password changed", user=user.name):
        site.users.set_password(name, password_hash)


def remove(site: Site, name: str) -> None:
    with site.change("user removed", user=site.users.get(name).name):
        site.users.remove(name)
