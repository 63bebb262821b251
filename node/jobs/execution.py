"""One job on its way through a worker, from its input files to its stored and sent reply."""

import dataclasses
import hashlib
import logging
import math
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeVar

from fedmq.node.governance import copies
from fedmq.node.governance.authorize import Clearance
from fedmq.node.governance.authorizer import Authorizer
from fedmq.node.governance.commands import described, rule_of
from fedmq.node.jobs import release
from fedmq.node.jobs.replies import Grounds, Replies
from fedmq.node.jobs.sessions import Sessions
from fedmq.node.jobs.worker_calls import Failed, Outdated, WorkerCalls
from fedmq.node.sandbox.pool import Pool, WorkerDied
from fedmq.node.site import Site
from fedmq.node.state.answered import History
from fedmq.node.state.journal import Job
from fedmq.node.state.witness import Witness
from fedmq.shared.errors import BrokerError, ConfigError, FedmqError, PlanError, PolicyError, RoundError
from fedmq.shared.files import Draft
from fedmq.shared.serde import checksums
from fedmq.shared.serde.checksums import Damaged
from fedmq.shared.serde.messages import (
    Compute,
    Computed,
    Failure,
    Finished,
    Masking,
    Mechanism,
    Phase,
    Progress,
    SelectionCounts,
    Status,
    Thresholds,
    Train,
    WorkerJob,
)
from fedmq.shared.text import visible

if TYPE_CHECKING:
    from fedmq.node.jobs.secure_rounds import Party

log = logging.getLogger(__name__)

_T = TypeVar("_T")
STALLED = "The file behind its dataset is slow to answer. The job goes on when it does."
_STALL_SECONDS = 3
_TRIES = 3  # of a job whose worker dies
_WITHOUT_STATE = (
    "Go on without it (`cohort.without`), or start anew, with `experiment.fork(new_directory, afresh=True)`."
)
_ON_A_MOCK = (
    " To see all of it, run the plan on made-up rows: `fedmq.simulate(cohort.mock()).search()` gives a cohort of those."
)


@dataclass(frozen=True)
class Services:
    """What every job on a node shares."""

    site: Site
    authorizer: Authorizer
    replies: Replies
    pool: Pool
    sessions: Sessions
    witness: Witness | None  # A simulated node has none.
    simulated: bool


