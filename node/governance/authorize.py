"""Whether a request may run, as a pure function of the request and of how things stand on the node.

What may then leave the node is the gate's to say: `fedmq.shared.privacy.gate`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fedmq.node.governance.commands import BOOST, OWN_STEP, PROPOSE, SUBMIT, TRAIN, Rule, rule_of
from fedmq.node.state import approvals, days
from fedmq.node.state.approvals import Approval
from fedmq.node.state.catalog import Dataset
from fedmq.node.state.openings import BY_HAND
from fedmq.node.state.policy import Policy
from fedmq.node.state.studies import Proposal
from fedmq.shared.data.spelling import name_key
from fedmq.shared.errors import BY_SITE, NEW_DATA, NOT_WITH_DP, DataError, PolicyError, ProtocolError, require
from fedmq.shared.plans import loading
from fedmq.shared.privacy.secure_sum import collusion
from fedmq.shared.serde.messages import (
    ANALYSIS,
    TRAIN_STEP,
    Compute,
    Derivation,
    OpenSession,
    Phase,
    Preparation,
    Request,
    Secrecy,
    Setup,
    Side,
    Status,
    Study,
    Train,
)
from fedmq.shared.text import visible

MAX_SOURCE = 1 << 20  # characters of a plan
PAUSED = "Its owner resumes it with `fedmq node unpause`."


@dataclass(frozen=True)
class Standing:
    """All that a decision depends on, beside the request.

    `researcher` is a name. `dataset` is the one that the request names, and `proposal` that of its study, if they
    exist. `approvals` has those of its plans, by their hashes. `study` is that study's ID. `unconfined` says why plans
    cannot be confined here, if they cannot. `opened_by` has who opened each use of the dataset to this researcher.
    """

    node: str
    nodes: frozenset[str]
    researcher: str
    policy: Policy
    dataset: Dataset | None
    budgeted: bool
    approvals: Mapping[str, Approval | None]
    study: str
    proposal: Proposal | None
    paused: bool
    unconfined: str | None
    simulated: bool
    now: float
    opened_by: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Clearance:
    """The terms on which a request runs, or with `hold` the reason why it must wait.

    The plans `to_submit` have yet to be put before the owner, and if it is `to_propose`, so has its study. Without
    `any_expression`, only the plain ones are evaluated. `decided_by` names those whose decisions it runs under.
    """

    policy: Policy
    dataset: Dataset
    confine: bool
    budgeted: bool
    any_expression: bool
    may_boost: bool
    hold: Status | None = None
    to_submit: tuple[Setup, ...] = ()
    to_propose: bool = False
    decided_by: str = ""


def require_readable(source: str) -> None:
    """An owner has to read a plan to approve it."""
    if len(source) > MAX_SOURCE:
        raise PolicyError(f"A plan's text has at most {MAX_SOURCE:,} characters. Send data as assets.")


def plans_of(request: Request, node: str) -> list[Setup]:
    """The researcher's code that it would run: its own plan, and each analysis that makes one of its columns."""
    assert request.setup
    sources = dict.fromkeys(change.source for change in request.assignments[node].preparation.applied)
    own = [request.setup] if rule_of(request).approval else []
    return [*own, *map(Setup.of_analysis, sources)]


def authorize(request: Request, standing: Standing) -> Clearance:
    """Raises the refusal."""
    assert request.setup
    rule, policy = rule_of(request), standing.policy
    assignment = request.assignments[standing.node]
    dataset, study = usable(standing, assignment.dataset, rule.use), assignment.preparation.study
    if not _is_secure_step(request) and rule is not PROPOSE:  # In a secure sum, the pooled count decides.
        require_enough_patients(dataset, policy)
    if assignment.revisions and dataset.revision not in assignment.revisions:
        raise DataError(f"Its data has changed since this run trained on it. {NEW_DATA}")
    command = request.command
    if isinstance(command, Train) and (command.steps or command.epochs or 0) > policy.max_steps:
        raise PolicyError(f"This node allows at most {policy.max_steps:,} steps in a round (max_steps).")
    plans = plans_of(request, standing.node)
    for plan in plans:
        require_readable(plan.source)
        _require_its_kind(plan, rule if plan is request.setup else OWN_STEP)
    if assignment.preparation.applied:
        usable(standing, assignment.dataset, OWN_STEP.use)
    if assignment.preparation.applies_between_criteria and not (study or standing.simulated):
        raise PolicyError(  # The gate sees only the last selection.
            "The column of an analysis comes between two criteria or folds. Derive it before them all or after them "
            "all, or begin a study, with `cohort.study(directory, title=...)`."
        )
    _require_secrecy(request, rule, standing)
    _require_private_throughout(request, rule)
    if standing.budgeted:
        _require_accounted(request, rule, dataset)
    if request.setup.group and not study:
        _require_not_derived(request.setup.group, assignment.preparation)
    undecided = _undecided(request, study, standing) if study else None
    clearance = Clearance(
        policy,
        dataset,
        confine=confines(standing),
        budgeted=standing.budgeted,
        any_expression=standing.simulated or bool(study and not undecided),
        may_boost=BOOST.use in policy.uses(dataset.name, standing.researcher),
        to_propose=bool(undecided and (not standing.proposal or standing.proposal.status == approvals.LAPSED)),
        decided_by=_decided_by(standing, rule),
    )
    for plan in plans:
        _require_not_refused(standing.approvals[plan.plan_hash])
    if policy.approval and (waiting := [one for plan in plans if (one := _unapproved(request, plan, standing))]):
        to_submit = tuple(plan for plan in plans if not _stands(plan, standing))
        return replace(clearance, hold=undecided or waiting[0], to_submit=to_submit)
    if undecided:
        return replace(clearance, hold=undecided)
    if question := open_question(dataset, standing):
        return replace(clearance, hold=Status(request.ticket, Phase.BLOCKED, question))
    return replace(clearance, hold=Status(request.ticket, Phase.PAUSED, PAUSED)) if standing.paused else clearance


