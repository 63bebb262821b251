"""One contract, for the in-memory link and for RabbitMQ, and the courier over both."""

import dataclasses
import os
import queue
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from fedmq.broker.address import Address
from fedmq.broker.amqp import AmqpLink
from fedmq.broker.courier import Courier
from fedmq.broker.endpoint import Endpoint, declare_routes
from fedmq.broker.link import MAIN, Lane, Mailbox, Post
from fedmq.broker.memory import MemoryBroker
from fedmq.broker.outbox import Outbox
from fedmq.broker.parcels import CHUNK, Outgoing
from fedmq.broker.server import free_ports
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Chunk, Frame, Phase, Status, Ticket
from support import until
from support.post import Meddler, Receiver, federation, with_body
from support.proxy import Proxy, Wire

NOTE = Status(Ticket("run", 1, "step"), Phase.QUEUED, "hello")


@pytest.fixture
def names():
    """Fresh ones, since the real broker keeps each member's standing mailbox."""
    return [f"{name}-{secrets.token_hex(4)}" for name in ("ann", "lyon", "nice")]


@pytest.fixture(params=["memory", pytest.param("rabbitmq", marks=pytest.mark.rabbitmq)])
def connect(request, names):
    with ExitStack() as stack:
        if request.param == "memory":
            broker = MemoryBroker()
            for name in names:
                broker.admit(name)
            yield lambda name: stack.enter_context(closing(broker.link(name)))
        else:
            endpoint = Endpoint.from_url(request.getfixturevalue("broker_url"))
            declare_routes(endpoint, names)

            def link(name):
                opened = stack.enter_context(closing(AmqpLink(endpoint, name)))
                opened.require_connection()
                return opened

            yield link


def listening(link, mailbox=Mailbox()):  # noqa: B008
    bodies = queue.Queue()
    link.listen(mailbox, bodies.put)
    return lambda count=1: [bodies.get(timeout=60) for _ in range(count)]


def test_a_post_reaches_its_recipients_in_order_and_nobody_else(connect, names):
    ann, lyon, nice = names
    sender, inboxes = connect(ann), {name: listening(connect(name)) for name in (lyon, nice)}
    bodies = [b"%d" % number for number in range(300)]
    for body in bodies:
        sender.publish(Post((lyon,), MAIN, Lane.BULK, body))
    sender.publish(Post((lyon, nice, "stranger"), MAIN, Lane.BULK, b"both"))
    assert inboxes[lyon](301) == [*bodies, b"both"]
    assert inboxes[nice]() == [b"both"]


def test_a_mailbox_keeps_mail_until_it_is_deleted_or_the_mail_expires(connect, names):
    ann, lyon, _ = names
    sender, receiver, run = connect(ann), connect(lyon), Mailbox("run", 60)
    echo = listening(sender)

    def send(body, mailbox, ttl=None):
        sender.publish(Post((lyon,), mailbox, Lane.COMMAND, body, ttl))
        sender.publish(Post((ann,), MAIN, Lane.COMMAND, b"routed"))
        echo()

    send(b"stale", MAIN, ttl=0.01)
    send(b"waited", MAIN)
    time.sleep(0.05)
    assert listening(receiver)() == [b"waited"]
    for delete, expected in ((False, b"while away"), (True, b"after")):
        listening(receiver, run)
        receiver.leave(run, delete)
        send(b"while away", "run")
        inbox = listening(receiver, run)
        send(b"after", "run")
        assert inbox() == [expected]
        receiver.leave(run, delete=True)


def test_a_command_does_not_wait_behind_bulk_and_a_failing_handler_stops_nothing(connect, names):
    ann, lyon, _ = names
    release, received = threading.Event(), queue.Queue()

    def receive(body):
        received.put(body)
        if body == b"weights":
            release.wait(60)
        raise RuntimeError

    connect(lyon).listen(Mailbox(), receive)
    sender = connect(ann)
    sender.publish(Post((lyon,), MAIN, Lane.BULK, b"weights"))
    assert received.get(timeout=60) == b"weights"
    for body in (b"cancel", b"another"):
        sender.publish(Post((lyon,), MAIN, Lane.COMMAND, body))
        assert received.get(timeout=60) == body
    release.set()


