"""A lock at the broker: an exclusive queue, which the broker deletes when its connection ends."""

import pika

_RESOURCE_LOCKED = 405


def take(connection: pika.Connection, name: str, seconds: float) -> bool:
    """Try once to take the lock for this connection. Returns False if another has it."""
    channel = connection.channel(timeout=seconds)
    try:
        channel.queue_declare(name, exclusive=True, arguments={"x-queue-type": "classic"}, timeout=seconds)
    except pika.exceptions.ChannelClosedByBroker as error:
        if error.reply_code == _RESOURCE_LOCKED:
            return False
        raise
    channel.abort(timeout=seconds)
    return True
