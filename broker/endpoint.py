"""Where a broker is, the way to it, and how to log in."""

import ssl
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import pika
import pika.credentials
from pika.adapters.thread_safe_connection import Channel

from fedmq.broker import topology
from fedmq.broker.address import Address
from fedmq.broker.failures import FAILURES, explain
from fedmq.broker.proxy import Proxy, TunnelContext, from_environment
from fedmq.shared.errors import BrokerError, ConfigError
from fedmq.shared.trust.home import Home

__all__ = ["Address", "Certificate", "Endpoint", "Password", "declare_routes"]

_TIMEOUT = 10
_HEARTBEAT = 10  # seconds, unless the broker asks for less. Within thrice this, both ends give a dead link up.


@dataclass(frozen=True)
class Certificate:
    """A login by TLS: our certificate and its key, and the authority that must have signed the broker's."""

    path: Path
    key_path: Path
    authority: str
    remedy: str = ""  # for when the files are damaged

    def context(self) -> TunnelContext:
        """A TLS context. The files are read for each connection, so that a running node takes up a renewal."""
        context = TunnelContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=self.authority)
        try:
            context.load_cert_chain(self.path, self.key_path)
        except OSError:
            raise ConfigError(f"{self.path} or its key {self.key_path} is missing or damaged. {self.remedy}") from None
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
    former: tuple[Address, ...] = ()  # where a broker that is moving may still be
    home: Home | None = None  # of the member who connects

    @classmethod
    def of(cls, home: Home) -> Self:
        grant, roster = home.grant(), home.roster()
        remedy = f"`fedmq join {home.grant_path}` mends the certificate. The key must come from a backup."
        certificate = Certificate(home.certificate_path, home.tls_key_path, grant.authority_certificate, remedy)
        addresses = tuple(map(Address.parse, roster.brokers or grant.brokers))
        former = () if home.has_reached(roster.brokers) else tuple(map(Address.parse, roster.former_brokers))
        return cls(addresses, certificate, quorum=grant.quorum_queues, former=former, home=home)

    @classmethod
    def from_url(cls, url: str) -> Self:
        parts = urlsplit(url)
        password = Password(unquote(parts.username or "guest"), unquote(parts.password or "guest"))
        address = Address(parts.hostname or "", parts.port or 5672)
        return cls((address,), password, vhost=unquote(parts.path[1:]) or "/")

    def latest(self) -> "Endpoint":
        """This endpoint as the member's home has it now, since a new roster may have moved the broker."""
        return Endpoint.of(self.home) if self.home else self

    def proxy(self, address: Address) -> Proxy | None:
        """The proxy on the way to `address`, if any."""
        if isinstance(self.login, Password):
            return None
        url = self.home.proxy() if self.home else None
        if self.home is None or url is None:
            return from_environment(address)
        return Proxy.parse(url, f"`proxy` in {self.home.settings_path}") if url else None

    def connect(self, address: Address, name: str, on_close: Callable[..., None] | None = None) -> pika.Connection:
        security: dict[str, Any]
        context = None
        try:
            proxy = self.proxy(address)
            if isinstance(self.login, Certificate):
                context = self.login.context()
                context.route = (proxy, address) if proxy else None
                options = pika.SSLOptions(context, address.host)
                security = {"ssl_options": options, "credentials": pika.credentials.ExternalCredentials()}
            else:
                security = {"credentials": pika.PlainCredentials(self.login.user, self.login.secret)}
            first_hop = proxy.address if proxy else address
            parameters = pika.ConnectionParameters(
                first_hop.host,
                first_hop.port,
                self.vhost,
                heartbeat=lambda _, proposed: min(int(proposed) or _HEARTBEAT, _HEARTBEAT),
                socket_timeout=_TIMEOUT,
                stack_timeout=_TIMEOUT,
                client_properties={"connection_name": f"fedmq {name}"},
                **security,
            )
            connection = pika.Connection(parameters, on_close_callback=on_close, timeout=_TIMEOUT + 2)
        except Exception as error:  # pika's failures to connect share no base class.
            if context and proxy and not context.proxy_answered:
                raise BrokerError(proxy.unreachable()) from error
            raise BrokerError(explain(error, address)) from error
        if self.home and self.former and address in self.addresses:
            # From now on, an old broker that was left running cannot draw this member away from the others.
            with suppress(OSError):
                self.home.mark_reached(list(map(str, self.addresses)))
        return connection

    @contextmanager
    def channel(self, name: str) -> Iterator[Channel]:
        with self.connection(name) as connection:
            yield connection.channel()

    @contextmanager
    def connection(self, name: str) -> Iterator[pika.Connection]:
        """A short-lived connection, to the first address that answers."""
        problems = []
        for address in (*self.addresses, *self.former):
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
