"""Whether a request may run. It is asked on arrival, again before the work, and again before the release."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from fedmq.broker import topology
from fedmq.node.sandbox import confinement
from fedmq.node.site import Site
from fedmq.node.state import approvals
from fedmq.node.state.catalog import Dataset
from fedmq.node.state.journal import Entry
from fedmq.node.state.policy import Policy
from fedmq.shared.errors import DataError, PolicyError, ProtocolError
from fedmq.shared.privacy.secure_sum import collusion
from fedmq.shared.serde.messages import (
    Computed,
    Evaluate,
    Gradients,
    Inspect,
    Masking,
    Phase,
    Request,
    Role,
    Secrecy,
    Statistic,
    Status,
    Submit,
    Train,
)
from fedmq.shared.text import visible
from fedmq.shared.trust.membership import Membership

MAX_SOURCE = 1 << 20  # characters of a plan


@dataclass(frozen=True)
class Clearance:
    """The terms on which a request runs, or with `hold` the reason why it must wait."""

    policy: Policy
    dataset: Dataset
    confine: bool
    budgeted: bool
    hold: Status | None


class Gate:
    def __init__(self, site: Site, membership: Membership, simulated: bool) -> None:
        self._site, self.membership, self._simulated = site, membership, simulated

    @property
    def nodes(self) -> list[str]:
        return self.membership.names(Role.NODE)

    def clear(self, researcher: str, request: Request) -> Clearance:
        """Raises the refusal, or ConfigError while the policy file is broken."""
        asked = self.origin(researcher, request).request if isinstance(request.command, Masking) else request
        policy, name, command = self._site.policy.read(), self._member(researcher), asked.command
        dataset = self._dataset(policy, name, asked.assignments[self.membership.name].dataset, _use(asked))
        if isinstance(command, Train) and (command.steps or command.epochs or 0) > policy.max_steps:
            raise PolicyError(f"This node allows at most {policy.max_steps:,} steps in a round (max_steps).")
        self._secrecy(policy, asked)
        _require_private_throughout(asked)
        if budgeted := self._site.ledger.covers(dataset):
            _require_accounted(dataset, asked)
        confine = self._confinement(policy)
        hold = self._approval(policy, researcher, asked, dataset)
        if not hold and (question := self._open_question(dataset)):
            hold = Status(request.ticket, Phase.BLOCKED, question)
        if not hold and self._site.paused:
            hold = Status(request.ticket, Phase.PAUSED, "Its owner resumes it with `fedmq node unpause`.")
        return Clearance(policy, dataset, confine, budgeted, hold and replace(hold, ticket=request.ticket))

    def origin(self, researcher: str, request: Request) -> Entry:
        """The job whose secure sum `request` is a later step of."""
        assert isinstance(request.command, Masking)
        entry = self._site.journal.find(researcher, replace(request.ticket, step=request.command.origin))
        offered = entry and entry.request.secrecy and entry.reply and isinstance(entry.reply.result, Computed)
        if not entry or not offered or request.ticket.step != request.command.own_step:
            raise ProtocolError("This node has made no offer for that secure sum.")
        return entry

    def _secrecy(self, policy: Policy, request: Request) -> None:
        command, secrecy = request.command, request.secrecy
        if not secrecy:
            if policy.require_secure and not isinstance(command, Inspect | Submit):
                raise PolicyError("This node releases results only into a secure sum. Pass secure=True.")
            return
        # Under a second name, a round could be summed again without one node, which subtraction would then show.
        once = isinstance(command, Evaluate | Statistic) or (
            isinstance(command, Train) and request.ticket.step == "train"
        )
        if not once or self.membership.name not in secrecy.cohort or not set(secrecy.cohort) <= set(self.nodes):
            raise ProtocolError("This cannot be a secure sum, or its cohort has someone who is no node.")
        if len(secrecy.cohort) < policy.min_secure_nodes:
            raise PolicyError(f"A secure sum needs at least {policy.min_secure_nodes} nodes (min_secure_nodes).")
        _require_safe_from_colluders(secrecy, policy.secure_colluders)

    def clear_objects(self, researcher: str, datasets: Iterable[str]) -> tuple[Policy, list[Dataset], bool]:
        """For a researcher's objects: the policy, the datasets that they draw on, and whether to confine them."""
        policy, name = self._site.policy.read(), self._member(researcher)
        if not policy.objects and not any("pointers" in policy._uses(dataset, name) for dataset in policy.datasets):
            raise PolicyError(
                f"This node keeps no objects for {name}. Its owner allows that with `objects = true` in policy.toml, "
                "or by opening a dataset to pointers."
            )
        opened = [self._dataset(policy, name, one, "pointers") for one in datasets]
        if budgeted := [dataset.name for dataset in opened if self._site.ledger.covers(dataset)]:
            raise PolicyError(f"The dataset {budgeted[0]!r} has a privacy budget, so it allows no pointers.")
        for dataset in opened:
            if question := self._open_question(dataset):
                raise PolicyError(question)
        return policy, opened, self._confinement(policy)

    def _member(self, researcher: str) -> str:
        card = self.membership.member(name := researcher.partition(".")[0])
        if not card or topology.login(card) != researcher:
            raise PolicyError(f"{name} is no longer a member of this federation.")
        return name

    def _dataset(self, policy: Policy, researcher: str, name: str, use: str) -> Dataset:
        dataset, uses = self._site.catalog.find(name), policy._uses(name, researcher)
        if not dataset or not uses:  # One answer for both, so that names cannot be probed.
            raise PolicyError(f"This node has no dataset {visible(name[:80])!r} that {researcher} may use.")
        if use not in uses:
            raise PolicyError(f"The dataset {name!r} does not allow {use!r}. Its owner sets that in policy.toml.")
        dataset.require_unchanged()
        if not dataset.rows:
            raise DataError(f"The dataset {name!r} has no rows. Leave this node out, with `cohort.without`.")
        if dataset.rows < policy.min_rows:
            raise PolicyError(f"The dataset {name!r} has fewer rows than this node's min_rows, {policy.min_rows}.")
        return dataset

    def _open_question(self, dataset: Dataset) -> str | None:
        """A simulation has no owner to ask. It keeps such columns out of statistics and splits instead."""
        if self._simulated or not dataset.unsettled:
            return None
        return f"Its owner must say which columns identify patients, with `fedmq node dataset update {dataset.name}`."

    def _confinement(self, policy: Policy) -> bool:
        if not policy.confine:
            return False
        if self._simulated:
            return not confinement.unavailable()
        if problem := confinement.unavailable() or (exposed(self._site) and "its files lie among Python's own"):
            raise PolicyError(
                f"This node cannot confine plans: {problem}. Its owner can run `fedmq doctor` for the remedy, "
                "or opt out with `confine = false` in policy.toml."
            )
        return True

    def _approval(self, policy: Policy, researcher: str, request: Request, dataset: Dataset) -> Status | None:
        assert request.setup
        if len(request.setup.source) > MAX_SOURCE:
            raise PolicyError(f"A plan's text has at most {MAX_SOURCE:,} characters. Send data as assets.")
        if not policy.approval or not request.setup.source:
            return None
        approval = self._site.approvals.ask(request.setup, researcher, dataset.name, policy.max_queued)
        short = approval.hash[: approvals.SHORT]
        if approval.status == approvals.PENDING:
            commands = f"`fedmq node plan show {short}`, then `fedmq node plan approve {short}`"
            return Status(request.ticket, Phase.APPROVAL, f"Its owner must run {commands}.")
        if approval.status != approvals.APPROVED:
            raise PolicyError(f"The owner {approval.status} the plan {short}: {approval.reason or 'no reason given'}")
        return None


