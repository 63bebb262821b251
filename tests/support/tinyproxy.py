"""A real HTTP proxy on loopback, which asks for a password and allows CONNECT to some ports only."""

import shutil
from contextlib import contextmanager

import pytest

from fedmq.broker.server import free_ports
from support.commands import Service

USER, PASSWORD = "hospital", "correct-horse"


@contextmanager
def tinyproxy(folder, ports):
    """The running service, with its `address`."""
    if not (program := shutil.which("tinyproxy")):
        pytest.skip("tinyproxy is not installed")
    folder.mkdir(exist_ok=True)
    [port] = free_ports(1)
    settings = [f"Port {port}", "Listen 127.0.0.1", "Timeout 600", "LogLevel Info", f"BasicAuth {USER} {PASSWORD}"]
    (folder / "tinyproxy.conf").write_text("\n".join([*settings, *(f"ConnectPort {one}" for one in ports), ""]))
    with Service(folder / "tinyproxy.log", "Accepting", program, "-d", "-c", folder / "tinyproxy.conf") as service:
        service.address = f"127.0.0.1:{port}"
        yield service
