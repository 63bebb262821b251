"""A RabbitMQ that lives in one folder, touches nothing outside it, and dies with the process that started it."""

import json
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fedmq.broker import topology
from fedmq.broker.install import Installation, find_or_install
from fedmq.shared import files
from fedmq.shared.errors import BrokerError
from fedmq.shared.processes import ChildProcess, scratch_folder

_BOOT_SECONDS = 180


def free_ports(count: int) -> list[int]:
    """Unused ports, below the range from which the kernel picks those of outgoing connections."""
    ports: set[int] = set()
    while len(ports) < count:
        port = 10_000 + secrets.randbelow(20_000)
        if not port_in_use("127.0.0.1", port):
            ports.add(port)
    return list(ports)


def port_in_use(host: str, port: int) -> bool:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError:
        return True
    return False


def _accepts(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True


class Server:
    """A RabbitMQ server whose `folder` holds rabbitmq.conf and enabled_plugins. It adds its data and log there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "rabbitmq.log"

    @contextmanager
    def running(self, host: str, port: int, overrides: Mapping[str, str] | None = None) -> Iterator[ChildProcess]:
        """Start the server, and wait until it listens at the address that its configuration names.

        `overrides` are environment variables. An empty one is left unset.
        """
        with ExitStack() as stack:
            stack.enter_context(files.locked(self.folder / "lock", f"A broker already runs from {self.folder}."))
            if port_in_use(host, port):
                raise BrokerError(f"Cannot listen on port {port}: it is in use, or not allowed to this user.")
            installation = find_or_install()
            self._prepare(installation, overrides or {})
            environment = self._environment()
            output = stack.enter_context(self.log.open("ab"))
            if not overrides or "ERL_EPMD_PORT" not in overrides:
                # Left to itself, Erlang starts epmd as a daemon that outlives the broker.
                epmd = ChildProcess([str(installation.erlang / "epmd")], env=environment, output=output)
                stack.callback(epmd.stop)
                while not _accepts("127.0.0.1", int(environment["ERL_EPMD_PORT"])):
                    time.sleep(0.01)
            broker = ChildProcess([str(installation.scripts / "rabbitmq-server")], env=environment, output=output)
            stack.callback(broker.stop)
            reachable_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
            self._await(broker, reachable_host, port)
            stack.enter_context(files.locked(self.folder / "booted"))
            yield broker

    @property
    def is_running(self) -> bool:
        return files.is_locked(self.folder / "lock")

    def await_boot(self) -> bool:
        """If another process is starting this server, wait for that. Returns whether it runs."""
        while self.is_running and not files.is_locked(self.folder / "booted"):
            time.sleep(0.1)
        return self.is_running

    def control(self, *arguments: str) -> str:
        """Run rabbitmqctl against this server."""
        environment = self._environment()
        command = [str(Path(environment["FEDMQ_SCRIPTS"]) / "rabbitmqctl"), "--quiet", *arguments]
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise BrokerError(f"rabbitmqctl {arguments[0]} failed: {(done.stderr + done.stdout).strip()[:1000]}")
        return done.stdout

    def _prepare(self, installation: Installation, overrides: Mapping[str, str]) -> None:
        cookie = self.folder / ".erlang.cookie"
        if not cookie.exists():
            files.write(cookie, secrets.token_hex(32))
            cookie.chmod(0o400)
        epmd, distribution = free_ports(2)
        runtime = {
            "FEDMQ_SCRIPTS": str(installation.scripts),
            "PATH": os.pathsep.join([str(installation.erlang), os.defpath]),
            "ERL_EPMD_PORT": str(epmd),
            "RABBITMQ_DIST_PORT": str(distribution),
            "RABBITMQ_NODENAME": "fedmq@localhost",
            **overrides,
        }
        files.write(self.folder / "runtime.json", json.dumps({name: value for name, value in runtime.items() if value}))

    def _environment(self) -> dict[str, str]:
        # Erlang's own ports stay on loopback whatever the AMQP listener does: their cookie is a shell on this host.
        return json.loads((self.folder / "runtime.json").read_text()) | {
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "ERL_CRASH_DUMP_SECONDS": "0",
            "RUNNING_UNDER_SYSTEMD": "true",  # makes the script replace itself with the server
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_CONFIG_FILES": str(self.folder / "conf.d"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "rabbitmq-env.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
            # Idle schedulers otherwise spin, and take the cores from whatever else runs on this machine.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none +stbt u",
        }

    def _await(self, broker: ChildProcess, host: str, port: int) -> None:
        deadline = time.monotonic() + _BOOT_SECONDS
        while not _accepts(host, port):
            if not broker.running or time.monotonic() > deadline:
                ending = "\n".join(self.log.read_text(errors="replace").splitlines()[-25:])
                raise BrokerError(f"RabbitMQ did not start. Its log ends:\n{ending}")
            time.sleep(0.05)


class PrivateBroker(Server):
    """A server for one user's simulations and tests: on loopback, behind a random password."""

    def __init__(self, folder: Path, settings: str = "") -> None:
        super().__init__(folder)
        [self.port] = free_ports(1)
        password = secrets.token_hex(16)
        self.url = f"amqp://fedmq:{password}@127.0.0.1:{self.port}/{topology.VHOST}"
        files.write(folder / "enabled_plugins", "[].\n")
        files.write(
            folder / "rabbitmq.conf",
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            "distribution.listener.interface = 127.0.0.1\n"
            f"default_vhost = {topology.VHOST}\n"
            "default_user = fedmq\n"
            f"default_pass = {password}\n{settings}",
        )


@contextmanager
def private_broker() -> Iterator[str]:
    """The URL of a throwaway broker."""
    with scratch_folder() as folder:
        broker = PrivateBroker(folder)
        with broker.running("127.0.0.1", broker.port):
            yield broker.url
