"""What it means when a connection to the broker fails, in words for a person."""

import socket
import ssl
from collections.abc import Iterator

import pika.exceptions

from fedmq.broker.address import Address
from fedmq.shared.errors import FedmqError
from fedmq.shared.text import visible

FAILURES = (pika.exceptions.AMQPError, OSError)  # OSError includes pika's time-outs


def explain(error: BaseException, address: Address) -> str:
    """What went wrong with the broker at `address`, and what to do about it."""
    causes = list(_causes(error))
    words = " ".join(map(repr, causes))

    def caused_by(kind: type[BaseException]) -> bool:
        return any(isinstance(cause, kind) for cause in causes)

    for cause in causes:
        if isinstance(cause, FedmqError):
            return str(cause)
    if caused_by(socket.gaierror):
        return f"The name {address.host} does not resolve. Check this machine's DNS, or the address in the grant."
    if caused_by(ConnectionRefusedError):
        return f"Nothing listens at {address}. Ask the administrator whether the broker is running, or has moved."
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
        return f"TLS with {address} failed ({causes[-1]}). Is that the broker's TLS port?"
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
