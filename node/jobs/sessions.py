"""A node's open sessions of secure steps. They live in memory, so a restart ends them and the researcher opens more."""

import dataclasses
import threading
from typing import TYPE_CHECKING

from fedmq.node.governance.authorize import Clearance
from fedmq.shared.errors import SessionLostError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Request, SecureCall, SessionOpened
from fedmq.shared.trust.membership import Membership

if TYPE_CHECKING:
    from fedmq.shared.privacy.secure_sum.session import Session

_SESSIONS = 64  # of one researcher


class Sessions:
    """Thread-safe. A session's calls are masked one at a time, under `lock`."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self.lock = membership, threading.RLock()
        self._open: dict[str, dict[str, Session]] = {}

    def open(self, researcher: str, request: Request, clearance: Clearance) -> SessionOpened:
        # It needs NumPy, which the consumer of a node that only trains does without.
        from fedmq.shared.privacy.secure_sum.session import Session

        with self.lock:
            own, name = self._open.setdefault(researcher, {}), request.ticket.step
            if name not in own:
                own[name] = Session(
                    self._membership,
                    researcher=researcher,
                    id=name,
                    cohort=list(request.assignments),
                    own=clearance.policy.thresholds,
                    terms=_terms(clearance),
                )
                for oldest in list(own)[:-_SESSIONS]:
                    del own[oldest]
            return SessionOpened(own[name].offer)

    def joined(self, researcher: str, call: SecureCall, request: Request, clearance: Clearance) -> "Session":
        with self.lock:
            session = self._open.get(researcher, {}).get(call.session)
            if not session or (session.terms, session.cohort) != (
                _terms(clearance),
                tuple(sorted(request.assignments)),
            ):
                raise SessionLostError("This node has restarted, or its dataset or its thresholds have changed.")
            session.join(call.keys)
            return session


def _terms(clearance: Clearance) -> bytes:
    dataset = clearance.dataset
    return codec.encode_tree((dataset.name, dataset.snapshot, dataclasses.astuple(clearance.policy.thresholds)))
