"""Taking a delivered model in. No line of its plan runs, and the consumer does not open its weights."""

import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path

from fedmq.broker import topology
from fedmq.broker.courier import Mail
from fedmq.node.governance.authorize import require_readable
from fedmq.node.models import approval
from fedmq.node.site import Site
from fedmq.node.state import models
from fedmq.node.state.approvals import APPROVED, PENDING, SHORT
from fedmq.node.state.models import Model
from fedmq.node.state.reading import Reading
from fedmq.shared.errors import FedmqError, PolicyError, require
from fedmq.shared.plans import loading
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import ANALYSIS, DELIVERED, Deliver, Request, Submitted

_PARCELS = ["assets", "weights"]
_LEAST_SIZE = 1 << 20  # bytes that a model counts as, so that the quota also bounds their number


class Reception:
    """Of one delivery. Each method raises the refusal."""

    def __init__(self, site: Site, mail: Mail, request: Request) -> None:
        command = request.command
        assert isinstance(command, Deliver) and request.setup
        labels = sorted(parcel.label for parcel in mail.parcels if parcel.digests)
        require(labels == _PARCELS and len(mail.parcels) == len(labels), "A delivery has the wrong attachments.")
        require(request.setup.source or not request.setup.assets, "A model without a plan has no assets.")
        self._site, self._parcels = site, mail.parcels
        researcher, own = topology.login(mail.sender), request.assignments.get(site.home.name)
        is_open = own and site.policy.read().uses(own.dataset, mail.sender.name)
        dataset = site.catalog.find(own.dataset) if own and is_open else None
        self._state = site.journal.state(researcher, command.run, own) if own and own.base and command.local else None
        if own and self._state:
            site.runs.require_not_stopped(researcher, command.run, own)
        kept = dataclasses.replace(request, assignments={})
        size = len(codec.encode(kept)) + sum(parcel.size for parcel in mail.parcels)
        size += self._state.stat().st_size if self._state and self._state.exists() else 0
        self._model = Model(
            name=command.name,
            researcher=researcher,
            request=kept,
            digest=models.digest(request, mail.parcels),
            size=max(size, _LEAST_SIZE),
            received=time.time(),
            dataset=dataset.name if dataset else None,
            reading=dataset.reading if dataset else Reading(),
        )

    def repeated(self) -> Submitted | None:
        """The answer, if the node has this model already. A later delivery of it may bring a new card."""
        site, new = self._site, self._model
        with site.database.transaction():
            if not (old := site.models.find(new.name)):
                return None
            if (old.researcher, old.digest) != (new.researcher, new.digest):
                raise PolicyError(f"It has another model named {new.name!r}, which may be in use. Choose another name.")
            if new.request.attempt > old.request.attempt:
                self._require_room(more := len(new.command.card.encode()) - len(old.command.card.encode()))
                site.models.put(dataclasses.replace(old, request=new.request, size=max(old.size + more, _LEAST_SIZE)))
                if new.command.card != old.command.card:
                    site.audit.record("model card replaced", **_about(old))
            return self._answer(old)

    def places(self) -> dict[str, Path]:
        """Where its files are to arrive."""
        self._require_wanted()
        self._site.scratch.mkdir(exist_ok=True)
        prefix = f"{self._model.researcher}.delivered"
        places = {parcel.label: self._site.scratch / f"{prefix}.{parcel.id.hex()}" for parcel in self._parcels}
        coming = {places[parcel.label]: parcel.size for parcel in self._parcels}
        self._site.room.take(self._model.researcher, self._site.policy.read(), coming)
        return places

    def keep(self, arrived: Mapping[str, Path]) -> Submitted:
        site, model = self._site, self._model
        if answer := self.repeated():
            return answer
        self._require_wanted()
        with site.database.transaction():
            site.models.take_files(model.name, {**arrived, **({"state": self._state} if self._state else {})})
            try:
                answer = self._answer(model)
            except FedmqError:
                site.models.remove(model.name)
                raise
            site.models.put(model)
            site.audit.record("model delivered", **_about(model), bytes=model.size)
        return answer

    def _require_wanted(self) -> None:
        site, model = self._site, self._model
        if site.models.was_removed(model.name, model.researcher, model.request.attempt):
            raise PolicyError(f"Its owner has removed the model {model.name!r} since.")
        require_readable(model.setup.source)
        require(
            model.setup.framework != ANALYSIS and loading.steps(model.setup.source) is None, "An analysis is no model."
        )
        self._require_not_refused(model)
        if model.command.local and not (self._state and self._state.exists()):
            raise PolicyError(f"It does not have its local layers of round {model.command.round}. Train there first.")
        self._require_room(model.size)

    def _require_room(self, more: int) -> None:
        most = self._site.policy.read().max_models_mib
        if more > 0 and self._site.models.size_of(self._model.researcher) + more > most << 20:
            raise PolicyError(
                f"Your models may take {most:,} MiB there (max_models_mib), and this one does not fit. Its owner makes "
                "room with `fedmq node model remove NAME`."
            )

    def _require_not_refused(self, model: Model) -> str:
        """Returns the status of its plan."""
        if (status := approval.status(self._site, model)) not in (APPROVED, PENDING):
            raise PolicyError(f"Its owner has {status} the plan {model.setup.plan_hash[:SHORT]}.")
        return status

    def _answer(self, model: Model) -> Submitted:
        if self._require_not_refused(model) == APPROVED:
            return Submitted(DELIVERED)
        return Submitted(PENDING, detail=f"To use it, its owner must run {approval.ask_owner(self._site, model)}.")


def _about(model: Model) -> dict[str, object]:
    return {
        "model": model.name,
        "researcher": model.researcher,
        "plan": model.setup.plan_hash,
        "run": model.command.run,
        "round": model.command.round,
    }
