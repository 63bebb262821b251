"""Where a broker is and how to log in, and what it means when that fails."""

import socket
import ssl
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import pika
import pika.credentials
import pika.exceptions
from pika.adapters.thread_safe_connection import Channel

from fedmq.broker import topology
from fedmq.shared.errors import BrokerError, ConfigError
from fedmq.shared.text import visible
from fedmq.shared.trust.home import Home

FAILURES = (pika.exceptions.AMQPError, OSError)  # OSError includes pika's time-outs
_TIMEOUT = 10
_HEARTBEAT = 10  # seconds, unless the broker asks for less. Within thrice this, both ends give a dead link up.


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = urlsplit(f"//{text.strip()}")
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            host, port = "", None
        plain = host.replace(".", "").replace("-", "").replace("_", "").replace(":", "").isalnum()
        if not (plain and port) or parts.path or parts.username:
            raise ConfigError(f"{text!r} is not an address. Write HOST:PORT, such as broker.example.org:5671.")
        return cls(host, port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Certificate:
    """A login by TLS: our certificate and its key, and the authority that must have signed the broker's."""

    path: Path
    key_path: Path
    authority: str

    def context(self) -> ssl.SSLContext:
        """A TLS context. The files are read for each connection, so that a running node takes up a renewal."""
        context = ssl.create_default_context(cadata=self.authority)
        context.load_cert_chain(self.path, self.key_path)
        return context


@dataclass(frozen=True)
class Password:
    """A login by password, for the private broker of a simulation, which listens on loopback only."""

    user: str
    secret: str = field(repr=False)


@dataclass(frozen=True)
class Endpoint:
    addresses: tuple[Address, ...]
    login: Certificate | Password
    vhost: str = topology.VHOST
    quorum: bool = False

    @classmethod
    def of(cls, home: Home) -> Self:
        grant = home.grant()
        certificate = Certificate(home.certificate_path, home.tls_key_path, grant.authority_certificate)
        return cls(tuple(map(Address.parse, grant.brokers)), certificate, quorum=grant.quorum_queues)

    @classmethod
    def from_url(cls, url: str) -> Self:
        parts = urlsplit(url)
        password = Password(unquote(parts.username or "guest"), unquote(parts.password or "guest"))
        address = Address(parts.hostname or "", parts.port or 5672)
        return cls((address,), password, vhost=unquote(parts.path[1:]) or "/")

    def connect(self, address: Address, name: str, on_close: Callable[..., None] | None = None) -> pika.Connection:
        security: dict[str, Any]
        try:
            if isinstance(self.login, Certificate):
                options = pika.SSLOptions(self.login.context(), address.host)
                security = {"ssl_options": options, "credentials": pika.credentials.ExternalCredentials()}
            else:
                security = {"credentials": pika.PlainCredentials(self.login.user, self.login.secret)}
            parameters = pika.ConnectionParameters(
                address.host,
                address.port,
                self.vhost,
                heartbeat=lambda _, proposed: min(int(proposed) or _HEARTBEAT, _HEARTBEAT),
                socket_timeout=_TIMEOUT,
                stack_timeout=_TIMEOUT,
                client_properties={"connection_name": f"fedmq {name}"},
                **security,
            )
            return pika.Connection(parameters, on_close_callback=on_close, timeout=_TIMEOUT + 2)
        except Exception as error:  # pika's failures to connect share no base class.
            raise BrokerError(explain(error, address)) from error

    @contextmanager
    def channel(self, name: str) -> Iterator[Channel]:
        with self.connection(name) as connection:
            yield connection.channel()

    @contextmanager
    def connection(self, name: str) -> Iterator[pika.Connection]:
        """A short-lived connection, to the first address that answers."""
        problems = []
        for address in self.addresses:
            try:
                connection = self.connect(address, name)
            except BrokerError as error:
                problems.append(str(error))
                continue
            try:
                yield connection
            except FAILURES as error:
                raise BrokerError(explain(error, address)) from error
            finally:
                connection.abort(timeout=2)
            return
        raise BrokerError("\n".join(problems))


def declare_routes(endpoint: Endpoint, members: Iterable[str]) -> None:
    """Declare the members' exchanges and queues over AMQP, which needs a login with the right to do so.

    A real federation imports definitions instead.
    """
    routes = topology.routes(members, endpoint.quorum)
    with endpoint.channel("topology") as channel:
        for exchange in routes["exchanges"]:
            channel.exchange_declare(exchange["name"], exchange["type"], durable=True, internal=exchange["internal"])
        for queue in routes["queues"]:
            channel.queue_declare(queue["name"], durable=True, arguments=queue["arguments"])
        for binding in routes["bindings"]:
            bind = channel.queue_bind if binding["destination_type"] == "queue" else channel.exchange_bind
            bind(binding["destination"], binding["source"], binding["routing_key"])


def explain(error: BaseException, address: Address) -> str:
    """What went wrong with the broker at `address`, and what to do about it."""
    causes = list(_causes(error))
    words = " ".join(map(repr, causes))

    def caused_by(kind: type[BaseException]) -> bool:
        return any(isinstance(cause, kind) for cause in causes)

    if caused_by(socket.gaierror):
        return f"The name {address.host} does not resolve. Check this machine's DNS, or the address in the grant."
    if caused_by(ConnectionRefusedError):
        return f"Nothing listens at {address}. Ask the administrator whether the broker is running."
    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"The certificate shown at {address} is not acceptable: {cause.verify_message} "
                "Either this clock is wrong, a proxy intercepts TLS, or the administrator must run "
                "`fedmq federation renew`."
            )
    if "CERTIFICATE_EXPIRED" in words:
        return f"The broker at {address} says that our certificate has expired. Run `fedmq renew`."
    if "UNKNOWN_CA" in words or "BAD_CERTIFICATE" in words:
        return f"The broker at {address} does not accept our certificate. Run `fedmq renew`, or check both clocks."
    if caused_by(ssl.SSLError):
        return f"TLS with {address} failed ({causes[-1]}). Is that the broker's TLS port, with no proxy between?"
    if "ProbableAuthenticationError" in words or "ProbableAccessDeniedError" in words:
        return (
            f"The broker at {address} refused our login. Ask the administrator whether this member is revoked, "
            "and whether the broker has the federation's current definitions."
        )
    if caused_by(pika.exceptions.ChannelClosedByBroker):
        return (
            f"The broker at {address} refused us: {visible(str(causes[-1]))}. "
            "Ask the administrator to import the federation's current definitions."
        )
    if "Timeout" in words or "timed out" in words:
        return f"{address} does not answer. Check that your firewall lets TCP out to that address and port."
    if caused_by(pika.exceptions.StreamLostError):
        return f"The connection to the broker at {address} was cut."
    return f"The connection to the broker at {address} failed: {visible(repr(causes[-1]))}."


def _causes(error: BaseException) -> Iterator[BaseException]:
    """`error`, and every error that pika wrapped inside it."""
    yield error
    for inner in (*error.args, *getattr(error, "exceptions", ()), getattr(error, "exception", None)):
        if isinstance(inner, BaseException):
            yield from _causes(inner)
