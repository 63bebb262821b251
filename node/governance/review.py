"""What an owner sees of a plan before deciding on it, and the decisions."""

import difflib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime

from fedmq.node.site import Site, operator
from fedmq.node.state.approvals import APPROVED, EXPIRED, PENDING, REJECTED, REVOKED, SHORT, Approval
from fedmq.shared.errors import ConfigError
from fedmq.shared.optim.aux_variables import may_use_declearn
from fedmq.shared.plans.loading import COLUMN, SUMMED, steps, summary
from fedmq.shared.text import is_hidden, listed, visible

# Which requests a decision is about: those in the first group of states that has any.
_APPLIES_TO: dict[str, list[tuple[str, ...]]] = {
    APPROVED: [(PENDING,), (EXPIRED, APPROVED), (REJECTED, REVOKED)],
    REJECTED: [(PENDING, EXPIRED)],
    REVOKED: [(APPROVED,)],
}


@dataclass(frozen=True)
class Review:
    """`source` and `diff` are the researcher's own characters. Pass them through `visible` before showing them."""

    hash: str
    name: str
    source: str
    fixed: str
    variable: str
    hidden: int
    lookalikes: bool
    requests: Sequence[Approval]
    previous: str | None
    diff: list[str]
    caution: str | None
    leaves: str


def review(site: Site, prefix: str) -> Review:
    requests = site.approvals.of(prefix)
    plan_hash, source = requests[0].hash, site.approvals.source(requests[0].hash)
    facts = summary(source)
    earlier = [one for request in requests for one in site.approvals.approved_before(request)]
    namesakes = (one for one in earlier if summary(site.approvals.source(one)).get("PLAN") == facts.get("PLAN"))
    previous = next(namesakes, earlier[0] if earlier else None)
    old = site.approvals.source(previous).split("\n") if previous else None
    diff = list(difflib.unified_diff(old, source.split("\n"), lineterm=""))[2:] if old else []
    return Review(
        hash=plan_hash,
        name=facts.get("PLAN", "unknown"),
        source=source,
        fixed=facts.get("FIXED", "unknown"),
        variable=facts.get("VARIABLE", "unknown"),
        hidden=sum(is_hidden(character) for character in source if character != "\n"),
        lookalikes=not source.isascii(),
        requests=requests,
        previous=previous,
        diff=diff,
        caution=caution(site, requests),
        leaves=_leaves(source),
    )


def _leaves(source: str) -> str:
    """What a round of this plan sends, or the steps of this analysis."""
    if (kinds := steps(source)) is not None:
        summed, columns = ([name for name in kinds if kinds[name] == kind] for kind in (SUMMED, COLUMN))
        return (
            f"what these steps return, as sums over the sites: {listed(summed, len(kinds))}. The values of these steps "
            f"stay here, as columns for later statistics and models: {listed(columns, len(kinds))}. The researcher "
            "chooses each call's arguments, both numbers and text, and may call a step any number of times"
        )
    always = "each round's new weights, its loss and the numbers of rows and steps; with Scaffold, a mean gradient"
    if "collect_aux_var" in source:
        return f"{always}; and the aux variables that the text's `collect_aux_var` returns"
    if may_use_declearn(source):
        return f"{always}; and the aux variables of its optimizer's modules, if those have any"
    return always


def caution(site: Site, requests: Sequence[Approval]) -> str | None:
    """What approving these requests gives away, whatever the plan's text."""
    if steps(site.approvals.source(requests[0].hash)) is not None:
        return (
            "Approve an analysis only if each @summed step adds up over many patients, whatever its arguments are. "
            "The node cannot tell a sum from one patient's values, and takes each count in a Counter to be of rows. "
            "Statistics of a @column step's values can leave, so check that it does not copy one patient's or this "
            "site's figures into the other rows."
        )
    datasets = filter(None, map(site.catalog.find, sorted({request.dataset for request in requests})))
    trained = (one for one in datasets if "train" in site.policy.read().datasets.get(one.name, {}).get("allow", ()))
    if not (unbudgeted := [dataset.name for dataset in trained if not site.ledger.covers(dataset)]):
        return None
    return (
        f"Without a privacy budget on {listed(unbudgeted)}, the updates of even an ordinary plan can reveal single "
        "rows to the researcher. A budget (`fedmq node dataset update NAME --epsilon E --delta D`) bounds that."
    )


def require_shown(site: Site, requests: Sequence[Approval]) -> None:
    """A researcher can add assets to a pending request, after its owner has read it."""
    shown = site.approvals.shown(requests[0].hash)
    assets = {asset for request in requests for asset in request.assets}
    if shown is not None and (new := sorted(asset.path for asset in assets - shown)):
        raise ConfigError(
            f"Since the plan was shown, it has come with new assets: {visible(listed(new))}. "
            f"Look at it again, with `fedmq node plan show {requests[0].hash[:SHORT]}`."
        )


def name_of(site: Site, approval: Approval) -> str:
    return summary(site.approvals.source(approval.hash)).get("PLAN", "unknown")[:40]


def select(
    site: Site, prefix: str, decision: str, researcher: str | None, dataset: str | None, until: str | None = None
) -> list[Approval]:
    requests = [
        request
        for request in site.approvals.of(prefix)
        if researcher in (None, request.name) and dataset in (None, request.dataset)
    ]
    found = listed(f"{request.status} for {request.name} on {request.dataset}" for request in requests)
    for states in _APPLIES_TO[decision]:
        chosen = [request for request in requests if request.status in states]
        if decision == APPROVED and APPROVED in states and not until and 0 < len(chosen) < len(requests):
            raise ConfigError(f"This plan is {found}. Say whom you mean, with --researcher or --dataset.")
        if chosen:
            return chosen
    raise ConfigError(f"No request for this plan can be {decision}. Those that match: {found}.")


def decide(site: Site, requests: Sequence[Approval], decision: str, reason: str = "", until: str | None = None) -> None:
    ends = None
    if decision == APPROVED:
        days = site.policy.read().approval_days
        ends = end_of(until) if until else days and time.time() + days * 86_400
    site.approvals.decide(requests, decision, operator(), reason, ends)
    site.ring()


def end_of(text: str) -> float:
    """A date means the end of that day, here."""
    try:
        moment = datetime.combine(date.fromisoformat(text), datetime.max.time())
    except ValueError:
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            raise ConfigError(f"--until takes a date as YYYY-MM-DD, perhaps with a time, not {text!r}.") from None
    if moment.year >= 9999 or moment.year < 2000 or moment.timestamp() <= time.time():
        raise ConfigError(f"--until must lie ahead and before the year 9999, and {text} does not.")
    return moment.timestamp()
