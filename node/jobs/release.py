"""What a job's result may rest on: the consumer's side of the gate, before the work and again at the release."""

from dataclasses import replace

from fedmq.node.governance.authorize import Clearance
from fedmq.node.jobs.replies import Grounds, study_of
from fedmq.node.jobs.worker_calls import WorkerCalls
from fedmq.node.site import Site
from fedmq.node.state import disclosed
from fedmq.node.state.answered import CLEAR, IN_A_STUDY, History
from fedmq.node.state.journal import Job
from fedmq.node.state.ledger import require_small_delta
from fedmq.shared.errors import PolicyError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Compute, Mechanism, SelectionCounts, Side, Thresholds, Train

# The gate needs NumPy, which the consumer of a node that only trains does without. So it is imported where it is used.


def history(site: Site, job: Job) -> History:
    """What the job's selection must not be too near. A study allows selections that differ by a few patients."""
    if job.assignment.preparation.study or job.request.selection(job.assignment).is_everyone:
        return ()
    return site.answered.history(job.researcher, job.assignment.dataset)


def selection_counts(
    calls: WorkerCalls, job: Job, clearance: Clearance, thresholds: Thresholds, earlier: History
) -> SelectionCounts:
    """Refuses a selection that fails the gate, unless pooled counts are to decide."""
    selection, everyone = job.request.selection(job.assignment), clearance.dataset.patients
    if selection.is_everyone:
        return SelectionCounts(False, everyone, 0, everyone, other_side=0)
    from fedmq.shared.privacy.gate import Gate

    counts, encoded = calls.count(selection, list(dict(earlier)), thresholds), codec.encode(selection)
    # One that has passed with some nodes' counts must pass again with any others.
    if (encoded, CLEAR) in earlier or (encoded, _pooled_over(job)) in earlier:
        counts = replace(counts, slots=tuple(replace(slot, too_near=False) for slot in counts.slots))
    if selection.preparation.study:  # The whole dataset is one of the selections that it may differ from by a few.
        counts = replace(counts, excluded=0)
    if _pooled_over(job) == CLEAR:
        Gate(thresholds).require_selection(counts, selection)
    return counts


def note_answered(site: Site, job: Job) -> None:
    if not (selection := job.request.selection(job.assignment)).is_everyone:
        how = IN_A_STUDY if selection.preparation.study else _pooled_over(job)
        selection = replace(selection, preparation=replace(selection.preparation, study=None))
        site.answered.add(job.researcher, job.assignment.dataset, selection, how)


def charged(site: Site, job: Job, clearance: Clearance) -> Mechanism | None:
    """The terms of a private round, once its cost is taken from the dataset's budget."""
    command, dataset, policy = job.request.command, clearance.dataset, clearance.policy
    if not isinstance(command, Train) or not command.privacy:
        return None
    from fedmq.shared.privacy.dp import accounting

    mechanism = accounting.mechanism(
        command, job.setup.batch_size, accounting.training_rows(dataset.rows, job.setup.holdout)
    )
    require_small_delta(command.privacy.delta, dataset, "A delta", PolicyError)
    require_round(policy.thresholds, *expected_patients(mechanism, job, clearance))
    if mechanism.steps > policy.max_steps:
        raise PolicyError(f"This node allows at most {policy.max_steps:,} steps in a round (max_steps).")
    site.ledger.charge(job.id, dataset, mechanism)
    site.tallies.step_cost(mechanism.noise, mechanism.rate)  # now, so that no owner waits for it
    return mechanism


def grounds(site: Site, job: Job, clearance: Clearance, mechanism: Mechanism | None) -> Grounds:
    """`job` is the one that computed what leaves. The `mechanism` is given once for a private round."""
    command = job.request.command
    is_secure = job.request.secrecy or _pooled_over(job) != CLEAR
    found: dict[str, object] = {
        **study_of(job.researcher, job.assignment),
        "plan": job.setup.plan_hash,
        "protection": disclosed.SECURE if is_secure else disclosed.CLEAR,
        "by": clearance.decided_by,
    }
    if isinstance(command, Train) and command.privacy:
        found["delta"] = site.ledger.delta(clearance.dataset) or command.privacy.delta
    if mechanism:
        found |= {"noise": mechanism.noise, "rate": mechanism.rate, "steps": mechanism.steps}
    return found


def expected_patients(mechanism: Mechanism, job: Job, clearance: Clearance) -> tuple[int, int]:
    """Who trains and who is drawn in a private round is secret, so the gate goes by the expected numbers."""
    from fedmq.shared.privacy.dp import accounting

    patients = accounting.training_rows(clearance.dataset.patients, job.setup.holdout)
    return patients, min(mechanism.steps * round(mechanism.rate * patients), patients)


def require_round(thresholds: Thresholds, patients: int, update_patients: int) -> None:
    from fedmq.shared.privacy.gate import Gate

    gate = Gate(thresholds)
    gate.require_patients(patients, Side.TRAINING)
    gate.require_update(update_patients)


def _pooled_over(job: Job) -> str:
    is_secure = isinstance(job.request.command, Compute) and job.request.command.secure
    return " ".join(sorted(job.request.assignments)) if is_secure else CLEAR
