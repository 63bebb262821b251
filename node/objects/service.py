"""What each command on remote objects means for the node as a whole: whose worker it goes to, and on what terms."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedmq.broker import topology
from fedmq.node.governance import access
from fedmq.node.governance.authorizer import Authorizer
from fedmq.node.objects.peers import Peers
from fedmq.node.objects.worker_handle import WorkerHandle
from fedmq.node.sandbox.pool import Pool
from fedmq.node.site import Site
from fedmq.node.state.approvals import APPROVED, LAPSED, PENDING, REJECTED
from fedmq.node.state.disclosed import CLEAR, MADE_UP
from fedmq.node.state.releases import CLOSED, Release
from fedmq.shared.errors import NO_OBJECT, ConfigError, GetNotPermittedError, ObjectNotFoundError, PolicyError, require
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import (
    Card,
    Disclose,
    Failure,
    ObjectRequestMessage,
    Pull,
    Received,
    Remote,
    Returned,
    Role,
    Search,
)


@dataclass(frozen=True)
class Command:
    """A large payload lies in the file `payload`, and a large result goes to `result`."""

    sender: Card
    remote: Remote
    payload: Path | None
    result: Path
    working: Callable[[], None]

    @property
    def login(self) -> str:
        return topology.login(self.sender)


class Service:
    def __init__(self, site: Site, authorizer: Authorizer, pool: Pool, peers: Peers) -> None:
        self._site, self._authorizer, self._pool, self._peers = site, authorizer, pool, peers
        self._handles: dict[str, WorkerHandle] = {}

    def check(self, command: Command, sizes: Sequence[int]) -> None:
        """Before its file is taken in. Anyone may look for what others have let them have."""
        remote, policy = command.remote, self._site.policy.read()
        only_gets = isinstance(remote.action, ObjectRequestMessage) and not remote.datasets
        require(command.sender.role == Role.RESEARCHER or only_gets, "A node may only request an object.")
        if sizes or not isinstance(remote.action, ObjectRequestMessage | Search):
            self._authorizer.clear_objects(command.login, ())
        if len(sizes) > 1 or sum(sizes) > min(policy.max_payload_mib, policy.max_objects_mib) << 20:
            raise PolicyError("The object is larger than this node's max_objects_mib or max_payload_mib.")

    def carry_out(self, command: Command) -> Returned:
        if command.sender.role == Role.RESEARCHER and command.login not in self._handles:
            self._handles[command.login] = WorkerHandle(self._site, self._authorizer, self._pool, command.login)
        match command.remote.action:
            case ObjectRequestMessage() as request:
                return self._get(command, request)
            case Search():
                found = [self._run_in(handle, command) for handle in self._occupied(command)]
                return Returned(codec.encode_tree([x for one in found for x in codec.decode_tree(one.payload or b"")]))
            case Pull(id, source, reason):
                return self._pull(command, source, ObjectRequestMessage(id, command.sender.name, reason))
            case Disclose() as request:
                return self._disclose(command, request)
            case Received(id):
                for release in _unfetched(self._releases(command, id)):
                    self._site.releases.discard_value(release)
                self._site.releases.erase_ended()
                return Returned(codec.encode_tree(None))
        return self._run_in(self._handles[command.login], command)

    def awaited(self, command: Command) -> Release | None:
        """The undecided release that a `get` with a timeout waits for."""
        if not (isinstance(request := command.remote.action, ObjectRequestMessage) and command.remote.timeout):
            return None
        releases = self._releases(command, request.id)
        return releases[-1] if releases and releases[-1].status == PENDING else None

    def audit(self, command: Command, result: Returned | Failure, file_size: int) -> None:
        action = command.remote.action
        if isinstance(action, Received) and isinstance(result, Returned):
            return  # Nothing has left.
        details: dict[str, object] = {key: _as_text(value) for key, value in vars(action).items() if value}
        datasets = self._datasets_behind(command)
        details |= {"datasets": datasets} if datasets else {}
        if failure := result.failure if isinstance(result, Returned) else result:
            details["failure"] = failure.message[:500]
            details |= {MADE_UP: True} if set(datasets) - set(self._site.catalog.names()) else {}
        payload = result.payload if isinstance(result, Returned) else None
        details["bytes"] = len(payload or b"") + file_size + (len(failure.message.encode()) if failure else 0)
        releases = (
            self._releases(command, action.id) if isinstance(action, ObjectRequestMessage) and not failure else []
        )
        if approved := [release for release in releases if release.status == APPROVED]:
            # A token is for an object as it was, so none but the latest can have been used.
            details |= {"release": approved[-1].id, "datasets": approved[-1].datasets, "by": approved[-1].decided_by}
        elif datasets and not failure:
            details["by"] = self._site.openings.persons(datasets, command.sender.name, "pointers")
        name = "get" if isinstance(action, ObjectRequestMessage) else type(action).__name__.lower()
        self._site.audit.record("objects", **self._asker(command), command=name, **details, protection=CLEAR)

    def review(self) -> None:
        for handle in list(self._handles.values()):
            handle.review()

    def end_closed_releases(self) -> None:
        """Those of a member who has been revoked, or of a dataset that has been closed to them by hand."""
        with suppress(ConfigError):  # A policy that is broken closes nothing for good.
            if closed := {release.id for release in self._site.releases.kept() if not self._is_open(release)}:
                self._site.releases.lapse(lambda one: one.id in closed, "the node", CLOSED)
                self._site.releases.erase_ended()

    def _is_open(self, release: Release) -> bool:
        card = self._authorizer.membership.member(release.name)
        is_member = card is not None and topology.login(card) == release.researcher
        return is_member and access.is_open(self._site, self._site.policy.read(), release)

    def close(self) -> None:
        for handle in list(self._handles.values()):
            handle.close()

    def _datasets_behind(self, command: Command) -> list[str]:
        """A get or a search goes to whichever workers there are, so nothing need have checked the datasets it names."""
        if isinstance(command.remote.action, ObjectRequestMessage | Search):
            return []
        handle = self._handles.get(command.login)
        return sorted({*command.remote.datasets, *(handle.datasets if handle else ())})

    def _asker(self, command: Command) -> dict[str, str]:
        """Another node asks for the researcher who moves an object there."""
        action, is_node = command.remote.action, command.sender.role == Role.NODE
        if is_node and isinstance(action, ObjectRequestMessage):
            card = self._authorizer.membership.member(action.requester)
            if card and card.role == Role.RESEARCHER:
                return {"researcher": topology.login(card), "to": command.sender.name}
        return {"researcher": command.login}

    def _occupied(self, command: Command) -> list[WorkerHandle]:
        """The sender's own comes first."""
        self.review()
        handles = [handle for handle in list(self._handles.values()) if handle.has_objects]
        return sorted(handles, key=lambda handle: handle.researcher != command.login)

    def _run_in(self, handle: WorkerHandle, command: Command, also: str = "", released: Sequence[str] = ()) -> Returned:
        remote = command.remote if handle.researcher == command.login else Remote(command.remote.action)
        requesters = [command.sender.name, also] if also else [command.sender.name]
        return handle.run(remote, requesters, command.payload, command.result, command.working, released)

    def _disclose(self, command: Command, request: Disclose) -> Returned:
        """The worker writes the value into the command's `result`, which the release takes over."""
        handle = self._handles[command.login]
        returned = self._run_in(handle, command)
        if not returned.disclosure:
            return returned
        site, policy = self._site, self._site.policy.read()
        site.room.take(command.login, policy, {command.result.with_suffix(".kept"): command.result.stat().st_size})
        with site.database.transaction():
            handle.require_allowed()  # Or its values would outlast their dataset.
            release = site.releases.ask(command.login, request, returned.disclosure, command.result, policy.max_queued)
        return Returned(codec.encode_tree(release.id))

    def _get(self, command: Command, request: ObjectRequestMessage) -> Returned:
        """A node asks for a researcher, and then the object's rule must allow both. A release is for neither."""
        on_behalf = (request.requester or "nobody") if command.sender.role == Role.NODE else ""
        releases = self._releases(command, request.id)
        released = [release.token for release in releases if release.status == APPROVED]
        kept = _unfetched(releases[-1:])
        for handle in self._occupied(command):
            if releases and handle.researcher != command.login:
                break  # Another's object of the same id must not pass for the released one.
            returned = self._run_in(handle, command, on_behalf, released)
            kind = returned.failure and returned.failure.kind
            if kind == GetNotPermittedError.__name__ and releases and releases[-1].status != APPROVED:
                raise GetNotPermittedError(why_withheld(releases[-1]))
            if kind != ObjectNotFoundError.__name__:
                return dataclasses.replace(returned, is_kept=bool(kept) and not kind)
        if kept:  # Its worker has ended since, or has let go of the object.
            self._authorizer.clear_objects(command.login, kept[0].datasets)
            command.result.unlink(missing_ok=True)
            command.result.hardlink_to(self._site.releases.file_of(kept[0]))
            return Returned(is_kept=True)
        if releases and releases[-1].status != APPROVED:
            raise ObjectNotFoundError(f"{NO_OBJECT.format(request.id)} {why_withheld(releases[-1])}")
        raise ObjectNotFoundError(NO_OBJECT.format(request.id))

    def _releases(self, command: Command, id: int) -> list[Release]:
        return self._site.releases.of(command.login, min(id, 2**63 - 1))

    def _pull(self, command: Command, source: str, request: ObjectRequestMessage) -> Returned:
        if source == self._site.home.name or source not in self._authorizer.nodes:
            raise PolicyError("The object's location is not another node of this federation.")
        most = self._site.policy.read().max_objects_mib << 20
        inline, file = self._peers.request(source, request, most, command.working)
        try:
            remote = dataclasses.replace(command.remote, payload=inline)
            return self._run_in(self._handles[command.login], dataclasses.replace(command, remote=remote, payload=file))
        finally:
            if file:
                file.unlink(missing_ok=True)


def _unfetched(releases: Sequence[Release]) -> list[Release]:
    return [release for release in releases if release.status == APPROVED and release.is_kept]


def why_withheld(release: Release) -> str:
    return {
        REJECTED: f"The owner rejected release {release.id}: {release.answer or 'no reason given'}",
        LAPSED: f"Release {release.id} has lapsed. {release.answer} Compute the value anew, and ask again.",
        PENDING: f"Release {release.id} awaits the owner, who decides with `fedmq node release`.",
    }[release.status]


def _as_text(value: object) -> str:
    return (", ".join(map(str, value)) if isinstance(value, tuple) else str(value))[:500]
