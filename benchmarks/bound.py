"""The least that a round can cost with fedmq's promises kept, and none of its code.

To the floor it adds only what those need:

- Each letter is signed, and its key is sealed for each recipient. What is multicast is hashed.
- The model is in a process of its own, and gets and gives its weights as files.
- A node syncs its reply, and commits one row, before the reply leaves.
- The researcher keeps large replies on disk, sums them in the nodes' order, and syncs the new weights.

It has no policy, journal, optimizer, checksum, retry or second thread, and it checks nothing that it is sent.
"""

import hashlib
import io
import multiprocessing
import os
import socket
import sqlite3
import tempfile
import time
import uuid
from contextlib import ExitStack

import numpy as np
import pika
import torch
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

CHUNK, BLOCK = 1 << 20, 1 << 15
SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
# One pair of keys costs as much as one for each member.
SIGNING, SEALING = Ed25519PrivateKey.from_private_bytes(bytes(32)), X25519PrivateKey.from_private_bytes(bytes(32))
SEALED_KEY, SIGNATURE = 80, 64  # bytes


class Wire:
    """A file's first chunk carries its letter: a signature, the sealed keys, and the hashes if it is multicast."""

    def __init__(self, url):
        self.channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
        # As in fedmq's link: freed buffers keep their pages, and the socket is read in larger pieces.
        bytes(12 << 20)
        transport = self.channel.connection._impl._transport
        transport._MAX_RECV_BYTES, transport._MAX_CONSUME_BYTES = 512 << 10, 2 << 20
        self.channel.basic_qos(prefetch_count=16)
        self.ciphers = {}

    def send(self, exchange, queue, file, sender, recipients):
        key, starts = AESGCM.generate_key(256), range(0, os.fstat(file.fileno()).st_size, CHUNK)
        letter = b"".join(SUITE.encrypt(key, SEALING.public_key()) for _ in range(recipients))
        for start in starts if recipients > 1 else ():
            letter += hashlib.sha256(os.pread(file.fileno(), CHUNK, start)).digest()
        for start in starts:
            body = AESGCM(key).encrypt(start.to_bytes(12), os.pread(file.fileno(), CHUNK, start), None)
            headers = {"sender": sender, "start": start} | ({} if start else {"letter": SIGNING.sign(letter) + letter})
            self.channel.basic_publish(exchange, queue, body, pika.BasicProperties(delivery_mode=2, headers=headers))

    def chunks(self, queue):
        for method, properties, body in self.channel.consume(queue):
            self.channel.basic_ack(method.delivery_tag)
            sender, start = properties.headers["sender"], properties.headers["start"]
            if signed := properties.headers.get("letter"):
                letter = signed[SIGNATURE:]
                SIGNING.public_key().verify(signed[:SIGNATURE], letter)
                self.ciphers[sender] = AESGCM(SUITE.decrypt(letter[:SEALED_KEY], SEALING))
            yield sender, self.ciphers[sender].decrypt(int(start).to_bytes(12), body, None)


def worker(consumer, plan):
    torch.set_num_threads(1)
    model = plan.model()
    while descriptors := socket.recv_fds(consumer, 1, 2)[1]:
        with open(descriptors[0], "rb") as weights, open(descriptors[1], "wb") as reply, torch.no_grad():
            given = torch.from_numpy(np.memmap(weights, np.float32, "c")).chunk(plan.tensors)
            for parameter, values in zip(model.parameters(), given, strict=True):
                parameter.copy_(values)
            plan.step(model, None, None)
            for parameter in model.parameters():
                reply.write(parameter.detach().numpy())
        consumer.send(b"!")
    os._exit(0)


def node(url, number, inbox, outbox, plan, folder):
    ours, theirs = socket.socketpair()
    if not os.fork():
        ours.close()
        worker(theirs, plan)
    database = sqlite3.connect(f"{folder}/{number}.sqlite", isolation_level=None)
    database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE audit (entry)")
    wire = Wire(url)
    chunks = wire.chunks(inbox)
    while True:
        with tempfile.TemporaryFile(dir=folder) as weights, tempfile.TemporaryFile(dir=folder) as reply:
            while weights.tell() < size_of(plan):
                hashlib.sha256(chunk := next(chunks)[1]).digest()
                weights.write(chunk)
            weights.flush()
            socket.send_fds(ours, [b"!"], [weights.fileno(), reply.fileno()])
            ours.recv(1)
            os.fsync(reply.fileno())
            database.execute("INSERT INTO audit VALUES (?)", [time.time()])
            wire.send("", outbox, reply, number, recipients=1)


def size_of(plan):
    return 4 * plan.tensors * (plan.size // plan.tensors)


def mean_of_replies(chunks, nodes, size, folder):
    """As a synced file."""
    with ExitStack() as stack:
        is_small = size <= CHUNK
        files = [io.BytesIO() if is_small else stack.enter_context(tempfile.TemporaryFile()) for _ in range(nodes)]
        for _ in range(nodes * -(-size // CHUNK)):
            sender, chunk = next(chunks)
            files[sender].write(chunk)
        contents = [file.getvalue() if is_small else np.memmap(file, mode="r") for file in files]
        replies = [np.frombuffer(content, np.float32) for content in contents]
        mean = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        for start in range(0, size // 4, BLOCK):
            block = np.array([reply[start : start + BLOCK] for reply in replies], np.float64)
            mean.write(block.mean(axis=0).astype(np.float32))
    mean.flush()
    os.fsync(mean.fileno())
    return mean


def rounds(url, plan, nodes, count):
    """The seconds of each round."""
    wire, name, seconds = Wire(url), f"bound-{uuid.uuid4().hex}", []
    wire.channel.exchange_declare(name, "fanout", auto_delete=True)
    wire.channel.queue_declare(name, durable=True, arguments={"x-expires": 60_000})
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["__main__", "torch", type(plan).__module__, __name__])
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for number in range(nodes):
            wire.channel.queue_declare(inbox := f"{name}-{number}", durable=True, arguments={"x-expires": 60_000})
            wire.channel.queue_bind(inbox, name)
            process = forks.Process(target=node, args=(url, number, inbox, name, plan, folder), daemon=True)
            process.start()
            stack.callback(process.kill)
        weights, chunks = stack.enter_context(tempfile.TemporaryFile(dir=folder)), wire.chunks(name)
        weights.truncate(size_of(plan))
        for _ in range(count):
            started = time.perf_counter()
            with weights:
                wire.send(name, "", weights, -1, recipients=nodes)
            weights = stack.enter_context(mean_of_replies(chunks, nodes, size_of(plan), folder))
            seconds.append(time.perf_counter() - started)
        assert (np.memmap(weights, np.float32, "r") == count).all()  # Each round adds one.
    wire.channel.connection.close()
    return seconds
