"""The consumer's handle on the worker that keeps one researcher's objects. They live and die with it."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from fedmq.node.governance import copies
from fedmq.node.governance.authorizer import Authorizer
from fedmq.node.sandbox.pool import Pool, Worker, WorkerDied, WorkerTerms
from fedmq.node.site import Site
from fedmq.node.state import slow_calls
from fedmq.node.state.catalog import Dataset
from fedmq.node.state.policy import Policy
from fedmq.shared.errors import ConfigError, DataError, FedmqError, OperationError, PolicyError, named
from fedmq.shared.serde.messages import Failure, Finished, Folder, ObjectCommand, Remote, Returned, WorkerConfig

_FILE_SECONDS = 20
_STATUS_EVERY = 2.0
_LOST = "All of your objects on this node are gone."


class WorkerHandle:
    def __init__(self, site: Site, authorizer: Authorizer, pool: Pool, researcher: str) -> None:
        self._site, self._authorizer, self._pool, self.researcher = site, authorizer, pool, researcher
        self._worker: Worker | None = None
        self._snapshots: dict[str, str] = {}  # of the datasets that the worker has seen
        self._suspended = False
        self._lock, self._used = threading.Lock(), time.monotonic()

    @property
    def has_objects(self) -> bool:
        return self._worker is not None

    @property
    def datasets(self) -> list[str]:
        """Those that its worker has seen."""
        return list(self._snapshots)

    def run(
        self,
        remote: Remote,
        requesters: Sequence[str],
        payload: Path | None,
        result: Path,
        working: Callable[[], None],
        released: Sequence[str] = (),
    ) -> Returned:
        with self._lock, ExitStack() as stack:
            self._require_same_data(remote.datasets)
            self._end_unless_allowed()
            policy, datasets, confine = self._authorizer.clear_objects(self.researcher, remote.datasets)
            if datasets and self._suspended:
                raise PolicyError("Your worker crashed on private data, so you get no more until the node restarts.")
            if self._worker and not set(self._folders(datasets)) <= set(self._worker.terms.config.folders):
                self._end()  # A worker cannot be let into a folder that was registered after it locked itself in.
            self._worker = self._worker or self._pool.start(self._terms(policy, confine))
            self._snapshots |= {dataset.name: dataset.snapshot for dataset in datasets}
            paths = {f"dataset {dataset.name}": self._site.catalog.snapshot(dataset) for dataset in datasets}
            paths |= {"payload": payload} if payload else {}
            files: dict[str, BinaryIO] = {label: stack.enter_context(path.open("rb")) for label, path in paths.items()}
            files["result"] = stack.enter_context(result.open("wb"))
            listings = tuple(dataset.listing for dataset in datasets)
            limits = policy.max_objects_mib << 20, policy.object_seconds
            try:
                self._worker.start(
                    ObjectCommand(remote, tuple(requesters), tuple(files), listings, tuple(released), *limits),
                    list(files.values()),
                )
                return self._await(self._worker, policy, working)
            except WorkerDied as death:
                self._site.audit.record("worker died", researcher=self.researcher, datasets=sorted(self._snapshots))
                # A crash that depends on a private value tells one bit of it, and must not be had for the asking.
                self._suspended |= bool(self._snapshots) and death.crashed
                self._end()
                raise OperationError(f"The worker {death}. {_LOST}") from None

    def require_allowed(self) -> None:
        if not (self._worker and self._is_allowed()):
            raise PolicyError(f"The node's owner has changed the data, or what you may do. {_LOST}")

    def review(self) -> None:
        """End the worker if its researcher or its data is no longer allowed, or all of its leases have run out."""
        if self._lock.acquire(blocking=False):
            try:
                self._end_unless_allowed()
            except ConfigError:
                pass  # Nothing is served until the policy is mended, and that should not cost anyone's objects.
            finally:
                self._lock.release()

    def close(self) -> None:
        if worker := self._worker:
            worker.interrupt()
        with self._lock:
            self._end()

    def _end_unless_allowed(self) -> None:
        if not self._worker:
            return
        is_expired = time.monotonic() - self._used > self._site.policy.read().object_seconds
        if is_expired or not self._is_allowed() or not self._worker.alive:
            self._end()

    def _is_allowed(self) -> bool:
        """Whether its researcher may still have all that the worker has seen."""
        try:
            _, datasets, _ = self._authorizer.clear_objects(self.researcher, self._snapshots)
        except ConfigError:
            raise
        except FedmqError:
            return False
        return {dataset.name: dataset.snapshot for dataset in datasets} == self._snapshots

    def _require_same_data(self, names: Sequence[str]) -> None:
        """The files and the copies of the datasets that a command names, and of those that the worker has seen."""
        _, named, _ = self._authorizer.clear_objects(self.researcher, names)
        seen = filter(None, map(self._site.catalog.find, self._snapshots))
        for dataset in {one.name: one for one in (*named, *seen)}.values():
            try:
                dataset.require_unchanged(slow_calls.at_most(_FILE_SECONDS))
                copies.mend(self._site, dataset)
            except TimeoutError:
                raise OperationError(f"The file behind {dataset.name!r} does not answer. Try again later.") from None
            except DataError:
                if dataset.name in self._snapshots:
                    self._end()
                if dataset in named:
                    raise

    def _end(self) -> None:
        worker, self._worker, self._snapshots = self._worker, None, {}
        if worker:
            worker.end()
            self._site.releases.lapse_lost(self.researcher)

    def _await(self, worker: Worker, policy: Policy, working: Callable[[], None]) -> Returned:
        deadline = time.monotonic() + policy.max_seconds
        while not isinstance(reply := worker.receive(min(_STATUS_EVERY, deadline - time.monotonic())), Finished):
            if time.monotonic() >= deadline:
                self._end()
                raise PolicyError(
                    f"The command ran longer than this node's max_seconds, {policy.max_seconds:,}. {_LOST}"
                )
            with suppress(ConfigError):
                if self._site.paused or not self._is_allowed():
                    self._end()
                    raise PolicyError(f"The node's owner has paused it, or changed what you may do. {_LOST}")
            working()
        self._used = time.monotonic()
        if isinstance(reply.result, Failure):
            raise named(reply.result.kind)(reply.result.message)
        assert isinstance(reply.result, Returned)
        if reply.result.outdated:
            self._site.releases.lapse_outdated(reply.result.outdated)
        return replace(reply.result, outdated=())

    def _folders(self, datasets: Sequence[Dataset]) -> tuple[Folder, ...]:
        return tuple(folder for one in datasets for folder in one.folders(self._site.catalog.snapshot(one)))

    def _terms(self, policy: Policy, confine: bool) -> WorkerTerms:
        name = self.researcher.partition(".")[0]
        opened = [dataset for dataset in self._site.catalog.all() if "pointers" in policy.uses(dataset.name, name)]
        config = WorkerConfig(
            node=self._site.home.name,
            scratch="",
            path=None,
            device=policy.device,
            threads=policy.threads or 1,
            confine=confine,
            # An operation needs room beside the objects, but one result must not take the machine before it is counted.
            max_memory=(policy.max_memory_mib or 3 * policy.max_objects_mib + 1024) << 20,
            max_file=policy.max_payload_mib << 20,
            folders=self._folders(opened),
            researcher=name,
        )
        return WorkerTerms((self.researcher, "objects"), "objects", ("objects",), "", config)
