"""One job on its way through a worker, from its input files to its stored and sent reply."""

import dataclasses
import hashlib
import logging
import math
import tempfile
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from fedmq.node.governance.authorize import Clearance
from fedmq.node.governance.authorizer import Authorizer
from fedmq.node.governance.commands import described, rule_of
from fedmq.node.jobs import release, worker_terms
from fedmq.node.jobs.replies import Replies
from fedmq.node.jobs.sessions import Sessions
from fedmq.node.sandbox.pool import Pool, Worker, WorkerDied
from fedmq.node.site import Site
from fedmq.node.state.journal import Job
from fedmq.shared.errors import ConfigError, FedmqError, PlanError, PolicyError, RoundError
from fedmq.shared.files import Draft
from fedmq.shared.serde.messages import (
    Compute,
    Computed,
    Failure,
    Finished,
    Masking,
    Phase,
    Progress,
    Result,
    Status,
    Train,
    WorkerConfig,
    WorkerJob,
)
from fedmq.shared.text import visible

if TYPE_CHECKING:
    from fedmq.node.jobs.secure_rounds import Party

log = logging.getLogger(__name__)

_TRIES = 3  # of a job whose worker dies
_FIRST_STATUS, _STATUS_EVERY = 0.5, 2.0  # seconds; a quick job needs no status at all


@dataclass(frozen=True)
class Services:
    """What every job on a node shares."""

    site: Site
    authorizer: Authorizer
    replies: Replies
    pool: Pool
    sessions: Sessions
    simulated: bool


class _Outdated(Exception):
    """The job may not be released as it was computed. It waits, and runs again."""


