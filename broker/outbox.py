"""A thread that publishes, so that no caller waits for the broker and a command overtakes any bulk."""

import logging
import threading
from collections import deque
from collections.abc import Iterator

from fedmq.broker.link import Lane, Link, Post

log = logging.getLogger(__name__)


class Outbox:
    """Publishes each lane's posts in order. A post is made only as it leaves, so a queued model takes no memory."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lanes: dict[Lane, deque[Iterator[Post]]] = {lane: deque() for lane in Lane}
        self._changed = threading.Condition()
        self._closed = False
        self.sent_bytes = 0
        threading.Thread(target=self._publish, name="fedmq-outbox", daemon=True).start()

    @property
    def idle(self) -> bool:
        return not any(self._lanes.values())

    def post(self, post: Post) -> None:
        """If nothing waits and the link is free, it leaves at once, since waking the thread takes longer."""
        with self._changed:
            if self.idle and not self._closed and self._link.try_publish(post):
                self.sent_bytes += len(post.body)
            else:
                self.add(post.lane, iter([post]))

    def add(self, lane: Lane, posts: Iterator[Post]) -> None:
        with self._changed:
            self._lanes[lane].append(posts)
            self._changed.notify_all()

    def close(self) -> None:
        """Stop. Waiting commands get a moment to leave. Waiting bulk is dropped, and can be asked for again."""
        with self._changed:
            self._changed.wait_for(lambda: not self._lanes[Lane.COMMAND] or bool(self._link.trouble), 2)
            self._closed = True
            self._changed.notify_all()

    def _publish(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or not self.idle)
                if self._closed:
                    return
                waiting = self._lanes[Lane.COMMAND] or self._lanes[Lane.BULK]
            if not self._publish_next(waiting[0]):
                with self._changed:
                    waiting.popleft()
                    self._changed.notify_all()

    def _publish_next(self, posts: Iterator[Post]) -> bool:
        """Publish one of `posts`. Returns False if there are no more, or if making or sending it failed."""
        try:
            if post := next(posts, None):
                self.sent_bytes += len(post.body)
                self._link.publish(post)
        except Exception:
            log.exception("Could not send a message.")
            return False
        return post is not None
