"""A link with latency, to feel in a simulation what distance does to a run."""

import queue
import threading
import time
from collections.abc import Callable

from fedmq.broker.link import Link, Mailbox, Post


class DelayedLink:
    """Holds each message for `latency` seconds. As on a long wire, many can be under way at once."""

    def __init__(self, link: Link, latency: float) -> None:
        self._link, self._latency = link, latency
        self._under_way: queue.Queue[tuple[float, Post] | None] = queue.Queue()
        self._closed = threading.Event()
        threading.Thread(target=self._forward, name="fedmq-delay", daemon=True).start()

    @property
    def trouble(self) -> str | None:
        return self._link.trouble

    @property
    def connections(self) -> int:
        return self._link.connections

    def listen(self, mailbox: Mailbox, receive: Callable[[bytes], None]) -> None:
        self._link.listen(mailbox, receive)

    def leave(self, mailbox: Mailbox, delete: bool) -> None:
        self._link.leave(mailbox, delete)

    def publish(self, post: Post) -> None:
        self._under_way.put((time.monotonic() + self._latency, post))

    def try_publish(self, post: Post) -> bool:
        self.publish(post)
        return True

    def keep_note(self, body: bytes) -> None:
        self._link.keep_note(body)

    def note(self) -> bytes | None:
        return self._link.note()

    def close(self) -> None:
        self._closed.set()
        self._under_way.put(None)
        self._link.close()

    def _forward(self) -> None:
        while item := self._under_way.get():
            due, post = item
            if self._closed.wait(due - time.monotonic()):
                return
            self._link.publish(post)


def delayed(link: Link, latency: float) -> Link:
    return DelayedLink(link, latency) if latency else link
