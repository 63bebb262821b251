"""Telling systemd that a service is ready and still alive, as sd_notify(3) describes. Elsewhere it does nothing."""

import os
import socket
from contextlib import suppress


def notify(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)


def watchdog_seconds() -> float | None:
    """How often to say that we are alive."""
    return int(os.environ.get("WATCHDOG_USEC", 0)) / 3e6 or None
