"""The letters about remote objects: which are new, in what order they run, and what goes back.

Nothing here is journaled, since objects die with their worker. Each client numbers its commands and has one open at
a time. The last reply to each client is kept, so a command that is repeated is answered again but never run again.
"""

import logging
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fedmq.broker import topology
from fedmq.broker.courier import Courier, Mail
from fedmq.broker.parcels import Outgoing
from fedmq.node.governance.authorize import PAUSED
from fedmq.node.governance.authorizer import Authorizer
from fedmq.node.objects.peers import Peers
from fedmq.node.objects.service import Command, Service, why_withheld
from fedmq.node.sandbox.pool import Pool
from fedmq.node.site import Site
from fedmq.shared.errors import ConfigError, FedmqError
from fedmq.shared.serde.messages import Failure, Parcel, Phase, Remote, Reply, Request, Returned, Status

log = logging.getLogger(__name__)

_REPLY_TTL = 300  # seconds. A client that still wants it after that asks again.
_CLIENTS = 256  # whose last reply is kept
_NOT_KEPT = Failure("OperationError", "Your later replies took this one's room on the node (max_objects_mib).")


@dataclass
class _Exchange:
    mail: Mail
    request: Request
    reply: Reply | None = None
    attached: tuple[Outgoing, ...] = ()

    @property
    def size(self) -> int:
        return sum(outgoing.parcel.size for outgoing in self.attached)


