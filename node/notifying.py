"""Telling an owner that a decision waits, by a command of their own.

The message goes to the command's standard input. It has no word of a researcher's, since a mail program may obey some
lines, and nothing of the data. What has been told is stored, so a restart neither repeats nor loses a message.
"""

import json
import logging
import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fedmq.node.governance.waiting import PLAN, RELEASE, STUDY, Waiting, waiting
from fedmq.node.site import Site
from fedmq.shared.errors import FedmqError
from fedmq.shared.text import counted, shortened, visible

log = logging.getLogger(__name__)

FAILURE = "notifying failed"  # a setting: why, until the command works again
_TOLD = "told"  # a setting
_ASKING = ("study submitted", "plan submitted", "release requested")  # events
_SECONDS = 60  # that the command may take, and that pass between two messages
_WISHES = {STUDY: "to do the study", PLAN: "to run the plan", RELEASE: "for the value in release"}


@contextmanager
def notifying(site: Site, command: str | None, pause: float = _SECONDS) -> Iterator[None]:
    """For the length of the block, in which the node runs on this `site`."""
    if site.database.setting(FAILURE):
        site.database.set(FAILURE, None)
    if not command:
        yield
        return
    due, stopping = threading.Event(), threading.Event()

    def loop() -> None:
        while due.wait() and not stopping.is_set():
            due.clear()
            try:
                if not _tell(site, command):
                    continue
            except (FedmqError, OSError) as error:
                log.error("The owner could not be told of a decision. %s", visible(str(error)))
                due.set()
            stopping.wait(pause)

    site.audit.on_record = lambda event: due.set() if event in _ASKING else None
    due.set()
    threading.Thread(target=loop, name="fedmq-notifying", daemon=True).start()
    try:
        yield
    finally:
        stopping.set()
        due.set()


def _tell(site: Site, command: str) -> bool:
    """Returns whether there was anything new."""
    everything, told = waiting(site), json.loads(site.database.setting(_TOLD) or "[]")
    if not (new := [one for one in everything if repr(one) not in told]):
        return False
    failure = _run(command, _message(site.home.name, new, len(everything)))
    site.database.set(FAILURE, failure)
    if failure:
        raise FedmqError(failure)
    site.database.set(_TOLD, json.dumps(list(map(repr, everything))))
    return True


def _message(node: str, new: Sequence[Waiting], in_all: int) -> str:
    lines = [f"{one.researcher} asks {_WISHES[one.kind]} {one.id}, on {one.dataset or 'no dataset'}." for one in new]
    return "\n".join([f"The fedmq node {node} has {counted(in_all, 'decision')} for you. New:", *lines, ""])


def _run(command: str, message: str) -> str | None:
    """Returns why it failed, if it did."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, shell=True, start_new_session=True, **streams) as process:  # type: ignore[call-overload]
        try:
            _, said = process.communicate(message.encode(), _SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return f"The command did not end within {_SECONDS} s."
    if process.returncode:
        log.error("The command to notify said: %s", visible(shortened(said.decode(errors="replace"))))
        return f"The command failed, with the status {process.returncode}."
    return None
