"""One step in a secure sum, as the consumer sees it: pooled counts go in to the worker, and masked sums come out."""

import dataclasses
from typing import BinaryIO

import numpy as np

from fedmq.node.governance.authorize import Clearance
from fedmq.node.jobs.sessions import Sessions
from fedmq.node.state.journal import Job
from fedmq.shared.errors import ProtocolError
from fedmq.shared.privacy.secure_sum import exact, masks
from fedmq.shared.serde import bundle, codec
from fedmq.shared.serde.messages import Compute, Pooling, SelectionCounts, Ticket

_ANY_TICKET = Ticket("any", 0, "any")


class SecureStep:
    def __init__(self, sessions: Sessions, job: Job, clearance: Clearance) -> None:
        command = job.request.command
        assert isinstance(command, Compute) and command.secure
        self._sessions, self._job, self._call = sessions, job, command.secure
        self._session = sessions.joined(job.researcher, command.secure, job.request, clearance)
        self.thresholds = self._session.thresholds
        self.selection_passed = False  # Whatever else the step meets must not show in the history of selections.
        self.pooling = Pooling(self._session.label_key, self._session.leads)
        # What stays the same from one trip of this step to the next, at every node.
        asked = dataclasses.replace(
            job.request, ticket=_ANY_TICKET, attempt=0, command=dataclasses.replace(command, secure=None)
        )
        inputs = sorted((label, fingerprint) for label, fingerprint in job.fingerprints.items() if label != "counts")
        self._question = masks.digest(codec.encode(asked), inputs)

    def write_pooled(self, selection: SelectionCounts, into: BinaryIO) -> None:
        """Add up the counts that the researcher has passed on."""
        self._own = codec.encode(selection)
        try:
            stages = bundle.load(self._job.files["counts"], allow_torch=False) if "counts" in self._job.files else []
            pooled = self._session.pooled(stages, self._question, self._own)
        except (TypeError, ValueError, AttributeError) as error:
            raise ProtocolError(f"The pooled counts are malformed ({type(error).__name__}).") from error
        self._known = sum(total.size for total in pooled)
        bundle.write(into, pooled)

    def write_reply(self, outcome: BinaryIO, into: BinaryIO) -> None:
        """A node in doubt sends noise. The researcher then sees that the sum failed, but not whose doing it was."""
        sums, declared, in_doubt, self.selection_passed = bundle.read(outcome, allow_torch=False)
        session, call, request = self._session, self._call.number, self._job.digest.encode()
        with self._sessions.lock:
            session.claim(call)
        reply: dict[str, object] = {"shapes": None, "sums": None, "counts": None}
        if sums is not None:
            shapes = exact.Shapes.of(sums)
            masked = exact.spoilt(shapes) if in_doubt else session.masked_sums(sums, call, request)
            reply |= {"shapes": vars(shapes), "sums": masked}
        if declared.size:
            reply["counts"] = session.masked_counts(
                declared.astype(np.int64),
                call=call,
                request=request,
                question=self._question,
                known=self._known,
                own=self._own,
            )
        bundle.write(into, reply)