class ObjectHandler:
    def __init__(self, site: Site, authorizer: Authorizer, courier: Courier, pool: Pool) -> None:
        self._site, self._courier, self._folder = site, courier, site.scratch
        self._peers = Peers(courier)
        self._service = Service(site, authorizer, pool, self._peers)
        self._latest: dict[tuple[str, str], _Exchange] = {}  # by sender and client
        self._lines: dict[str, ThreadPoolExecutor] = {}  # A member's commands run in turn, and hold up nobody else's.
        self._waiting: dict[tuple[str, str], _Exchange] = {}  # for the owner's decision on a release, by the same key
        self._reviewing = threading.Lock()
        self._closed = False

    def concerns(self, mail: Mail) -> bool:
        return isinstance(mail.message.command, Remote) if isinstance(mail.message, Request) else Peers.concerns(mail)

    def admit(self, mail: Mail) -> dict[str, Path] | None:
        if isinstance(request := mail.message, Request):
            if not (self._is_new(mail, request) and self._may_start(_Exchange(mail, request))):
                return None
        elif not self._peers.wants(mail):
            return None
        self._folder.mkdir(exist_ok=True)
        return {parcel.label: self._place(mail, parcel) for parcel in mail.parcels}

    def deliver(self, mail: Mail, files: dict[str, Path]) -> None:
        sender, file = topology.login(mail.sender), next(iter(files.values()), None)
        if not isinstance(mail.message, Request):
            return self._peers.deliver(mail, file)
        self._latest.pop((sender, mail.message.ticket.run), None)
        exchange = self._latest[sender, mail.message.ticket.run] = _Exchange(mail, mail.message)
        for key in list(self._latest)[:-_CLIENTS]:
            del self._latest[key]
        if sender not in self._lines:
            self._lines[sender] = ThreadPoolExecutor(1, "fedmq-objects")
        self._lines[sender].submit(self._serve, exchange, file)
        return None

    def review(self) -> None:
        """After the owner has changed something, such as a release that a `get` waits for."""
        self._service.review()
        self._service.end_closed_releases()
        with self._reviewing:
            for key, exchange in list(self._waiting.items()):
                if not self._service.awaited(self._command(exchange)):
                    self._tell(self._waiting.pop(key), Phase.ASK_AGAIN)

    def close(self) -> None:
        self._closed = True
        self._peers.close()
        self._service.close()
        for line in self._lines.values():
            line.shutdown(cancel_futures=True)
        self._service.close()  # A command that was just starting may have made a worker.

    def _place(self, mail: Mail, parcel: Parcel) -> Path:
        return self._folder / f"{topology.login(mail.sender)}.{parcel.id.hex()}"

    def _is_new(self, mail: Mail, request: Request) -> bool:
        latest = self._latest.get((topology.login(mail.sender), request.ticket.run))
        if latest and latest.request.ticket == request.ticket:
            self._send(latest) if latest.reply else self._tell(latest, Phase.WORKING)
        return not latest or latest.request.ticket.round < request.ticket.round

    def _may_start(self, exchange: _Exchange) -> bool:
        """A command that must wait is not kept. Its sender's next reminder brings it again."""
        try:
            self._service.check(self._command(exchange), [parcel.size for parcel in exchange.mail.parcels])
            if coming := {self._place(exchange.mail, parcel): parcel.size for parcel in exchange.mail.parcels}:
                self._site.room.take(topology.login(exchange.mail.sender), self._site.policy.read(), coming)
        except ConfigError:
            self._tell(exchange, Phase.BLOCKED, "Its policy.toml has an error.")
        except FedmqError as error:
            self._finish(exchange, Failure.of(error))
        else:
            if not self._site.paused:
                return not self._awaits_release(exchange)
            self._tell(exchange, Phase.PAUSED, PAUSED)
        return False

    def _awaits_release(self, exchange: _Exchange) -> bool:
        key = topology.login(exchange.mail.sender), exchange.request.ticket.run
        with self._reviewing:  # Or a decision could fall between the look and the note.
            self._waiting.pop(key, None)
            if release := self._service.awaited(self._command(exchange)):
                self._waiting = dict([*self._waiting.items(), (key, exchange)][-_CLIENTS:])
                self._tell(exchange, Phase.APPROVAL, why_withheld(release))
        return bool(release)

    def _command(self, exchange: _Exchange, payload: Path | None = None) -> Command:
        remote, result = exchange.request.command, self._folder / secrets.token_hex(16)
        assert isinstance(remote, Remote)
        return Command(exchange.mail.sender, remote, payload, result, lambda: self._tell(exchange, Phase.WORKING))

    def _serve(self, exchange: _Exchange, payload: Path | None) -> None:
        command = self._command(exchange, payload)
        try:
            returned = self._service.carry_out(command)
            exchange.attached = (Outgoing("result", command.result, shared=False),) if returned.payload is None else ()
            return self._finish(exchange, returned)
        except FedmqError as error:
            outcome = Failure.of(error)
        except Exception as error:
            log.error("A command on objects failed: %s", error, exc_info=not isinstance(error, OSError))
            cause = error.strerror if isinstance(error, OSError) else type(error).__name__
            outcome = Failure("OperationError", f"The node could not carry it out ({cause}).")
        finally:
            for path in filter(None, (payload, command.result)):
                path.unlink(missing_ok=True)
        return self._finish(exchange, outcome)

    def _finish(self, exchange: _Exchange, result: Returned | Failure) -> None:
        try:
            self._service.audit(self._command(exchange), result, exchange.size)
        except OSError as error:  # Nothing leaves that is not on record.
            result, exchange.attached = Failure("OperationError", f"Its disk is failing: {error.strerror}."), ()
        exchange.reply = Reply(exchange.request.ticket, exchange.request.attempt, result)
        self._send(exchange)
        if exchange.attached:
            with suppress(ConfigError):
                self._drop_old_files(exchange)

    def _drop_old_files(self, newest: _Exchange) -> None:
        """A reply's file has no name, and takes its room for as long as it is kept."""
        room = (self._site.policy.read().max_objects_mib << 20) - newest.size
        for exchange in reversed(list(self._latest.values())):
            if exchange is not newest and exchange.reply and exchange.mail.sender == newest.mail.sender:
                room -= exchange.size
                if room < 0 and exchange.attached:
                    exchange.reply, exchange.attached = replace(exchange.reply, result=_NOT_KEPT), ()

    def _send(self, exchange: _Exchange) -> None:
        if exchange.reply and not self._closed:
            mail = exchange.mail
            self._courier.send([mail.sender.name], mail.reply_to, exchange.reply, exchange.attached, _REPLY_TTL)

    def _tell(self, exchange: _Exchange, phase: Phase, detail: str = "") -> None:
        status = Status(exchange.request.ticket, phase, detail)
        self._courier.send([exchange.mail.sender.name], exchange.mail.reply_to, status, ttl=60)