@pytest.mark.rabbitmq
def test_a_sole_mailbox_and_a_note_on_quorum_queues(broker_url, names):
    endpoint, lyon = dataclasses.replace(Endpoint.from_url(broker_url), quorum=True), names[1]
    declare_routes(endpoint, [lyon])
    with closing(AmqpLink(endpoint, lyon)) as first, closing(AmqpLink(endpoint, lyon)) as second:
        listening(first, Mailbox(sole=True))
        until(lambda: first.connections == 2 and not first.trouble)
        inbox = listening(second, Mailbox(sole=True))
        until(lambda: "Another copy" in (second.trouble or ""))
        first.keep_note(b"note")
        first.close()
        second.publish(Post((lyon,), MAIN, Lane.COMMAND, b"taken over"))
        assert (inbox(), second.connections, second.note()) == ([b"taken over"], 2, b"note")


@pytest.mark.parametrize("ending", ["leave", "close"])
def test_one_copy_has_a_sole_mailbox_and_the_next_takes_over_when_it_stops(connect, names, ending):
    ann, lyon, _ = names
    sender, first, second, sole = connect(ann), connect(lyon), connect(lyon), Mailbox(sole=True)
    served, standing_by = listening(first, sole), listening(second, sole)
    assert first.trouble is None and "Another copy of this node is serving" in second.trouble
    before = second.connections
    for lane in [*Lane] * 5:
        sender.publish(Post((lyon,), MAIN, lane, b"first"))
    assert served(10) == [b"first"] * 10
    first.leave(sole, delete=False) if ending == "leave" else first.close()
    until(lambda: second.trouble is None)
    assert second.connections > before
    sender.publish(Post((lyon,), MAIN, Lane.COMMAND, b"second"))
    until(lambda: standing_by() == [b"second"])  # A message whose acknowledgement was under way comes again.


def test_a_note_outlasts_its_link_and_is_replaced_only_by_its_member(connect, names):
    ann, lyon, _ = names
    link, other = connect(lyon), connect(ann)
    assert link.note() is None
    for body in (b"first", b"", b"latest"):
        link.keep_note(body)
        assert link.note() == body
    link.close()
    for lane in Lane:
        other.publish(Post((lyon,), "note", lane, b"forged"))
    other.keep_note(b"ann's")
    copies = [connect(lyon), connect(lyon)]
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda copy: copy.note(), copies * 4)) == {b"latest"}


@pytest.mark.rabbitmq
def test_a_slow_link_reconnects_and_opens_mailboxes_behind_its_backlog(broker_url, names):
    direct, [port], lyon = Endpoint.from_url(broker_url), free_ports(1), names[1]
    declare_routes(direct, names)
    slow = dataclasses.replace(direct, addresses=(Address("127.0.0.1", port),))
    with closing(Proxy(port, direct.addresses[0].port, 50_000)) as wires, closing(AmqpLink(slow, lyon)) as link:
        link.require_connection()
        received = queue.Queue()
        link.listen(Mailbox(sole=True), received.put)
        inboxes = {"early": listening(link, Mailbox("early", 60))}
        for _ in range(2):  # Each takes more than two minutes to come down.
            link.publish(Post((lyon,), MAIN, Lane.BULK, bytes(8 << 20)))
        until(lambda: wires.bytes["down"] > 100_000)
        before = link.connections
        wires.cut()
        until(lambda: link.connections > before and not link.trouble)
        inboxes |= {"late": listening(link, Mailbox("late", 60)), MAIN: lambda: [received.get(timeout=60)]}
        for name, inbox in inboxes.items():
            link.publish(Post((lyon,), name, Lane.COMMAND, b"command"))
            assert inbox() == [b"command"]
        link.keep_note(b"note")
        assert link.note() == b"note"


