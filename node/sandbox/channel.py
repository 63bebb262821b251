"""Messages and open files between a consumer and a worker, over a Unix socket.

Files cross as descriptors, so a worker needs no access to the node's home, and gets only the files of its job.
"""

import os
import socket
from collections.abc import Sequence

from fedmq.shared.errors import ProtocolError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import (
    MAX_STAGES,
    Count,
    Extract,
    Finished,
    MakeColumn,
    ObjectCommand,
    Progress,
    Score,
    WorkerConfig,
    WorkerJob,
    WorkerMessage,
)

_MAX_FILES = 16 + MAX_STAGES  # Each stage may be a column that an analysis has made.
Order = WorkerJob | Count | Extract | MakeColumn | Score | ObjectCommand
Message = WorkerConfig | Order | Progress | Finished


def send_bytes(channel: socket.socket, body: bytes, descriptors: Sequence[int] = ()) -> None:
    data = len(body).to_bytes(4, "little") + body
    sent = socket.send_fds(channel, [data], descriptors) if descriptors else 0
    if sent < len(data):
        channel.sendall(data[sent:])


def receive_bytes(channel: socket.socket, most_files: int = _MAX_FILES) -> tuple[bytes, list[int]]:
    """Raises EOFError once the other end has gone."""
    start, descriptors, _, _ = socket.recv_fds(channel, 4, most_files)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    size = int.from_bytes(start + _exactly(channel, 4 - len(start)), "little")
    if size > codec.MAX_MESSAGE:
        raise ProtocolError("A worker's message is too large.")
    return _exactly(channel, size), descriptors


def send(channel: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
    send_bytes(channel, codec.encode(WorkerMessage(message)), descriptors)


def receive(channel: socket.socket, most_files: int = _MAX_FILES) -> tuple[Message, list[int]]:
    body, descriptors = receive_bytes(channel, most_files)
    return codec.decode(WorkerMessage, body).message, descriptors


def _exactly(channel: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := channel.recv(size - len(data))):
            raise EOFError
        data += more
    return data
