"""A running node. This process holds the keys and the journal; it never runs plan code, nor imports torch."""

import logging
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from fedmq.broker.link import Link
from fedmq.node import health
from fedmq.node.jobs.inbox import Inbox
from fedmq.node.sandbox.forking import ForkServer
from fedmq.node.sandbox.pool import Pool
from fedmq.node.site import Site
from fedmq.node.state.database import DatabaseLost
from fedmq.shared import files, systemd

log = logging.getLogger(__name__)


@contextmanager
def serving(site: Site, connect: Callable[[], Link], forks: ForkServer, simulated: bool = False) -> Iterator[None]:
    """Serve requests, on threads, for the length of the block.

    A `simulated` node shows the researcher its plans' prints and error messages, and runs where it cannot confine.
    """
    home = site.home
    with ExitStack() as stack:
        stack.enter_context(files.locked(site.lock_path, f"The node {home.name} is already running."))
        site.database.require_whole(with_audit_log=False)
        site.policy.read()
        membership = home.membership()
        link = connect()
        stack.callback(link.close)
        files.remove_drafts(home.path / "runs")
        site.journal.drop_damaged_blobs()
        shutil.rmtree(site.scratch, ignore_errors=True)
        site.releases.lapse_lost()
        site.releases.erase_ended()
        pool = stack.enter_context(closing(Pool(forks, site.scratch, simulated)))
        inbox = Inbox(site, link, membership, pool, simulated)
        stack.callback(inbox.objects.close)
        stack.callback(inbox.courier.close)
        inbox.scheduler.start()
        stack.callback(inbox.scheduler.stop)
        inbox.courier.open()
        if site.database.setting("announced") is None and not simulated:
            # Members who joined earlier do not know this node yet, unless the administrator could tell them.
            inbox.courier.announce()
            site.database.set("announced", True)
        yield


def serve_until_signalled(site: Site, connect: Callable[[], Link], simulated: bool = False) -> None:
    stop, losses = threading.Event(), list[DatabaseLost]()

    def on_loss(error: DatabaseLost) -> None:
        losses.append(error)
        stop.set()

    site.database.on_loss = on_loss
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    with closing(ForkServer()) as forks, serving(site, connect, forks, simulated):
        log.info("The node %s is serving.", site.home.name)
        systemd.notify("READY=1")
        while not stop.wait(systemd.watchdog_seconds()):
            if status := site.status():  # A restart mends a scheduler that hangs, but no broker or disk.
                systemd.notify(f"WATCHDOG=1\nSTATUS={health.problem(site, status) or 'Serving.'}")
    if losses:
        raise losses[0]
    log.info("The node %s has stopped.", site.home.name)
