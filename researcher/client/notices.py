"""Telling the user whom a call waits for."""

import sys
import time
from collections.abc import Mapping

from fedmq.researcher.client.collection import APPROVAL_PENDING, DONE, NEEDS_A_PERSON, Awaited

_LONG_WAIT_SECONDS = 60


class Notices:
    """Says whom we wait for and why, when that needs a person or takes long. It is silent while all goes well."""

    def __init__(self) -> None:
        self._said: dict[str, str] = {}
        self._approvals_said: set[tuple[str, str]] = set()
        self._trouble_said: str | None = None
        self._last_word = time.monotonic()

    def watch(self, nodes: Mapping[str, Awaited], trouble: str | None) -> None:
        overdue = time.monotonic() - self._last_word > _LONG_WAIT_SECONDS
        if trouble and trouble != self._trouble_said:
            self._say(f"Waiting for the broker. {trouble}")
        self._trouble_said = trouble
        for node, awaited in nodes.items():
            news = awaited.state in NEEDS_A_PERSON and self._said.get(node) != awaited.state
            if awaited.state == APPROVAL_PENDING:  # A node that is asked again leaves this state, and returns to it.
                news = (node, awaited.detail) not in self._approvals_said
                self._approvals_said.add((node, awaited.detail))
            if news or (overdue and awaited.state not in (DONE, *NEEDS_A_PERSON)):
                self._say(f"Waiting for {node}: {awaited.doing}. {awaited.detail}".rstrip())
            self._said[node] = awaited.state

    def _say(self, line: str) -> None:
        self._last_word = time.monotonic()
        print(line, file=sys.stderr, flush=True)