def _use(request: Request) -> str:
    """A statistic that comes with a plan fits its preprocessor, and is approved with it."""
    assert request.setup
    if isinstance(request.command, Statistic):
        return "train" if request.setup.source and request.command.name in ("moments", "categories") else "stats"
    return "evaluate" if isinstance(request.command, Evaluate | Inspect | Submit) else "train"


def _require_safe_from_colluders(secrecy: Secrecy, colluders: int) -> None:
    nodes = len(secrecy.cohort)
    if colluders > 1 and collusion.withstood(nodes, threshold=nodes) < colluders:
        raise PolicyError(
            f"A secure sum must withstand {colluders} colluding nodes here (secure_colluders), "
            f"which takes at least {colluders + 2} nodes."
        )
    if secrecy.threshold < (least := collusion.least_threshold(nodes, colluders)):
        raise PolicyError(
            f"A secure sum among {nodes} nodes needs a threshold of {least} here, so that no node which sides with "
            f"the researcher can unmask another (secure_colluders = {colluders}). Pass secure=fedmq.Secure({least})."
        )


def _require_private_throughout(request: Request) -> None:
    assert request.setup
    command, private = request.command, request.setup.private
    if isinstance(command, Train) and private != bool(command.privacy):
        raise ProtocolError("A run has `dp` in all of its rounds, or in none.")
    if private and isinstance(command, Train) and any(part.where for part in request.assignments.values()):
        raise PolicyError("`dp` needs a public number of rows, which `where` would make depend on the data.")
    if private and isinstance(command, Gradients | Statistic):
        raise PolicyError("A run with `dp` gives no gradients and no statistics of its training rows.")


def _require_accounted(dataset: Dataset, request: Request) -> None:
    assert request.setup
    command, selective = request.command, any(part.where for part in request.assignments.values())
    private = isinstance(command, Submit) or (isinstance(command, Inspect | Train) and request.setup.private)
    if not private or selective or request.setup.group:
        raise PolicyError(
            f"The dataset {dataset.name!r} has a privacy budget, so it only trains with `dp=fedmq.DP(...)`. It "
            "gives no metrics, gradients or statistics, and takes no `where` or `group`."
        )


def exposed(site: Site) -> list[str]:
    """The node's files that even a confined worker could read, because they lie where it finds its libraries."""
    private = [str(site.home.path), *(dataset.origin.path for dataset in site.catalog.all() if dataset.origin)]
    return list(filter(confinement.can_read, private))