@pytest.mark.rabbitmq
def test_no_sender_waits_for_a_stalled_link_and_its_posts_stay_in_order(broker_url, names):
    direct, [port], (ann, lyon, _) = Endpoint.from_url(broker_url), free_ports(1), names
    declare_routes(direct, names)
    behind = dataclasses.replace(direct, addresses=(Address("127.0.0.1", port),))
    with ExitStack() as stack:
        wires = stack.enter_context(closing(Proxy(port, direct.addresses[0].port)))
        link, receiver = (stack.enter_context(closing(AmqpLink(*one))) for one in ((behind, ann), (direct, lyon)))
        link.require_connection()
        outbox, inbox = stack.enter_context(closing(Outbox(link))), listening(receiver)
        wires.after("up", 100_000, Wire.stall)
        bodies = [bytes([number]) * (200 << 10) for number in range(150)]  # more than the window and all buffers
        for body in bodies:
            outbox.post(Post((lyon,), MAIN, Lane.COMMAND, body))
        assert wires.sprung.wait(60) and not outbox.idle
        wires.cut()
        received = []
        while bodies[-1] not in received[-1:]:
            received += inbox()
        # What was unconfirmed is sent again among these.
        assert [body[0] for body in received if body[0] >= 100] == list(range(100, 150))


@pytest.fixture
def couriers(connect, names, tmp_path):
    """The first member's courier and its link, and the others' receivers."""
    _, homes = federation(tmp_path, names[:1], names[1:])
    links = {name: Meddler(connect(name)) for name in names}
    receivers = {name: Receiver(homes[name].path) for name in names}
    made = [Courier(links[name], homes[name].membership(), Mailbox(), receivers[name]) for name in names]
    for courier in made:
        courier.open()
    yield made[0], links[names[0]], [receivers[name] for name in names[1:]]
    for courier in made:
        courier.close()


def offer(tmp_path, size):
    content = os.urandom(size)
    (tmp_path / "file").write_bytes(content)
    return content, Outgoing("weights", tmp_path / "file", shared=True)


def chunk_of(post):
    body = codec.decode(Frame, post.body).body
    return body if isinstance(body, Chunk) else None


@pytest.mark.parametrize(("size", "messages"), [(0, 1), (1000, 1), (CHUNK, 2), (20 * CHUNK + 1, 22)])
def test_a_file_of_any_size_is_published_once_for_everyone(couriers, names, tmp_path, size, messages):
    (courier, link, receivers), (content, outgoing) = couriers, offer(tmp_path, size)
    for repeats in (0, 1):  # The second letter only describes the file.
        courier.send(names[1:], MAIN, NOTE, [outgoing])
        for receiver in receivers:
            mail, files = receiver.next()
            assert (mail.sender.name, mail.message, files) == (names[0], NOTE, {"weights": content})
        assert len(link.posts) == messages + repeats


def test_only_missing_chunks_travel_again_and_as_the_same_ciphertext(couriers, names, tmp_path):
    (courier, link, receivers), (content, outgoing) = couriers, offer(tmp_path, 6 * CHUNK)
    link.meddle = lambda post: [] if chunk_of(post) and chunk_of(post).index in (1, 4) else [post]
    courier.send(names[1:2], MAIN, NOTE, [outgoing])
    until(lambda: not courier.busy)
    link.meddle = lambda post: [post]
    for _ in range(3):  # Reminders that pile up must not multiply the chunks.
        courier.send(names[1:2], MAIN, NOTE, [outgoing])
    assert receivers[0].next()[1] == {"weights": content}
    chunks = list(filter(None, map(chunk_of, link.posts)))
    assert chunks[6:] == [chunks[1], chunks[4]]


def test_a_recipient_cannot_forge_a_chunk_for_another(couriers, names, tmp_path):
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    (courier, link, receivers), (content, outgoing) = couriers, offer(tmp_path, CHUNK)
    parcel = outgoing.parcel  # Every recipient learns this key.
    forged = Chunk(parcel.id, 0, AESGCM(parcel.key).encrypt(bytes(12), bytes(CHUNK), parcel.id))
    link.meddle = lambda post: [with_body(post, codec.encode(Frame(1, forged))), post] if chunk_of(post) else [post]
    courier.send(names[1:], MAIN, NOTE, [outgoing])
    assert receivers[0].next()[1] == {"weights": content}
    assert "not the one that its letter describes" in receivers[0].reasons.get_nowait()


def test_garbage_never_stops_a_consumer(couriers, names):
    courier, link, receivers = couriers
    for body in (b"", b"\xff" * 100, os.urandom(1000), codec.encode(Frame(1, Chunk(b"?", 2**31, b""))), b"\x08\x63"):
        link.publish(Post((names[1],), MAIN, Lane.COMMAND, body))
    courier.send(names[1:], MAIN, NOTE)
    assert receivers[0].next()[0].message == NOTE
    assert receivers[0].reasons.qsize() == 4
