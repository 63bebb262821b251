"""A federation's RabbitMQ: its configuration, running it, and keeping it in step with the roster."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager

from fedmq.broker import topology
from fedmq.broker.address import Address
from fedmq.broker.admin import Authority
from fedmq.broker.amqp import AmqpLink
from fedmq.broker.courier import roster_post
from fedmq.broker.server import Server
from fedmq.shared import files
from fedmq.shared.errors import BrokerError
from fedmq.shared.processes import ChildProcess

_CONFIGURATION = """\
# Written by fedmq, and again at each `fedmq broker start`. Put your own settings in conf.d/*.conf.

# TLS only, and a certificate from this federation's authority is the only way to log in.
listeners.tcp = none
listeners.ssl.1 = {host}:{port}
ssl_options.cacertfile = {folder}/ca.pem
ssl_options.certfile = {folder}/certificate.pem
ssl_options.keyfile = {folder}/key.pem
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = true
auth_mechanisms.1 = EXTERNAL
ssl_cert_login_from = common_name

# Members, their permissions and their mailboxes.
load_definitions = {folder}/definitions.json

# Stop taking messages while there is still room for those under way. Raise it to a few rounds' traffic.
disk_free_limit.absolute = 1GB

# Only for a broker that is no part of a cluster.
distribution.listener.interface = 127.0.0.1
"""


def default_listener(authority: Authority) -> Address:
    """Where the broker listens: on every interface, unless members were given only loopback addresses."""
    address = next((one for one in authority.addresses if not one.is_loopback), authority.addresses[0])
    if not address.is_loopback:
        return Address("0.0.0.0", address.port)
    return Address("127.0.0.1", address.port) if address.host == "localhost" else address


def configure(authority: Authority, listener: Address) -> None:
    """Write the broker's configuration and definitions. The files that an administrator may edit are kept."""
    folder = authority.broker_folder
    (folder / "conf.d").mkdir(exist_ok=True)
    files.write(folder / "rabbitmq.conf", _CONFIGURATION.format(folder=folder, host=listener.host, port=listener.port))
    if not (folder / "enabled_plugins").exists():
        files.write(folder / "enabled_plugins", "[rabbitmq_auth_mechanism_ssl].\n")
    authority.write_definitions()


@contextmanager
def running(authority: Authority, listener: Address) -> Iterator[ChildProcess]:
    server = Server(authority.broker_folder)
    if not server.is_running:
        authority.check_broker_certificate()
        configure(authority, listener)
    with server.running(listener.host, listener.port) as process:
        yield process


def synchronise(authority: Authority) -> bool:
    """Bring the broker that runs from this folder in step with the roster. False if none does."""
    server = Server(authority.broker_folder)
    if not server.await_boot():
        return False
    server.control("import_definitions", str(authority.write_definitions()))
    if revoked := set(map(topology.login, authority.roster().revoked)):
        # Taking a login's permissions away does not stop a consumer that it already has.
        connected = json.loads(server.control("list_connections", "user", "--formatter", "json"))
        for login in revoked & {connection["user"] for connection in connected}:
            server.control("close_all_user_connections", login, "revoked")
    return True


def announce(authority: Authority) -> None:
    """Put the current roster in every member's mailbox."""
    if names := [card.name for card in authority.roster().members]:
        with closing(AmqpLink(authority.endpoint(), topology.AUTHORITY_LOGIN)) as link:
            link.require_connection()
            link.publish(roster_post(authority.signed_roster(), names))
            if not link.flush(10):
                raise BrokerError("The broker did not confirm the roster. Has it imported the current definitions?")
