"""Finds out how things stand on a running node, and puts each request to `authorize`.

What comes from the database is cached until another process changes that. The clock, the policy file and the roster
are looked at every time, and a dataset's file before the work and again before the release.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

from fedmq.broker import topology
from fedmq.node.governance import authorize
from fedmq.node.governance.authorize import Clearance, Standing
from fedmq.node.governance.commands import OBJECTS
from fedmq.node.sandbox import confinement, libraries
from fedmq.node.site import Site
from fedmq.node.state import slow_calls
from fedmq.node.state.approvals import Approval
from fedmq.node.state.catalog import Dataset
from fedmq.node.state.journal import Job
from fedmq.node.state.policy import Policy
from fedmq.node.state.studies import EXPRESSION, PLAN, Proposal
from fedmq.shared.errors import PolicyError, ProtocolError, require
from fedmq.shared.serde.messages import TRAIN_STEP, Computed, Masking, Request, Role
from fedmq.shared.serde.messages.preparation import MAX_STAGES
from fedmq.shared.trust.membership import Membership


@dataclass(frozen=True)
class _Stored:
    dataset: Dataset | None
    budgeted: bool
    approvals: dict[str, Approval | None]
    proposal: Proposal | None
    paused: bool
    unconfined: str | None
    opened_by: dict[str, str]


class Authorizer:
    def __init__(self, site: Site, membership: Membership, simulated: bool) -> None:
        self._site, self.membership, self._simulated = site, membership, simulated
        self._stored = lru_cache(256)(self._read)
        self._note_size = lru_cache(256)(site.approvals.note_size)
        self._note_use = lru_cache(MAX_STAGES)(site.studies.note_use)
        self._unconfined = lru_cache(1)(lambda version: why_unconfined(site))

    @property
    def nodes(self) -> list[str]:
        return self.membership.names(Role.NODE)

    def clear(self, researcher: str, request: Request) -> Clearance:
        """Raises the refusal, or ConfigError while the policy file is broken."""
        asked = request
        if isinstance(request.command, Masking):  # Its update is made, so a later change of the data is nothing to it.
            job = self.round_of(researcher, request)
            asked = replace(job.request, assignments={self.membership.name: replace(job.assignment, revisions=())})
        assert asked.setup
        own = asked.assignments[self.membership.name]
        dataset, study = own.dataset, own.preparation.study
        plans = tuple(plan.plan_hash for plan in authorize.plans_of(asked, self.membership.name))
        standing = self._standing(researcher, dataset, plans, study.id(researcher, dataset) if study else "")
        clearance = authorize.authorize(asked, standing)
        if study and clearance.to_propose:
            self._site.studies.submit(study, researcher, dataset, clearance.policy.max_queued)
            self._stored.cache_clear()
        for plan in clearance.to_submit:
            self._site.approvals.submit(plan, researcher, dataset, clearance.policy.max_queued)
            self._stored.cache_clear()
        if plans:
            self._note_size(asked.setup.plan_hash, researcher, dataset, asked.setup.model_bytes)
        for plan_hash in plans if study else ():
            self._note_use(standing.study, PLAN, plan_hash)
        for expression in own.preparation.expressions if study and clearance.any_expression else ():
            self._note_use(standing.study, EXPRESSION, expression)
        return replace(clearance, hold=clearance.hold and replace(clearance.hold, ticket=request.ticket))

    def round_of(self, researcher: str, request: Request) -> Job:
        """The secure round that `request` is a later stage of."""
        assert isinstance(request.command, Masking)
        job = self._site.journal.find(researcher, replace(request.ticket, step=TRAIN_STEP))
        offered = job and job.request.secrecy and job.reply and isinstance(job.reply.result, Computed)
        if not job or not offered or request.ticket.step != request.command.own_step:
            raise ProtocolError("This node has made no offer for that secure sum.")
        own, of_round = request.assignments[self.membership.name], job.assignment
        is_alike = own.dataset == of_round.dataset and own.preparation.study in (None, of_round.preparation.study)
        # The audit log books what leaves under the stage's own names.
        require(is_alike, "A stage of a secure round names another dataset or study than its round.")
        return job

    def clear_objects(self, researcher: str, datasets: Iterable[str]) -> tuple[Policy, list[Dataset], bool]:
        """For a researcher's objects: the policy, the datasets that they draw on, and whether to confine them."""
        standing = self._standing(researcher, "")
        policy, name = standing.policy, standing.researcher
        if not policy.objects and not any(OBJECTS.use in policy.uses(dataset, name) for dataset in policy.datasets):
            raise PolicyError(
                f"This node keeps no objects for {name}. Its owner allows that with `objects = true` in policy.toml, "
                "or by opening a dataset to pointers."
            )
        return policy, [self._for_pointers(researcher, one) for one in datasets], authorize.confines(standing)

    def _for_pointers(self, researcher: str, name: str) -> Dataset:
        standing = self._standing(researcher, name)
        dataset = authorize.usable(standing, name, OBJECTS.use)
        authorize.require_enough_patients(dataset, standing.policy)
        if standing.budgeted:
            raise PolicyError(f"The dataset {name!r} has a privacy budget, so it allows no pointers.")
        if question := authorize.open_question(dataset, standing):
            raise PolicyError(question)
        return dataset

    def _standing(self, researcher: str, dataset: str, plans: tuple[str, ...] = (), study: str = "") -> Standing:
        policy, card = self._site.policy.read(), self.membership.member(name := researcher.partition(".")[0])
        if not card or topology.login(card) != researcher:
            raise PolicyError(f"{name} is no longer a member of this federation.")
        return Standing(
            node=self.membership.name,
            nodes=frozenset(self.nodes),
            researcher=name,
            policy=policy,
            study=study,
            simulated=self._simulated,
            now=time.time(),
            **vars(self._stored(self._site.database.version(), researcher, dataset, plans, study)),
        )

    def _read(self, version: int, researcher: str, name: str, plans: tuple[str, ...], study: str) -> _Stored:
        dataset = self._site.catalog.find(name)
        return _Stored(
            dataset=dataset,
            budgeted=bool(dataset and self._site.ledger.covers(dataset)),
            approvals={plan: self._site.approvals.find(plan, researcher, name) for plan in plans},
            proposal=self._site.studies.find(study),
            paused=self._site.paused,
            unconfined=confinement.unavailable() if self._simulated else self._unconfined(version),
            opened_by=self._site.openings.by_use(name, researcher.partition(".")[0]),
        )


def why_unconfined(site: Site) -> str | None:
    return confinement.unavailable() or ("its files lie among Python's own" if exposed(site) else None)


def exposed(site: Site) -> list[str]:
    """The node's files that even a confined worker could read, because they lie where it finds its libraries."""
    private = [str(site.home.path), *(path for dataset in site.catalog.all() for path in dataset.private_files)]
    return list(filter(_can_be_read, private))


def _can_be_read(path: str) -> bool:
    try:
        return slow_calls.call(f"place of {path}", partial(libraries.can_read, path), slow_calls.at_most(0.5))
    except TimeoutError:  # Its links cannot be followed now, so its name has to tell.
        return any(map(Path(path).is_relative_to, libraries.readable()))