def _decided_by(standing: Standing, rule: Rule) -> str:
    """Those who approved its plans and its study. If it needs neither, whoever opened the dataset for this use."""
    decisions = [*(standing.approvals.values() if standing.policy.approval else ()), standing.proposal]
    persons = dict.fromkeys(one.decided_by for one in decisions if one and one.decided_by)
    return ", ".join(persons) or standing.opened_by.get(rule.use or "", BY_HAND)


def usable(standing: Standing, name: str, use: str | None) -> Dataset:
    dataset, uses = standing.dataset, standing.policy.uses(name, standing.researcher)
    if not dataset or not uses:  # One answer for both, so that names cannot be probed.
        raise PolicyError(f"This node has no dataset {visible(name[:80])!r} that {standing.researcher} may use.")
    if use and use not in uses:
        raise PolicyError(
            f"The dataset {name!r} does not allow {use!r}. Its owner can add that to its uses, with "
            f"`fedmq node dataset edit {name} --allow`."
        )
    if not dataset.rows:
        raise DataError(f"The dataset {name!r} has no rows. Leave this node out, with `cohort.without`.")
    return dataset


def require_enough_patients(dataset: Dataset, policy: Policy) -> None:
    if dataset.patients < policy.min_rows:
        raise PolicyError(
            f"The dataset {dataset.name!r} has fewer patients than this node's min_rows, {policy.min_rows}. "
            "Leave this node out, with `cohort.without`."
        )


def open_question(dataset: Dataset, standing: Standing) -> str | None:
    """A simulation has no owner to ask. It keeps such columns out of statistics and splits instead."""
    if dataset.changes:
        return f"Its owner must accept how fedmq now reads it, with `fedmq node dataset update {dataset.name}`."
    if standing.simulated or not dataset.unsettled:
        return None
    return f"Its owner must say which columns identify patients, with `fedmq node dataset update {dataset.name}`."


def confines(standing: Standing) -> bool:
    if standing.policy.confine and standing.unconfined and not standing.simulated:
        raise PolicyError(
            f"This node cannot confine plans: {standing.unconfined}. Its owner can run `fedmq doctor` for the remedy, "
            "or opt out with `confine = false` in policy.toml."
        )
    return standing.policy.confine and not standing.unconfined


def _is_secure_step(request: Request) -> bool:
    command = request.command
    return isinstance(command, OpenSession) or (isinstance(command, Compute) and command.secure is not None)


def _require_secrecy(request: Request, rule: Rule, standing: Standing) -> None:
    policy, secrecy = standing.policy, request.secrecy
    if policy.require_secure and rule.sums and request.assignments[standing.node].preparation.by_site:
        raise PolicyError(BY_SITE)
    if secrecy:
        # Under a second name, a round could be summed again without one node, which subtraction would then show.
        require(rule is TRAIN and request.ticket.step == TRAIN_STEP, "This cannot be a secure sum.")
        _require_cohort(secrecy, standing)
    elif _is_secure_step(request):
        everyone = tuple(request.assignments)
        _require_cohort(Secrecy(everyone, threshold=len(everyone), weighted=False), standing)
        # A criterion that no row meets at the other nodes would leave this node's sums alone in the total.
        asked = [assignment.preparation for assignment in request.assignments.values()]
        require(
            all(preparation == asked[0] for preparation in asked), "The nodes of a secure sum have different criteria."
        )
    elif policy.require_secure and rule.sums:
        raise PolicyError("This node releases results only into a secure sum. Pass secure=True.")


