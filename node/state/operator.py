"""Who is acting on a home, for the audit log."""

import getpass
import os
from contextvars import ContextVar

logged_in: ContextVar[str | None] = ContextVar("the console's user", default=None)


def operator() -> str:
    """The console's user, or else the machine's account. Under sudo, the person behind it."""
    if user := logged_in.get():
        return f"{user} (console)"
    try:
        account = getpass.getuser()
    except (KeyError, OSError):
        account = f"uid {os.getuid()}"
    person = os.environ.get("SUDO_USER")
    return f"{person} (as {account})" if person else account