class Execution(threading.Thread):
    def __init__(self, services: Services, job: Job, clearance: Clearance) -> None:
        super().__init__(name=f"fedmq-job-{job.id}", daemon=True)
        self._services, self._site, self.job, self._clearance = services, services.site, job, clearance
        self._ticket, self._folder = job.request.ticket, self._site.journal.folder(*job.run)
        self._snapshot = self._site.catalog.snapshot(clearance.dataset)
        self._thresholds = clearance.policy.thresholds
        self._calls = WorkerCalls(
            self._site, services.pool, job, clearance, still_working=lambda: services.replies.status(job, self.status)
        )
        self._grounds: Grounds = {"by": clearance.decided_by}
        self.blocked: Status | None = None
        self.finished = self.is_stalled = False  # A job that is stalled on its dataset's file takes up no turn.

    @property
    def progress(self) -> Progress:
        return self._calls.progress

    @property
    def was_aborted(self) -> bool:
        return self._calls.was_aborted

    @property
    def status(self) -> Status:
        if self.is_stalled:
            return Status(self._ticket, Phase.BLOCKED, STALLED)
        done, total = self.progress.done, self.progress.total
        return Status(self._ticket, Phase.WORKING, f"step {done:,} of {total:,}" if total else "")

    def runs_under(self, now: Clearance) -> bool:
        then = self._clearance
        is_same = now.dataset == then.dataset and now.policy.thresholds == then.policy.thresholds
        return is_same and now.budgeted == then.budgeted and now.may_boost == then.may_boost

    def abort(self) -> None:
        """Stop without a reply."""
        self._calls.abort()

    def run(self) -> None:
        try:
            if answered := self._answered():
                self._services.replies.reply(answered)
                log.info("Job %d is answered: %s, for %s.", answered.id, _subject(answered), answered.name)
        except Outdated:
            self.abort()
        except Exception as error:
            # A full disk or a broken policy is a passing state. It must never become the job's one reply.
            if not self.was_aborted and not self._services.replies.is_overtaken(self.job):
                expected = isinstance(error, OSError | ConfigError | BrokerError)
                log.error("Job %d is blocked: %s", self.job.id, error, exc_info=not expected)
                cause = error.strerror if isinstance(error, OSError) else type(error).__name__
                detail = f"The node cannot run the job ({cause}), and keeps trying. Its owner finds more in its log."
                self.blocked = Status(self._ticket, Phase.BLOCKED, detail)
        finally:
            self.finished = True
            self._site.ring()

    def _answered(self) -> Job | None:
        try:
            with ExitStack() as self._cleanup, closing(self._calls), self._naming_damage():
                self._require_same_data()
                is_stage = isinstance(self.job.request.command, Masking)
                return self._mask() if is_stage else self._compute()
        except (ConfigError, BrokerError):
            raise
        except FedmqError as error:
            failure = Failure.of(error)
        except Failed as failed:
            failure = failed.failure
        if self.was_aborted:
            return None
        return self._services.replies.conclude(self.job, self._without_data(failure), grounds=self._grounds)

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        """A worker says only that one of its files is damaged."""
        try:
            yield
        except Failed as failed:
            if failed.failure.kind != Damaged.__name__:
                raise
            self._site.catalog.doubt(self._clearance.dataset)
            self._require_same_data()
            assignment = self.job.assignment
            if assignment.base and not checksums.is_whole(self._site.journal.state(*self.job.run, assignment)):
                raise RoundError(f"This node's state of this run is damaged. {_WITHOUT_STATE}") from None
            for path in self.job.files.values():
                if not checksums.is_whole(path):
                    path.unlink(missing_ok=True)  # The next attempt brings it again.
            raise RoundError("A file that this job needs was damaged on the node. Run it again.") from None

    def _mask(self) -> Job | None:
        command = self.job.request.command
        assert isinstance(command, Masking)
        party = self._party(round := self._services.authorizer.round_of(self.job.researcher, self.job.request))
        if command.verb == "mask":  # The update leaves only now, perhaps long after it was computed.
            release.require_round(self._thresholds, *party.patients())
        reply = self._draft(self._services.replies.file(self.job))
        party.answer(command, self._clearance.policy.min_secure_nodes, reply.file)
        grounds = release.grounds(self._site, round, self._still_allowed(reply), mechanism=None)
        reply.commit()
        result = Computed(0, revision=self._clearance.dataset.revision)
        return self._services.replies.conclude(self.job, result, grounds=grounds)

    def _compute(self) -> Job | None:
        job, command, secure = self.job, self.job.request.command, None
        if isinstance(command, Compute) and command.secure:
            from fedmq.node.jobs.secure_steps import SecureStep  # It needs NumPy, as `secure_rounds` does.

            secure = SecureStep(self._services.sessions, job, self._clearance)
        thresholds = secure.thresholds if secure else self._thresholds
        history = release.history(self._site, job)
        selection = self._selection_counts(thresholds, history)
        inputs = self._inputs()
        if secure:
            secure.write_pooled(selection, inputs.setdefault("pooled", self._temporary()))
        model = job.fingerprints.get("weights"), job.assignment.base, job.assignment.base_run
        order = WorkerJob(
            request=dataclasses.replace(job.request, assignments={self._site.home.name: job.assignment}),
            files=(),
            thresholds=thresholds,
            max_steps=self._clearance.policy.max_steps,
            selection=selection,
            inputs=hashlib.sha256(repr(model).encode()).digest(),
            pooling=secure.pooling if secure else None,
            budgeted=self._clearance.budgeted,
            mechanism=self._charged(),
            any_expression=self._clearance.any_expression,
            require_secure=self._clearance.policy.require_secure,
            may_boost=self._clearance.may_boost,
            sent_once=f"{job.fingerprints.get('layout')} {job.fingerprints.get('fixed')}",
        )
        finished, outputs = self._tried(partial(self._worked, order, inputs))
        result = finished.result
        assert isinstance(result, Computed)
        if secure:
            outcome, outputs["result"] = outputs["result"], self._draft(self._services.replies.file(job))
            secure.write_reply(outcome.file, outputs["result"].file)
        grounds = release.grounds(self._site, job, self._still_allowed(outputs["result"]), order.mechanism)
        for draft in outputs.values():
            draft.commit(durable=rule_of(job.request).journaled)
        if job.request.secrecy:
            result = self._offer(finished, order)
        result = dataclasses.replace(result, revision=self._clearance.dataset.revision)
        while True:  # Two jobs must not both pass as the first of two close selections.
            with self._site.database.transaction():
                if (latest := release.history(self._site, job)) == history:
                    if not secure or secure.selection_passed:
                        release.note_answered(self._site, job)
                    if self._clearance.budgeted and order.mechanism:
                        self._site.ledger.count_release()
                    answered = self._services.replies.record(job, result, grounds=grounds)
                    break
            if self._selection_counts(thresholds, history := latest) != selection:
                raise Outdated
        with suppress(BrokerError):  # The scheduler tries again.
            self._witness()
        return self._services.replies.keep(answered)

    def _charged(self) -> Mechanism | None:
        self._witness()
        mechanism = release.charged(self._site, self.job, self._clearance)
        if mechanism:  # A failure from here on tells something too.
            self._grounds = release.grounds(self._site, self.job, self._clearance, mechanism)
        self._witness()
        return mechanism

    def _witness(self) -> None:
        if self._clearance.budgeted and self._services.witness:
            self._services.witness.agree()

    def _selection_counts(self, thresholds: Thresholds, history: History) -> SelectionCounts:
        return self._tried(
            lambda: release.selection_counts(self._calls, self.job, self._clearance, thresholds, history)
        )

    def _offer(self, finished: Finished, order: WorkerJob) -> Computed:
        assert isinstance(finished.result, Computed)
        patients = finished.patients, finished.update_patients
        if order.mechanism:
            patients = release.expected_patients(order.mechanism, self.job, self._clearance)
        self._party(self.job).offer(finished.result.rows, self._clearance.policy.min_secure_nodes, patients)
        return Computed(finished.result.rows, loss=math.nan)

    def _still_allowed(self, reply: Draft) -> Clearance:
        self._require_same_data()  # First, since it may take long.
        if self.was_aborted:
            raise Outdated
        self._site.runs.require_allowed(self.job.researcher, self.job.request)
        now = self._services.authorizer.clear(self.job.researcher, self.job.request)
        if now.hold or not self.runs_under(now):
            raise Outdated
        if reply.size > now.policy.max_payload_mib << 20:
            raise PolicyError(f"The reply is larger than this node's max_payload_mib, {now.policy.max_payload_mib:,}.")
        return now

    def _require_same_data(self) -> None:
        self._clearance.dataset.require_unchanged(self._waited_for_file)
        self.is_stalled = False
        if copies.mend(self._site, self._clearance.dataset):
            raise Outdated

    def _waited_for_file(self, seconds: float) -> None:
        if self.was_aborted:
            raise Outdated
        if seconds >= _STALL_SECONDS and not self.is_stalled:
            self.is_stalled = True
            self._services.replies.status(self.job, self.status)
            self._site.ring()

    def _party(self, round: Job) -> "Party":
        from fedmq.node.jobs.secure_rounds import Party  # It needs NumPy, which a consumer otherwise does without.

        return Party(self._site.journal, self._services.authorizer.membership, round)

    def _draft(self, path: Path) -> Draft:
        draft = Draft(path)
        self._cleanup.callback(draft.discard)
        return draft

    def _temporary(self) -> BinaryIO:
        return self._cleanup.enter_context(tempfile.TemporaryFile(dir=self._services.replies.file(self.job).parent))

    def _inputs(self) -> dict[str, BinaryIO]:
        paths = {label: path for label, path in self.job.files.items() if label != "counts"}
        paths["dataset"] = self._snapshot
        if base := self.job.assignment.base:
            paths["state"] = self._site.journal.state(*self.job.run, self.job.assignment)
            if not paths["state"].exists():
                raise RoundError(f"This node no longer has its state from round {base} of this run. {_WITHOUT_STATE}")
        if gone := [label for label, path in paths.items() if not path.exists()]:
            raise RoundError(f"A file that this job needs is gone ({gone[0]}). Run it again.")
        return {label: self._cleanup.enter_context(path.open("rb")) for label, path in paths.items()}

    def _worked(self, order: WorkerJob, inputs: dict[str, BinaryIO]) -> tuple[Finished, dict[str, Draft]]:
        request, paths = self.job.request, {"result": self._services.replies.file(self.job)}
        if request.secrecy:
            paths["result"] = self._party(self.job).file("summand")
        if isinstance(request.command, Train):
            paths["next_state"] = self._folder.state(self._ticket.round)
        outputs = {label: self._draft(path) for label, path in paths.items()}
        return self._calls.work(order, inputs | {label: draft.file for label, draft in outputs.items()}), outputs

    def _tried(self, call: Callable[[], _T]) -> _T:
        for tries in range(1, _TRIES + 1):
            try:
                return call()
            except WorkerDied as death:
                if self.was_aborted:
                    raise Outdated from None
                log.warning("Job %d, try %d of %d: the worker %s.", self.job.id, tries, _TRIES, death)
                cause = death
        what = "plan" if self.job.setup.source else "statistic"
        raise PlanError(f"The {what} was tried {_TRIES} times, and each time its worker {cause}.")

    def _without_data(self, failure: Failure) -> Failure:
        if self._services.simulated:
            return failure
        log.warning("Job %d failed: %s", self.job.id, visible(f"{failure.message}\n{failure.private}".strip(), "\n"))
        if not failure.private:
            return failure
        advice = _ON_A_MOCK if self.job.setup.source else ""
        return Failure(failure.kind, f"{failure.message}\nThe rest stays in the node's log.{advice}")


def _subject(job: Job) -> str:
    what = described(job.request)
    return f"{what}, round {job.request.ticket.round}" if rule_of(job.request).journaled else what
