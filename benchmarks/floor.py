"""The least that a round can cost on a broker: encrypted, persistent chunks down to the nodes, back, and added up.

It is bare pika with no journal, signature, file or model, and fedmq's rounds are measured against it.
"""

import multiprocessing
import os
import time
import uuid
import warnings

import numpy as np
import pika
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

CHUNK = 1 << 18  # float32 values, so 1 MiB
warnings.filterwarnings("ignore", "BlockingConnection")  # It has no threads, so it is the cheapest that pika has.


class Wire:
    def __init__(self, url, key):
        self.channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
        self.channel.basic_qos(prefetch_count=16)
        self.cipher = AESGCM(key)

    def send(self, exchange, queue, values):
        for start in range(0, values.size, CHUNK):
            nonce = os.urandom(12)
            body = self.cipher.encrypt(nonce, values[start : start + CHUNK].data.cast("B"), None)
            self.channel.basic_publish(
                exchange, queue, body, pika.BasicProperties(delivery_mode=2, message_id=nonce.hex())
            )

    def chunks(self, queue):
        for method, properties, body in self.channel.consume(queue):
            self.channel.basic_ack(method.delivery_tag)
            yield np.frombuffer(self.cipher.decrypt(bytes.fromhex(properties.message_id), body, None), np.float32)


def node(url, key, inbox, outbox, size):
    wire, weights = Wire(url, key), np.zeros(size, np.float32)
    chunks = wire.chunks(inbox)
    while True:
        for start in range(0, size, CHUNK):
            weights[start : start + CHUNK] = next(chunks)
        weights += 1
        wire.send("", outbox, weights)


def rounds(url, size, nodes, count):
    """The seconds of each round."""
    key, name = AESGCM.generate_key(256), f"floor-{uuid.uuid4().hex}"
    wire, inboxes = Wire(url, key), [f"{name}-{number}" for number in range(nodes)]
    wire.channel.exchange_declare(name, "fanout", auto_delete=True)
    for queue in (name, *inboxes):
        wire.channel.queue_declare(queue, durable=True, arguments={"x-expires": 60_000})
    spawn, processes = multiprocessing.get_context("spawn"), []
    for inbox in inboxes:
        wire.channel.queue_bind(inbox, name)
        processes.append(spawn.Process(target=node, args=(url, key, inbox, name, size), daemon=True))
        processes[-1].start()
    weights, total, replies, seconds = np.ones(size, np.float32), np.zeros(CHUNK), wire.chunks(name), []
    for _ in range(count):
        started = time.perf_counter()
        wire.send(name, "", weights)
        for _ in range(nodes * -(-size // CHUNK)):
            chunk = next(replies)
            total[: chunk.size] += chunk
        seconds.append(time.perf_counter() - started)
    for process in processes:
        process.kill()
    wire.channel.connection.close()
    return seconds