def _require_cohort(secrecy: Secrecy, standing: Standing) -> None:
    policy, nodes = standing.policy, len(secrecy.cohort)
    if standing.node not in secrecy.cohort or not standing.nodes.issuperset(secrecy.cohort):
        raise ProtocolError("The cohort of a secure sum has someone who is no node.")
    if nodes < policy.min_secure_nodes:
        raise PolicyError(
            f"A secure sum needs at least {policy.min_secure_nodes} nodes (min_secure_nodes). Pass secure=False."
        )
    if nodes < collusion.least_nodes(colluders := policy.secure_colluders):
        raise PolicyError(
            f"A secure sum must withstand {colluders} colluding nodes here (secure_colluders), "
            f"which takes at least {collusion.least_nodes(colluders)} nodes."
        )
    if secrecy.threshold < (least := collusion.least_threshold(nodes, colluders)):
        raise PolicyError(
            f"A secure sum among {nodes} nodes needs a threshold of {least} here, so that no node which sides with "
            f"the researcher can unmask another (secure_colluders = {colluders}). Pass secure=fedmq.Secure({least})."
        )


def _require_private_throughout(request: Request, rule: Rule) -> None:
    assert request.setup
    command, private = request.command, request.setup.private
    if isinstance(command, Train) and private != bool(command.privacy):
        raise ProtocolError("A run has `dp` in all of its rounds, or in none.")
    if private and rule is TRAIN and _is_prepared(request):
        raise PolicyError(NOT_WITH_DP)
    if private and (not rule.with_dp or (isinstance(command, Compute) and command.side == Side.TRAINING)):
        raise PolicyError("A run with `dp` gives no gradients and no statistics of its training rows.")


def _require_accounted(request: Request, rule: Rule, dataset: Dataset) -> None:
    assert request.setup
    accounted = rule.under_budget and (request.setup.private or rule in (SUBMIT, PROPOSE))
    of_one_side = isinstance(request.command, Compute) and request.command.side != Side.EVERY
    if not accounted or of_one_side or _is_prepared(request) or request.setup.group:
        raise PolicyError(
            f"The dataset {dataset.name!r} has a privacy budget, so it only trains with `dp=fedmq.DP(...)`. It "
            "gives no metrics, gradients or statistics, and takes no `where`, `derive` or `group`."
        )


def _require_not_derived(group: str, preparation: Preparation) -> None:
    """Whether a split is refused would answer any question that had been written into such a column."""
    if any(isinstance(one, Derivation) and name_key(one.name) == name_key(group) for one in preparation.changes):
        raise PolicyError(
            f"A holdout by {group!r} needs a study, since it is derived. Use a column of the dataset as `group`, or "
            "begin one with `cohort.study(directory, title=...)`."
        )


def _is_prepared(request: Request) -> bool:
    return any(assignment.preparation.stages for assignment in request.assignments.values())


def _undecided(request: Request, study: Study, standing: Standing) -> Status | None:
    """A node that runs every plan unasked still asks about a study, which also serves datasets that allow no plans."""
    proposal, short = standing.proposal, standing.study[: approvals.SHORT]
    if days.end_of_day(study.until) <= standing.now:
        raise PolicyError(f"The study's last day was {study.until}. Ask the owners anew, with a later `until`.")
    if standing.simulated:
        return None
    if not proposal or proposal.status in (approvals.PENDING, approvals.LAPSED):
        return Status(request.ticket, Phase.APPROVAL, f"Its owner must run `fedmq node study approve {short}`.")
    if (status := proposal.status_at(standing.now)) != approvals.APPROVED:
        why = f"its approval held until {proposal.last_day}" if proposal.until else proposal.reason
        raise PolicyError(f"The owner {status} the study {short}: {why or 'no reason given'}")
    return None


def _require_its_kind(plan: Setup, rule: Rule) -> None:
    """The owner has approved the steps of an analysis, and no training or preprocessing under its name."""
    is_analysis = loading.steps(plan.source) is not None
    fits = is_analysis == (plan.framework == ANALYSIS) and (rule is SUBMIT or is_analysis == (rule is OWN_STEP))
    require(fits, "An analysis runs its own steps, and any other plan runs in an experiment.")


def _require_not_refused(approval: Approval | None) -> None:
    """Also on a node that has since come to run plans unasked."""
    if approval and approval.is_refused:
        short, reason = approval.hash[: approvals.SHORT], approval.reason or "no reason given"
        raise PolicyError(f"The owner {approval.status} the plan {short}: {reason}")


def _stands(plan: Setup, standing: Standing) -> bool:
    approval = standing.approvals[plan.plan_hash]
    return bool(approval and approval.stands(plan, standing.now))


def _unapproved(request: Request, plan: Setup, standing: Standing) -> Status | None:
    approval, short = standing.approvals[plan.plan_hash], plan.plan_hash[: approvals.SHORT]
    if not approval or not _stands(plan, standing) or approval.status == approvals.PENDING:
        commands = f"`fedmq node plan show {short}`, then `fedmq node plan approve {short}`"
        return Status(request.ticket, Phase.APPROVAL, f"Its owner must run {commands}.")
    return None
