"""Reaching the broker through an HTTP proxy. The proxy only passes bytes on: TLS stays between member and broker."""

import base64
import http.client
import socket
import ssl
import urllib.request
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import unquote_to_bytes

from fedmq.broker.address import Address
from fedmq.shared.errors import BrokerError, ConfigError

_SECONDS = 8  # less than a connection may take in all, so that a silent proxy is named as the cause
_VARIABLE = "HTTPS_PROXY"


@dataclass(frozen=True)
class Proxy:
    address: Address
    source: str  # where its URL was set, in words
    credentials: bytes = field(default=b"", repr=False)

    @classmethod
    def parse(cls, url: str, source: str) -> Self:
        # Not with urlsplit, which takes the start of a password with a / or a # in it for the host's port.
        credentials, _, place = url.strip().removeprefix("http://").rpartition("@")
        place = place.rstrip("/")
        has_port = ":" in place.rpartition("]")[2]
        try:
            address = Address.parse(place if has_port else f"{place}:80")
        except ConfigError:
            address = None
        if address is None or credentials.partition(":")[2].startswith("//"):
            raise ConfigError(
                f"{source} is not an HTTP proxy. Write http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT."
            )
        return cls(address, source, unquote_to_bytes(credentials))

    def tunnel(self, connection: socket.socket, target: Address) -> None:
        """Have the proxy, at the other end of `connection`, join it to `target`."""
        lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
        if self.credentials:
            lines.append(f"Proxy-Authorization: Basic {base64.b64encode(self.credentials).decode()}")
        timeout = connection.gettimeout()
        connection.settimeout(_SECONDS)
        try:
            connection.sendall("\r\n".join([*lines, "", ""]).encode())
            # The broker says nothing before we do, so none of its bytes are read along with the proxy's.
            with http.client.HTTPResponse(connection, method="CONNECT") as response:
                response.begin()
        except TimeoutError:
            raise BrokerError(self._no_way_to(target, "no answer")) from None
        except (OSError, http.client.HTTPException):  # What it sent is not shown: it could repeat the password.
            raise BrokerError(f"What answers at {self.address} is not an HTTP proxy. Correct {self.source}.") from None
        connection.settimeout(timeout)
        if response.status // 100 != 2:
            raise BrokerError(self._refusal(response.status, target))

    def unreachable(self) -> str:
        return f"The proxy at {self.address} cannot be reached. Correct {self.source}. {self._to_go_around()}"

    def _refusal(self, status: int, target: Address) -> str:
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.PROXY_AUTHENTICATION_REQUIRED):
            problem = "does not accept our user name and password" if self.credentials else "asks for a password"
            return f"The proxy at {self.address} {problem}. Set {self.source} to http://USER:PASSWORD@{self.address}."
        if status < HTTPStatus.INTERNAL_SERVER_ERROR:
            return (
                f"The proxy at {self.address} forbids a connection to {target} (HTTP {status}). "
                f"Ask whoever runs it to allow CONNECT to that host and port. {self._to_go_around()}"
            )
        return self._no_way_to(target, f"HTTP {status}")

    def _no_way_to(self, target: Address, evidence: str) -> str:
        return (
            f"The proxy at {self.address} cannot reach {target} ({evidence}). "
            "Ask the administrator whether the broker is running."
        )

    def _to_go_around(self) -> str:
        how = "add its host to NO_PROXY" if self.source == _VARIABLE else 'set `proxy` to ""'
        return f"If the broker needs no proxy, {how}."


def from_environment(target: Address) -> Proxy | None:
    """The proxy that HTTPS_PROXY and NO_PROXY give for `target`."""
    url = urllib.request.getproxies().get("https")
    if not url or urllib.request.proxy_bypass(str(target)):
        return None
    try:
        proxy = Proxy.parse(url, _VARIABLE)
    except ConfigError:
        if target.is_loopback:
            return None
        raise
    # A proxy on another machine would take a loopback address for its own.
    return None if target.is_loopback and not proxy.address.is_loopback else proxy


class TunnelContext(ssl.SSLContext):
    """A TLS context that, given a `route`, first opens the tunnel. pika has no other hook between TCP and TLS."""

    route: tuple[Proxy, Address] | None = None  # the proxy that the socket is connected to, and the broker behind it
    proxy_answered = False

    def wrap_socket(self, sock: socket.socket, *args: Any, **kwargs: Any) -> ssl.SSLSocket:
        if self.route:
            proxy, target = self.route
            self.proxy_answered = True
            proxy.tunnel(sock, target)
        return super().wrap_socket(sock, *args, **kwargs)