class Execution(threading.Thread):
    def __init__(self, services: Services, job: Job, clearance: Clearance) -> None:
        super().__init__(name=f"fedmq-job-{job.id}", daemon=True)
        self._services, self._site, self.job, self._clearance = services, services.site, job, clearance
        self._ticket, self._folder = job.request.ticket, self._site.journal.folder(*job.run)
        self._snapshot = self._site.catalog.snapshot(clearance.dataset)
        self._thresholds = clearance.policy.thresholds
        self.progress = Progress(0, 0)
        self.blocked: Status | None = None
        self.finished = self.was_aborted = False
        self._worker: Worker | None = None

    @property
    def status(self) -> Status:
        done, total = self.progress.done, self.progress.total
        return Status(self._ticket, Phase.WORKING, f"step {done:,} of {total:,}" if total else "")

    def runs_under(self, now: Clearance) -> bool:
        then = self._clearance
        return (now.dataset, now.budgeted, now.policy.thresholds) == (
            then.dataset,
            then.budgeted,
            then.policy.thresholds,
        )

    def abort(self) -> None:
        """Stop without a reply."""
        self.was_aborted = True
        if worker := self._worker:
            worker.interrupt()

    def run(self) -> None:
        try:
            if answered := self._answered():
                self._services.replies.reply(answered)
                log.info("Job %d is answered: %s, for %s.", answered.id, _subject(answered), answered.name)
        except _Outdated:
            self.was_aborted = True
        except Exception as error:
            # A full disk or a broken policy is a passing state. It must never become the job's one reply.
            if not self.was_aborted and not self._services.replies.is_overtaken(self.job):
                expected = isinstance(error, OSError | ConfigError)
                log.error("Job %d is blocked: %s", self.job.id, error, exc_info=not expected)
                cause = error.strerror if isinstance(error, OSError) else type(error).__name__
                detail = f"The node cannot run the job ({cause}), and keeps trying. Its owner finds more in its log."
                self.blocked = Status(self._ticket, Phase.BLOCKED, detail)
        finally:
            self.finished = True
            self._site.ring()

    def _answered(self) -> Job | None:
        try:
            with ExitStack() as self._cleanup:
                self._clearance.dataset.require_unchanged()
                is_stage = isinstance(self.job.request.command, Masking)
                return self._mask() if is_stage else self._compute()
        except ConfigError:
            raise
        except FedmqError as error:
            if self.was_aborted:
                return None
            return self._services.replies.conclude(self.job, self._without_data(Failure.of(error)))

    def _mask(self) -> Job | None:
        command = self.job.request.command
        assert isinstance(command, Masking)
        party = self._party(self._services.authorizer.round_of(self.job.researcher, self.job.request))
        if command.verb == "mask":  # The update leaves only now, perhaps long after it was computed.
            release.require_round(self._thresholds, *party.patients())
        reply = self._draft(self._services.replies.file(self.job))
        party.answer(command, self._clearance.policy.min_secure_nodes, reply.file)
        self._require_still_allowed(reply)
        reply.commit()
        return self._services.replies.conclude(self.job, Computed(0, revision=self._clearance.dataset.revision))

    def _compute(self) -> Job | None:
        job, command, secure = self.job, self.job.request.command, None
        if isinstance(command, Compute) and command.secure:
            from fedmq.node.jobs.secure_steps import SecureStep  # It needs NumPy, as `secure_rounds` does.

            secure = SecureStep(self._services.sessions, job, self._clearance)
        thresholds = secure.thresholds if secure else self._thresholds
        selection = release.selection_counts(self._site, job, self._clearance, thresholds)
        inputs = self._inputs()
        if secure:
            secure.write_pooled(selection, inputs.setdefault("pooled", self._temporary()))
        order = WorkerJob(
            request=dataclasses.replace(job.request, assignments={self._site.home.name: job.assignment}),
            files=(),
            thresholds=thresholds,
            max_steps=self._clearance.policy.max_steps,
            selection=selection,
            inputs=hashlib.sha256(repr((job.fingerprints.get("weights"), job.assignment.base)).encode()).digest(),
            pooling=secure.pooling if secure else None,
            budgeted=self._clearance.budgeted,
            mechanism=release.charged(self._site, job, self._clearance),
        )
        finished, outputs = self._tried(order, inputs)
        if not isinstance(result := finished.result, Computed):
            return None if self.was_aborted else self._services.replies.conclude(job, self._without_data(result))
        if secure:
            outcome, outputs["result"] = outputs["result"], self._draft(self._services.replies.file(job))
            secure.write_reply(outcome.file, outputs["result"].file)
        self._require_still_allowed(outputs["result"])
        for draft in outputs.values():
            draft.commit(durable=rule_of(job.request).journaled)
        if job.request.secrecy:
            result = self._offer(finished, order)
        with self._site.database.transaction():  # Two jobs must not both pass as the first of two close selections.
            if release.selection_counts(self._site, job, self._clearance, thresholds) != selection:
                raise _Outdated
            if not (secure and secure.withheld):
                release.note_answered(self._site, job)
            answered = self._services.replies.record(
                job, dataclasses.replace(result, revision=self._clearance.dataset.revision)
            )
        return self._services.replies.keep(answered)

    def _offer(self, finished: Finished, order: WorkerJob) -> Computed:
        assert isinstance(finished.result, Computed)
        patients = finished.patients, finished.update_patients
        if order.mechanism:
            patients = release.expected_patients(order.mechanism, self.job, self._clearance)
        self._party(self.job).offer(finished.result.rows, self._clearance.policy.min_secure_nodes, patients)
        return Computed(finished.result.rows, loss=math.nan)

    def _require_still_allowed(self, reply: Draft) -> None:
        if self.was_aborted:
            raise _Outdated
        now = self._services.authorizer.clear(self.job.researcher, self.job.request)
        if now.hold or not self.runs_under(now):
            raise _Outdated
        now.dataset.require_unchanged()
        if reply.size > now.policy.max_payload_mib << 20:
            raise PolicyError(f"The reply is larger than this node's max_payload_mib, {now.policy.max_payload_mib:,}.")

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
            paths["state"] = self._folder.state(base)
            if not paths["state"].exists():
                raise RoundError(
                    f"This node no longer has its state from round {base} of this run. Go on without it "
                    "(`cohort.without`), or start a new run with `weights=experiment.model()`."
                )
        if gone := [label for label, path in paths.items() if not path.exists()]:
            raise RoundError(f"A file that this job needs is gone ({gone[0]}). Run it again.")
        return {label: self._cleanup.enter_context(path.open("rb")) for label, path in paths.items()}

    def _tried(self, order: WorkerJob, inputs: dict[str, BinaryIO]) -> tuple[Finished, dict[str, Draft]]:
        request, paths = self.job.request, {"result": self._services.replies.file(self.job)}
        if request.secrecy:
            paths["result"] = self._party(self.job).file("summand")
        if isinstance(request.command, Train):
            paths["next_state"] = self._folder.state(self._ticket.round)
        for tries in range(1, _TRIES + 1):
            outputs = {label: self._draft(path) for label, path in paths.items()}
            try:
                return self._in_worker(order, inputs | {label: draft.file for label, draft in outputs.items()}), outputs
            except WorkerDied as death:
                if self.was_aborted:
                    raise _Outdated from None
                log.warning("Job %d, try %d of %d: the worker %s.", self.job.id, tries, _TRIES, death)
                cause = death
        raise PlanError(f"The plan was tried {_TRIES} times, and each time its worker {cause}.")

    def _in_worker(self, order: WorkerJob, files: dict[str, BinaryIO]) -> Finished:
        policy, site, started = self._clearance.policy, self._site, time.monotonic()
        next_status, deadline = started + _FIRST_STATUS, started + policy.max_seconds
        terms = worker_terms.terms(
            self.job, self._clearance, node=site.home.name, snapshot=self._snapshot, journal=site.journal
        )
        extracting = partial(self._extract, terms.config) if terms.where else None
        with self._services.pool.worker(terms, policy.concurrent_jobs + 1, extracting) as worker, ExitStack() as stack:
            try:
                self._worker = worker
                if worker.extract:
                    files = files | {"dataset": stack.enter_context(worker.extract.open("rb"))}
                worker.start(dataclasses.replace(order, files=tuple(files)), list(files.values()))
                while not self.was_aborted:
                    message = worker.receive(timeout=min(next_status, deadline) - time.monotonic())
                    if isinstance(message, Finished):
                        return message
                    self.progress = message or self.progress
                    if time.monotonic() >= deadline:
                        raise PolicyError(f"The job ran longer than this node's max_seconds, {policy.max_seconds:,}.")
                    if time.monotonic() >= next_status:
                        next_status = time.monotonic() + _STATUS_EVERY
                        self._services.replies.status(self.job, self.status)
                raise _Outdated
            finally:
                self._worker = None

    def _extract(self, config: WorkerConfig, into: Path) -> WorkerConfig:
        """A worker that runs a plan is never given the rows outside its `where`."""
        from fedmq.node.datasets import snapshots

        snapshots.extract(self._snapshot, self.job.assignment.where, into)
        return dataclasses.replace(config, folders=self._clearance.dataset.folders(into))

    def _without_data(self, result: Result) -> Result:
        if not isinstance(result, Failure) or self._services.simulated:
            return result
        log.warning("Job %d failed: %s", self.job.id, visible(f"{result.message}\n{result.private}".strip(), "\n"))
        if not result.private:
            return result
        return dataclasses.replace(result, message=f"{result.message}\nThe rest stays in the node's log.", private="")


def _subject(job: Job) -> str:
    what = described(job.request)
    return f"{what}, round {job.request.ticket.round}" if rule_of(job.request).journaled else what
