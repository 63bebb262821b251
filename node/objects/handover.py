"""Which of a researcher's objects may leave their node, and what its owner is shown of one that is private."""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Sequence

from fedmq.node.objects import shown
from fedmq.node.objects.evaluator import Evaluator
from fedmq.node.objects.secrecy import Taint
from fedmq.node.objects.store import ObjectStore, StoredObject
from fedmq.shared.errors import GetNotPermittedError, OperationError
from fedmq.shared.objects import trees
from fedmq.shared.serde.messages import Disclosure, ObjectMessage


class Handover:
    def __init__(self, store: ObjectStore, evaluator: Evaluator) -> None:
        self._store, self._evaluator = store, evaluator
        self._salt = secrets.token_hex(16)
        self._reads = defaultdict[str, int](int)  # the steps that read each dataset
        self._rows: dict[str, int] = {}  # of those datasets
        self.disclosed: dict[str, int] = {}  # the object of each token, until it is fetched

    def note_read(self, dataset: str, rows: int, step: int) -> None:
        self._reads[dataset] |= step
        self._rows[dataset] = rows

    def taint_of(self, stored: StoredObject) -> Taint | None:
        """The taint of a stored object, or None if it is not private."""
        taint = self._evaluator.secrecy.taint_of(trees.tensors(stored.value))
        return taint | Taint(stored.steps) if taint else None

    def copy(self, id: int, requesters: Sequence[str], released: Sequence[str]) -> ObjectMessage:
        """An object, if all requesters may get it, and if it is public or its token is among those `released`."""
        stored = self._store.get(id)
        if not self._store.allows(stored, requesters):
            raise GetNotPermittedError(
                f"The object {id} belongs to {self._store.owner}, who has not let {requesters[0]} get it."
            )
        self._evaluator.secrecy.require_traceable(trees.tensors(stored.value))
        if token := self._token(stored):
            if token not in released:
                raise GetNotPermittedError(
                    "This object is computed from private data, and the node's owner has not released it as it is "
                    "now. Ask with `pointer.request(reason)`. Once you have it, `put` it on another node."
                )
            self.disclosed.pop(token, None)
        return _message(id, stored)

    def disclose(self, id: int) -> tuple[Disclosure, ObjectMessage]:
        """What the node's owner is shown of a private object to decide on its release, and what would then leave."""
        stored = self._store.get(id)
        self._evaluator.secrecy.require_traceable(trees.tensors(stored.value))
        taint, token = self.taint_of(stored), self._token(stored)
        if not (taint and token):
            raise OperationError("This object is not private, so `get` needs no release.")
        reads = {name: steps & taint.steps for name, steps in sorted(self._reads.items()) if steps & taint.steps}
        rows, is_as_read = {name: self._rows[name] for name in reads}, sum(reads.values()) == taint.steps
        value = shown.value(stored.value)  # also of a poisoned one, or a failure here would tell that it is not
        self.disclosed[token] = id
        disclosure = Disclosure(
            token=token,
            value=f"It failed on the real data, in {taint.poison}" if taint.poison else value,
            operations=shown.abridged(self._evaluator.log.history(taint.steps)),
            poisoned=bool(taint.poison),
            datasets=tuple(reads),
            cautions=tuple(shown.cautions(stored.value, rows, is_as_read, taint.has_single_values)),
        )
        return disclosure, _message(id, stored)

    def forget_freed(self) -> None:
        """An object that was only let go of can no longer change, so a release of it stays good."""
        self.disclosed = {token: id for token, id in self.disclosed.items() if self._store.peek(id)}

    def take_outdated(self) -> tuple[str, ...]:
        """The tokens of the disclosed objects that have been changed or deleted. Each is returned once."""
        outdated = tuple(token for token, id in self.disclosed.items() if self._token(self._store.peek(id)) != token)
        for token in outdated:
            del self.disclosed[token]
        return outdated

    def _token(self, stored: StoredObject | None) -> str | None:
        """The name under which the owner releases an object as it is now, or None unless it is private.

        Every write to a private tensor is a step, so any write changes the token. The values play no part in it.
        """
        if not stored or not (taint := self.taint_of(stored)):
            return None
        return hashlib.sha256(f"{self._salt} {stored.serial} {taint.steps:x}".encode()).hexdigest()


def _message(id: int, stored: StoredObject) -> ObjectMessage:
    return stored.as_message(id, stored.value.detach().cpu().numpy() if stored.is_array else stored.value)
