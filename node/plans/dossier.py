"""All that an owner is shown of one plan. The commands and the console share it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedmq.node.plans import characters, likeness
from fedmq.node.plans.assets import File, files_of
from fedmq.node.plans.characters import Mark
from fedmq.node.plans.summary import Summary, summarised
from fedmq.node.site import Site
from fedmq.node.state.approvals import APPROVED, LAPSED, PENDING, REJECTED, REVOKED, Approval
from fedmq.shared.errors import ConfigError
from fedmq.shared.plans import loading
from fedmq.shared.text import listed

_NEAR = 0.8  # the share of a refused plan that another has, if it is a near copy
_MOST_REFUSALS = 5


@dataclass(frozen=True)
class Comparison:
    """With the plan of an `earlier` request."""

    earlier: Approval
    diff: list[str]

    @property
    def standing(self) -> str:
        return self.earlier.status if self.earlier.status in (APPROVED, REJECTED, REVOKED) else "once approved"


@dataclass(frozen=True)
class Dossier:
    """`source` and each diff are the researcher's own characters. Pass them through `visible` before showing them.

    `refusals` are of this very text for someone else, or of a text that it is a near copy of. `files` has those of
    each request.
    """

    hash: str
    name: str
    source: str
    summary: Summary
    marks: Sequence[Mark]
    requests: Sequence[Approval]
    files: Sequence[Sequence[File]]
    previous: Comparison | None
    refusals: Sequence[Comparison]
    caution: str | None
    decisions: Sequence[dict[str, Any]]


def dossier(site: Site, prefix: str) -> Dossier:
    requests = site.approvals.of(prefix)
    plan_hash, source = requests[0].hash, site.approvals.source(requests[0].hash)
    datasets = filter(None, map(site.catalog.find, sorted({request.dataset for request in requests})))
    columns = dict.fromkeys(name for dataset in datasets for name in dataset.columns)
    previous, refusals = _previous(site, requests, source), _refusals(site, requests, source)
    events = [f"plan {status}" for status in (APPROVED, REJECTED, REVOKED, LAPSED)]
    return Dossier(
        hash=plan_hash,
        name=name_of(site, plan_hash),
        source=source,
        summary=summarised(source, columns, max(request.model_bytes for request in requests)),
        marks=characters.marks(source),
        requests=requests,
        files=[files_of(site, one, previous.earlier if previous else None) for one in requests],
        previous=previous,
        refusals=refusals,
        caution=caution(site, requests),
        decisions=site.audit.of_rare(events, plan=plan_hash),
    )


def name_of(site: Site, plan_hash: str) -> str:
    return loading.summary(site.approvals.source(plan_hash)).get("PLAN", plan_hash[:12] or "unknown")[:40]


def caution(site: Site, requests: Sequence[Approval]) -> str | None:
    """What approving these requests gives away, whatever the plan's text."""
    if loading.steps(site.approvals.source(requests[0].hash)) is not None:
        return (
            "Approve an analysis only if each @summed step adds up over many patients, whatever its arguments are. "
            "The node cannot tell a sum from one patient's values, and takes each count in a Counter to be of rows. "
            "Statistics of a @column step's values can leave, so check that it does not copy one patient's or this "
            "site's figures into the other rows."
        )
    datasets = filter(None, map(site.catalog.find, sorted({request.dataset for request in requests})))
    unbudgeted = [one.name for one in datasets if _may_be_trained_on(site, one.name) and not site.ledger.covers(one)]
    if not unbudgeted:
        return None
    return (
        f"Without a privacy budget on {listed(unbudgeted)}, the updates of even an ordinary plan can reveal single "
        "rows to the researcher. A budget bounds that. `fedmq node dataset edit NAME --epsilon E --delta D` sets one."
    )


def warning(refusal: Comparison) -> str:
    earlier = refusal.earlier
    which = f"It is a near copy of the plan {earlier.hash[:12]}" if refusal.diff else "It is the very text of a plan"
    reason = f"The reason: {earlier.reason}" if earlier.reason else "No reason was given."
    return f"{which} that {earlier.decided_by} {earlier.status} for {earlier.name} on {earlier.dataset}. {reason}"


def _may_be_trained_on(site: Site, dataset: str) -> bool:
    try:
        return "train" in site.policy.read().datasets.get(dataset, {}).get("allow", ())
    except ConfigError:  # A plan can be revoked while the policy is broken.
        return True


def _previous(site: Site, requests: Sequence[Approval], source: str) -> Comparison | None:
    """The latest plan that its researchers have had approved, and one of the same name if there is any."""
    own, askers = requests[0].hash, {request.researcher for request in requests}
    earlier = [
        one
        for one in site.approvals.all()
        if one.researcher in askers and one.hash != own and one.approved and not one.is_refused
    ]
    name = name_of(site, own)
    best = max(earlier, key=lambda one: (name_of(site, one.hash) == name, one.approved or 0), default=None)
    return Comparison(best, likeness.diff(site.approvals.source(best.hash), source)) if best else None


def _refusals(site: Site, requests: Sequence[Approval], source: str) -> list[Comparison]:
    """The nearest first. A researcher's plan of the same name as their refused one is near, whatever it says."""
    own, askers = requests[0].hash, {request.researcher for request in requests}
    if all(request.status not in (PENDING, APPROVED) for request in requests):
        return []
    near = []
    for one in site.approvals.all():
        if one.is_refused:
            share = likeness.share_kept(site.approvals.source(one.hash), source)
            if share >= _NEAR or (one.researcher in askers and name_of(site, one.hash) == name_of(site, own)):
                near.append((share, one))
    nearest = sorted(near, key=lambda pair: -pair[0])[:_MOST_REFUSALS]
    return [Comparison(one, likeness.diff(site.approvals.source(one.hash), source)) for _, one in nearest]
