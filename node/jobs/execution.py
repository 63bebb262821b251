"""One job on its way through a worker, from its input files to its stored and sent reply."""

import dataclasses
import logging
import math
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from fedmq.node.governance.authorize import Clearance, Gate
from fedmq.node.jobs.replies import Sender, conclude
from fedmq.node.sandbox.pool import Pool, Terms, Worker, WorkerDied
from fedmq.node.site import Site
from fedmq.node.state.catalog import files_of
from fedmq.node.state.journal import Entry
from fedmq.node.state.ledger import require_small_delta
from fedmq.shared.errors import ConfigError, FedmqError, PlanError, PolicyError, RoundError
from fedmq.shared.files import Draft
from fedmq.shared.serde.messages import (
    Computed,
    Failure,
    Job,
    Masking,
    Mechanism,
    Phase,
    Progress,
    Result,
    Statistic,
    Status,
    Train,
    WorkerConfig,
)
from fedmq.shared.text import visible

if TYPE_CHECKING:
    from fedmq.node.jobs.secure_rounds import Party

log = logging.getLogger(__name__)

_TRIES = 3  # of a job whose worker dies
_FIRST_STATUS, _STATUS_EVERY = 0.5, 2.0  # seconds; a quick job needs no status at all


class Execution(threading.Thread):
    def __init__(
        self, site: Site, gate: Gate, sender: Sender, pool: Pool, entry: Entry, clearance: Clearance, simulated: bool
    ) -> None:
        super().__init__(name=f"fedmq-job-{entry.id}", daemon=True)
        self._site, self._gate, self._sender, self._pool, self._simulated = site, gate, sender, pool, simulated
        self.entry, self.clearance = entry, clearance
        self._ticket, self._folder = entry.request.ticket, site.journal.folder(*entry.run)
        self._snapshot = site.catalog.snapshot(clearance.dataset)
        self.progress = Progress(0, 0)
        self.blocked: Status | None = None
        self.concluding = self.finished = self._aborted = False
        self._worker: Worker | None = None

    @property
    def status(self) -> Status:
        done, total = self.progress.done, self.progress.total
        return Status(self._ticket, Phase.WORKING, f"step {done:,} of {total:,}" if total else "")

    def abort(self) -> None:
        """Stop without a reply."""
        self._aborted = True
        if worker := self._worker:
            worker.interrupt()

    def run(self) -> None:
        try:
            self._execute()
        except Exception as error:
            # A full disk or a broken policy is a passing state. It must never become the job's one reply.
            if not self._aborted:
                expected = isinstance(error, OSError | ConfigError)
                log.error("Job %d cannot go on: %s", self.entry.id, error, exc_info=not expected)
                cause = error.strerror if isinstance(error, OSError) else type(error).__name__
                detail = f"It cannot go on ({cause}), and keeps trying. Its owner finds more in its log."
                self.blocked = Status(self._ticket, Phase.BLOCKED, detail)
        finally:
            self.finished = True
            self._site.ring()

    def _execute(self) -> None:
        with ExitStack() as cleanup:
            outputs: dict[str, Draft] = {}
            try:
                result = self._work(outputs, cleanup)
                if self._aborted or not self._still_allowed(outputs):
                    return
            except ConfigError:
                raise
            except FedmqError as error:
                result = Failure.of(error)
            if self._aborted:
                return
            if isinstance(result, Computed):
                for draft in outputs.values():
                    draft.commit()
                if self.entry.request.secrecy:
                    self._party(self.entry).offer(result.rows, self.clearance.policy.min_secure_nodes)
                    result = Computed(result.rows, loss=math.nan)
                result = dataclasses.replace(result, revision=self.clearance.dataset.revision)
        self.concluding = True
        if answered := conclude(self._site, self.entry, self._without_data(result)):
            self._sender.reply(answered)
            log.info(
                "Job %d is answered: %s, round %d, for %s.",
                answered.id,
                answered.kind,
                self._ticket.round,
                answered.name,
            )

    def _work(self, outputs: dict[str, Draft], cleanup: ExitStack) -> Result:
        request, paths = self.entry.request, {"result": self._folder.reply(self._ticket)}
        if isinstance(request.command, Masking):
            outputs["result"] = Draft(paths["result"])
            cleanup.callback(outputs["result"].discard)
            party = self._party(self._gate.origin(self.entry.researcher, request))
            party.answer(request.command, self.clearance.policy.min_secure_nodes, outputs["result"].file)
            return Computed(0)
        inputs, mechanism = self._inputs(cleanup), self._charged()
        if request.secrecy:
            paths["result"] = self._party(self.entry).file("summand")
        if isinstance(request.command, Train):
            paths["next_state"] = self._folder.state(self._ticket.round)
        for tries in range(1, _TRIES + 1):
            for label, path in paths.items():
                outputs[label] = Draft(path)
                cleanup.callback(outputs[label].discard)
            try:
                return self._in_worker(inputs | {label: draft.file for label, draft in outputs.items()}, mechanism)
            except WorkerDied as death:
                if self._aborted:
                    break
                log.warning("Job %d, try %d of %d: the worker %s.", self.entry.id, tries, _TRIES, death)
                cause = death
        raise PlanError(
            "" if self._aborted else f"The plan was tried {_TRIES} times, and each time its worker {cause}."
        )

    def _party(self, origin: Entry) -> "Party":
        from fedmq.node.jobs.secure_rounds import (
            Party,  # It needs NumPy, which an ordinary node's consumer does without.
        )

        return Party(self._site.journal, self._gate.membership, origin)

    def _charged(self) -> Mechanism | None:
        """The terms of a private round, once its cost is taken from the dataset's budget."""
        command, setup, dataset = self.entry.request.command, self.entry.setup, self.clearance.dataset
        if not isinstance(command, Train) or not command.privacy:
            return None
        from fedmq.shared.privacy.dp import accounting

        mechanism = accounting.mechanism(
            command, setup.batch_size, accounting.training_rows(dataset.rows, setup.holdout)
        )
        require_small_delta(command.privacy.delta, dataset, "A delta", PolicyError)
        policy = self.clearance.policy
        accounting.require_within(
            mechanism, policy.min_rows, policy.min_update_rows or policy.min_rows, policy.max_steps
        )
        self._site.ledger.charge(self.entry.id, dataset, mechanism)
        return mechanism

    def _inputs(self, cleanup: ExitStack) -> dict[str, BinaryIO]:
        paths = {label: self._folder.blobs / name for label, name in self.entry.blobs.items()}
        paths["dataset"] = self._snapshot
        if base := self.entry.assignment.base:
            paths["state"] = self._folder.state(base)
            if not paths["state"].exists():
                raise RoundError(
                    f"This node no longer has its state from round {base} of this run. Go on without it "
                    "(`cohort.without`), or start a new run with `weights=experiment.model()`."
                )
        if gone := [label for label, path in paths.items() if not path.exists()]:
            raise RoundError(f"A file that this job needs is gone ({gone[0]}). Run it again.")
        return {label: cleanup.enter_context(path.open("rb")) for label, path in paths.items()}

    def _in_worker(self, files: dict[str, BinaryIO], mechanism: Mechanism | None) -> Result:
        policy = self.clearance.policy
        job = Job(
            self.entry.request,
            tuple(files),
            policy.min_rows,
            policy.min_update_rows or policy.min_rows,
            policy.min_cell,
            policy.max_steps,
            policy.rows_per_parameter,
            exempt=bool(self.entry.request.secrecy) and not policy.secure_thresholds,
            budgeted=self.clearance.budgeted,
            mechanism=mechanism,
        )
        started = time.monotonic()
        next_status, deadline = started + _FIRST_STATUS, started + policy.max_seconds
        terms = self._terms()
        extracting = partial(self._extract, terms.config) if terms.where else None
        with self._pool.worker(terms, policy.concurrent_jobs + 1, extracting) as worker, ExitStack() as stack:
            try:
                self._worker = worker
                if worker.extract:
                    files = files | {"dataset": stack.enter_context(worker.extract.open("rb"))}
                worker.start(job, list(files.values()))
                while not self._aborted:
                    message = worker.receive(timeout=min(next_status, deadline) - time.monotonic())
                    if isinstance(message, Progress):
                        self.progress = message
                    elif message:
                        return message.result
                    if time.monotonic() >= deadline:
                        raise PolicyError(f"The job ran longer than this node's max_seconds, {policy.max_seconds:,}.")
                    if time.monotonic() >= next_status:
                        next_status = time.monotonic() + _STATUS_EVERY
                        self._sender.status(self.entry, self.status)
                raise WorkerDied("was stopped")
            finally:
                self._worker = None

    def _terms(self) -> Terms:
        policy, dataset, setup = self.clearance.policy, self.clearance.dataset, self.entry.setup
        config = WorkerConfig(
            node=self._site.home.name,
            scratch="",
            path=self._own_path(),
            device=policy.device,
            threads=self._site.journal.threads(self.entry),
            confine=self.clearance.confine,
            max_memory=(policy.max_memory_mib or 0) << 20,
            max_file=4 * policy.max_payload_mib << 20,  # An optimizer's state is a few times its model.
            folders=dataset.folders(self._snapshot),
        )
        if isinstance(self.entry.request.command, Statistic):
            plain = dataclasses.replace(config, path=None, device="cpu", folders=())
            return Terms((self.entry.researcher, ""), "statistics", ("statistics",), dataset.snapshot, plain)
        libraries = (setup.framework, *["declearn"] * ("declearn" in setup.source or "fedmq.optim" in setup.source))
        return Terms(self.entry.run, setup.plan_hash, libraries, dataset.snapshot, config, self.entry.assignment.where)

    def _own_path(self) -> str | None:
        """What `source.path` is. A plan may have a file only if it may have everything in it, and all at once."""
        dataset, setup = self.clearance.dataset, self.entry.setup
        if setup.holdout or setup.private or self.entry.assignment.where:
            return None
        if dataset.has_files:
            return str(files_of(self._snapshot))
        return dataset.origin.path if dataset.origin and dataset.is_whole_file else None

    def _extract(self, config: WorkerConfig, into: Path) -> WorkerConfig:
        """A worker that runs a plan is never given the rows outside its `where`."""
        from fedmq.node.datasets import snapshots

        snapshots.extract(self._snapshot, self.entry.assignment.where, self.clearance.policy.min_rows, into)
        return dataclasses.replace(config, folders=self.clearance.dataset.folders(into))

    def _still_allowed(self, outputs: dict[str, Draft]) -> bool:
        now = self._gate.clear(self.entry.researcher, self.entry.request)
        if outputs["result"].size > now.policy.max_payload_mib << 20:
            raise PolicyError(f"The reply is larger than this node's max_payload_mib, {now.policy.max_payload_mib:,}.")
        return not now.hold and (now.dataset, now.budgeted) == (self.clearance.dataset, self.clearance.budgeted)

    def _without_data(self, result: Result) -> Result:
        if not isinstance(result, Failure) or self._simulated:
            return result
        log.warning("Job %d failed: %s", self.entry.id, visible(f"{result.message}\n{result.private}".strip(), "\n"))
        if not result.private:
            return result
        return dataclasses.replace(result, message=f"{result.message}\nThe rest stays in the node's log.", private="")
